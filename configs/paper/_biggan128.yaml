extends: [../_biggan.yaml, _paper.yaml]
eval: {every: 5000, samples: 30000}
