"""Launch files, signals to launchers, srun variables, compile caches and requeueing."""

import os
import signal
import socket
import sys
from pathlib import Path

import pytest
from commands import find_free_port, run_wbgan
from jobs import (
    LAUNCH_DIRECTORY,
    TIMEOUT_SECONDS,
    UNLIMITED_STEPS,
    Job,
    assert_stopped_cleanly,
    find_descendants,
    get_last_step,
    get_status,
    launch_process,
    list_logged_steps,
    make_tiny_arguments,
    read_records,
    wait_until,
)

from wbgan_dist import cli
from wbgan_dist.config.presets import load_config
from wbgan_dist.distributed import launchers
from wbgan_dist.distributed.launchers import get_environment_without_compile_cache, get_no_requeue_reason

SRUN_VARIABLES = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "16",
    "SLURM_PROCID": "9",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_NODELIST": "a",
}


def make_accelerate_command(config_name, *options):
    return [
        "accelerate",
        "launch",
        "--config_file",
        LAUNCH_DIRECTORY / config_name,
        "--main_process_port",
        find_free_port(),
        *options,
    ]


def test_launcher_command_lists_and_prints_files():
    assert "slurm.sbatch" in run_wbgan("launcher").stdout
    assert run_wbgan("launcher", "zero.yaml").stdout == (LAUNCH_DIRECTORY / "zero.yaml").read_text()


@pytest.mark.parametrize(
    ("launcher", "signal_name", "reason"),
    [
        (make_accelerate_command("one-node.yaml", "--num_processes=2"), "SIGTERM", "SIGTERM"),
        *(
            pytest.param(*case, marks=pytest.mark.cluster)
            for case in [
                (
                    make_accelerate_command("one-node.yaml", "--num_processes=2"),
                    "SIGUSR1",
                    "the launcher's exit",
                ),
                (make_accelerate_command("one-gpu.yaml"), "SIGINT", "SIGINT"),
                (["accelerate", "launch"], "SIGUSR1", "the launcher's exit"),
                (
                    ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"],
                    "SIGINT",
                    "SIGINT",
                ),
            ]
        ),
    ],
)
def test_signal_to_launcher_saves_checkpoint(shards, tmp_path, launcher, signal_name, reason):
    run, log_path = tmp_path / "run", tmp_path / "log"
    with launch_process(
        [*launcher, "-m", "wbgan_dist", "train", *make_tiny_arguments(shards, run, UNLIMITED_STEPS)], log_path
    ) as process:
        wait_until(lambda: get_last_step(run), lambda: process.poll() is None, log_path.read_text)
        process.send_signal(signal.Signals[signal_name])
        wait_until(lambda: not find_descendants(log_path), explain=log_path.read_text)
    assert_stopped_cleanly(run, reason)


@pytest.mark.cluster
def test_zero_launch_file_trains_and_stage_3_is_rejected_once(shards, tmp_path):
    run, log_path = tmp_path / "run", tmp_path / "log"
    for options, exit_code in [(["--zero_stage=3"], 1), ([], 0)]:
        launcher = make_accelerate_command("zero.yaml", "--num_processes=2", *options)
        with launch_process(
            [*launcher, "-m", "wbgan_dist", "train", *make_tiny_arguments(shards, run)], log_path
        ) as process:
            assert process.wait(TIMEOUT_SECONDS) == exit_code, log_path.read_text()
    assert log_path.read_text().count("only stages 1 and 2") == 1
    assert (get_status(run)["state"], list_logged_steps(run)) == ("finished", [1, 2, 3, 4])
    assert read_records(run, "starts.jsonl")[0]["config"]["train.backend"] == "zero1"


@pytest.fixture
def get_compile_caches(monkeypatch, tmp_path):
    """Start `wbgan` on `host`, and return the cache directories of Inductor and Triton."""

    def start(host, **env):
        monkeypatch.setattr(os, "environ", env | {"WBGAN_CACHE": str(tmp_path)})
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        monkeypatch.setattr(sys, "argv", ["wbgan", "--version"])
        with pytest.raises(SystemExit):
            cli.main()
        return {Path(os.environ[name]) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}

    return start


def test_compile_cache_is_per_node_and_reused_after_requeue(get_compile_caches, tmp_path):
    first = get_compile_caches("a", SLURM_JOB_ID="7", SLURM_NODEID="0")
    second = get_compile_caches("b", SLURM_JOB_ID="7", SLURM_NODEID="1")
    others = (
        get_compile_caches("c", SLURM_JOB_ID="8", SLURM_NODEID="0")
        | get_compile_caches("d")
        | get_compile_caches("e")
    )
    assert len(first | second | others) == 10
    assert all(directory.is_relative_to(tmp_path) for directory in first | others)
    assert get_compile_caches("f", SLURM_JOB_ID="7", SLURM_NODEID="1", SLURM_RESTART_COUNT="1") == second


