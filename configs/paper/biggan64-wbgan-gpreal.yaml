# WBGAN-GPReal, BigGAN on CelebA
extends: biggan64-wgan-gpreal.yaml
loss: {bound: sinkhorn}
