# The paper's BigGAN at 128 px with gpreal
extends: _biggan.yaml
loss: {penalty: gpreal}
eval: {every: 5000, samples: 30000}
