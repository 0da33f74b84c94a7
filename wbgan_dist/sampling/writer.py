"""Write a trained generator's samples: one file per image, a grid, an array or an interpolation."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from wbgan_dist.data.layout import CLASS_NAMES_ARRAY
from wbgan_dist.models.latent_space import LatentSpace, check_truncation_psi, make_loop_times
from wbgan_dist.models.latents import Latents
from wbgan_dist.models.sampler import Sampler, SeedsOrLatents, split_sources
from wbgan_dist.models.seeds import MAX_SEEDS
from wbgan_dist.sampling import formats
from wbgan_dist.sampling.formats import ANIMATION_SUFFIXES, IMAGE_SUFFIXES, VIDEO_CODECS
from wbgan_dist.sampling.labels import create_directories, get_directory_name, update_metadata
from wbgan_dist.system.console import log_info, track_progress
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.files import check_overwrite
from wbgan_dist.system.images import make_grid, to_pil_image
from wbgan_dist.system.pixels import to_numpy
from wbgan_dist.system.run_layout import check_output_path

MAX_PIXELS = 2**28  # in one grid or GIF, which is held in memory
STRIP_COLUMNS = 9
DEFAULT_FPS = 20
# What looks like a file extension. Directory names such as `psi0.7` and `run.v2` do not match.
FILE_SUFFIX = re.compile(r"\.([a-z][a-z0-9]{2,3}|pt|h5|gz|7z|parquet|safetensors)")
SEED_FILE_NAME = re.compile(r"seed-(\d+)\.png")


def get_output_suffix(path: Path) -> str:
    """Return the lowercase suffix that selects the format, or "" if `path` names a directory."""
    suffix = path.suffix.lower()
    if suffix in (*IMAGE_SUFFIXES, *VIDEO_CODECS, ".npz"):
        return suffix
    if FILE_SUFFIX.fullmatch(suffix) and not path.is_dir():
        raise UserError(
            f"Cannot write a {suffix} file. Use .png, .jpg or .pdf for a grid, .gif, .mp4 or .webm for an "
            f"animation, or .npz for an array. If {path} should be a directory, create it first."
        )
    return ""


class SampleSet(NamedTuple):
    paths: list[str]  # relative to an output directory
    labels: list[int]
    batches: Iterator[Tensor]  # lazy


@dataclass(frozen=True)
class SampleWriter:
    sampler: Sampler
    label: str | None = None
    truncation: float | None = None
    truncation_psi: float = 1
    overwrite: bool = False

    def __post_init__(self) -> None:
        check_truncation_psi(self.truncation_psi)

    def select_samples(self, selection: SeedsOrLatents) -> SampleSet:
        paths, labels, batches = [], [], []
        for source in split_sources(selection):
            if isinstance(source, Latents):
                source = self.sampler.get_latents(source, self.label, self.truncation)
                paths += [f"latent-{row:06d}.png" for row in range(len(source))]
                labels += source.labels.tolist()
            else:
                paths += map(_get_seed_file_name, source)
                labels += self.sampler.sample_labels(source, self.label).tolist()
            batches.append(self._generate_batches(source, self.label))
        return SampleSet(paths, labels, chain.from_iterable(batches))

    def select_per_class(self, count: int) -> SampleSet:
        """Each class has its own range of seeds, because one seed gives similar images in all classes."""
        names = list(self.sampler.classes)
        if not names:
            raise UserError(
                "--per-class needs a generator with classes (model.conditional=true). Use --seeds."
            )
        indices = range(len(names)) if self.label is None else [self.sampler.get_class_index(self.label)]
        if count * len(indices) > MAX_SEEDS:
            raise UserError(f"--per-class gives {count * len(indices):,} images; the limit is {MAX_SEEDS:,}.")
        paths, labels, batches = [], [], []
        for index in indices:
            seeds = range(index * count, (index + 1) * count)
            directory = get_directory_name(names[index], index)
            paths += [f"{directory}/{_get_seed_file_name(seed)}" for seed in seeds]
            labels += [index] * count
            batches.append(self._generate_batches(seeds, names[index]))
        return SampleSet(paths, labels, chain.from_iterable(batches))

    def write_images(self, samples: SampleSet, output_directory: Path) -> None:
        paths, names = [output_directory / path for path in samples.paths], list(self.sampler.classes)
        if not self.overwrite:
            _reject_existing_seeds(samples.paths, output_directory)
        self._validate_output(paths, images_in_memory=1)
        create_directories(dict.fromkeys(path.parent for path in paths))
        if names:  # first, so that an interrupted command leaves no image without a label
            class_names = (names[label] for label in samples.labels)
            records = dict(zip(samples.paths, class_names, strict=True))
            if earlier_count := update_metadata(output_directory, records):
                log_info(f"{output_directory} also has {earlier_count:,} samples from earlier commands.")
        remaining_paths = track_progress(paths, "Sampling")
        with ThreadPoolExecutor() as pool:
            for images in samples.batches:
                batch_paths = list(islice(remaining_paths, len(images)))
                list(pool.map(Image.Image.save, map(to_pil_image, to_numpy(images)), batch_paths))
        next(remaining_paths, None)  # closes the progress bar
        log_info(f"Wrote {len(paths):,} images to {output_directory}.")

    def write_file(self, samples: SampleSet, path: Path, captions: Sequence[str] = ()) -> None:
        """Write a grid, or an .npz file. `captions`, one for each image, apply to a grid."""
        count, names = len(samples.labels), list(self.sampler.classes)
        is_array = path.suffix.lower() == ".npz"
        self._validate_output([path], 1 if is_array else count)
        if is_array:
            labels = np.array(samples.labels)
            arrays = {"labels": labels, CLASS_NAMES_ARRAY: np.array(names)[labels]} if names else {}
            formats.write_npz(samples.batches, path, count, self.sampler.model.shape, **arrays)
        else:
            images = torch.cat(list(samples.batches))
            formats.write_image(self.sampler.tile_images(images, samples.labels, captions), path)
        log_info(f"Wrote {path}.")

    def write_interpolation(
        self, source: Sequence[int] | Latents, paths: list[Path], frame_count: int | None, fps: float | None
    ) -> None:
        """Write a loop to each path. A still image gets a strip with one row per consecutive pair instead."""
        loop_times = make_loop_times(len(source), frame_count)
        strip_times = (torch.arange(len(source) - 1)[:, None] + torch.linspace(0, 1, STRIP_COLUMNS)).flatten()
        suffixes = {path: path.suffix.lower() for path in paths}
        for path, suffix in suffixes.items():
            times = loop_times if suffix in ANIMATION_SUFFIXES else strip_times
            self._validate_output([path], len(times) if suffix in IMAGE_SUFFIXES else 1)
        keyframes = self.sampler.get_latents(source, self.label, self.truncation)
        shape, space = self.sampler.model.shape, LatentSpace(self.sampler.generator)

        def generate_frames(times: Tensor) -> Iterator[Tensor]:
            size = self.sampler.block_size
            batches = space.interpolate_keyframes(keyframes, times, self.truncation_psi, size)
            return track_progress(batches, "Interpolating", len(times.split(size)))

        for path, suffix in suffixes.items():
            if suffix in ANIMATION_SUFFIXES:
                formats.write_animation(generate_frames(loop_times), path, fps or DEFAULT_FPS)
            elif suffix in VIDEO_CODECS:
                formats.write_video(generate_frames(loop_times), path, shape, fps or DEFAULT_FPS)
            elif suffix == ".npz":
                formats.write_npz(generate_frames(loop_times), path, len(loop_times), shape)
            else:
                frames = to_numpy(torch.cat(list(generate_frames(strip_times))))
                formats.write_image(make_grid(frames, STRIP_COLUMNS), path)
            log_info(f"Wrote {path}.")

    def _generate_batches(self, source: Sequence[int] | Latents, label: str | None) -> Iterator[Tensor]:
        return self.sampler.generate_batches(source, label, self.truncation, self.truncation_psi)

    def _validate_output(self, paths: list[Path], images_in_memory: int) -> None:
        if (pixel_count := images_in_memory * self.sampler.model.shape.pixel_count) > MAX_PIXELS:
            raise UserError(
                f"{paths[0]} would have {pixel_count:,} pixels; the limit is {MAX_PIXELS:,}. "
                "Select fewer images, or write a directory, an .npz file or an .mp4 file."
            )
        check_output_path(paths[0])  # all are under one directory
        for path in paths:
            check_overwrite(path, self.overwrite)


def _get_seed_file_name(seed: int) -> str:
    return f"seed-{seed:06d}.png"


def _reject_existing_seeds(file_names: list[str], output_directory: Path) -> None:
    matches = (SEED_FILE_NAME.fullmatch(path.name) for path in output_directory.glob("seed-*"))
    existing_seeds = {match[0]: int(match[1]) for match in matches if match}
    if name := next(filter(existing_seeds.__contains__, file_names), None):
        next_seed = max(existing_seeds.values()) + 1
        raise UserError(
            f"{output_directory / name} exists already. Choose another path, add --overwrite, "
            f"or continue with --seeds {next_seed}-{next_seed + len(file_names) - 1}."
        )
