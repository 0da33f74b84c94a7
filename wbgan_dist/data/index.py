"""The `index.json` of a shard directory: image counts, checksums, classes and preprocessing."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from wbgan_dist.config.shape import Shape
from wbgan_dist.data import storage
from wbgan_dist.data.decoding import ImageTransform
from wbgan_dist.system import urls
from wbgan_dist.system.errors import UserError

INDEX_FILE = "index.json"
STAGING_DIRECTORY = ".unfinished"  # holds the shards until `wbgan shard` has written all of them
HOLDOUT_DIRECTORY = "holdout"  # held-out shards, with a separate index
FORMAT = "wbgan-shards"
VERSION = 3  # the newest that can be read


class Shard(BaseModel, frozen=True):
    name: str = Field(pattern=r"^[^/]+$")
    images: int = Field(ge=0)
    bytes: int
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    labels: dict[int, int] = {}  # image count by class index

    def check_size(self, path: str, size: int) -> None:
        if size != self.bytes:
            # Without Content-Length, a dropped connection looks like a short file, so a URL is retried.
            error_class = storage.TransferError if urls.get_scheme(path) else UserError
            problem = "truncated" if size < self.bytes else "modified"
            raise error_class(
                f"{urls.redact_url(path)} is {problem}: {size:,} bytes, not {self.bytes:,}. Copy it again."
            )

    def check_image_count(self, path: str, image_count: int) -> None:
        if image_count != self.images:
            mismatch = f"{image_count:,} images, but its index lists {self.images:,}"
            raise UserError(f"{urls.redact_url(path)} holds {mismatch}. Copy the index again.")

    @contextmanager
    def download(self, path: str) -> Iterator[storage.Download]:
        """Stream the shard. Size and checksum are verified on exit, so do not use the data before then."""
        with storage.Download(path) as download:
            try:
                yield download
            except storage.TransferError:
                raise
            except UserError:
                self._verify_download(download)  # report a checksum mismatch in preference to its symptom
                raise
            self._verify_download(download)

    def _verify_download(self, download: storage.Download) -> None:
        download.read_to_end()
        self.check_size(download.path, download.size)
        if download.digest.hexdigest() != self.sha256:
            display_path = urls.redact_url(download.path)
            raise UserError(f"{display_path} is modified: its SHA-256 differs from the index. Copy it again.")


class Index(BaseModel):
    format: str = FORMAT
    version: int
    size: int | str  # as `Shape.parse` takes it
    channels: int = 3
    images: int
    classes: list[str]
    preprocessing: dict[str, Any]
    shards: list[Shard] = Field(min_length=1)
    held_out_from: str | None = None  # for held-out shards, the fingerprint of the training shards

    @property
    def recipe(self) -> dict[str, Any]:
        """All preprocessing settings, in the form that checkpoints and exports store."""
        return {"size": self.size, "channels": self.channels} | self.preprocessing

    @property
    def transform(self) -> ImageTransform:
        return ImageTransform.from_dict(self.recipe)


def get_format_version(shape: Shape) -> int:
    """Return the oldest version that describes `shape`: 2 added rectangles and grey, and 3 added alpha."""
    return 1 if shape.is_square_rgb else 3 if shape.channels == 4 else 2


def compute_fingerprint(shards: list[Shard]) -> str:
    return sha256(" ".join(shard.sha256 for shard in shards).encode()).hexdigest()[:16]


def read_index(directory: str) -> Index | None:
    """Return the index of `directory`, or None if it has none or another program wrote it."""
    path = urls.join_path(directory, INDEX_FILE)
    corrupt_error = UserError(
        f"{urls.redact_url(path)} is damaged. Copy it again, or shard again into a new directory."
    )
    try:
        fields = json.loads(storage.read_bytes(path))
    except storage.MissingFileError:
        return None
    except ValueError:
        raise corrupt_error from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        return None
    if fields.get("version") not in range(1, VERSION + 1):
        raise UserError(
            f"{urls.redact_url(path)} has format version {fields.get('version')}, not 1 to {VERSION}. "
            "Upgrade wbgan-dist, or shard again into a new directory."
        )
    try:
        index = Index.model_validate(fields)
        Shape.parse(index.size, index.channels)
    except (ValidationError, UserError):
        raise corrupt_error from None
    if index.images != sum(shard.images for shard in index.shards):
        raise corrupt_error
    return index
