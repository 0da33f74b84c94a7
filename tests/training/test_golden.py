"""Training reproduces the loss curves and the EMA of earlier releases."""

import json

import pytest
import torch
from commands import RELEASED_DIRECTORY, train_in_process

from wbgan_dist.checkpoint.records import read_metrics
from wbgan_dist.checkpoint.serialization import list_checkpoints, read_checkpoint

CURVES = json.loads((RELEASED_DIRECTORY / "curves.json").read_text())
BASE_OVERRIDES = (
    "model.resolution=32 model.width=2 train.batch_size=8 train.steps=8 train.precision=fp64 train.lr=2e-3 "
    "train.eps=1e-2 log.every=2 log.early_steps=0 log.samples_every=0 log.trackers= eval.every=0"
)


@pytest.fixture
def train_golden(tmp_path, monkeypatch):
    # BigGAN's orthogonal initialization uses QR, whose float32 rounding varies between torch versions.

    qr = torch.linalg.qr
    monkeypatch.setattr("torch.linalg.qr", lambda matrix: [factor.float() for factor in qr(matrix.double())])

    def train_preset(settings):
        preset, *overrides = settings.split()
        paths = [f"data.path={RELEASED_DIRECTORY}/shards", f"run.dir={tmp_path}"]
        train_in_process(preset, *BASE_OVERRIDES.split(), *overrides, *paths)
        return tmp_path

    return train_preset


@pytest.mark.parametrize("settings", CURVES)
def test_loss_curves_match_release(train_golden, settings):
    records = read_metrics(train_golden(settings))
    for term, expected in CURVES[settings].items():
        for record, value in zip(records, expected, strict=True):
            assert record[term] == (value and pytest.approx(value, rel=1e-3, abs=1e-4)), term


def test_ema_half_life_ramps_up_to_ema_images(train_golden):
    run_directory = train_golden(
        "celeba64 train.ema_images=12 train.steps=20 checkpoint.every=1 checkpoint.keep=21"
    )
    checkpoints = [read_checkpoint(path).parts for path in list_checkpoints(run_directory).values()]
    weights, emas = (
        [checkpoint[name]["head.weight"] for checkpoint in checkpoints] for name in ("generator", "average")
    )
    for step, half_life in {1: 0.1, 5: 0.5, 10: 1, 15: 1.5, 20: 1.5}.items():  # in steps of 8 images
        decay = (emas[step] - weights[step]).norm() / (emas[step - 1] - weights[step]).norm()
        torch.testing.assert_close(decay.item() ** half_life, 0.5, rtol=1e-4, atol=0)
