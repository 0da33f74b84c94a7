# WBGAN-div, BigGAN on CelebA-HQ
extends: biggan128-wgan-div.yaml
loss: {bound: 5}
