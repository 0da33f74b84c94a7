# The shallow recipe: see docs/method.md.
model: {arch: wbgan, whiten: true}
loss: {bound: all-pairs, penalty: r1, penalty_weight: 3, penalty_every: 4, clip_target: 0.2}
train: {optimizer: muon, lr: 3e-3, betas: [0.4, 0.99], eps: 1e-8}
