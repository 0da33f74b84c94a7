"""Signals, time limits and injected faults: a job saves what is valid, and all its ranks exit."""

import os
import shutil
import signal
from functools import partial

import numpy as np
import pytest
from jobs import (
    UNLIMITED_STEPS,
    Job,
    assert_stopped_cleanly,
    get_last_step,
    get_status,
    list_logged_steps,
    list_saved_steps,
    make_tiny_arguments,
    read_records,
    read_state,
    run_failing_job,
    run_job,
)

from wbgan_dist.data.order import get_window
from wbgan_dist.data_tools.shard import write_shards
from wbgan_dist.distributed import context
from wbgan_dist.step import muon
from wbgan_dist.step.gradients import Gradients
from wbgan_dist.step.muon import NEWTON_SCHULZ_COEFFICIENTS
from wbgan_dist.step.training_step import TrainingStep
from wbgan_dist.system.errors import UserError


@pytest.mark.parametrize(("name", "rank"), [("SIGTERM", 1), ("SIGUSR1", 0), ("SIGINT", 1), ("SIGHUP", 1)])
def test_signal_to_one_rank_saves_and_stops_all(shards, tmp_path, name, rank):
    runs = [tmp_path / "0", tmp_path / "1"]
    reset_sighup = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # even if the tests run under nohup
    with Job(
        "train",
        *make_tiny_arguments(shards, tmp_path / "{rank}", UNLIMITED_STEPS),
        processes=2,
        nodes=True,
        prepare=reset_sighup,
    ) as job:
        job.wait_until(lambda: get_last_step(runs[0]))
        job.send_signal(signal.Signals[name], rank)
        job.wait_for_exit()
    assert list_saved_steps(runs[0]) == list_saved_steps(runs[1])
    for run in runs:
        assert_stopped_cleanly(run, name)


def test_time_limit_stops_run(shards, tmp_path):
    run_job("train", *make_tiny_arguments(shards, tmp_path, UNLIMITED_STEPS, "run.minutes=0.03"))
    assert_stopped_cleanly(tmp_path, "the time limit")


def inject_fault(method, call_number, fault):
    """On the last rank, call `fault(instance, result)` after call `call_number` of `method`."""
    owner, calls = TrainingStep if method == "step" else Gradients, []
    original = getattr(owner, method)

    def call_with_fault(self, *arguments):
        result = original(self, *arguments)
        calls.append(None)
        if (
            len(calls) == call_number
            and int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
        ):
            fault(self, result)
        return result

    setattr(owner, method, call_with_fault)


def raise_sigterm(owner, result):
    signal.raise_signal(signal.SIGTERM)


def raise_sigint_with_broken_stderr(owner, result):
    reader, writer = os.pipe()
    os.dup2(writer, 2)
    os.close(reader)
    signal.raise_signal(signal.SIGINT)


def set_bound_to_nan(owner, result):
    result.terms.bound.fill_(float("nan"))


def perturb_critic(training_step, result):
    training_step.critic.flat_state.weights[7] += 1e-6


def raise_user_error(training_step, result):
    raise UserError("This node's disk is gone.")


def block_forever(training_step, result):
    signal.pause()


def test_signal_during_first_step_saves_it(shards, tmp_path):
    prepare = partial(inject_fault, "compute_critic_gradient", 1, raise_sigterm)
    run_job("train", *make_tiny_arguments(shards, tmp_path), processes=2, prepare=prepare)
    assert_stopped_cleanly(tmp_path, "SIGTERM")
    assert list_saved_steps(tmp_path) == [0, 1]


def test_sigint_with_broken_stderr_pipe_saves(shards, tmp_path):
    run_job(
        "train",
        *make_tiny_arguments(shards, tmp_path),
        prepare=partial(inject_fault, "step", 2, raise_sigint_with_broken_stderr),
    )
    assert_stopped_cleanly(tmp_path, "SIGINT")


def test_signal_during_evaluation_saves_and_resume_repeats_evaluation(shards, tmp_path):
    arguments = make_tiny_arguments(shards, tmp_path, "eval.every=4", "eval.at_start=false")
    with Job("train", *arguments, "eval.samples=1000000", processes=2) as job:
        job.wait_until(lambda: 4 in list_saved_steps(tmp_path))
        job.send_signal(signal.SIGTERM, 1)
        job.wait_for_exit()
    assert_stopped_cleanly(tmp_path, "SIGTERM")
    run_job("train", *arguments, "eval.samples=8")
    assert [(record["step"], record["generator"]) for record in read_records(tmp_path)[4:]] == [
        (4, "plain"),
        (4, "ema"),
    ]


@pytest.mark.parametrize("backend", ["ddp", "zero2"])
def test_non_finite_term_on_one_rank_marks_run_diverged(shards, tmp_path, backend):
    arguments = make_tiny_arguments(
        shards, tmp_path, "checkpoint.every=2", "log.every=100", f"train.backend={backend}"
    )
    output = run_failing_job(
        "train",
        *arguments,
        processes=2,
        prepare=partial(inject_fault, "compute_critic_gradient", 3, set_bound_to_nan),
    )
    assert "step 3: bound is not finite" in output
    assert (get_status(tmp_path)["state"], get_status(tmp_path)["step"], list_saved_steps(tmp_path)) == (
        "diverged",
        3,
        [0, 2],
    )
    assert all(
        tensor.isfinite().all() for part in read_state(tmp_path, 2).values() for tensor in part.values()
    )
    assert "has ended" in run_failing_job("train", *arguments)
    run_job("train", *arguments, "train.precision=bf16")
    assert get_status(tmp_path)["state"] == "finished"


