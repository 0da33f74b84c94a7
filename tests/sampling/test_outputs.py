"""The files that `wbgan sample` writes: labelled sets, arrays and animations."""

import json
import shutil
import sys
from dataclasses import replace
from urllib.parse import unquote

import av
import numpy as np
import pytest
import torch
from commands import RELEASED_DIRECTORY, evaluate_as_json, invoke_cli, read_image, run_wbgan
from PIL import Image, ImageSequence
from torchvision.datasets import ImageFolder
from typer.testing import CliRunner

from wbgan_dist import UserError, load_generator
from wbgan_dist.checkpoint.networks import find_generators, write_generator
from wbgan_dist.checkpoint.records import read_status, write_status
from wbgan_dist.cli import app
from wbgan_dist.config.shape import Shape
from wbgan_dist.data.dataset import open_dataset
from wbgan_dist.models import build_networks
from wbgan_dist.models.sampler import Sampler
from wbgan_dist.sampling import formats, writer
from wbgan_dist.system.images import make_labeled_grid

EXPORT = RELEASED_DIRECTORY / "0.2.0/export"  # conditional, with the classes `dark` and `light`


def write_export(path, class_names):
    """Write an untrained generator of 16 px."""
    (stored,), classes = find_generators(EXPORT), dict.fromkeys(class_names, 1)
    model = stored.model.model_copy(update={"resolution": 16, "conditional": bool(classes)})
    sampler = Sampler(build_networks(model, len(classes))[0], model, classes)
    write_generator(replace(stored, path=path, model=model, classes=classes), sampler)
    return path


def shard_images(source, output_directory, *options):
    """Return the class name that `wbgan shard` gives each image, keyed by its pixels."""
    invoke_cli("shard", source, output_directory, "--size=16", *options)
    names = json.loads((output_directory / "index.json").read_text())["classes"]
    dataset = open_dataset(str(output_directory), None)
    images, labels = dataset.read(np.arange(len(dataset)))
    return {image.tobytes(): names[label] for image, label in zip(images, labels, strict=True)}


def generate_labelled_images(export, seeds_by_class):
    generator = load_generator(export)
    return {
        image.permute(1, 2, 0).numpy().tobytes(): name
        for name, seeds in seeds_by_class.items()
        for image in generator.images(seeds, name)
    }


def test_per_class_set_reads_back_with_same_class_names(tmp_path):
    plain_names = ["Cat", "cat", "St. Bernard", "train", "test", "50%", "=1+1", "猫", "a.zip", "NA"]
    names = [*plain_names, "a/b", "a%2Fb", "../up", "..", ".hidden", "metadata.jsonl", "c\\d", "N/A"]
    export = write_export(tmp_path / "g.safetensors", names)
    invoke_cli("sample", export, tmp_path / "set", "--per-class=2")
    expected = generate_labelled_images(export, {name: [2 * i, 2 * i + 1] for i, name in enumerate(names)})
    assert len(expected) == 2 * len(names)

    dataset = ImageFolder(tmp_path / "set")
    assert set(plain_names) < set(dataset.classes)
    assert {image.tobytes(): unquote(dataset.classes[label]) for image, label in dataset} == expected
    assert shard_images(tmp_path / "set", tmp_path / "shards") == expected
    invoke_cli("sample", export, tmp_path / "set.npz", "--per-class=2")
    assert shard_images(tmp_path / "set.npz", tmp_path / "arrays") == expected
    for name in "set", "set.npz":
        (result,) = evaluate_as_json(
            tmp_path / name, f"--real={tmp_path / 'shards'}", "--extractor=pixels", "--metrics=intra_fid"
        )
        distances = {name: entry["fid"] for name, entry in result["per_class"].items()}
        assert distances == pytest.approx(dict.fromkeys(names, 0), abs=1e-4)


def test_labels_of_seeds_accumulate_and_follow_overwrites(tmp_path):
    export = write_export(tmp_path / "g.safetensors", ["a", "b" * 300])
    invoke_cli("sample", export, tmp_path / "set", "--seeds=0-3", "--class=a")
    invoke_cli("sample", export, tmp_path / "set", "--seeds=3-4", f"--class={'b' * 300}", "--overwrite")
    invoke_cli("sample", export, tmp_path / "set", "--per-class=5", f"--class={'b' * 300}")
    expected = generate_labelled_images(export, {"a": "0-2", "b" * 300: "3-9"})
    assert shard_images(tmp_path / "set", tmp_path / "shards") == expected


def test_error_for_existing_seed_suggests_next_range(tmp_path):
    invoke_cli("sample", EXPORT, tmp_path, "--seeds=0-1,7")
    with pytest.raises(UserError, match=r"seed-000001\.png exists already.*--seeds 8-10"):
        invoke_cli("sample", EXPORT, tmp_path, "--seeds=1-3")


