# Study: both, on the authors' scale
extends: _study.yaml
sinkhorn: {cost: normalized}
