"""Projection of images to latents, and sampling from the result."""

import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import RELEASED_DIRECTORY, invoke_cli, read_image
from PIL import Image

from wbgan_dist import Latents, UserError, load_generator, project
from wbgan_dist.sampling.targets import list_images, read_targets

EXPORT = RELEASED_DIRECTORY / "0.2.0/export"  # conditional, 48×32, with the classes `dark` and `light`


def compute_rms_error(actual, expected):
    return (actual.float() - expected).square().mean().sqrt()


@pytest.fixture(scope="module")
def latents():
    generator = load_generator(EXPORT)
    with torch.no_grad():  # as in a notebook's inference cell
        return project(
            generator, generator.images([0, 1], "light"), label="light", steps=200, extractor="pixels"
        )


def test_own_samples_are_reconstructed(latents):
    generator = load_generator(EXPORT)
    expected = generator.images([0, 1], "light")
    # The error of the targets' rounding to uint8 is 0.29.
    assert compute_rms_error(generator.images(latents), expected) < 0.5 < compute_rms_error(*expected) / 5
    assert torch.equal(generator.images(latents[1])[0], generator.interpolate(latents, frame_count=2)[1])


def test_latents_combine_with_seeds(latents, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    latents.save("latents.safetensors")
    generator, names = load_generator(EXPORT), ["light", "light", "dark"]
    options = "--latents=latents.safetensors", "--seeds=7"
    class_options = [f"--class={name}" for name in names]
    invoke_cli("sample", EXPORT, "frames.npz", "--interpolate", "--frames=6", *options, *class_options)
    frames = generator.interpolate([latents, 7], names, frame_count=6)
    with np.load("frames.npz") as arrays:
        assert np.array_equal(arrays["images"], frames.permute(0, 2, 3, 1))
    expected = torch.cat([generator.images(latents), generator.images(7, "dark")])
    assert (frames[::2].int() - expected).abs().max() <= 1

    invoke_cli("sample", EXPORT, "images", *options)
    paths = sorted(Path("images").glob("*.png"))
    assert [path.stem for path in paths] == ["latent-000000", "latent-000001", "seed-000007"]
    images = generator.images(["latents.safetensors", 7])
    assert np.array_equal(list(map(read_image, paths)), images.permute(0, 2, 3, 1))
    assert torch.equal(images[2:], generator.images(7))


def test_each_image_is_projected_into_its_class(tmp_path):
    invoke_cli("sample", EXPORT, images := tmp_path / "images", "--seeds=0-2")
    arguments = "project", EXPORT, images, f"--out={tmp_path / 'out'}", "--steps=2", "--extractor=pixels"
    with pytest.raises(UserError, match="one for each of the 3 images, got 2"):
        invoke_cli(*arguments, "--class=light", "--class=dark")
    invoke_cli(*arguments, "--class=light", "--class=light", "--class=dark")
    actual = Latents.load(tmp_path / "out/latents.safetensors")
    expected = project(EXPORT, images / "seed-000002.png", label="dark", steps=2, extractor="pixels")
    assert actual.labels.tolist() == [1, 1, 0] and actual.generator_checksum
    torch.testing.assert_close(actual[2].z, expected.z)


def test_command_writes_latents_that_sample_reproduces(feature_weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "dark", "light":  # the two files have the same name
        invoke_cli("sample", EXPORT, name, "--seeds=0", f"--class={name}")
    arguments = "project", EXPORT, "dark", "light/seed-000000.png", "--steps=6", "--batch-size=1"
    perceptual = "--extractor=timm:test_resnet.r160_in1k", f"--weights={feature_weights}"
    invoke_cli(*arguments, "--out=out", *perceptual)
    invoke_cli("sample", EXPORT, "again", "--latents=out/latents.safetensors")
    for row in 0, 1:
        reconstruction = Image.open(f"out/000{row}-seed-000000.png")
        assert reconstruction.tobytes() == Image.open(f"again/latent-00000{row}.png").tobytes()
    assert np.array_equal(
        np.array(Image.open("out/comparison.png"))[:, :48], Image.open("dark/seed-000000.png")
    )
    with pytest.raises(UserError, match="--overwrite"):
        invoke_cli(*arguments, "--out=out")
    pixels_only = project(EXPORT, ["dark", "light"], steps=6, batch_size=1, extractor="pixels")
    assert not torch.allclose(pixels_only.z, Latents.load("out/latents.safetensors").z)


def test_reported_psnr_is_that_of_the_median_error(tmp_path, monkeypatch):
    monkeypatch.setattr("wbgan_dist.workflows.project.log_info", (messages := []).append)
    for value in 0, 255:
        Image.new("RGB", (48, 32), (value, 0, 0)).save(tmp_path / f"{value}.png")
    invoke_cli("project", EXPORT, tmp_path, f"--out={tmp_path / 'out'}", "--steps=1", "--extractor=pixels")
    errors = [
        np.square(np.array(Image.open(path), float) - [int(path.stem[5:]), 0, 0]).mean()
        for path in tmp_path.glob("out/000*.png")
    ]
    assert messages[-1].endswith(f"PSNR: {10 * np.log10(255**2 / np.median(errors)):.1f} dB.")


def test_result_does_not_depend_on_batch():
    generator = load_generator(EXPORT).double()
    images = generator.images([0, 1, 2])
    together, alone = (
        project(generator, images, steps=6, batch_size=size, extractor="pixels") for size in (3, 1)
    )
    torch.testing.assert_close(together.z, alone.z)


def test_targets_are_cropped_like_training_images_from_any_type(tmp_path):
    generator = load_generator(EXPORT)
    pixels = np.random.default_rng(0).integers(0, 256, (32, 64, 3), np.uint8)
    Image.fromarray(pixels).save(path := tmp_path / "a.png")
    sources = [path, str(tmp_path), read_image(path), pixels, torch.from_numpy(pixels).permute(2, 0, 1)[None]]
    targets = read_targets(list_images(sources), generator).permute(0, 2, 3, 1)
    assert np.array_equal(targets, [pixels[:, 8:56]] * 5)
    generator.preprocessing |= {"crop": "pad", "background": "#000000"}
    assert not read_targets([path], generator)[:, :, :3].any()


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        ("missing.png", {}, "There is no missing.png"),
        (__file__, {}, "Cannot project"),
        ([], {}, "got none"),
        (torch.zeros(1, 3, 32, 48), {}, "must be uint8"),
        (3, {}, "must be paths"),
        (Image.new("L", (9, 9)), {"steps": 0}, "positive integer"),
        (Image.new("L", (9, 9)), {"extractor": "vgg"}, "timm:NAME or pixels"),
    ],
)
def test_invalid_argument_raises(images, options, message):
    with pytest.raises(UserError, match=message):
        project(EXPORT, images, **options)


