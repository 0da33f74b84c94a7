"""Select images by split, choose a holdout set, and detect duplicates and derived images.

Derived images are masks, cut-outs and resized copies. Each directory, word and extension in the paths defines
a group of images, and a few thumbnails of each group are compared with the rest of the source.
"""

import heapq
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from glob import escape
from hashlib import blake2b
from itertools import compress, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from xxhash import xxh3_128_digest

from wbgan_dist.config.shape import Shape
from wbgan_dist.data import decoding, layout
from wbgan_dist.data.decoding import InvalidImageError
from wbgan_dist.data_tools.listing import Entry, EntryIndex
from wbgan_dist.data_tools.tables import Table
from wbgan_dist.system.errors import UserError, get_registry_entry

SPLITS = layout.SPLITS | {"0": "train", "1": "validation", "2": "test"}
SAMPLED_SIDE, COMPARED_SIDE = 128, 32
PIXEL_TOLERANCE = 12  # of 255
MIN_MASK_FLATNESS, MAX_MASK_COLOURS, MAX_DETAILED_FLATNESS = 0.8, 256, 0.6
SAMPLED_ENTRY_COUNT, MAX_PATTERNS, MIN_GROUP_SIZE = 2000, 24, 3
PROBE_COUNT = 8  # images that are decoded for each group, of which one may be an outlier

SplitPath = tuple[str | None, list[str]]  # a directory's split, and its other path components


def detect_directory_splits(directories: Iterable[str], always_split: bool) -> dict[str, SplitPath]:
    """Map each directory to its split, and its path without the split. Siblings of splits get neither.

    `train` is a split if it has no siblings or another split as one. With only siblings such as `tiger` it is
    a class, unless `always_split`.
    """
    paths = {directory: tuple(directory.split("/")[:-1]) for directory in directories}
    children = defaultdict(set)
    for path in paths.values():
        for depth, name in enumerate(path):
            children[path[:depth]].add(name)
    splits = {}
    for parent, names in children.items():
        detected = layout.detect_splits(names)
        if detected and (always_split or len(detected) == len(names) or len(set(detected.values())) > 1):
            splits[parent] = detected

    def extract_split(path: tuple[str, ...]) -> SplitPath:
        depths = [depth for depth in range(len(path)) if path[:depth] in splits]
        for depth in depths:
            if split := splits[path[:depth]].get(path[depth]):
                return split, [*path[:depth], *path[depth + 1 :]]
        return None, [] if depths else [*path]

    return {directory: extract_split(path) for directory, path in paths.items()}


def select_split(entries: EntryIndex, split: str, partition: Path | None) -> tuple[EntryIndex, EntryIndex]:
    """Return the entries of `split` and those of train, by `partition` or else by directory names."""
    split_name = get_registry_entry(SPLITS, split.lower(), "split")
    if partition is None:
        split_paths = detect_directory_splits({entry.directory for entry in entries}, always_split=True)
        splits = [split_paths[entry.directory][0] for entry in entries]
    else:
        names = [entry.name for entry in entries]
        rows = Table.from_file(partition, names).find_rows(names, ["partition", "split", "set"])
        if invalid := next((row for row in rows if row.value.lower() not in SPLITS), None):
            hint = "It must be train, validation or test, or 0, 1 or 2."
            raise UserError(f"Line {invalid.line} of {partition} has the split {invalid.value!r}. {hint}")
        splits = [SPLITS[row.value.lower()] for row in rows]
    if split_name not in splits:
        fallback_hint = "Give a --partition file, or select directories with --only instead of --split."
        hint = "Choose another --split." if any(splits) else fallback_hint
        raise UserError(f"No image is in the {split_name} split. {hint}")
    selected = EntryIndex(compress(entries, (name == split_name for name in splits)))
    if split_name == "train":
        return selected, selected
    return selected, EntryIndex(compress(entries, (name == "train" for name in splits)))


def select_holdout(entries: EntryIndex, count: int) -> tuple[EntryIndex, EntryIndex]:
    """Return the images to train on, and about `count` others. Identical files stay together.

    They are chosen by a hash of their names. A group larger than `count` is chosen only if no other fits.
    """
    if count >= len(entries):
        raise UserError(f"--holdout must be less than the image count of {len(entries):,}, got {count:,}.")

    def compute_key(group: list[Entry]) -> tuple[bool, bytes]:
        digests = (blake2b(os.fsencode(entry.name), digest_size=12).digest() for entry in group)
        return len(group) > count, min(digests)

    held_out: set[Entry] = set()
    for group in heapq.nsmallest(2 * count + 100, group_identical_files(entries), compute_key):
        if not held_out or len(held_out) + len(group) <= count:
            held_out.update(group)
    remaining = EntryIndex(entry for entry in entries if entry not in held_out)
    return remaining, EntryIndex(sorted(held_out, key=ascii))


