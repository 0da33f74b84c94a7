"""Read files from local disks, HTTP, S3 and the Hugging Face Hub, with retries and redacted errors."""

import glob
import io
import logging
import os
import posixpath
import shutil
import ssl
import time
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from typing import Any
from urllib.parse import quote
from zlib import crc32

import fsspec

from wbgan_dist.system import urls
from wbgan_dist.system.console import log_info, log_warning, track_progress
from wbgan_dist.system.errors import UserError, get_registry_entry
from wbgan_dist.system.files import write_atomically

RETRY_DELAYS = (0.25, 1, 2, 4, 8)  # seconds before each retry
OUTAGE_TIMEOUT_SECONDS = 600  # how long a running job keeps retrying
READ_TIMEOUT_SECONDS = 30  # a connection that is idle for this long counts as dropped
BLOCK_BYTES = 2**20
DOWNLOAD_THREAD_COUNT = 8
TRANSIENT_CLIENT_STATUSES = (408, 425, 429)  # the only HTTP statuses below 500 that a retry can change
PERMANENT_SERVER_STATUSES = (501, 505)


class MissingFileError(UserError):
    """The file does not exist."""


class AccessDeniedError(UserError):
    """The server or the file system permanently rejects the request."""


class TransferError(UserError):
    """A transfer failed, and a retry may succeed."""


class OutageError(TransferError):
    """The server or the network is unavailable, and a later retry may succeed."""

    def __init__(self, message: str, retry_after: float) -> None:
        super().__init__(message, retry_after)
        self.message, self.retry_after = message, retry_after

    def __str__(self) -> str:
        return f"{self.message} Check the server, and run again."


class Download(io.RawIOBase):
    """A sequential read of a file, which tracks the size and SHA-256 of the bytes read."""

    def __init__(self, path: str) -> None:
        self.path, self.size, self.digest = path, 0, sha256()
        self._file: Any = None
        with _translate_errors(path):
            self._file = _open(path)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with _translate_errors(self.path):
            data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        self.size += len(data)
        self.digest.update(data)
        return len(data)

    def read_to_end(self) -> None:
        while self.read(BLOCK_BYTES):
            pass

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        super().close()


def get_outage_deadline() -> float:
    """Return the deadline for an outage that starts now. It is valid in all processes of a node."""
    return time.monotonic() + OUTAGE_TIMEOUT_SECONDS


def call_with_retries[T](
    operation: Callable[[], T],
    deadline: float | None = None,
    should_stop: Callable[[], object] = lambda: False,
) -> T:
    """Retry after each of RETRY_DELAYS, and during an outage until `deadline` or `should_stop()`.

    A retry is no earlier than the server's Retry-After.
    """
    end_time, delays, has_warned = deadline or get_outage_deadline(), list(RETRY_DELAYS), False
    while True:
        try:
            return operation()
        except OutageError as outage:
            remaining_seconds = end_time - time.monotonic()
            if outage.retry_after > remaining_seconds or not (delays or deadline) or should_stop():
                raise
            delay = max(delays.pop(0) if delays else RETRY_DELAYS[-1], outage.retry_after)
            if delay >= RETRY_DELAYS[-1] and not has_warned:
                limit = f" for up to {remaining_seconds:.0f} s" if deadline else ""
                log_warning(f"{outage.message} Retrying{limit}.")
                has_warned = True
            time.sleep(delay)
            if should_stop():
                raise
        except TransferError:
            if not delays:
                raise
            time.sleep(delays.pop(0))


def read_bytes(path: str) -> bytes:
    def read_once() -> bytes:
        with Download(path) as download:
            return download.readall()

    return call_with_retries(read_once)


def get_file_signature(path: str) -> str:
    """Return a string that changes when the file does. Raise if the file is missing."""
    if not urls.get_scheme(path):
        with _translate_errors(path):
            status = Path(path).stat()
        return f"{status.st_size} {status.st_mtime_ns}"
    details = _query_file_system(path, lambda file_system, address: file_system.info(address))
    if urls.get_scheme(path) == "hf":
        return f"{details['size']} {_get_content_id(details)}"
    return " ".join(str(details.get(key)) for key in ("size", "ETag", "Last-Modified"))


def _get_content_id(details: dict[str, Any]) -> str:
    """Return the hash of a file on the Hub. A file in a bucket has no Git blob."""
    return str(details.get("blob_id") or details.get("xet_hash"))


def expand_glob(pattern: str) -> list[str]:
    """Return the sorted paths that match `pattern`."""
    if not urls.get_scheme(pattern):
        return sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207 (Path.glob takes no absolute pattern)
    directory = pattern
    while "*" in urls.redact_url(directory):
        directory, _ = urls.split_path(directory)
    prefix = _resolve_url(directory)[1].removesuffix(urls.get_query(directory)).partition("://")[2]
    matches = _query_file_system(pattern, lambda file_system, address: file_system.glob(address))
    return sorted(urls.join_path(directory, name.partition(prefix + "/")[2]) for name in matches)


