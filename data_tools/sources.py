"""Identify the images among a source's files and NumPy arrays, without loading any pickle."""

import io
import math
import os
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Self

import numpy as np
from numpy.lib import format as npy

from wbgan_dist.data import layout
from wbgan_dist.data.decoding import InvalidImageError
from wbgan_dist.data_tools import listing
from wbgan_dist.data_tools.listing import Entry, EntryIndex, Spool, describe_unsupported_format
from wbgan_dist.data_tools.selection import find_derived_groups, is_selected
from wbgan_dist.system.errors import UserError

CHANNEL_COUNTS = (1, 3, 4)
MIN_ARRAY_SIDE = 5  # narrower arrays hold bounding boxes or landmarks
CELEBA_HQ_DIRECTORY = "CelebA-HQ-img/"  # the images of CelebAMask-HQ
METADATA_FILES = ("dataset.json", "metadata.csv", "metadata.jsonl")  # StyleGAN's and Hugging Face's
UNUSED_METADATA = "metadata files that give no labels"


@dataclass(frozen=True)
class ArrayFile:
    """The header of an .npy file."""

    entry: Entry
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype
    data_offset: int  # within `entry`

    @classmethod
    def from_entry(cls, entry: Entry) -> Self:
        try:
            with entry.open() as stream:
                start = 0 if entry.zip_compression else stream.tell()
                is_version_1 = npy.read_magic(stream) == (1, 0)
                header = (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(stream)
                array = cls(entry, *header, data_offset=stream.tell() - start)
        except (ValueError, *listing.READ_ERRORS) as error:
            raise UserError(f"{entry.name} is damaged or is not an array: {error}. Copy it again.") from None
        expected_size = array.data_offset + math.prod(array.shape) * array.dtype.itemsize
        if entry.size < expected_size and not array.dtype.hasobject:
            raise UserError(f"{entry.name} is truncated to {entry.size:,} of {expected_size:,} bytes.")
        return array

    def __str__(self) -> str:
        content = "pickles" if self.dtype.hasobject else f"{self.dtype} {self.shape}"
        return f"{self.entry.name} holds {content}"

    @property
    def is_image(self) -> bool:
        return self.dtype.kind in "buif" and _is_image_shape(self.shape)

    @property
    def is_batch(self) -> bool:
        return self.dtype.kind in "buif" and _is_image_shape(self.shape[1:]) and not self.is_image

    def list_images(self, labels: list[str] | None, spool: Spool) -> Iterator[Entry]:
        """Yield each image of a batch as an .npy file."""
        entry, header = spool.extract_if_zipped(self.entry), io.BytesIO()
        fields = {"descr": npy.dtype_to_descr(self.dtype), "fortran_order": False, "shape": self.shape[1:]}
        npy.write_array_header_1_0(header, fields)
        start, size = entry.offset + self.data_offset, math.prod(self.shape[1:]) * self.dtype.itemsize
        if self.is_fortran:  # make each image contiguous
            batch = np.memmap(entry.path, self.dtype, "r", start, self.shape, "F")
            entry, *_ = [spool.append(entry.name, io.BytesIO(row.tobytes()), entry.version) for row in batch]
            start = entry.offset
        entry = entry._replace(size=size, npy_header=header.getvalue())
        for index in range(self.shape[0]):
            label = labels[index] if labels else None
            yield entry._replace(name=f"{entry.name}/{index}", offset=start + index * size, label=label)

    def read_labels_for(self, batch: Self) -> list[str] | None:
        """Return this array's values as labels, if its directory, split and length are those of `batch`."""
        entries, count = (self.entry, batch.entry), batch.shape[0]
        keys = {(entry.directory, *layout.SPLIT_WORD.findall(entry.basename.lower())) for entry in entries}
        if len(keys) > 1 or self.dtype.kind not in "biuU" or self.shape not in ((count,), (count, 1)):
            return None
        return [str(value) for value in np.load(io.BytesIO(self.entry.read())).ravel()]


def _is_image_shape(shape: tuple[int, ...]) -> bool:
    """Whether `shape` is [H, W], [H, W, C] or [C, H, W]."""
    if len(shape) == 3:
        layouts = (shape[2], shape[:2]), (shape[0], shape[1:])
        return any(channels in CHANNEL_COUNTS and _is_image_shape(sides) for channels, sides in layouts)
    return len(shape) == 2 and min(shape) >= MIN_ARRAY_SIDE


@dataclass(frozen=True)
class SourceOptions:
    labels: str | None = None  # the name of a column, an array or a label file within the source
    only: tuple[str, ...] = ()
    every_image: bool = False
    every_split: bool = False  # also read a directory's validation and test tars


class Source:
    """The images at `path` with their embedded labels, and counts of the ignored files."""

    def __init__(self, path: Path, spool_path: Path, options: SourceOptions, name: str | None = None) -> None:
        """`name` replaces `path` in messages."""
        self.name, self._options = name or str(path), options
        self.label_files: list[Entry] = []
        self.has_class_names = False  # whether an array has labelled the images, as in `wbgan sample`'s .npz
        self._arrays: list[ArrayFile] = []
        self._array_error: UserError | None = None  # raised only if the arrays are the source's images
        self._hint: str | None = None  # shown if the source has no images
        self._largest_unsupported_dataset = 0, ""  # size and description
        with spool_path.open("wb") as file:
            spool = Spool(file)
            files = listing.Listing(path, spool, options.labels, options.every_split)
            self.ignored_counts = files.ignored_counts
            candidates = EntryIndex(filter(self._accept_file, files), _get_grouping_key)
            self.classes = files.classes  # empty unless the source defines class indices
            self.entries = EntryIndex(self._list_primary_images(candidates))
            if self._array_error and len(self.entries) <= len(self._arrays):
                raise self._array_error
            if self._arrays:
                self._add_array_images(spool, path.is_dir())
        if faces := EntryIndex(entry for entry in self.entries if CELEBA_HQ_DIRECTORY in entry.name):
            self.restrict_to(faces, f"images outside {CELEBA_HQ_DIRECTORY}")
        if not self.entries:
            if self.ignored_counts[grids := layout.GRID_DESCRIPTION]:
                raise UserError(f"{path} holds only {grids}. To evaluate a run, give the run directory.")
            only = f" that match {_format_only_options(options.only)}" if options.only else ""
            hint = self._hint or f"Give {listing.SOURCE_TYPES} of images."
            raise UserError(f"{self.name} holds no images{only}. {hint}")
        size, description = self._largest_unsupported_dataset
        if size and not options.only and size > sum(entry.size for entry in self.entries):
            raise UserError(f"{description} To read only the other images, add --only '*'.")

    def restrict_to(self, entries: EntryIndex, dropped_description: str) -> None:
        self.ignored_counts[dropped_description] += len(self.entries) - len(entries)
        self.entries = entries

    def reject_derived_groups(self) -> None:
        if not self._options.every_image and (groups := list(find_derived_groups(self.entries))):
            details = []
            for group in groups:
                count = sum(not is_selected(entry.name, group.only) for entry in self.entries)
                details.append(f"{count:,} look like {group.description}, such as {group.example}")
            content = f"{len(self.entries):,} images of several types: {'; '.join(details)}"
            raise self._make_ambiguity_error(content, *(group.only for group in groups))

    def _accept_file(self, file: Entry) -> bool:
        """Return whether `file` is a selected image, array or `cls` file. Count it as ignored if not."""
        name, labels = file.name, self._options.labels
        if name.endswith(".cls") or (name.endswith(".npy") and file.basename in (labels, f"{labels}.npy")):
            return True
        if name.lower().endswith((listing.PARQUET_ROW_EXTENSION, ".npy")) or _is_image(file):
            if all(is_selected(name, pattern) for pattern in self._options.only):
                return True
            reason = "files that --only excludes"
        elif file.basename.lower() in METADATA_FILES or labels in (name, file.basename):
            self.label_files.append(file)
            reason = UNUSED_METADATA
        else:
            self._hint = self._hint or describe_unsupported_format(name)
            if text := describe_unsupported_format(name, listing.UNSUPPORTED_DATASETS):
                self._largest_unsupported_dataset = max(self._largest_unsupported_dataset, (file.size, text))
            reason = "nested archives" if layout.is_archive(name) else listing.NON_IMAGE_FILES
        self.ignored_counts[reason] += 1
        return False

    def _list_primary_images(self, files: EntryIndex) -> Iterator[Entry]:
        """Yield each WebDataset sample's images with its `cls` label, and collect the arrays."""
        sample_count, suffix_counts, examples = 0, Counter[tuple[str, ...]](), {}
        for sample in files.group_by_key():
            label = self._read_class(next((file for file in sample if file.name.endswith(".cls")), None))
            sample = [file._replace(label=label) if label else file for file in sample]
            arrays = [file for file in sample if file.name.lower().endswith(".npy")]
            images = [file for file in sample if not file.name.lower().endswith((".cls", ".npy"))]
            if not images:
                self.ignored_counts["class files without an image"] += 0 if arrays else len(sample)
                for array in arrays:
                    try:
                        self._arrays.append(ArrayFile.from_entry(array))
                    except UserError as error:
                        self._array_error = error
                        self.ignored_counts["damaged arrays"] += 1
                continue
            sample_count += 1
            self.ignored_counts[listing.NON_IMAGE_FILES] += len(arrays)
            if len(images) > 1 and not self._options.every_image:
                names = set(layout.select_primary_images([image.name for image in images]))
                self.ignored_counts["secondary images of a sample, such as masks"] += len(images) - len(names)
                images = sorted((file for file in images if file.name in names), key=lambda file: file.name)
                suffixes = tuple(dict.fromkeys(image.basename.partition(".")[2] for image in images))
                if len(suffixes) > 1 and all(map(layout.is_field_name, ".".join(suffixes).split("."))):
                    suffix_counts[suffixes] += 1
                    examples[suffixes] = f"{images[0].name} and {images[-1].name}"
            yield from images
        # Comparing pixels would miss pairs such as a camera's raw file and its JPEG.
        for suffixes, count in suffix_counts.most_common(1):
            if count > max(1, sample_count / 2):
                content = f"several images in most samples, such as {examples[suffixes]}"
                raise self._make_ambiguity_error(content, f"*.{suffixes[0]}")

    def _read_class(self, cls_file: Entry | None) -> str | None:
        with suppress(InvalidImageError):
            is_used = self._options.labels in (None, "cls")
            if cls_file and is_used and (index := layout.parse_class_index(cls_file.read(64))) is not None:
                self.classes += map(str, range(len(self.classes), index + 1))  # as training names them
                return self.classes[index]
        return None

    def _add_array_images(self, spool: Spool, is_directory: bool) -> None:
        """With at least half as many image files, the arrays are assumed to be embeddings or depth maps."""
        batches = [array for array in self._arrays if array.is_batch]
        images = [] if batches else [array.entry for array in self._arrays if array.is_image]
        if len(images) == 1 and not is_directory:  # more likely a matrix of flattened images
            images = []
        if len(images) + sum(batch.shape[0] for batch in batches) <= 2 * len(self.entries):
            self.ignored_counts["arrays"] += len(self._arrays)
            self._hint = f"{self._arrays[0]}. Save images as a numeric [N, H, W] or [N, H, W, C] array."
            return
        self.ignored_counts["arrays"] += len(self._arrays) - len(batches) - len(images)
        examples = {layout.normalize_set_name(batch.entry.basename): batch.entry for batch in batches}
        first, *others = (file.name for file in chain(examples.values(), images[:1], islice(self.entries, 1)))
        if others and not self._options.every_image:
            raise self._make_ambiguity_error(f"images both in {first} and in {others[0]}", first)
        name = self._options.labels or layout.CLASS_NAMES_ARRAY
        label_arrays = [array for array in self._arrays if array.entry.basename in (name, f"{name}.npy")]

        def list_batch_images(batch: ArrayFile) -> Iterator[Entry]:
            labels = next(filter(None, (array.read_labels_for(batch) for array in label_arrays)), None)
            self.has_class_names |= bool(labels) and name == layout.CLASS_NAMES_ARRAY
            return batch.list_images(labels, spool)

        self.entries = EntryIndex(chain(self.entries, images, *map(list_batch_images, batches)))

    def _make_ambiguity_error(self, content: str, *patterns: str) -> UserError:
        choices = f"with {_format_only_options(self._options.only + patterns)}, or all with --every-image"
        return UserError(f"{self.name} holds {content}. `wbgan shard` selects one type {choices}.")


def _format_only_options(patterns: tuple[str, ...]) -> str:
    return " ".join(f"--only {shlex.quote(pattern)}" for pattern in patterns)


def _get_grouping_key(file: Entry) -> bytes:
    """Group files by WebDataset key, except that each parquet row is a separate sample."""
    if file.directory.lower().endswith(".parquet/"):
        return os.fsencode(f"{file.name}/{file.offset:020}")
    return os.fsencode(layout.get_sample_key(file.name) or file.name + "/")


def _is_image(file: Entry) -> bool:
    with suppress(InvalidImageError):
        name = file.name  # the file is read only if its extension is unknown
        return layout.has_image_extension(name) or layout.is_image(name, file.read(layout.SIGNATURE_BYTES))
    return False
