"""Whitening of the critic's input: it amplifies high frequencies and chroma, which are weak in photographs.

It is not a layer of the critic, because the gradient penalty is taken with respect to the whitened image.
"""

import math
from functools import cache

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from wbgan_dist.config.schema import ModelConfig

FREQUENCY_EXPONENT = 0.75  # gain ∝ frequency ** exponent. About 1.3 would flatten a photograph's spectrum
CHROMA_GAIN = 2.5
NYQUIST_GAIN = 3.4  # at an axis's highest frequency. It roughly preserves the pixels' standard deviation


def preprocess_critic_input(images: Tensor, model: ModelConfig) -> Tensor:
    return whiten(images) if model.whiten else images


def whiten(images: Tensor) -> Tensor:
    """Apply a fixed, invertible linear filter in the DCT domain."""
    row_dct, column_dct, gains = _get_filter(*images.shape[2:], images.dtype, images.device)
    return row_dct.T @ (row_dct @ scale_chroma(images, CHROMA_GAIN) @ column_dct.T * gains) @ column_dct


def scale_chroma(images: Tensor, gain: Tensor | float) -> Tensor:
    """Multiply each pixel's difference from its grey level by `gain`. An alpha channel is unchanged."""
    grey = images[:, :3].mean(1, keepdim=True)
    return keep_alpha(grey + gain * (images - grey), images)


def keep_alpha(transformed: Tensor, original: Tensor) -> Tensor:
    return torch.cat([transformed[:, :3], original[:, 3:]], 1) if original.shape[1] == 4 else transformed


@cache
def _get_filter(height: int, width: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    """Return each axis's DCT matrix and each frequency's gain, as real tensors also during a trace."""
    with _disable_current_modes(), torch.inference_mode(False):
        row_dct, row_frequencies = _make_dct_basis(height)
        column_dct, column_frequencies = _make_dct_basis(width)
        min_frequency = 1 / min(height, width)  # gives the mean a nonzero gain
        squared_frequencies = row_frequencies[:, None] ** 2 + column_frequencies**2 + min_frequency**2
        gains = NYQUIST_GAIN * squared_frequencies ** (FREQUENCY_EXPONENT / 2)
        return tuple(x.to(device, dtype) for x in (row_dct, column_dct, gains))


def _make_dct_basis(side: int) -> tuple[Tensor, Tensor]:
    """Return the orthonormal DCT matrix and its frequencies. Unlike the DFT, it does not wrap around."""
    indices = torch.arange(side, dtype=torch.float64, device="cpu")
    basis = torch.cos(math.pi * (indices / side)[:, None] * (indices + 0.5))
    return basis / basis.norm(dim=1, keepdim=True), indices / side
