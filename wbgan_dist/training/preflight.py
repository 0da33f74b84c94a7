"""Checks that `wbgan train` and `wbgan doctor` run before any write, and hints for out-of-memory errors."""

import os
import resource
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch
from rich.filesize import decimal

from wbgan_dist.checkpoint.hub import is_hub_model
from wbgan_dist.checkpoint.resume import ResumePoint
from wbgan_dist.checkpoint.run_directory import RunDirectory
from wbgan_dist.checkpoint.serialization import list_checkpoints
from wbgan_dist.config.presets import resolve_for_run
from wbgan_dist.config.schema import Config, Role
from wbgan_dist.data.dataset import Dataset, open_dataset
from wbgan_dist.data.storage import MissingFileError
from wbgan_dist.distributed.context import DistributedContext
from wbgan_dist.evaluation.evaluator import Evaluator
from wbgan_dist.evaluation.extractors import read_weights
from wbgan_dist.evaluation.features import CRITIC_GAP_BATCH_SIZE, wait_for_read
from wbgan_dist.models import ARCHITECTURES_WITHOUT_BATCH_STATISTICS
from wbgan_dist.system.console import log_info, log_warning
from wbgan_dist.system.errors import StopRequestedError, UserError, get_exhausted_memory_type
from wbgan_dist.system.urls import get_scheme, redact_url
from wbgan_dist.training.accelerate_config import apply_accelerate_settings
from wbgan_dist.training.grids import GridLayout
from wbgan_dist.training.stopping import StopRequest
from wbgan_dist.training.trackers import get_tracker_classes

MAX_FORECAST_OUTPUTS = 1000  # evaluations or grids; a run with more is treated as open-ended
OVERLAP_SAMPLE_COUNT = 1000  # held-out and training images that are compared for duplicates
EVALUATION_MEMORY_HINT = "Lower eval.batch_size."


def gather_device_names(context: DistributedContext) -> list[str]:
    """Return each rank's device name."""
    gpu = torch.cuda.get_device_properties(context.device) if context.device.type == "cuda" else None
    gpu_uuids = [uuid for uuid in context.all_gather_object(gpu and str(gpu.uuid)) if uuid]
    if len(set(gpu_uuids)) < len(gpu_uuids):
        raise UserError(
            f"{len(gpu_uuids)} processes share {len(set(gpu_uuids))} GPUs. Start one process for each GPU."
        )
    return context.all_gather_object(gpu.name if gpu else "CPU")


def summarize_devices(devices: list[str]) -> str:
    return ", ".join(f"{count} × {name}" for name, count in Counter(devices).items())


def check_run_paths(config: Config) -> None:
    for key, path in {"run.dir": config.run.dir, "run.init_from": config.run.init_from}.items():
        if path and get_scheme(path) and not (key == "run.init_from" and is_hub_model(path)):
            raise UserError(f"{key}={redact_url(path)} is a URL. It must be a local or mounted directory.")


def adopt_recorded_recipe(config: Config, point: ResumePoint | None, context: DistributedContext) -> Config:
    """Replace the settings that come only from a preset or a default with those of the resumed run."""
    with context.propagate_errors():
        resolved = (
            resolve_for_run(config, point.manifest.model_dump(), point.latest_config)
            if point
            else resolve_for_run(config, None)
        )
    if point:
        resolved = _inherit_validation_path(resolved, point.latest_config.data.validation, context)
    requested = config.to_flat_dict()
    if keys := [key for key, value in resolved.to_flat_dict().items() if value != requested[key]]:
        log_info(
            f"{config.run.dir} keeps its own {', '.join(keys)}, where the preset has other values. "
            "To use those, choose another run.dir, or set them on the command line."
        )
    return resolved


def _inherit_validation_path(config: Config, recorded: str | None, context: DistributedContext) -> Config:
    """Keep an omitted data.validation if it is a local path. A URL is recorded without its credentials."""
    path = None if "validation" in config.data.model_fields_set else recorded
    if all(context.all_gather_object(path and Path(path).exists())):
        return config.replace({"data.validation": path})
    if path:
        log_warning(
            f"The previous start had data.validation={path}, which is not a local directory on every node. "
            "Set data.validation again, or evaluations will omit critic_gap and validation_fid."
        )
    return config


