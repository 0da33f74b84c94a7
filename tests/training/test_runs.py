"""End-to-end training runs, and the commands that read them."""

import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import compute_relative_error
from commands import invoke_cli, read_image, run_wbgan
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from wbgan_dist import load_generator
from wbgan_dist.checkpoint.networks import find_generators
from wbgan_dist.checkpoint.records import is_evaluation, read_metrics
from wbgan_dist.checkpoint.serialization import get_checkpoint_directory, list_parts, read_checkpoint
from wbgan_dist.config.schema import ModelConfig
from wbgan_dist.models import build_networks
from wbgan_dist.system.errors import UserError

TEST_DIRECTORY = Path(__file__).parent
TINY_OVERRIDES = (
    "model.width=2 train.batch_size=16 train.steps=4 log.every=2 eval.every=0 eval.samples=50 log.trackers=[]"
)


def run_tiny_training(shards, run, settings="", **options):
    return run_wbgan(
        "train",
        "demo",
        f"data.path={shards}",
        f"run.dir={run}",
        *f"{TINY_OVERRIDES} {settings}".split(),
        **options,
    )


def read_pixels(path):
    return torch.from_numpy(np.array(Image.open(path))).permute(2, 0, 1)


@pytest.fixture(scope="module")
def run(shards, tmp_path_factory):
    """A conditional BigGAN that has learnt that one class is dark and the other light."""
    directory = tmp_path_factory.mktemp("run")
    settings = "model.arch=biggan model.width=4 model.conditional=true loss.penalty=gpreal train.lr=4e-3"
    settings += " train.steps=80 log.every=20 eval.every=40 log.trackers=tensorboard,wandb"
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    (directory / "stderr.txt").write_text(run_tiny_training(shards, directory, settings, env=offline).stderr)
    return directory


def test_run_writes_metrics_tracker_events_and_plain_log(run):
    records = read_metrics(run)
    training_records = [record for record in records if not is_evaluation(record)]
    assert [(record["step"], record["images"]) for record in training_records] == [
        (step, 16 * step) for step in (20, 40, 60, 80)
    ]
    for record in training_records:
        excess = record["critic_loss"] - (record["penalty"] - record["wasserstein"])  # of W over its bound
        assert excess > 0 if record["clipped"] else abs(excess) < 1e-4
        assert min(record["bound"], record["sinkhorn"], record["images_per_second"]) > 0
    scores = {
        (record["step"], record["generator"]): record["fid"] for record in records if is_evaluation(record)
    }
    assert list(scores) == [(step, variant) for step in (0, 40, 80) for variant in ("plain", "ema")]
    assert scores[80, "ema"] < scores[0, "ema"] / 5

    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("train/bound")] == pytest.approx(
        [record["bound"] for record in training_records]
    )
    assert b"train/wasserstein" in next(run.glob("wandb/offline-*/*.wandb")).read_bytes()
    stderr = (run / "stderr.txt").read_text()
    assert "step 80/80  W " in stderr
    assert "\x1b" not in stderr
    assert "\r" not in stderr


def test_conditional_run_generates_requested_class(run, tmp_path):
    for label in ("dark", "light"):
        invoke_cli("sample", run, tmp_path / label, "--seeds=0-15", f"--class={label}")
        assert all(
            (read_pixels(path).float().mean() > 127) == (label == "light")
            for path in (tmp_path / label).glob("*.png")
        )
    assert load_generator(run).inputs(range(3000))[1].float().mean() == pytest.approx(1 / 3, abs=0.03)
    with pytest.raises(UserError, match="Did you mean light"):
        invoke_cli("sample", run, tmp_path, "--class=lihgt")


def test_seed_gives_same_image_in_any_batch_and_in_grid(run, tmp_path):
    invoke_cli("sample", run, tmp_path / "single", "--seeds=7")
    invoke_cli("sample", run, tmp_path / "many", "--seeds", "300, 5 - 9")
    invoke_cli("sample", run, tmp_path / "grid.png")
    image = read_pixels(tmp_path / "single" / "seed-000007.png")
    assert torch.equal(image, read_pixels(tmp_path / "many" / "seed-000007.png"))
    assert torch.equal(image, load_generator(run).images([1000, 7])[1])
    assert torch.equal(image, read_pixels(tmp_path / "grid.png")[:, :32, 7 * 32 : 8 * 32])
    with pytest.raises(UserError, match="--overwrite"):
        invoke_cli("sample", run, tmp_path / "single", "--seeds=6-7")
    assert len(list((tmp_path / "single").glob("*.png"))) == 1


