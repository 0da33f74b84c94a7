"""`wbgan doctor`, and the preflight checks that it shares with `wbgan train`."""

import shutil
from types import SimpleNamespace

import pytest
from jobs import make_tiny_arguments, run_failing_job, run_job

from wbgan_dist.config.presets import load_config
from wbgan_dist.data.dataset import open_dataset
from wbgan_dist.step.training_step import TrainingStep
from wbgan_dist.system.errors import UserError
from wbgan_dist.workflows import doctor


def test_doctor_without_preset_checks_devices_and_links():
    output = run_job("doctor", processes=2)
    assert "2 × CPU" in output and "all-reduce" in output and "Steps" not in output


def test_doctor_runs_all_checks_and_writes_nothing(shards, tmp_path):
    run = tmp_path / "run"
    output = run_job(
        "doctor", *make_tiny_arguments(shards, run, "eval.every=2", "train.backend=zero1"), processes=2
    )
    checks = [line.split()[1] for line in output.splitlines() if line.startswith("ok")]
    assert checks == ["Devices", "Links", "Data", "Agreement", "Run", "Extractor", "Disk", "Steps", "Cache"]
    assert "a process peaks at" in output and "4 steps and 3 evaluations, which take" in output
    assert not run.exists()

    run_job("train", *make_tiny_arguments(shards, run, "checkpoint.every=2"))
    (run / "checkpoints/step-00000004/critic.safetensors").unlink()
    modification_times = {path: path.stat().st_mtime_ns for path in (run, *run.rglob("*"))}
    output = run_job("doctor", *make_tiny_arguments(shards, run))
    assert "is corrupt" in output and "resumes at step 2" in output
    assert {path: path.stat().st_mtime_ns for path in (run, *run.rglob("*"))} == modification_times


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("loss.penalty=none", "1,000"), ("loss.penalty_every=1", "3,000"), ("loss.penalty_every=8", "1,250")],
)
def test_step_time_averages_lazy_penalty_interval_and_excludes_compilation(
    shards, tmp_path, monkeypatch, capsys, setting, expected
):
    durations, seen_variants = [], set()

    def take_fake_step(training_step, batch):
        durations.append((3 if batch.penalize else 1) + 60 * (batch.penalize not in seen_variants))
        seen_variants.add(batch.penalize)

    monkeypatch.setattr(TrainingStep, "step", take_fake_step)
    monkeypatch.setattr(doctor, "time", SimpleNamespace(perf_counter=lambda: sum(durations)))
    preset, *settings = make_tiny_arguments(shards, tmp_path, setting)
    doctor.run_doctor(load_config(preset, settings))
    assert f" {expected} ms each" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["doctor", "train"])
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.lr=0.00{rank}1"], "train.lr is 0.0001 on process 0 and 0.0011 on process 1"),
        (["train.batch_size=25"], "2 processes do not divide it"),
        (["train.stpes=3"], "Did you mean train.steps?"),
        (
            ["eval.every=2", "eval.extractor=dinov2", "eval.weights=absent.safetensors"],
            "absent.safetensors",
        ),
        (["run.dir=/dev/null/run"], "Cannot write in /dev/null"),
    ],
)
def test_user_error_is_reported_once(shards, tmp_path, command, overrides, message):
    assert message in run_failing_job(
        command, *make_tiny_arguments(shards, tmp_path, *overrides), processes=2
    )
    assert not (tmp_path / "checkpoints").exists()


def test_doctor_detects_node_with_missing_or_different_shards(shards, tmp_path):
    shutil.copytree(shards, tmp_path / "0")
    arguments = "doctor", *make_tiny_arguments(tmp_path / "{rank}", tmp_path / "run")
    assert str(tmp_path / "1") in run_failing_job(*arguments, processes=2, nodes=True)
    run_job("shard", shards.parent / "images/dark", tmp_path / "1", "--size=32")
    assert "the data's fingerprint" in run_failing_job(*arguments, processes=2, nodes=True)


def test_nodes_with_different_held_out_shards_are_rejected(shards, tmp_path):
    images = shards.parent / "images"
    run_job("shard", images / "dark", tmp_path / "data", "--size=32")
    run_job("shard", images / "light", tmp_path / "light", "--size=32", "--shard-size=16")
    held_out = f"data.validation={tmp_path}/light/shard-00000{{rank}}.tar"
    output = run_failing_job(
        "doctor", *make_tiny_arguments(tmp_path / "data", tmp_path / "run", held_out), processes=2
    )
    assert "disagree on data.validation" in output


def test_cache_disk_smaller_than_one_epoch_is_rejected(shards, tmp_path, monkeypatch):
    monkeypatch.setenv("WBGAN_CACHE", str(tmp_path))
    dataset = open_dataset(str(shards), 32)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=96 * 32 * 32 * 3 - 1))
    with pytest.raises(UserError, match="Set WBGAN_CACHE"):
        doctor._check_cache(dataset)
    dataset.read([0])
    assert "decoded shards need" in doctor._check_cache(dataset)
