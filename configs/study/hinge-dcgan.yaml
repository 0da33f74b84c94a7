# Study: the hinge loss as it is usually trained, on DCGAN with Adam
extends: hinge.yaml
model: {arch: dcgan-nonorm, whiten: false}
loss: {penalty_weight: 0.5}
train: {steps: 1920, optimizer: adam, betas: [0, 0.99], batch_size: 64}
eval: {every: 480}
