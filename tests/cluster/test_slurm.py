"""launch/slurm.sbatch on a real two-node Slurm cluster."""

import os
import re
import signal
import time

import pytest
from jobs import (
    UNLIMITED_STEPS,
    assert_stopped_cleanly,
    get_last_step,
    get_status,
    list_logged_steps,
    make_tiny_arguments,
    read_records,
)

pytestmark = pytest.mark.cluster


def test_job_saves_before_time_limit_and_finishes_after_requeue(slurm, shards, tmp_path):
    run, config_path = tmp_path / "my run; $(true)", tmp_path / "recipe.yaml"
    config_path.write_text("extends: demo\ntrain: {steps: 1000000}")
    job = slurm.submit(
        tmp_path,
        config_path,
        *(argument for argument in make_tiny_arguments(shards, run)[1:] if "train.steps" not in argument),
    )
    slurm.wait(job, lambda: get_last_step(run))
    slurm("scontrol", "update", f"job={job}", "TimeLimit=5")  # triggers --signal=USR1@300
    slurm.wait(job, lambda: slurm.state(job) == "PENDING")
    assert_stopped_cleanly(run, "SIGUSR1")

    stop_step = get_status(run)["step"]
    config_path.write_text(f"extends: demo\ntrain: {{steps: {stop_step + 3}}}")
    time.sleep(3)  # a node rejects a job within 1 s of killing it; Slurm itself waits 2 minutes
    slurm("scontrol", "update", f"job={job}", "TimeLimit=60", "StartTime=now")
    slurm.wait(job, lambda: slurm.state(job) == "COMPLETED")
    assert get_status(run)["state"] == "finished"
    assert list_logged_steps(run) == list(range(1, stop_step + 4))
    starts = [
        (start["slurm_restart"], start["step"], len(start["devices"]))
        for start in read_records(run, "starts.jsonl")
    ]
    assert starts == [(0, 0, 2), (1, stop_step, 2)]
    output = (tmp_path / "out").read_text()
    assert output.count("Networks") == 2  # once for each start
    assert re.findall(rf"=== [\d-]+T\S+ job {job}, restart (\d)", output) == ["0", "1"]


def test_short_job_ignores_usr1_and_is_not_requeued(slurm, shards, tmp_path):
    run = tmp_path / "run"
    job = slurm.submit(tmp_path, *make_tiny_arguments(shards, run, UNLIMITED_STEPS), SBATCH_TIMELIMIT="4")
    slurm.wait(job, lambda: get_last_step(run))
    slurm("scancel", "--signal=USR1", job)  # Slurm sends its own only at a 30 s interval
    signal_step = get_last_step(run)
    slurm.wait(job, lambda: get_last_step(run) > signal_step + 40)
    os.kill(get_status(run)["pid"], signal.SIGTERM)  # unlike scancel, this lets the script continue
    slurm.wait(job, lambda: slurm.state(job) == "COMPLETED")
    assert_stopped_cleanly(run, "SIGTERM")
    assert "--time is under 10 minutes" in (tmp_path / "out").read_text()


def test_cancelled_job_saves_and_is_not_requeued(slurm, shards, tmp_path):
    run = tmp_path / "run"
    job = slurm.submit(tmp_path, *make_tiny_arguments(shards, run, UNLIMITED_STEPS))
    slurm.wait(job, lambda: get_last_step(run))
    slurm("scancel", job)
    slurm.wait(job, lambda: slurm.state(job) == "CANCELLED")
    assert_stopped_cleanly(run, "SIGTERM")


def test_diverged_job_reports_once_and_is_not_requeued(slurm, shards, tmp_path):
    job = slurm.submit(tmp_path, *make_tiny_arguments(shards, tmp_path / "run", "train.lr=1e30"))
    slurm.wait(job, lambda: slurm.state(job) == "FAILED")
    output = (tmp_path / "out").read_text()
    assert output.count("Training diverged") == 1 and "Not requeued: the run has diverged" in output
