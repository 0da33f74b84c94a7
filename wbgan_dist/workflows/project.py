"""`wbgan project`: find the latents from which a generator reconstructs given images."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wbgan_dist.config.schema import SinkhornConfig
from wbgan_dist.models.latent_space import LatentSpace
from wbgan_dist.models.latents import Latents
from wbgan_dist.models.sampler import Sampler
from wbgan_dist.sampling.formats import write_image
from wbgan_dist.sampling.targets import list_images, read_targets
from wbgan_dist.step.features import FeatureMaps
from wbgan_dist.system.console import log_info, track_progress
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.files import check_overwrite
from wbgan_dist.system.gpu import configure_cudnn
from wbgan_dist.system.images import make_grid, to_pil_image
from wbgan_dist.system.pixels import normalize_images, to_numpy
from wbgan_dist.system.run_layout import check_output_path

LATENTS_FILE, COMPARISON_FILE = "latents.safetensors", "comparison.png"
COMPARISON_PAIR_COUNT, COMPARISON_COLUMNS = 32, 8
CANDIDATE_COUNT, CANDIDATE_SEED, THUMBNAIL_SIDE = 512, 3, 16
FEATURE_STAGES = (0, 1, 2)
PERCEPTUAL_WEIGHT = 0.1
Z_LR, OFFSET_LR = 0.25, 0.1
Z_ONLY_FRACTION = 0.5  # of the steps, before the offsets start to change
Z_PENALTY, OFFSET_PENALTY = 0.002, 0.01


class Projector:
    """Optimizes z, and then also a penalized offset in W for the detail that no z generates."""

    def __init__(self, sampler: Sampler, label: str | None, extractor: str, weights: str | None) -> None:
        if extractor != "pixels" and not str(extractor).startswith("timm:"):
            raise UserError(f"The extractor must be timm:NAME or pixels, got {extractor!r}.")
        self.space, self.network = LatentSpace(sampler.generator), None
        self.z, self.labels = sampler.inputs(range(CANDIDATE_COUNT), label, seed=CANDIDATE_SEED)
        if extractor != "pixels":
            settings = SinkhornConfig(features=extractor, weights=weights)
            self.network = FeatureMaps(settings, sampler.model.shape, self.z.device, self.z.dtype)
        blocks = zip(self.z.split(sampler.block_size), self.labels.split(sampler.block_size), strict=True)
        self.thumbnails = torch.cat([_make_thumbnails(sampler(*block)) for block in blocks])
        self.w_std = self.space.map_reference_latents(int(self.labels[0])).std(0)

    @configure_cudnn()
    def project_batch(self, pixels: Tensor, steps: int, title: str) -> Latents:
        """Losses are summed over the images and Adam is elementwise, so the images do not interact."""
        targets = normalize_images(pixels.to(self.z.device), self.z.dtype)
        target_maps = self._extract_features(targets)
        nearest = torch.cdist(_make_thumbnails(targets), self.thumbnails).argmin(1)
        z, labels = self.z[nearest].requires_grad_(), self.labels[nearest]
        offsets = z.new_zeros(len(z), len(self.w_std), requires_grad=True)  # in units of `w_std`
        optimizer = torch.optim.Adam([{"params": [z]}, {"params": [offsets]}], betas=(0.9, 0.99))
        z_group, offset_group = optimizer.param_groups
        for step in track_progress(range(steps), title):
            progress = (step + 1) / steps
            decay = math.sin(math.pi / 2 * min(1, 3 * (1 - step / steps))) ** 2  # over the last third
            z_group["lr"], offset_group["lr"] = Z_LR * decay, OFFSET_LR * decay * (progress > Z_ONLY_FRACTION)
            w = self.space.compute_w(Latents(z, labels, offsets * self.w_std))
            images = self.space.synthesize(w, labels)
            losses = (images - targets).square().mean((1, 2, 3))
            for actual, expected in zip(self._extract_features(images), target_maps, strict=True):
                losses = losses + PERCEPTUAL_WEIGHT * (actual - expected).square().sum(1).mean((1, 2))
            # Only a z longer than a typical sample is penalized, so that the generator's own are unbiased.
            losses = losses + Z_PENALTY * (z.square().mean(1) - 1).relu()
            losses = losses + OFFSET_PENALTY * offsets.square().mean(1)
            z.grad, offsets.grad = torch.autograd.grad(losses.sum(), [z, offsets])
            optimizer.step()
        return Latents(z.detach().cpu(), labels.cpu(), (offsets.detach() * self.w_std).cpu())

    def _extract_features(self, images: Tensor) -> list[Tensor]:
        """Return maps of unit-norm channel vectors, as LPIPS (Zhang et al., 2018) does before its weights."""
        maps = self.network.extract_maps(self.network.resize(images), FEATURE_STAGES) if self.network else []
        return [F.normalize(feature_map, eps=1e-4) for feature_map in maps]


def project_images(
    sampler: Sampler,
    targets: Tensor,
    label: str | Sequence[str] | None,
    steps: int,
    batch_size: int | None,
    extractor: str,
    weights: str | os.PathLike[str] | None,
) -> Latents:
    """`targets` is the result of `read_targets`. `label` is one class name, or one for each target."""
    batch_size = max(1, sampler.block_size // 4) if batch_size is None else batch_size
    for name, count in {"steps": steps, "batch_size": batch_size}.items():
        if not (isinstance(count, Integral) and count > 0):
            raise UserError(f"{name} must be a positive integer, got {name}={count!r}.")
    labels = targets.new_zeros(len(targets)) if label is None else sampler.convert_class_names(label, targets)
    row_groups = [(labels == index).nonzero()[:, 0] for index in labels.unique()]
    weights_path = str(Path(weights).expanduser()) if weights else None
    results: list[Latents] = []
    batch_count = sum(math.ceil(len(rows) / batch_size) for rows in row_groups)
    for rows in row_groups:  # the initial z and the offsets' scale depend on the class
        class_name = None if label is None else list(sampler.classes)[labels[rows[0]]]
        projector = Projector(sampler, class_name, extractor, weights_path)
        for batch_rows in rows.split(int(batch_size)):
            title = f"Projecting batch {len(results) + 1} of {batch_count}"
            results.append(projector.project_batch(targets[batch_rows], steps, title))
    latents = Latents.concatenate(results)[torch.cat(row_groups).argsort()]
    return replace(latents, generator_checksum=projector.space.compute_checksum())


def write_projection(
    sampler: Sampler, sources: Sequence[Path], output_directory: Path, overwrite: bool, **options: Any
) -> None:
    """Write the latents, each image's reconstruction, and a grid of the first targets beside theirs."""
    images = list_images(sources)
    paths = [output_directory / f"{row:04d}-{image.stem[:50]}.png" for row, image in enumerate(images)]
    check_output_path(paths[0])
    for path in output_directory / LATENTS_FILE, output_directory / COMPARISON_FILE, *paths:
        check_overwrite(path, overwrite)
    targets = read_targets(images, sampler)
    output_directory.mkdir(parents=True, exist_ok=True)  # fails now if it is not writable
    latents = project_images(sampler, targets, **options)
    latents.save(output_directory / LATENTS_FILE)
    reconstructions = torch.cat([batch.cpu() for batch in sampler.generate_batches(latents)])
    for path, pixels in zip(paths, to_numpy(reconstructions), strict=True):
        write_image(to_pil_image(pixels), path)
    pairs = torch.stack(
        [targets[:COMPARISON_PAIR_COUNT], reconstructions[:COMPARISON_PAIR_COUNT]], 1
    ).flatten(0, 1)
    write_image(
        make_grid(to_numpy(pairs), min(len(pairs), COMPARISON_COLUMNS)), output_directory / COMPARISON_FILE
    )
    errors = [(a.float() - b).square().mean() for a, b in zip(targets, reconstructions, strict=True)]
    psnr = 10 * (255**2 / torch.stack(errors).quantile(0.5)).log10()
    log_info(
        f"Wrote {len(paths):,} images and their latents to {output_directory}. Median PSNR: {psnr:.1f} dB."
    )


def _make_thumbnails(images: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(images, THUMBNAIL_SIDE).flatten(1)
