# WBGAN-div, DCGAN on CelebA
extends: dcgan64-wgan-div.yaml
loss: {bound: sinkhorn}
