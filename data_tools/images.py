"""Open shards or image files for evaluation, preprocessed like the images that they are compared with."""

import weakref
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from wbgan_dist.config.shape import Shape
from wbgan_dist.data import colour, decoding, layout
from wbgan_dist.data.colour import ValueRange
from wbgan_dist.data.dataset import ImageSet, LabeledImages, open_dataset
from wbgan_dist.data.decoding import ImageTransform, InvalidImageError
from wbgan_dist.data.discovery import find_indexed_shards
from wbgan_dist.data.workers import count_cpu_cores
from wbgan_dist.data_tools.labels import Labeller
from wbgan_dist.data_tools.listing import Entry
from wbgan_dist.data_tools.sources import Source, SourceOptions
from wbgan_dist.data_tools.writer import PreprocessingConfig
from wbgan_dist.system import urls
from wbgan_dist.system.console import log_info, log_warning
from wbgan_dist.system.errors import UserError

SORT_KEY_BYTES = 2**16  # the prefix of a file that is hashed to sort it
INSPECTED_IMAGE_COUNT = 255  # the sample from which a set's size and bit depth are estimated


@dataclass(frozen=True)
class PreprocessingOverrides:
    """The user's options. None follows the other set of images, or else the default of `wbgan shard`."""

    size: int | str | None = None
    channels: int | None = None
    crop: str | None = None
    value_range: ValueRange | None = None
    background: str | None = None
    resample: str | None = None
    with_labels: bool = False  # whether image files must have labels; shards always keep theirs


def _assign_labels(source: Source) -> list[str]:
    """Use the labels that `wbgan shard` finds by default, or else directory names. Return the classes."""
    for labels in (None, "folders"):
        with suppress(UserError):
            if classes := Labeller(source, labels, None, None, by_split=False).assign_labels(None):
                return classes
    raise UserError(
        f"intra_fid needs a label for every image of {source.name}. "
        "Use one directory per class, or shards from `wbgan shard --labels`."
    )


class SortedFiles:
    """A source's images, sorted by content so that metrics do not depend on file names."""

    def __init__(self, path: Path, with_labels: bool = False) -> None:
        self.path, spool_directory = path, TemporaryDirectory(prefix="wbgan-")
        weakref.finalize(self, spool_directory.cleanup)
        source = Source(path, Path(spool_directory.name, "spool"), SourceOptions())
        source.reject_derived_groups()
        self.classes = _assign_labels(source) if with_labels else []
        for description, count in sorted((+source.ignored_counts).items()):
            log_info(f"Ignored {description} in {path}: {count:,}")
        self.entries = sorted(source.entries, key=self._hash_prefix)
        with self.translate_errors(self.entries[0]):
            self.are_arrays = self.entries[0].read(layout.SIGNATURE_BYTES).startswith(decoding.NPY_SIGNATURE)

    def _hash_prefix(self, entry: Entry) -> bytes:
        with self.translate_errors(entry):
            return sha256(entry.read(SORT_KEY_BYTES)).digest()

    def inspect_images(self, transform: ImageTransform) -> Counter[tuple[int, int]]:
        """Return the image count by size, and reject a set that would be nearly black or blank."""
        background = None if transform.shape.channels == 4 else transform.background
        sizes, flags = Counter[tuple[int, int]](), Counter[str]()
        for entry in self.entries[:INSPECTED_IMAGE_COUNT]:
            with self.translate_errors(entry):
                size, image_flags = decoding.inspect_image(entry.read(), transform.value_range, background)
            sizes[size] += 1
            flags.update(image_flags)
        colour.check_dark_fraction(flags, self.path)
        colour.check_blank_fraction(flags, self.path)
        colour.warn_of_mismatched_range(flags, self.path)
        return sizes

    @contextmanager
    def translate_errors(self, entry: Entry) -> Iterator[None]:
        try:
            yield
        except InvalidImageError as error:
            raise UserError(f"Cannot use {entry.name} in {self.path}: {error}. {error.hint}.") from None


