"""Classify the files of a directory or tar as images, WebDataset samples and splits.

Sharding, evaluation and training share these rules, so they select the same images from a source.
"""

import gzip
import lzma
import os
import re
import tarfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, Self

from wbgan_dist.data import index
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.run_layout import STARTS_FILE

TAR_EXTENSIONS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
CLASS_NAMES_ARRAY = "class_names"  # in an .npz file of `wbgan sample`: the class of each image
TAR_ERRORS = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile)


class _StrictTarInfo(tarfile.TarInfo):
    """Raises on a truncated or corrupt header, which tarfile would treat as the end of the archive."""

    __slots__ = ()

    @classmethod
    def fromtarfile(cls, tar: Any) -> Self:
        tar.members.clear()  # tarfile would keep every header
        was_at_end, tar.at_end = tar.at_end, False
        try:
            return super().fromtarfile(tar)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            tar.at_end = True
            raise
        except tarfile.EmptyHeaderError:  # type: ignore[attr-defined]
            if was_at_end:
                tar.at_end = True  # a tar without members is read to its end twice
                raise
            raise tarfile.ReadError("it is truncated") from None
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(f"{error} at byte {tar.offset:,}") from None


class _StrictTarFile(tarfile.TarFile):
    tarinfo = _StrictTarInfo
    at_end = False  # whether the last block read was an end-of-archive mark


def open_tar(stream: IO[bytes]) -> tarfile.TarFile:
    """Open a possibly compressed or concatenated tar for one pass with `iter(tar.next, None)`."""
    return _StrictTarFile.open(fileobj=stream, mode="r|*", ignore_zeros=True)


IMAGE_EXTENSIONS = frozenset(
    {"png", "jpg", "jpeg", "jpe", "jfif", "webp", "bmp", "tif", "tiff", "gif", "avif", "ppm", "pgm", "pbm"}
    | {"jp2", "heic", "heif", "hif", "jxl", "dng"}
)
# Stricter than Pillow's tests, which take any text that starts with BM or P1.
IMAGE_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0{4}|....ftypavif"
    rb"|....ftyphei[cx]|....JXL |....jP  |\xffO\xffQ|P[456]\s[\d#]",
    re.S,
)
SIGNATURE_BYTES = 16
ARCHIVE_EXTENSIONS = (".zip", *TAR_EXTENSIONS, ".parquet")
ARRAY_EXTENSIONS = (".npy", ".npz")
# Thumbnails, deleted files and snapshots that operating systems and NAS devices create.
SYSTEM_DIRECTORIES = frozenset(
    {"__macosx", "lost+found", "$recycle.bin", "system volume information"}
    | {"@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot"}
)
CONTACT_SHEET_FILE = "contact-sheet.png"
GRID_FILE_NAME = re.compile(r"(step-\d{8,}|\d{8}-\d{6}-\d{6})\.png")  # sample and neighbour grids
GRID_DESCRIPTION = "sample grids of training runs"
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("validation", "valid", "val"), "validation")
SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLITS)})(?![a-z])")


class NotShardsError(UserError):
    """The path exists, but cannot be streamed. It may hold image files."""


def has_image_extension(name: str) -> bool:
    return name.rpartition(".")[2].lower() in IMAGE_EXTENSIONS


def is_image(name: str, first_bytes: bytes) -> bool:
    return has_image_extension(name) or bool(IMAGE_SIGNATURE.match(first_bytes))


def is_tar(name: str) -> bool:
    return name.lower().endswith(TAR_EXTENSIONS)


def is_zip_or_tar(name: str) -> bool:
    return name.lower().endswith((".zip", *TAR_EXTENSIONS))


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_EXTENSIONS)


def is_container(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_EXTENSIONS + ARRAY_EXTENSIONS)


def strip_container_extension(name: str) -> str:
    return name.rpartition(".")[0].removesuffix(".tar") if is_container(name) else name


def is_hidden(name: str) -> bool:
    """Whether any component of the path `name` is a dot file or one of SYSTEM_DIRECTORIES."""
    parts = name.lower().split("/")
    return any(part in SYSTEM_DIRECTORIES or (part.startswith(".") and part.strip(".")) for part in parts)


def is_shard_directory(directory: Path) -> bool:
    """Whether `directory` holds finished or unfinished output of `wbgan shard`."""
    with suppress(UserError):
        return (directory / index.STAGING_DIRECTORY).is_dir() or (
            (directory / index.INDEX_FILE).exists() and index.read_index(str(directory)) is not None
        )
    return False


