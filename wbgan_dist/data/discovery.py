"""Resolve a path or a pattern to shards.

Shards from `wbgan shard` have an index. External shards are scanned once, and the result is cached.
"""

import fnmatch
import glob
import shlex
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import Any

from braceexpand import braceexpand
from pydantic import BaseModel

from wbgan_dist.config.shape import Shape
from wbgan_dist.data import colour, decoding, layout, storage
from wbgan_dist.data.cache import lock_file_if_supported
from wbgan_dist.data.colour import check_dark_fraction
from wbgan_dist.data.decoding import ImageTransform
from wbgan_dist.data.index import INDEX_FILE, STAGING_DIRECTORY, Index, Shard, read_index
from wbgan_dist.data.samples import read_samples, translate_image_errors
from wbgan_dist.data.workers import WorkerPool, count_cpu_cores
from wbgan_dist.system import urls
from wbgan_dist.system.console import log_info, log_warning, track_progress
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.files import get_cache_directory, write_atomically

MAX_SHARDS = 1_000_000
MAX_CONCURRENT_SCANS = 16
SCAN_VERSION = 4  # part of the cache key of a ShardScan
BLANK_CHECK_IMAGE_COUNT = 32  # the first images of each shard, which are decoded if they have transparency


class ShardScan(BaseModel):
    """Statistics from one pass over an external shard."""

    shard: Shard
    sides: Counter[int]  # image count by the length of the shorter side
    flags: Counter[str]
    class_count: int | None  # None if any image has no label
    ignored_count: int


def scan_shards(paths: list[str]) -> list[ShardScan]:
    with ThreadPoolExecutor(MAX_CONCURRENT_SCANS) as threads:
        scan_paths = list(threads.map(_get_scan_path, paths))
    if tasks := [task for task in zip(paths, scan_paths, strict=True) if not task[1].exists()]:
        with WorkerPool(min(len(tasks), count_cpu_cores(), MAX_CONCURRENT_SCANS)) as workers:
            for _ in track_progress(workers.map(_write_scan, tasks), "Indexing shards", len(tasks)):
                pass
    scans = [ShardScan.model_validate_json(scan_path.read_bytes()) for scan_path in scan_paths]
    for path, scan in zip(paths, scans, strict=True):
        if scan.ignored_count:
            description = f"{scan.ignored_count:,} samples without an image, or secondary images of a sample"
            log_warning(f"Ignoring {description}, in {urls.redact_url(path)}.")
        elif not scan.shard.images:
            log_warning(f"{urls.redact_url(path)} is empty.")
    return scans


def _get_scan_path(path: str) -> Path:
    location = path if urls.get_scheme(path) else Path(path).resolve()
    key = sha256(ascii((SCAN_VERSION, location, storage.get_file_signature(path))).encode()).hexdigest()
    return get_cache_directory("indexes") / f"{key}.json"


def _write_scan(task: tuple[str, Path]) -> None:
    path, scan_path = task
    with lock_file_if_supported(scan_path.with_suffix(".lock")):
        if not scan_path.exists():
            scan = storage.call_with_retries(lambda: scan_shard(path))
            with write_atomically(scan_path) as temporary_path:
                temporary_path.write_text(scan.model_dump_json())


def scan_shard(path: str) -> ShardScan:
    sides: list[int] = []
    labels, ignored_count = [], 0
    flags: Counter[str] = Counter()
    with storage.Download(path) as download:
        for sample in read_samples(download):
            ignored_count += sample.secondary_image_count + (sample.image is None)
            if sample.image is not None:
                background = colour.WHITE if len(sides) < BLANK_CHECK_IMAGE_COUNT else None
                with translate_image_errors(sample, path):
                    size, image_flags = decoding.inspect_image(sample.image, background=background)
                sides.append(min(size))
                flags.update(image_flags)
                labels.append(sample.label)
        download.read_to_end()
    return ShardScan(
        shard=Shard(
            name="-",
            images=len(sides),
            bytes=download.size,
            sha256=download.digest.hexdigest(),
            labels=Counter(label for label in labels if label is not None),
        ),
        sides=Counter(sides),
        flags=flags,
        class_count=None if None in labels else max((label or 0 for label in labels), default=-1) + 1,
        ignored_count=ignored_count,
    )


