# The recommended recipe at 1024 px, for 32 GPUs; extrapolated
extends: wbgan1024
data: {flip: true, cache_gb: 100}  # the cache holds all 30,000 images, decoded
train: {batch_size: 256, accumulate: 1, images: 25_000_000}
checkpoint: {every: 5000}
eval: {every: 10_000}
