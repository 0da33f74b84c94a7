"""Generate images from a trained generator, reproducibly by seed."""

import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import batched, chain, groupby
from numbers import Integral, Real
from os import PathLike
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL.Image import Image
from torch import Tensor, nn

from wbgan_dist.config.schema import ModelConfig
from wbgan_dist.distributed.collectives import disable_collectives
from wbgan_dist.models.latent_space import LatentSpace, check_truncation_psi, make_loop_times
from wbgan_dist.models.latents import Latents
from wbgan_dist.models.layers import SpectralNormMixin
from wbgan_dist.models.noise import NOISE_BLOCK_ROWS, NoiseStream, sample_noise
from wbgan_dist.models.norms import BatchNorm
from wbgan_dist.models.seeds import Seeds, parse_seeds, split_into_ranges
from wbgan_dist.models.spectral import power_iteration
from wbgan_dist.system.console import log_warning
from wbgan_dist.system.errors import UserError, get_registry_entry
from wbgan_dist.system.gpu import configure_cudnn
from wbgan_dist.system.images import make_grid, make_labeled_grid
from wbgan_dist.system.pixels import to_numpy, to_uint8

CALIBRATION_VERSION = 1  # part of the cache key: increment it when the results of `calibrate` change
CALIBRATION_BATCHES = 16
POWER_ITERATIONS = 10

SeedsOrLatents = Any  # `Seeds`, `Latents`, the path of a .safetensors file of latents, or a list of those


