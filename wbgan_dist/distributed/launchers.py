"""Launcher and Slurm support: ranks, error reports, compile caches and requeueing. Imports no torch."""

import hashlib
import json
import os
import re
import shutil
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from wbgan_dist.system.console import console, log_info, log_warning
from wbgan_dist.system.files import get_cache_directory

PRIVATE_ARGUMENTS = "WBGAN_PRIVATE_ARGUMENTS"  # a JSON object from redacted arguments to their originals
COMPILE_CACHE_RETENTION_SECONDS = 7 * 24 * 3600  # from a Slurm job's last start
MAX_RESTARTS_WITHOUT_PROGRESS = 3


def get_command_arguments() -> list[str]:
    """Return the arguments, with the credentials that a Slurm sweep passes in the environment restored."""
    originals = json.loads(os.environ.get(PRIVATE_ARGUMENTS, "{}"))
    return [originals.get(argument, argument) for argument in sys.argv[1:]]


def export_srun_variables() -> None:
    """Set torchrun's environment variables from Slurm's, so that srun's tasks form one process group."""
    env = os.environ
    if not _is_srun_task() or _has_nested_launcher():
        return
    env.update(
        WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"], RANK=env["SLURM_PROCID"], LOCAL_RANK=env["SLURM_LOCALID"]
    )
    first_node = re.sub(r"\[(\d+).*?]", r"\1", env["SLURM_STEP_NODELIST"]).split(",")[0]  # e.g. gpu[07-09,12]
    env.setdefault("MASTER_ADDR", first_node)
    port = 20000 + int(_hash_text(_get_srun_step_id()), 16) % 10000  # jobs may share a node
    env.setdefault("MASTER_PORT", str(port))


def warn_of_unused_slurm_tasks() -> None:
    task_count = int(os.environ.get("SLURM_NTASKS", 1))
    if task_count > 1 and not {"SLURM_STEP_ID", "WORLD_SIZE"} & os.environ.keys():
        log_warning(f"This run uses 1 of the Slurm job's {task_count} tasks. `srun wbgan train` uses all.")


def get_launcher_pid() -> int | None:
    """Return the PID of torchrun or `accelerate launch`, if one of them started this process."""
    return os.getppid() if {"TORCHELASTIC_RUN_ID", "ACCELERATE_MIXED_PRECISION"} & os.environ.keys() else None


def get_slurm_attempt() -> tuple[str | None, int]:
    """Return the Slurm job ID, if any, and its restart count."""
    return os.environ.get("SLURM_JOB_ID"), int(os.environ.get("SLURM_RESTART_COUNT", 0))


def was_restarted(run_directory: Path) -> bool:
    """Return whether an earlier attempt of this job should have created `run_directory`."""
    is_requeued = get_slurm_attempt()[1] > 0 and _get_run_marker_path(run_directory).exists()
    return is_requeued or os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"


def mark_run_as_opened(run_directory: Path) -> None:
    """Record it in the cache, since a Slurm job may also be pre-empted before it creates the run."""
    if get_slurm_attempt()[0]:
        with suppress(OSError):  # training needs no writable cache
            marker_path = _get_run_marker_path(run_directory)
            marker_path.parent.mkdir(parents=True, exist_ok=True)
            marker_path.touch()


def _get_run_marker_path(run_directory: Path) -> Path:
    name = f"opened-{_hash_text(str(run_directory.absolute()))}"
    return get_cache_directory("compiled") / f"job-{get_slurm_attempt()[0]}" / name


def report_error(message: str) -> None:
    """Print an error on any rank, unless another rank has already printed the same `message`."""
    if _claim_error_report(message):
        console.quiet = False
        log_info(f"Error: {message}")


def abort_process(message: str) -> NoReturn:
    """Report `message` and exit from any thread. The main thread may be blocked in a collective."""
    try:
        report_error(message)
    finally:
        os._exit(1)


