# The recommended recipe: see docs/method.md.
model: {arch: resnet, width: 128, whiten: true, feature_critic: dinov2-small}
loss: {bound: soft-pairs, penalty: gpreal, penalty_weight: 0.2, penalty_every: 4}
train:
  batch_size: 64
  images: 10_000_000
  optimizer: muon
  lr: 0.1
  lr_decay: inverse-sqrt
  adam_lr_ratio: 0.15
  betas: [0.4, 0.99]
  eps: 1e-8
  ema_images: 500_000
  augment: [scale, translation, cutout]
  augment_probability: auto
checkpoint: {every: 20_000}
eval: {every: 60_000, plain: final}
