# The paper's recipe on a narrow 32 px DCGAN, for a CPU
extends: celeba64
model: {resolution: 32, width: 16}
train: {batch_size: 32, steps: 2400, lr: 1e-3, ema_images: 5000}
log: {every: 200, samples_every: 800}
eval: {every: 800, at_start: true, samples: 2000, extractor: pixels}
