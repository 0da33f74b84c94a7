"""A residual generator with latent-modulated layers, and a residual critic.

Filters have unit norm, residual sums are scaled to unit variance, and no layer uses batch statistics.
"""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wbgan_dist.config.shape import Shape
from wbgan_dist.models.layers import (
    RELU_GAIN,
    BiasedReLU,
    Embedding,
    PaddedConv,
    UnitNormConv,
    UnitNormLinear,
    activate,
    downsample_mean,
    upcast_to_float32,
    upsample_nearest,
)
from wbgan_dist.models.wbgan import Equalized, EqualizedLinear, PixelNorm

LATENT_DIM = 128
STYLE_DIM = 256
MODULATION_GAIN = 0.3 * RELU_GAIN  # the scales and shifts have a standard deviation of about 0.3
MAX_CHANNELS = 512
PATCH_SIZE = 2


class OutputConv(Equalized, PaddedConv): ...


class StemConv(UnitNormConv, PaddedConv): ...


class ModulatedReLU(nn.Module):
    """Pixel norm, a scale and a shift for each channel from the style vector, and leaky ReLU."""

    def __init__(self, channels: int, normalize: bool = True) -> None:
        super().__init__()
        self.norm = PixelNorm() if normalize else nn.Identity()
        self.affine = UnitNormLinear(STYLE_DIM, 2 * channels, gain=MODULATION_GAIN)

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        scale, shift = self.affine(style)[:, :, None, None].chunk(2, 1)
        return activate((self.norm(upcast_to_float32(x)) * (1 + scale) + shift).to(x.dtype))


class GeneratorBlock(nn.Module):
    """Doubles the resolution. Without `residual`, it has only the upsampling convolution."""

    def __init__(self, in_channels: int, out_channels: int, residual: bool) -> None:
        super().__init__()
        self.residual = residual
        self.modulate1 = ModulatedReLU(in_channels)
        self.conv1 = UnitNormConv(in_channels, out_channels, 3, resample="up")
        if residual:
            self.modulate2 = ModulatedReLU(out_channels)
            self.conv2 = UnitNormConv(out_channels, out_channels, 3)
            self.shortcut = _make_shortcut(in_channels, out_channels)

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        branch = self.conv1(self.modulate1(x, style))
        if not self.residual:
            return branch
        branch = self.conv2(self.modulate2(branch, style))
        return _add_residual(upsample_nearest(self.shortcut(x)), branch)


class Generator(nn.Module):
    latents = LATENT_DIM

    def __init__(self, widths: list[int], grid: tuple[int, int], channels: int, num_classes: int) -> None:
        super().__init__()
        self.grid = grid
        self.embedding = Embedding(num_classes, LATENT_DIM) if num_classes > 1 else None
        input_dim = LATENT_DIM * (2 if num_classes > 1 else 1)
        self.mapping = nn.ModuleList(
            [UnitNormLinear(input_dim, STYLE_DIM, gain=1), UnitNormLinear(STYLE_DIM, STYLE_DIM)]
        )
        self.stem = UnitNormLinear(input_dim, widths[0] * math.prod(grid), gain=1)
        self.blocks = nn.ModuleList(
            GeneratorBlock(*pair, residual=index < len(widths) - 2)
            for index, pair in enumerate(pairwise(widths))
        )
        self.modulate = ModulatedReLU(widths[-1], normalize=False)
        self.head = OutputConv(widths[-1], channels, 1)

    def forward(self, z: Tensor, labels: Tensor) -> Tensor:
        return self.synthesize(*self.map_latents(z, labels))

    def map_latents(self, z: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        if self.embedding is not None:
            z = torch.cat([z, self.embedding(labels)], 1)
        style = z
        for layer in self.mapping:
            style = activate(layer(style))
        x = self.stem(z).unflatten(1, (*self.grid, -1)).movedim(3, 1).to(self.head.precision or z.dtype)
        return self.blocks[0](x, style), style

    def synthesize(self, x: Tensor, style: Tensor) -> Tensor:
        for block in list(self.blocks)[1:]:
            x = block(x, style)
        # The division gives about the standard deviation of a photograph's pixels.
        images = upcast_to_float32(self.head(self.modulate(x, style))) / 2
        return images if self.training else images.clamp(-1, 1)


class CriticBlock(nn.Module):
    """Halves the resolution."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            BiasedReLU(in_channels),
            UnitNormConv(in_channels, in_channels, 3),
            BiasedReLU(in_channels),
            UnitNormConv(in_channels, out_channels, 3, resample="down"),
        )
        self.shortcut = _make_shortcut(in_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return _add_residual(self.shortcut(downsample_mean(x)), self.branch(x))


class Critic(nn.Module):
    """The stem reads 2×2 patches, so `widths[0]` is the channel count at half the image's resolution."""

    def __init__(self, widths: list[int], grid: tuple[int, int], channels: int, num_classes: int) -> None:
        super().__init__()
        self.stem = StemConv(channels * PATCH_SIZE**2, widths[0], 3)
        self.blocks = nn.Sequential(*(CriticBlock(*pair) for pair in pairwise(widths)))
        self.branch = nn.Sequential(BiasedReLU(widths[-1]), UnitNormConv(widths[-1], widths[-1], 3))
        self.activation = BiasedReLU(widths[-1])
        self.head = EqualizedLinear(widths[-1] * math.prod(grid), 1)
        self.embedding = Embedding(num_classes, widths[-1]) if num_classes > 1 else None

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        x = self.blocks(self.stem(F.pixel_unshuffle(images, PATCH_SIZE)))
        features = upcast_to_float32(self.activation(_add_residual(x, self.branch(x)))).movedim(1, 3)
        scores = self.head(features.flatten(1)).squeeze(1)
        if self.embedding is None:
            return scores
        return scores + (features.mean((1, 2)) * self.embedding(labels)).sum(1) / features.shape[3] ** 0.5


def resnet(shape: Shape, width: int, num_classes: int) -> tuple[nn.Module, nn.Module]:
    """`width` is the channel count at 32 px. It doubles with each halving of the resolution."""
    halving_count, grid = shape.get_pyramid()
    min_channels, max_channels = max(width // 4, 4), max(min(4 * width, MAX_CHANNELS), width)
    widths = [min(max(8 * width >> level, min_channels), max_channels) for level in range(halving_count + 1)]
    generator = Generator(widths, grid, shape.channels, num_classes)
    return generator, Critic(widths[-2::-1], grid, shape.channels, num_classes)


def _make_shortcut(in_channels: int, out_channels: int) -> nn.Module:
    if in_channels == out_channels:
        return nn.Identity()
    return UnitNormConv(in_channels, out_channels, 1, gain=1)


def _add_residual(shortcut: Tensor, branch: Tensor) -> Tensor:
    return (shortcut + branch) * math.sqrt(0.5)
