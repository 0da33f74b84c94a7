# WBGAN-div, BigGAN on CelebA
extends: biggan64-wgan-div.yaml
loss: {bound: sinkhorn}
