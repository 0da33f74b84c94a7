# Recommended at 128 px
extends: _resnet.yaml
model: {resolution: 128}
loss: {penalty_weight: 4.0}
