"""Assign each image a class, from its directory, from a label file, or from the source's embedded labels."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import groupby, pairwise, zip_longest
from pathlib import Path
from urllib.parse import unquote

from wbgan_dist.data import layout
from wbgan_dist.data_tools.listing import Entry, EntryIndex
from wbgan_dist.data_tools.selection import detect_directory_splits
from wbgan_dist.data_tools.sources import METADATA_FILES, UNUSED_METADATA, Source
from wbgan_dist.data_tools.tables import Table, find_missing_markers
from wbgan_dist.system.console import log_info
from wbgan_dist.system.errors import UserError

LabelFunction = Callable[[EntryIndex], Iterable[Entry]]

LABEL_COLUMNS = ["label", "labels", "class", "category"]
FULL_WIDTH_TO_ASCII = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
BUCKET_NAME = re.compile(r"(part|shard|batch|chunk|bucket|images?|data)[-_ ]?\d+", re.I)


class MissingLabelError(UserError):
    """A label looks like a missing-value marker, such as `NA`."""


class Labeller:
    """Create it before selecting a split, since the label layout is inferred from the entire source."""

    def __init__(
        self, source: Source, labels: str | None, column: str | None, on_missing: str | None, by_split: bool
    ) -> None:
        """`on_missing` is --missing-labels. With `by_split`, a directory named `train` is never a class."""
        self._source, self._requested, self._on_missing = source, labels or column, on_missing
        self._uses_directories, allow_empty = labels == "folders", on_missing == "skip"
        self._source_classes = source.classes  # these indices apply only to embedded labels
        self._label_entries: LabelFunction = iter  # keeps the embedded labels
        self._used_files: list[Entry] = []
        files = [file for file in source.label_files if labels in (file.name, file.basename)]
        if labels == "none":
            self._label_entries, self._requested = _remove_labels, None
        elif labels == "folders":
            self._label_entries = _make_directory_labeller(source.entries, by_split)
        elif labels and Path(labels).is_file() and not _contains_file(Path(labels), files):
            table = Table.from_file(Path(labels), (entry.name for entry in source.entries))
            self._label_entries = lambda entries: _label_from_table(entries, table, "", column, allow_empty)
        else:
            if not files and labels != "cls":
                files = [file for file in source.label_files if file.basename.lower() in METADATA_FILES]
                files = [] if files and any(entry.label for entry in source.entries) else files
                column = self._requested or "label"
            if files:
                self._label_entries = _make_file_labeller(source.entries, files, column, allow_empty)
                self._used_files = files
        if self._label_entries is not iter:
            self._source_classes = []

    def assign_labels(self, train_entries: EntryIndex | None) -> list[str]:
        """Label the source's images and return the classes. Train classes come first, so all splits agree."""
        source = self._source
        has_source_names = self._source_classes or (source.has_class_names and self._label_entries is iter)
        if self._label_entries is iter and not (self._requested or has_source_names):
            return []
        try:
            entries = EntryIndex(self._label_entries(source.entries))
            labels = {entry.label for entry in entries}
            has_declared_names = self._uses_directories or has_source_names
            markers = set() if has_declared_names else find_missing_markers(labels)
            if self._on_missing == "skip":
                entries = EntryIndex(entry for entry in entries if entry.label and entry.label not in markers)
            elif markers:
                markers -= {entry.label for entry in entries if _is_directory_name(entry.label, entry.name)}
            self._check_labels(entries, set() if self._on_missing else markers)
        except UserError as error:
            if self._requested or isinstance(error, MissingLabelError):
                raise
            if self._label_entries is not _remove_labels:
                log_info(f"The shards get no labels. {error}")
            source.entries = EntryIndex(_remove_labels(source.entries))
            return []
        train_labels: set[str | None] = set()
        if train_entries is not None and train_entries is not source.entries:
            with suppress(UserError):  # a label file may cover only one split
                train_labels = {entry.label for entry in self._label_entries(train_entries)}
        source.restrict_to(entries, "images with a missing label")
        source.ignored_counts[UNUSED_METADATA] -= len(self._used_files)
        if self._on_missing == "skip":
            train_labels, labels = train_labels - find_missing_markers(train_labels), labels - markers
        return self._source_classes or _sort_classes(train_labels) + _sort_classes(labels - train_labels)

    def _check_labels(self, entries: EntryIndex, markers: set[str]) -> None:
        if not any(entry.label for entry in entries):
            files = self._source.label_files
            choices = "`folders` for one directory per class, an existing label file, or a column"
            problem = f"--labels {self._requested} gives no labels for {self._source.name}."
            note = " Numbered buckets and splits are not classes." * self._uses_directories
            raise UserError(f"{problem}{note} Give --labels {files[0].basename if files else choices}.")
        if unlabelled := next((entry for entry in entries if entry.label is None), None):
            options = "--split, --only or --missing-labels skip"
            raise UserError(f"{unlabelled.name} has no label. Label it, or exclude it with {options}.")
        if markers:
            marked = next(entry for entry in entries if entry.label in markers)
            raise MissingLabelError(
                f"{marked.name} has the label {marked.label!r}, which usually means a missing value. "
                "Correct it, or give --missing-labels skip, or --missing-labels keep to make it a class."
            )