def test_submitted_job_inherits_only_user_set_compile_cache(get_compile_caches):
    assert Path("/mine") in get_compile_caches("login", TRITON_CACHE_DIR="/mine")
    assert get_environment_without_compile_cache().keys() == {"TRITON_CACHE_DIR", "WBGAN_CACHE"}


def test_expired_compile_caches_are_removed(get_compile_caches, tmp_path):
    for name in ("job-5", "job-6", "job-7", "host-a"):
        (directory := tmp_path / "compiled" / name / "0").mkdir(parents=True)
        os.utime(directory.parent, None if name == "job-6" else (0, 0))
    get_compile_caches("a", SLURM_JOB_ID="7", SLURM_NODEID="0", SLURM_PROCID="0")
    assert {path.name for path in (tmp_path / "compiled").iterdir()} == {"job-6", "job-7", "host-a"}


def test_tilde_in_run_dir_is_expanded(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    assert load_config("demo", ["run.dir=~/run"]).run.dir == "/home/ada/run"


@pytest.mark.parametrize(
    ("node_list", "expected"),
    [("gpu[07-09,12]", "gpu07"), ("a1,b[2-3]", "a1"), ("r[3,5]n[10-11]-ib,z", "r3n10-ib")],
)
def test_srun_master_address_is_first_node(monkeypatch, node_list, expected):
    monkeypatch.setattr(os, "environ", env := SRUN_VARIABLES | {"SLURM_STEP_NODELIST": node_list})
    launchers.export_srun_variables()
    assert [env[name] for name in ("WORLD_SIZE", "RANK", "LOCAL_RANK")] == ["16", "9", "1"]
    assert env["MASTER_ADDR"] == expected


@pytest.mark.parametrize(
    "exported",
    [{"WORLD_SIZE": "16"}, {"WORLD_SIZE": "2"}, {"WORLD_SIZE": "16", "RANK": "0", "LOCAL_RANK": "0"}],
)
def test_srun_ranks_override_batch_script_exports(monkeypatch, exported):
    monkeypatch.setattr(os, "environ", env := SRUN_VARIABLES | exported)
    launchers.export_srun_variables()
    assert [env[name] for name in ("WORLD_SIZE", "RANK", "LOCAL_RANK")] == ["16", "9", "1"]


@pytest.mark.parametrize(
    "extra_variables",
    [
        {"SLURM_PTY_PORT": "1"},
        {"SLURM_STEP_NUM_TASKS": "1"},
        {"WORLD_SIZE": "16", "RANK": "3", "TORCHELASTIC_RUN_ID": "none"},  # torchrun, one on each node
        {"WORLD_SIZE": "128", "RANK": "75"},  # DeepSpeed's launcher
    ],
)
def test_shell_or_launcher_under_srun_keeps_its_environment(monkeypatch, extra_variables):
    monkeypatch.setattr(os, "environ", env := SRUN_VARIABLES | extra_variables)
    launchers.export_srun_variables()
    assert env == SRUN_VARIABLES | extra_variables


@pytest.mark.parametrize("extra_variables", [{}, {"SLURM_STEP_ID": "0"}, {"WORLD_SIZE": "2"}])
def test_slurm_tasks_without_launcher_cause_warning(monkeypatch, capsys, extra_variables):
    monkeypatch.setattr(os, "environ", {"SLURM_NTASKS": "2"} | extra_variables)
    monkeypatch.setattr(launchers.console, "quiet", False)
    launchers.warn_of_unused_slurm_tasks()
    assert ("srun wbgan train" in capsys.readouterr().err) == (not extra_variables)


@pytest.mark.parametrize(
    ("state", "restart_count", "starts", "reason"),
    [
        ("stopped", 0, [("7", 0, 0)], None),
        ("running", 2, [("7", 0, 50), ("7", 1, 50), ("7", 2, 50)], None),
        ("running", 3, [("7", 0, 50), ("7", 1, 50), ("7", 3, 50)], "3 restarts"),
        ("running", 6, [("7", 0, 0), ("7", 4, 20), ("7", 5, 50)], None),
        ("running", 7, [("6", 9, 0), ("7", 4, 20), ("7", 5, 50)], "3 restarts"),
        ("finished", 0, [("7", 0, 0)], "finished"),
        ("failed", 0, [("7", 0, 0)], "failed"),
        ("diverged", 0, [("7", 0, 0)], "diverged"),
        ("collapsed", 0, [("7", 0, 0)], "collapsed"),
        ("running", 0, [("6", 0, 0)], "no steps"),  # another job holds the lock
        (None, 0, [], "no steps"),
    ],
)
def test_job_is_requeued_only_while_it_makes_progress(monkeypatch, state, restart_count, starts, reason):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", str(restart_count))
    starts = [dict(zip(("slurm_job", "slurm_restart", "step"), start, strict=True)) for start in starts]
    actual = get_no_requeue_reason(state, 50, starts)
    assert reason in actual if reason else actual is None


def test_missing_argument_is_reported_once():
    with Job("train", processes=2) as job:
        for process in job.processes:
            process.join()
        assert job.output.count("Missing argument") == 1