@dataclass(frozen=True)
class ShardSet:
    paths: list[str]
    shards: list[Shard]
    classes: list[str]
    size: int  # the shorter side; for external shards, its median
    min_side: int
    recipe: dict[str, Any] | None  # None for external shards
    flags: Counter[str] = field(default_factory=Counter)  # summed DecodeFlags of external shards

    @property
    def transform(self) -> ImageTransform | None:
        return ImageTransform.from_dict(self.recipe) if self.recipe else None

    @property
    def shape(self) -> Shape:
        return self.transform.shape if self.transform else Shape(self.size, self.size)


def find_shards(path: str, size_hint: int | None = None) -> ShardSet:
    """Read the index at `path`, or else scan its tars. `size_hint` is used only in error messages."""
    return find_indexed_shards(path) or _scan_external_shards(list_tar_paths(path, size_hint), path)


def find_indexed_shards(path: str) -> ShardSet | None:
    """Resolve a directory with an index, or a pattern within one. Return None for any other path."""
    expansions = _expand_braces(path)
    if len(expansions) == 1 and _is_directory(expansions[0]):
        directory, patterns = expansions[0], ["*"]
        index = read_index(directory)
    else:
        directories, patterns = ([*column] for column in zip(*map(urls.split_path, expansions), strict=True))
        directory = directories[0]
        index = _read_optional_index(directory) if len(set(directories)) == 1 else None
    if index is None:
        if not urls.get_scheme(directory) and Path(directory, STAGING_DIRECTORY).exists():
            raise UserError(f"The shards in {directory} are unfinished. Repeat the `wbgan shard` command.")
        return None
    # Match against the index and not the directory listing, so that a missing shard is detected.
    by_name = {shard.name: shard for shard in index.shards}
    matches = [[pattern] if pattern in by_name else fnmatch.filter(by_name, pattern) for pattern in patterns]
    if not all(matches):
        return None
    shards = [by_name[name] for names in matches for name in names]
    paths = [urls.join_path(directory, shard.name) for shard in shards]
    side = min(index.transform.shape.width, index.transform.shape.height)
    return ShardSet(paths, shards, index.classes, side, side, index.recipe)


def list_tar_paths(path: str, size_hint: int | None = None, every_split: bool = False) -> list[str]:
    """Return the tars that a pattern matches, or those that `wbgan shard` would read from a directory."""
    tar_paths: list[str] = []
    for expansion in _expand_braces(path):
        display_path, is_local = urls.redact_url(expansion), not urls.get_scheme(expansion)
        if is_directory := _is_directory(expansion):
            escaped = glob.escape(expansion) if is_local else expansion
            names = storage.expand_glob(urls.join_path(escaped, "*"))
        else:
            names = storage.expand_glob(expansion) if _is_glob(expansion) else [expansion]
        if is_local and not names and not Path(expansion).exists():
            raise UserError(f"Nothing matches {display_path}. Check the pattern.")
        if is_local and names == [expansion]:
            storage.get_file_signature(expansion)  # raises if the file is missing
        tars = {urls.split_path(name)[1] if is_directory else name: name for name in names if _is_tar(name)}
        if urls.get_scheme(expansion) == "hf" and names and not tars:
            raise layout.NotShardsError(_suggest_sharding(display_path, size_hint))
        if not is_local and not tars:
            hint = "Give a pattern such as …/{000..009}.tar"
            raise UserError(f"Found no {INDEX_FILE} and no tars at {display_path}. {hint}")
        if is_local:
            _check_only_tars(Path(expansion), bool(tars), size_hint)
        if is_directory and not every_split and (non_train_tars := layout.find_non_train_tars(tars)):
            log_info(f"Ignored validation and test tars in {display_path}: {len(non_train_tars):,}")
            tars = {name: tar for name, tar in tars.items() if name not in non_train_tars}
        tar_paths += tars.values()
    return tar_paths


