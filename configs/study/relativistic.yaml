# Study: R3GAN's loss, with the rest of the shallow recipe
extends: hinge.yaml
loss: {adversarial: relativistic, penalty: r12, penalty_weight: 1}
train: {steps: 1440}
eval: {every: 360}
