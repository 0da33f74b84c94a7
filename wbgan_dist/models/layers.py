"""The networks' layers, with cheap second derivatives for gradient penalties.

No layer modifies its state in training, so a network is a pure function of its weights. Where `forward` is
optimized, `reference_forward` is its standard PyTorch equivalent.
"""

import math
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wbgan_dist.models.spectral import power_iteration

CHANNELS_LAST = torch.channels_last
CHANNEL_MULTIPLE = 8  # required by cuDNN's tensor core kernels
NEGATIVE_SLOPE = 0.2
RELU_GAIN = math.sqrt(2 / (1 + NEGATIVE_SLOPE**2))  # restores the mean square after the activation


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, groups: int = 1
) -> Tensor:
    """`F.conv2d`, with the gradient with respect to `x` computed as an explicit transposed convolution.

    Autograd's double backward of a convolution is slow. Here it is one convolution and one weight gradient.
    The weight gradient is a separate node, so a backward pass that needs only the input gradient skips it.
    """
    y = F.conv2d(x.detach(), weight, bias, stride, padding, groups=groups)
    return _InputGradient.apply(y, x, weight, stride, padding, groups) if x.requires_grad else y


def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: int,
    padding: int,
    output_padding: list[int],
    groups: int = 1,
) -> Tensor:
    """`F.conv_transpose2d`, with a CPU fast path for DCGAN's output layer.

    Three output channels underutilize SIMD lanes. The 5×5 kernel at stride 2 therefore runs as a 3×3
    convolution with four times as many output channels, followed by a pixel shuffle.
    """
    in_channels, out_channels, *kernel = weight.shape
    is_dcgan_layer = (kernel, stride, padding, output_padding, groups) == ([5, 5], 2, 2, [1, 1], 1)
    if not (x.is_cpu and is_dcgan_layer and out_channels <= 4):
        return F.conv_transpose2d(x, weight, bias, stride, padding, output_padding, groups)
    phases = F.pad(weight, (0, 1, 0, 1)).reshape(in_channels, out_channels, 3, 2, 3, 2).flip(2, 4)
    y = F.conv2d(x, phases.permute(3, 5, 1, 0, 2, 4).reshape(4 * out_channels, in_channels, 3, 3), padding=1)
    n, _, height, width = y.shape
    y = y.permute(0, 2, 3, 1).reshape(n, height, width, 2, 2, out_channels).transpose(2, 3)
    y = y.reshape(n, 2 * height, 2 * width, out_channels)
    return (y if bias is None else y + bias).permute(0, 3, 1, 2)


def leaky_relu(x: Tensor, negative_slope: float) -> Tensor:
    """Leaky ReLU with a detached mask. Autograd's double backward would backpropagate zeros."""
    return _LeakyReLU.apply(x, negative_slope) if x.requires_grad else F.leaky_relu(x, negative_slope)


class _InputGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, y: Tensor, x: Tensor, weight: Tensor, stride: int, padding: int, groups: int
    ) -> Tensor:
        ctx.save_for_backward(weight)
        output_padding = [(x.shape[axis] + 2 * padding - weight.shape[axis]) % stride for axis in (2, 3)]
        ctx.conv_arguments = stride, padding, output_padding, groups
        return y.view_as(y)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (weight,) = ctx.saved_tensors
        grad_input = convolve_transposed(grad_output, weight, None, *ctx.conv_arguments)
        return grad_output, grad_input, None, None, None, None


class _LeakyReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, negative_slope: float) -> Tensor:
        y = F.leaky_relu(x, negative_slope)
        ctx.save_for_backward(y)
        ctx.negative_slope = negative_slope
        return y

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        (y,) = ctx.saved_tensors
        return torch.ops.aten.leaky_relu_backward(grad_output, y.detach(), ctx.negative_slope, True), None