@pytest.mark.parametrize(
    ("z", "message"),
    [(torch.full((2, 64), torch.nan), "NaN"), (torch.zeros(0, 64), "one row"), (torch.zeros(()), "one row")],
)
def test_corrupt_latents_file_is_rejected(tmp_path, z, message):
    Latents(z, torch.zeros(2, dtype=torch.long), torch.zeros(2, 1)).save(path := tmp_path / "z.safetensors")
    with pytest.raises(UserError, match=message):
        invoke_cli("sample", EXPORT, tmp_path / "walk.gif", "--interpolate", f"--latents={path}")


@pytest.mark.parametrize("mode", ["HSV", "YCbCr", "CMYK"])
def test_pil_target_keeps_its_colour_in_any_mode(mode):
    image = Image.new("RGB", (48, 32), (200, 40, 90)).convert(mode)
    assert read_targets([image], load_generator(EXPORT))[0, :, 0, 0].tolist() == pytest.approx(
        [200, 40, 90], abs=4
    )


def test_latents_of_other_generator_raise_or_warn(latents, tmp_path, capsys):
    generator = load_generator(EXPORT)
    with pytest.raises(UserError, match="Project the images with this generator"):
        generator.images(replace(latents, w_offsets=latents.w_offsets[:, 1:]))
    latents.save(path := tmp_path / "latents.safetensors")
    generator.images(str(path))
    assert "other weights" not in capsys.readouterr().err
    next(generator.parameters()).neg_()
    generator.images(path)
    assert "other weights" in capsys.readouterr().err


def test_documented_python_code_runs(tmp_path, monkeypatch):
    documentation = (Path(__file__).parents[2] / "docs/sampling.md").read_text()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("wbgan_dist.project", partial(project, steps=2, extractor="pixels"))
    shutil.copytree(EXPORT, "runs/cats")
    Image.new("RGB", (64, 64)).save("tom.jpg")
    exec(re.search(r"```python\n(.*?)```", documentation, re.S)[1], namespace := {})
    assert len(namespace["frames"]) == 120 and len(Latents.load("latents.safetensors")) == 3
