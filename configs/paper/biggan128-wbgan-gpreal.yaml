# WBGAN-GPReal, BigGAN on CelebA-HQ
extends: biggan128-wgan-gpreal.yaml
loss: {bound: 3}