def suggest_directory_labels(entries: EntryIndex) -> None:
    """Log a hint if `--labels folders` would assign every image to one of several classes."""
    if len({entry.directory for entry in entries}) > 1:
        labels = {entry.label for entry in _make_directory_labeller(entries, always_split=False)(entries)}
        if len(labels) > 1 and None not in labels:
            log_info(
                f"The images are in {len(labels):,} subdirectories, and the shards get no labels. "
                "If the subdirectories are classes, add --labels folders."
            )


def _is_directory_name(label: str | None, image_path: str) -> bool:
    """Such a label, which `wbgan sample --per-class` writes, is neither misspelt nor a missing value."""
    return label == unquote(image_path.rpartition("/")[0].rpartition("/")[2])


def _remove_labels(entries: EntryIndex) -> Iterator[Entry]:
    return (entry._replace(label=None) for entry in entries)


def _sort_classes(labels: set[str | None]) -> list[str]:
    """Sort numerically if all are integers, with missing-value markers last, and otherwise alphabetically."""
    markers = sorted(find_missing_markers(labels))
    names = [label for label in labels if label is not None and label not in markers]
    if all(re.fullmatch(r"-?\d{1,99}", name) for name in names):
        return sorted(names, key=lambda name: (int(name), name)) + markers
    return sorted(names + markers, key=lambda name: (name.casefold(), name))


def _make_directory_labeller(all_entries: EntryIndex, always_split: bool) -> LabelFunction:
    """The class is the first directory level that is not a split or a bucket, and varies within train."""
    number_ranges: dict[str, list[int]] = {}  # the minimum and maximum number in a directory's file names
    for entry in all_entries:
        file_number = int(([-1, *re.findall(r"\d{1,18}", entry.basename.rpartition(".")[0])])[-1])
        number_range = number_ranges.setdefault(entry.directory, [file_number, file_number])
        number_range[:] = min(number_range[0], file_number), max(number_range[1], file_number)
    splits = detect_directory_splits(number_ranges, always_split)
    paths = {directory: path for directory, (split, path) in splits.items() if split == "train"}
    paths = paths or {directory: path for directory, (_, path) in splits.items()}
    names_by_depth = {}
    for depth, level in enumerate(zip_longest(*paths.values())):
        level_ranges: dict[str | None, list[int]] = defaultdict(list)
        for name, directory in zip(level, paths, strict=True):
            level_ranges[name] += number_ranges[directory]
        if not _are_buckets({name: number_range for name, number_range in level_ranges.items() if name}):
            names_by_depth[depth] = {name and layout.strip_container_extension(name) for name in level_ranges}
    varying_depths = [depth for depth, names in names_by_depth.items() if len(names) > 1]
    depth = min(varying_depths, default=max(names_by_depth, default=-1))

    labels = {
        directory: layout.strip_container_extension(path[depth])
        for directory, (_, path) in splits.items()
        if 0 <= depth < len(path)
    }
    for split in ("validation", "test"):  # a lone directory that train lacks, like `images`, is not a class
        split_labels = {key: label for key, label in labels.items() if splits[key][0] == split}
        if len(names := set(split_labels.values())) == 1 and not names <= names_by_depth[depth]:
            labels = {key: label for key, label in labels.items() if key not in split_labels}
    return lambda entries: (entry._replace(label=labels.get(entry.directory)) for entry in entries)


