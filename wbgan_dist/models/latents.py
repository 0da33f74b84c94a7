"""The inputs that determine a batch of images, and their file format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from wbgan_dist.system.errors import UserError
from wbgan_dist.system.files import write_atomically

TENSOR_NAMES = ("z", "labels", "w_offsets")
CHECKSUM_KEY = "generator_sha256"


@dataclass(frozen=True)
class Latents:
    """An image's w is that of its `z` and class, plus its row of `w_offsets`. Indexing selects images."""

    z: Tensor  # [n, generator.latents]
    labels: Tensor  # [n] class indices, which are 0 for an unconditional generator
    w_offsets: Tensor  # [n, the size of w], or [n, 1] of zeros
    generator_checksum: str | None = None  # of the weights that the images were projected with

    def __len__(self) -> int:
        return len(self.z)

    def __getitem__(self, index: Any) -> Self:
        rows = torch.arange(len(self))[index].reshape(-1)
        return replace(self, z=self.z[rows], labels=self.labels[rows], w_offsets=self.w_offsets[rows])

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """The result has no checksum."""
        w_size = max(part.w_offsets.shape[1] for part in parts)
        tensors = [(part.z, part.labels, part.w_offsets.expand(-1, w_size)) for part in parts]
        z, labels, w_offsets = map(torch.cat, zip(*tensors, strict=True))
        return cls(z, labels, w_offsets)

    def save(self, path: str | PathLike[str]) -> None:
        tensors = {name: getattr(self, name).cpu().contiguous() for name in TENSOR_NAMES}
        with write_atomically(Path(path).expanduser()) as temporary_path:
            metadata = {CHECKSUM_KEY: self.generator_checksum or ""}
            temporary_path.write_bytes(safetensors.torch.save(tensors, metadata))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        try:
            with safetensors.safe_open(Path(path).expanduser(), "pt") as file:
                z, labels, w_offsets = map(file.get_tensor, TENSOR_NAMES)
                checksum = (file.metadata() or {}).get(CHECKSUM_KEY)
            if z.ndim != 2 or not len(z):
                raise ValueError(f"z must be a matrix with at least one row, got shape {list(z.shape)}")
            if not (z.isfinite().all() and w_offsets.isfinite().all()):
                raise ValueError("z or w_offsets has NaN or infinite values")
        except (safetensors.SafetensorError, OSError, ValueError) as error:
            raise UserError(
                f"Cannot read latents from {path} ({error}). Give the latents.safetensors of `wbgan project`."
            ) from None
        return cls(z, labels, w_offsets, checksum)
