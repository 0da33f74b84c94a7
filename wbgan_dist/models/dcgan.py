"""DCGAN (Radford et al., 2015) as in the WBGAN paper: 5×5 kernels, and instance norm in the critic."""

import math
from itertools import pairwise

from torch import Tensor, nn

from wbgan_dist.config.shape import Shape
from wbgan_dist.models.layers import Conv, Linear, ReLU, TransposedConv, upcast_to_float32
from wbgan_dist.models.norms import BatchNorm, InstanceNorm
from wbgan_dist.system.errors import UserError


class Generator(nn.Module):
    latents = 100

    def __init__(self, widths: list[int], grid: tuple[int, int], channels: int) -> None:
        super().__init__()
        self.grid, stem_dim = grid, widths[0] * math.prod(grid)
        self.stem = nn.Sequential(Linear(self.latents, stem_dim, bias=False), BatchNorm(stem_dim), ReLU())
        self.blocks = nn.Sequential()
        for in_channels, out_channels in pairwise(widths):
            conv = TransposedConv(in_channels, out_channels, 5, bias=False)
            self.blocks.append(nn.Sequential(conv, BatchNorm(out_channels), ReLU()))
        self.head = TransposedConv(widths[-1], channels, 5)

    def forward(self, z: Tensor, labels: Tensor) -> Tensor:
        return self.synthesize(*self.map_latents(z, labels))

    def map_latents(self, z: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        return (self.blocks[0](self.stem(z).unflatten(1, (-1, *self.grid))),)

    def synthesize(self, x: Tensor) -> Tensor:
        return upcast_to_float32(self.head(self.blocks[1:](x))).tanh()


class Critic(nn.Module):
    def __init__(
        self, widths: list[int], grid: tuple[int, int], channels: int, norm: type[nn.Module]
    ) -> None:
        super().__init__()
        self.stem = nn.Sequential(Conv(channels, widths[0], 5, stride=2), ReLU(0.2))
        self.blocks = nn.Sequential()
        for in_channels, out_channels in pairwise(widths):
            conv = Conv(in_channels, out_channels, 5, stride=2)
            self.blocks.append(nn.Sequential(conv, norm(out_channels), ReLU(0.2)))
        self.head = Linear(widths[-1] * math.prod(grid), 1)  # the paper's unpadded 4×4 convolution

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(images)).flatten(1)).squeeze(1)


def dcgan(
    shape: Shape, width: int, num_classes: int, norm: type[nn.Module] = InstanceNorm
) -> tuple[nn.Module, nn.Module]:
    if num_classes > 1:
        raise UserError(
            f"DCGAN takes no classes, got {num_classes}. Set model.arch to wbgan, biggan or r3gan, or set "
            "model.conditional=false."
        )
    halving_count, grid = shape.get_pyramid()
    widths = [width * min(2**level, 16) for level in range(halving_count)]
    return Generator(widths[::-1], grid, shape.channels), Critic(widths, grid, shape.channels, norm)
