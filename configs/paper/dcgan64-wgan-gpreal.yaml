# WGAN-GPReal, DCGAN on CelebA
extends: _dcgan64.yaml
loss: {penalty: gpreal, bound: none}
