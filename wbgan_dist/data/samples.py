"""Read the images and labels of one WebDataset shard."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from webdataset.tariterators import group_by_keys

from wbgan_dist.data import decoding, layout, storage
from wbgan_dist.data.decoding import InvalidImageError, MissingDecoderError
from wbgan_dist.data.layout import TAR_ERRORS, open_tar
from wbgan_dist.system import urls
from wbgan_dist.system.errors import UserError

RESHARD_HINT = "Run `wbgan shard TAR_DIRECTORY OUT --size N`, which accepts any tar of images"


@dataclass(frozen=True)
class Sample:
    name: str
    image: bytes | None
    label: int | None
    secondary_image_count: int  # such as `7.mask.png` in the sample of `7.jpg`


def read_samples(download: storage.Download) -> Iterator[Sample]:
    """Yield the samples with their images still encoded. No member is unpickled."""
    url = urls.redact_url(download.path)
    try:
        for sample in group_by_keys(_read_members(download, url)):
            yield _make_sample(sample, url)
    except TAR_ERRORS as error:
        raise UserError(f"{url} is damaged or is not a tar: {error}. Copy it again.") from None
    except ValueError as error:  # webdataset raises this for duplicate member names
        name = error.args[0].partition(": ")[0]
        raise layout.NotShardsError(f"{url} holds {name} twice. {RESHARD_HINT}.") from None


@contextmanager
def translate_image_errors(sample: Sample, path: str) -> Iterator[None]:
    """Convert an `InvalidImageError` to a `UserError` that names the sample and its shard."""
    try:
        yield
    except InvalidImageError as error:
        location = f"{sample.name} in {urls.redact_url(path)}"
        if isinstance(error, MissingDecoderError):
            raise UserError(f"Cannot use {location}: {error}. {error.hint}.") from None
        raise UserError(f"{location} cannot be decoded: {error}. {RESHARD_HINT}, with --skip-bad.") from None


def _read_members(download: storage.Download, url: str) -> Iterator[dict[str, Any]]:
    stream = io.BufferedReader(download, storage.BLOCK_BYTES)
    try:
        tar = open_tar(stream)
        for member in iter(tar.next, None):
            if member.isdir() or layout.is_hidden(member.name):
                continue
            if not member.isreg() or layout.is_tar(member.name):
                problem = f"is a {'tar' if member.isreg() else 'link'}, which cannot be streamed"
                raise layout.NotShardsError(f"{member.name} in {url} {problem}. {RESHARD_HINT}.")
            data = tar.fileobj.read(min(member.size, layout.SIGNATURE_BYTES))
            if member.name.lower().endswith((".cls", ".npy")) or layout.is_image(member.name, data):
                if member.size > decoding.MAX_BYTES:
                    raise UserError(f"{member.name} in {url} exceeds the limit of 1 GiB. Remove it.")
                data += tar.fileobj.read(member.size - len(data))
                if layout.get_sample_key(member.name) is None:  # webdataset would skip it
                    raise layout.NotShardsError(f"{member.name} in {url} has no extension. {RESHARD_HINT}.")
            yield {"fname": member.name, "data": data, "__url__": url}
    finally:
        if not download.closed:
            stream.detach()  # the caller reads the remainder for the checksum


def _make_sample(members: dict[str, Any], url: str) -> Sample:
    key = members["__key__"]
    files = {f"{key}.{suffix}": data for suffix, data in members.items() if isinstance(data, bytes)}
    images = [name for name, data in files.items() if layout.is_image(name, data)]
    primary_images = layout.select_primary_images(images) or [f"{key}.npy"]
    if len(primary_images) > 1:
        names = " and ".join(primary_images[:2])
        raise layout.NotShardsError(
            f"{names} in {url} are one WebDataset sample with several images. {RESHARD_HINT}."
        )
    label = layout.parse_class_index(members.get("cls", b""))
    return Sample(primary_images[0], files.get(primary_images[0]), label, max(len(images) - 1, 0))
