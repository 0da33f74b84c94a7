"""Start jobs of real processes, and read the files that they write."""

import json
import os
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from commands import BIN
from processes import TIMEOUT_SECONDS, Ranks

from wbgan_dist.checkpoint.serialization import get_checkpoint_directory, list_checkpoints, read_checkpoint
from wbgan_dist.cli import main

UNLIMITED_STEPS = "train.steps=1000000"
LAUNCH_DIRECTORY = Path(__file__).resolve().parents[2] / "launch"


def make_tiny_arguments(shards, run, *overrides):
    """Return the command-line arguments of a small run."""
    settings = "model.width=2 train.batch_size=24 train.steps=4 log.every=1 log.samples_every=0 log.trackers="
    # With the usual eps, Adam turns the rounding in gradients that are truly zero into full-sized steps.
    settings += " eval.every=0 train.eps=0.01"
    return ["demo", f"data.path={shards}", f"run.dir={run}", *settings.split(), *overrides]


class Job(Ranks):
    """`wbgan ARGUMENTS`, or another `program`, on each rank."""

    def __init__(self, *arguments, program=main, **options):
        super().__init__(*arguments, program=program, **options)

    def is_alive(self):
        return any(process.is_alive() for process in self.processes)

    def wait_until(self, condition, pause=0.02):
        wait_until(condition, self.is_alive, lambda: self.output, pause)

    def send_signal(self, signal_number, rank=0):
        os.kill(self.processes[rank].pid, signal_number)

    def wait_for_exit(self, fails=False, ranks=slice(None)):
        """Check that `ranks` exit with code `int(fails)` and no traceback, and return the output."""
        assert set(self.wait_for_exit_codes(ranks)) == {int(fails)}, self.output
        assert "Traceback" not in self.output
        return self.output


def run_job(*arguments, **options):
    with Job(*arguments, **options) as job:
        return job.wait_for_exit()


def run_failing_job(*arguments, **options):
    """Return the output of a job that must fail with exactly one error message."""
    with Job(*arguments, **options) as job:
        output = job.wait_for_exit(fails=True)
    assert output.count("Error:") == 1, output
    return output


@contextmanager
def launch_process(argv, log, env=None):
    """Start a launcher or a daemon. On exit, kill it and all its descendants, including orphans."""
    marker = {"WBGAN_TEST_LOG": str(log)}
    env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"} | (env or {}) | marker
    with log.open("a") as file:
        process = subprocess.Popen(
            list(map(str, argv)), stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=env, cwd=log.parent
        )
    try:
        yield process
    finally:
        kill_descendants(log)
        process.kill()
        process.wait()


def run_ip(*argv):
    subprocess.run(["ip", *argv], check=True)


@contextmanager
def create_network_namespace(label):
    """Yield the name of a new network namespace that has only the loopback interface."""
    name = f"wbgan-{os.getpid()}-{label}"
    run_ip("netns", "add", name)
    try:
        run_ip("-n", name, "link", "set", "lo", "up")
        yield name
    finally:
        run_ip("netns", "delete", name)


def find_descendants(log):
    """Return the live processes that descend from `launch_process(..., log)`."""
    processes = psutil.process_iter(["environ"])
    return [
        process for process in processes if (process.info["environ"] or {}).get("WBGAN_TEST_LOG") == str(log)
    ]


def kill_descendants(log):
    while processes := find_descendants(log):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def wait_until(condition, possible=lambda: True, explain=str, pause=0.1):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        can_continue = possible() and time.monotonic() < deadline
        if condition():
            return
        assert can_continue, explain()
        time.sleep(pause)


def read_records(run, name="metrics.jsonl"):
    path = run / name
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def list_logged_steps(run):
    """Return the steps that have a training record."""
    return [record["step"] for record in read_records(run) if "fid" not in record]


def get_last_step(run):
    return max(list_logged_steps(run), default=0)


def list_saved_steps(run):
    return list(list_checkpoints(run))


def get_status(run):
    return json.loads((run / "status.json").read_text())


def read_state(run, step):
    return read_checkpoint(get_checkpoint_directory(run, step)).parts


def compute_state_difference(actual, expected):
    """Return the largest relative difference over each network and each of Adam's moments."""
    assert {part: set(actual[part]) for part in actual} == {part: set(expected[part]) for part in expected}
    max_difference = 0.0
    for part, tensors in expected.items():
        for prefix in ("first.", "second.", "updates") if part.endswith("adam") else ("",):
            names = [name for name in tensors if name.startswith(prefix)]
            actual_vector, expected_vector = (
                torch.cat([state[part][name].double().flatten() for name in names])
                for state in (actual, expected)
            )
            difference = (actual_vector - expected_vector).norm() / expected_vector.norm().clamp(min=1e-30)
            max_difference = max(max_difference, float(difference.nan_to_num(torch.inf)))
    return max_difference


def assert_stopped_cleanly(run, reason):
    """Check that the last step was saved, and that every step was logged once."""
    step = list_saved_steps(run)[-1]
    assert [get_status(run)[key] for key in ("state", "step", "reason")] == ["stopped", step, reason]
    assert list_logged_steps(run) == list(range(1, step + 1))


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
