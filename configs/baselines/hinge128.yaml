# The hinge loss on BigGAN, with its rates and no penalty; untuned here
extends: ../_biggan.yaml
loss: {adversarial: hinge, penalty: none}
train: {critic_lr: 4e-4}
