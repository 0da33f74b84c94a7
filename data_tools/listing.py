"""List every file of a source, including archive members and parquet rows."""

import io
import marshal
import os
import posixpath
import re
import shutil
import sqlite3
import struct
import weakref
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import blake2b
from itertools import groupby, islice
from lzma import LZMAError
from pathlib import Path
from typing import IO, Any, NamedTuple

from wbgan_dist.data import layout
from wbgan_dist.data.decoding import MAX_BYTES, InvalidImageError
from wbgan_dist.data.index import read_index
from wbgan_dist.system.errors import UserError

CORRUPTION_ERRORS = (EOFError, RuntimeError, struct.error, zipfile.BadZipFile, zlib.error, LZMAError)
READ_ERRORS = (OSError, *CORRUPTION_ERRORS)
PARQUET_ROW_EXTENSION = ".image"  # for a row whose file name has no image extension
MAX_ARCHIVE_DEPTH = 2  # of nested archives
PROBE_COUNT = 7  # archive members that are compared with files on disk, to detect an extracted archive
SOURCE_TYPES = "a directory, zip, tar, parquet, .npy or .npz file"
NON_IMAGE_FILES = "non-image files"

SAVE_HINT = "save the images with numpy.save, as [N, H, W] or [N, H, W, 3], and give that file"
# The format's description for an error message, by file name pattern.
UNSUPPORTED_DATASETS = {
    r"\.l?mdb$": "an lmdb database. Extract it with LSUN's `data.py export`, and give the directory",
    r"(^|/)(data_batch_\d|test_batch|batches\.meta|cifar-100-python/\w+)$": (
        "one of CIFAR's pickles, and loading a pickle can run code. Use CIFAR's parquet files from Hugging "
        f"Face, or load it with torchvision, {SAVE_HINT}"
    ),
    r"idx\d[-.]ubyte(\.gz)?$": (
        "in MNIST's idx format. Use Keras's mnist.npz or the parquet files from Hugging Face, or load it "
        f"with torchvision, {SAVE_HINT}"
    ),
}
UNSUPPORTED_FORMATS = UNSUPPORTED_DATASETS | {
    r"\.(pkl|pickle|pth?)$": f"a pickle, which can run code. If you trust it, load it yourself, {SAVE_HINT}",
    r"\.(h5|hdf5|mat|tfrecords?(-.*)?)$": f"HDF5, MATLAB or TFRecord. Load it with its library, {SAVE_HINT}",
    r"\.(7z|rar|zst)(\.\d+)?$": "an unsupported type of archive. Extract it, and give the directory",
}


def describe_unsupported_format(name: str, formats: dict[str, str] = UNSUPPORTED_FORMATS) -> str | None:
    descriptions = (text for pattern, text in formats.items() if re.search(pattern, name, re.I))
    return next((f"{name} is {text}." for text in descriptions), None)


class Entry(NamedTuple):
    """The location of one file's bytes."""

    name: str  # the path within the source, where an archive or an array counts as a directory
    path: str  # of the file on disk that contains the bytes
    offset: int
    size: int
    version: int  # changes with the content: the modification time, or a zip member's CRC
    zip_compression: tuple[int, int] | None = None  # a zip member's compression method and compressed size
    label: str | None = None
    npy_header: bytes = b""  # turns one image of an array into an .npy file

    @property
    def directory(self) -> str:
        """The directory of `name`, with a trailing slash."""
        return self.name[: self.name.rfind("/") + 1]

    @property
    def basename(self) -> str:
        return self.name.rpartition("/")[2]

    def read(self, max_bytes: int | None = None) -> bytes:
        if (size := min(max_bytes or self.size, self.size)) > MAX_BYTES:
            raise InvalidImageError("it exceeds the limit of 1 GiB")
        try:
            with self.open() as stream:
                return self.npy_header + stream.read(size)
        except READ_ERRORS as error:
            raise InvalidImageError(f"it cannot be read ({error})") from None

    @contextmanager
    def open(self) -> Iterator[Any]:
        """Yield a stream at the first byte. Except for a zip member, it continues past the last byte."""
        with open(self.path, "rb") as file:  # noqa: PTH123 (a Path costs as much as reading a small file)
            file.seek(self.offset)
            if not self.zip_compression:
                yield file
                return
            # Opening a ZipFile would read the central directory again, in every worker.
            file.seek(sum(struct.unpack("<26xHH", file.read(30))), os.SEEK_CUR)  # skip the local header
            member = zipfile.ZipInfo(self.name)
            member.compress_type, member.compress_size = self.zip_compression
            member.file_size, member.CRC = self.size, self.version
            yield zipfile.ZipExtFile(file, "r", member)


def compute_shuffle_key(entry: Entry) -> bytes:
    """Sources are often sorted by class or by person, and training shuffles only a few shards at a time."""
    return blake2b(ascii((entry.name, entry.size)).encode(), digest_size=12).digest()