def walk_files(
    path: Path, ignored_counts: Counter[str], prefix: str = "", ancestors: tuple[Path, ...] = ()
) -> Iterator[tuple[str, os.DirEntry]]:
    """Yield each file under `path` with its relative path. Follow symlinks, and update `ignored_counts`."""
    directory = path.resolve()
    if not os.access(directory, os.R_OK | os.X_OK):
        raise UserError(f"Permission denied for {path}. Make it readable, or move it out of the source.")
    has_shards = is_shard_directory(directory)
    if directory in ancestors or (prefix and has_shards):
        ignored_counts["shard directories" if has_shards else "symlink loops"] += 1
        return
    with os.scandir(directory) as listing:
        for file in listing:
            name, is_contact_sheet = prefix + file.name, has_shards and file.name == CONTACT_SHEET_FILE
            if is_hidden(file.name):
                ignored_counts["hidden files and directories"] += 1
            elif file.is_dir():
                yield from walk_files(Path(file), ignored_counts, f"{name}/", (*ancestors, directory))
            elif GRID_FILE_NAME.fullmatch(file.name) and _is_inside_run(directory):
                ignored_counts[GRID_DESCRIPTION] += 1
            elif (file.is_file() or file.is_symlink()) and not is_contact_sheet:
                yield name, file
            elif not has_shards:
                ignored_counts["pipes, sockets and devices"] += 1


def _is_inside_run(directory: Path) -> bool:
    return any((parent / STARTS_FILE).exists() for parent in directory.parents)


def find_images_outside_tars(directory: Path) -> str | None:
    """Return an image or archive under `directory` that is not one of its top-level tars, if any."""
    for name, file in walk_files(directory, Counter()):
        if is_archive(name):
            # img2dataset writes a parquet file of metadata for each tar.
            is_metadata = name.endswith(".parquet") and Path(file).with_suffix(".tar").exists()
            if not is_metadata and ("/" in name or not is_tar(name)):
                return name
        else:
            with suppress(OSError), Path(file).open("rb") as stream:
                if is_image(name, stream.read(SIGNATURE_BYTES)):
                    return name
    return None


def get_sample_key(name: str) -> str | None:
    """Return the WebDataset key: the path up to the first dot of the file name, or None without a dot."""
    directory, slash, file = name.rpartition("/")
    return directory + slash + file.partition(".")[0] if "." in file else None


def is_field_name(part: str) -> bool:
    """Whether a dot-separated `part` of a file name is a word such as `mask`, not a number or a phrase."""
    return not part.isdigit() and " " not in part


def select_primary_images(names: list[str]) -> list[str]:
    """Drop a sample's secondary images: with `7.jpg`, `7.mask.png` is secondary and `7.1.jpg` is not."""
    infixes = [name.rpartition("/")[2].split(".")[1:-1] for name in names]
    if all(infixes):
        return names
    return [name for name, infix in zip(names, infixes, strict=True) if not any(map(is_field_name, infix))]


def parse_class_index(data: bytes) -> int | None:
    """Parse the content of a sample's `cls` file."""
    return int(data) if data.strip().isdigit() and len(data.strip()) <= 6 else None


def normalize_set_name(name: str) -> str:
    """Return `name` without digits, punctuation and split, which is the same for all parts of a set."""
    return re.sub(r"[\W\d_]", "", SPLIT_WORD.sub("", strip_container_extension(name).lower()))


def detect_splits(siblings: Collection[str]) -> dict[str, str]:
    """Map each directory or archive among `siblings` that is named for a split to that split.

    `train` and numbered files such as `pets-train-0000.tar` always count. `seg_train` counts only with a
    sibling such as `seg_test`, since `bullet_train` is a class name.
    """
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for name in siblings:
        stem = strip_container_extension(name).lower()
        if words := list(SPLIT_WORD.finditer(stem)):
            is_unambiguous = is_container(name) and (words[-1].start() == 0 or stem[-1].isdigit())
            groups["" if is_unambiguous else normalize_set_name(name)][name] = SPLITS[words[-1][1]]
    accepted = [splits for key, splits in groups.items() if not key or len(set(splits.values())) > 1]
    return {name: split for splits in accepted for name, split in splits.items()}


def find_non_train_tars(siblings: Collection[str]) -> set[str]:
    """Return the validation and test tars among `siblings`, provided that there is also a train tar."""
    splits = detect_splits([name for name in siblings if is_tar(name)])
    has_train = "train" in splits.values()
    return {name for name, split in splits.items() if has_train and split != "train"}


def compute_median(counts: Counter[int]) -> int:
    """Return the upper median of the values that `counts` counts."""
    values, half = sorted(counts), counts.total() / 2
    totals = accumulate(counts[value] for value in values)
    return next(value for value, total in zip(values, totals, strict=True) if total > half)