def test_stale_diverged_status_on_one_node_does_not_block_resume(shards, tmp_path):
    stale_copy, recovered_copy = tmp_path / "0", tmp_path / "1"
    prepare = partial(inject_fault, "compute_critic_gradient", 3, set_bound_to_nan)
    run_failing_job("train", *make_tiny_arguments(shards, stale_copy, "checkpoint.every=2"), prepare=prepare)
    recovery_overrides = "train.lr=1e-4", "run.allow_changes=train.lr"
    run_job(
        "train",
        *make_tiny_arguments(shards, shutil.copytree(stale_copy, recovered_copy), *recovery_overrides),
    )
    run_job(
        "train",
        *make_tiny_arguments(shards, tmp_path / "{rank}", *recovery_overrides, "train.steps=5"),
        processes=2,
        nodes=True,
    )
    assert list_logged_steps(stale_copy) == [1, 2, 3, 4, 5]


def use_per_rank_cache(directory):
    os.environ["WBGAN_CACHE"] = f"{directory}/cache{os.environ.get('RANK')}"


@pytest.mark.parametrize("process_count", [1, 2])
def test_unreadable_shard_on_one_node_saves_and_resumes(shards, tmp_path, process_count):
    write_shards(shards.parent / "images", tmp_path / "0", 32, shard_size=6)  # two windows of 48 images
    shutil.copytree(tmp_path / "0", tmp_path / "1")
    shard_index = get_window(48, np.arange(0, 97, 6), seed=0).shards[0]
    shard = tmp_path / str(process_count - 1) / f"shard-{shard_index:06d}.tar"
    original_bytes = shard.read_bytes()
    shard.write_bytes(original_bytes[:-1] + b"x")

    arguments = make_tiny_arguments(tmp_path / "{rank}", tmp_path / "run")
    options = {"processes": process_count, "prepare": partial(use_per_rank_cache, tmp_path)}
    output = run_failing_job("train", *arguments, **options)
    assert shard.name in output
    assert "saved at step 2" in output
    shard.write_bytes(original_bytes)
    assert "resuming at step 2" in run_job("train", *arguments, **options)
    assert list_logged_steps(tmp_path / "run") == [1, 2, 3, 4]


def test_differing_replicas_are_not_saved(shards, tmp_path):
    prepare = partial(inject_fault, "step", 3, perturb_critic)
    output = run_failing_job(
        "train", *make_tiny_arguments(shards, tmp_path, "checkpoint.every=2"), processes=2, prepare=prepare
    )
    assert "Process 1 no longer holds the same weights" in output
    assert list_saved_steps(tmp_path) == [0, 2]


def set_weight_to_infinity(training_step, result):
    training_step.generator.flat_state.weights[7] = float("inf")


def test_non_finite_weights_are_not_saved(shards, tmp_path):
    prepare = partial(inject_fault, "step", 4, set_weight_to_infinity)
    output = run_failing_job(
        "train", *make_tiny_arguments(shards, tmp_path, "checkpoint.every=2"), prepare=prepare
    )
    assert "weights are not finite" in output
    assert list_saved_steps(tmp_path) == [0, 2]


def test_missing_sample_grid_is_rewritten_on_resume(shards, tmp_path):
    arguments = make_tiny_arguments(shards, tmp_path, "log.samples_every=4")
    run_job("train", *arguments)
    (grid,) = (tmp_path / "samples").glob("step-*4.png")
    expected_bytes = grid.read_bytes()
    grid.unlink()
    run_job("train", *arguments)
    assert grid.read_bytes() == expected_bytes


def perturb_muon_per_rank():
    muon.NEWTON_SCHULZ_COEFFICIENTS = tuple(
        term * (1 + 1e-6 * int(os.environ["RANK"])) for term in NEWTON_SCHULZ_COEFFICIENTS
    )


@pytest.mark.parametrize("backend", ["ddp", "zero1"])
def test_muon_keeps_replicas_equal_despite_rounding_differences(shards, tmp_path, backend):
    arguments = make_tiny_arguments(shards, tmp_path, "train.optimizer=muon", f"train.backend={backend}")
    run_job("train", *arguments, processes=2, prepare=perturb_muon_per_rank)
    assert list_saved_steps(tmp_path) == [0, 4]


@pytest.mark.parametrize("name", ["SIGKILL", "SIGSTOP"])
def test_dead_or_suspended_peer_ends_job(shards, tmp_path, name):
    with Job(
        "train", *make_tiny_arguments(shards, tmp_path, UNLIMITED_STEPS, "run.peer_timeout=15"), processes=3
    ) as job:
        job.wait_until(lambda: get_last_step(tmp_path))
        job.send_signal(signal.Signals[name], 0)
        assert job.wait_for_exit(fails=True, ranks=slice(1, None)).count("died, or was silent for 15 s") == 1


def test_stalled_step_ends_job(shards, tmp_path):
    prepare = partial(inject_fault, "step", 2, block_forever)
    assert "no progress for 3 s" in run_failing_job(
        "train", *make_tiny_arguments(shards, tmp_path, "run.stall_timeout=3"), prepare=prepare
    )


def test_error_on_one_rank_ends_all_ranks(shards, tmp_path):
    with Job(
        "train",
        *make_tiny_arguments(shards, tmp_path),
        processes=2,
        prepare=partial(inject_fault, "step", 2, raise_user_error),
    ) as job:
        assert job.wait_for_exit(fails=True).count("This node's disk is gone.") == 1


def shorten_join_timeout():
    context.JOIN_TIMEOUT_SECONDS = 2


def test_join_timeout_ends_job(shards, tmp_path):
    with Job(
        "train",
        *make_tiny_arguments(shards, tmp_path),
        processes=2,
        env={"WORLD_SIZE": 3},
        prepare=shorten_join_timeout,
    ) as job:
        assert "The 3 processes did not all join" in job.wait_for_exit(fails=True)
