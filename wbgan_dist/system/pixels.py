"""Convert image tensors between uint8 and floats in [-1, 1], to RGB, and to NumPy."""

import numpy as np
import torch
from torch import Tensor

from wbgan_dist.system.images import NEUTRAL_GREY


def normalize_images(images: Tensor, dtype: torch.dtype) -> Tensor:
    return images.to(dtype) / 127.5 - 1 if images.dtype == torch.uint8 else images.to(dtype)


def to_uint8(images: Tensor) -> Tensor:
    return ((images + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


def to_numpy(images: Tensor) -> np.ndarray:
    """Return `images` [n, C, H, W] as an array [n, H, W, C] on the host."""
    return images.permute(0, 2, 3, 1).contiguous().cpu().numpy()


def convert_to_rgb(images: Tensor) -> Tensor:
    """Return uint8 `images` [n, C, H, W] with three channels: grey repeated, or RGBA over NEUTRAL_GREY."""
    if images.shape[1] != 4:
        return images.expand(-1, 3, -1, -1)
    alpha = images[:, 3:] / 255
    return (images[:, :3] * alpha + NEUTRAL_GREY * (1 - alpha)).round().to(torch.uint8)
