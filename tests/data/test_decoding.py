"""Decoding of image formats, orientations, bit depths and crops."""

import io
import struct
import zlib
from contextlib import suppress

import numpy as np
import png
import pytest
from commands import require_shared_path
from PIL import Image, ImageCms
from streams import NOISE_PIXELS, decode_pixels, encode_image, make_quadrants

from wbgan_dist.config.shape import Shape
from wbgan_dist.data.decoding import ImageTransform, InvalidImageError, decode_square
from wbgan_dist.system.images import make_grid


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGB", "JPEG", {"progressive": True, "quality": 100, "subsampling": 0}),
        ("CMYK", "JPEG", {"quality": 100}),
        ("CMYK", "TIFF", {}),
        ("RGB", "TIFF", {"compression": "tiff_lzw"}),
        ("RGB", "WEBP", {"lossless": True}),
        ("RGB", "BMP", {}),
        ("RGB", "GIF", {}),
        ("P", "PNG", {}),
    ],
)
def test_formats_decode_to_same_colours(mode, format, options):
    image = Image.fromarray(make_quadrants()).convert(mode, palette=Image.Palette.ADAPTIVE)
    assert abs(decode_pixels(encode_image(image, format, **options), 32) - make_quadrants()).max() <= 2


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(
    ("orientation", "apply_orientation"),
    [(2, np.fliplr), (3, lambda a: a[::-1, ::-1]), (6, np.rot90), (8, lambda a: np.rot90(a, -1))],
)
def test_exif_orientation_is_applied_before_cropping(format, orientation, apply_orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode_image(
        Image.fromarray(apply_orientation(NOISE_PIXELS[:8, :13])), format, exif=exif, lossless=True
    )
    assert np.array_equal(decode_pixels(data, 8), NOISE_PIXELS[:8, 2:10])


def test_real_photo_is_upright_for_all_orientations():
    first, *others = (
        decode_pixels(path.read_bytes(), 64)
        for path in sorted(require_shared_path("data/odd_images/exif").glob("*.jpg"))
    )
    assert len(others) == 3
    assert all(abs(other - first).mean() < 2 for other in others)
    assert abs(first[:, ::-1] - first).mean() > 20


def test_pngsuite_matches_pypng():
    paths = sorted(require_shared_path("data/odd_images/png").glob("*.png"))
    assert len(paths) == 19
    for path in paths:
        _, _, rows, metadata = png.Reader(bytes=path.read_bytes()).asRGBA()
        rgba = np.array(list(rows)).reshape(32, 32, 4) / (2 ** metadata["bitdepth"] - 1)
        over_white = 255 * (rgba[..., :3] * rgba[..., 3:] + 1 - rgba[..., 3:])
        assert abs(decode_pixels(path.read_bytes(), 32) - over_white).max() < 2, path.name


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_16_bit_grey_is_scaled(format):
    ramp = np.arange(256).reshape(16, 16)
    data = encode_image(Image.fromarray((ramp * 257).astype(np.uint16)), format)
    assert np.array_equal(decode_pixels(data, 16), np.dstack([ramp] * 3))


def test_12_bit_tiff_is_scaled_to_full_range():
    packed = bytes([0x00, 0x05, 0x55, 0xAA, 0xAF, 0xFF])  # 0, a third, two thirds and all of 4,095
    tags = {256: 2, 257: 2, 258: 12, 259: 1, 262: 1, 273: 8, 278: 2, 279: len(packed)}
    fields = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    data = struct.pack("<2sHI", b"II", 42, 8 + len(packed)) + packed + struct.pack("<H", len(tags)) + fields
    assert decode_pixels(data + bytes(4), 2, channels=1).tolist() == [[0, 85], [170, 255]]


def test_16_bit_tiff_with_white_at_zero_is_inverted():
    image = Image.fromarray(np.full((2, 2), 15 * 257, np.uint16))
    data = encode_image(image, "TIFF", tiffinfo={262: 0})
    assert decode_pixels(data, 2, channels=1).tolist() == [[240, 240], [240, 240]]


def encode_planar_tiff(planes, compression):
    """Return a 16-bit RGB TIFF of one pixel, whose three `planes` have equal lengths."""
    size = len(planes[0])
    arrays = struct.pack("<9H", 16, 16, 16, 26, 26 + size, 26 + 2 * size, size, size, size)
    tags = {256: 1, 257: 1, 258: 8, 259: compression, 262: 2, 273: 14, 277: 3, 279: 20, 284: 2}
    fields = (struct.pack("<HHII", tag, 3, 3 if tag in (258, 273, 279) else 1, x) for tag, x in tags.items())
    header = struct.pack("<2sHI", b"II", 42, 26 + 3 * size)
    return b"".join([header, arrays, *planes, struct.pack("<H", len(tags)), *fields, bytes(4)])


def test_value_range_applies_to_planar_tiff_or_raises():
    planes = [struct.pack("<H", value) for value in (4, 400, 1000)]
    assert decode_pixels(encode_planar_tiff(planes, 1), 1, value_range=(0, 1020)).tolist() == [
        [[1, 100, 250]]
    ]
    with pytest.raises(InvalidImageError, match="separate planes"):
        decode_pixels(encode_planar_tiff([zlib.compress(x, 0) for x in planes], 8), 1, value_range=(0, 1020))


def test_value_range_uses_all_16_colour_bits_and_clips():
    values = 4 * NOISE_PIXELS[:8, :8].astype(int)
    png.Writer(8, 8, greyscale=False, bitdepth=16).write(file := io.BytesIO(), values.reshape(8, -1).tolist())
    assert np.array_equal(decode_pixels(file.getvalue(), 8, value_range=(0, 1020)), NOISE_PIXELS[:8, :8])
    assert np.array_equal(
        decode_pixels(file.getvalue(), 8, value_range=(100, 355)), (values - 100).clip(0, 255)
    )


def test_rectangle_is_centre_cropped_and_grey_is_luma():
    data = encode_image(Image.fromarray(NOISE_PIXELS[:16, :16]), "PNG")
    assert np.array_equal(decode_pixels(data, "16x8"), NOISE_PIXELS[4:12, :16])
    assert (
        abs(decode_pixels(data, "8x16", channels=1) - NOISE_PIXELS[:16, 4:12] @ [0.299, 0.587, 0.114]).max()
        <= 0.51
    )


def test_alpha_is_composited_over_white():
    data = encode_image(Image.new("RGBA", (4, 4), (0, 100, 255, 51)), "PNG")
    assert decode_pixels(data, 4)[0, 0].tolist() == [204, 224, 255]


def test_icc_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    data = encode_image(Image.new("RGB", (4, 4), (200, 100, 0)), "PNG", icc_profile=swapped)
    assert abs(decode_pixels(data, 4) - [0, 100, 200]).max() <= 1


@pytest.mark.parametrize("size", [32, 64])
def test_celeba_crop_matches_paper(size):
    data = encode_image(Image.fromarray(NOISE_PIXELS[:218, :178]), "JPEG")
    face = np.asarray(Image.open(io.BytesIO(data)))[55:163, 35:143]
    expected = Image.fromarray(face).resize((size, size), Image.Resampling.BICUBIC)
    assert np.array_equal(decode_pixels(data, size, "celeba"), expected)
    with pytest.raises(InvalidImageError, match="178×218"):
        decode_pixels(encode_image(Image.fromarray(NOISE_PIXELS), "JPEG"), size, "celeba")


def test_jpeg_draft_mode_is_close_to_full_decoding():
    data = encode_image(
        Image.fromarray(NOISE_PIXELS).resize((1024, 1024), Image.Resampling.BICUBIC), "JPEG", quality=95
    )
    expected = np.asarray(Image.open(io.BytesIO(data)).resize((128, 128), Image.Resampling.LANCZOS))
    assert 10 * np.log10(255**2 / np.mean((decode_pixels(data, 128) - expected) ** 2)) > 36


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_oversized_image_is_rejected_from_header():
    data = encode_image(Image.new("L", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", 13_000, 12_000) + data[24:29]
    with pytest.raises(InvalidImageError, match="150,000,000 pixels"):
        decode_square(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:], 8)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "BMP"])