class Sampler(nn.Module):
    """Maps latents [n, self.latents], and labels if the generator is conditional, to images in [-1, 1]."""

    def __init__(self, generator: Any, model: ModelConfig, classes: dict[str, int]) -> None:
        super().__init__()
        self.generator, self.model, self.classes = generator, model, classes
        self.latents: int = generator.latents
        self.preprocessing: dict[str, Any] | None = None  # of the training images, if that is recorded
        self.requires_grad_(False).eval()

    @property
    def block_size(self) -> int:
        """Images per forward pass. It is smaller on a CPU, where large tensors page-fault in every layer."""
        max_pixels = 2**17 if next(self.parameters()).is_cpu else 2**20
        return max(4, min(NOISE_BLOCK_ROWS, max_pixels // self.model.shape.pixel_count))

    def forward(self, z: Tensor | ArrayLike, labels: Tensor | ArrayLike | None = None) -> Tensor:
        """`labels` are class indices or class names. Arguments other than tensors are moved to the device."""
        if labels is None and self.classes:
            raise ValueError(f"This generator needs labels, as indices into {list(self.classes)}; got None.")
        if not isinstance(z, Tensor) or z.shape[1:] != (self.latents,):
            z = self._convert_latents(z)
        if not isinstance(labels, Tensor) or labels.ndim != 1 or labels.dtype != torch.long:
            labels = (
                z.new_zeros(z.shape[0], dtype=torch.long)
                if labels is None
                else convert_labels(labels, self.classes, z)
            )
        with configure_cudnn():
            return self.generator(z, labels)

    def images(
        self,
        seeds: SeedsOrLatents,
        label: str | None = None,
        truncation: float | None = None,
        truncation_psi: float = 1,
    ) -> Tensor:
        """Return one uint8 image per seed, or per row of projected latents: [n, C, H, W].

        `label` is a class name. `truncation` bounds each component of z. `truncation_psi` scales each
        image's distance from the average of its class, as in StyleGAN: 1 is off.
        """
        return torch.cat(list(self.generate_batches(seeds, label, truncation, truncation_psi)))

    def generate_batches(
        self,
        seeds: SeedsOrLatents,
        label: str | None = None,
        truncation: float | None = None,
        truncation_psi: float = 1,
    ) -> Iterator[Tensor]:
        """Yield the result of `images` in batches of `block_size`."""
        image_source = self.make_image_source(label, truncation, truncation_psi)
        for source in split_sources(seeds):
            if not isinstance(source, Latents):
                yield from map(image_source, batched(source, self.block_size))
                continue
            latents, space = self.get_latents(source, label, truncation), LatentSpace(self.generator)
            for start in range(0, len(latents), self.block_size):
                yield space.generate_images(latents[start : start + self.block_size], truncation_psi)

    def interpolate(
        self,
        seeds: SeedsOrLatents,
        label: str | Sequence[str] | None = None,
        truncation: float | None = None,
        truncation_psi: float = 1,
        frame_count: int | None = None,
    ) -> Tensor:
        """Return the uint8 frames of a smooth loop through `images(seeds)`: by default 24 for each."""
        check_truncation_psi(truncation_psi)
        keyframes, space = self.get_keyframes(seeds, label, truncation), LatentSpace(self.generator)
        times = make_loop_times(len(keyframes), frame_count)
        return torch.cat(list(space.interpolate_keyframes(keyframes, times, truncation_psi, self.block_size)))

    def get_keyframes(
        self, seeds: SeedsOrLatents, label: str | Sequence[str] | None, truncation: float | None
    ) -> Latents:
        """Like `get_latents`, but `label` may also give a class for each seed."""
        latents = self.get_latents(seeds, None, truncation)
        return (
            latents if label is None else replace(latents, labels=self.convert_class_names(label, latents.z))
        )

    def convert_class_names(self, label: str | Sequence[str], batch: Tensor) -> Tensor:
        """Return a class index for each row of `batch`, from one class name or one for each row."""
        names = label if isinstance(label, Sequence) and not isinstance(label, str) else [label]
        return convert_labels(list(map(self.get_class_index, names)), self.classes, batch)

    def make_image_source(
        self, label: str | None = None, truncation: float | None = None, truncation_psi: float = 1
    ) -> Callable[[Seeds], Tensor]:
        """Return `images` as a function of seeds that caches its last block. The weights must not change.

        Rounding depends on the batch size, so each seed is always generated with its complete block.
        """
        check_truncation_psi(truncation_psi)
        size, space = self.block_size, None if truncation_psi == 1 else LatentSpace(self.generator)

        @lru_cache(maxsize=1)
        def generate_block(index: int) -> Tensor:
            latents = self.get_latents(range(index * size, (index + 1) * size), label, truncation)
            if space is None:
                return to_uint8(self(latents.z, latents.labels))
            return space.generate_images(latents, truncation_psi)

        return lambda seeds: torch.stack(
            [generate_block(seed // size)[seed % size] for seed in parse_seeds(seeds)]
        )

    def make_grid(
        self,
        seeds: SeedsOrLatents,
        label: str | None = None,
        truncation: float | None = None,
        truncation_psi: float = 1,
    ) -> Image:
        """Return a grid of the images of `seeds`, captioned with their classes if those differ."""
        sources = [  # latents are checked only here, so that a warning is not repeated
            self.get_latents(source) if isinstance(source, Latents) else source
            for source in split_sources(seeds)
        ]
        images = self.images(sources, label, truncation, truncation_psi)
        return self.tile_images(images, self.get_latents(sources, label).labels.tolist())

    def tile_images(self, images: Tensor, labels: Sequence[int], captions: Sequence[str] = ()) -> Image:
        """`captions`, one for each image, go below the class names. Without them, one class is unnamed."""
        pixels = to_numpy(images)
        if self.classes and (captions or len(set(labels)) > 1):
            return make_labeled_grid(pixels, labels, list(self.classes), captions)
        return make_labeled_grid(pixels, range(len(images)), captions) if captions else make_grid(pixels)

    def get_latents(
        self, seeds: SeedsOrLatents, label: str | None = None, truncation: float | None = None
    ) -> Latents:
        """Return the latents of seeds, and projected latents that are checked against this generator."""
        parts = [self._convert_source(source, label, truncation) for source in split_sources(seeds)]
        return Latents.concatenate(parts)

    def _convert_source(
        self, source: Sequence[int] | Latents, label: str | None, truncation: float | None
    ) -> Latents:
        if not isinstance(source, Latents):
            z, labels = self.inputs(source, label, truncation)
            return Latents(z, labels, z.new_zeros(len(z), 1))
        if truncation is not None:
            raise UserError("truncation applies only to seeds. For projected latents, use truncation_psi.")
        latents, space, count = source, LatentSpace(self.generator), source.labels.numel()
        shapes = [list(latents.z.shape), list(latents.w_offsets.shape)]
        expected = [[count, self.latents], [count, sum(space.part_sizes)]]
        if not count or shapes not in (expected, [expected[0], [count, 1]]):
            raise UserError(
                f"This generator needs z and w_offsets of shapes {expected}, got {shapes}. "
                "Project the images with this generator."
            )
        if latents.generator_checksum and latents.generator_checksum != space.compute_checksum():
            log_warning(
                "The latents were projected with other weights or another step, so the images differ. "
                "Give the same run and --step as to `wbgan project`."
            )
        z = self._convert_latents(latents.z)
        labels = convert_labels(
            latents.labels if label is None else [self.get_class_index(label)], self.classes, z
        )
        return Latents(z, labels, latents.w_offsets.to(z))

    def inputs(
        self, seeds: Seeds, label: str | None = None, truncation: float | None = None, seed: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Return latents and labels. Without `label`, classes are sampled at their data set frequencies.

        `seeds` are row indices into a noise stream, one per image, and `seed` seeds that stream.
        """
        ranges = split_into_ranges(seeds := parse_seeds(seeds))
        stream, shape = NoiseStream.SAMPLE_LATENTS, (self.latents,)
        z = torch.cat([sample_noise("standard_normal", stream, rows, shape, seed) for rows in ranges])
        if truncation is not None:  # keep the quantile, so that a seed's image stays similar
            if not (isinstance(truncation, Real) and truncation >= 0):
                raise UserError(f"truncation must be a non-negative number, got {truncation!r}.")
            if self.model.arch == "resnet":
                _warn_of_low_contrast(truncation)
            mass = torch.erf(torch.tensor(truncation / 2**0.5, dtype=torch.float64))
            z = 2**0.5 * torch.erfinv(torch.erf(z.double() / 2**0.5) * mass)
        parameter, labels = next(self.parameters()), self.sample_labels(seeds, label, seed)
        return z.to(parameter, non_blocking=True), labels.to(parameter.device, non_blocking=True)

    def sample_labels(self, seeds: Seeds, label: str | None = None, seed: int = 0) -> Tensor:
        """Return the labels of `inputs`, on the host."""
        seeds, stream = parse_seeds(seeds), NoiseStream.SAMPLE_CLASSES
        if label is not None:
            return torch.full((len(seeds),), self.get_class_index(label))
        counts = torch.tensor(list(self.classes.values()) or [1], dtype=torch.float64)
        uniform = torch.cat(
            [sample_noise("random", stream, rows, (), seed) for rows in split_into_ranges(seeds)]
        )
        return torch.searchsorted(counts.cumsum(0), uniform.double() * counts.sum(), right=True)

    def get_class_index(self, label: str) -> int:
        if not self.classes:
            raise UserError(
                f"Cannot select {label!r}: this generator has no classes (model.conditional=false)."
            )
        if not isinstance(label, str | Integral):
            raise UserError(
                f"label must be one class name, such as {next(iter(self.classes))!r}, got {label!r}."
            )
        return get_registry_entry(
            {name: index for index, name in enumerate(self.classes)}, str(label), "class"
        )

    def _convert_latents(self, z: Tensor | ArrayLike) -> Tensor:
        expected = f"z must be numbers of shape [n, {self.latents}]"
        try:
            tensor = torch.atleast_2d(z if isinstance(z, Tensor) else torch.from_numpy(np.array(z, float)))
        except (TypeError, ValueError):
            raise UserError(f"{expected}, got {reprlib.repr(z)}.") from None
        if tensor.shape[1:] != (self.latents,):
            raise UserError(f"{expected}, got {list(tensor.shape)}. For seeds, call `images`.")
        return tensor.to(next(self.parameters()))

    @torch.no_grad()
    @disable_collectives()
    def calibrate(self, is_ema: bool, balance_classes: bool = False) -> Self:
        """Estimate batch norm statistics and, if `is_ema`, singular vectors, identically on all ranks."""
        recorded: dict[nn.Module, list[Tensor]] = defaultdict(list)
        hooks = []
        for layer in self.modules():
            if isinstance(layer, BatchNorm):
                hooks.append(layer.register_forward_pre_hook(partial(_record_statistics, recorded[layer])))
            elif is_ema and isinstance(layer, SpectralNormMixin) and layer.u is not None:
                for _ in range(POWER_ITERATIONS):  # `u` was estimated for the non-EMA weights
                    layer.u = power_iteration(layer.weight, layer.u)[1]
        batch_size = max(16, min(64, 2**20 // self.model.shape.pixel_count))
        for start in range(0, CALIBRATION_BATCHES * batch_size, batch_size) if hooks else ():
            z, labels = self.inputs(range(start, start + batch_size), seed=1)
            if balance_classes and self.classes:  # as in the training batches, and not as in the data
                rows = range(start, start + batch_size)
                uniform = sample_noise("random", NoiseStream.SAMPLE_CLASSES, rows, (), 1).double()
                labels = (uniform * len(self.classes)).to(labels)
            self(z, labels)
        for hook in hooks:
            hook.remove()
        for layer, statistics in recorded.items():
            layer.mean, layer.variance = map(torch.clone, torch.stack(statistics).mean(0))
        return self


def convert_labels(labels: Tensor | ArrayLike, classes: Iterable[str], batch: Tensor) -> Tensor:
    """Convert class names or indices to an index for each row of `batch`, on its device."""
    index_by_name = {name: index for index, name in enumerate(classes)}
    values = (labels if isinstance(labels, Tensor) else np.array(labels, object)).flatten().tolist()
    indices = [
        get_registry_entry(index_by_name, value, "class")
        if index_by_name and isinstance(value, str)
        else value
        for value in values
    ]
    valid_indices = range(max(len(index_by_name), 1))
    if len(indices) not in (1, len(batch)):
        raise UserError(f"Give one class, or one for each of the {len(batch)} images, got {len(indices)}.")
    if not all(index in valid_indices for index in indices):
        raise UserError(
            f"labels must be class names or indices from 0 to {valid_indices[-1]}, "
            f"got {reprlib.repr(labels)}."
        )
    return batch.new_tensor(indices, dtype=torch.long).expand(len(batch))


def split_sources(seeds: SeedsOrLatents) -> list[Sequence[int] | Latents]:
    """Return the loaded latents and the parsed seeds in order, with adjacent integers in one sequence."""
    if isinstance(seeds, PathLike) or (isinstance(seeds, str) and seeds.endswith(".safetensors")):
        return [Latents.load(seeds)]
    if not (isinstance(seeds, list | tuple) and seeds):
        return [seeds if isinstance(seeds, Latents) else parse_seeds(seeds)]
    sources: list[Sequence[int] | Latents] = []
    for is_integer, items in groupby(seeds, lambda item: isinstance(item, int | np.integer)):
        group = list(items)
        sources += [parse_seeds(group)] if is_integer else chain(*map(split_sources, group))
    return sources


@cache  # once, although `inputs` runs for each block of seeds
def _warn_of_low_contrast(truncation: float) -> None:
    log_warning(
        f"truncation={truncation:g} shortens z, which lowers the contrast of a resnet generator's images. "
        "For StyleGAN's truncation, use --truncation-psi 0.7 (truncation_psi in Python)."
    )


def _record_statistics(recorded: list[Tensor], layer: nn.Module, inputs: tuple[Tensor]) -> None:
    """Make `layer` normalize with this batch's statistics, as in training, and record them."""
    layer.mean, layer.variance = BatchNorm.compute_statistics(*inputs)
    recorded.append(torch.stack([layer.mean, layer.variance]))