def resolve_config(config: Config, context: DistributedContext) -> Config:
    """Apply the launcher's settings to `config`, and validate the result for this job."""
    with context.propagate_errors():
        config = apply_accelerate_settings(config)
        get_tracker_classes(config.log.trackers)
    check_run_paths(config)
    batch_size, divisor = config.train.batch_size, context.world_size * config.train.accumulate
    if batch_size % divisor:
        divisor_text = f"{context.world_size} processes"
        divisor_text += f" × train.accumulate={config.train.accumulate}" * (config.train.accumulate > 1)
        raise UserError(
            f"train.batch_size={batch_size} is the global batch, and {divisor_text} do not divide it. "
            f"Change the process count, or use train.batch_size={batch_size + -batch_size % divisor}."
        )
    return config


def warn_of_ignored_lengths(config: Config) -> None:
    """If the length is set in several units, only the first in schema order applies."""
    defaults = Config().to_flat_dict()
    lengths = config.select_by_role(Role.LENGTH).items()
    specified = [f"{key}={value}" for key, value in lengths if value != defaults[key]]
    for ignored in specified[1:]:
        log_warning(f"{ignored} is ignored, because {specified[0]} is also set. Remove one.")


def warn_of_pruning(config: Config, point: ResumePoint, directory: RunDirectory) -> None:
    """Warn if this start lowers `checkpoint.keep` so far that its next save deletes checkpoints."""
    keep, previous_keep = config.checkpoint.keep, point.manifest.config["checkpoint"]["keep"]
    count = sum(step <= point.step for step in directory.run_on_writer_ranks(list_checkpoints) or ())
    if keep < previous_keep and keep <= count:
        log_warning(
            f"checkpoint.keep was {previous_keep} and is now {keep}, so the next save deletes up to "
            f"{count + 1 - keep} of the run's {count} checkpoints. To retain them, send SIGKILL before that "
            f"save, and restart with checkpoint.keep={previous_keep}."
        )


def _open_configured_dataset(
    config: Config, key: str, path: str, retry_until: Callable[[], object] | None
) -> Dataset:
    try:
        return open_dataset(path, config.model.shape, cache_gb=config.data.cache_gb, retry_until=retry_until)
    except MissingFileError as error:
        raise UserError(f"{error} If the shards are elsewhere, add {key}=PATH.") from None


def open_training_dataset(
    config: Config, context: DistributedContext, retry_until: Callable[[], object] | None = None
) -> Dataset:
    with context.propagate_errors():
        dataset = _open_configured_dataset(config, "data.path", config.data.require_path(), retry_until)
    if len(dataset) < config.train.batch_size:
        raise UserError(
            f"The data has {len(dataset)} images, fewer than train.batch_size={config.train.batch_size}. "
            "Lower the batch size, or add images."
        )
    if config.data.balance_classes and sum(dataset.class_counts) != len(dataset):
        raise UserError(
            "data.balance_classes needs labels, and the shards have none. See `wbgan shard --labels`."
        )
    return dataset


def check_ranks_agree(config: Config, dataset: Dataset, context: DistributedContext) -> None:
    """Ranks may differ in their paths, but in no other setting, package version or data."""
    paths = config.select_by_role(Role.PATH)
    settings = {key: value for key, value in config.to_flat_dict().items() if key not in paths}
    versions = {f"the version of {name}": version(name) for name in ("wbgan-dist", "torch", "numpy")}
    rank_zero_settings, *others = context.all_gather_object(
        settings | versions | {"the data's fingerprint": dataset.fingerprint}
    )
    for rank, other in enumerate(others, 1):
        for key in rank_zero_settings | other:
            if rank_zero_settings.get(key) != other.get(key):
                raise UserError(
                    f"The processes disagree: {key} is {rank_zero_settings.get(key)} on process 0 and "
                    f"{other.get(key)} on process {rank}. Give every node the same command, data and version."
                )


