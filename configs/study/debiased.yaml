# Study: both, debiased
extends: _study.yaml
loss: {bound: debiased}
