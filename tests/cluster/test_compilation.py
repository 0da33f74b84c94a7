"""Compilation on several ranks, and its errors."""

import os
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from jobs import Job, get_status, make_tiny_arguments, run_job, wait_until
from torch._inductor.exc import InductorError

from wbgan_dist.distributed.context import get_distributed_context
from wbgan_dist.step import training_step
from wbgan_dist.step.compilation import Compiler


def compile_with_a_late_rank():
    """Rank 1 advances only when rank 0 enters `all_gather_object`, the barrier. Both log to one file."""
    rank, log_path = get_distributed_context().rank, Path(sys.argv[1])
    all_gather_object = dist.all_gather_object

    def log_event(event):
        with log_path.open("a") as file:
            file.write(f"{event} {rank}\n")

    def wait_for_rank_zero(barrier_count):
        def is_waiting_or_done():
            events = log_path.read_text()
            return events.count("barrier 0") >= barrier_count or "run 0" in events

        if rank == 1:
            wait_until(is_waiting_or_done)

    def log_barrier(*arguments, **options):
        log_event("barrier")
        all_gather_object(*arguments, **options)

    def compile_graph(graph, inputs):
        log_event("compile")
        wait_for_rank_zero(barrier_count=2)
        log_event("compiled")
        return lambda *tensors: log_event("run") or graph(*tensors)

    dist.all_gather_object = log_barrier
    negate = Compiler(compile_graph)(lambda tensor: -tensor)
    wait_for_rank_zero(barrier_count=1)
    log_event("call")
    for _ in range(2):
        negate(torch.ones(2))


def test_ranks_synchronize_before_and_after_compilation(tmp_path):
    (log_path := tmp_path / "events").touch()
    run_job(log_path, processes=2, program=compile_with_a_late_rank)
    events = log_path.read_text().splitlines()
    assert events.index("call 1") < events.index("compile 0")
    assert events.index("compiled 1") < events.index("run 0")
    assert (events.count("barrier 0"), events.count("run 0")) == (2, 2)  # a cached graph needs no barrier


def fail_autotuning_on_last_rank(cause):
    def compile_graph(graph, inputs):
        if int(os.environ.get("RANK", 0)) < int(os.environ.get("WORLD_SIZE", 1)) - 1:
            return graph
        try:
            try:
                raise cause
            except Exception as error:
                raise RuntimeError(f"Failed to run autotuning code block: {error}") from error
        except RuntimeError as error:
            raise InductorError(error, None) from None

    training_step.Compiler = partial(Compiler, compile_graph)


@pytest.mark.parametrize(
    ("cause", "process_count", "expected"),
    [
        (torch.OutOfMemoryError("CUDA out of memory."), 2, "The GPU ran out of memory in a training step"),
        (MemoryError(), 1, "The host ran out of memory in a training step"),
    ],
)
def test_out_of_memory_in_autotuning_suggests_accumulation(shards, tmp_path, cause, process_count, expected):
    arguments = make_tiny_arguments(shards, tmp_path, "train.compile=true")
    prepare = partial(fail_autotuning_on_last_rank, cause)
    with Job("train", *arguments, processes=process_count, prepare=prepare) as job:
        output = job.wait_for_exit(fails=True)
    assert expected in output and "train.accumulate=2" in output and "train.compile=false" not in output
    assert get_status(tmp_path)["state"] == "failed" and expected in get_status(tmp_path)["reason"]


def test_compiler_error_on_one_rank_is_reported_once(shards, tmp_path):
    prepare = partial(fail_autotuning_on_last_rank, ValueError("ptxas is missing"))
    with Job(
        "train", *make_tiny_arguments(shards, tmp_path, "train.compile=true"), processes=2, prepare=prepare
    ) as job:
        output = job.wait_for_exit(fails=True)
    assert output.count("train.compile=false") == 1 and "ptxas is missing" in output
    assert "Another process" not in output and get_status(tmp_path)["state"] == "failed"
