"""Backgrounds, RGBA and pixel art, from a source to shards, batches and scores."""

import json

import numpy as np
import pytest
import torch
from commands import invoke_cli
from PIL import Image
from streams import encode_image, encode_pixels, make_tar, read_shard_pixels, write_files

import wbgan_dist
from wbgan_dist.checkpoint.networks import find_generators
from wbgan_dist.config.shape import Shape
from wbgan_dist.data.dataset import open_dataset
from wbgan_dist.data.index import read_index
from wbgan_dist.data_tools.images import (
    PreprocessingOverrides,
    open_images,
    prepare_images,
    read_preprocessing_config,
)
from wbgan_dist.sampling.export import export_generator
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.images import remove_alpha
from wbgan_dist.system.pixels import convert_to_rgb

pytestmark = pytest.mark.usefixtures("cache")


def make_icon(colour, width=16):
    """An opaque square of `colour`, surrounded by transparent pixels that hide green."""
    pixels = np.full((16, width, 4), (0, 255, 0, 0), np.uint8)
    pixels[4:12, 2:6] = (*colour, 255)
    return pixels


def make_sprite(seed):
    palette = np.array([[0, 0, 0, 0], [250, 40, 40, 255], [30, 60, 200, 128], [255, 255, 255, 255]], np.uint8)
    return palette[np.random.default_rng(seed).integers(0, 4, (16, 16))]


def read_first_image(images):
    return images.read(np.arange(1))[0][0]


WHITE_ICONS = {f"{index}.png": encode_pixels(make_icon((255, 255, 252 + index))) for index in range(3)}


@pytest.mark.parametrize(
    ("background", "expected"),
    [
        (None, [255] * 3),
        ("navy", [0, 0, 128]),
        ("#102030", [16, 32, 48]),
        ("102030", [16, 32, 48]),
        ("1, 2,3", [1, 2, 3]),
    ],
)
def test_background_fills_padding_and_transparency(shard, background, expected):
    files = {"a.png": encode_pixels(make_icon((200, 0, 0), width=8)), "notes.txt": b""}
    (image,) = read_shard_pixels(shard(files, 16, crop="pad", background=background))
    assert image[0, 0].tolist() == image[0, 8].tolist() == expected
    assert image[8, 8].tolist() == [200, 0, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"background": "#11223344"}, "not an opaque colour"),
        ({"background": "300,0,0"}, "not an opaque colour"),
        ({"background": "black", "channels": 4}, "Remove --background"),
        ({"encoding": "jpeg", "channels": 4}, "no alpha"),
        ({"resample": "neares"}, "Did you mean nearest"),
    ],
)
def test_invalid_option_is_rejected(shard, options, message):
    with pytest.raises(UserError, match=message):
        shard(WHITE_ICONS, **options)


def test_blanked_icons_are_rejected_until_background_differs(shard, tmp_path):
    with pytest.raises(UserError, match=r"blank.*--background.*--channels 4"):
        shard(WHITE_ICONS, 16)
    with pytest.raises(UserError, match=r"3 of 3 .* blank.*--background"):
        open_images(str(tmp_path / "source"), 16)
    assert (
        read_shard_pixels(shard(WHITE_ICONS, 16, background="black"))[:, [0, 8], 4, 0].tolist()
        == [[0, 255]] * 3
    )


def test_external_shards_of_white_icons_train_only_with_alpha(tmp_path):
    path = str(write_files(tmp_path / "tars", {"a.tar": make_tar(WHITE_ICONS)}))
    with pytest.raises(UserError, match=r"blank.*model\.channels=4"):
        open_dataset(path, 16)
    assert read_first_image(open_dataset(path, Shape(16, 16, 4)))[[0, 8], 4, 3].tolist() == [0, 255]


@pytest.mark.parametrize("encoding", ["png", "npy"])
def test_rgba_pixel_art_survives_enlarging_and_shrinking(shard, encoding):
    sprite = make_sprite(0)
    output_directory = shard(
        {"a.png": encode_pixels(sprite), "b.txt": b""}, 32, channels=4, resample="nearest", encoding=encoding
    )
    assert read_index(str(output_directory)).version == 3
    assert np.array_equal(
        read_first_image(open_dataset(str(output_directory), None)), sprite.repeat(2, 0).repeat(2, 1)
    )
    assert np.array_equal(read_first_image(open_dataset(str(output_directory), Shape(16, 16, 4))), sprite)
    with pytest.raises(UserError, match=r"in RGBA.*model\.channels=4"):
        open_dataset(str(output_directory), 32)


