# WGAN-div, BigGAN on CelebA
extends: _biggan64.yaml
loss: {penalty: div, bound: none}
