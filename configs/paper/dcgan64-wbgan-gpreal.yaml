# WBGAN-GPReal, DCGAN on CelebA
extends: dcgan64-wgan-gpreal.yaml
loss: {bound: sinkhorn}
