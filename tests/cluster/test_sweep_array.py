"""`wbgan sweep --slurm` on the real Slurm of the cluster tests."""

import os
import re
import subprocess

import pytest
from commands import make_command
from jobs import get_last_step, get_status, wait_until

pytestmark = pytest.mark.cluster


def test_array_tasks_requeue_independently_and_resume_on_resubmission(slurm, shards, tmp_path):
    output_directory = tmp_path / "100% $(mine)"
    grid = ["demo", f"data.path={shards}", "model.width=2", "eval.every=0", "log.trackers=[]", "log.every=1"]
    grid += ["seed=0,1", "--out", output_directory, "--slurm", "--partition gpus --cpus-per-task 1"]

    def submit_sweep(*extra_arguments, fails=False):
        command = [*slurm.inside, *make_command("sweep", *grid, *extra_arguments)]
        result = subprocess.run(command, env=os.environ | slurm.env, capture_output=True, text=True)
        assert result.returncode == fails, result.stderr
        return result.stderr

    def list_queue():
        return slurm("squeue", "--noheader", "--array", "--sort=i", "--format=%K %T").split("\n")

    def wait_for_condition(condition):
        logs = output_directory.glob("*/*.log")
        wait_until(
            condition, lambda: list_queue() != [""], lambda: [log.read_text() for log in logs], pause=0.5
        )

    assert "invalid partition" in submit_sweep("--slurm", "--partition none", fails=True)
    job_id = re.search(r"as job (\d+)", submit_sweep("train.steps=1000000"))[1]
    runs = sorted(output_directory.glob("demo*"))
    assert f"scancel {job_id}" in submit_sweep(fails=True)
    wait_for_condition(lambda: all(map(get_last_step, runs)))

    slurm("scancel", "--signal=USR1", f"{job_id}_1")  # the task whose job ID is the array's
    wait_for_condition(lambda: "1 PENDING" in list_queue())
    assert "0 RUNNING" in list_queue()
    assert [get_status(run)["state"] for run in runs] == ["running", "stopped"]

    slurm("scancel", job_id)
    wait_for_condition(lambda: list_queue() == [""])
    steps = max(get_status(run)["step"] for run in runs) + 1
    submit_sweep(f"train.steps={steps}", "--jobs", 1)
    wait_for_condition(lambda: list_queue() == [""])
    assert [(get_status(run)["state"], get_last_step(run)) for run in runs] == [("finished", steps)] * 2
    assert all("resuming at step" in (run / "train.log").read_text() for run in runs)
    assert "Nothing is left" in submit_sweep(f"train.steps={steps}")