def get_class_counts(config: Config, dataset: Dataset) -> dict[str, int]:
    """Return the image count of each class, or {} for an unconditional model."""
    if not config.model.conditional:
        return {}
    if not dataset.classes:
        raise UserError(
            "model.conditional needs labels, and the shards have none. See `wbgan shard --labels`."
        )
    return dict(zip(dataset.classes, dataset.class_counts, strict=True))


def make_evaluator(
    config: Config, dataset: Dataset, context: DistributedContext, held_out: Dataset | None = None
) -> Evaluator | None:
    """Loads the extractor's weights now, so that missing ones stop the run before its first step."""
    if not config.eval.every:
        return None
    evaluator = Evaluator(
        dataset,
        context,
        held_out=held_out,
        extractor=config.eval.extractor,
        weights=Path(config.eval.weights) if config.eval.weights else None,
        metrics=config.eval.metrics,
        batch_size=config.eval.batch_size,
    )
    evaluator.validate_samples(config.eval.samples, dataset.classes if config.model.conditional else [])
    return evaluator


def compute_feature_checksums(config: Config) -> dict[str, str]:
    """Return the checksum of each feature network's weights file, by network name."""
    settings = config.to_flat_dict()
    return {
        name: str(read_weights(name, Path(settings[key]) if settings[key] else None, key)[1])
        for name, key in config.feature_networks.items()
    }


