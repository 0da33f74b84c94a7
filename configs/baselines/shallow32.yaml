# The shallow recipe at 32 px
extends: shallow64.yaml
model: {resolution: 32, width: 64}
