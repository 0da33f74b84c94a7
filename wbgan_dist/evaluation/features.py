"""Distributed passes over a set of images: resumable feature extraction, and the critic's gap."""

import itertools
import threading
import zipfile
from collections.abc import Callable, Container
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from wbgan_dist.data.dataset import ImageSet
from wbgan_dist.distributed.collectives import disable_collectives
from wbgan_dist.distributed.context import (
    DistributedContext,
    gather_rows_to_rank_zero,
    reduce_sum_to_rank_zero,
)
from wbgan_dist.evaluation.extractors import Extractor
from wbgan_dist.evaluation.metrics import Gaussian, LabeledFeatures
from wbgan_dist.models.sampler import Sampler
from wbgan_dist.system.console import log_warning, track_progress
from wbgan_dist.system.errors import DataUnavailableError, StopRequestedError, UserError
from wbgan_dist.system.files import write_atomically
from wbgan_dist.system.gpu import configure_cudnn

OUTAGE_WARNING_SECONDS = 10
MAX_OUTAGE_SECONDS = 660  # slightly above the download retry timeout; run.stall_timeout counts from then
CRITIC_GAP_MAX_IMAGES = 5000  # of each set
CRITIC_GAP_BATCH_SIZE = 16

ImageSource = Callable[[range], Tensor]  # maps image indices to uint8 images [n, C, H, W]
ProgressCheck = Callable[[int], None]  # takes the seconds of the current wait for data, or 0 after a batch


class LabelSource(NamedTuple):
    """The labels that accompany an `ImageSource`."""

    classes: list[str]
    read: Callable[[range], Tensor]  # maps image indices to indices [n] into `classes`


class FeatureSums(NamedTuple):
    """Running sums over a subset of the images, from which an interrupted pass resumes."""

    indices: Tensor  # [n], of the images, ascending, on the host
    labels: Tensor  # [n], on the host; zeros if they were not read
    total: Tensor  # [d], the sum of the feature vectors
    products: Tensor  # [d, d], the sum of their outer products
    features: Tensor  # [n, d], or no rows if they were not kept


def merge_sums(first: FeatureSums, second: FeatureSums) -> FeatureSums:
    indices, order = torch.cat([first.indices, second.indices]).sort()
    features = torch.cat([first.features, second.features])
    features = features[order.to(features.device)] if len(features) else features
    labels = torch.cat([first.labels, second.labels])[order]
    return FeatureSums(
        indices, labels, first.total + second.total, first.products + second.products, features
    )


def write_sums(path: Path, sums: FeatureSums) -> None:
    arrays: dict[str, Any] = {name: tensor.cpu().numpy() for name, tensor in sums._asdict().items()}
    try:
        with write_atomically(path) as temporary_path:
            np.savez(temporary_path, **arrays)
    except OSError as error:
        log_warning(
            f"The partial statistics were not cached ({error}). Set WBGAN_CACHE to a disk with space."
        )


def read_sums(path: Path, device: torch.device) -> FeatureSums | None:
    """None if the file is absent or corrupt."""
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            indices, labels, *sums = (torch.from_numpy(file[name]) for name in FeatureSums._fields)
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return None
    return FeatureSums(indices, labels, *(tensor.to(device) for tensor in sums))


@dataclass(frozen=True)
class FeatureStatistics:
    """The extractor's outputs for a set of images. It exists only on rank 0."""

    gaussian: Gaussian
    features: Tensor  # [count, d], or no rows if they were not kept
    logits: Tensor  # [count, classes], likewise
    labeled: LabeledFeatures | None = None


def select_evenly_spaced(images: ImageSet, count: int, indices: range) -> np.ndarray:
    """Map indices into a subset of size `count` to dataset indices. A prefix might cover only one class."""
    return np.array(indices) * len(images) // count


def make_image_source(images: ImageSet, count: int | None = None) -> ImageSource:
    """Read from all of `images`, or from an evenly spaced subset of size `count`."""

    def read_images(indices: range) -> Tensor:
        pixels, _ = images.read(select_evenly_spaced(images, count or len(images), indices))
        return torch.tensor(pixels).permute(0, 3, 1, 2)

    return read_images


def make_label_source(images: ImageSet, count: int | None = None) -> LabelSource:
    """Return the labels of the images that `make_image_source` reads."""

    def read_labels(indices: range) -> Tensor:
        return torch.tensor(images.read_labels(select_evenly_spaced(images, count or len(images), indices)))

    return LabelSource(images.classes, read_labels)


def make_sampler_label_source(sampler: Sampler) -> LabelSource:
    """Return the labels of the images that `sampler.make_image_source` generates."""
    return LabelSource(list(sampler.classes), sampler.sample_labels)


def add_to_sums(total: Tensor, products: Tensor, features: Tensor) -> None:
    features = features.double()
    total += features.sum(dim=0)
    products.addmm_(features.T, features)


