# Study: the generator's Sinkhorn term alone
extends: _study.yaml
loss: {bound: none, generator_weight: 0.5}
