"""Convert images to 8-bit sRGB: ICC profiles, compositing over a background, and high bit depths."""

import io
import math
import re
from collections import Counter
from contextlib import suppress
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms, ImageColor, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, COMPRESSION, PHOTOMETRIC_INTERPRETATION, PLANAR_CONFIGURATION

from wbgan_dist.system.console import log_warning
from wbgan_dist.system.errors import UserError

WHITE, BLACK = "#ffffff", "#000000"
# Pillow's mode for each colour space in an ICC header.
PROFILE_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK", b"Lab ": "LAB"}
SRGB_NCLX_PRIMARIES = (1, 2)  # BT.709 and unspecified, in ITU-T H.273
MAX_BLANK_CONTRAST, MIN_VISIBLE_CONTRAST = 8, 32  # of 255
MAX_BLANK_FRACTION = 0.1  # for sets that are decoded on the fly, where images cannot be skipped
BLANK_HINT = "Give another --background, such as black or gray, or keep transparency with --channels 4"
MAX_DARK_VALUE = 64  # of 255: the maximum of 14-bit data that is scaled as 16-bit
MAX_CLIPPED_FRACTION = 0.9  # of an image's values, except those that equal LOW or HIGH
MIN_RANGE_FRACTION = 0.1  # of HIGH − LOW, that an image's values span: 12-bit data spans 1/16 of 16 bits
RAW_MODE_16_BIT = re.compile(r"\b((?:RGBA?|[RGBA]);16)([BLN])")  # Pillow's raw modes of colours or planes

ValueRange = tuple[float, float]  # the values that map to black and white


def parse_colour(text: str) -> str:
    """Return the CSS colour `text`, or its `R,G,B` or `RRGGBB` form, as `#rrggbb`."""
    css = text.strip()
    css = f"#{css}" if re.fullmatch(r"[\da-fA-F]{6}", css) else f"rgb({css})" if css[:1].isdigit() else css
    with suppress(ValueError):
        if len(values := ImageColor.getrgb(css)) == 3:
            return "#" + bytes(values).hex()
    raise UserError(
        f"--background {text!r} is not an opaque colour. Write it as black, '#808080' or 128,128,128."
    )


def convert_to_srgb(image: Image.Image) -> tuple[Image.Image, bool]:
    """Return `image` in sRGB, as RGB or RGBA, and whether it declares a colour space that was ignored."""
    transform, is_ignored = find_transform(image)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if not transform:
            return image, is_ignored
        alpha = image.getchannel("A")
    if transform:
        image = transform.apply(image.convert(transform.input_mode))
    elif image.mode != "RGB":
        image = image.convert("RGB")
    if alpha:
        image.putalpha(alpha)
    return image, is_ignored


def find_transform(image: Image.Image) -> tuple[ImageCms.ImageCmsTransform | None, bool]:
    """Return the transform to sRGB if `image` needs one, and whether its colour space has to be ignored.

    Viewers also ignore a profile that is damaged or that does not fit the image's mode.
    """
    if not (profile := image.info.get("icc_profile")):
        return None, image.info.get("nclx_profile", {}).get("color_primaries", 1) not in SRGB_NCLX_PRIMARIES
    if image.mode in ("CMYK", "LAB"):
        valid_modes = {image.mode}
    else:
        valid_modes = {"L", "RGB"} if Image.getmodebase(image.mode) == "L" else {"RGB"}
    if (mode := PROFILE_MODES.get(profile[16:20], "")) in valid_modes:
        with suppress(ImageCms.PyCMSError):
            return _build_transform(profile, mode), False
    return None, True