class EntryIndex:
    """Entries sorted by `key`, stored on disk so that memory does not grow with the source."""

    def __init__(self, entries: Iterable[Entry], key: Callable[[Entry], bytes] = compute_shuffle_key) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)  # a temporary file
        weakref.finalize(self, self._database.close)
        self._database.execute("CREATE TABLE entries (key, entry)")
        rows = ((key(entry), marshal.dumps(tuple(entry))) for entry in entries)
        self._count = self._database.executemany("INSERT INTO entries VALUES (?, ?)", rows).rowcount
        self._database.execute("CREATE INDEX ordered ON entries (key)")

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Entry]:
        rows = self._database.execute("SELECT entry FROM entries ORDER BY key, rowid")
        yield from (Entry(*marshal.loads(entry)) for (entry,) in rows)

    def group_by_key(self) -> Iterator[list[Entry]]:
        rows = self._database.execute("SELECT key, entry FROM entries ORDER BY key, rowid")
        for _, group in groupby(rows, lambda row: row[0]):
            yield [Entry(*marshal.loads(entry)) for _, entry in group]


class Spool:
    """A temporary file that gives random access to sequential data, such as a compressed tar's members."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def append(self, name: str, stream: Any, version: int) -> Entry:
        start = self._file.tell()
        shutil.copyfileobj(stream, self._file)
        self._file.flush()
        return Entry(name, self._file.name, start, self._file.tell() - start, version)

    def extract_if_zipped(self, entry: Entry) -> Entry:
        if not entry.zip_compression:
            return entry
        try:
            with entry.open() as stream:
                return self.append(entry.name, stream, entry.version)
        except CORRUPTION_ERRORS as error:
            raise UserError(f"{entry.name} is damaged: {error}. Download it again.") from None


def list_archive_members(archive: Entry, prefix: str, spool: Spool) -> Iterator[Entry]:
    """Yield the files of a zip or tar, with `prefix` prepended to their names."""
    display_path = archive.name if archive.offset or archive.zip_compression else archive.path
    try:
        archive = spool.extract_if_zipped(archive)
        with archive.open() as file, io.BufferedReader(_FileSlice(file, archive), 2**16) as stream:
            if layout.is_tar(archive.name):
                yield from _list_tar_members(archive, stream, prefix, spool)
            else:
                yield from _list_zip_members(archive, stream, prefix)
    except (zipfile.BadZipFile, UnicodeDecodeError, *layout.TAR_ERRORS) as error:
        raise UserError(f"{display_path} is damaged: {error}. Download it again.") from None


class _FileSlice(io.RawIOBase):
    """A seekable view of the byte range of `entry` in `file`."""

    def __init__(self, file: IO[bytes], entry: Entry) -> None:
        self._file, self._start, self._end = file, entry.offset, entry.offset + entry.size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = (self._start, self._file.tell(), self._end)[whence]
        return self._file.seek(max(origin + offset, self._start)) - self._start

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(max(min(len(buffer), self._end - self._file.tell()), 0))
        buffer[: len(data)] = data
        return len(data)


def _list_zip_members(archive: Entry, stream: IO[bytes], prefix: str) -> Iterator[Entry]:
    for member in zipfile.ZipFile(stream).infolist():
        if member.flag_bits & 1:
            raise UserError(f"{archive.name} is encrypted. Extract it, and give the directory.")
        name, offset = member.filename, archive.offset + member.header_offset
        if not member.flag_bits & 0x800:  # macOS and Info-ZIP write UTF-8 without setting its flag
            with suppress(UnicodeError):
                name = name.encode("cp437").decode()
        if not (name := name.replace("\\", "/")).endswith("/"):
            compression = member.compress_type, member.compress_size
            yield Entry(prefix + name, archive.path, offset, member.file_size, member.CRC, compression)


def _list_tar_members(archive: Entry, stream: Any, prefix: str, spool: Spool) -> Iterator[Entry]:
    links: dict[str, str] = {}

    def list_regular_files() -> Iterator[Entry]:
        is_uncompressed = stream.peek(512)[257:262] == b"ustar"
        tar = layout.open_tar(stream)
        for member in iter(tar.next, None):
            name = prefix + posixpath.normpath(member.name).lstrip("/")
            if member.islnk() or member.issym():
                directory = posixpath.dirname(name) if member.issym() else prefix
                links[name] = posixpath.normpath(posixpath.join(directory, member.linkname))
            elif member.isreg() and is_uncompressed:
                offset = archive.offset + member.offset_data
                yield Entry(name, archive.path, offset, member.size, archive.version)
            elif member.isreg():
                yield spool.append(name, tar.extractfile(member), archive.version)

    files = EntryIndex(list_regular_files(), key=lambda entry: b"")
    yield from files
    target_names = set(links.values())
    targets = {entry.name: entry for entry in files if entry.name in target_names} if links else {}
    for name, target in links.items():
        yield targets.get(target, Entry(name, os.devnull, 0, 0, 0))._replace(name=name)


class Listing:
    """A single pass over the files at `path`, which also fills `ignored_counts` and `classes`."""

    def __init__(self, path: Path, spool: Spool, label_column: str | None, every_split: bool) -> None:
        self.path, self._spool, self._label_column, self._every_split = path, spool, label_column, every_split
        self.ignored_counts: Counter[str] = Counter()
        self.classes: list[str] = []
        self._listed_names: set[str] = set()  # of members of partly extracted archives

    def __iter__(self) -> Iterator[Entry]:
        if not self.path.is_dir():
            status = self.path.stat()
            file = Entry(self.path.name, str(self.path), 0, status.st_size, status.st_mtime_ns)
            if not layout.is_container(file.name):
                description = describe_unsupported_format(str(self.path))
                raise UserError(description or f"{self.path} is not {SOURCE_TYPES} of images.")
            yield from self._expand_container(file, "" if layout.is_zip_or_tar(file.name) else None)
            return
        if layout.is_shard_directory(self.path) and (index := read_index(str(self.path))):
            self.classes = index.classes
        ignored_tars = set() if self._every_split else layout.find_non_train_tars(os.listdir(self.path))  # noqa: PTH208
        for name, item in layout.walk_files(self.path, self.ignored_counts):
            status = item.stat(follow_symlinks=item.is_file())  # a dangling symlink is an invalid image
            file = Entry(name, item.path, 0, status.st_size, status.st_mtime_ns)
            if name in ignored_tars:
                self.ignored_counts["validation and test tars"] += 1
            elif layout.is_zip_or_tar(name):
                yield from self._list_unextracted_members(file)
            else:
                yield from self._expand_container(file)

    def _list_unextracted_members(self, archive: Entry) -> Iterator[Entry]:
        """If `archive` is partly extracted, name its remaining members as if they were extracted too."""
        members = EntryIndex(self._expand_container(archive, ""))
        root = _find_extraction_root(archive, members)
        for member in members:
            name = f"{archive.name}/{member.name}" if root is None else archive.directory + root + member.name
            if root is not None:
                if name in self._listed_names or (self.path / name).exists():
                    self.ignored_counts["archive members that are also extracted"] += 1
                    continue
                self._listed_names.add(name)
            yield member._replace(name=name)

    def _expand_container(self, file: Entry, prefix: str | None = None, depth: int = 0) -> Iterator[Entry]:
        """Yield the files inside `file`, or `file` itself if it is not an archive."""
        name = file.name.lower()
        if (layout.is_zip_or_tar(name) or name.endswith(".npz")) and depth <= MAX_ARCHIVE_DEPTH:
            prefix = file.name + "/" if prefix is None else prefix
            for member in list_archive_members(file, prefix, self._spool):
                if layout.is_hidden(member.name):
                    self.ignored_counts["hidden files and directories"] += 1
                else:
                    yield from self._expand_container(member, depth=depth + 1)
        elif name.endswith(".parquet") and not depth:
            yield from self._list_parquet_rows(file)
        else:
            yield file

    def _list_parquet_rows(self, file: Entry) -> Iterator[Entry]:
        from wbgan_dist.data_tools.parquet import ParquetReader

        reader = ParquetReader(Path(file.path), self._label_column)
        if reader.image_column is None and self.path.is_dir():  # such as img2dataset's metadata
            self.ignored_counts[NON_IMAGE_FILES] += 1
            return
        if reader.classes:  # class indices are preserved only if all files agree on them
            is_consistent = self.classes in ([], reader.classes)
            self.classes = reader.classes if is_consistent else sorted({*self.classes, *reader.classes})
        for column in reader.unread_columns:
            self.ignored_counts[f"values in the parquet column {column}"] += reader.row_count
        for row, (data, name, label) in enumerate(reader.read_rows()):
            name = posixpath.basename(name).lstrip(".")
            name = name if layout.has_image_extension(name) else f"{name or row}{PARQUET_ROW_EXTENSION}"
            entry = self._spool.append(f"{file.name}/{name}", io.BytesIO(data), file.version)
            yield entry._replace(label=label)


def _find_extraction_root(archive: Entry, members: EntryIndex) -> str | None:
    """Return where `archive` is at least partly extracted, relative to its directory: "STEM/", "" or None."""
    for root in (layout.strip_container_extension(archive.basename) + "/", ""):
        images = (member for member in members if layout.has_image_extension(member.name))
        pairs = ((member, Path(archive.path).parent / (root + member.name)) for member in images)
        probes = list(islice((pair for pair in pairs if os.path.isfile(pair[1])), PROBE_COUNT))  # noqa: PTH113
        with suppress(InvalidImageError):
            if 2 * sum(member.read() == file.read_bytes() for member, file in probes) > len(probes):
                return root
    return None