def _claim_error_report(message: str) -> bool:
    """Return True on the first rank to claim `message`. Uses a file, since there may be no process group."""
    if _is_srun_task():
        marker_path = get_cache_directory("errors") / _hash_text(_get_srun_step_id() + message)
    elif error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # <attempt>/<local rank>/error.json
        marker_path = Path(error_file).parents[1] / _hash_text(message)
    else:
        return True
    try:
        marker_path.parent.mkdir(parents=True, exist_ok=True)
        marker_path.touch(exist_ok=False)
    except OSError:
        return not marker_path.exists()
    return True


def _is_srun_task() -> bool:
    """Return whether this is one of several tasks. A shell from `srun --pty` has the same variables."""
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_PTY_PORT" not in os.environ


def _has_nested_launcher() -> bool:
    """Return whether a launcher runs inside the srun task. A batch script may also export RANK."""
    env, task_count = os.environ, os.environ["SLURM_STEP_NUM_TASKS"]
    return "TORCHELASTIC_RUN_ID" in env or ("RANK" in env and env.get("WORLD_SIZE", task_count) != task_count)


def _get_srun_step_id() -> str:
    return f"{get_slurm_attempt()} {os.environ['SLURM_STEP_ID']}"


def _hash_text(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()


def configure_compile_cache() -> None:
    """Set the cache directories of Inductor and Triton. Importing torch first would select one in /tmp."""
    for name, directory in _get_compile_cache_variables().items():
        os.environ.setdefault(name, directory)
    if os.environ.get("SLURM_PROCID") == "0":
        _remove_expired_caches(_get_node_cache_directory().parent)


def get_environment_without_compile_cache() -> dict[str, str]:
    """Return the environment for a job that will run on other nodes."""
    cache_variables = _get_compile_cache_variables()
    return {name: value for name, value in os.environ.items() if value != cache_variables.get(name)}


def _get_compile_cache_variables() -> dict[str, str]:
    return {
        "TORCHINDUCTOR_CACHE_DIR": str(_get_node_cache_directory()),
        "TRITON_CACHE_DIR": str(_get_node_cache_directory() / "triton"),
    }


def _get_node_cache_directory() -> Path:
    """Return one directory per node, since sharing one over NFS causes stale file handles.

    A requeued job keeps its job ID and node IDs, but not its host names.
    """
    job_id, node_id = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_NODEID")
    return get_cache_directory("compiled") / (
        f"job-{job_id}/{node_id}" if job_id and node_id else f"host-{socket.gethostname()}"
    )


def _remove_expired_caches(job_directory: Path) -> None:
    with suppress(OSError):  # a new job has no directory yet
        os.utime(job_directory)
    for directory in get_cache_directory("compiled").glob("job-*"):
        with suppress(OSError):  # another job may be removing it too
            if directory.stat().st_mtime < time.time() - COMPILE_CACHE_RETENTION_SECONDS:
                shutil.rmtree(directory)


def get_no_requeue_reason(state: str | None, step: int, starts: list[dict[str, Any]]) -> str | None:
    """Return why this Slurm job must not be requeued, or None. `step` is that of the newest checkpoint."""
    job_id, restart_count = get_slurm_attempt()
    if not starts or job_id is None or starts[-1]["slurm_job"] != job_id:
        return "this job ran no steps; see any error above"
    if state in ("finished", "diverged", "collapsed", "failed"):
        return f"the run has {state}"
    restarts_with_progress = [
        start["slurm_restart"] for start in starts if start["slurm_job"] == job_id and start["step"] < step
    ]
    if restart_count - max(restarts_with_progress, default=0) >= MAX_RESTARTS_WITHOUT_PROGRESS:
        return f"{MAX_RESTARTS_WITHOUT_PROGRESS} restarts made no progress beyond step {step}"
    job_ids_without_progress = {start.get("slurm_job") for start in starts if start["step"] == step} - {None}
    if not restarts_with_progress and len(job_ids_without_progress) >= MAX_RESTARTS_WITHOUT_PROGRESS:
        return f"{MAX_RESTARTS_WITHOUT_PROGRESS} jobs made no progress beyond step {step}"
    return None