def group_identical_files(entries: EntryIndex) -> Iterator[list[Entry]]:
    """Yield the entries of each distinct content. Only files that share their size with another are read."""
    sizes, counts = np.unique(np.fromiter((entry.size for entry in entries), np.int64), return_counts=True)
    shared_sizes = set(sizes[counts > 1].tolist())

    def compute_key(entry: Entry) -> bytes:
        with suppress(InvalidImageError):  # it is reported when it is sharded
            if entry.size in shared_sizes:
                return xxh3_128_digest(entry.read())
        return ascii(entry).encode()

    return EntryIndex(entries, compute_key).group_by_key()


def list_duplicates(entries: EntryIndex, digests: np.ndarray) -> Iterator[str]:
    """Yield a line for each image with the pixels of an earlier one. A digest of 0 marks a skipped entry."""
    values, counts = np.unique(digests, return_counts=True)
    is_repeated = np.isin(digests, values[counts > 1]) & (digests != 0)
    first_names: dict[int, str] = {}
    for entry, digest in zip(compress(entries, is_repeated), digests[is_repeated].tolist(), strict=True):
        if digest in first_names:
            yield f"{entry.name}: the same pixels as {first_names[digest]}"
        else:
            first_names[digest] = entry.name


@dataclass(frozen=True)
class Thumbnail:
    size: tuple[int, int]  # of the original
    flatness: float  # the fraction of pixels that equal the pixel above
    has_few_colours: bool
    pixels: np.ndarray  # int16 [COMPARED_SIDE, COMPARED_SIDE, 3]

    @property
    def is_grey(self) -> bool:
        return not np.ptp(self.pixels, axis=2).any()


def make_thumbnail(entry: Entry) -> Thumbnail | None:
    """Sample without interpolating or enlarging, either of which would change the flatness."""
    try:
        size, _ = decoding.inspect_image(data := entry.read())
        side = max(2, min(SAMPLED_SIDE, *size))
        transform = decoding.ImageTransform(Shape(side, side), background="gray", resample="nearest")
        image, _ = transform.decode(data)
    except InvalidImageError:  # it is reported when it is sharded
        return None
    values = np.asarray(image)
    flatness = float((values[1:] == values[:-1]).all(axis=2).mean())
    pixels = np.asarray(image.resize((COMPARED_SIDE, COMPARED_SIDE), Image.Resampling.BOX), np.int16)
    return Thumbnail(size, flatness, image.getcolors(MAX_MASK_COLOURS) is not None, pixels)


def is_mask(image: Thumbnail, others: Iterable[Thumbnail | None]) -> bool:
    """Whether `image` is a few flat areas, while most of `others` have detail."""
    if image.flatness <= MIN_MASK_FLATNESS or not image.has_few_colours:
        return False
    is_detailed = [other.flatness < MAX_DETAILED_FLATNESS for other in others if other]
    return 2 * sum(is_detailed) > len(is_detailed)


def get_derivation(image: Thumbnail, original: Thumbnail | None, control: Thumbnail | None) -> str | None:
    """Return how `image` was derived from `original`, or None if it was not.

    `control` is an unrelated image. If it matches too, as a fixed camera's frames do, `image` is not a copy.
    """
    if not (original and control) or image.size > original.size:
        return None
    match_fraction = _compute_match_fraction(image, original)
    is_original_cut_out = _compute_match_fraction(original, image) > match_fraction + 0.1
    if match_fraction > 0.5 > 2 * _compute_match_fraction(image, control) and not is_original_cut_out:
        return "copies or cut-outs of other images"
    is_flat = image.flatness > MIN_MASK_FLATNESS > 2 * original.flatness
    if image.size == original.size and (is_flat or (image.is_grey and not original.is_grey)):
        return "masks or maps of other images"
    return None


