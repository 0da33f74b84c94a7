"""BigGAN (Brock et al., 2018) without attention, as in the WBGAN paper."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wbgan_dist.config.shape import Shape
from wbgan_dist.models.layers import Conv, Embedding, Linear, ReLU, SpectralNormMixin, upcast_to_float32
from wbgan_dist.models.norms import BatchNorm, ConditionalBatchNorm

LATENT_DIM = 120
EMBEDDING_DIM = 128

# resolution: (generator channels, critic channels), as multiples of `width`
CHANNEL_MULTIPLIERS = {
    32: ([4, 4, 4, 4], [4, 4, 4, 4]),
    64: ([16, 16, 8, 4, 2], [1, 2, 4, 8, 16]),
    128: ([16, 16, 8, 4, 2, 1], [1, 2, 4, 8, 16, 16]),
    256: ([16, 16, 8, 8, 4, 2, 1], [1, 2, 4, 8, 8, 16, 16]),
    # The authors have no critic at 512 px. This is their 1024 px critic without its last block.
    512: ([16, 16, 8, 8, 4, 2, 1, 1], [1, 1, 2, 4, 8, 8, 16, 16]),
    1024: ([16, 16, 16, 8, 8, 4, 2, 1, 1], [1, 1, 2, 4, 8, 8, 16, 16, 16]),
}


class GeneratorBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, condition_dim: int) -> None:
        super().__init__()
        self.norm1 = ConditionalBatchNorm(in_channels, condition_dim)
        self.conv1 = Conv(in_channels, out_channels, 3, resample="up", spectral=True)
        self.norm2 = ConditionalBatchNorm(out_channels, condition_dim)
        self.conv2 = Conv(out_channels, out_channels, 3, spectral=True)
        self.shortcut = Conv(in_channels, out_channels, 1, resample="up", spectral=True)
        self.relu = ReLU()

    def reference_forward(self, x: Tensor, condition: Tensor) -> Tensor:
        return self._forward_modulated(x, [linear(condition) for linear in self._get_condition_layers()])

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        weights = [linear.normalized_weight() for linear in self._get_condition_layers()]
        product = F.linear(condition, torch.cat(weights))  # one kernel launch instead of four
        return self._forward_modulated(x, product.split([len(weight) for weight in weights], 1))

    def _get_condition_layers(self) -> list[Linear]:
        return [self.norm1.gain, self.norm1.bias, self.norm2.gain, self.norm2.bias]

    def _forward_modulated(self, x: Tensor, gains_and_biases: Sequence[Tensor]) -> Tensor:
        h = self.conv1(self.relu(self.norm1(x, *gains_and_biases[:2])))
        return self.conv2(self.relu(self.norm2(h, *gains_and_biases[2:]))) + self.shortcut(x)


class Generator(nn.Module):
    def __init__(self, widths: list[int], grid: tuple[int, int], channels: int, num_classes: int) -> None:
        super().__init__()
        self.grid = grid
        self.chunk = LATENT_DIM // len(widths)  # the size of the stem's and each block's latent chunk
        self.latents = self.chunk * len(widths)
        self.embedding = Embedding(num_classes, EMBEDDING_DIM)
        self.stem = Linear(self.chunk, widths[0] * math.prod(grid), spectral=True)
        condition_dim = EMBEDDING_DIM + self.chunk
        self.blocks = nn.ModuleList(GeneratorBlock(*pair, condition_dim) for pair in pairwise(widths))
        self.head = nn.Sequential(BatchNorm(widths[-1]), ReLU(), Conv(widths[-1], channels, 3, spectral=True))

    def forward(self, z: Tensor, labels: Tensor) -> Tensor:
        return self.synthesize(*self.map_latents(z, labels))

    def map_latents(self, z: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        stem_chunk, first_chunk, *chunks = z.split(self.chunk, 1)
        embedding = self.embedding(labels)
        x = self.stem(stem_chunk).unflatten(1, (-1, *self.grid)).contiguous(memory_format=torch.channels_last)
        return self.blocks[0](x, torch.cat([embedding, first_chunk], 1)), embedding, *chunks

    def synthesize(self, x: Tensor, embedding: Tensor, *chunks: Tensor) -> Tensor:
        for block, chunk in zip(list(self.blocks)[1:], chunks, strict=True):
            x = block(x, torch.cat([embedding, chunk], 1))
        return upcast_to_float32(self.head(x)).tanh()


class CriticBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, is_first: bool, downsample: bool) -> None:
        super().__init__()
        resample: Literal["down"] | None = "down" if downsample else None
        self.entry = nn.Identity() if is_first else ReLU()
        self.conv1 = Conv(in_channels, out_channels, 3, spectral=True)
        self.relu = ReLU()
        self.conv2 = Conv(out_channels, out_channels, 3, resample=resample, spectral=True)
        self.shortcut: nn.Module = nn.Identity()
        if downsample or in_channels != out_channels:
            self.shortcut = Conv(in_channels, out_channels, 1, resample=resample, spectral=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2(self.relu(self.conv1(self.entry(x)))) + self.shortcut(x)


class Critic(nn.Module):
    def __init__(self, widths: list[int], downsample_count: int, channels: int, num_classes: int) -> None:
        super().__init__()
        self.blocks = nn.Sequential()
        for index, pair in enumerate(pairwise([channels, *widths])):
            self.blocks.append(CriticBlock(*pair, is_first=index == 0, downsample=index < downsample_count))
        self.relu = ReLU()
        self.head = Linear(widths[-1], 1, spectral=True)
        self.embedding = Embedding(num_classes, widths[-1], spectral=True)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        features = upcast_to_float32(self.relu(self.blocks(images))).sum((2, 3))
        return self.head(features).squeeze(1) + (self.embedding(labels) * features).sum(1)


def biggan(shape: Shape, width: int, num_classes: int) -> tuple[nn.Module, nn.Module]:
    halving_count, grid = shape.get_pyramid()
    resolution = 4 * 2**halving_count  # of the square image with the same `halving_count`

    generator_widths, critic_widths = ([width * n for n in row] for row in CHANNEL_MULTIPLIERS[resolution])
    downsample_count = 2 if resolution == 32 else len(critic_widths) - 1
    generator = Generator(generator_widths, grid, shape.channels, num_classes)
    critic = Critic(critic_widths, downsample_count, shape.channels, num_classes)
    for layer in (*generator.modules(), *critic.modules()):
        if isinstance(layer, SpectralNormMixin):
            nn.init.orthogonal_(layer.weight)
    return generator, critic
