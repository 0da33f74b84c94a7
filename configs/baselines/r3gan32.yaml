# R3GAN's recipe for CIFAR-10 with classes, adapted
extends: _r3gan.yaml
model: {resolution: 32, conditional: true}
loss: {penalty_weight: 0.025}
train: {batch_size: 512, images: 250_000_000}
schedule: {penalty_weight: 0.0025, ema_images: 5_000_000, augment_probability: 0.55}