def test_samples_of_earlier_commands_are_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "log_info", (messages := []).append)
    invoke_cli("sample", EXPORT, tmp_path, "--per-class=3")
    invoke_cli("sample", EXPORT, tmp_path, "--per-class=2", "--overwrite")
    notes = [message for message in messages if "also has" in message]
    assert notes == [f"{tmp_path} also has 3 samples from earlier commands."]  # seeds 2, 4 and 5


@pytest.mark.parametrize(
    ("output", "message"),
    [("file", "is a file"), ("file/grid.png", "is a file"), ("walk.mp4", "is a directory")],
)
def test_output_path_of_wrong_type_is_rejected(tmp_path, output, message):
    (tmp_path / "file").touch()
    (tmp_path / "walk.mp4").mkdir()
    with pytest.raises(UserError, match=message):
        invoke_cli("sample", EXPORT, tmp_path / output, "--overwrite")


@pytest.mark.parametrize(("suffix", "max_side"), formats.MAX_SIDES.items())
def test_image_side_is_limited_by_its_format(tmp_path, suffix, max_side):
    formats.write_image(Image.new("RGB", (1, max_side)), tmp_path / f"strip{suffix}")
    with pytest.raises(UserError, match="px per side"):
        formats.write_image(Image.new("RGB", (1, max_side + 1)), tmp_path / f"strip{suffix}")


def test_npz_holds_images_and_labels_in_seed_order(tmp_path):
    invoke_cli("sample", EXPORT, tmp_path / "samples.npz", "--seeds=200,0-99")
    generator = load_generator(EXPORT)
    with np.load(tmp_path / "samples.npz") as arrays:
        assert np.array_equal(arrays["images"], generator.images("200,0-99").permute(0, 2, 3, 1))
        assert np.array_equal(arrays["labels"], generator.inputs("200,0-99")[1])


def test_interpolation_passes_through_seeds_without_jumps_between_classes():
    generator, seeds = load_generator(EXPORT), [0, 1, 2, 3]
    assert len(generator.inputs(seeds)[1].unique()) == 2
    frames = generator.interpolate(seeds, truncation_psi=0.8, frame_count=160).float()
    assert (frames[::40] - generator.images(seeds, truncation_psi=0.8)).abs().max() <= 1
    steps = (frames - frames.roll(1, 0)).abs().mean((1, 2, 3))  # includes the step that closes the loop
    assert steps.max() < 3 * steps.mean()


@pytest.mark.parametrize("name", ["walk.mp4", "a:b.MOV", "walk.webm"])
def test_video_has_requested_frames_and_rate(tmp_path, name):
    invoke_cli("sample", EXPORT, tmp_path / name, "--seeds=0,5", "--frames=10", "--fps=12.5")
    with (tmp_path / name).open("rb") as file, av.open(file) as video:
        frames = list(video.decode())
    assert [frame.time for frame in frames] == pytest.approx([index / 12.5 for index in range(10)])
    actual = torch.tensor(np.stack([frame.to_image().convert("L") for frame in frames])).float()
    images = load_generator(EXPORT).interpolate([0, 5], frame_count=10).float()
    luma = (images * torch.tensor([0.299, 0.587, 0.114])[:, None, None]).sum(1)
    assert (actual - luma).abs().mean() < 5


def test_video_of_odd_size_is_rescaled(tmp_path):
    frames = torch.zeros(2, 3, 15, 21, dtype=torch.uint8)
    formats.write_video([frames], tmp_path / "walk.mp4", Shape(15, 21), fps=20)
    with av.open(tmp_path / "walk.mp4") as video:
        assert [(frame.height, frame.width) for frame in video.decode()] == [(16, 22)] * 2


def test_gif_is_the_only_output_and_has_requested_duration(tmp_path):
    invoke_cli("sample", EXPORT, tmp_path / "walk.gif", "--interpolate", "--frames=15", "--fps=30")
    assert [path.name for path in tmp_path.iterdir()] == ["walk.gif"]
    durations = [
        frame.info["duration"] for frame in ImageSequence.Iterator(read_image(tmp_path / "walk.gif"))
    ]
    assert (len(durations), sum(durations)) == (15, 500)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("walk.avi --interpolate", r"Cannot write a \.avi file"),
        ("samples.npy", r"Cannot write a \.npy file"),
        ("walk.mp4", r"wbgan-dist\[video\]"),
        ("walk.mp4 --seeds=3", "from two to"),
        ("walk.mp4 --fps=0", "--fps must be from"),
        ("walk --interpolate --fps=60", "at most 50"),
        ("walk.gif --interpolate --frames=900000", "the limit is"),
        ("grid.png --truncation-psi=1e39", "within ±100"),
        ("grid.png --frames=9", "need an animation"),
        ("set --per-class=2 --seeds=1", "mutually exclusive"),
        ("set --per-class=9000000", "the limit is"),
        ("set --latents=missing.safetensors", "Cannot read latents"),
    ],
)
def test_invalid_request_writes_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(UserError, match=message):
        invoke_cli("sample", EXPORT, *arguments.split())
    assert not list(tmp_path.iterdir())


