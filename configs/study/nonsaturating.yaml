# Study: the non-saturating loss, with the rest of the shallow recipe
extends: hinge.yaml
loss: {adversarial: nonsaturating, penalty_weight: 0.5}
