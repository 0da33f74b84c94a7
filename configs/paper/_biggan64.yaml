extends: [../_biggan.yaml, _paper.yaml]
model: {resolution: 64}
train: {batch_size: 128, critic_steps: 5}
eval: {every: 2000}
