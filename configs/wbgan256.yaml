# Recommended at 256 px; extrapolated
extends: _resnet.yaml
model: {resolution: 256}
loss: {penalty_weight: 16.0}
