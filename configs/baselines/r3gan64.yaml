# R3GAN's recipe for FFHQ at 64 px, adapted
extends: _r3gan.yaml
model: {resolution: 64}
loss: {penalty_weight: 1}
train: {images: 100_000_000}
schedule: {penalty_weight: 0.1}
