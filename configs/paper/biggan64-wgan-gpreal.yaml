# WGAN-GPReal, BigGAN on CelebA
extends: _biggan64.yaml
loss: {penalty: gpreal, bound: none}
