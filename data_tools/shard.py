"""`wbgan shard`: convert a source of images to a directory of shards with an index."""

import itertools
import math
import shutil
import tarfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
from PIL.Image import Image

from wbgan_dist.config.shape import Shape
from wbgan_dist.data import colour, decoding
from wbgan_dist.data import index as shard_index
from wbgan_dist.data.index import HOLDOUT_DIRECTORY, INDEX_FILE, STAGING_DIRECTORY, Index, read_index
from wbgan_dist.data.layout import CONTACT_SHEET_FILE, is_hidden
from wbgan_dist.data.storage import download_source
from wbgan_dist.data.workers import WorkerPool, count_cpu_cores
from wbgan_dist.data_tools import selection
from wbgan_dist.data_tools.labels import Labeller, suggest_directory_labels
from wbgan_dist.data_tools.listing import EntryIndex
from wbgan_dist.data_tools.sources import Source, SourceOptions
from wbgan_dist.data_tools.writer import PreprocessingConfig, Writer
from wbgan_dist.system import urls
from wbgan_dist.system.console import log_info, log_warning
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.files import fsync_path, lock_file, write_atomically
from wbgan_dist.system.images import make_grid

SKIPPED_FILE, DUPLICATES_FILE = "skipped.txt", "duplicates.txt"
SHARD_GLOBS = [f"shard-{'[0-9]' * 6}{extension}" for extension in (".tar", ".tar.gz")]
DOWNLOAD_DIRECTORY = "hub"  # within STAGING_DIRECTORY
MAX_LOGGED_SKIPS = 5
MAX_SHARD_IMAGES, MAX_SHARD_PIXEL_BYTES = 1000, 2**28  # the default limits of one shard


@dataclass(frozen=True)
class StagedShards:
    directory: Path
    index: Index
    skipped: list[str]
    flag_counts: Counter[str]
    digests: np.ndarray  # of each entry, as in ShardMetadata
    duplicates: list[str]


def write_shards(
    source: Path | str,
    out: Path,
    size: int | str,
    *,
    channels: int = 3,
    crop: str = "center",
    value_range: colour.ValueRange | None = None,
    background: str | None = None,
    resample: str | None = None,
    encoding: str = "png",
    compress: bool = False,
    shard_size: int | None = None,
    labels: str | None = None,
    label_column: str | None = None,
    partition: Path | None = None,
    split: str | None = None,
    missing_labels: str | None = None,
    only: str | Sequence[str] = (),
    every_image: bool = False,
    holdout: int = 0,
    skip_bad: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
) -> Index:
    """The arguments are the options of `wbgan shard`, with `value_range` for `--range`."""
    shape = Shape.parse(size, channels)
    if background and channels == 4:
        raise UserError("--channels 4 keeps transparency and pads with it. Remove --background.")
    transform = decoding.ImageTransform(shape, crop, value_range, background or colour.WHITE, resample)
    preprocessing = PreprocessingConfig(transform, encoding)
    shard_size = shard_size or min(
        MAX_SHARD_IMAGES, MAX_SHARD_PIXEL_BYTES // (shape.height * shape.width * channels)
    )
    split = split or ("train" if partition else None)
    has_embedded_labels = labels not in ("folders", "none") and not (labels and Path(labels).is_file())
    patterns = (only,) if isinstance(only, str) else tuple(only)
    embedded_label_name = (labels or label_column) if has_embedded_labels else None
    options = SourceOptions(embedded_label_name, patterns, every_image, every_split=bool(split))
    if not (is_remote := urls.get_scheme(str(source)) == "hf"):
        _check_source(Path(source), out)
    _check_output_directory(out, overwrite, holdout)
    if architecture_error := shape.get_architecture_error():
        log_warning(f"Training cannot use these shards at their native size. {architecture_error}")
    with WorkerPool(workers or count_cpu_cores()) as pool, _open_staging_directory(out) as staging:
        path = download_source(str(source), staging / DOWNLOAD_DIRECTORY) if is_remote else Path(source)
        images, train_entries = Source(path, staging / "spool", options, str(source)), None
        labeller = Labeller(images, labels, label_column, missing_labels, bool(split and not partition))
        if split:
            split_entries, train_entries = selection.select_split(images.entries, split, partition)
            images.restrict_to(split_entries, "images of other splits")
        images.reject_derived_groups()
        class_indices = {name: index for index, name in enumerate(labeller.assign_labels(train_entries))}
        if not (labels or class_indices):
            suggest_directory_labels(images.entries)

        writer = Writer(staging, preprocessing, class_indices, skip_bad, shard_size, pool, compress)
        if holdout:
            training, held_out = _stage_with_holdout(writer, images.entries, holdout)
            outputs = {out: training, out / HOLDOUT_DIRECTORY: held_out}
        else:
            outputs = {out: _stage_shards(writer, images.entries)}
        _commit_shards(outputs, out)
    _log_summary(outputs, images.ignored_counts, out)
    return outputs[out].index


