# WGAN-GPReal, BigGAN on CelebA-HQ
extends: _biggan128.yaml
loss: {penalty: gpreal, bound: none}