class SpectralNormMixin(nn.Module):
    """A layer whose weight is divided by its largest singular value if `spectral` is set.

    Subclasses override `normalized_weight` to apply another normalization instead.
    """

    weight: Tensor
    u: Tensor | None  # power iteration's estimate of the first left singular vector

    def __init__(self, *args: Any, spectral: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_buffer("u", F.normalize(torch.randn(len(self.weight)), dim=0) if spectral else None)

    def normalized_weight(self) -> Tensor:
        return self.weight if self.u is None else self.weight / power_iteration(self.weight, self.u)[0]


class Linear(SpectralNormMixin, nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.to(self.weight.dtype), self.normalized_weight(), self.bias)


class Embedding(SpectralNormMixin, nn.Embedding):
    def forward(self, labels: Tensor) -> Tensor:
        # A matrix product, because the backward pass of an embedding lookup is not deterministic.
        return F.one_hot(labels, len(self.weight)).to(self.weight.dtype) @ self.normalized_weight()


class ReducedPrecisionMixin(SpectralNormMixin):
    """The base of the convolutions, which are the only layers that run in reduced `precision`."""

    bias: Tensor | None
    precision: torch.dtype | None = None

    def cast_operands(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        dtype = self.precision or weight.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        return x.to(dtype, memory_format=CHANNELS_LAST), weight.to(dtype, memory_format=CHANNELS_LAST), bias


class Conv(ReducedPrecisionMixin, nn.Conv2d):
    """A padded convolution. `resample` adds ×2 nearest upsampling before it, or 2×2 average pooling after."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        resample: Literal["up", "down"] | None = None,
        padding: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.border = kernel_size // 2 if padding is None else padding
        super().__init__(in_channels, out_channels, kernel_size, stride, self.border, **kwargs)
        self.kernel, self.resample = kernel_size, resample
        if resample and self.groups > 1:
            raise ValueError(f"resample={resample!r} requires groups=1, got groups={self.groups}.")

    def reference_forward(self, x: Tensor) -> Tensor:
        x = F.interpolate(x, scale_factor=2) if self.resample == "up" else x
        x = F.conv2d(x, self.normalized_weight(), self.bias, self.stride, self.padding, groups=self.groups)
        return F.avg_pool2d(x, 2) if self.resample == "down" else x

    def forward(self, x: Tensor) -> Tensor:
        weight, padding = self.normalized_weight(), self.border
        if self.resample is None:
            return convolve(*self.cast_operands(x, weight), self.stride[0], padding, self.groups)
        if self.kernel == 1 and self.resample == "down":  # a 1×1 commutes with resampling, so pool first
            return convolve(*self.cast_operands(downsample_mean(x), weight), 1, 0)
        if self.kernel == 1:
            return upsample_nearest(convolve(*self.cast_operands(x, weight), 1, 0))
        # Resampling is a 2×2 box filter at stride 2. Folding it into a 3×3 kernel divides the FLOPs by 2.25.
        weight = F.pad(weight, (1, 1, 1, 1))
        weight = weight[..., 1:, :] + weight[..., :-1, :]
        weight = weight[..., 1:] + weight[..., :-1]
        if self.resample == "down":
            return convolve(*self.cast_operands(x, weight / 4), 2, padding)
        return F.conv_transpose2d(*self.cast_operands(x, weight.flip(2, 3).transpose(0, 1)), 2, padding)


class TransposedConv(ReducedPrecisionMixin, nn.ConvTranspose2d):
    """A transposed convolution that doubles the resolution."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, **kwargs: Any) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, 2, kernel_size // 2, output_padding=1, **kwargs
        )

    def reference_forward(self, x: Tensor) -> Tensor:
        return F.conv_transpose2d(x, self.normalized_weight(), self.bias, 2, self.kernel_size[0] // 2, 1)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        operands = self.cast_operands(x, self.normalized_weight())
        return convolve_transposed(*operands, 2, self.kernel_size[0] // 2, [1, 1])


class Downsample(nn.Module):
    """Halves the resolution with the bilinear filter [1, 3, 3, 1] / 8."""

    def reference_forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, _make_bilinear_filter(x), stride=2, padding=1, groups=x.shape[1])

    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, _make_bilinear_filter(x), None, 2, 1, groups=x.shape[1])


class Upsample(nn.Module):
    """Doubles the resolution with the bilinear filter [1, 3, 3, 1] / 8."""

    def forward(self, x: Tensor) -> Tensor:
        return F.conv_transpose2d(x, 4 * _make_bilinear_filter(x), stride=2, padding=1, groups=x.shape[1])


class ReLU(nn.Module):
    def __init__(self, negative_slope: float = 0.0) -> None:
        super().__init__()
        self.negative_slope = negative_slope

    def reference_forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu(x, self.negative_slope) if self.negative_slope else F.relu(x)

    def forward(self, x: Tensor) -> Tensor:
        return leaky_relu(x, self.negative_slope)


def set_precision(network: nn.Module, precision: torch.dtype | None) -> None:
    for layer in network.modules():
        if isinstance(layer, ReducedPrecisionMixin):
            layer.precision = precision


def upcast_to_float32(x: Tensor) -> Tensor:
    """Return `x` in at least float32. float64 is unchanged."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _make_bilinear_filter(x: Tensor) -> Tensor:
    """Return a 4×4 filter per channel, built on the device: CUDA graphs cannot capture host copies."""
    taps = (2 - torch.arange(-1.5, 2, dtype=x.dtype, device=x.device).abs()) / 4  # [1, 3, 3, 1] / 8
    return torch.outer(taps, taps).repeat(x.shape[1], 1, 1, 1)


def downsample_mean(x: Tensor) -> Tensor:
    """2×2 average pooling as a mean over a view, whose derivatives are broadcasts that Inductor fuses."""
    n, channels, height, width = x.shape
    blocks = x.permute(0, 2, 3, 1).reshape(n, height // 2, 2, width // 2, 2, channels)
    return blocks.mean((2, 4)).permute(0, 3, 1, 2)


def upsample_nearest(x: Tensor) -> Tensor:
    """Nearest ×2 as a broadcast, whose derivative is a sum and not a scatter."""
    n, channels, height, width = x.shape
    blocks = x.permute(0, 2, 3, 1)[:, :, None, :, None].expand(n, height, 2, width, 2, channels)
    return blocks.reshape(n, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)


def activate(x: Tensor) -> Tensor:
    return leaky_relu(x, NEGATIVE_SLOPE)


def normalize_filters(weight: Tensor) -> Tensor:
    """Scale each filter, `weight[i]`, to a mean square of one."""
    return weight * weight.square().mean(tuple(range(1, weight.ndim)), keepdim=True).rsqrt()


class ForcedUnitNorm(SpectralNormMixin):
    """Forced weight normalization (Karras et al., 2024): no bias, and filters of norm `gain` in `forward`.

    The optimizer normalizes the filters after each update, so `train.lr` is the relative step size.
    """

    weight_override: Tensor | None = None  # from `FunctionalModule`, whose filters are normalized already

    def __init__(self, *args: Any, gain: float = RELU_GAIN, **kwargs: Any) -> None:
        super().__init__(*args, bias=False, **kwargs)
        self.filter_rms = gain / math.sqrt(self.weight.shape[1:].numel())

    def reset_parameters(self) -> None:
        self.weight.data = normalize_filters(torch.randn_like(self.weight))

    def normalized_weight(self) -> Tensor:
        if self.weight_override is not None:
            return self.weight_override
        return normalize_filters(self.weight) * self.filter_rms


class UnitNormConv(ForcedUnitNorm, Conv): ...


class UnitNormLinear(ForcedUnitNorm, Linear): ...


class PaddedConv(Conv):
    """A stride-1 convolution to or from an image. On a GPU, its channels are padded to `CHANNEL_MULTIPLE`."""

    def forward(self, x: Tensor) -> Tensor:
        return self.convolve_padded(x) if x.is_cuda else super().forward(x)

    def convolve_padded(self, x: Tensor) -> Tensor:
        in_padding, out_padding = -self.in_channels % CHANNEL_MULTIPLE, -self.out_channels % CHANNEL_MULTIPLE
        weight = F.pad(self.normalized_weight(), (0, 0, 0, 0, 0, in_padding, 0, out_padding))
        x, weight, bias = self.cast_operands(F.pad(x, (0, 0, 0, 0, 0, in_padding)), weight)
        y = convolve(x, weight, None, 1, self.border)[:, : self.out_channels]
        return y if bias is None else y + bias[:, None, None]


class BiasedReLU(nn.Module):
    """A bias for each channel, and leaky ReLU."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        return activate(x + self.bias[:, None, None].to(x.dtype))
