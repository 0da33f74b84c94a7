# What `wbgan demo` trains: the shallow recipe, narrow, for 32 px digits on a CPU
extends: [demo, _shallow.yaml]
model: {width: 8}
train: {steps: 1600}
