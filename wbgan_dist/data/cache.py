"""An on-disk LRU cache of decoded shards, shared by all processes and runs.

An entry is content-addressed, and holds the pixels, the labels and a checksum. Entries may be deleted or
corrupted at any time, and locks may not work across nodes. So each writer renames a private temporary file
into place, and a reader uses only entries whose checksum it has verified, and refills the others.
"""

import errno
import math
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path
from time import time_ns
from typing import IO, NamedTuple

import numpy as np
import pyspng
from xxhash import xxh3_64

from wbgan_dist.config.shape import Shape
from wbgan_dist.data import decoding, storage
from wbgan_dist.data.index import Shard
from wbgan_dist.data.samples import read_samples, translate_image_errors
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.files import lock_file

LABEL_DTYPE = np.dtype("<i8")
CHECKSUM_BYTES = 8
MAX_REFILLS = 10  # per read
EXTRA_EVICTION_DIVISOR = 32  # evict 1/32 of the files beyond those needed, to amortize the directory scan


class CacheMissError(UserError):
    """An entry is missing, or has changed since it was verified."""


class FileSignature(NamedTuple):
    """Changes when a file is written. An entry is verified again only if its signature has changed."""

    name: str
    bytes: int
    mtime_ns: int

    @classmethod
    def from_file(cls, file: IO) -> "FileSignature":
        status = os.fstat(file.fileno())
        return cls(file.name, status.st_size, status.st_mtime_ns)


@dataclass(frozen=True)
class CachedShard:
    path: str  # may hold credentials
    shard: Shard
    shape: Shape
    directory: Path
    limit_bytes: int  # of the entire cache
    is_exact_png: bool = False  # the images are PNGs of `shape`, with no ICC profile or EXIF rotation
    selected_rows: tuple[int, ...] | None = None  # the rows to decode, ascending; None for all
    resample: str | None = None  # the filter that the shard was made with, if not the default

    @property
    def image_count(self) -> int:
        return self.shard.images if self.selected_rows is None else len(self.selected_rows)

    @property
    def bytes(self) -> int:
        return self.image_count * (math.prod(astuple(self.shape)) + LABEL_DTYPE.itemsize) + CHECKSUM_BYTES

    @cached_property
    def file(self) -> Path:
        key = astuple(self.shape), self.selected_rows, self.resample, decoding.VERSION
        key_hash = xxh3_64(repr(key).encode()).hexdigest()
        return self.directory / f"{self.shard.sha256[:32]}-{key_hash}.pixels"

    def is_allocated(self) -> bool:
        """Whether the entry exists with its full size. Its content is not verified."""
        return self.file.exists() and self.file.stat().st_size == self.bytes

    def fill(self, deadline: float | None = None) -> FileSignature:
        """Verify the entry, or download and decode the shard. An outage is retried until `deadline`."""

        def fill_under_lock() -> FileSignature:
            lock_path = self.directory / "locks" / self.file.stem
            with self.translate_errors(), lock_file_if_supported(lock_path):
                try:
                    return self._verify() or self._write()
                finally:
                    with suppress(OSError):
                        lock_path.unlink()

        deadline = deadline or storage.get_outage_deadline()
        return self._verify() or storage.call_with_retries(fill_under_lock, deadline)

    def make_miss_error(self) -> CacheMissError:
        return CacheMissError(
            f"Cache entries in {self.directory} are repeatedly deleted or corrupted before they are read. "
            "Set WBGAN_CACHE to a directory that no other program clears, or raise data.cache_gb."
        )

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE, errno.EIO):  # ESTALE: deleted from another node
                raise self.make_miss_error() from None
            raise UserError(
                f"The cache in {self.directory} cannot be written: {error.strerror}. "
                "Lower data.cache_gb, or set WBGAN_CACHE to a directory on a larger disk."
            ) from None

    def _verify(self) -> FileSignature | None:
        with suppress(OSError), self.file.open("rb", buffering=0) as file:
            signature, digest = FileSignature.from_file(file), xxh3_64(self.file.name.encode())
            for remaining in range(self.bytes - CHECKSUM_BYTES, 0, -storage.BLOCK_BYTES):
                digest.update(file.read(min(remaining, storage.BLOCK_BYTES)))
            if file.read(CHECKSUM_BYTES + 1) == digest.digest():
                _update_access_time(file)
                return signature
        return None

    def _write(self) -> FileSignature:
        partial_path = self.file.with_suffix(f".{uuid.uuid4().hex}.partial")
        self.directory.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            stack.callback(partial_path.unlink, missing_ok=True)
            with reserve_space(self.directory, self.bytes, self.limit_bytes):
                file = stack.enter_context(partial_path.open("xb", buffering=storage.BLOCK_BYTES))
                stack.enter_context(lock_file_if_supported(partial_path))  # so that it is not evicted
                file.truncate(self.bytes)  # so that other processes count its final size
            self._decode(file)
            file.flush()
            partial_path.replace(self.file)
        # Read back, because NFS sets the final modification time only when the file is closed.
        if signature := self._verify():
            return signature
        raise self.make_miss_error()

    def _decode(self, file: IO) -> None:
        rows = range(self.shard.images) if self.selected_rows is None else set(self.selected_rows)
        digest, labels, row = xxh3_64(self.file.name.encode()), [], 0
        transform = decoding.ImageTransform(self.shape, resample=self.resample)

        def write_and_hash(data: bytes) -> None:
            digest.update(data)
            file.write(data)

        with self.shard.download(self.path) as download:
            for sample in read_samples(download):
                if sample.image is not None:
                    if row in rows:
                        with translate_image_errors(sample, self.path):
                            write_and_hash(_decode_pixels(sample.image, transform, self.is_exact_png))
                        labels.append(sample.label or 0)
                    row += 1
        self.shard.check_image_count(self.path, row)
        write_and_hash(np.array(labels, LABEL_DTYPE).tobytes())
        file.write(digest.digest())


