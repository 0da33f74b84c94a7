"""What a user sees of a run: its grids, its banner and its warnings, and the time that monitoring takes."""

import copy
import itertools
import re
import shlex
import shutil
import signal
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from commands import run_wbgan, train_demo, train_in_process

from wbgan_dist import load_generator
from wbgan_dist.checkpoint.records import parse_step_from_name, read_evaluations, read_metrics, read_status
from wbgan_dist.checkpoint.serialization import list_checkpoints
from wbgan_dist.config.presets import load_config
from wbgan_dist.config.schema import ModelConfig
from wbgan_dist.data_tools.shard import write_shards
from wbgan_dist.models.sampler import Sampler
from wbgan_dist.step.training_step import TrainingStep
from wbgan_dist.system.errors import UserError
from wbgan_dist.training import callbacks, grids
from wbgan_dist.training.grids import GridLayout

TINY_OVERRIDES = "model.width=2 train.batch_size=4 log.trackers= eval.every=0"


@pytest.fixture
def settings(shards, tmp_path):
    return f"{TINY_OVERRIDES} data.path={shards} run.dir={tmp_path}"


def list_grid_steps(run):
    return sorted(map(parse_step_from_name, run.glob("samples/step-*.png")))


def signal_in_step(monkeypatch, step, signal_number):
    def step_then_signal(*arguments):
        take_step(*arguments)
        if next(steps) == step:
            signal.raise_signal(signal_number)

    take_step, steps = TrainingStep.step, itertools.count(1)
    monkeypatch.setattr(TrainingStep, "step", step_then_signal)


def use_clock_of_one_second_per_reading(monkeypatch):
    monkeypatch.setattr(callbacks, "time", SimpleNamespace(perf_counter=itertools.count().__next__))


@pytest.mark.parametrize(("interval", "expected"), [(6, [0, 1, 2, 4, 6, 12, 13]), (0, [])])
def test_grid_intervals_double_up_to_samples_every(settings, tmp_path, interval, expected):
    train_demo(settings, f"train.steps=13 log.samples_every={interval}")
    assert list_grid_steps(tmp_path) == expected


@pytest.mark.parametrize("stop_step", [3, 4])
def test_stop_grid_follows_the_checkpoint_and_the_status(settings, tmp_path, monkeypatch, stop_step):
    def record_then_render(*arguments):
        observed.append((max(list_checkpoints(tmp_path)), read_status(tmp_path).state))
        return render(*arguments)

    render, observed = GridLayout.render, []
    monkeypatch.setattr(GridLayout, "render", record_then_render)
    signal_in_step(monkeypatch, stop_step, signal.SIGTERM)
    train_demo(settings)
    assert list_grid_steps(tmp_path) == [0, 1, 2, stop_step]
    assert observed == [(0, "running")] * 3 + [(stop_step, "stopped")]


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_slow_stop_grid_is_left_to_the_next_start_unless_interrupted(
    settings, tmp_path, monkeypatch, signal_number
):
    monkeypatch.setattr(callbacks, "MAX_STOP_GRID_SECONDS", 0)
    signal_in_step(monkeypatch, 3, signal_number)
    train_demo(settings)
    assert (3 in list_grid_steps(tmp_path)) == (signal_number == signal.SIGINT)
    train_demo(settings, "train.steps=4")
    assert list_grid_steps(tmp_path) == [0, 1, 2, 3, 4]


