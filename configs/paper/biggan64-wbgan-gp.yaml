# WBGAN-GP, BigGAN on CelebA
extends: biggan64-wgan-gp.yaml
loss: {bound: sinkhorn}