@lru_cache(maxsize=16)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if the profile is sRGB up to rounding, which saves a pass over most photographs."""
    transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    if mode != "RGB":
        return transform
    lattice = np.mgrid[0:256:15, 0:256:15, 0:256:15].reshape(3, -1).T
    ramps = np.concatenate([np.outer(np.arange(256), axis) for axis in (*np.eye(3, dtype=int), (1, 1, 1))])
    colours = np.concatenate([lattice, ramps])[None]
    converted = np.asarray(transform.apply(Image.fromarray(colours.astype(np.uint8))))
    return transform if np.abs(converted - colours).max() > 1 else None


@lru_cache(maxsize=4)
def make_16_bit_grey_table(profile: bytes) -> np.ndarray:
    """Return the sRGB value of each 16-bit grey. Rounding linear values to 8 bits first crushes shadows."""
    srgb, flags = ImageCms.createProfile("sRGB"), ImageCms.Flags.NOOPTIMIZE
    transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, "I;16", "RGB", flags=flags)
    return np.asarray(transform.apply(Image.fromarray(np.arange(2**16, dtype="<u2")[None])))[0, :, 1]


def composite(image: Image.Image, background: str) -> Image.Image:
    """Return the RGB image of the RGBA `image` over `background`."""
    result = Image.new("RGB", image.size, background)
    result.paste(image, mask=image)
    return result


def clear_hidden_colours(image: Image.Image) -> Image.Image:
    """Set the fully transparent pixels of an RGBA image to (0, 0, 0, 0). Editors leave any values there."""
    result = Image.new("RGBA", image.size)
    result.paste(image, mask=image.getchannel("A").point([0] + [255] * 255))
    return result


def is_blanked(original: Image.Image, composited: Image.Image) -> bool:
    """Whether the RGBA `original` has content and `composited` is of one colour."""
    return _get_contrast(composited) <= MAX_BLANK_CONTRAST and _get_contrast(original) >= MIN_VISIBLE_CONTRAST


def _get_contrast(image: Image.Image) -> int:
    return int(np.diff(image.getextrema()).max())


def check_blank_fraction(flags: Counter[str], source: object, hint: str = BLANK_HINT) -> None:
    """Reject a set in which compositing makes many images blank. `flags` are sums from `inspect_image`."""
    if flags["blank"] > MAX_BLANK_FRACTION * flags["inspected"]:
        raise UserError(
            f"{flags['blank']:,} of {flags['inspected']:,} sampled images in {source} become blank when "
            f"their transparency is filled with the background colour. {hint}."
        )


def parse_value_range(text: str | None) -> ValueRange | None:
    if text is None:
        return None
    try:
        low, high = map(float, text.split(","))
        if low < high and math.isfinite(high - low):
            return low, high
    except ValueError:
        pass
    raise UserError(f"--range must be LOW,HIGH with finite LOW < HIGH, such as 0,4095 or -1,1, got {text!r}.")


def is_high_bit_depth(image: Image.Image) -> bool:
    """Call before `image.load()`, which discards the raw mode that identifies 16-bit colour."""
    return image.mode.startswith(("I", "F")) or bool(
        RAW_MODE_16_BIT.search(str(getattr(image, "tile", ())[:1]))
    )


def get_declared_white_level(image: Image.Image) -> int | None:
    """Return 4095 for a 12-bit TIFF, the only declared bit depth that Pillow does not rescale."""
    return 4095 if getattr(image, "tag_v2", {}).get(BITSPERSAMPLE) == (12,) else None


def is_white_zero(image: Image.Image) -> bool:
    """Whether a TIFF stores white as 0. Pillow inverts such an image only if it has up to 8 bits."""
    return getattr(image, "tag_v2", {}).get(PHOTOMETRIC_INTERPRETATION) == 0


def read_16_bit_colour(high_bytes: Image.Image, data: bytes) -> np.ndarray:
    """Pillow keeps only the high bytes. Decoding `data` with the byte order swapped gives the low bytes."""

    def swap_byte_order(mode: str) -> str:
        return RAW_MODE_16_BIT.sub(lambda match: match[1] + ("L" if match[2] == "B" else "B"), mode)

    low_bytes = Image.open(io.BytesIO(data))
    tags = getattr(low_bytes, "tag_v2", {})
    if tags.get(PLANAR_CONFIGURATION) == 2 and tags.get(COMPRESSION, 1) != 1:  # the raw mode is ignored
        raise ValueError("--range cannot read a compressed TIFF with separate planes. Save it interleaved")
    for index, tile in enumerate(low_bytes.tile):
        modes = tile.args
        modes = (
            (swap_byte_order(modes[0]), *modes[1:])
            if isinstance(modes, tuple)
            else swap_byte_order(str(modes))
        )
        low_bytes.tile[index] = tile._replace(args=modes)
    return np.asarray(high_bytes).astype(np.uint16) << 8 | np.asarray(ImageOps.exif_transpose(low_bytes))


def convert_to_8_bit(values: np.ndarray, value_range: ValueRange | None) -> np.ndarray:
    """Map `value_range` to [0, 255] and clip. The default is [0, 1] for floats, [0, 65535] for integers."""
    low, high = value_range or (0, 1 if values.dtype.kind in "fb" else 65535)
    if not np.isfinite(values).all():
        raise ValueError("some of its values are not finite")
    if not (value_range or low <= values.min() <= values.max() <= high):
        raise ValueError(
            f"its values range from {values.min()} to {values.max()}, outside 0 to {high}, "
            "so it needs --range LOW,HIGH (`levels` in `evaluate`)"
        )
    scaled = (values.astype(np.float32) - np.float32(low)) * np.float32(255 / (high - low))
    if values.shape[2:] == (4,):
        scaled[..., 3] = convert_to_8_bit(values[..., 3], None)  # `value_range` does not apply to alpha
    return np.rint(scaled).clip(0, 255).astype(np.uint8)


def compute_range_flags(values: np.ndarray, value_range: ValueRange) -> dict[str, int]:
    """Return the DecodeFlags that describe how well `value_range` fits the colour `values` of an image."""
    (low, high), minimum, maximum = value_range, float(values.min()), float(values.max())
    flags = {"clipped": 1} if minimum < low or maximum > high else {}
    if flags:
        clipped_count = np.count_nonzero((values < low) | (values > high))
        interior_count = np.count_nonzero((values > low) & (values < high))
        if clipped_count > MAX_CLIPPED_FRACTION * (clipped_count + interior_count):
            return flags | {"mostly_clipped": 1}
    return flags | ({"low_contrast": 1} if maximum - minimum < MIN_RANGE_FRACTION * (high - low) else {})


def warn_of_mismatched_range(flags: Counter[str], source: object) -> None:
    """Warn if the value range is wrong for most high-bit-depth images. `flags` are summed DecodeFlags."""
    problems = {
        "mostly_clipped": f"have over {MAX_CLIPPED_FRACTION:.0%} of their values clipped to",
        "low_contrast": f"use under {MIN_RANGE_FRACTION:.0%} of",
    }
    for flag, problem in problems.items():
        if 2 * flags[flag] > flags["high_bit_depth"]:
            log_warning(
                f"{flags[flag]:,} of {flags['high_bit_depth']:,} images in {source} {problem} --range "
                "(`levels` in `evaluate`). Check that LOW and HIGH are their values of black and white."
            )


def check_dark_fraction(flags: Counter[str], source: object) -> None:
    """Reject a set in which most high-bit-depth images are nearly black. `flags` are summed DecodeFlags."""
    if 2 * flags["dark"] > flags["high_bit_depth"]:
        raise UserError(
            f"{flags['dark']:,} of {flags['high_bit_depth']:,} images in {source} are nearly black, since "
            "they use a small part of their value range. Give `wbgan shard` the black and white levels, "
            "such as --range 0,4095 for 12-bit data, or --range 0,65535 to keep 16-bit data unchanged."
        )
