"""R3GAN (Huang et al., 2024): residual networks that need no normalisation."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from wbgan_dist.config.shape import Shape
from wbgan_dist.models.layers import Conv, Downsample, Embedding, Linear, ReLU, Upsample, upcast_to_float32

LATENT_DIM = 64
EMBEDDING_DIM = 64
BLOCKS_PER_STAGE = 2
NEGATIVE_SLOPE = 0.2
GROUP_CHANNELS = 16  # per group of the 3×3 convolutions
# Multiples of `width`, from 4 px up. The last two extend the published architecture to 512 and 1024 px.
CHANNEL_MULTIPLIERS = [8, 8, 8, 8, 4, 2, 1, 0.5, 0.25]


class Block(nn.Module):
    """An inverted bottleneck, initialized to the identity. `depth` is the number of blocks in the network."""

    def __init__(self, channels: int, depth: int) -> None:
        super().__init__()
        hidden_channels, gain = 2 * channels, math.sqrt(2 / (1 + NEGATIVE_SLOPE**2)) * depth**-0.25
        self.expand = _make_conv(channels, hidden_channels, gain=gain, bias=True)
        self.grouped = _make_conv(hidden_channels, hidden_channels, 3, gain=gain, bias=True)
        self.project = _make_conv(hidden_channels, channels, gain=0)
        self.relu = ReLU(NEGATIVE_SLOPE)

    def forward(self, x: Tensor) -> Tensor:
        h = self.project(self.relu(self.grouped(self.relu(self.expand(x)))))
        return x.to(h.dtype) + h


class Generator(nn.Module):
    latents = LATENT_DIM

    def __init__(self, widths: list[int], grid: tuple[int, int], channels: int, num_classes: int) -> None:
        super().__init__()
        depth = BLOCKS_PER_STAGE * len(widths)
        self.embedding = _make_embedding(num_classes, EMBEDDING_DIM, 1) if num_classes > 1 else None
        self.stem = _make_linear(LATENT_DIM + EMBEDDING_DIM * (num_classes > 1), widths[0])
        self.basis = nn.Parameter(torch.randn(widths[0], *grid))
        self.stages = nn.Sequential(nn.Sequential(*_make_blocks(widths[0], depth)))
        for in_channels, out_channels in pairwise(widths):
            projection = _make_projection(in_channels, out_channels)
            self.stages.append(nn.Sequential(projection, Upsample(), *_make_blocks(out_channels, depth)))
        self.head = _make_conv(widths[-1], channels)

    def forward(self, z: Tensor, labels: Tensor) -> Tensor:
        return self.synthesize(*self.map_latents(z, labels))

    def map_latents(self, z: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        if self.embedding is not None:
            z = torch.cat([z, self.embedding(labels)], 1)
        x = (self.stem(z)[..., None, None] * self.basis).contiguous(memory_format=torch.channels_last)
        return (self.stages[0](x),)

    def synthesize(self, x: Tensor) -> Tensor:
        images = upcast_to_float32(self.head(self.stages[1:](x)))
        return images if self.training else images.clamp(-1, 1)


class Critic(nn.Module):
    def __init__(self, widths: list[int], grid: tuple[int, int], channels: int, num_classes: int) -> None:
        super().__init__()
        depth, features = BLOCKS_PER_STAGE * len(widths), widths[-1]
        self.stem = _make_conv(channels, widths[0])
        self.stages = nn.Sequential()
        for in_channels, out_channels in pairwise(widths):
            blocks, projection = _make_blocks(in_channels, depth), _make_projection(in_channels, out_channels)
            self.stages.append(nn.Sequential(*blocks, Downsample(), projection))
        self.stages.append(nn.Sequential(*_make_blocks(features, depth)))
        self.depthwise = nn.Parameter(torch.randn(features, *grid) / math.sqrt(math.prod(grid)))
        self.head = _make_linear(features, features if num_classes > 1 else 1)
        self.embedding = _make_embedding(num_classes, features, features**-0.5) if num_classes > 1 else None

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        scores = self.head((self.stages(self.stem(images)) * self.depthwise).sum((2, 3)))
        return (scores if self.embedding is None else scores * self.embedding(labels)).sum(1)


def r3gan(shape: Shape, width: int, num_classes: int) -> tuple[nn.Module, nn.Module]:
    halving_count, grid = shape.get_pyramid()
    multiple = GROUP_CHANNELS // 2  # so that a block's hidden channels divide into groups
    widths = [multiple * math.ceil(width * n / multiple) for n in CHANNEL_MULTIPLIERS[: halving_count + 1]]
    generator = Generator(widths, grid, shape.channels, num_classes)
    return generator, Critic(widths[::-1], grid, shape.channels, num_classes)


def _make_blocks(channels: int, depth: int) -> list[Block]:
    return [Block(channels, depth) for _ in range(BLOCKS_PER_STAGE)]


def _make_projection(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Identity() if in_channels == out_channels else _make_conv(in_channels, out_channels)


def _make_conv(
    in_channels: int, out_channels: int, kernel_size: int = 1, gain: float = 1, bias: bool = False
) -> Conv:
    groups = in_channels // GROUP_CHANNELS if kernel_size > 1 else 1  # only the 3×3 convolutions are grouped
    layer = Conv(in_channels, out_channels, kernel_size, bias=bias, groups=groups)
    nn.init.normal_(layer.weight, std=gain / math.sqrt(layer.weight[0].numel()))
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def _make_linear(in_features: int, out_features: int) -> Linear:
    layer = Linear(in_features, out_features, bias=False)
    nn.init.normal_(layer.weight, std=1 / math.sqrt(in_features))
    return layer


def _make_embedding(num_classes: int, feature_dim: int, gain: float) -> Embedding:
    layer = Embedding(num_classes, feature_dim)
    nn.init.normal_(layer.weight, std=gain / math.sqrt(num_classes))
    return layer
