# R3GAN's recipe for FFHQ at 256 px, adapted
extends: _r3gan.yaml
model: {resolution: 256}
loss: {penalty_weight: 75}
train: {images: 200_000_000}
schedule: {penalty_weight: 7.5}
