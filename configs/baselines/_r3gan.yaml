# R3GAN's networks, loss and schedule (Huang et al., 2024). A penalty's weight is half of its gamma.
# Adapted: its augmentations are StyleGAN2-ADA's, and ours are DiffAugment's three.
data: {flip: true}
model: {arch: r3gan, width: 96}
loss: {adversarial: relativistic, penalty: r12}
train:
  batch_size: 256
  lr: 2e-4
  betas: [0, 0.9]
  eps: 1e-8
  ema_images: 0
  augment: [color, translation, cutout]
  augment_probability: 0
schedule: {images: 20_000_000, lr: 5e-5, beta2: 0.99, ema_images: 500_000, augment_probability: 0.3}
