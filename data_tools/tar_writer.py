"""Write a shard's tar, with the same bytes as `tarfile` in USTAR format.

`tarfile` spends as long on a sample's three headers as Pillow does on decoding a small image, and
webdataset's TarWriter imports torch, which takes seconds.
"""

import gzip
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tarfile import BLOCKSIZE, RECORDSIZE, USTAR_FORMAT, TarInfo

NAME_FIELD, SIZE_FIELD, CHECKSUM_FIELD = slice(0, 100), slice(124, 136), slice(148, 156)
HEADER_TEMPLATE = TarInfo().tobuf(USTAR_FORMAT)


@contextmanager
def write_tar(path: Path) -> Iterator[Callable[[str, bytes], None]]:
    """Yield a function that adds a member, given its short ASCII name and its data. A `.gz` is compressed."""
    with (
        path.open("wb") as file,
        # Without a name or a time, the bytes depend only on the content. Higher levels gain 1% on images.
        gzip.GzipFile("", "wb", 1, file, mtime=0) if path.suffix == ".gz" else nullcontext(file) as stream,
    ):
        size = 0

        def add_member(name: str, data: bytes) -> None:
            nonlocal size
            size += stream.write(_make_header(name, len(data)) + data + bytes(-len(data) % BLOCKSIZE))

        yield add_member
        size += stream.write(bytes(2 * BLOCKSIZE))
        stream.write(bytes(-size % RECORDSIZE))


def _make_header(name: str, size: int) -> bytearray:
    header = bytearray(HEADER_TEMPLATE)
    header[NAME_FIELD] = name.encode("ascii").ljust(NAME_FIELD.stop, b"\0")
    header[SIZE_FIELD], header[CHECKSUM_FIELD] = b"%011o\0" % size, b" " * 8
    header[CHECKSUM_FIELD] = b"%06o\0 " % sum(header.replace(b"\0", b""))  # summing the zeros is slower
    return header