class ImageFiles:
    """Decodes on read, to the pixels that shards made with `preprocessing` would give at `shape`."""

    def __init__(
        self, files: SortedFiles, preprocessing: PreprocessingConfig, shape: Shape, is_celeba: bool
    ) -> None:
        self._files, self._preprocessing, self._has_warned = files, preprocessing, False
        self.shape, self.is_celeba, self.classes = shape, is_celeba, files.classes
        class_indices: dict[str | None, int] = {name: index for index, name in enumerate(self.classes)}
        self._labels = np.array([class_indices.get(entry.label, 0) for entry in files.entries], np.int64)

    def __len__(self) -> int:
        return len(self._files.entries)

    @cached_property
    def fingerprint(self) -> str:
        # The 2 is a former decoding.VERSION. A file that now decodes differently hashes an extra byte.
        digest = sha256(f"({self._preprocessing.serialize()}, {self.shape.serialize()}, 2)".encode())
        for entry in self._files.entries:
            with self._files.translate_errors(entry):
                data = entry.read()
                digest.update(sha256(data).digest() + b"\3" * decoding.differs_from_version_2(data))
        if self.classes:
            digest.update(self._labels.tobytes())
        return digest.hexdigest()[:16]

    def read(self, indices: np.ndarray) -> LabeledImages:
        images = np.empty((len(indices), *astuple(self.shape)), np.uint8)
        with ThreadPoolExecutor(min(count_cpu_cores(), 8)) as threads:
            for row, (pixels, flags) in enumerate(threads.map(self._decode, indices)):
                images[row] = np.atleast_3d(pixels)
                if "enlarged" in flags and not self._has_warned:
                    self._has_warned, shape = True, self._preprocessing.transform.shape
                    log_warning(f"{self._files.path} has images smaller than {shape}. They are enlarged.")
        return images, self.read_labels(indices)

    def read_labels(self, indices: np.ndarray) -> np.ndarray:
        return self._labels[indices]

    def _decode(self, index: int) -> tuple[np.ndarray, decoding.DecodeFlags]:
        entry, preprocessing = self._files.entries[index], self._preprocessing
        with self._files.translate_errors(entry):
            image, flags = preprocessing.transform.decode(entry.read())
            if preprocessing.transform.shape != self.shape or preprocessing.encoding == "jpeg":
                transform = ImageTransform(self.shape, resample=preprocessing.transform.resample)
                image, _ = transform.decode(preprocessing.encode_image(image))
        return np.asarray(image), flags


def read_preprocessing_config(path: str) -> PreprocessingConfig | None:
    """Return the settings with which `wbgan shard` wrote the shards at `path`, if it did."""
    shard_set = find_indexed_shards(path)
    return PreprocessingConfig.from_dict(shard_set.recipe) if shard_set and shard_set.recipe else None


def open_images(path: str, size: int | str | None) -> ImageSet:
    return prepare_images(path, PreprocessingOverrides(size))[0]


def prepare_images(
    path: str,
    options: PreprocessingOverrides,
    reference: PreprocessingConfig | None = None,
    *,
    are_samples: bool = False,
) -> tuple[ImageSet, ImageTransform]:
    """Return the images and their transform. The default size is the shards', or the median shorter side.

    Real images get all the preprocessing of `reference`. Samples get all but its size and encoding.
    """
    stored, local_path = read_preprocessing_config(path), Path(path).expanduser()
    base_transform = (
        stored or reference or PreprocessingConfig(ImageTransform(Shape(1, 1)), "png")
    ).transform
    size = options.size or (
        base_transform.shape.size
        if stored or base_transform.shape.height != base_transform.shape.width
        else None
    )
    shape = Shape.parse(size or 1, options.channels or base_transform.shape.channels)
    overrides = {
        name: value for name, value in vars(options).items() if value and hasattr(base_transform, name)
    }
    transform = replace(
        base_transform,
        shape=shape,
        padding=None if options.background else base_transform.padding,
        **overrides,
    )
    is_local = not urls.get_scheme(path) and local_path.exists()
    if stored or not is_local or transform == ImageTransform(shape):
        try:
            dataset = open_dataset(path, shape if size else None)
            if shape.channels != dataset.shape.channels:
                dataset = open_dataset(path, replace(dataset.shape, channels=shape.channels))
            if not are_samples:
                url, other = urls.redact_url(path), reference.transform if reference else None
                expected = other if other and other.crop == base_transform.crop else None
                dataset.transform.check_rendering(url, expected, options.background, options.resample)
            return dataset, dataset.transform
        except layout.NotShardsError:
            if not is_local:
                raise

    files = SortedFiles(local_path, options.with_labels)
    if are_samples and files.are_arrays:  # the real images' value range does not apply to generated arrays
        transform = replace(transform, value_range=options.value_range)
    sizes = files.inspect_images(transform)
    if not size:
        side = layout.compute_median(Counter(map(min, sizes.elements())))
        transform = replace(transform, shape=(shape := Shape(side, side, shape.channels)))
    is_celeba = sizes.most_common(1)[0][0] == decoding.CELEBA_IMAGE_SIZE
    if transform.crop == "celeba" and not is_celeba and (are_samples or not options.crop):
        transform = replace(transform, crop="center")  # they are cropped already
    preprocessing = PreprocessingConfig(transform, "png")
    if (
        reference
        and not are_samples
        and transform.crop == base_transform.crop
        and base_transform.shape.can_downscale_to(shape)
    ):
        preprocessing = PreprocessingConfig(
            replace(transform, shape=base_transform.shape), reference.encoding
        )
    return ImageFiles(files, preprocessing, shape, is_celeba), transform
