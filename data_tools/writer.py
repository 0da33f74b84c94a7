"""Encode images and write them to shards, reusing the shards that an interrupted command completed."""

import hashlib
import io
import json
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, chain
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import numpy as np
import PIL
from PIL import Image
from pydantic import BaseModel
from xxhash import xxh3_64_intdigest

from wbgan_dist.data import colour, decoding
from wbgan_dist.data.decoding import InvalidImageError
from wbgan_dist.data.index import Shard
from wbgan_dist.data.workers import WorkerPool
from wbgan_dist.data_tools.listing import Entry, EntryIndex
from wbgan_dist.data_tools.tar_writer import write_tar
from wbgan_dist.system.console import console, log_info, track_progress
from wbgan_dist.system.errors import UserError, get_registry_entry
from wbgan_dist.system.files import compute_sha256, fsync_path, write_atomically

MAX_SIDE = 4096
MIN_TASK_IMAGES, TASK_BYTES = 16, 2**19  # of the files that a worker gets at a time
MIN_DARK_CHECK_IMAGES = 200  # high-bit-depth images after which `check_dark_fraction` may stop the command
ENCODERS = {
    # After PNG's filters, run-length coding compresses photographs as well as a full search, and faster.
    "png": lambda image, file: image.save(file, "PNG", compress_type=zlib.Z_RLE),
    "jpeg": lambda image, file: image.save(file, "JPEG", quality=95, subsampling=0),
    "npy": lambda image, file: np.save(file, np.asarray(image)),
}


class EncodedImage(NamedTuple):
    data: bytes
    flags: decoding.DecodeFlags


@dataclass(frozen=True)
class PreprocessingConfig:
    transform: decoding.ImageTransform
    encoding: str

    def __post_init__(self) -> None:
        get_registry_entry(ENCODERS, self.encoding, "encoding")
        shape = self.transform.shape
        if max(shape.width, shape.height) > MAX_SIDE:
            raise UserError(f"--size must be from 1 to {MAX_SIDE} pixels on each side, got {shape.size}.")
        if shape.channels == 4 and self.encoding == "jpeg":
            raise UserError("--encoding jpeg has no alpha channel. With --channels 4, choose png or npy.")

    @classmethod
    def from_dict(cls, recipe: dict[str, Any]) -> Self:
        """Parse an index's `recipe`, which checkpoints and exports also store."""
        return cls(decoding.ImageTransform.from_dict(recipe), recipe.get("encoding", "png"))

    def to_dict(self) -> dict[str, Any]:
        """Return the `preprocessing` field of the index."""
        transform, draft_factor = self.transform, decoding.CROPS[self.transform.crop].draft_factor
        alpha = "straight alpha" if transform.shape.channels == 4 else "over the background"
        return {
            "decoder": f"Pillow {PIL.__version__}",
            "decoding_version": decoding.VERSION,
            "jpeg_draft": f"at least {draft_factor} times the size" if draft_factor else None,
            "colour": f"upright, sRGB, {alpha}",
            "resize": transform.filter_name + ", antialiased" * (transform.resample != "nearest"),
            "encoding": self.encoding,
        } | transform.to_dict()

    def serialize(self) -> str:
        """Return the text that data fingerprints hash. For release 0.2.0's options it must not change."""
        transform = self.transform
        padding = transform.padding or transform.background if transform.crop == "pad" else colour.BLACK
        options = transform.background, transform.resample, padding
        return (
            f"Recipe(preparation=Preparation(shape={transform.shape.serialize()}, "
            f"crop={transform.crop!r}, levels={transform.value_range!r}), encoding={self.encoding!r})"
        ) + repr(options) * (options != (colour.WHITE, None, colour.BLACK))

    def process_entries(self, entries: Sequence[Entry]) -> list[EncodedImage | InvalidImageError]:
        return [self._process_entry(entry) for entry in entries]

    def _process_entry(self, entry: Entry) -> EncodedImage | InvalidImageError:
        try:
            image, flags = self.transform.decode(entry.read())
        except InvalidImageError as error:
            return error
        if "blank" in flags:
            reason = f"it is blank when its transparency is filled with {self.transform.background}"
            return InvalidImageError(reason, colour.BLANK_HINT)
        if image.mode == "RGB" and _is_grey(image):
            flags["grey"] = 1
        return EncodedImage(self.encode_image(image), flags)

    def encode_image(self, image: Image.Image) -> bytes:
        image.info.clear()  # Pillow would save the source's ICC profile and comments
        ENCODERS[self.encoding](image, file := io.BytesIO())
        return file.getvalue()