def _stage_with_holdout(writer: Writer, entries: EntryIndex, count: int) -> tuple[StagedShards, StagedShards]:
    """Different files can have the same pixels. Those that match a held-out image are held out too."""
    train_entries, holdout_entries = selection.select_holdout(entries, count)
    holdout_writer = replace(writer, directory=writer.directory / HOLDOUT_DIRECTORY)
    held_out = _stage_shards(holdout_writer, holdout_entries)
    digests = held_out.digests[held_out.digests != 0]
    training = _stage_shards(replace(writer, excluded_digests=frozenset(digests.tolist())), train_entries)
    if (is_duplicate := np.isin(training.digests, digests)).any():
        holdout_entries = EntryIndex(chain(holdout_entries, itertools.compress(train_entries, is_duplicate)))
        held_out = _stage_shards(holdout_writer, holdout_entries)
    held_out.index.held_out_from = shard_index.compute_fingerprint(training.index.shards)
    return training, held_out


def _stage_shards(writer: Writer, entries: EntryIndex) -> StagedShards:
    writer.directory.mkdir(exist_ok=True)
    results = writer.write_entries(entries)
    skipped = sorted(line for result in results for line in result.skipped)
    if not (shards := [result.shard for result in results if result.shard.images]):
        if not skipped:
            raise UserError("Every image is identical to a held-out one. Lower or remove --holdout.")
        raise UserError(f"None of the images can be used. First skipped image: {skipped[0]}.")
    shape = writer.preprocessing.transform.shape
    index = Index(
        version=shard_index.get_format_version(shape),
        size=shape.size,
        channels=shape.channels,
        images=sum(shard.images for shard in shards),
        classes=list(writer.class_indices),
        preprocessing=writer.preprocessing.to_dict(),
        shards=shards,
    )
    flag_counts = sum((result.flags for result in results), Counter[str]())
    digests = np.frombuffer(b"".join(bytes.fromhex(result.digests) for result in results), "<u8")
    is_written = ~np.isin(digests, np.fromiter(writer.excluded_digests, "<u8"))
    duplicates = sorted(selection.list_duplicates(entries, digests * is_written))
    return StagedShards(writer.directory, index, skipped, flag_counts, digests, duplicates)


def _check_source(source: Path, out: Path) -> None:
    if not source.exists():
        raise UserError(f"{source} does not exist. Check the path.")
    if source.resolve().is_relative_to(out.resolve()):
        raise UserError(f"The source {source} must not be inside the output directory {out}.")


def _check_output_directory(out: Path, overwrite: bool, holdout: int) -> None:
    if out.is_file():
        raise UserError(f"{out} is a file. Give a new or empty directory for the shards.")
    if read_index(str(out)):
        if not overwrite:
            raise UserError(f"{out} already holds shards. Give another directory, or pass --overwrite.")
    elif not (out / STAGING_DIRECTORY).exists() and any(not is_hidden(file.name) for file in out.glob("*")):
        raise UserError(f"{out} holds other files. Give a new or empty directory for the shards.")
    if holdout and any(out.glob(f"{HOLDOUT_DIRECTORY}/*")) and not _has_holdout(out):
        raise UserError(f"{out / HOLDOUT_DIRECTORY} holds other files. Move them, or give another directory.")


def _has_holdout(out: Path) -> bool:
    """Whether HOLDOUT_DIRECTORY in `out` is finished or unfinished output of `--holdout`."""
    index = read_index(str(out / HOLDOUT_DIRECTORY))
    return bool(index.held_out_from) if index else (out / STAGING_DIRECTORY / HOLDOUT_DIRECTORY).exists()


