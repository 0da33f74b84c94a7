"""Resuming: after kills, from corrupt checkpoints, with changed settings and across nodes."""

import json
import random
import resource
import shutil
import signal
import time

import pytest
import torch
from jobs import (
    UNLIMITED_STEPS,
    Job,
    compute_state_difference,
    get_last_step,
    get_status,
    list_logged_steps,
    list_saved_steps,
    make_tiny_arguments,
    read_files,
    read_records,
    read_state,
    run_failing_job,
    run_job,
)

from wbgan_dist.checkpoint import serialization
from wbgan_dist.checkpoint.serialization import (
    CHECKPOINT_FORMAT,
    get_checkpoint_directory,
    read_checkpoint,
    write_checkpoint,
)


@pytest.fixture(scope="module")
def reference_run(shards, tmp_path_factory):
    """An uninterrupted run of four steps, with a checkpoint of each."""
    run = tmp_path_factory.mktemp("reference")
    run_job("train", *make_tiny_arguments(shards, run, "checkpoint.every=1", "checkpoint.keep=5"))
    return run


@pytest.fixture
def run(reference_run, tmp_path):
    return shutil.copytree(reference_run, tmp_path / "run")


def remove_checkpoints_after(run, step):
    """Simulate a job that was killed before any later save."""
    for later_step in list_saved_steps(run):
        if later_step > step:
            shutil.rmtree(get_checkpoint_directory(run, later_step))


def corrupt_checkpoint(run, step, name="critic.safetensors"):
    path = get_checkpoint_directory(run, step) / name
    path.write_bytes(path.read_bytes()[:-3] + b"bad")


def read_untimed_records(run):
    return [
        {key: value for key, value in record.items() if not key.endswith(("second", "seconds"))}
        for record in read_records(run)
    ]


def test_killed_run_resumes_bitwise_with_moved_data(shards, reference_run, run, tmp_path):
    remove_checkpoints_after(run, 2)
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 5, "ima')
    run_job(
        "train", *make_tiny_arguments(shutil.copytree(shards, tmp_path / "moved"), run, "log.samples_every=2")
    )

    assert compute_state_difference(read_state(run, 4), read_state(reference_run, 4)) == 0
    assert read_untimed_records(run) == read_untimed_records(reference_run)
    assert get_status(run)["state"] == "finished"
    assert (run / "samples/step-00000002.png").exists()  # rewritten on resume
    first, second = read_records(run, "starts.jsonl")
    assert (first["step"], second["step"], second["devices"]) == (0, 2, ["CPU"])
    assert torch.__version__.startswith(second["versions"]["torch"])


def test_resume_across_process_counts_and_backends_matches_baseline(shards, tmp_path):
    """Each stage's step is compared with a DDP baseline from the same checkpoint."""
    run = tmp_path / "run"
    run_job("train", *make_tiny_arguments(shards, run, "train.steps=2"), processes=2)
    stages = [(1, "ddp"), (4, "ddp"), (3, "ddp"), (2, "zero1"), (3, "zero2"), (1, "zero1"), (2, "ddp")]
    for step, (processes, backend) in enumerate(stages, 3):
        baseline = shutil.copytree(run, tmp_path / f"baseline-{step}")
        run_job(
            "train",
            *make_tiny_arguments(shards, baseline, f"train.steps={step}"),
            processes=2 if step == 3 else 1,
        )
        run_job(
            "train",
            *make_tiny_arguments(shards, run, f"train.steps={step}", f"train.backend={backend}"),
            processes=processes,
        )
        assert compute_state_difference(read_state(run, step), read_state(baseline, step)) < 1e-5
        assert read_records(run)[-1]["critic_loss"] == pytest.approx(
            read_records(baseline)[-1]["critic_loss"], rel=1e-5
        )
    assert list_logged_steps(run) == list(range(1, step + 1))


