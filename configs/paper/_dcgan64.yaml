extends: [../_dcgan.yaml, _paper.yaml]