def test_truncated_image_is_rejected(format):
    data = encode_image(Image.fromarray(NOISE_PIXELS), format)
    with pytest.raises(InvalidImageError):
        decode_square(data[: len(data) // 2], 8)


@pytest.mark.parametrize("side", [1, 64, 256])
def test_png_of_target_size_is_lossless_and_corruption_is_detected(side):
    data = encode_image(Image.fromarray(NOISE_PIXELS[:side, :side]), "PNG")
    assert np.array_equal(decode_pixels(data, side), NOISE_PIXELS[:side, :side])
    with pytest.raises(InvalidImageError):
        decode_square(data[:41] + bytes(8) + data[49:], side)


def test_grid_is_row_major():
    images = np.arange(5, dtype=np.uint8).reshape(5, 1, 1, 1) * np.ones((2, 4, 3), np.uint8)
    assert np.asarray(make_grid(images))[::2, ::4, 0].tolist() == [[0, 1, 2], [3, 4, 255]]


@pytest.mark.parametrize("size", [(1, 1), (32, 32), (255, 10), (256, 10), (200, 200)])
def test_plain_png_decodes_like_pillow(size):
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    image, flags = ImageTransform(Shape(*size)).decode(file.getvalue())
    assert np.array_equal(image, pixels) and not flags


def test_corrupt_byte_in_plain_png_never_changes_pixels_silently():
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    for offset in range(file.tell()):
        data = bytearray(file.getvalue())
        data[offset] ^= 1
        with suppress(InvalidImageError):
            assert np.array_equal(decode_square(bytes(data), 8)[0], pixels)


def test_small_png_is_rotated_by_exif_after_its_pixels():
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    *chunks, end = png.Reader(bytes=file.getvalue()).chunks()
    (exif := Image.Exif())[0x0112] = 3  # rotated by 180°
    png.write_chunks(
        file := io.BytesIO(), [*chunks, (b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0")), end]
    )
    assert np.array_equal(decode_square(file.getvalue(), 8)[0], pixels[::-1, ::-1])