def test_training_grid_has_a_row_per_class_and_reaches_the_trackers(run):
    generator, grid = load_generator(run), read_pixels(run / "samples/step-00000080.png")
    expected = torch.cat(
        [torch.cat(list(generator.images(range(8), name)), 2) for name in ("dark", "light")], 1
    )
    assert compute_relative_error(grid[..., -8 * 32 :].float(), expected.float()) < 0.01
    events = EventAccumulator(str(run / "tensorboard"), {"images": 0}).Reload().Images("samples/ema")
    assert [event.step for event in events] == [0, 1, 2, 4, 8, 16, 32, 64, 80]
    assert torch.equal(read_pixels(io.BytesIO(events[-1].encoded_image_string)), grid)
    assert len(list(run.glob("wandb/offline-*/files/media/images/**/*.png"))) == len(events)


def test_interpolation_endpoints_match_seeds(run, tmp_path):
    invoke_cli("sample", run, tmp_path, "--interpolate", "--seeds=3,9", "--class=dark")
    strip, endpoints = (
        read_pixels(tmp_path / "interpolation.png").int(),
        load_generator(run).images([3, 9], "dark").int(),
    )
    assert strip.shape == (3, 32, 9 * 32)
    assert (torch.stack([strip[..., :32], strip[..., -32:]]) - endpoints).abs().max() <= 1
    assert read_image(tmp_path / "interpolation.gif").n_frames > 9


def test_truncation_bounds_latents_and_preserves_order(run):
    generator = load_generator(run)
    untruncated, truncated = (
        generator.inputs(range(64), truncation=limit)[0].flatten() for limit in (None, 0.5)
    )
    assert 0.49 < truncated.abs().max() <= 0.5
    assert (truncated[untruncated.argsort()].diff() >= 0).all()


def test_calibrated_batch_norm_matches_large_batch(run):
    generator = load_generator(run)
    inputs = generator.inputs(range(512))
    assert (generator(*inputs) - generator.train()(*inputs)).abs().mean() < 0.05


STANDALONE_SCRIPT = """
import sys, torch
sys.modules["wbgan_dist"] = None
z, labels, expected = torch.load(sys.argv[2])
program = torch.export.load(sys.argv[1]).module()
torch.testing.assert_close(program(z, labels), expected, atol=1e-4, rtol=0)
assert "cpu" not in program.code
assert program.to("meta")(z.to("meta"), labels.to("meta")).shape == expected.shape
"""


def test_exports_match_run_with_and_without_this_package(run, tmp_path):
    invoke_cli("export", run, tmp_path)
    generator = load_generator(run)
    assert torch.equal(load_generator(tmp_path).images([4]), generator.images([4]))
    with pytest.raises(UserError, match="only the EMA"):
        load_generator(tmp_path, ema=False)
    inputs = generator.inputs(range(5))
    torch.save([*inputs, generator(*inputs)], tmp_path / "expected")
    subprocess.run(
        [sys.executable, "-c", STANDALONE_SCRIPT, tmp_path / "generator.pt2", tmp_path / "expected"],
        check=True,
    )

    corrupt_bytes = bytearray((tmp_path / "generator.safetensors").read_bytes())
    corrupt_bytes[-9] ^= 1
    (tmp_path / "generator.safetensors").write_bytes(corrupt_bytes)
    with pytest.raises(UserError, match="is corrupt"):
        load_generator(tmp_path / "generator.safetensors")


def test_run_directory_is_rejected_as_real_images(run, shards):
    assert "Swap the two" in run_wbgan("eval", shards, "--real", run, "--extractor=pixels", fails=True).stderr


def test_snapshots_reproduce_logged_fid_without_checkpoints(run, shards, tmp_path):
    shutil.copytree(run / "generators", tmp_path / "generators")
    shutil.copy(run / "metrics.jsonl", tmp_path)
    options = ["--extractor=pixels", "--samples=50", "--all", "--generator=both", "--json"]
    actual = map(json.loads, invoke_cli("eval", tmp_path, "--real", shards, *options).splitlines())
    expected = {
        (record["step"], record["generator"]): record["fid"]
        for record in read_metrics(run)
        if is_evaluation(record)
    }
    assert {(record["step"], record["generator"]): record["fid"] for record in actual} == pytest.approx(
        expected, rel=1e-3
    )