@pytest.mark.parametrize("name", ["critic.safetensors", "manifest.json"])
def test_corrupt_checkpoint_falls_back_to_previous_one(shards, reference_run, run, name):
    corrupt_checkpoint(run, 4, name)
    output = run_job("train", *make_tiny_arguments(shards, run))
    assert "step-00000004 is corrupt" in output and "resumes from step 3" in output
    assert len(list(run.glob("checkpoints/damaged-step-00000004-*"))) == 1
    assert compute_state_difference(read_state(run, 4), read_state(reference_run, 4)) == 0


def test_empty_manifest_is_named_in_error(shards, run):
    for manifest in run.glob("checkpoints/*/manifest.json"):
        manifest.write_text("")
    assert "manifest.json is not valid JSON" in run_failing_job("train", *make_tiny_arguments(shards, run))


def test_run_without_valid_checkpoint_is_rejected(shards, run):
    for step in (1, 2, 3, 4):
        corrupt_checkpoint(run, step)
    expected_files = read_files(run)
    assert "never restarts implicitly" in run_failing_job("train", *make_tiny_arguments(shards, run))
    assert read_files(run) == expected_files
    shutil.rmtree(run / "checkpoints")
    assert "no checkpoint" in run_failing_job("train", *make_tiny_arguments(shards, run))


def test_restarted_elastic_job_without_run_is_rejected(shards, tmp_path):
    assert "finds no run" in run_failing_job(
        "train", *make_tiny_arguments(shards, tmp_path), env={"TORCHELASTIC_RESTART_COUNT": 1}
    )


def test_job_stops_in_its_directory_when_link_is_changed_to_a_copy(shards, tmp_path):
    original, copy, link = tmp_path / "original", tmp_path / "copy", tmp_path / "link"
    link.symlink_to(original)
    arguments = make_tiny_arguments(shards, link, UNLIMITED_STEPS)
    assert "which does not exist" in " ".join(run_failing_job("train", *arguments).split())
    original.mkdir()
    with Job("train", *arguments) as job:
        job.wait_until(lambda: list_logged_steps(original))
        copy.mkdir()
        shutil.copy(next(original.glob(".job-*")), copy)
        (tmp_path / "new-link").symlink_to(copy)
        (tmp_path / "new-link").replace(link)
        job.wait_for_exit()
    assert get_status(original)["state"] == "stopped"
    assert list_logged_steps(original)[-1] == get_last_step(original) > 0


def test_requeued_job_starts_its_run_only_once(shards, tmp_path):
    arguments, env = make_tiny_arguments(shards, tmp_path / "run"), {"SLURM_JOB_ID": 7001}
    run_job("train", *arguments, env=env | {"SLURM_RESTART_COUNT": 1})  # pre-empted during its first start
    shutil.rmtree(tmp_path / "run")
    assert "finds no run" in run_failing_job("train", *arguments, env=env | {"SLURM_RESTART_COUNT": 2})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["train.lr=0.1"], "train.lr was 0.001 and is now 0.1"),
        (["data.flip=true"], "run.allow_changes=data.flip"),
        (["seed=1", "run.allow_changes=seed"], "seed was 0 and is now 1"),
    ],
)
def test_changed_experiment_is_rejected(shards, run, change, message):
    expected_files = read_files(run)
    assert message in run_failing_job("train", *make_tiny_arguments(shards, run, *change))
    assert read_files(run) == expected_files


def test_changed_data_is_rejected(shards, run, tmp_path):
    run_job("shard", shards.parent / "images/dark", tmp_path / "dark", "--size=32")
    assert "data was" in run_failing_job("train", *make_tiny_arguments(tmp_path / "dark", run))


def test_allowed_change_and_more_steps_resume(shards, run):
    change = "train.steps=5", "data.flip=true", "run.allow_changes=data.flip"
    run_job("train", *make_tiny_arguments(shards, run, *change))
    assert list_logged_steps(run) == [1, 2, 3, 4, 5]


