# WGAN-GP + G-Sinkhorn (Fig. 5)
extends: dcgan64-wgan-gp.yaml
loss: {generator_weight: 0.5}
