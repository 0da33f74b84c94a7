# Study: no bound
extends: _study.yaml
loss: {bound: none}