@contextmanager
def _open_staging_directory(out: Path) -> Iterator[Path]:
    """Lock the staging directory. After a failure, keep it if it has shards or downloads to resume from."""
    directory = out / STAGING_DIRECTORY
    with ExitStack() as stack:
        try:
            stack.enter_context(lock_file(directory / "lock", wait=False))
        except BlockingIOError:
            raise UserError(f"Another `wbgan shard` is writing to {out}. Wait for it, or stop it.") from None
        try:
            yield directory
        except BaseException:
            if not any(directory.glob("*.json")) and not (directory / DOWNLOAD_DIRECTORY).exists():
                shutil.rmtree(directory, ignore_errors=True)
            raise
    shutil.rmtree(directory)


def _commit_shards(outputs: dict[Path, StagedShards], out: Path) -> None:
    """Delete the old index first and write the new one last, so that no index ever describes other shards."""
    contact_sheets = {directory: _make_contact_sheet(staged) for directory, staged in outputs.items()}
    for directory in [out, out / HOLDOUT_DIRECTORY] if _has_holdout(out) else [out]:
        for pattern in (INDEX_FILE, SKIPPED_FILE, DUPLICATES_FILE, CONTACT_SHEET_FILE, *SHARD_GLOBS):
            for old_path in directory.glob(pattern):
                old_path.unlink()
        if not any(directory.glob("*")) and directory.exists():
            directory.rmdir()
    for directory, staged in reversed(outputs.items()):
        directory.mkdir(exist_ok=True)
        for shard in staged.index.shards:
            (staged.directory / shard.name).replace(directory / shard.name)
        contact_sheets[directory].save(directory / CONTACT_SHEET_FILE)
        for name, lines in ((SKIPPED_FILE, staged.skipped), (DUPLICATES_FILE, staged.duplicates)):
            if lines:
                (directory / name).write_text("\n".join([*lines, ""]), "utf-8", "backslashreplace")
        fsync_path(directory)
        with write_atomically(directory / INDEX_FILE) as temporary_path:
            temporary_path.write_text(staged.index.model_dump_json(indent=1) + "\n", encoding="utf-8")


def _make_contact_sheet(staged: StagedShards) -> Image:
    """Return a grid of the first 64 images, read back from the shards."""
    shape = staged.index.transform.shape
    scale = min(1, 128 / max(shape.height, shape.width))
    height, width = math.ceil(scale * shape.height), math.ceil(scale * shape.width)
    transform = decoding.ImageTransform(Shape(height, width, max(3, shape.channels)))

    def read_thumbnails() -> Iterator[np.ndarray]:
        for shard in staged.index.shards:
            with tarfile.open(staged.directory / shard.name) as tar:
                for member in tar:
                    if not member.name.endswith((".json", ".cls")) and (file := tar.extractfile(member)):
                        yield np.asarray(transform.decode(file.read())[0])

    return make_grid(np.stack(list(islice(read_thumbnails(), 64))))


def _log_summary(outputs: dict[Path, StagedShards], ignored_counts: Counter[str], out: Path) -> None:
    index = outputs[out].index
    log_info(f"Wrote {index.images:,} images of {index.transform.shape} to {out}.")
    log_info(f"Shards: {len(index.shards):,} ({sum(shard.bytes for shard in index.shards) / 1e6:,.1f} MB)")
    if held_out := outputs.get(out / HOLDOUT_DIRECTORY):
        log_info(f"Held out: {held_out.index.images:,} more, in {out / HOLDOUT_DIRECTORY}")
    if index.classes:
        examples = ", ".join(index.classes[:10]) + ", …" * (len(index.classes) > 10)
        log_info(f"Classes: {len(index.classes):,} ({examples})")
    for flag, title in decoding.FLAG_TITLES.items():
        if count := sum(staged.flag_counts[flag] for staged in outputs.values()):
            log_info(f"{title}: {count:,}")
    if outputs[out].flag_counts["grey"] == index.images:
        log_info("All images are grey. --channels 1 gives smaller shards, for model.channels=1.")
    colour.warn_of_mismatched_range(outputs[out].flag_counts, "the source")
    for description, count in sorted((+ignored_counts).items()):
        log_info(f"Ignored {description}: {count:,}")
    for directory, staged in outputs.items():
        if count := len(staged.duplicates):
            log_info(f"Duplicates, which are kept: {count:,}, listed in {directory / DUPLICATES_FILE}")
        for line in staged.skipped[:MAX_LOGGED_SKIPS]:
            log_warning(f"Skipped {line}")
        if staged.skipped:
            log_info(f"Skipped: {len(staged.skipped):,}, listed in {directory / SKIPPED_FILE}")
    log_info(f"Contact sheet: {out / CONTACT_SHEET_FILE}")
