"""Data outages, full disks and out-of-memory errors."""

import errno
import itertools
import json
import os
import signal
import subprocess
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import invoke_cli, train_in_process
from jobs import (
    UNLIMITED_STEPS,
    Job,
    assert_stopped_cleanly,
    get_last_step,
    get_status,
    launch_process,
    list_logged_steps,
    list_saved_steps,
    make_tiny_arguments,
    run_failing_job,
    run_job,
    wait_until,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import wbgan_dist
from wbgan_dist.checkpoint import run_directory
from wbgan_dist.data import storage
from wbgan_dist.data.order import get_window
from wbgan_dist.data_tools.shard import write_shards
from wbgan_dist.evaluation import features
from wbgan_dist.step.training_step import TrainingStep
from wbgan_dist.system.errors import UserError
from wbgan_dist.training import loop


class BlockingHandler(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.server.blocked_shard in self.path:
            self.server.unblocked.wait()
        super().do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(shards, tmp_path):
    """An HTTP server that blocks a shard first needed by step 3, until `unblocked` is set."""
    write_shards(shards.parent / "images", tmp_path / "served", 32, shard_size=6)  # two windows of 48 images
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(BlockingHandler, directory=tmp_path / "served"))
    server.blocked_shard = f"shard-{get_window(48, np.arange(0, 97, 6), seed=0).shards[0]:06d}.tar"
    server.unblocked, server.url = threading.Event(), f"http://127.0.0.1:{server.server_port}"
    server.handle_error = lambda *_: None  # a client has disconnected
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.unblocked.set()
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("process_count", [1, 2])
def test_signal_during_data_outage_saves_last_step(server, tmp_path, process_count):
    run, env = tmp_path / "run", {"WBGAN_CACHE": tmp_path / "cache"}
    with Job("train", *make_tiny_arguments(server.url, run), processes=process_count, env=env) as job:
        job.wait_until(lambda: get_last_step(run) == 2)
        time.sleep(0.5)
        job.send_signal(signal.SIGTERM, process_count - 1)
        job.wait_for_exit()
    assert_stopped_cleanly(run, "SIGTERM")
    assert list_saved_steps(run) == [0, 2]


@pytest.mark.parametrize("process_count", [1, 2])
def test_signal_stops_evaluation_that_waits_for_data(server, tmp_path, process_count):
    run, env = tmp_path / "run", {"WBGAN_CACHE": tmp_path / "cache"}
    arguments = make_tiny_arguments(
        server.url, run, "train.steps=1", "eval.every=1", "eval.samples=8", "eval.at_start=false"
    )
    with Job("train", *arguments, processes=process_count, env=env, prepare=warn_of_outage_early) as job:
        job.wait_until(lambda: "No real images have come" in job.output)
        job.wait_until(lambda: "waiting for data" in (get_status(run)["reason"] or ""))
        job.send_signal(signal.SIGTERM, process_count - 1)
        job.wait_for_exit()
    assert_stopped_cleanly(run, "SIGTERM")
    server.unblocked.set()
    run_job("train", *arguments, env=env)
    assert get_status(run)["state"] == "finished"


@pytest.mark.parametrize("process_count", [1, 2])
def test_signal_stops_held_out_check_that_waits_for_data(shards, server, tmp_path, process_count):
    run, env = tmp_path / "run", {"WBGAN_CACHE": tmp_path / "cache"}
    arguments = make_tiny_arguments(shards, run, f"data.validation={server.url}")
    with Job("train", *arguments, processes=process_count, env=env, prepare=warn_of_outage_early) as job:
        job.wait_until(lambda: "No real images have come" in job.output)
        job.send_signal(signal.SIGTERM, process_count - 1)
        job.wait_for_exit()
    assert (get_status(run)["reason"], list_saved_steps(run)) == ("SIGTERM", [0])
    server.unblocked.set()
    assert "has images that the run trains on" in run_failing_job("train", *arguments, env=env)


def warn_of_outage_early():
    features.OUTAGE_WARNING_SECONDS = loop.OUTAGE_SAVE_SECONDS = 2


def test_evaluation_without_data_stops_the_run(server, tmp_path):
    (tmp_path / "served" / server.blocked_shard).write_bytes(b"corrupt")
    server.unblocked.set()
    arguments = make_tiny_arguments(
        server.url, tmp_path / "run", "eval.every=1", "eval.samples=8", "eval.at_start=false"
    )
    output = run_failing_job("train", *arguments, processes=2, env={"WBGAN_CACHE": tmp_path / "cache"})
    assert server.blocked_shard in output and "saved at step 1" in output
    assert get_status(tmp_path / "run")["state"] == "stopped"


def shorten_intervals():
    loop.OUTAGE_SAVE_SECONDS, run_directory.MAX_HEARTBEAT_SECONDS = 1, 0


def test_data_outage_saves_and_keeps_heartbeat(server, tmp_path):
    run, env = tmp_path / "run", {"WBGAN_CACHE": tmp_path / "cache"}
    arguments = make_tiny_arguments(server.url, run, "run.stall_timeout=4")
    with Job("train", *arguments, processes=2, env=env, prepare=shorten_intervals) as job:
        job.wait_until(lambda: 2 in list_saved_steps(run))
        start_time = time.time()
        job.wait_until(lambda: get_status(run)["updated"] > start_time + 5)
        assert "waiting for data" in invoke_cli("status", run)
        server.unblocked.set()
        assert "No data has arrived" in job.wait_for_exit()
    assert list_logged_steps(run) == [1, 2, 3, 4]


def test_data_wait_is_cleared_from_status_when_data_arrives(server, tmp_path):
    run, env = tmp_path / "run", {"WBGAN_CACHE": tmp_path / "cache"}
    arguments = make_tiny_arguments(server.url, run, UNLIMITED_STEPS)
    with Job("train", *arguments, env=env, prepare=shorten_intervals) as job:
        job.wait_until(lambda: get_last_step(run) == 2 and get_status(run)["reason"])
        assert json.loads(invoke_cli("status", run, "--json"))[0]["seconds_left"] is None
        server.unblocked.set()
        job.wait_until(lambda: get_status(run)["reason"] is None)
        job.send_signal(signal.SIGTERM, 0)
        job.wait_for_exit()


def test_only_resume_without_stop_request_waits_for_data_server(server, tmp_path, monkeypatch):
    def respond(handler):
        paths.append(handler.path)
        if next(request_indices) < 5:
            handler.send_error(503)
        else:
            SimpleHTTPRequestHandler.do_GET(handler)

    server.unblocked.set()
    arguments = make_tiny_arguments(server.url, tmp_path / "run")
    train_in_process(*arguments, "train.steps=1")
    monkeypatch.setattr(BlockingHandler, "do_GET", respond)
    monkeypatch.setattr(storage, "RETRY_DELAYS", (0.01,))
    request_indices, paths = itertools.count(), []
    assert train_in_process(*arguments, "train.steps=2").step == 2
    assert paths.count("/index.json") == 5 + 1
    request_indices = itertools.count()
    with pytest.raises(UserError, match="could not be fetched"):  # the time limit is a stop request
        wbgan_dist.train(arguments[0], [*arguments[1:], "train.steps=3", "run.minutes=1e-9"])
    request_indices = itertools.count()
    with pytest.raises(UserError, match="could not be fetched"):
        train_in_process(*make_tiny_arguments(server.url, tmp_path / "new"), "train.steps=1")


def test_url_credentials_are_not_written_to_run_directory(server, tmp_path):
    server.unblocked.set()
    url = server.url.replace("//", "//me:hunter2 hunter2@") + "?token=hunter2"
    arguments = make_tiny_arguments(
        url, tmp_path / "run", "eval.every=4", "eval.samples=8", "log.trackers=tensorboard,wandb"
    )
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    assert "hunter2" not in run_job("train", *arguments, env=offline)
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []
    assert "hunter2" not in run_failing_job("train", "demo", url.partition("?")[0])


def fail_first_write_of_each_file_type(run):
    """After step 1, the first fsync or append of each file type fails with ENOSPC."""
    failed_types = set()

    def wrap_with_failure(system_call):
        def fail_once(descriptor):
            path = Path(f"/proc/self/fd/{descriptor}").readlink()
            if (
                path.is_relative_to(run)
                and get_last_step(run)
                and (file_type := (path.parent.name, path.suffix)) not in failed_types
            ):
                failed_types.add(file_type)
                raise OSError(errno.ENOSPC, "No space left on device")
            return system_call(descriptor)

        return fail_once

    os.fsync, os.dup = wrap_with_failure(os.fsync), wrap_with_failure(os.dup)
    os.dup2(os.open("/dev/full", os.O_WRONLY), 2)


def test_every_write_is_retried_on_full_disk(shards, tmp_path):
    settings = "eval.every=4", "eval.samples=8", "log.samples_every=4", "log.trackers=tensorboard"
    prepare = partial(fail_first_write_of_each_file_type, tmp_path)
    run_job("train", *make_tiny_arguments(shards, tmp_path, *settings), processes=2, prepare=prepare)
    assert (list_logged_steps(tmp_path), list_saved_steps(tmp_path), get_status(tmp_path)["state"]) == (
        [1, 2, 3, 4],
        [0, 4],
        "finished",
    )
    assert len(list(tmp_path.glob("*/step-00000004*.*"))) == 3
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/penalty")] == [1, 2, 3, 4]


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], check=True)
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill_disk(disk):
    subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler", "bs=4096"], capture_output=True)


