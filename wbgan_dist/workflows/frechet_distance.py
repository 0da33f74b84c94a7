"""The FID of `wbgan eval` as a `torchmetrics.Metric`, for users' own training loops."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from wbgan_dist.config.schema import DEFAULT_EXTRACTOR
from wbgan_dist.config.shape import CHANNEL_SUFFIXES, Shape
from wbgan_dist.data.dataset import ImageSet
from wbgan_dist.data_tools.images import PreprocessingOverrides, prepare_images
from wbgan_dist.distributed.context import DistributedContext
from wbgan_dist.evaluation.evaluator import Evaluator, get_default_batch_size, resolve_extractor_name
from wbgan_dist.evaluation.extractors import Extractor
from wbgan_dist.evaluation.features import add_to_sums
from wbgan_dist.evaluation.metrics import Gaussian, compute_frechet_distance
from wbgan_dist.system.arguments import convert_arguments
from wbgan_dist.system.errors import UserError
from wbgan_dist.workflows.evaluate import check_crop, is_statistics

CLIPPING_MARGIN = 16  # of 255; a generator without a final tanh overshoots a little
MAX_CLIPPED_FRACTION = 0.05


class FrechetDistance(Metric):
    """The Fréchet distance between the images given to `update` and real images.

    `real` is anything that `wbgan eval --real` takes, and its statistics are cached on disk. Without it,
    real images come from `update(images, real=True)`. `value_range` gives the values of black and white in
    floating-point images. `size`, `channels` and `crop` apply to `real`. Other keywords go to `Metric`.
    """

    higher_is_better = is_differentiable = full_state_update = False
    plot_lower_bound = 0.0

    @convert_arguments
    def __init__(
        self,
        real: str | os.PathLike[str] | None = None,
        *,
        extractor: str | None = None,
        value_range: tuple[float, float] | None = None,
        weights: str | os.PathLike[str] | None = None,
        size: int | str | None = None,
        channels: int | None = None,
        crop: str | None = None,
        fp32: bool = False,
        **metric_options: Any,
    ) -> None:
        super().__init__(**metric_options)
        if value_range and not 0 < value_range[1] - value_range[0] < math.inf:
            raise UserError(f"value_range must be (LOW, HIGH) with finite LOW < HIGH, got {value_range}.")
        self._real_path = None if real is None else os.path.expanduser(real)  # noqa: PTH111 (may be a URL)
        self._overrides = PreprocessingOverrides(size, channels, crop)
        if (real is None or is_statistics(str(self._real_path))) and (size or channels or crop):
            raise UserError("size, channels and crop apply only if `real` is a path of images. Omit them.")
        if isinstance(self._real, Path):
            extractor = resolve_extractor_name(self._real, extractor, None)
        self._extractor_name, self._value_range = extractor or DEFAULT_EXTRACTOR, value_range
        self._weights, self._fp32 = Path(weights).expanduser() if weights else None, fp32
        self._extractor: Extractor | None = None
        self._evaluator: Evaluator | None = None
        self._shape: Shape | None = None  # of all images, once it is known
        feature_dim = self._load_extractor().feature_dim
        shapes = {"count": (), "total": (feature_dim,), "products": (feature_dim,) * 2, "pixel_counts": (5,)}
        for side in ("fake",) if self._evaluator else ("fake", "real"):
            for name, shape in shapes.items():
                self.add_state(f"{side}_{name}", torch.zeros(shape, dtype=torch.float64), "sum")

    @torch.inference_mode()  # the sums are inference tensors after a `reset` in that mode
    def update(self, images: Tensor, real: bool = False) -> None:
        """Add `images` [n, C, H, W]: uint8, or floating-point within `value_range`."""
        extractor = self._load_extractor()
        self._validate_images(images, real)
        count, total, products, pixel_counts = self._get_sums("real" if real else "fake")
        low, high = self._value_range if self._value_range and images.is_floating_point() else (0, 255)
        for batch in images.split(get_default_batch_size(self.device)) if len(images) else ():
            values = (batch.to(self.device, torch.float32) - low) * (255 / (high - low))
            is_clipped = (values < -CLIPPING_MARGIN) | (values > 255 + CLIPPING_MARGIN)
            masks = values.isfinite(), ~values.isfinite(), is_clipped, values < 127, values > 2
            pixel_counts += torch.stack([mask.sum() for mask in masks])
            add_to_sums(total, products, extractor(values.round().clamp(0, 255).to(torch.uint8))[0])
        count += len(images)

    def forward(self, images: Tensor, real: bool = False) -> Tensor:
        """Add `images`, and return their own distance. `Metric.forward` loses the sums if it raises."""
        self._validate_images(images, real)
        if self._real_path is None or len(images) < 2:
            raise UserError(
                "Calling the metric scores one batch, which needs a `real` path and at least 2 images. "
                "Call `update` and `compute` instead."
            )
        return super().forward(images, real)

    def compute(self) -> Tensor:
        """Return the distance as a float64 scalar. The first call may extract the features of `real`."""
        self._load_extractor()
        fake = self._compute_gaussian("fake")
        real = self._evaluator.load_real_gaussian() if self._evaluator else self._compute_gaussian("real")
        return fake.mean.new_tensor(compute_frechet_distance(real, fake))

    def reset(self) -> None:
        super().reset()
        if self._real_path is None:
            self._shape = None

    def __getstate__(self) -> dict[str, Any]:
        """Omit the network and the open images, which a copy loads again."""
        state = super().__getstate__() | {"_extractor": None, "_evaluator": None}
        state.pop("_real", None)
        return state

    def _apply(self, fn: Callable, exclude_state: Sequence[str] = "") -> nn.Module:
        """Change only the device. `Metric` would let a parent's `to(torch.bfloat16)` round the sums."""
        device = fn(torch.zeros(1, device=self.device)).device
        return super()._apply(lambda tensor: tensor.to(device), exclude_state)

    @cached_property
    def _real(self) -> ImageSet | Path | None:
        if self._real_path is None:
            return None
        if is_statistics(self._real_path):
            return Path(self._real_path)
        images, transform = prepare_images(self._real_path, self._overrides)
        check_crop(self._real_path, transform.to_dict(), self._overrides.crop)
        return images

    def _load_extractor(self) -> Extractor:
        """Return the extractor on the metric's device. Each process loads its own, without a collective."""
        if self._extractor and self._extractor.device == self.device:
            return self._extractor
        context = DistributedContext(rank=0, world_size=1, local_rank=0, device=self.device, cpu_group=None)
        name, weights = self._extractor_name, self._weights
        if self._real is None:
            self._extractor = Extractor(name, context, weights, self.device.type == "cuda" and not self._fp32)
            return self._extractor
        self._evaluator = Evaluator(self._real, context, extractor=name, weights=weights, fp32=self._fp32)
        self._extractor, metadata = self._evaluator.extractor, self._evaluator.metadata
        if metadata["resolution"]:  # another tool's statistics do not record it
            self._shape = Shape.parse(metadata["resolution"], metadata["channels"] or 3)
        return self._extractor

    def _get_sums(self, side: str) -> list[Tensor]:
        return [getattr(self, f"{side}_{name}") for name in ("count", "total", "products", "pixel_counts")]

    def _validate_images(self, images: Tensor, real: bool) -> None:
        if real and self._real_path is not None:
            raise UserError("The real images are those of the `real` path. Omit that path, or real=True.")
        if not isinstance(images, Tensor):
            raise UserError(f"images must be a torch.Tensor [n, C, H, W], got {type(images).__name__}.")
        if images.ndim != 4 or images.shape[1] not in CHANNEL_SUFFIXES:
            raise UserError(
                f"images must have the shape [n, C, H, W] with C of 1, 3 or 4, got {list(images.shape)}. "
                "For [n, H, W, C], pass images.permute(0, 3, 1, 2)."
            )
        if images.dtype != torch.uint8 and not (images.is_floating_point() and self._value_range):
            raise UserError(
                f"images must be torch.uint8, got {images.dtype}. For floating-point images, create the "
                "metric with the values of black and white, such as value_range=(-1, 1) or (0, 1)."
            )
        if not images.is_cpu and images.device != self.device:
            raise UserError(f"images are on {images.device}. Move the metric with .to('{images.device}').")
        shape = Shape(images.shape[2], images.shape[3], images.shape[1])
        self._shape = self._shape or shape
        if shape != self._shape:
            raise UserError(
                f"images are {shape}, but the real or earlier images are {self._shape}. Resize them, or "
                f"create the metric from real images with size={shape.size!r} and channels={shape.channels}."
            )

    def _compute_gaussian(self, side: str) -> Gaussian:
        count, total, products, pixel_counts = self._get_sums(side)
        finite_count, invalid_count, clipped_count, below_half_count, above_black_count = (
            pixel_counts.tolist()
        )
        if count < 2:
            raise UserError(f"The distance needs at least 2 {side} images from `update`, got {int(count)}.")
        if invalid_count or not total.isfinite().all():
            raise UserError(f"The {side} images or their features contain NaN or infinite values.")
        symptoms = {
            f"{clipped_count / finite_count:.0%} of their values are outside it": (
                clipped_count > MAX_CLIPPED_FRACTION * finite_count
            ),
            "none of their values is in its lower half": not below_half_count,
            "they are all black": not above_black_count,
        }
        for symptom in filter(symptoms.get, symptoms):  # not errors, since a poor generator can cause them
            expected = (
                f"value_range={self._value_range}" if self._value_range else "the uint8 range, 0 to 255"
            )
            warnings.warn(f"The {side} images do not seem to use {expected}: {symptom}.", stacklevel=2)
        return Gaussian.from_sums(int(count), total, products)
