"""`wbgan should-requeue` in a chain of Slurm jobs, each with its own job ID."""

import shutil

import pytest
from commands import RELEASED_DIRECTORY, run_wbgan
from typer.testing import CliRunner

from wbgan_dist.checkpoint.records import Status, append_records, read_starts, write_status
from wbgan_dist.cli import app
from wbgan_dist.system.files import lock_file
from wbgan_dist.system.run_layout import LOCK_FILE


@pytest.fixture
def run(tmp_path):
    """A run that stopped at step 6."""
    run = shutil.copytree(RELEASED_DIRECTORY / "0.2.0/wbgan", tmp_path / "run")
    write_status(run, Status(state="stopped", step=6))
    return run


@pytest.mark.parametrize("has_started", [False, True])
def test_chain_ends_after_three_jobs_without_progress(run, has_started):
    exit_codes = []
    for job_id in "1", "1", "2", "3":  # a repeated call counts once
        if has_started:
            append_records(run / "starts.jsonl", [read_starts(run)[0] | {"slurm_job": job_id, "step": 6}])
        result = CliRunner().invoke(
            app, ["should-requeue", str(run)], env={"SLURM_JOB_ID": job_id}, catch_exceptions=False
        )
        exit_codes.append(result.exit_code)
    assert exit_codes == [0, 0, 0, 1]


def test_chain_ends_if_another_job_holds_lock(run):
    with lock_file(run / LOCK_FILE):
        result = run_wbgan("should-requeue", run, env={"SLURM_JOB_ID": "1"}, fails=True)
    assert "this job ran no steps" in result.stderr
