"""DiffAugment (Zhao et al., 2020) and scaling, as pure functions of presampled uniform noise."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wbgan_dist.models.whitening import keep_alpha, scale_chroma

# An image's noise row holds DiffAugment's parameters, its three flags, and then scale's flag and parameters.
DIFFAUGMENT_PARAMETER_COUNT, DIFFAUGMENT_FLAG_COUNT, SCALE_PARAMETER_COUNT = 7, 3, 4
SCALE_FLAG_COLUMN = DIFFAUGMENT_PARAMETER_COUNT + DIFFAUGMENT_FLAG_COUNT
MAX_LOG_SCALE, MAX_LOG_ASPECT, MAX_SCALE_SHIFT = 0.25, 0.12, 1 / 16


def jitter_color(images: Tensor, uniform: Tensor) -> Tensor:
    brightness, saturation, contrast = uniform.T[:, :, None, None, None]
    colors = scale_chroma(images + (brightness - 0.5), 2 * saturation)
    mean = colors[:, :3].mean((1, 2, 3), keepdim=True)
    return keep_alpha(mean + (colors - mean) * (contrast + 0.5), images)


def translate(images: Tensor, uniform: Tensor) -> Tensor:
    """Shift by up to an eighth of each side, with zero padding."""
    row_shift, column_shift = (
        _to_integers(axis_noise, side // 8 * 2 + 1) - side // 8
        for axis_noise, side in zip(uniform.T, images.shape[2:], strict=True)
    )
    return _Shift.apply(images, row_shift, column_shift)


class _Shift(torch.autograd.Function):
    """The backward pass is the inverse shift. Autograd's would be a scatter, with an atomic add per pixel."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, row_shift: Tensor, column_shift: Tensor) -> Tensor:
        ctx.save_for_backward(row_shift, column_shift)
        n, _, height, width = images.shape
        batch, rows, columns = (torch.arange(length, device=images.device) for length in (n, height, width))
        rows, columns = rows + row_shift + height // 8, columns + column_shift + width // 8
        padded = F.pad(images.permute(0, 2, 3, 1), (0, 0, width // 8, width // 8, height // 8, height // 8))
        return padded[batch[:, None, None], rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        row_shift, column_shift = ctx.saved_tensors
        return _Shift.apply(gradient, -row_shift, -column_shift), None, None


def apply_cutout(images: Tensor, uniform: Tensor) -> Tensor:
    """Zero a rectangle of half each side."""
    inside = []
    for axis_noise, side in zip(uniform.T, images.shape[2:], strict=True):
        offsets = torch.arange(side, device=images.device) - _to_integers(axis_noise, side + 1)
        inside.append((offsets >= -side // 4) & (offsets < side // 4))
    return images * ~(inside[0][:, None, :, None] & inside[1][:, None, None, :])


def apply_scale(images: Tensor, uniform: Tensor) -> Tensor:
    """Zoom, stretch and shift, with bilinear interpolation and reflection at the borders.

    As two matrix products it is deterministic and twice differentiable, which `F.grid_sample` is not.
    """
    zoom, aspect, row_shift, column_shift = (2 * uniform - 1).T[:, :, None]
    zoom, aspect = MAX_LOG_SCALE * zoom, MAX_LOG_ASPECT * aspect
    rows = _make_resampling_matrices(images.shape[2], zoom + aspect, row_shift)
    columns = _make_resampling_matrices(images.shape[3], zoom - aspect, column_shift)
    return rows @ images @ columns.mT


def _make_resampling_matrices(side: int, log_scale: Tensor, shift: Tensor) -> Tensor:
    """[n, 1, side, side]: the weight of each input pixel in each output pixel."""
    index, last_index = torch.arange(side, dtype=shift.dtype, device=shift.device), side - 1
    position = (index - last_index / 2) * log_scale.exp() + last_index / 2 + shift * (MAX_SCALE_SHIFT * side)
    reflected = last_index - (last_index - position.abs()).abs()
    return (1 - (reflected[:, None, :, None] - index).abs()).clamp(min=0)


# name: (transform, the noise columns of its parameters, the noise column of its per-image on/off flag)
AUGMENTATIONS = {
    "color": (jitter_color, slice(0, 3), DIFFAUGMENT_PARAMETER_COUNT),
    "translation": (translate, slice(3, 5), DIFFAUGMENT_PARAMETER_COUNT + 1),
    "cutout": (apply_cutout, slice(5, 7), DIFFAUGMENT_PARAMETER_COUNT + 2),
    "scale": (apply_scale, slice(SCALE_FLAG_COLUMN + 1, None), SCALE_FLAG_COLUMN),
}


def augment(images: Tensor, noise: Tensor, names: Sequence[str]) -> Tensor:
    for name in names:
        transform, parameter_columns, flag_column = AUGMENTATIONS[name]
        is_applied = noise[:, flag_column, None, None, None] > 0
        images = torch.where(is_applied, transform(images, noise[:, parameter_columns]), images)
    return images


def _to_integers(uniform: Tensor, count: int) -> Tensor:
    """Return [n, 1] integers in [0, count), clamped because Inductor autotunes on arbitrary inputs."""
    return (uniform[:, None] * count).long().clamp(0, count - 1)
