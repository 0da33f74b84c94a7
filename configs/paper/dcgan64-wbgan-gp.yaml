# WBGAN-GP, DCGAN on CelebA
extends: dcgan64-wgan-gp.yaml
loss: {bound: sinkhorn}
