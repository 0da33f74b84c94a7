# WGAN-GP, BigGAN on CelebA
extends: _biggan64.yaml
loss: {penalty: gp, bound: none}
