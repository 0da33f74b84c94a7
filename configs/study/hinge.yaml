# Study: the hinge loss, with the rest of the shallow recipe
extends: shallow.yaml
loss: {adversarial: hinge, bound: none, clip_target: null, penalty_weight: 5}
