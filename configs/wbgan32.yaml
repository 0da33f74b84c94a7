# Recommended at 32 px
extends: _resnet.yaml
model: {resolution: 32}