def _compute_match_fraction(image: Thumbnail, other: Thumbnail) -> float:
    """Return the fraction of the pixels of `image` that match `other`, ignoring its most common colour."""
    colours, counts = np.unique(image.pixels.reshape(-1, 3) // 4 @ [4096, 64, 1], return_counts=True)
    background = 4 * np.array(np.unravel_index(colours[counts.argmax()], (64, 64, 64))) + 2
    is_foreground = np.abs(image.pixels - background).max(axis=2) > PIXEL_TOLERANCE
    agrees = np.abs(image.pixels - other.pixels).max(axis=2) <= PIXEL_TOLERANCE
    return float(agrees[is_foreground].mean()) if is_foreground.any() else 0.0


class DerivedGroup(NamedTuple):
    only: str  # the value of --only that excludes the group
    description: str
    example: str


def is_selected(name: str, only: str) -> bool:
    return fnmatchcase(name, only.removeprefix("!")) != only.startswith("!")


def find_derived_groups(entries: EntryIndex) -> Iterator[DerivedGroup]:
    sample = list(islice(entries, SAMPLED_ENTRY_COUNT))  # `entries` is shuffled
    counts = Counter(pattern for entry in sample for pattern in _list_patterns(entry))
    patterns = [pattern for pattern, count in counts.most_common() if MIN_GROUP_SIZE <= count < len(sample)]
    if not (patterns := patterns[:MAX_PATTERNS]):
        return
    by_identifier: dict[str, list[Entry]] = {_get_identifier(entry): [] for entry in sample}
    for entry in entries:
        # Skips identifiers outside `sample` (the default fails the test), and limits each list's length.
        if len(matches := by_identifier.get(_get_identifier(entry), sample)) < len(sample):
            matches.append(entry)
    load_thumbnail = cache(make_thumbnail)
    for only in [f"!{pattern}" for pattern in patterns] + patterns:
        selected = [entry for entry in sample if is_selected(entry.name, only)]
        if selected and len(sample) - len(selected) >= MIN_GROUP_SIZE:
            probes = [entry for entry in sample if not is_selected(entry.name, only)][:PROBE_COUNT]
            if text := _classify_group(probes, selected[:PROBE_COUNT], only, by_identifier, load_thumbnail):
                yield DerivedGroup(only, text, probes[0].name)
                sample = selected


def _classify_group(
    probes: list[Entry],
    others: list[Entry],
    only: str,
    by_identifier: dict[str, list[Entry]],
    load_thumbnail: Callable[[Entry], Thumbnail | None],
) -> str | None:
    """Return a description of `probes` if nearly all of them are derived images, and otherwise None."""

    def classify_probe(probe: Entry) -> str | None:
        identifier, patterns = _get_identifier(probe), set(_list_patterns(probe))
        if (image := load_thumbnail(probe)) is None:
            return None
        if is_mask(image, map(load_thumbnail, others)):
            return "masks"
        selected = (entry for entry in by_identifier[identifier] if is_selected(entry.name, only))
        unrelated = next((entry for entry in others if _get_identifier(entry) != identifier), None)
        for original in heapq.nlargest(2, selected, lambda file: len(patterns & {*_list_patterns(file)})):
            control = load_thumbnail(unrelated) if unrelated else None
            if description := get_derivation(image, load_thumbnail(original), control):
                return None if probe.read() == original.read() else description  # duplicates are kept
        return None

    counts: Counter[str | None] = Counter()
    for probe in probes:
        counts[classify_probe(probe)] += 1
        if counts[None] > len(probes) // PROBE_COUNT:
            return None
    return counts.most_common(1)[0][0]


def _list_patterns(entry: Entry) -> list[str]:
    """Return a pattern for each directory of the path, each word of the file's name, and its extension."""
    *directories, file_name = escape(entry.name).split("/")
    stem, dot, extension = file_name.rpartition(".")
    patterns = [
        f"{'*/' * bool(depth)}{name}{'*' if name.endswith('.npy') else '/*'}"
        for depth, name in enumerate(directories)
    ]
    patterns += [f"*{word}*" for word in re.findall(r"[-_. ]?[^\W\d_]{2,}", stem)]
    return list(dict.fromkeys(patterns + [f"*.{extension}"] * bool(dot)))


def _get_identifier(entry: Entry) -> str:
    """Return what `7.jpg`, `007_mask.png` and `segmim_7.jpg` share: the stem's numbers, or else the stem."""
    stem = entry.basename.rpartition(".")[0] or entry.basename
    return " ".join(re.findall(r"0*(\d+)", stem)) or stem
