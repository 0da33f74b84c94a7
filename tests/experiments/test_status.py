import json
import os
import socket
import subprocess
import time
from pathlib import Path

import pytest
from commands import run_wbgan
from written_runs import write_run, write_starts

from wbgan_dist.checkpoint.records import Status, append_records, read_metrics, write_status
from wbgan_dist.reporting import status


@pytest.fixture
def read_progress(capsys):
    def read(*directories):
        status.print_status(directories, as_json=True)
        return json.loads(capsys.readouterr().out)

    return read


def write_heartbeat(run, age_seconds=0, **fields):
    fields = {"host": "other-node", "pid": 1, "steps": 3000, "steps_per_second": 4} | fields
    write_status(run, Status(state="running", step=1000, updated=time.time() - age_seconds, **fields))


def test_table_lists_runs_and_sweeps_without_torch_or_numpy(tmp_path):
    write_heartbeat(
        write_run(tmp_path / "live", fids={100: 40, 200: 10, 300: 30}), warning="It looks collapsed."
    )
    write_run(tmp_path / "sweep/done", fids={100: 8}, related=True)
    (write_run(tmp_path / "sweep/invalid") / "status.json").write_text("[]")
    without_torch_or_numpy = (
        "import sys; sys.modules.update(torch=None, numpy=None); from wbgan_dist.cli import main; main()"
    )
    lines = run_wbgan("status", ".", program=("-c", without_torch_or_numpy), cwd=tmp_path).stdout.splitlines()
    assert [" ".join(line.split()) for line in lines[1:-1]] == [
        "live running 1,000/3,000 4 0:08:20 15 @300 5 @200 pixels, 500 samples",
        "sweep/done finished 1,000 2 - 4 @100 4 @100 pixels, 500 samples "
        "(biased: trained on related features)",
        "sweep/invalid unreadable - - - - - -",
        "live: It looks collapsed.",
    ]
    assert lines[-1].startswith("sweep/invalid: sweep/invalid/status.json is corrupt")


@pytest.mark.parametrize(
    ("age_seconds", "state", "seconds_left"), [(45, "running", 500), (200, "dead", None)]
)
def test_remote_run_state_follows_heartbeat_age(tmp_path, read_progress, age_seconds, state, seconds_left):
    write_heartbeat(write_run(tmp_path), age_seconds, pid=2**22 + 1)  # above the maximum PID
    [run] = read_progress(tmp_path)
    assert (run["state"], run["seconds_left"]) == (state, seconds_left)


def test_local_run_is_dead_once_its_process_exits(tmp_path, read_progress):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        write_heartbeat(write_run(tmp_path), host=socket.gethostname(), pid=process.pid)
        assert read_progress(tmp_path)[0]["state"] == "running"
    assert read_progress(tmp_path)[0]["state"] == "dead"


def test_release_0_1_run_state_follows_log_age(tmp_path, read_progress):
    write_starts(write_run(tmp_path), (0, "train.steps=1200"))
    (tmp_path / "status.json").write_text('{"state":"running","step":0,"reason":null}')
    [run] = read_progress(tmp_path)
    assert [run[key] for key in ("state", "step", "steps", "seconds_left")] == ["running", 1000, 1200, 100]
    for path in tmp_path.iterdir():
        os.utime(path, (0, time.time() - 7200))
    assert read_progress(tmp_path)[0]["state"] == "dead"
    [released] = read_progress(Path(__file__).parents[1] / "released/dcgan")
    assert (released["state"], released["step"]) == ("finished", 3)


def test_best_fid_uses_protocol_of_last_fid(tmp_path, read_progress):
    later_records = read_metrics(write_run(tmp_path / "other", fids={2000: 50, 3000: 60}, w=[], samples=9))
    append_records(write_run(tmp_path / "run", fids={100: 1}) / "metrics.jsonl", list(later_records))
    [run] = read_progress(tmp_path / "run")
    assert (run["last_fid"]["fid"], run["best_fid"]["fid"]) == (30, 25)


def test_fids_are_read_from_long_log_with_truncated_last_line(tmp_path, read_progress):
    with (write_run(tmp_path, fids={100: 2, 200: 8}, w=[1] * 30_000) / "metrics.jsonl").open("a") as log:
        log.write('{"step": 3000100, "wass')
    [run] = read_progress(tmp_path)
    assert (run["last_fid"]["fid"], run["best_fid"]["fid"], run["steps_per_second"]) == (4, 1, 2)


def test_startup_error_is_read_from_train_log(tmp_path, read_progress, capsys):
    (tmp_path / "train.log").touch()
    assert read_progress(tmp_path)[0]["reason"] is None
    (tmp_path / "train.log").write_text("Error: first.\nError: shards is missing.\nNot requeued.\n")
    [run] = read_progress(tmp_path)
    assert (run["state"], run["reason"]) == ("not started", "Error: shards is missing.")
    status.print_status([tmp_path], as_json=False)
    assert "shards is missing" in capsys.readouterr().out