def list_files(url: str) -> dict[str, dict[str, Any]]:
    """Return fsspec's details of each file that `url` names as a file, directory or glob, by its path."""

    def find_files(file_system: Any, address: str) -> dict[str, dict[str, Any]]:
        return (file_system.glob if "*" in address else file_system.find)(address, detail=True)

    items = _query_file_system(url, find_files)
    return {name: details for name, details in items.items() if details["type"] == "file"}


def _query_file_system[T](path: str, query: Callable[[Any, str], T]) -> T:
    def query_once() -> T:
        with _translate_errors(path):
            return query(*_resolve_url(path))

    return call_with_retries(query_once)


def _open(path: str) -> Any:
    if not urls.get_scheme(path):
        return Path(path).open("rb")
    file_system, address = _resolve_url(path)
    if urls.get_scheme(path) == "s3":
        return file_system.open(address, block_size=16 * BLOCK_BYTES)
    # A single GET. Without a size, fsspec would first send a HEAD, which a signed URL may not allow.
    return file_system.open(address, block_size=0, size=1)


def _resolve_url(url: str) -> tuple[Any, str]:
    """Return the fsspec file system for `url`, and the path to pass to it."""
    scheme, address = str(urls.get_scheme(url)), urls.redact_url(url)
    endpoint = os.environ.get("AWS_ENDPOINT_URL")
    file_system = _get_file_system(scheme, urls.get_credentials(url), endpoint, os.getpid())
    if scheme in ("s3", "hf"):
        return file_system, address
    # Quote only invalid characters, since any other change would invalidate a signed URL.
    return file_system, quote(address + urls.get_query(url), safe="%/:=&?~+!$,;'@()*[]")


@cache
def _get_file_system(scheme: str, credentials: tuple[str, str] | None, *cache_key: object) -> Any:
    """`cache_key` prevents reuse of a connection for another endpoint or in a forked process."""
    factories = {"http": _connect_http, "https": _connect_http, "s3": _connect_s3, "hf": _connect_hub}
    return get_registry_entry(factories, scheme, "URL scheme")(credentials)


def _connect_http(credentials: tuple[str, str] | None) -> Any:
    import aiohttp

    # Every record of this logger quotes a signed URL, and some the Authorization header too.
    logging.getLogger("fsspec.http").disabled = True
    timeout = aiohttp.ClientTimeout(None, sock_connect=READ_TIMEOUT_SECONDS, sock_read=READ_TIMEOUT_SECONDS)
    token = b64encode(":".join(credentials or ()).encode()).decode()
    headers = {"Authorization": f"Basic {token}"} if credentials else {}
    # By default aiohttp requotes the Location of a redirect, which invalidates its signature.
    options = {"timeout": timeout, "trust_env": True, "requote_redirect_url": False}
    return fsspec.filesystem(
        "http", skip_instance_cache=True, encoded=True, retries=0, headers=headers, client_kwargs=options
    )


def _connect_s3(credentials: tuple[str, str] | None) -> Any:
    keys = {"key": credentials[0], "secret": credentials[1]} if credentials else {}
    client_options = {"retries": {"total_max_attempts": 1}}
    try:
        file_system = fsspec.filesystem(
            "s3", skip_instance_cache=True, use_listings_cache=False, config_kwargs=client_options, **keys
        )
    except ImportError:
        raise UserError("Reading s3:// needs s3fs. Run `pip install s3fs`.") from None
    file_system.retries = 1  # s3fs has no argument for this, and would make five attempts per retry
    return file_system


def _connect_hub(credentials: tuple[str, str] | None) -> Any:
    from huggingface_hub import HfFileSystem

    if credentials:
        raise UserError("An hf:// URL takes no credentials. Set HF_TOKEN, or run `hf auth login`.")
    return HfFileSystem(skip_instance_cache=True)