def _is_grey(image: Image.Image) -> bool:
    """One pixel is enough to exclude most colour images."""
    red, green, blue = cast(tuple[int, ...], image.getpixel((image.width // 2, image.height // 2)))
    return red == green == blue and len({channel.tobytes() for channel in image.split()}) == 1


class ShardMetadata(BaseModel):
    """Written after each shard, to mark it as complete."""

    inputs: str  # a hash of the entries and the settings
    shard: Shard
    flags: Counter[str] = Counter()  # summed DecodeFlags
    skipped: list[str]
    digests: str = ""  # of each entry's encoded image, as 16 hexadecimal digits; 0 if it was skipped


@dataclass(frozen=True)
class Writer:
    directory: Path
    preprocessing: PreprocessingConfig
    class_indices: dict[str, int]
    skip_bad: bool
    shard_size: int
    workers: WorkerPool
    compress: bool = False
    excluded_digests: frozenset[int] = frozenset()

    def write_entries(self, entries: EntryIndex) -> list[ShardMetadata]:
        def enumerate_shards() -> Iterator[tuple[int, Sequence[Entry]]]:
            return enumerate(batched(entries, self.shard_size))

        reusable = [self._load_reusable_shard(index, batch) for index, batch in enumerate_shards()]
        shard_count, metadata, flags = len(reusable), [], Counter[str]()
        if reused_count := sum(map(bool, reusable)):
            log_info(f"Resuming: {reused_count:,} of {shard_count:,} shards are already written.")
        pending = (batch for index, batch in enumerate_shards() if not reusable[index])
        tasks = (task for batch in pending for task in batched(batch, self._get_task_size(batch)))
        results = chain.from_iterable(self.workers.map(self.preprocessing.process_entries, tasks))
        for index, batch in track_progress(enumerate_shards(), "Writing shards", shard_count):
            metadata.append(reusable[index] or self._write_shard(index, batch, results))
            flags += metadata[-1].flags
            if flags["high_bit_depth"] >= MIN_DARK_CHECK_IMAGES or index + 1 == shard_count:
                colour.check_dark_fraction(flags, "the source")
            if not console.is_terminal and (index + 1) % -(-shard_count // 10) == 0:
                log_info(f"Wrote shard {index + 1:,} of {shard_count:,}.")
        return metadata

    @cached_property
    def _excluded_checksum(self) -> int:
        return sum(self.excluded_digests)

    def _get_shard_path(self, index: int) -> Path:
        return self.directory / f"shard-{index:06d}.tar{'.gz' * self.compress}"

    def _get_task_size(self, entries: Sequence[Entry]) -> int:
        """Small images go to a worker in larger groups, since each message costs as much as an image."""
        shape = self.preprocessing.transform.shape
        image_bytes = max(shape.pixel_count * shape.channels, *(entry.size for entry in entries))
        return max(MIN_TASK_IMAGES, TASK_BYTES // image_bytes)

    def _hash_inputs(self, entries: Sequence[Entry]) -> str:
        get_index = self.class_indices.get
        images = [(entry.name, entry.size, entry.version, get_index(entry.label or "")) for entry in entries]
        settings = [self.preprocessing.to_dict(), self._excluded_checksum]
        return hashlib.sha256(json.dumps([settings, images]).encode()).hexdigest()

    def _load_reusable_shard(self, index: int, entries: Sequence[Entry]) -> ShardMetadata | None:
        path = self._get_shard_path(index)
        if not (path.exists() and path.with_suffix(".json").exists()):
            return None
        saved = ShardMetadata.model_validate_json(path.with_suffix(".json").read_bytes())
        is_current = saved.inputs == self._hash_inputs(entries) and saved.shard.sha256 == compute_sha256(path)
        return saved if is_current and (self.skip_bad or not saved.skipped) else None

    def _write_shard(
        self, index: int, entries: Sequence[Entry], results: Iterator[EncodedImage | InvalidImageError]
    ) -> ShardMetadata:
        path, image_count, skipped = self._get_shard_path(index), 0, []
        digests, flags, labels = np.zeros(len(entries), "<u8"), Counter[str](), Counter[int]()
        with write_tar(path) as add_member:
            for row, (entry, result) in enumerate(zip(entries, results, strict=False)):
                if isinstance(result, InvalidImageError):
                    skipped.append(f"{entry.name}: {result}".encode(errors="backslashreplace").decode())
                    if not self.skip_bad:
                        raise UserError(f"Cannot use {skipped[-1]}. {result.hint}, or pass --skip-bad.")
                    continue
                digests[row] = digest = xxh3_64_intdigest(result.data)  # equal pixels encode to equal bytes
                if digest not in self.excluded_digests:
                    image_count += 1
                    flags.update(result.flags)
                    if entry.label is not None:
                        labels[self.class_indices[entry.label]] += 1
                    # The key is numeric, since WebDataset would truncate a file name at its first dot.
                    for extension, data in self._make_members(entry, result.data).items():
                        add_member(f"{index:06d}-{row:06d}.{extension}", data)
        fsync_path(path)
        size, checksum = path.stat().st_size, compute_sha256(path)
        shard = Shard(name=path.name, images=image_count, bytes=size, sha256=checksum, labels=labels)
        metadata = ShardMetadata(inputs=self._hash_inputs(entries), shard=shard, flags=flags, skipped=skipped)
        metadata.digests = digests.tobytes().hex()
        with write_atomically(path.with_suffix(".json")) as temporary_path:
            temporary_path.write_text(metadata.model_dump_json(), encoding="utf-8")
        return metadata

    def _make_members(self, entry: Entry, image: bytes) -> dict[str, bytes]:
        image_extension = self.preprocessing.encoding.replace("jpeg", "jpg")
        members = {image_extension: image, "json": json.dumps({"name": entry.name}).encode()}
        if entry.label is not None:
            members["cls"] = b"%d" % self.class_indices[entry.label]
        return members
