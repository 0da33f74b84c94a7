# What the studies in docs/results.md start from: a narrow 32 px DCGAN that trains in minutes on a CPU.
extends: celeba64
model: {resolution: 32, width: 16}
train: {batch_size: 64, steps: 3000, lr: 1e-3, ema_images: 5000, compile: true}
log: {every: 20, early_steps: 100, samples_every: 1500, trackers: []}
eval: {every: 500, samples: 1024, extractor: "timm:resnet18.a1_in1k@64", batch_size: 64}