def _are_buckets(ranges: dict[str, list[int]]) -> bool:
    """`part1` and `part2` are buckets. So are `000` and `001`, as archives or if file numbers continue."""
    names = sorted(ranges)
    if all(BUCKET_NAME.fullmatch(layout.strip_container_extension(name)) for name in names):
        return True
    has_uniform_names = len({re.sub(r"\d", "0", name) for name in names}) == 1
    if not has_uniform_names or not re.search(r"(?<!\d)00+[01](?!\d)", names[0]):
        return False
    is_ascending = all(max(ranges[first]) < min(ranges[second]) for first, second in pairwise(names))
    return is_ascending or layout.is_container(names[0])


def _contains_file(path: Path, files: list[Entry]) -> bool:
    return any(not file.offset and path.samefile(file.path) for file in files)


def _make_file_labeller(
    all_entries: EntryIndex, files: list[Entry], column: str | None, allow_empty: bool
) -> LabelFunction:
    """Each label file within the source applies to the images in its directory and below.

    A single label file in a directory without images applies to all images.
    """
    by_directory = {file.directory: file for file in sorted(files, key=lambda file: file.name, reverse=True)}
    if len(files) == 1 and not any(entry.name.startswith(files[0].directory) for entry in all_entries):
        by_directory = {"": files[0]}

    @cache
    def find_label_file(directory: str) -> Entry | None:
        parent = directory[: directory.rfind("/", 0, -1) + 1]
        return by_directory.get(directory) or (find_label_file(parent) if directory else None)

    def group_by_label_file(entries: EntryIndex) -> Iterator[tuple[Entry | None, Iterator[Entry]]]:
        grouped = EntryIndex(entries, lambda entry: ascii(find_label_file(entry.directory)).encode())
        return groupby(grouped, lambda entry: find_label_file(entry.directory))

    def label_entries(entries: EntryIndex) -> Iterator[Entry]:
        all_groups = group_by_label_file(all_entries)  # a superset, in the same order
        for file, group in group_by_label_file(entries):
            if file:
                siblings = next(members for key, members in all_groups if key == file)
                table = Table.from_entry(file, (entry.name for entry in siblings))
                yield from _label_from_table(EntryIndex(group), table, file.directory, column, allow_empty)
            else:
                yield from group

    return label_entries


def _label_from_table(
    entries: EntryIndex, table: Table, directory: str, column: str | None, allow_empty: bool
) -> Iterator[Entry]:
    names = [entry.name.removeprefix(directory) for entry in entries]
    column_names = [column] if column else LABEL_COLUMNS
    rows = table.find_rows(names, column_names, required=bool(column), allow_empty=allow_empty)
    spellings: dict[str, str] = {}
    for row in dict.fromkeys(
        row for row, name in zip(rows, names, strict=True) if not _is_directory_name(row.value, name)
    ):
        other = spellings.setdefault(row.value.translate(FULL_WIDTH_TO_ASCII).casefold(), row.value)
        if other != row.value:
            raise UserError(
                f"Line {row.line} of {table.name} has the label {row.value!r}, and another has {other!r}. "
                "Labels must be identical, or differ by more than case or character width."
            )
    return (entry._replace(label=row.value or None) for entry, row in zip(entries, rows, strict=True))
