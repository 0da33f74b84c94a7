# The paper's DCGAN and its optimiser.
model: {arch: dcgan, resolution: 64, width: 64}
train: {batch_size: 128, lr: 2e-4, betas: [0.5, 0.999], eps: 1e-8}