def get_local_batches(
    count: int, batch_size: int, context: DistributedContext, skipped: Container[int] = ()
) -> list[range]:
    """Return this rank's batch for each iteration, padded with empty ranges to equal length on all ranks.

    Batches are never split, so an image's batch, and therefore its rounding, is independent of world size.
    `skipped` holds the first indices of batches to omit.
    """
    starts = [start for start in range(0, count, batch_size) if start not in skipped]
    local_batches = [
        range(count)[starts[index] :][:batch_size] for index in context.get_local_range(len(starts))
    ]
    return local_batches + [range(0)] * (-(-len(starts) // context.world_size) - len(local_batches))


def wait_for_read[T](read: Callable[[], T], context: DistributedContext, check: ProgressCheck) -> T:
    """Run `read` on a thread. Until it has returned on all ranks, all call `check` once a second."""
    future: Future[T] = Future()

    def run_read() -> None:
        try:
            future.set_result(read())
        except BaseException as error:
            future.set_exception(error)

    # A daemon, and not an executor's thread, which Python would join at exit while it retries a download.
    threading.Thread(target=run_read, name="read", daemon=True).start()
    for seconds in itertools.count(1):
        try:
            with context.propagate_errors():
                if is_ready := bool(wait([future], timeout=1).done):
                    future.result()
        except UserError as error:
            raise DataUnavailableError(str(error)) from None
        if all(context.all_gather_object(is_ready)):
            break
        if seconds == OUTAGE_WARNING_SECONDS:
            log_warning(
                f"No real images have come from storage for {seconds} s. The evaluation is still waiting."
            )
        if seconds < MAX_OUTAGE_SECONDS:  # `check` reports progress to the watchdog
            check(seconds)
    return future.result()


@torch.no_grad()
def extract_features(
    image_source: ImageSource,
    count: int,
    extractor: Extractor,
    context: DistributedContext,
    *,
    batch_size: int,
    keep_features: bool,
    keep_logits: bool,
    check: ProgressCheck,
    title: str | None,
    partial_path: Path | None = None,
    label_source: LabelSource | None = None,
) -> FeatureStatistics | None:
    """Extract features of images 0 to `count` − 1. All ranks call `check` after each batch.

    A `title` enables the progress bar. Pass `partial_path` for images that are read from storage: `check` is
    then also called during an outage, and an interrupted pass saves its sums to that file for resuming.
    """
    feature_dim, device = extractor.feature_dim, context.device
    cached_sums = read_sums(partial_path, device) if partial_path and context.is_main else None
    cached_starts = (
        {index for index in cached_sums.indices.tolist() if index % batch_size == 0} if cached_sums else ()
    )
    skipped = context.run_on_rank_zero(lambda: cached_starts)
    batches = get_local_batches(count, batch_size, context, skipped)
    row_count = sum(map(len, batches))
    total = torch.zeros(feature_dim, dtype=torch.float64, device=device)
    products = torch.zeros(feature_dim, feature_dim, dtype=torch.float64, device=device)
    features = torch.empty(row_count if keep_features else 0, feature_dim, device=device)
    logits = torch.empty(row_count if keep_logits else 0, extractor.num_classes, device=device)
    labels = torch.zeros(row_count, dtype=torch.long, device=device)
    processed_indices: list[int] = []

    def reduce_sums() -> FeatureSums:
        with context.propagate_errors():
            if not total.isfinite().all():
                raise UserError(f"{extractor.name} returned NaN or infinite features. Check its weights.")
        columns = [torch.tensor(processed_indices, dtype=torch.long), labels[: len(processed_indices)].cpu()]
        all_indices, all_labels = gather_rows_to_rank_zero(context, torch.stack(columns, dim=1)).T
        sums = FeatureSums(
            all_indices,
            all_labels,
            reduce_sum_to_rank_zero(context, total),
            reduce_sum_to_rank_zero(context, products),
            gather_rows_to_rank_zero(context, features[: len(processed_indices)]),
        )
        return merge_sums(cached_sums, sums) if cached_sums else sums

    try:
        for indices in track_progress(batches, title):
            read = partial(image_source, indices) if indices else partial(torch.empty, 0)
            images = wait_for_read(read, context, check) if partial_path else None
            with context.propagate_errors():
                if indices:
                    new_features, new_logits = extractor(read() if images is None else images)
                    add_to_sums(total, products, new_features)
                    rows = slice(len(processed_indices), len(processed_indices) + len(indices))
                    if keep_features:
                        features[rows] = new_features
                    if keep_logits:
                        logits[rows] = new_logits
                    if label_source:
                        labels[rows].copy_(label_source.read(indices), non_blocking=True)
                    processed_indices += indices
            check(0)
    except (StopRequestedError, DataUnavailableError):
        if partial_path:
            sums = reduce_sums()
            context.run_on_rank_zero(lambda: write_sums(partial_path, sums))
        raise

    sums, logits = reduce_sums(), gather_rows_to_rank_zero(context, logits)
    if not context.is_main:
        return None
    labeled = LabeledFeatures(sums.features, sums.labels, label_source.classes) if label_source else None
    return FeatureStatistics(
        Gaussian.from_sums(count, sums.total, sums.products), sums.features, logits, labeled
    )


@torch.no_grad()
def compute_critic_gap(
    critic: Callable[[Tensor, Tensor], Tensor],
    training: ImageSet,
    held_out: ImageSet,
    context: DistributedContext,
    check: ProgressCheck,
) -> float:
    """Return the mean score on `training` minus that on `held_out`, in pooled standard deviations.

    `critic` takes uint8 images and labels.
    """

    def compute_scores(images: ImageSet) -> Tensor:
        count, local_scores = min(len(images), CRITIC_GAP_MAX_IMAGES), []
        for indices in get_local_batches(count, CRITIC_GAP_BATCH_SIZE, context):
            read = partial(images.read, select_evenly_spaced(images, count, indices))
            batch = wait_for_read(read if indices else tuple, context, check)
            with context.propagate_errors(), disable_collectives(), configure_cudnn():
                if indices:
                    pixels, labels = (torch.tensor(part).to(context.device) for part in batch)
                    local_scores += critic(pixels.permute(0, 3, 1, 2), labels).tolist()
            check(0)
        return torch.tensor(
            [score for part in context.all_gather_object(local_scores) for score in part], dtype=torch.float64
        )

    training_scores, held_out_scores = compute_scores(training), compute_scores(held_out)
    pooled_std = ((training_scores.var() + held_out_scores.var()) / 2).sqrt()
    return ((training_scores.mean() - held_out_scores.mean()) / pooled_std).item() if pooled_std > 0 else 0.0
