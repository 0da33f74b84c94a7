# WGAN-div, DCGAN on CelebA
extends: _dcgan64.yaml
loss: {penalty: div, bound: none}
