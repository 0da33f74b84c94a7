"""End-to-end runs with non-default data and objectives, from the shards to the export."""

import json

import numpy as np
import pytest
import torch
from cases import SCHEDULED_OVERRIDES
from commands import RELEASED_DIRECTORY, read_image, run_wbgan, train_demo
from PIL import Image

from wbgan_dist import load_critic, load_generator
from wbgan_dist.checkpoint.records import read_evaluations
from wbgan_dist.checkpoint.serialization import get_checkpoint_directory, read_checkpoint
from wbgan_dist.config.presets import load_config
from wbgan_dist.data.dataset import open_dataset
from wbgan_dist.evaluation.extractors import has_feature_leakage

TINY_OVERRIDES = (
    "model.width=2 train.batch_size=8 train.steps=2 log.trackers= eval.at_start=false eval.samples=8"
)


def test_greyscale_rectangular_images_train_evaluate_and_export(tmp_path):
    rng, image_directory = np.random.default_rng(0), tmp_path / "images"
    for index in range(16):
        (image_directory / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 256, (40, 70), np.uint8)
        Image.fromarray(pixels).save(image_directory / "ab"[index % 2] / f"{index}.png")
    run_wbgan(
        "shard",
        image_directory,
        tmp_path / "s",
        "--size=64x32",
        "--channels=1",
        "--crop=pad",
        "--labels=folders",
    )
    train_demo(
        TINY_OVERRIDES,
        f"data.path={tmp_path}/s run.dir={tmp_path}/run model.arch=r3gan model.resolution=64x32 "
        "model.channels=1 model.conditional=true train.augment=color,translation,cutout",
    )
    result = run_wbgan(
        "eval", "run", "--real", image_directory, "--extractor=pixels", "--samples=8", "--json", cwd=tmp_path
    )
    assert json.loads(result.stdout)["fid"] == pytest.approx(
        read_evaluations(tmp_path / "run")[-1]["fid"], 0.02
    )
    run_wbgan("export", "run", "out", cwd=tmp_path)
    run_wbgan("sample", "out", "walk.png", "--interpolate", "--seeds=0,1", cwd=tmp_path)
    walk, grid = (read_image(tmp_path / name) for name in ("walk.png", "run/samples/step-00000002.png"))
    assert (walk.mode, walk.size) == ("L", (9 * 64, 32))
    assert (grid.mode, grid.width // 64, grid.height) == ("L", 8, 2 * 32)
    inputs = torch.randn(3, 64), torch.tensor([0, 1, 1])
    images = torch.export.load(tmp_path / "out/generator.pt2").module()(*inputs)
    assert images.shape == (3, 1, 32, 64)
    torch.testing.assert_close(images, load_generator(tmp_path / "run")(*inputs))


def test_logged_critic_gap_matches_loaded_critic(shards, tmp_path):
    options = ["--size=48x32", "--channels=1", "--crop=pad", "--labels=folders", "--holdout=20"]
    run_wbgan("shard", shards.parent / "images", tmp_path / "s", *options)
    train_demo(
        TINY_OVERRIDES,
        f"data.path={tmp_path}/s data.validation={tmp_path}/s/holdout run.dir={tmp_path}/run "
        "model.arch=wbgan model.whiten=true model.resolution=48x32 model.channels=1 model.conditional=true",
    )
    critic, scores = load_critic(tmp_path / "run"), []
    for images in (open_dataset(str(tmp_path / name), None) for name in ("s", "s/holdout")):
        pixels, labels = map(torch.tensor, images.read(np.arange(len(images))))
        scores.append(critic(pixels.movedim(3, 1), labels))
    training_scores, held_out_scores = scores
    expected = (training_scores.mean() - held_out_scores.mean()) / (
        (training_scores.var() + held_out_scores.var()) / 2
    ).sqrt()
    assert read_evaluations(tmp_path / "run")[-1]["critic_gap"] == pytest.approx(float(expected), abs=1e-4)


def test_resume_is_exact_with_schedule_lazy_penalty_and_controller(shards, tmp_path):
    settings = f"{SCHEDULED_OVERRIDES} data.path={shards} eval.every=0 log.every=4"
    train_demo(TINY_OVERRIDES, f"{settings} run.dir={tmp_path}/uninterrupted train.steps=7")
    for steps in (3, 7):
        train_demo(TINY_OVERRIDES, f"{settings} run.dir={tmp_path}/resumed train.steps={steps}")
    uninterrupted, resumed = (
        read_checkpoint(get_checkpoint_directory(tmp_path / name, 7)).parts
        for name in ("uninterrupted", "resumed")
    )
    assert uninterrupted["controller"]["weight"] != 0.3
    torch.testing.assert_close(resumed, uninterrupted, rtol=0, atol=0)


def test_feature_leakage_is_reported_for_run_snapshot_and_fine_tuned_run(
    shards, tmp_path, feature_weights, capfd
):
    network = "timm:test_resnet.r160_in1k@32"
    overrides = f"data.path={shards} eval.extractor={network} eval.weights={feature_weights}"
    train_demo(
        TINY_OVERRIDES,
        f"{overrides} run.dir={tmp_path}/a sinkhorn.features={network} sinkhorn.weights={feature_weights}",
    )
    train_demo(TINY_OVERRIDES, f"{overrides} run.dir={tmp_path}/b run.init_from={tmp_path}/a")
    assert all(record["related"] for name in "ab" for record in read_evaluations(tmp_path / name))
    assert capfd.readouterr().err.count("biased:") == 2
    (snapshot,) = tmp_path.glob("b/generators/*-ema.safetensors")
    arguments = [
        "eval",
        snapshot,
        "--real",
        shards,
        "--samples=8",
        f"--extractor={network}",
        "--weights",
        feature_weights,
    ]
    assert "biased:" in run_wbgan(*arguments).stdout


def test_feature_leakage_persists_after_resume_without_features(shards, tmp_path, feature_weights):
    network = "timm:test_resnet.r160_in1k@32"
    overrides = (
        f"data.path={shards} run.dir={tmp_path} eval.extractor={network} eval.weights={feature_weights}"
    )
    train_demo(
        TINY_OVERRIDES,
        f"{overrides} sinkhorn.features={network} sinkhorn.weights={feature_weights} eval.every=0",
    )
    train_demo(
        TINY_OVERRIDES,
        f"{overrides} train.steps=3 eval.every=3 run.allow_changes=sinkhorn.features,loss.generator_weight",
    )
    assert [record["related"] for record in read_evaluations(tmp_path)] == [True, True]


@pytest.mark.parametrize(
    ("extractor", "training_features", "expected"),
    [
        ("inception-tf", ["timm:resnet18.a1_in1k"], True),
        ("dinov2", ["timm:resnet18.a1_in1k"], False),
        ("dinov2-small", ["timm:vit_base_patch14_dinov2.lvd142m@518"], True),
        ("inception-tv", [], False),
    ],
)
def test_feature_leakage_depends_on_network_family(extractor, training_features, expected):
    assert has_feature_leakage(extractor, training_features) == expected


def test_init_from_loads_released_run(tmp_path):
    released = load_config(str(RELEASED_DIRECTORY / "dcgan/config.yaml"))
    paths = (
        f"data.path={RELEASED_DIRECTORY}/shards run.dir={tmp_path} run.init_from={RELEASED_DIRECTORY}/dcgan"
    )
    train_demo(TINY_OVERRIDES, f"{paths} model.width={released.model.width} eval.every=0")
    actual, expected = (
        read_checkpoint(get_checkpoint_directory(*location), ["critic"]).parts
        for location in [(tmp_path, 0), (RELEASED_DIRECTORY / "dcgan", 3)]
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
