# WGAN-div, BigGAN on CelebA-HQ
extends: _biggan128.yaml
loss: {penalty: div, bound: none}
