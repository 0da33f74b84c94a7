# The recommended recipe at 256 px, for 32 GPUs; extrapolated
extends: wbgan256
data: {flip: true}
train: {batch_size: 512, images: 25_000_000}
checkpoint: {every: 5000}
eval: {every: 10_000}
