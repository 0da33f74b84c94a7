# Study: the recommended recipe, at a size for a CPU
extends: wbgan32
data: {flip: true}
model: {width: 16, feature_critic: "timm:vit_small_patch14_dinov2.lvd142m@56"}
train: {batch_size: 32, images: 48_000}
eval: {every: 1500, samples: 2000, extractor: "timm:resnet18.a1_in1k@64", metrics: [fid, pr], batch_size: 64}