def test_show_seeds_captions_each_image_with_its_class_and_seed(tmp_path):
    invoke_cli("sample", EXPORT, tmp_path / "grid.png", "--seeds=21,3", "--show-seeds", "--trunc=0.5")
    images = load_generator(EXPORT).images([21, 3], truncation_psi=0.5).permute(0, 2, 3, 1).numpy()
    labels = load_generator(EXPORT).sample_labels([21, 3]).tolist()
    class_grid = np.array(make_labeled_grid(images, labels, ["dark", "light"]))
    seed_captions = np.array(make_labeled_grid(images, [0, 1], ["21", "3"]))[32:]
    assert np.array_equal(read_image(tmp_path / "grid.png"), np.concatenate([class_grid, seed_captions]))
    with pytest.raises(UserError, match="needs a grid of seeds"):
        invoke_cli("sample", EXPORT, tmp_path / "images", "--show-seeds")


@pytest.mark.parametrize("seeds", ["7", "7-8"])
def test_grid_of_one_class_has_no_captions(tmp_path, seeds):
    invoke_cli("sample", EXPORT, tmp_path / "image.png", f"--seeds={seeds}", "--class=dark")
    expected = np.hstack(load_generator(EXPORT).images(seeds, "dark").permute(0, 2, 3, 1).numpy())
    assert np.array_equal(read_image(tmp_path / "image.png"), expected)


@pytest.mark.parametrize(
    ("arguments", "option"),
    [
        ("sample run out --seeds 1 --seeds=2", "--seeds"),
        ("eval run --real a --metrics fid --metrics kid", "--metrics"),
        ("eval run --real a --real b", "--real"),
    ],
)
def test_repeated_option_that_looks_cumulative_is_rejected(arguments, option):
    result = CliRunner().invoke(app, arguments.split())
    assert result.exit_code == 2 and f"Give {option} once, not 2 times" in result.output


def test_still_gif_suggests_interpolate(tmp_path):
    assert "add --interpolate" in run_wbgan("sample", EXPORT, tmp_path / "a.gif", "--seeds=3,8").stderr


def test_repeated_class_interpolates_between_classes(tmp_path):
    options = "--seeds=3,3", "--class=dark", "--class=light"
    invoke_cli("sample", EXPORT, tmp_path / "frames.npz", "--interpolate", "--frames=4", *options)
    generator = load_generator(EXPORT)
    frames = generator.interpolate("3,3", ["dark", "light"], frame_count=4)
    with np.load(tmp_path / "frames.npz") as arrays:
        assert np.array_equal(arrays["images"], frames.permute(0, 2, 3, 1))
    expected = torch.cat([generator.images([3], name) for name in ("dark", "light")])
    assert not torch.equal(*expected)
    assert (frames[::2].int() - expected).abs().max() <= 1
    with pytest.raises(UserError, match="one for each of the 3 images, got 2"):
        generator.interpolate("0-2", ["dark", "light"])
    with pytest.raises(UserError, match="only in an interpolation"):
        invoke_cli("sample", EXPORT, tmp_path / "grid.png", *options)


def test_webp_animation_keeps_transparency_and_gif_says_that_it_does_not(tmp_path, capsys):
    frames = torch.randint(
        1, 256, (3, 4, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    formats.write_animation(frames.split(2), tmp_path / "loop.webp", 20)
    with Image.open(tmp_path / "loop.webp") as image:
        decoded = [np.array(frame) for frame in ImageSequence.Iterator(image)]
    assert np.array_equal(decoded, frames.permute(0, 2, 3, 1)) and not capsys.readouterr().err
    formats.write_animation(frames.split(2), tmp_path / "loop.gif", 20)
    assert capsys.readouterr().err.count("Transparency is grey") == 1

    invoke_cli("sample", EXPORT, tmp_path / "walk.webp", "--interpolate", "--seeds=1,2", "--frames=4")
    with Image.open(tmp_path / "walk.webp") as image:
        assert image.n_frames == 4


def test_run_without_checkpoints_gives_its_newest_evaluated_generator(tmp_path):
    run = shutil.copytree(RELEASED_DIRECTORY / "0.2.0/wbgan", tmp_path / "run")
    expected = load_generator(run, step=6).images(range(2))
    shutil.rmtree(run / "checkpoints")
    assert torch.equal(load_generator(run).images(range(2)), expected)


def test_step_is_reported_if_it_is_not_the_last(tmp_path, capsys):
    run = shutil.copytree(RELEASED_DIRECTORY / "0.2.0/wbgan", tmp_path / "run")
    shutil.rmtree(run / "checkpoints")
    write_status(run, read_status(run).model_copy(update={"step": 6}))
    load_generator(run)
    write_status(run, read_status(run).model_copy(update={"step": 8}))
    load_generator(run, step=6)
    assert capsys.readouterr().err.strip() == "Using step 6, the newest saved step."
    load_generator(run)
    assert "reached step 8" in " ".join(capsys.readouterr().err.split())