class ShardReader:
    """An open cache entry. It uses pread, since losing a memory-mapped file would raise SIGBUS."""

    def __init__(
        self, shard: CachedShard, signatures: dict[str, FileSignature], fill: Callable[[], FileSignature]
    ) -> None:
        """`signatures` holds those of verified entries by the shard's SHA-256, and is shared by readers."""
        self.shard, self._verified_signatures, self._fill = shard, signatures, fill
        self._selected_rows = None if shard.selected_rows is None else np.array(shard.selected_rows)
        self._file: IO | None = None

    def try_open(self) -> bool:
        """Open the entry if it is already verified, and return whether it is open."""
        with suppress(CacheMissError):
            self._open()
        return self._file is not None

    def open(self) -> None:
        self._call_with_refills(self._open)

    def read(self, rows: np.ndarray, out: np.ndarray, output_indices: np.ndarray) -> np.ndarray:
        """Copy the images at `rows` of the shard to `out[output_indices]`, and return their labels."""
        entry_rows = rows if self._selected_rows is None else np.searchsorted(self._selected_rows, rows)

        def copy_images() -> None:
            file, image_bytes, buffer = self._open(), out.strides[0], out.data.cast("B")
            descriptor, starts = file.fileno(), (output_indices * image_bytes).tolist()
            for start, offset in zip(starts, (entry_rows * image_bytes).tolist(), strict=True):
                os.preadv(descriptor, [buffer[start : start + image_bytes]], offset)
            if FileSignature.from_file(file) != self._signature:
                raise self.shard.make_miss_error()

        self._call_with_refills(copy_images)
        return self.labels[entry_rows]

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def _open(self) -> IO:
        if not self._file:
            with self.shard.translate_errors(), ExitStack() as stack:
                file = stack.enter_context(self.shard.file.open("rb", buffering=0))
                label_bytes = self.shard.image_count * LABEL_DTYPE.itemsize
                labels = os.pread(file.fileno(), label_bytes, self.shard.bytes - CHECKSUM_BYTES - label_bytes)
                self._signature = FileSignature.from_file(file)
                if self._signature != self._verified_signatures.get(self.shard.shard.sha256):
                    raise self.shard.make_miss_error()
                _update_access_time(file)
                self._file, self.labels = file, np.frombuffer(labels, LABEL_DTYPE)
                stack.pop_all()
        return self._file

    def _call_with_refills(self, operation: Callable[[], object]) -> None:
        for _ in range(MAX_REFILLS):
            with suppress(CacheMissError), self.shard.translate_errors():
                operation()
                return
            self.close()
            with suppress(CacheMissError):
                self._verified_signatures[self.shard.shard.sha256] = self._fill()
        raise self.shard.make_miss_error()


def _decode_pixels(image: bytes, transform: decoding.ImageTransform, is_exact_png: bool) -> bytes:
    if is_exact_png:
        with suppress(RuntimeError):  # Pillow gives the better error message
            return pyspng.load(image).tobytes()  # in little over half of Pillow's time
    return transform.decode(image)[0].tobytes()


def _update_access_time(file: IO) -> None:
    """Set the atime for LRU eviction, since many mounts do not. Only the file's owner is permitted to."""
    with suppress(OSError):
        os.utime(file.fileno(), ns=(time_ns(), FileSignature.from_file(file).mtime_ns))


@contextmanager
def lock_file_if_supported(path: Path) -> Iterator[None]:
    """Lock `path` if the file system supports locks. In the cache, they only prevent duplicate work."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(lock_file(path))
        yield


@contextmanager
def reserve_space(directory: Path, size: int, limit_bytes: int) -> Iterator[None]:
    """Evict entries to fit the `size` bytes that the block then writes, under the lock on the total."""
    total_path = directory / "total"  # an upper bound on the bytes in use, which `_evict` corrects
    with lock_file_if_supported(directory / "locks/total"):
        try:
            used_bytes = int(total_path.read_bytes())
        except (FileNotFoundError, ValueError):
            used_bytes = None
        if used_bytes is None or used_bytes + size > limit_bytes:
            used_bytes = _evict(directory, limit_bytes - size)
        total_path.write_text(str(used_bytes + size))
        yield


def _evict(directory: Path, limit_bytes: int) -> int:
    """Delete the least recently used files down to `limit_bytes`, and return the bytes still in use."""
    files = []
    for file in os.scandir(directory):
        if file.name.endswith((".pixels", ".partial")):
            with suppress(FileNotFoundError):
                status = file.stat()
                files.append((max(status.st_atime_ns, status.st_mtime_ns), status.st_size, file.name))
    used_bytes = sum(size for _, size, _ in files)
    extra_count = len(files) // EXTRA_EVICTION_DIVISOR if used_bytes > limit_bytes else 0
    for _, size, name in sorted(files):
        if used_bytes <= limit_bytes:
            if not extra_count:
                break
            extra_count -= 1
        if not _is_being_written(directory / name):
            (directory / name).unlink(missing_ok=True)
            used_bytes -= size
    return used_bytes


def _is_being_written(file: Path) -> bool:
    if file.suffix == ".partial":
        try:
            with lock_file(file, wait=False):
                pass
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False
