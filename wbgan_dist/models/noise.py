"""Random numbers as a function of the seed, the stream, the step and the row index in the global batch."""

import math
from enum import IntEnum
from typing import Literal

import numpy as np
import torch
from torch import Tensor

Distribution = Literal["standard_normal", "random"]  # methods of NumPy's generator

NOISE_BLOCK_ROWS = 256  # rows per seeded block; a rank samples only the blocks that overlap its rows


class NoiseStream(IntEnum):
    """Add a stream for new noise: an extra column in an existing stream would change its other values."""

    LATENTS = 1
    UNIFORM = 2
    SAMPLE_LATENTS = 3
    SAMPLE_CLASSES = 4
    AUGMENT_FLAGS = 5
    AUGMENT_SCALE = 6


def make_noise(latents: Tensor, shape: tuple[int, ...], index: int = 0) -> Tensor:
    """Return standard normal noise [n, *shape] for a generator's noise input number `index`.

    It is computed on the device, from a counter and the signs of each image's first 32 latents. So the
    generator remains a function of its latents, and truncation does not change the noise.
    """
    signs = latents[:, :32] > 0
    key = _hash((signs.long() << torch.arange(signs.shape[1], device=signs.device)).sum(1, keepdim=True))
    counters = _hash(torch.arange(math.prod(shape), device=signs.device))
    bits = _hash(_hash(key ^ index) ^ counters) >> 9  # 23 bits, which float32 holds exactly
    uniform = (bits.to(torch.promote_types(latents.dtype, torch.float32)) + 0.5) / 2**22 - 1
    return (math.sqrt(2) * torch.erfinv(uniform)).to(latents.dtype).view(-1, *shape)


def _hash(x: Tensor) -> Tensor:
    """A bijection of 32-bit integers with good avalanche, computed in int64 without overflow."""
    for _ in range(2):
        x = ((x >> 16) ^ x) * 0x45D9F3B & 0xFFFFFFFF
    return (x >> 16) ^ x


def sample_noise(
    distribution: Distribution,
    stream: NoiseStream,
    rows: range,
    shape: tuple[int, ...],
    seed: int = 0,
    step: int = 0,
) -> Tensor:
    """Return [len(rows), *shape], sampled on the host so that the values are the same for every device."""
    blocks = []
    for block_start in range(rows.start - rows.start % NOISE_BLOCK_ROWS, rows.stop, NOISE_BLOCK_ROWS):
        rng = np.random.default_rng([stream, seed, step, block_start])
        row_count = min(NOISE_BLOCK_ROWS, rows.stop - block_start)
        blocks.append(getattr(rng, distribution)((row_count, *shape), dtype=np.float32))
    return torch.from_numpy(np.concatenate(blocks)[rows.start % NOISE_BLOCK_ROWS :])
