"""`train.minutes` determines a step count, which a resume preserves and `train.steps` reproduces."""

import itertools
import json
import re

import pytest
from cases import RESNET_OVERRIDES
from commands import run_wbgan

import wbgan_dist
from wbgan_dist.checkpoint.records import read_metrics, read_status, write_status
from wbgan_dist.checkpoint.serialization import list_checkpoints
from wbgan_dist.reporting.status import print_status
from wbgan_dist.system.run_layout import MANIFEST_FILE

# The first step is not timed, so a quarter of the 30 s has passed after 9 steps and 8 s.
STEP_COUNT = round(30 * 9 / 8)
SETTINGS = (
    f"{RESNET_OVERRIDES} model.resolution=16 train.batch_size=4 "
    "log.trackers= eval.samples=8 eval.at_start=false"
)


@pytest.fixture
def train_with_fake_clock(shards, tmp_path, monkeypatch):
    """Train with a clock that advances by one second per reading, which is about once per step."""
    clock = itertools.count()
    monkeypatch.setattr(
        "wbgan_dist.training.callbacks.time", type("Clock", (), {"perf_counter": clock.__next__})
    )

    def train_and_read_manifest(name, overrides):
        settings = dict(override.split("=") for override in f"{SETTINGS} {overrides}".split())
        wbgan_dist.train("demo", settings | {"data.path": shards, "run.dir": tmp_path / name})
        return read_last_manifest(tmp_path / name)

    return train_and_read_manifest


def read_last_manifest(run_directory):
    *_, directory = list_checkpoints(run_directory).values()
    return json.loads((directory / MANIFEST_FILE).read_text())


def test_timed_run_is_evaluated_at_end_and_reproduced_by_its_step_count(train_with_fake_clock, tmp_path):
    timed = train_with_fake_clock("timed", "train.minutes=0.5")
    assert timed["step"] == timed["total_steps"] == STEP_COUNT
    assert read_metrics(tmp_path / "timed")[-1]["fid"] > 0
    assert (tmp_path / f"timed/samples/step-{STEP_COUNT:08d}.png").exists()
    assert train_with_fake_clock("repeated", f"train.steps={STEP_COUNT}")["sha256"] == timed["sha256"]


def test_progress_shows_budget_until_step_count_is_fixed(train_with_fake_clock, tmp_path, capsys):
    train_with_fake_clock("run", "train.minutes=0.5 log.every=1 eval.every=0")
    provisional, fixed = capsys.readouterr().err.split("is train.steps=")
    assert re.search(r"^step 1  W .* 0:00:30 left", provisional, re.MULTILINE)
    assert not re.search(r"step \d+/", provisional)
    assert set(re.findall(r"step \d+/(\d+)", fixed)) == {fixed.partition(".")[0]}


def test_status_has_budget_and_no_total_until_step_count_is_fixed(train_with_fake_clock, tmp_path, capsys):
    train_with_fake_clock("run", "train.minutes=1000 run.minutes=1e-9 eval.every=0")
    status = read_status(tmp_path / "run")
    write_status(
        tmp_path / "run", status.model_copy(update={"state": "running", "reason": None, "budget_seconds": 90})
    )
    capsys.readouterr()
    print_status([tmp_path / "run"], as_json=True)
    (progress,) = json.loads(capsys.readouterr().out)
    assert (progress["steps"], progress["seconds_left"]) == (None, 90)


def test_resume_keeps_the_step_count_and_more_minutes_extend_the_run(train_with_fake_clock):
    expected = train_with_fake_clock("run", "train.minutes=0.5 checkpoint.every=20")
    # Logging reads the clock, so the resumed steps appear slower.
    resumed = train_with_fake_clock("run", "train.minutes=0.5 run.resume_step=20 log.every=1")
    assert (resumed["step"], resumed["sha256"]) == (STEP_COUNT, expected["sha256"])
    assert train_with_fake_clock("run", "train.minutes=2")["step"] == round(
        STEP_COUNT * 120 / resumed["seconds"]
    )


def test_ranks_agree_on_the_step_count(shards, tmp_path):
    settings = [*SETTINGS.split(), f"data.path={shards}", f"run.dir={tmp_path}", "train.minutes=0.02"]
    result = run_wbgan("train", "demo", *settings, processes=2)
    (announced,) = re.findall(r"is train.steps=(\d+)", result.stderr)
    assert read_last_manifest(tmp_path)["step"] == int(announced)