@contextmanager
def _translate_errors(path: str) -> Iterator[None]:
    """Replace library exceptions, whose messages include the URL's credentials."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise _translate_error(error, path) from None


def _translate_error(error: Exception, path: str) -> UserError:
    """Return an `OutageError` if a retry may succeed, and another `UserError` otherwise."""
    url, scheme = urls.redact_url(path), urls.get_scheme(path)
    # fsspec reports any failed HTTP look-up as a missing file, with the true failure as its cause.
    cause = error.__cause__ if scheme in ("http", "https") and error.__cause__ else error
    status, headers = _get_response(error.__cause__ or error)
    token_hint = " If the repository is private or gated, set HF_TOKEN." if scheme == "hf" else ""
    if isinstance(cause, FileNotFoundError | NotADirectoryError) or status in (404, 410):
        return MissingFileError(f"{url} is missing. Check the path, or copy the file again.{token_hint}")
    if isinstance(cause, PermissionError) or status in (401, 403):
        return AccessDeniedError(
            f"Access to {url} was denied. Check the credentials or permissions.{token_hint}"
        )
    if not scheme:
        return UserError(f"{url} cannot be read: {error}")
    if status and not _is_transient(status, error):
        return AccessDeniedError(
            f"The server rejects {url} (HTTP {status}). Check the URL and its credentials."
        )
    if not status and (reason := _describe_permanent_error(error)):
        return UserError(f"{url} cannot be fetched: {reason}.")
    if type(cause) is ValueError:  # yarl has no exception class for a malformed URL
        return UserError(f"{url} is not a valid URL. Check its host and port.")
    reason = f"HTTP {status}" if status else type(cause).__name__
    retry_after = _parse_retry_after(headers.get("retry-after", ""))
    reason += f", retry after {retry_after:.0f} s" if retry_after else ""
    return OutageError(f"{url} could not be fetched ({reason}).", retry_after)


def _is_transient(status: int, error: Exception) -> bool:
    if status >= 500:
        return status not in PERMANENT_SERVER_STATUSES
    # S3 reports an idle connection as HTTP 400, and a damaged body can follow HTTP 200.
    return status in TRANSIENT_CLIENT_STATUSES or status < 300 or "RequestTimeout" in str(error.__cause__)


def _describe_permanent_error(error: BaseException | None) -> str | None:
    """Return the reason and a hint if `error`, or an exception in its chain, is permanent."""
    if error is None:
        return None
    # The classes are matched by name, since botocore is optional and the HTTP clients are slow to import.
    class_names = {base.__name__ for base in type(error).__mro__}
    if isinstance(error, ssl.SSLCertVerificationError):
        return "its certificate is not valid. For a private authority, set SSL_CERT_FILE or AWS_CA_BUNDLE"
    if class_names & {"NoCredentialsError", "PartialCredentialsError"}:
        return (
            "there are no credentials. "
            "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or FSSPEC_S3_ANON=true if it is public"
        )
    if "OfflineModeIsEnabled" in class_names:
        return "HF_HUB_OFFLINE is set. Unset it"
    if class_names & {"TooManyRedirects", "RedirectClientError"}:
        return "the server's redirects loop or are invalid. Check the URL"
    if class_names & {"InvalidURL", "ParamValidationError", "HfUriError", "ProfileNotFound"}:
        return f"its host, bucket, repository or profile is not valid ({type(error).__name__}). Check it"
    return _describe_permanent_error(error.__cause__ or error.__context__)


def _get_response(error: BaseException) -> tuple[int | None, Mapping[str, str]]:
    """Return the HTTP status and headers from an error of botocore, httpx or aiohttp."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        metadata = response.get("ResponseMetadata", {})
        return metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders", {})
    if response is not None:
        return getattr(response, "status_code", None), getattr(response, "headers", {})
    return getattr(error, "status", None), getattr(error, "headers", None) or {}


def _parse_retry_after(retry_after: str) -> float:
    """Return the delay in seconds from a Retry-After header, which holds seconds or a date."""
    with suppress(ValueError):
        if retry_after.isdecimal():
            return float(retry_after)
        return max(0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0


def download_source(url: str, directory: Path) -> Path:
    """Mirror the file, directory or glob at `url` in `directory`, and return the path to read.

    Files that an earlier call finished are kept if they have not changed on the Hub.
    """
    if not (files := list_files(url)):
        raise UserError(f"{urls.redact_url(url)} holds no files. Check the path.")
    address = url.partition("://")[2].rstrip("/")
    is_single_file = address in files
    root = posixpath.dirname(address.partition("*")[0]) if is_single_file or "*" in address else address
    paths = {name: directory / posixpath.relpath(name, root) for name in files}
    if not all(path.resolve().is_relative_to(directory.resolve()) for path in paths.values()):
        raise UserError(
            f"The Hub lists files outside {urls.redact_url(url)}. Check the path and HF_ENDPOINT."
        )
    for stale_path in set(directory.rglob("*")) - set(paths.values()):
        if stale_path.is_file():
            stale_path.unlink()
    megabytes = sum(details["size"] for details in files.values()) / 1e6
    log_info(f"Downloading {len(files):,} files ({megabytes:,.1f} MB) from {url}.")
    with ThreadPoolExecutor(DOWNLOAD_THREAD_COUNT) as pool:
        try:
            for _ in track_progress(
                pool.map(_download_file, files, files.values(), paths.values()), "Files", len(files)
            ):
                pass
        finally:
            pool.shutdown(cancel_futures=True)
    return paths[address] if is_single_file else directory


def _download_file(name: str, details: dict[str, Any], path: Path) -> None:
    # The modification time encodes the content ID, so that `wbgan shard` also detects a changed file.
    version = crc32(_get_content_id(details).encode()) // 2
    if not (path.exists() and (path.stat().st_size, path.stat().st_mtime) == (details["size"], version)):
        with write_atomically(path) as temporary_path:
            call_with_retries(
                partial(_copy_file, f"hf://{name}", details["size"], temporary_path), get_outage_deadline()
            )
            os.utime(temporary_path, (version, version))


def _copy_file(url: str, expected_size: int, path: Path) -> None:
    with Download(url) as download, path.open("wb") as file:
        shutil.copyfileobj(download, file, BLOCK_BYTES)
    if download.size != expected_size:
        raise TransferError(f"{url} has {download.size:,} bytes, not {expected_size:,}. Run again.")
