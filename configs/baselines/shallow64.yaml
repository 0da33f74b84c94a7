# The shallow recipe at 64 px, which release 0.2.0 recommended
extends: ../_shallow.yaml
data: {flip: true}
model: {resolution: 64, width: 32}
train:
  batch_size: 64
  images: 10_000_000
  ema_images: 200_000
  augment: [translation, cutout]
  augment_probability: 0.4