@pytest.mark.cluster
@pytest.mark.parametrize("signalled", [False, True])
def test_training_resumes_after_full_disk_that_holds_console_log(shards, small_disk, signalled):
    run, log = small_disk / "run", small_disk / "log"
    arguments = make_tiny_arguments(
        shards, run, UNLIMITED_STEPS, "log.trackers=tensorboard", "checkpoint.every=50"
    )
    with launch_process(["wbgan", "train", *arguments], log) as process:
        wait_while_running = partial(
            wait_until, possible=lambda: process.poll() is None, explain=log.read_text
        )
        wait_while_running(lambda: get_last_step(run) > 2)
        fill_disk(small_disk)
        if signalled:
            process.terminate()
        time.sleep(5)
        blocked_step = get_last_step(run)
        (small_disk / "filler").unlink()
        if not signalled:
            wait_while_running(lambda: get_last_step(run) > blocked_step + 60)
            process.terminate()
        assert process.wait(60) == 0, log.read_text()
    assert_stopped_cleanly(run, "SIGTERM")
    assert "Traceback" not in log.read_text()
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/penalty")] == list_logged_steps(run)


@pytest.mark.cluster
def test_persistent_full_disk_preserves_checkpoints(shards, small_disk):
    run = small_disk / "run"
    run_job("train", *make_tiny_arguments(shards, run, "checkpoint.every=1"))
    with Job(
        "train",
        *make_tiny_arguments(shards, run, UNLIMITED_STEPS, "checkpoint.every=0", "run.stall_timeout=5"),
    ) as job:
        job.wait_until(lambda: get_last_step(run) > 4)
        fill_disk(small_disk)
        assert "is full" in job.wait_for_exit(fails=True)
    assert "Free disk space" in run_failing_job("train", *make_tiny_arguments(shards, run, UNLIMITED_STEPS))
    (small_disk / "filler").unlink()
    assert "resuming at step 4" in run_job("train", *make_tiny_arguments(shards, run, "train.steps=5"))


