# The paper's BigGAN and its optimiser.
model: {arch: biggan, resolution: 128, width: 32}
train: {batch_size: 64, lr: 1e-4, betas: [0, 0.999], eps: 1e-6}
