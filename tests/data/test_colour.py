"""ICC profiles and HEIC, JPEG XL and DNG files decode to independently computed sRGB values."""

import io
import struct
import sys
from hashlib import sha256
from pathlib import Path

import numpy as np
import pillow_heif
import pillow_jxl  # noqa: F401 (registers the encoder)
import pytest
from PIL import Image, ImageCms
from streams import NOISE_PIXELS, decode_pixels, encode_image, make_quadrants, write_files

from wbgan_dist.data.decoding import decode_square
from wbgan_dist.data_tools.images import open_images
from wbgan_dist.data_tools.shard import write_shards
from wbgan_dist.system.errors import UserError

D50 = 0.9642, 1, 0.8249
SRGB_COLORANTS = (0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141)
P3_COLORANTS = (0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)


def make_linear_profile(colorants=None, description=b"sRGB"):
    """Return an ICC profile with a linear tone curve: RGB with `colorants`, or grey."""

    def pack_xyz(values):
        return struct.pack(">4s4x3i", b"XYZ ", *(round(65536 * value) for value in values))

    identity = struct.pack(">4s4xI", b"curv", 0)
    tags = {b"wtpt": pack_xyz(D50), b"desc": struct.pack(">4s4xI96s", b"desc", 16, description)}
    for prefix, colorant in zip((b"r", b"g", b"b"), colorants or (), strict=False):
        tags |= {prefix + b"XYZ": pack_xyz(colorant), prefix + b"TRC": identity}
    tags |= {} if colorants else {b"kTRC": identity}
    ends = np.cumsum([132 + 12 * len(tags), *map(len, tags.values())])
    space = b"RGB " if colorants else b"GRAY"
    header = struct.pack(">I4xI4s4s4s12x4s28x", ends[-1], 0x02100000, b"mntr", space, b"XYZ ", b"acsp")
    table = [struct.pack(">4sII", tag, start, len(tags[tag])) for tag, start in zip(tags, ends, strict=False)]
    return b"".join(
        [header, pack_xyz(D50)[8:], bytes(48), struct.pack(">I", len(tags)), *table, *tags.values()]
    )


def encode_srgb(linear):
    """The transfer function of IEC 61966-2-1, from [0, 1] to [0, 255]."""
    linear = np.clip(linear, 0, 1)
    return 255 * np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def encode_heic(image, **options):
    pillow_heif.from_pillow(image).save(file := io.BytesIO(), quality=-1, chroma=444, **options)
    return file.getvalue()


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "HEIC"])
def test_p3_profile_named_srgb_is_applied(mode):
    colour, profile = np.array([150, 90, 60]), make_linear_profile(P3_COLORANTS)
    image = Image.new("RGB", (16, 16), tuple(colour))
    if mode == "HEIC":
        data = encode_heic(image, icc_profile=profile)
    else:
        data = encode_image(image.convert(mode, palette=Image.Palette.ADAPTIVE), "PNG", icc_profile=profile)
    expected = encode_srgb(colour / 255 @ np.array(P3_COLORANTS) @ np.linalg.inv(SRGB_COLORANTS))
    assert np.abs(decode_pixels(data, 16) - expected).max() < 2


@pytest.mark.parametrize("mode", ["L", "LA", "I;16"])
@pytest.mark.parametrize("channels", [1, 3])
def test_grey_profile_is_applied(mode, channels):
    white = 65535 if mode == "I;16" else 255
    values = np.rint(np.geomspace(10, white, 64).reshape(8, 8))
    image = Image.fromarray(values.astype(np.min_scalar_type(white))).convert(mode)
    actual = np.atleast_3d(
        decode_pixels(encode_image(image, "PNG", icc_profile=make_linear_profile()), 8, channels=channels)
    )
    assert np.abs(actual - encode_srgb(values / white)[..., None]).max() < 2


def test_lab_profile_is_applied():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()
    data = encode_image(Image.fromarray(make_quadrants()).convert("LAB"), "TIFF", icc_profile=profile)
    srgb = ImageCms.createProfile("sRGB")
    expected = ImageCms.profileToProfile(
        Image.open(io.BytesIO(data)), io.BytesIO(profile), srgb, outputMode="RGB"
    )
    assert np.array_equal(decode_pixels(data, 32), expected)
    assert "ignored_profile" not in decode_square(data, 32)[1]


def test_true_srgb_profile_changes_no_pixel():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert np.array_equal(
        decode_pixels(encode_image(Image.fromarray(NOISE_PIXELS), "PNG", icc_profile=profile), 256),
        NOISE_PIXELS,
    )