def test_evaluation_and_sampling_do_not_change_training_state(shards, tmp_path):
    run_tiny_training(shards, tmp_path / "on", "model.arch=biggan eval.every=2 log.samples_every=1")
    run_tiny_training(shards, tmp_path / "off", "model.arch=biggan log.samples_every=0")
    for part in list_parts(get_checkpoint_directory(tmp_path / "on", 4)):
        on, off = (
            get_checkpoint_directory(tmp_path / name, 4) / f"{part}.safetensors" for name in ("on", "off")
        )
        assert on.read_bytes() == off.read_bytes()


def test_two_processes_match_one_and_geomloss_matches_native_solver(shards, tmp_path):
    run_tiny_training(shards, tmp_path / "one", "train.precision=fp64 eval.every=4")
    stderr = run_tiny_training(
        shards, tmp_path / "two", "train.precision=fp64 eval.every=4", processes=2, new_interpreter=True
    ).stderr
    run_tiny_training(
        shards, tmp_path / "geomloss", "train.precision=fp64 sinkhorn.solver=geomloss", processes=2
    )
    one, two, geomloss = (read_metrics(tmp_path / name) for name in ("one", "two", "geomloss"))
    assert stderr.count("Finished at step 4") == 1
    terms = ["wasserstein", "bound", "penalty", "critic_loss", "generator_loss", "sinkhorn"]
    for actual, expected in zip(two, one, strict=True):
        for key in ["fid"] if is_evaluation(actual) else terms:
            assert actual[key] == pytest.approx(expected[key], rel=1e-6)
    for actual, expected in zip(
        geomloss, (record for record in two if not is_evaluation(record)), strict=True
    ):
        assert [actual[key] for key in terms] == pytest.approx([expected[key] for key in terms], rel=1e-2)
        assert actual["bound"] != expected["bound"]


def test_indivisible_batch_size_is_rejected(shards, tmp_path):
    stderr = run_tiny_training(
        shards, tmp_path / "run", "train.batch_size=15", processes=2, fails=True
    ).stderr
    assert stderr.count("Error: train.batch_size=15 is the global batch") == 1
    assert not (tmp_path / "run").exists()


def test_plugins_train_resume_and_sample_but_require_trust(shards, tmp_path):
    shutil.copy(TEST_DIRECTORY / "own_variants.py", tmp_path / "mine.py")
    overrides = "model.arch=mine:mlp loss.penalty=mine:gpfake loss.bound=mine:mean_gap"
    for name, steps in (("uninterrupted", 4), ("resumed", 2), ("resumed", 4)):
        run_tiny_training(shards, name, f"{overrides} train.steps={steps}", cwd=tmp_path)
    uninterrupted, resumed = (
        read_checkpoint(get_checkpoint_directory(tmp_path / name, 4)) for name in ("uninterrupted", "resumed")
    )
    torch.testing.assert_close(resumed.parts, uninterrupted.parts, rtol=0, atol=0)

    with pytest.raises(UserError, match="--trust"):
        find_generators(tmp_path / "resumed")
    run_wbgan("sample", "resumed", "grid.png", "--trust", cwd=tmp_path)
    assert torch.equal(
        read_pixels(tmp_path / "grid.png"), read_pixels(tmp_path / "uninterrupted/samples/step-00000004.png")
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [("stock_norm", "one process's images"), ("dropout", "random numbers"), ("absent", "cannot be imported")],
)
def test_invalid_plugin_architecture_is_rejected(name, message):
    with pytest.raises(UserError, match=message):
        build_networks(ModelConfig(arch=f"own_variants:{name}", resolution=32), 0)


def test_bench_times_optimized_and_baseline_steps():
    overrides = ["model.width=2", "train.batch_size=4", "train.compile=false"]
    result = json.loads(invoke_cli("bench", "demo", *overrides, "--rounds=1", "--json"))
    optimized, baseline = result["steps"]["wbgan"], result["steps"]["plain fp32"]
    assert result["speedup"] == baseline["ms"] / optimized["ms"]
    assert min(result["flop_per_step"], optimized["peak_gib"], baseline["peak_gib"]) > 0
