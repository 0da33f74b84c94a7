"""The shallow networks: one convolution per resolution, unit-norm filters, and no batch statistics."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wbgan_dist.config.shape import Shape
from wbgan_dist.models.layers import Conv, Embedding, Linear, ReLU, SpectralNormMixin, upcast_to_float32

LATENT_DIM = 64
EMBEDDING_DIM = 64
NEGATIVE_SLOPE = 0.2
RELU_GAIN = math.sqrt(2 / (1 + NEGATIVE_SLOPE**2))
# Filters are normalized in `forward`, so the effective learning rate is lr / ‖weight‖.
INIT_STD = 0.03


class WeightNorm(SpectralNormMixin):
    """Weight normalization (Salimans and Kingma, 2016), with a fixed gain that compensates for the ReLU."""

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=INIT_STD)
        nn.init.zeros_(self.get_parameter("bias"))

    def normalized_weight(self) -> Tensor:
        return RELU_GAIN * F.normalize(self.weight.flatten(1)).view(self.weight.shape)


class Equalized(SpectralNormMixin):
    """Equalized learning rate (Karras et al., 2018): standard normal weights, scaled in the forward pass."""

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.get_parameter("bias"))

    def normalized_weight(self) -> Tensor:
        return self.weight / math.sqrt(self.weight[0].numel())


class WeightNormConv(WeightNorm, Conv): ...


class WeightNormLinear(WeightNorm, Linear): ...


class EqualizedConv(Equalized, Conv): ...


class EqualizedLinear(Equalized, Linear): ...


class PixelNorm(nn.Module):
    """Scales the channels at each position to a mean square of 1."""

    def forward(self, x: Tensor) -> Tensor:
        return (x * (upcast_to_float32(x).square().mean(1, keepdim=True) + 1e-4).rsqrt()).to(x.dtype)


class Generator(nn.Module):
    latents = LATENT_DIM

    def __init__(self, widths: list[int], grid: tuple[int, int], channels: int, num_classes: int) -> None:
        super().__init__()
        self.grid = grid
        self.embedding = Embedding(num_classes, EMBEDDING_DIM) if num_classes > 1 else None
        input_dim = LATENT_DIM + EMBEDDING_DIM * (num_classes > 1)
        self.stem = WeightNormLinear(input_dim, widths[0] * math.prod(grid))
        self.blocks = nn.Sequential()
        for in_channels, out_channels in pairwise(widths):
            conv = WeightNormConv(in_channels, out_channels, 3, resample="up")
            self.blocks.append(nn.Sequential(PixelNorm(), ReLU(NEGATIVE_SLOPE), conv))
        self.head = nn.Sequential(ReLU(NEGATIVE_SLOPE), EqualizedConv(widths[-1], channels, 1))

    def forward(self, z: Tensor, labels: Tensor) -> Tensor:
        return self.synthesize(*self.map_latents(z, labels))

    def map_latents(self, z: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        if self.embedding is not None:
            z = torch.cat([z, self.embedding(labels)], 1)
        return (self.blocks[0](self.stem(z).unflatten(1, (*self.grid, -1)).movedim(3, 1)),)

    def synthesize(self, x: Tensor) -> Tensor:
        # The division gives about the standard deviation of a photograph's pixels.
        images = upcast_to_float32(self.head(self.blocks[1:](x))) / 2
        return images if self.training else images.clamp(-1, 1)


class Critic(nn.Module):
    def __init__(self, widths: list[int], grid: tuple[int, int], num_classes: int) -> None:
        super().__init__()
        self.blocks = nn.Sequential()
        for in_channels, out_channels in pairwise(widths):
            conv = WeightNormConv(in_channels, out_channels, 4, stride=2, padding=1)
            self.blocks.append(nn.Sequential(conv, ReLU(NEGATIVE_SLOPE)))
        self.head = EqualizedLinear(widths[-1] * math.prod(grid), 1, bias=False)
        self.embedding = Embedding(num_classes, widths[-1]) if num_classes > 1 else None

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        features = upcast_to_float32(self.blocks(images)).movedim(1, 3)
        scores = self.head(features.flatten(1)).squeeze(1)
        if self.embedding is None:
            return scores
        return scores + (features.mean((1, 2)) * self.embedding(labels)).sum(1) / features.shape[3] ** 0.5


def wbgan(shape: Shape, width: int, num_classes: int) -> tuple[nn.Module, nn.Module]:
    halving_count, grid = shape.get_pyramid()
    widths = [width * min(2**level, 16) for level in range(halving_count + 1)]
    generator = Generator(widths[::-1], grid, shape.channels, num_classes)
    return generator, Critic([shape.channels, *widths[1:]], grid, num_classes)
