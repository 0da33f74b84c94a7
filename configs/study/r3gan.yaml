# Study: R3GAN's networks, loss and schedule, shrunk
extends: _study.yaml
model: {arch: r3gan, width: 2}
loss: {adversarial: relativistic, penalty: r12, penalty_weight: 1}
train: {batch_size: 8, steps: 920, betas: [0, 0.9]}
schedule: {images: 7360, lr: 2.5e-4, beta2: 0.99, penalty_weight: 0.1}
eval: {every: 230}
