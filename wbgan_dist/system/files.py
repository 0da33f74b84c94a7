"""Cache directories, atomic writes, checksums and file locks."""

import errno
import fcntl
import hashlib
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from wbgan_dist.system.errors import UserError

FILESYSTEM_ERRNOS = (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT)  # permission or space
TEMPORARY_PREFIX_GLOB = f".{'[0-9a-f]' * 8}."  # of the temporary files of `write_atomically`


def get_cache_directory(name: str) -> Path:
    """Return the subdirectory `name` of `WBGAN_CACHE`. All cached files can be regenerated."""
    default_root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "wbgan"
    return Path(os.environ.get("WBGAN_CACHE") or default_root).expanduser() / name


def format_error(error: Exception) -> str:
    """Return the message of `error`, with a hint if its errno is in `FILESYSTEM_ERRNOS`."""
    if not (isinstance(error, OSError) and error.errno in FILESYSTEM_ERRNOS and error.filename):
        return str(error)
    path = Path(re.sub(r"(^|/)\.[0-9a-f]{8}\.", r"\1", str(error.filename)))  # drop the temporary prefix
    in_cache = path.is_relative_to(get_cache_directory("")) or get_cache_directory("").is_relative_to(path)
    hint = "set WBGAN_CACHE to another directory" if in_cache else "choose another path"
    return f"{error.strerror}: {path}. Fix the permissions or free some space, or {hint}."


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fsync_path(path: Path) -> None:
    """Flush a file, or a directory's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` unless the block raises."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        yield temporary_path
        fsync_path(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def check_overwrite(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a directory, so a file cannot replace it. Choose another path.")
    if path.exists() and not overwrite:
        raise UserError(f"{path} exists already. Choose another path, or add --overwrite.")


@contextmanager
def lock_file(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold an exclusive lock on `path`. Without `wait`, raise BlockingIOError if another process holds it.

    Any other OSError means that locking is unavailable. A POSIX record lock works across nodes on NFS and
    GPFS, and is not inherited by a fork. It does not exclude threads of the same process, and is released
    when that process exits or closes any descriptor of `path`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except PermissionError:  # POSIX allows EACCES in place of EAGAIN
            raise BlockingIOError(errno.EAGAIN, "Another process holds the lock", str(path)) from None
        yield