def test_init_from_loads_weights_and_resets_optimizer(shards, reference_run, tmp_path):
    assert "model.width=2" in run_failing_job(
        "train", *make_tiny_arguments(shards, tmp_path, f"run.init_from={reference_run}", "model.width=4")
    )
    run_job(
        "train",
        *make_tiny_arguments(shards, tmp_path, f"run.init_from={reference_run}", "train.steps=1", "seed=1"),
    )
    new, old = read_state(tmp_path, 0), read_state(reference_run, 4)
    networks = ("generator", "average", "critic")
    assert compute_state_difference(*({part: parts[part] for part in networks} for parts in (new, old))) == 0
    assert new["critic_adam"]["updates"] == 0


def test_newer_checkpoint_format_is_not_treated_as_corrupt(shards, run, monkeypatch):
    checkpoint = read_checkpoint(get_checkpoint_directory(run, 4))
    checkpoint.manifest.step = 5
    monkeypatch.setattr(serialization, "CHECKPOINT_FORMAT", CHECKPOINT_FORMAT + 1)
    write_checkpoint(checkpoint, run)
    assert "Upgrade" in run_failing_job("train", *make_tiny_arguments(shards, run))
    assert list_saved_steps(run)[-1] == 5


def test_pruning_retains_latest_best_and_final_checkpoints(shards, run):
    with (run / "metrics.jsonl").open("a") as log:
        for step, fid in [(1, 9.0), (2, 3.0), (3, 5.0)]:
            log.write(
                json.dumps({"step": step, "generator": "ema", "extractor": "pixels", "fid": fid}) + "\n"
            )
    run_job(
        "train", *make_tiny_arguments(shards, run, "train.steps=7", "checkpoint.every=1", "checkpoint.keep=2")
    )
    assert list_saved_steps(run) == [2, 4, 6, 7]


def test_nodes_without_shared_disk_resume_from_newest_valid_copy(shards, reference_run, tmp_path):
    older_copy, newer_copy, empty_copy = (tmp_path / str(rank) for rank in range(3))
    remove_checkpoints_after(shutil.copytree(reference_run, older_copy), 1)
    corrupt_checkpoint(shutil.copytree(reference_run, newer_copy), 4)
    assert "resuming at step 3" in run_job(
        "train", *make_tiny_arguments(shards, tmp_path / "{rank}"), processes=3, nodes=True
    )
    for run in (older_copy, newer_copy, empty_copy):
        assert list_saved_steps(run)[-2:] == [3, 4]
        assert compute_state_difference(read_state(run, 4), read_state(reference_run, 4)) < 1e-5
        assert list_logged_steps(run) == [1, 2, 3, 4]
        assert len(read_records(run, "starts.jsonl")) == 2


def test_empty_node_receives_earlier_checkpoints_and_generators(shards, tmp_path):
    overrides = ["checkpoint.every=1", "checkpoint.keep=9", "eval.every=1", "eval.samples=8"]
    run_job("train", *make_tiny_arguments(shards, tmp_path / "1", *overrides, "eval.extractor=pixels"))
    expected = {
        path.relative_to(tmp_path / "1"): path.read_bytes() for path in tmp_path.rglob("*.safetensors")
    }
    arguments = make_tiny_arguments(shards, tmp_path / "{rank}", "train.steps=5", *overrides[:2])
    run_job("train", *arguments, processes=2, nodes=True)
    assert list_saved_steps(tmp_path / "0") == [0, 1, 2, 3, 4, 5]
    assert any(path.match("generators/*") for path in expected)
    for path, content in expected.items():
        assert "step-00000004/" in str(path) or (tmp_path / "0" / path).read_bytes() == content


def test_node_with_only_a_checkpoint_does_not_replace_the_records(shards, reference_run, tmp_path):
    shutil.copytree(reference_run / "checkpoints", tmp_path / "0/checkpoints")
    shutil.copytree(reference_run, tmp_path / "1")
    run_job(
        "train", *make_tiny_arguments(shards, tmp_path / "{rank}", "train.steps=5"), processes=2, nodes=True
    )
    for run in tmp_path / "0", tmp_path / "1":
        assert list_logged_steps(run) == [1, 2, 3, 4, 5]
        assert len(read_records(run, "starts.jsonl")) == 2