def _check_only_tars(path: Path, has_tars: bool, size_hint: int | None) -> None:
    """Raise unless all images at `path` are in tars, since streaming would omit the others."""
    if has_tars and path.is_dir() and (other_file := layout.find_images_outside_tars(path)):
        command = _format_shard_command(str(path), size_hint)
        hint = f"Give '{path}/*.tar' for the tars alone, or run {command}, and use SHARDS."
        raise layout.NotShardsError(f"{path} holds {other_file} in addition to its tars. {hint}")
    if not has_tars:
        nested_index = next(path.glob(f"*/{INDEX_FILE}"), None)
        if nested_index and not layout.find_images_outside_tars(path):
            raise UserError(f"{path} holds no shards itself. Give a directory such as {nested_index.parent}.")
        raise layout.NotShardsError(_suggest_sharding(str(path), size_hint))


def _format_shard_command(path: str, size_hint: int | None) -> str:
    return f"`wbgan shard {shlex.quote(path)} SHARDS --size {size_hint or 'N'}`"


def _suggest_sharding(path: str, size_hint: int | None) -> str:
    command = _format_shard_command(path, size_hint)
    return f"{path} holds no shards. If it holds images, run {command}, and use SHARDS."


def _scan_external_shards(paths: list[str], pattern: str) -> ShardSet:
    pairs = zip(paths, scan_shards(paths), strict=True)
    if not (non_empty := [(path, scan) for path, scan in pairs if scan.shard.images]):
        raise layout.NotShardsError(f"The tars of {urls.redact_url(pattern)} hold no images. Check the path.")
    scans = [scan for _, scan in non_empty]
    flags = sum((scan.flags for scan in scans), Counter[str]())
    check_dark_fraction(flags, urls.redact_url(pattern))
    sides: Counter[int] = Counter()
    for scan in scans:
        sides.update(scan.sides)
    class_counts = [scan.class_count or 0 for scan in scans]
    return ShardSet(
        paths=[path for path, _ in non_empty],
        shards=[scan.shard for scan in scans],
        classes=[str(label) for label in range(max(class_counts))] if all(class_counts) else [],
        size=layout.compute_median(sides),
        min_side=min(sides),
        recipe=None,
        flags=flags,
    )


def _expand_braces(path: str) -> list[str]:
    if not path:
        raise UserError("The data path is an empty string. Give a directory of shards.")
    if not urls.get_scheme(path):
        path = str(Path(path).expanduser())
    if urls.split_path(path)[1] == INDEX_FILE:
        return [urls.split_path(path)[0]]
    if not urls.get_scheme(path) and Path(path).exists():
        return [path]
    try:
        expansions = list(islice(braceexpand(path, escape=False), MAX_SHARDS + 1))
    except ValueError:
        raise UserError(f"{urls.redact_url(path)} has unbalanced braces. Write {{000..009}}.") from None
    if len(expansions) > MAX_SHARDS:
        raise UserError(f"{urls.redact_url(path)} expands to more than the limit of {MAX_SHARDS:,} shards.")
    return expansions


def _read_optional_index(directory: str) -> Index | None:
    try:
        return None if _is_glob(directory) else read_index(directory)
    except storage.AccessDeniedError:  # a URL may be signed for its tar alone
        return None


def _is_tar(path: str) -> bool:
    return layout.is_tar(urls.redact_url(path))


def _is_glob(path: str) -> bool:
    if urls.get_scheme(path):
        return "*" in urls.redact_url(path)
    return glob.has_magic(path) and not Path(path).exists()


def _is_directory(path: str) -> bool:
    return not _is_tar(path) and not _is_glob(path) if urls.get_scheme(path) else Path(path).is_dir()
