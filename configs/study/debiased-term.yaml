# Study: the generator's debiased term alone
extends: _study.yaml
loss: {bound: none, generator_weight: 0.5, generator_distance: debiased}
