# WGAN-GP, BigGAN on CelebA-HQ
extends: _biggan128.yaml
loss: {penalty: gp, bound: none}
