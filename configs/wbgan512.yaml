# Recommended at 512 px; extrapolated
extends: _resnet.yaml
model: {resolution: 512}
loss: {penalty_weight: 64.0}
train: {batch_size: 32}
