# Recommended at 64 px
extends: _resnet.yaml
model: {resolution: 64}
loss: {penalty_weight: 1.0}
