"""Normalization layers, with statistics in at least float32.

Each `reference_forward` is the standard PyTorch equivalent of its `forward`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wbgan_dist.distributed import collectives
from wbgan_dist.models.layers import Linear, upcast_to_float32

EPS = 1e-5

_batch_count = ContextVar("batch_count", default=1)


@contextmanager
def split_batch_norm(batch_count: int) -> Iterator[None]:
    """Make batch statistics treat their input as `batch_count` concatenated, separate batches."""
    token = _batch_count.set(batch_count)
    try:
        yield
    finally:
        _batch_count.reset(token)


class BatchNorm(nn.Module):
    """Uses the global batch's statistics in training, and those from `Sampler.calibrate` in eval mode."""

    mean: Tensor
    variance: Tensor

    def __init__(self, channels: int, affine: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels)) if affine else None
        self.bias = nn.Parameter(torch.zeros(channels)) if affine else None
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("variance", torch.ones(channels))

    def reference_forward(self, x: Tensor) -> Tensor:
        return F.batch_norm(x, None, None, self.weight, self.bias, training=True, eps=EPS)

    def forward(self, x: Tensor) -> Tensor:
        mean, variance = self.compute_statistics(x) if self.training else (self.mean, self.variance)
        return _normalize(x, mean, variance, self.weight, self.bias)

    @staticmethod
    def compute_statistics(x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and variance: [C], or [n, C] under `split_batch_norm`."""
        if (batch_count := _batch_count.get()) == 1:
            return _all_reduce_moments(*_compute_moments(x, (0, *range(2, x.ndim))))
        stack = x.unflatten(0, (batch_count, -1))
        mean, variance = _all_reduce_moments(*_compute_moments(stack, (1, *range(3, stack.ndim))))
        return mean.repeat_interleave(stack.shape[1], 0), variance.repeat_interleave(stack.shape[1], 0)


class ConditionalBatchNorm(nn.Module):
    """Batch norm with a per-image gain and bias, which the caller computes with the layers of those names."""

    def __init__(self, channels: int, condition_dim: int) -> None:
        super().__init__()
        self.norm = BatchNorm(channels, affine=False)
        self.gain = Linear(condition_dim, channels, bias=False, spectral=True)
        self.bias = Linear(condition_dim, channels, bias=False, spectral=True)

    def reference_forward(self, x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        return self.norm(x) * (1 + gain[..., None, None]) + bias[..., None, None]

    def forward(self, x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        return self.reference_forward(upcast_to_float32(x), gain, bias).to(x.dtype)


class MinibatchStd(nn.Module):
    """Appends a channel with the global batch's standard deviation, averaged over all features (ProGAN)."""

    def forward(self, x: Tensor) -> Tensor:
        _, variance = BatchNorm.compute_statistics(x.flatten(1))
        std = (variance + EPS).sqrt().mean(-1).view(-1, *[1] * (x.ndim - 1))
        return torch.cat([x, std.to(x.dtype).expand_as(x[:, :1])], 1)


class InstanceNorm(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def reference_forward(self, x: Tensor) -> Tensor:
        return F.instance_norm(x, weight=self.weight, bias=self.bias, eps=EPS)

    def forward(self, x: Tensor) -> Tensor:
        return _normalize(x, *_compute_moments(x, (2, 3)), self.weight, self.bias)


def _compute_moments(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return the mean and variance in one pass. Shifting by one of the values avoids cancellation."""
    x = upcast_to_float32(x)
    shift = x.detach()[tuple(slice(1) if axis in axes else slice(None) for axis in range(x.ndim))]
    shifted = x - shift
    mean = shifted.mean(axes)
    return shift.squeeze(axes) + mean, (shifted * shifted).mean(axes) - mean.square()


def _all_reduce_moments(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    if collectives.get_world_size() == 1:
        return mean, variance
    # Raw moments are averaged over the ranks in one collective. float64 keeps their difference accurate.

    raw_moments = torch.stack([mean.double(), variance + mean.double().square()])
    first_moment, second_moment = collectives.all_reduce_mean(raw_moments)
    return first_moment.to(mean.dtype), (second_moment - first_moment.square()).to(mean.dtype)


def _normalize(x: Tensor, mean: Tensor, variance: Tensor, gain: Tensor | None, bias: Tensor | None) -> Tensor:
    spatial_broadcast = (..., *[None] * (x.ndim - 2))
    scale = (variance + EPS).rsqrt()
    y = (x - mean[spatial_broadcast]) * (scale if gain is None else scale * gain)[spatial_broadcast]
    return (y if bias is None else y + bias[spatial_broadcast]).to(x.dtype)