def test_nodes_with_different_runs_are_rejected(shards, reference_run, tmp_path):
    shutil.copytree(reference_run, tmp_path / "0")
    run_job("train", *make_tiny_arguments(shards, tmp_path / "1", "train.steps=1"))
    with Job("train", *make_tiny_arguments(shards, tmp_path / "{rank}"), processes=2, nodes=True) as job:
        assert "different runs" in job.wait_for_exit(fails=True)
    assert list_logged_steps(tmp_path / "1") == [1]


def test_nodes_with_shared_disk_write_once(shards, tmp_path):
    run_job("train", *make_tiny_arguments(shards, tmp_path), processes=2, nodes=True)
    assert list_logged_steps(tmp_path) == [1, 2, 3, 4]


def test_lock_rejects_second_job_and_is_released_on_kill(shards, tmp_path):
    with Job(
        "train", *make_tiny_arguments(shards, tmp_path, UNLIMITED_STEPS, "checkpoint.minutes=0.001")
    ) as job:
        job.wait_until(lambda: list_saved_steps(tmp_path)[-1:] > [0])  # saved by checkpoint.minutes
        output = run_failing_job("train", *make_tiny_arguments(shards, tmp_path))
        assert "Another job" in output and f"PID {job.processes[0].pid})" in output
    assert "resuming at" in run_job(
        "train", *make_tiny_arguments(shards, tmp_path, f"train.steps={get_last_step(tmp_path) + 1}")
    )


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def test_failed_write_ends_job_and_preserves_checkpoints(shards, run):
    arguments = make_tiny_arguments(shards, run, UNLIMITED_STEPS, "checkpoint.every=5", "log.every=1000")
    assert "Could not write" in run_failing_job("train", *arguments, processes=2, prepare=limit_file_size)
    assert list_saved_steps(run) == [0, 1, 2, 3, 4] and not (run / "checkpoints/.partial").exists()
    assert all(read_state(run, step) for step in list_saved_steps(run))


@pytest.mark.parametrize(
    ("kill_count", "processes"),
    [(4, 1), pytest.param(20, 1, marks=pytest.mark.cluster), pytest.param(20, 2, marks=pytest.mark.cluster)],
)
def test_repeatedly_killed_run_matches_uninterrupted_run(shards, tmp_path, kill_count, processes):
    run, reference_run, rng = tmp_path / "run", tmp_path / "reference", random.Random(0)
    settings = "checkpoint.every=3", "log.every=2", "eval.every=10", "eval.samples=8"
    for kill_index in range(kill_count):
        newest_step = max(list_saved_steps(run), default=0)
        with Job(
            "train", *make_tiny_arguments(shards, run, UNLIMITED_STEPS, *settings), processes=processes
        ) as job:
            if kill_index % 4:  # the other kills happen during start-up
                job.wait_until(
                    lambda newest_step=newest_step: max(list_saved_steps(run), default=0) > newest_step
                )
            time.sleep(rng.uniform(0, 1))
            if kill_index % 4 == 1:
                job.wait_until(lambda job=job: suspend_during_save(job, run), pause=0.001)
            assert job.is_alive(), job.output

    steps = 10 * (get_last_step(run) // 10 + 2)
    for directory in (run, reference_run):
        run_job(
            "train",
            *make_tiny_arguments(shards, directory, f"train.steps={steps}", *settings),
            processes=processes,
        )
    assert len({start["step"] for start in read_records(run, "starts.jsonl")}) > kill_count / 2
    assert compute_state_difference(read_state(run, steps), read_state(reference_run, steps)) == 0
    assert list_logged_steps(run) == list(range(2, steps + 1, 2))
    assert read_untimed_records(run) == read_untimed_records(reference_run)


def suspend_during_save(job, run):
    if not (staging_directory := run / "checkpoints/.partial").exists():
        return False
    job.send_signal(signal.SIGSTOP)
    time.sleep(0.05)
    if not staging_directory.exists():
        job.send_signal(signal.SIGCONT)
    return staging_directory.exists()