@pytest.mark.parametrize("size", [16, 11])
def test_hidden_colours_reach_no_rgba_pixel(shard, size):
    files = {"a.png": encode_pixels(make_icon((200, 0, 0), width=8)), "notes.txt": b""}
    (image,) = read_shard_pixels(shard(files, size, channels=4, crop="pad"))
    assert image[..., 0].any() and not image[..., 1].any() and not image[:, 0].any()


def test_real_files_are_prepared_like_the_training_shards(shard, tmp_path):
    files = {"a.png": encode_pixels(make_sprite(0)[:, :8]), "notes.txt": b""}
    output_directory, source = (
        shard(files, 32, crop="pad", background="teal", resample="nearest"),
        str(tmp_path / "source"),
    )
    preprocessing = read_preprocessing_config(str(output_directory))
    images, _ = prepare_images(source, PreprocessingOverrides(32), preprocessing)
    assert np.array_equal(read_first_image(images), read_shard_pixels(output_directory)[0])
    assert (
        images.fingerprint
        != prepare_images(source, PreprocessingOverrides(32, background="red"), preprocessing)[0].fingerprint
    )
    shard(files, 32, crop="pad", resample="nearest")
    with pytest.raises(UserError, match="made with --background '#ffffff'"):
        prepare_images(str(output_directory), PreprocessingOverrides(32), preprocessing)
    prepare_images(str(output_directory), PreprocessingOverrides(32, background="white"), preprocessing)


def test_recipe_of_release_0_2_0_keeps_black_padding(shard, tmp_path):
    output_directory = shard(
        {"a.png": encode_pixels(make_icon((200, 0, 0), width=8)), "notes.txt": b""}, 16, crop="pad"
    )
    index = json.loads((output_directory / "index.json").read_text())
    del index["preprocessing"]["background"], index["preprocessing"]["resample"]
    (output_directory / "index.json").write_text(json.dumps(index))
    images, _ = prepare_images(
        str(tmp_path / "source"), PreprocessingOverrides(16), read_preprocessing_config(str(output_directory))
    )
    assert read_first_image(images)[0, [0, 8], 0].tolist() == [0, 255]


def test_summary_counts_what_decoding_drops(shard, capsys):
    first, *rest = (Image.new("L", (16, 16), 50 * index) for index in range(4))
    files = {
        f"a{suffix}.{suffix}": encode_image(first, suffix, save_all=True, append_images=rest)
        for suffix in ("gif", "tiff")
    }
    shard(files | {"wide.png": encode_pixels(make_icon((200, 0, 0), width=20))}, 16, channels=1)
    summary = capsys.readouterr().err
    for line in ("pages after the first: 6", "Cropped: 1", "--channels 4` keeps it): 1"):
        assert line in summary
    assert "Warning" not in summary


def test_untrainable_size_is_reported_and_never_recommended(shard, capsys):
    output_directory = shard({"a.png": 1, "b.png": 2}, 12)
    assert capsys.readouterr().err.startswith("Warning: Training cannot use these shards")
    with pytest.raises(UserError, match=r"again with --size 32\.$"):
        open_dataset(str(output_directory), 32)


def test_extractors_see_rgba_over_grey_as_pillow_composites_it():
    sprite = make_sprite(0)
    expected = Image.alpha_composite(
        Image.new("RGBA", (16, 16), (128, 128, 128, 255)), Image.fromarray(sprite)
    )
    actual = convert_to_rgb(torch.from_numpy(sprite).permute(2, 0, 1)[None])[0].permute(1, 2, 0)
    assert np.array_equal(actual, expected.convert("RGB"))
    assert np.array_equal(remove_alpha(Image.fromarray(sprite)), actual)


def test_rgba_sprites_reach_an_export_with_alpha(shard, tmp_path):
    files = {f"{index}.png": encode_pixels(make_sprite(index)) for index in range(8)}
    settings = {"data.path": str(shard(files, 16, channels=4)), "run.dir": str(tmp_path / "run")}
    settings |= {"model.resolution": 16, "model.channels": 4, "model.width": 4, "train.batch_size": 8}
    run = wbgan_dist.train("wbgan32", settings | {"train.steps": 1, "eval.every": 0, "log.trackers": []})
    export_generator(find_generators(run.dir)[0], tmp_path / "export", overwrite=False)
    for name, mode in (("grid.png", "RGBA"), ("grid.jpg", "RGB")):
        invoke_cli("sample", tmp_path / "export", tmp_path / name, "--seeds=0")
        with Image.open(tmp_path / name) as image:
            assert (image.mode, image.size) == (mode, (16, 16))
    result = wbgan_dist.evaluate(tmp_path / "export", tmp_path / "source", extractor="pixels", samples=8)
    assert result["channels"] == 4 and result["fid"] > 0