@pytest.mark.parametrize("profile", [make_linear_profile(), make_linear_profile(P3_COLORANTS)[:140]])
def test_unusable_profile_is_ignored_and_counted(profile):
    image, flags = decode_square(encode_image(Image.fromarray(NOISE_PIXELS), "PNG", icc_profile=profile), 256)
    assert np.array_equal(image, NOISE_PIXELS) and flags == {"ignored_profile": 1}


@pytest.mark.parametrize(
    ("description", "is_unchanged"), [(b"Display P3", True), (b"P3 with sRGB curve", False)]
)
def test_fingerprint_of_files_changes_only_with_their_pixels(tmp_path, description, is_unchanged):
    data = encode_image(
        Image.fromarray(make_quadrants(8)), "PNG", icc_profile=make_linear_profile(P3_COLORANTS, description)
    )
    shape = "Shape(height=8, width=8, channels=3)"
    released = (
        f"(Recipe(preparation=Preparation(shape={shape}, crop='center', levels=None), encoding='png'), "
    )
    released_fingerprint = sha256(f"{released}{shape}, 2)".encode() + sha256(data).digest()).hexdigest()[:16]
    actual = open_images(str(write_files(tmp_path, {"a.png": data})), 8).fingerprint
    assert (actual == released_fingerprint) == is_unchanged


def make_dng(linear_rgb):
    """Return a Bayer-pattern DNG of `linear_rgb` in [0, 1], from a camera whose primaries are sRGB's."""
    rows, columns = np.indices(linear_rgb.shape[:2])
    mosaic = np.rint(65535 * linear_rgb[rows, columns, rows % 2 + columns % 2]).astype("<u2")
    xyz_to_srgb = [32406, -15372, -4986, -9689, 18758, 415, 557, -2040, 10570]
    arrays = {  # tag: (TIFF type, count, bytes)
        273: (4, 1, mosaic.tobytes()),
        50721: (10, 9, np.array([(value, 10000) for value in xyz_to_srgb], "<i4").tobytes()),
        50728: (5, 3, np.ones(6, "<u4").tobytes()),
    }
    integers = {
        256: mosaic.shape[1],
        257: len(mosaic),
        258: 16,
        259: 1,
        262: 32803,
        277: 1,
        279: mosaic.nbytes,
    }
    fields = {tag: (4, 1, value) for tag, value in integers.items()}
    fields |= {33421: (3, 2, 0x00020002), 33422: (1, 4, 0x02010100), 50706: (1, 4, 0x0401)}
    body = b""
    for tag, (tiff_type, count, data) in arrays.items():
        fields[tag], body = (tiff_type, count, 8 + len(body)), body + data
    directory = b"".join(struct.pack("<HHII", tag, *fields[tag]) for tag in sorted(fields))
    return (
        struct.pack("<4sI", b"II*\0", 8 + len(body))
        + body
        + struct.pack("<H", len(fields))
        + directory
        + bytes(4)
    )


def test_dng_is_developed_to_srgb():
    linear = np.array([[[1, 1, 1], [0.5, 0.1, 0.1]], [[0.1, 0.4, 0.1], [0.1, 0.1, 0.6]]])
    actual = decode_pixels(make_dng(linear.repeat(32, 0).repeat(32, 1)), 64)[16::32, 16::32]
    assert np.abs(actual - encode_srgb(linear)).max() < 4


@pytest.mark.parametrize("format", ["HEIC", "JXL", "JPEG in JXL"])
def test_phone_format_is_decoded_upright(format):
    (exif := Image.Exif())[0x0112] = 6
    rotated = Image.fromarray(np.rot90(make_quadrants()))
    if format == "HEIC":
        data = encode_heic(rotated, exif=exif.tobytes())
    elif format == "JXL":
        data = encode_image(Image.fromarray(make_quadrants()), "JXL", lossless=True)
    else:  # `rotated` as a JPEG, recompressed by libjxl; pillow_jxl's encoder corrupts such files
        data = Path(__file__).with_name("rotated-quadrants.jxl").read_bytes()
    assert np.abs(decode_pixels(data, 32) - make_quadrants()).max() <= 2


@pytest.mark.parametrize(
    ("name", "data", "module", "extra"),
    [
        ("a.HEIC", b"\0\0\0\x18ftypheic", "pillow_heif", "heic"),
        ("a.jxl", b"\xff\x0a", "pillow_jxl", "jxl"),
        ("a.dng", make_dng(np.ones((32, 32, 3))), "rawpy", "raw"),
    ],
    ids=["heic", "jxl", "raw"],
)
def test_missing_decoder_names_its_extra(tmp_path, monkeypatch, name, data, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=f"needs the extra `{extra}`. Run `pip install") as caught:
        write_shards(write_files(tmp_path / "source", {name: data}), tmp_path / "out", 16, workers=1)
    assert "Fix" not in str(caught.value) and "cannot be decoded" not in str(caught.value)