def inject_step_error(failing_call, error, accumulate=None):
    """Raise `error` on the last rank in step `failing_call`, or if train.accumulate < `accumulate`."""
    take_step, calls = TrainingStep.step, []

    def take_step_or_fail(training_step, batch):
        calls.append(None)
        is_last_rank = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
        if is_last_rank and (
            len(calls) == failing_call or training_step.config.train.accumulate < (accumulate or 0)
        ):
            raise error
        take_step(training_step, batch)

    TrainingStep.step = take_step_or_fail


@pytest.mark.parametrize("process_count", [1, 2])
@pytest.mark.parametrize(
    ("failing_call", "error", "state", "requeued"),
    [
        (1, OSError("No compiler."), "failed", False),
        (3, torch.OutOfMemoryError("CUDA out of memory."), "failed", False),
        (3, OSError("The link is down."), "running", True),
    ],
)
def test_only_transient_failure_is_requeued(
    shards, tmp_path, process_count, failing_call, error, state, requeued
):
    arguments, env = make_tiny_arguments(shards, tmp_path, "checkpoint.every=1"), {"SLURM_JOB_ID": 7}
    prepare = partial(inject_step_error, failing_call, error)
    with Job("train", *arguments, processes=process_count, env=env, prepare=prepare) as job:
        output = job.wait_for_exit(fails=True)
    assert get_status(tmp_path)["state"] == state
    if isinstance(error, torch.OutOfMemoryError):
        assert (
            "train.accumulate=2" in output
            and f"use {process_count + 1} GPUs" in get_status(tmp_path)["reason"]
        )
    with Job("should-requeue", *arguments, env=env) as job:
        job.wait_for_exit(fails=not requeued)
    run_job("train", *arguments)
    assert list_logged_steps(tmp_path) == [1, 2, 3, 4]


def test_doctor_finds_accumulation_that_fits(shards, tmp_path):
    prepare = partial(inject_step_error, 0, torch.OutOfMemoryError("CUDA out of memory."), accumulate=5)
    assert "It fits with train.accumulate=6" in run_failing_job(
        "doctor", *make_tiny_arguments(shards, tmp_path), prepare=prepare
    )
