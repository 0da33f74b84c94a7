# WBGAN-GP, BigGAN on CelebA-HQ
extends: biggan128-wgan-gp.yaml
loss: {bound: 10}