def check_disk_space(
    run: Path, config: Config, part_bytes: dict[str, int], class_count: int, remaining_steps: int
) -> str:
    """Require space for the retained, best and in-progress checkpoints, and for snapshots and grids."""

    def count_outputs(interval: int) -> int:
        return interval and min(-(-remaining_steps // interval), MAX_FORECAST_OUTPUTS)

    directory = next(path for path in (run, *run.absolute().parents) if path.exists())
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise UserError(f"Cannot write in {directory}. Choose another run.dir.")
    checkpoint_count = max(1, config.checkpoint.keep + 2 - len(list_checkpoints(run)))
    early_grid_count = min(config.log.samples_every, remaining_steps).bit_length()
    grid_bytes = GridLayout.from_shape(config.model.shape, class_count).uncompressed_bytes
    grid_bytes *= 1 + len({"tensorboard", "wandb"}.intersection(config.log.trackers))  # each stores a copy
    sizes = {
        "checkpoints": checkpoint_count * sum(part_bytes.values()),
        "generators": count_outputs(config.eval.every) * 2 * part_bytes["generator"],
        "samples": (early_grid_count + count_outputs(config.log.samples_every)) * grid_bytes,
    }
    required_bytes, usage = sum(sizes.values()), shutil.disk_usage(directory)
    breakdown = ", ".join(f"{name} {decimal(size)}" for name, size in sizes.items() if size)
    summary = f"needs {decimal(required_bytes)} more ({breakdown}), and {decimal(usage.free)} are free"
    if usage.total and usage.free < required_bytes:  # some network mounts report no size
        raise UserError(
            f"{run} {summary}. Free disk space, lower checkpoint.keep, raise eval.every or "
            "log.samples_every, or choose another run.dir."
        )
    return f"the run {summary}"


def open_held_out_dataset(
    config: Config,
    training: Dataset,
    context: DistributedContext,
    request: StopRequest | None = None,
    retry_until: Callable[[], object] | None = None,
) -> Dataset | None:
    """A stop `request` skips the comparison of images, which an outage delays. The next start repeats it."""

    def reject_mismatch(mismatch: str) -> NoReturn:
        raise UserError(
            f"data.validation={redact_url(str(path))} {mismatch}. "
            "`wbgan shard --holdout N` writes compatible shards to OUT/holdout. "
            "Set data.validation to that directory, or to none."
        )

    def raise_if_stop_requested(wait_seconds: int) -> None:
        if any(context.all_gather_object(request and request.reason)):
            raise StopRequestedError

    path, held_out = config.data.validation, None
    with context.propagate_errors():
        if path is not None:
            held_out = _open_configured_dataset(config, "data.validation", path, retry_until)
            if mismatch := _describe_mismatch(held_out, training, config.model.conditional):
                reject_mismatch(mismatch)
    if len(set(context.all_gather_object(held_out and held_out.fingerprint))) > 1:
        raise UserError(
            "The processes disagree on data.validation. Give every node the same held-out shards."
        )
    if held_out:
        with suppress(StopRequestedError):
            has_overlap = wait_for_read(
                partial(_has_overlap, held_out, training), context, raise_if_stop_requested
            )
            if any(context.all_gather_object(has_overlap)):
                reject_mismatch("has images that the run trains on")
    return held_out


def _describe_mismatch(held_out: Dataset, training: Dataset, conditional: bool) -> str | None:
    training_checksums = {cached.shard.sha256 for cached in training.shards}
    if any(cached.shard.sha256 in training_checksums for cached in held_out.shards):
        return "has shards that the run trains on"
    if len(held_out) < 2:
        return "has fewer than two images"
    if conditional and held_out.classes != training.classes:
        return f"has other classes than the training shards' {len(training.classes):,}"
    if (held_out_crop := held_out.transform.crop) != (training_crop := training.transform.crop):
        return f"has the crop `{held_out_crop}`, and the training shards have `{training_crop}`"
    for option in ("background", "padding", "resample"):
        actual, expected = (getattr(data.transform, option) or "default" for data in (held_out, training))
        if actual != expected:
            return f"has the {option} {actual}, and the training shards have {expected}"
    return None


def _has_overlap(held_out: Dataset, training: Dataset) -> bool:
    """Whether the first images of both sets have more in common than incidental duplicates explain."""
    held_out_hashes, training_hashes = _hash_first_images(held_out), _hash_first_images(training)
    full_overlap_count = len(held_out_hashes) * min(1, OVERLAP_SAMPLE_COUNT / len(training))
    return len(held_out_hashes & training_hashes) >= max(3, full_overlap_count / 4)


def _hash_first_images(images: Dataset) -> set[int]:
    indices = np.arange(min(len(images), OVERLAP_SAMPLE_COUNT))
    batches = np.split(indices, range(CRITIC_GAP_BATCH_SIZE, len(indices), CRITIC_GAP_BATCH_SIZE))
    return {hash(image.tobytes()) for batch in batches for image in images.read(batch)[0]}


class OutOfMemoryError(UserError):
    pass


@contextmanager
def translate_memory_errors(device: torch.device, operation: str, hint: str) -> Iterator[None]:
    """Convert the device's out-of-memory errors into `OutOfMemoryError`, with `hint` in the message."""
    try:
        yield
    except Exception as error:
        memory_type = get_exhausted_memory_type(error)
        if memory_type is None or (memory_type == "host" and device.type == "cuda"):
            raise
        raise OutOfMemoryError(f"The {memory_type} ran out of memory in {operation}. {hint}") from error


def list_larger_accumulations(config: Config, context: DistributedContext) -> list[int]:
    """Return the larger `train.accumulate` values that divide the batch into parts of 2 images or more."""
    batch_size = config.train.batch_size
    candidates = range(config.train.accumulate + 1, batch_size // 2 + 1)
    return [count for count in candidates if batch_size % (count * context.world_size) == 0]


def get_step_memory_hint(config: Config, context: DistributedContext) -> str:
    batch_size, accumulate = config.train.batch_size, config.train.accumulate
    candidates = range(context.world_size + 1, batch_size + 1)
    world_sizes = [count for count in candidates if batch_size % (count * accumulate) == 0]
    accumulations, options = list_larger_accumulations(config, context), []
    if accumulations:
        options.append(f"set train.accumulate={accumulations[0]}")
        if config.model.arch not in ARCHITECTURES_WITHOUT_BATCH_STATISTICS:
            options[0] += " (with run.allow_changes=train.accumulate to resume)"
    if world_sizes:
        options.append(f"use {world_sizes[0]} GPUs")
    if not options:
        return "The batch cannot be split further. Lower model.width or model.resolution."
    rows = batch_size // (accumulate * context.world_size)
    return f"The micro-batch of each process has {rows} images. To reduce it, {', or '.join(options)}."


def get_memory_peak_and_capacity(device: torch.device) -> tuple[int, int]:
    """Return this process's peak memory and the capacity of its GPU or host, in bytes."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device), torch.cuda.get_device_properties(device).total_memory
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return peak, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
