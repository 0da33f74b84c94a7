# WGAN-GP, DCGAN on CelebA
extends: _dcgan64.yaml
loss: {penalty: gp, bound: none}
