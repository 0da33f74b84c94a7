# WGAN-GP + D-bound (Fig. 5)
extends: dcgan64-wbgan-gp.yaml
loss: {generator_weight: 0}
