# Study: both, within groups of 8
extends: _study.yaml
sinkhorn: {group_size: 8}
