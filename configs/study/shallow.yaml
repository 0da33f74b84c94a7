# Study: the shallow recipe
extends: [_study.yaml, ../_shallow.yaml]
train: {batch_size: 32, steps: 1600}
eval: {every: 400}