class LabelGenerator(torch.nn.Linear):
    """Returns a flat image whose red and green values encode the label, and whose blue value is 7."""

    latents = 1

    def forward(self, z, labels):
        colours = torch.stack([labels // 256, labels % 256, torch.full_like(labels, 7)], 1)
        return (colours / 127.5 - 1)[..., None, None].expand(-1, -1, 128, 128)


@pytest.mark.parametrize("class_count", [3, 1000, 3000])
def test_class_grid_has_bounded_size_and_includes_the_rarest_class(class_count):
    classes = {f"name {label} " * 9: 1 if label == 1 else 1000 for label in range(class_count)}
    sampler = Sampler(LabelGenerator(1, 1), ModelConfig(), classes)
    grid = GridLayout.from_shape(sampler.model.shape, class_count).render(sampler)
    pixels = np.asarray(grid)[::16, ::16].reshape(-1, 3).astype(int)
    labels = {256 * red + green for red, green, blue in pixels if blue == 7 and not red == green == blue}
    assert 1 in labels and len(labels) == min(class_count, grids.MAX_CLASS_ROWS)
    assert max(grid.size) <= 4096


def test_banner_names_what_could_waste_a_run(settings, capsys):
    overrides = "model.resolution=16 model.channels=1 loss.adversarial=hinge run.minutes=5 train.steps=1"
    train_in_process("baselines/shallow32", *settings.split(), *overrides.split())
    banner = capsys.readouterr().err
    for expected in (
        "stops after 5 minutes",
        "96 images, downscaled from 32 px, converted to grey, mirrored",
        "2 classes of 32 to 64 images; the networks ignore them",
        "the preset's loss.bound=all-pairs, loss.clip_target=0.2,",
    ):
        assert expected in banner
    assert (
        train_in_process("baselines/shallow32", *settings.split(), *overrides.split(), "train.steps=2").step
        == 2
    )


def test_balanced_run_trains_on_equal_classes_and_keeps_the_data_frequencies(
    settings, tmp_path, monkeypatch, capsys
):
    def record_then_step(training_step, batch):
        labels.extend(batch.labels.flatten().tolist())
        take_step(training_step, batch)

    take_step, labels = TrainingStep.step, []
    monkeypatch.setattr(TrainingStep, "step", record_then_step)
    overrides = (
        "model.arch=biggan model.conditional=true train.batch_size=24 train.steps=4 log.samples_every=0"
    )
    train_demo(
        settings, overrides, "data.balance_classes=true eval.every=4 eval.at_start=false eval.samples=8"
    )
    assert np.bincount(labels).tolist() == [48, 48]
    generator = load_generator(tmp_path)
    assert generator.classes == {"dark": 64, "light": 32}
    # Batch norm must be calibrated on the training batches' class frequencies, in the trainer too.
    expected = copy.deepcopy(generator)
    expected.classes = {"dark": 1, "light": 1}
    expected_state = expected.calibrate(is_ema=False).state_dict()
    for sampler in (generator, load_generator(tmp_path / "generators/step-00000004-ema.safetensors")):
        torch.testing.assert_close(sampler.state_dict(), expected_state, rtol=0, atol=1e-6)
    assert not re.search("ignore|downscaled|grey|Disabled|stops after", capsys.readouterr().err)
    with pytest.raises(UserError, match="balance_classes was True"):
        train_demo(settings, overrides, "data.balance_classes=false")


def test_balancing_needs_labels(shards, settings, tmp_path):
    write_shards(shards.parent / "images", tmp_path / "unlabelled", 32, workers=1)
    with pytest.raises(UserError, match="balance_classes needs labels"):
        train_demo(settings, f"data.path={tmp_path}/unlabelled data.balance_classes=true")


@pytest.mark.parametrize("step_count", [80_000, 200_000])
def test_cpu_run_of_days_suggests_a_command_that_works(settings, tmp_path, monkeypatch, capsys, step_count):
    use_clock_of_one_second_per_reading(monkeypatch)
    signal_in_step(monkeypatch, 13, signal.SIGTERM)
    train_demo(settings, f"train.steps={step_count} log.samples_every=0")
    commands = re.findall(r"about 2\.3 days.*`wbgan train (.*)`", capsys.readouterr().err)
    assert len(commands) == (step_count == 200_000)
    for command in commands:
        overrides = f"run.dir={tmp_path}/small", "train.steps=1", "log.samples_every=0"
        assert train_in_process(*shlex.split(command), *overrides).state == "finished"


@pytest.mark.parametrize("minutes", [20, 20_000])
def test_timed_run_checks_disk_space_once_its_speed_is_known(
    settings, tmp_path, monkeypatch, capsys, minutes
):
    usage = shutil.disk_usage(tmp_path)._replace(free=20_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    use_clock_of_one_second_per_reading(monkeypatch)
    signal_in_step(monkeypatch, 13, signal.SIGTERM)
    train_demo(settings, f"train.minutes={minutes}")
    assert capsys.readouterr().err.count("Free disk space") == (minutes == 20_000)


def test_plain_generator_can_be_scored_only_at_the_end(settings, tmp_path):
    train_demo(settings, "train.steps=2 eval.every=1 eval.at_start=false eval.samples=8 eval.plain=final")
    scored = [(record["step"], record["generator"]) for record in read_evaluations(tmp_path)]
    assert scored == [(1, "ema"), (2, "plain"), (2, "ema")]
    assert len(list(tmp_path.glob("generators/*"))) == 4


def test_recommended_schedule_spends_under_five_percent_on_monitoring():
    """Assumes 8 ms per step, 8 s per 50,000 images scored, 0.5 s per checkpoint and 0.2 s per grid."""
    config = load_config("wbgan64")
    steps = range(config.train.compute_total_steps(50_000) + 1)

    def select_due(interval):
        return {step for step in steps[1:] if callbacks.is_due(step, interval, steps[-1])}

    evaluated = select_due(config.eval.every)
    pass_count = (
        len(evaluated) + (1 if config.eval.plain == "final" else len(evaluated)) + 1
    )  # with the reals
    early_count = sum(grids.is_early_grid_step(step, config.log.samples_every) for step in steps)
    seconds = 8 * pass_count + 0.5 * len(evaluated | select_due(config.checkpoint.every))
    seconds += 0.2 * (early_count + len(select_due(config.log.samples_every)))
    assert config.eval.samples == 50_000 and seconds < 0.05 * (seconds + 0.008 * steps[-1])


def test_two_balanced_processes_match_one(settings, tmp_path):
    overrides = f"{settings} data.balance_classes=true train.steps=3 log.every=1 train.precision=fp64"
    train_demo(overrides, f"run.dir={tmp_path}/one")
    run_wbgan("train", "demo", *overrides.split(), f"run.dir={tmp_path}/two", processes=2)
    one, two = ([record["real_score"] for record in read_metrics(tmp_path / name)] for name in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-6) and list_grid_steps(tmp_path / "two") == [0, 1, 2, 3]
