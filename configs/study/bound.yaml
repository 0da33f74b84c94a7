# Study: the Sinkhorn bound alone
extends: _study.yaml
loss: {generator_weight: 0}
