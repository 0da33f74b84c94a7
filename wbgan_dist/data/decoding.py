"""Decode an image file to upright sRGB pixels of a target shape.

HEIC, JPEG XL and camera raw files need optional decoders.
"""

import importlib
import io
import re
import shlex
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

import numpy as np
import pyspng
from PIL import Image, ImageCms, ImageOps
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from wbgan_dist.config.shape import Shape
from wbgan_dist.data import colour
from wbgan_dist.data.colour import (
    MAX_DARK_VALUE,
    ValueRange,
    convert_to_8_bit,
    get_declared_white_level,
    is_high_bit_depth,
    read_16_bit_colour,
)
from wbgan_dist.system.errors import UserError, get_registry_entry

VERSION = 3  # part of cache keys; increment it when `ImageTransform.decode` gives different pixels
MAX_BYTES, MAX_PIXELS = 2**30, 150_000_000
# Formats whose Pillow plug-in runs no external program.
PILLOW_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM", "JPEG2000")

NPY_SIGNATURE = np.lib.format.MAGIC_PREFIX
HEIF_SIGNATURE = re.compile(rb"....ftyp(he[iv][cxms]|m[is]f1(?!.{4,24}avi[fs]))", re.S)
JXL_SIGNATURE = re.compile(rb"\xff\x0a|\0\0\0\x0cJXL ")
# The start of an 8-bit RGB PNG under 256 px whose pixels follow its header. The group is their length.
SMALL_PNG_HEADER = re.compile(
    rb"\x89PNG\r\n\x1a\n\0\0\0\rIHDR(?:\0\0\0.){2}\x08\x02\0{3}....(....)IDAT", re.S
)
PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
SUBFILE_TYPE_TAG, DNG_VERSION_TAG = 254, 50706

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit here


class InvalidImageError(Exception):
    """Why an image cannot be used, with a hint. The caller adds the file name."""

    def __init__(self, reason: str, hint: str = "Fix or remove it") -> None:
        super().__init__(reason, hint)
        self.reason, self.hint = reason, hint

    def __str__(self) -> str:
        return self.reason


class MissingDecoderError(InvalidImageError):
    """The file may be valid, but the library for its format is not installed."""


def open_image(data: bytes) -> Image.Image:
    """Open the file in `data`. Except for JPEG XL and camera raw files, only the header is read."""
    if HEIF_SIGNATURE.match(data):
        image = _import_decoder("pillow_heif", "HEIC", "heic", "pillow-heif").HeifImageFile(io.BytesIO(data))
    elif JXL_SIGNATURE.match(data):
        image = _decode_jxl(data)
    elif is_camera_raw(data):
        image = _develop_raw(data)
    else:
        image = Image.open(io.BytesIO(data), formats=PILLOW_FORMATS)
    _check_pixel_count(*image.size)
    return image


def is_camera_raw(data: bytes) -> bool:
    """Whether `data` is a DNG, CR2, NEF or ARW file: a TIFF of which Pillow would decode only a preview."""
    if not data.startswith((b"II*\0", b"MM\0*")):
        return False
    tags, stream = ImageFileDirectory_v2(data[:8]), io.BytesIO(data)
    stream.seek(tags.next)
    tags.load(stream)
    return DNG_VERSION_TAG in tags or tags.get(SUBFILE_TYPE_TAG) == 1 or data[8:11] == b"CR\2"


def _decode_jxl(data: bytes) -> Image.Image:
    """Call the decoder directly, since the package's Pillow plug-in fails to load with Pillow 13."""
    decoder = _import_decoder("pillow_jxl", "JPEG XL", "jxl", "pillow-jxl-plugin").Decoder(num_threads=0)
    is_jpeg, header, content, profile, *_ = decoder(data)
    if is_jpeg:  # the file was recompressed without loss, and `content` is the original
        return Image.open(io.BytesIO(content), formats=["JPEG"])
    image = Image.frombytes(header.mode.replace("F;16", "F"), (header.width, header.height), content)
    image.info["icc_profile"] = profile
    return image


def _develop_raw(data: bytes) -> Image.Image:
    """Return an upright sRGB image with the camera's white balance."""
    rawpy = _import_decoder("rawpy", "a camera raw file", "raw", "rawpy")
    with rawpy.imread(io.BytesIO(data)) as raw:
        _check_pixel_count(raw.sizes.width, raw.sizes.height)
        return Image.fromarray(raw.postprocess(use_camera_wb=True, gamma=(2.4, 12.92)))


def _check_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError


def _import_decoder(module: str, format_name: str, extra: str, package: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise MissingDecoderError(
            f"it is {format_name}, which needs the extra `{extra}`", f"Run `pip install {package}`"
        ) from None


CELEBA_IMAGE_SIZE = (178, 218)
CELEBA_FACE_BOX = (35, 55, 35 + 108, 55 + 108)

Box = tuple[int, int, int, int]
# Counts for one decoded image, to be summed over a set. Besides those of FLAG_TITLES, the keys are:
#   high_bit_depth: the image has more than 8 bits per channel, or is an array
#   dark: such an image is nearly black, and there is no `value_range`
#   mostly_clipped, low_contrast: `value_range` is far too narrow, or far too wide, for the image
#   blank: compositing left only one colour
#   grey: the result is RGB with equal channels; only `wbgan shard` checks this
DecodeFlags = dict[str, int]
FLAG_TITLES = {
    "enlarged": "Enlarged",
    "cropped": "Cropped",
    "composited": "Transparency filled with the background (`wbgan shard --channels 4` keeps it)",
    "greyed": "Converted from a colour mode to grey",
    "clipped": "Clipped to --range",
    "ignored_profile": "Treated as sRGB, since the colour profile cannot be applied",
    "extra_frames": "Ignored frames and pages after the first",
}


def _get_center_box(image: Image.Image, shape: Shape) -> Box:
    width = min(image.width, max(1, round(image.height * shape.width / shape.height)))
    height = min(image.height, max(1, round(image.width * shape.height / shape.width)))
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return left, top, left + width, top + height


def _get_celeba_box(image: Image.Image, shape: Shape) -> Box:
    if image.size != CELEBA_IMAGE_SIZE:
        raise InvalidImageError(
            f"it is {image.width}×{image.height}, but --crop celeba requires aligned CelebA's 178×218"
        )
    return CELEBA_FACE_BOX


def _get_full_box(image: Image.Image, shape: Shape) -> Box:
    return 0, 0, *image.size


@dataclass(frozen=True)
class Crop:
    get_box: Callable[[Image.Image, Shape], Box]
    resample: str  # the default filter
    draft_factor: int | None  # JPEGs are decoded at a reduced scale, to at least this multiple of the target


CROPS = {
    "center": Crop(_get_center_box, "lanczos", draft_factor=2),
    "celeba": Crop(_get_celeba_box, "bicubic", draft_factor=None),
    "pad": Crop(_get_full_box, "lanczos", draft_factor=2),
}
FILTERS = {name: Image.Resampling[name.upper()] for name in ("lanczos", "bicubic", "nearest")}


@dataclass(frozen=True)
class ImageTransform:
    """All settings that determine an image's decoded pixels."""

    shape: Shape
    crop: str = "center"
    value_range: ValueRange | None = None
    background: str = colour.WHITE  # behind transparency and in padding, unless the shape has alpha
    resample: str | None = None  # None for the crop's default filter
    padding: str | None = None  # black for shards of release 0.2.0 and earlier; otherwise the background

    def __post_init__(self) -> None:
        default_filter = get_registry_entry(CROPS, self.crop, "crop").resample
        get_registry_entry(FILTERS, self.resample or default_filter, "resampling filter")
        if self.crop == "celeba" and self.shape.width != self.shape.height:
            raise UserError(f"--crop celeba requires a square --size, got {self.shape.size}.")
        # Normalize the fields, so that equivalent transforms compare and hash equal.
        object.__setattr__(self, "background", colour.parse_colour(self.background))
        if self.resample == default_filter:
            object.__setattr__(self, "resample", None)
        if self.crop != "pad" or self.padding == self.background:
            object.__setattr__(self, "padding", None)

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> Self:
        shape, value_range = Shape.parse(settings["size"], settings["channels"]), settings.get("range")
        return cls(
            shape,
            settings.get("crop", "center"),
            value_range and tuple(value_range),
            settings.get("background", colour.WHITE),
            settings.get("resample"),
            settings.get("padding", None if "background" in settings else colour.BLACK),
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "size": self.shape.size,
            "channels": self.shape.channels,
            "crop": self.crop,
            "range": self.value_range,
            "background": self.background,
            "resample": self.resample,
        } | ({"padding": self.padding} if self.padding else {})

    @property
    def filter_name(self) -> str:
        return self.resample or CROPS[self.crop].resample

    def check_rendering(
        self, source: str, expected: Self | None, background: str | None, resample: str | None
    ) -> None:
        """Reject the shards at `source` unless they match `background` and `resample`, or `expected`."""
        expected = expected or self
        fill = self.padding or self.background
        if colour.parse_colour(background or expected.padding or expected.background) != fill:
            option = f"--background {shlex.quote(fill)}"
        elif (resample or expected.resample or CROPS[self.crop].resample) != self.filter_name:
            option = f"--resample {self.filter_name}"
        else:
            return
        raise UserError(
            f"{source} was made with {option}, unlike the other images, which would change "
            f"the result. Give a local directory of the original images, or {option} to use it anyway."
        )

    def decode(self, data: bytes) -> tuple[Image.Image, DecodeFlags]:
        crop, size = CROPS[self.crop], (self.shape.width, self.shape.height)
        min_draft_side = crop.draft_factor and crop.draft_factor * max(size)
        with _translate_errors():
            image, flags = _load_upright_8_bit(data, self.value_range, min_draft_side)
            if (box := crop.get_box(image, self.shape)) != (0, 0, *image.size):
                image, flags["cropped"] = image.crop(box), 1
            image = self._convert_colours(image, flags)
            if image.width < size[0] and image.height < size[1]:
                flags["enlarged"] = 1
            return image if image.size == size else self._resize(image, size), flags

    def _convert_colours(self, image: Image.Image, flags: DecodeFlags) -> Image.Image:
        """Return `image` in sRGB with the channels of `shape`, and record lossy steps in `flags`."""
        if self.shape.channels == 1 and Image.getmodebase(image.mode) != "L":
            flags["greyed"] = 1
        image, is_profile_ignored = colour.convert_to_srgb(image)
        if is_profile_ignored:
            flags["ignored_profile"] = 1
        if self.shape.channels == 4:
            return colour.clear_hidden_colours(image.convert("RGBA"))
        result = colour.composite(image, self.background) if image.mode == "RGBA" else image
        if self.shape.channels == 1:
            result = result.convert("L")
        if image.mode == "RGBA" and image.getchannel("A").getextrema() != (255, 255):
            flags["composited"] = 1
            if colour.is_blanked(image, result):
                flags["blank"] = 1
        return result

    def _resize(self, image: Image.Image, size: tuple[int, int]) -> Image.Image:
        """Pillow premultiplies RGBA for this, so transparent pixels do not tint their neighbours."""
        resample = FILTERS[self.filter_name]
        if self.crop == "pad":
            fill = (0, 0, 0, 0) if image.mode == "RGBA" else self.padding or self.background
            image = ImageOps.pad(image, size, resample, fill)
        else:
            image = image.resize(size, resample)
        return colour.clear_hidden_colours(image) if image.mode == "RGBA" else image


def decode_square(data: bytes, side: int) -> tuple[Image.Image, DecodeFlags]:
    """Decode the centre crop as RGB."""
    return ImageTransform(Shape(side, side)).decode(data)


def inspect_image(
    data: bytes, value_range: ValueRange | None = None, background: str | None = None
) -> tuple[tuple[int, int], DecodeFlags]:
    """Return the size and the bit depth flags. Of an 8-bit image, only the header is read.

    With `background`, the flags also include `inspected`, and `blank` if compositing makes the image blank.
    """
    flags: DecodeFlags = {"inspected": 1} if background else {}
    with _translate_errors():
        image = None if data.startswith(NPY_SIGNATURE) else open_image(data)
        if image is None or is_high_bit_depth(image):
            image, depth_flags = _load_upright_8_bit(data, value_range, None)
            flags |= depth_flags
        if background and image.has_transparency_data:
            ImageTransform(Shape(1, 1), background=background)._convert_colours(image, flags)
        return image.size, flags


def differs_from_version_2(data: bytes) -> bool:
    """Whether decoding version 2 gave other pixels for the file, by skipping its profile or its raw data."""
    if data.startswith(NPY_SIGNATURE):
        return False
    with _translate_errors():
        if is_camera_raw(data):
            return True
        image = open_image(data)
        if not (transform := colour.find_transform(image)[0]):
            return False
        description = ImageCms.getProfileDescription(io.BytesIO(image.info["icc_profile"]))
        return transform.input_mode not in ("RGB", "CMYK") or "sRGB" in description


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (InvalidImageError, MemoryError):
        raise
    except Image.UnidentifiedImageError:
        raise InvalidImageError(
            f"it is not an image in a known format ({', '.join(PILLOW_FORMATS)})"
        ) from None
    except Image.DecompressionBombError:
        raise InvalidImageError(f"it exceeds the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow's plug-ins raise many exception types
        raise InvalidImageError(str(error) or type(error).__name__) from None


def _load_upright_8_bit(
    data: bytes, value_range: ValueRange | None, min_draft_side: int | None
) -> tuple[Image.Image, DecodeFlags]:
    flags: DecodeFlags = {}
    if _is_small_plain_png(data):
        with suppress(RuntimeError):  # Pillow gives the better error message
            return Image.fromarray(pyspng.load(data)), flags  # in half of Pillow's time
    if data.startswith(NPY_SIGNATURE):
        values = _load_array(data)
        if values.dtype == np.uint8:
            is_binary = values.max() <= 1
            image = Image.fromarray(values * np.uint8(255) if is_binary and value_range == (0, 1) else values)
            return image, {"high_bit_depth": 1} | ({"dark": 1} if is_binary and not value_range else {})
        image = _make_8_bit_image(values, value_range, flags)
    else:
        image = open_image(data)
        needs_conversion = is_high_bit_depth(image)
        if (frame_count := _count_frames(image, data)) > 1:
            flags["extra_frames"] = frame_count - 1
        if min_draft_side:
            image.draft(None, (min_draft_side, min_draft_side))
        ImageOps.exif_transpose(image, in_place=True)
        if not needs_conversion:
            return image, flags
        if not value_range and (white_level := get_declared_white_level(image)):
            value_range = 0, white_level
        image = _convert_high_bit_depth(image, data, value_range, flags)
    flags["high_bit_depth"] = 1
    if not value_range and np.asarray(image.convert("RGB")).max() <= MAX_DARK_VALUE:
        flags["dark"] = 1
    return image, flags


def _is_small_plain_png(data: bytes) -> bool:
    """Whether `data` has no chunk of metadata, and valid checksums, which pyspng does not verify."""
    if not (header := SMALL_PNG_HEADER.match(data)):
        return False
    end = header.end() + int.from_bytes(header[1]) + 4
    chunks = data[12 : header.start(1)], data[header.end(1) : end]  # IHDR and IDAT: type, content and CRC
    return data[end:] == PNG_END and all(zlib.crc32(chunk[:-4]).to_bytes(4) == chunk[-4:] for chunk in chunks)


def _count_frames(image: Image.Image, data: bytes) -> int:
    """Open a second instance, since counting seeks, and a corrupt later frame must not affect the first."""
    if not getattr(image, "is_animated", False):
        return 1
    try:
        return getattr(open_image(data), "n_frames", 2)
    except Exception:  # Pillow's plug-ins raise many exception types
        return 2


def _make_8_bit_image(values: np.ndarray, value_range: ValueRange | None, flags: DecodeFlags) -> Image.Image:
    if value_range:
        flags |= colour.compute_range_flags(values[..., :3] if values.ndim == 3 else values, value_range)
    return Image.fromarray(convert_to_8_bit(values, value_range))


def _load_array(data: bytes) -> np.ndarray:
    """Return [H, W] or [H, W, C] from a channels-first or channels-last .npy file."""
    values = np.load(io.BytesIO(data), allow_pickle=False)
    if values.ndim == 3 and values.shape[2] not in (1, 3, 4):
        values = values.transpose(1, 2, 0)
    if values.ndim < 2 or values.shape[2:] not in ((), (1,), (3,), (4,)):
        raise InvalidImageError(f"it is an array of shape {values.shape}, not (height, width, channels)")
    return values[..., 0] if values.shape[2:] == (1,) else values


def _convert_high_bit_depth(
    image: Image.Image, data: bytes, value_range: ValueRange | None, flags: DecodeFlags
) -> Image.Image:
    """Pillow's `convert` clips high-bit-depth grey at 255 instead of scaling it."""
    is_colour = image.mode.startswith("RGB")
    if is_colour and not value_range:
        return image
    values = read_16_bit_colour(image, data) if is_colour else np.asarray(image)
    transform, is_inverted = colour.find_transform(image)[0], colour.is_white_zero(image)
    has_grey_profile = transform and transform.input_mode == "L"
    if has_grey_profile and image.mode.startswith("I;16") and not (value_range or is_inverted):
        result = Image.fromarray(colour.make_16_bit_grey_table(image.info["icc_profile"])[values])
    else:
        result = _make_8_bit_image(values, value_range, flags)
        result = ImageOps.invert(result) if is_inverted else result
        result.info["icc_profile"] = image.info.get("icc_profile")
    if not is_colour and "transparency" in image.info:
        result.putalpha(Image.fromarray(values != image.info["transparency"]))
    return result
