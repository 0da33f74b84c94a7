"""Random access to a set of shards, and the loader of training batches in the order of `order.py`."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Protocol, Self

import numpy as np

from wbgan_dist.config.shape import Shape
from wbgan_dist.data import colour, storage
from wbgan_dist.data.cache import CachedShard, FileSignature, ShardReader
from wbgan_dist.data.decoding import ImageTransform
from wbgan_dist.data.discovery import ShardSet, find_shards
from wbgan_dist.data.index import compute_fingerprint
from wbgan_dist.data.order import MAX_WINDOW_SHARDS, ClassBalancer, Window, get_window
from wbgan_dist.data.workers import WorkerPool
from wbgan_dist.system import urls
from wbgan_dist.system.console import log_warning
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.files import get_cache_directory

MAX_WINDOW_TOTAL_VARIATION = 0.25  # between a window's class frequencies and the data set's
DEFAULT_CACHE_GB = 32.0

LabeledImages = tuple[np.ndarray, np.ndarray]  # images, uint8 [n, H, W, C], and labels, int64 [n]


class ImageSet(Protocol):
    """Images of one shape, in a fixed order."""

    shape: Shape
    classes: list[str]  # empty if the images have no labels

    @property
    def fingerprint(self) -> str:
        """A hash of the content, independent of the path."""

    def __len__(self) -> int: ...

    def read(self, indices: np.ndarray) -> LabeledImages: ...

    def read_labels(self, indices: np.ndarray) -> np.ndarray: ...


class Dataset:
    def __init__(self, shard_set: ShardSet, shape: Shape, cache_gb: float) -> None:
        self.shape, self.stored_shape = shape, shard_set.shape
        self.transform = replace(shard_set.transform or ImageTransform(shape), shape=shape)
        self.recipe = shard_set.recipe or self.transform.to_dict()
        self.classes = shard_set.classes
        self.fingerprint = compute_fingerprint(shard_set.shards)
        self.cache_bytes = int(cache_gb * 1e9)
        is_exact_png = shard_set.transform == self.transform and self.recipe.get("encoding") == "png"
        directory, resample = get_cache_directory("shards"), self.transform.resample
        self.shards = [
            CachedShard(path, shard, shape, directory, self.cache_bytes, is_exact_png, resample=resample)
            for path, shard in zip(shard_set.paths, shard_set.shards, strict=True)
        ]
        self.shard_offsets = np.cumsum([0, *(shard.images for shard in shard_set.shards)])
        self.verified_signatures: dict[str, FileSignature] = {}

    def __len__(self) -> int:
        return int(self.shard_offsets[-1])

    @property
    def class_counts(self) -> list[int]:
        return self._count_classes(self.shards)

    def _count_classes(self, shards: Sequence[CachedShard]) -> list[int]:
        counts: Counter[int] = Counter()
        for cached_shard in shards:
            counts.update(cached_shard.shard.labels)
        return [counts[label] for label in range(len(self.classes))]

    def check_classes_are_mixed(self) -> None:
        """Reject shards that are sorted by class, because each window would hold only a few classes."""
        totals = np.array(self.class_counts)
        window = get_window(0, self.shard_offsets, seed=0)
        counts = np.array(self._count_classes([self.shards[index] for index in window.shards]))
        if not counts.sum():
            return
        total_variation = np.abs(counts / counts.sum() - totals / totals.sum()).sum() / 2
        sampling_error = math.sqrt(len(counts) / counts.sum())  # 2.5 times the expected value, or more
        if total_variation > MAX_WINDOW_TOTAL_VARIATION + sampling_error:
            raise UserError(
                "The shards are sorted by class: a window of those that are shuffled together holds "
                f"{np.count_nonzero(counts):,} of {len(counts):,} classes. Mix them with "
                "`wbgan shard SHARDS OUT`, or set data.balance_classes=true."
            )

    def read(self, indices: np.ndarray) -> LabeledImages:
        """Return the images at `indices`, downloading any shard that is not cached."""

        def get_reader(shard_index: int) -> ShardReader:
            stack.close()
            shard = self.shards[shard_index]
            return stack.enter_context(closing(ShardReader(shard, self.verified_signatures, shard.fill)))

        with ExitStack() as stack:
            return self.gather(np.asarray(indices, np.int64), get_reader)

    def read_labels(self, indices: np.ndarray) -> np.ndarray:
        return self.read(indices)[1]

    def gather(self, indices: np.ndarray, get_reader: Callable[[int], ShardReader]) -> LabeledImages:
        if len(indices) and not 0 <= indices.min() <= indices.max() < len(self):
            raise IndexError(f"indices must be in [0, {len(self)}), got {indices.min()} to {indices.max()}.")
        images = np.empty((len(indices), *astuple(self.shape)), np.uint8)
        labels = np.zeros(len(indices), np.int64)
        shard_indices = np.searchsorted(self.shard_offsets, indices, side="right") - 1
        for shard_index in np.unique(shard_indices).tolist():
            output_indices = np.flatnonzero(shard_indices == shard_index)
            rows = indices[output_indices] - self.shard_offsets[shard_index]
            labels[output_indices] = get_reader(shard_index).read(rows, images, output_indices)
        return images, labels * bool(self.classes)


def open_dataset(
    path: str,
    shape: Shape | int | str | None,
    *,
    cache_gb: float | None = None,
    retry_until: Callable[[], object] | None = None,
) -> Dataset:
    """Open indexed or external WebDataset shards, given as a directory, glob or brace pattern.

    An int or str `shape` is parsed as an RGB size. None selects the shape of the shards.
    With `retry_until`, an outage is retried until that returns true, or for as long as in a running job.
    """
    shape = Shape.parse(shape) if isinstance(shape, int | str) else shape
    find = partial(find_shards, path, shape.width if shape else None)
    deadline = storage.get_outage_deadline()
    shard_set = storage.call_with_retries(find, deadline, retry_until) if retry_until else find()
    stored_shape = shard_set.shape
    shape, display_path = shape or stored_shape, urls.redact_url(path)
    if shard_set.transform and not stored_shape.can_downscale_to(shape):
        raise UserError(
            f"The shards in {display_path} are {stored_shape}, and images of {shape} are needed. "
            + _suggest_matching_shapes(stored_shape, shape)
        )
    if shape.channels != 4:
        hint = "Run `wbgan shard` on them with another --background, or train with model.channels=4"
        colour.check_blank_fraction(shard_set.flags, display_path, hint)
    if shard_set.min_side < min(shape.height, shape.width):
        log_warning(f"Enlarging images as small as {shard_set.min_side} px in {display_path} to {shape}.")
    if not urls.get_scheme(path):  # detect missing and truncated shards before training starts
        for file, shard in zip(shard_set.paths, shard_set.shards, strict=True):
            storage.get_file_signature(file)
            shard.check_size(file, Path(file).stat().st_size)
    return Dataset(shard_set, shape, cache_gb or DEFAULT_CACHE_GB)


def _suggest_matching_shapes(stored: Shape, requested: Shape) -> str:
    """Suggest sharding again, or training at the `stored` shape if a network supports it."""
    options, settings = f"--size {requested.size}", f"model.resolution={stored.size}"
    if requested.channels != stored.channels:
        options += f" --channels {requested.channels}"
        settings += f" model.channels={stored.channels}"
    alternative = "" if stored.get_architecture_error() else f", or train with {settings}"
    return f"Shard the images again with {options}{alternative}."


class Loader:
    """Loads this process's `rows` of each global batch, and prefetches shards in worker processes.

    Enter it on the main thread, since it forks. Exiting it unblocks a thread that waits in `read_batch`.
    `node_rows` are the rows of all processes on this node: a data set that exceeds the cache is decoded in
    every epoch, but only for these rows. `balance_classes` needs all rows, to find each class's images.
    """

    def __init__(
        self,
        dataset: Dataset,
        seed: int,
        batch_size: int,
        rows: range,
        node_rows: Sequence[int] | None = None,
        balance_classes: bool = False,
    ) -> None:
        self.dataset, self.seed, self.batch_size, self.rows = dataset, seed, batch_size, rows
        sizes = sorted(shard.bytes for shard in dataset.shards)
        window_bytes = sum(sizes[-MAX_WINDOW_SHARDS:])
        self._balancer = (
            ClassBalancer([cached.shard for cached in dataset.shards]) if balance_classes else None
        )
        if balance_classes:  # a window may have more than MAX_WINDOW_SHARDS
            first_window_bytes = sum(dataset.shards[index].bytes for index in self._get_window(0).shards)
            window_bytes = max(window_bytes, first_window_bytes)
        if window_bytes > dataset.cache_bytes:
            cache_gb, min_cache_gb = dataset.cache_bytes / 1e9, math.ceil(window_bytes / 1e6) / 1e3
            raise UserError(
                f"data.cache_gb={cache_gb:g} is too small for one shuffle window of shards. "
                f"Set data.cache_gb to at least {min_cache_gb:g}, or use a smaller --shard-size."
            )
        self._is_row_decoded = np.ones(batch_size, bool)  # for each row of a batch
        if node_rows is not None and sum(sizes) > dataset.cache_bytes and not balance_classes:
            self._is_row_decoded = np.isin(np.arange(batch_size), [*node_rows, *rows])
        self._deadline = 0.0
        self._workers = WorkerPool(min(MAX_WINDOW_SHARDS, len(dataset.shards)))
        self._window: Window | None = None
        self._readers: dict[int, ShardReader] = {}
        self._pending_fills: dict[Path, Future[FileSignature]] = {}
        self._read_lock = Lock()
        self._first_batch_index: int | None = None
        self._last_window_positions = range(0)

    def __enter__(self) -> Self:
        self._workers.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._workers.__exit__()
        with self._read_lock:
            self._close_window()

    def read_batch(self, batch_index: int) -> LabeledImages:
        """The result depends only on the seed and `batch_index`. Consecutive indices are fastest."""
        position = batch_index * self.batch_size + self.rows.start
        stop = position + len(self.rows)
        parts: list[LabeledImages] = []
        with self._read_lock:
            self._deadline = storage.get_outage_deadline()
            while position < stop or not parts:
                window = self._open_window(position)
                indices = window.indices[position - window.positions.start :][: stop - position]
                parts.append(self.dataset.gather(indices, self._readers.__getitem__))
                position += len(indices)
        if len(parts) == 1:
            return parts[0]
        images, labels = zip(*parts, strict=True)
        return np.concatenate(images), np.concatenate(labels)

    def may_block(self, batch_indices: range) -> bool:
        """Whether any process opens a new window, and so may wait for shards, in `batch_indices`.

        The result is the same on all processes. The first call must be for the first batches of this launch.
        """
        if self._first_batch_index is None:
            self._first_batch_index = batch_indices.start
        last_position = batch_indices.stop * self.batch_size - 1
        if last_position not in self._last_window_positions:
            self._last_window_positions = self._get_window(last_position).positions
        is_same_window = (batch_indices.start - 1) * self.batch_size in self._last_window_positions
        return batch_indices.start == self._first_batch_index or not is_same_window

    def _get_window(self, position: int) -> Window:
        return get_window(position, self.dataset.shard_offsets, self.seed, self._balancer)

    def _open_window(self, position: int) -> Window:
        if self._window is None or position not in self._window.positions:
            self._close_window()
            window = self._get_window(position)
            self._readers = self._make_readers(window)
            for reader in self._readers.values():
                self._start_fill(reader)
            for reader in self._readers.values():
                reader.open()
            self._window = self._convert_to_storage_order(window) if self._balancer else window
            self._prefetch_next_window(window)  # last, or stalled prefetches could occupy every worker
        return self._window

    def _convert_to_storage_order(self, window: Window) -> Window:
        """Convert the indices of `ClassBalancer`, using the labels of the open shards."""
        indices = window.indices.copy()
        for shard_index, reader in self._readers.items():
            start, stop = self.dataset.shard_offsets[shard_index : shard_index + 2]
            is_in_shard = (start <= window.indices) & (window.indices < stop)
            rows_by_label = np.argsort(reader.labels, kind="stable")
            indices[is_in_shard] = start + rows_by_label[window.indices[is_in_shard] - start]
        return replace(window, indices=indices)

    def _close_window(self) -> None:
        self._window = None
        for reader in self._readers.values():
            reader.close()

    def _make_readers(self, window: Window) -> dict[int, ShardReader]:
        shards = {index: self.dataset.shards[index] for index in window.shards}
        offsets, signatures = self.dataset.shard_offsets, self.dataset.verified_signatures
        if not self._is_row_decoded.all():
            batch_rows = np.arange(window.positions.start, window.positions.stop) % self.batch_size
            image_indices = np.sort(window.indices[self._is_row_decoded[batch_rows]])
            for index, shard in shards.items():
                start, stop = np.searchsorted(image_indices, offsets[index : index + 2])
                shard_rows = image_indices[start:stop] - offsets[index]
                shards[index] = replace(shard, selected_rows=tuple(shard_rows.tolist()))
        return {
            index: ShardReader(shard, signatures, partial(self._wait_for_fill, shard))
            for index, shard in shards.items()
            if shard.image_count
        }

    def _prefetch_next_window(self, window: Window) -> None:
        self._pending_fills = {}
        open_sizes = {reader.shard.file: reader.shard.bytes for reader in self._readers.values()}
        free_bytes = self.dataset.cache_bytes - sum(open_sizes.values())
        for reader in self._make_readers(self._get_window(window.positions.stop)).values():
            if reader.shard.file not in open_sizes and (free_bytes := free_bytes - reader.shard.bytes) >= 0:
                self._start_fill(reader)
                reader.close()

    def _start_fill(self, reader: ShardReader) -> None:
        if not reader.try_open() and reader.shard.file not in self._pending_fills:
            self._pending_fills[reader.shard.file] = self._workers.submit(reader.shard.fill, self._deadline)

    def _wait_for_fill(self, shard: CachedShard) -> FileSignature:
        if future := self._pending_fills.pop(shard.file, None):
            with suppress(UserError):  # the prefetch may have failed during an outage that has ended
                return future.result()
        return self._workers.submit(shard.fill, self._deadline).result()
