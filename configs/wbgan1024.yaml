# Recommended at 1024 px; extrapolated
extends: _resnet.yaml
model: {resolution: 1024}
loss: {penalty_weight: 256.0}
train: {batch_size: 32, accumulate: 4}
