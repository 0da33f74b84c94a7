"""Precompilation shares the graphs with a worker process, and does not change the training result."""

import subprocess
import uuid

import pytest
import torch
from cases import (
    SCHEDULED_OVERRIDES,
    SINGLE_PROCESS,
    compute_relative_error,
    make_small_config,
    make_training_step,
    train_and_get_weights,
)
from torch._dynamo.utils import counters

from wbgan_dist.step import precompilation
from wbgan_dist.step.compilation import list_tensors


@pytest.fixture
def config(monkeypatch):
    monkeypatch.setattr(precompilation, "count_cpu_cores", lambda: 2)
    monkeypatch.setattr(precompilation, "WORKER_MEMORY_BYTES", 1)
    monkeypatch.setattr(precompilation, "MIN_WORKER_NODE_COUNT", 100)
    # A new tag makes every graph a cache miss, but reuses the C++ kernels.
    monkeypatch.setenv("TORCH_COMPILE_CACHE_KEY_TAG", tag := str(uuid.uuid4()))
    with torch.compiler.config.patch(cache_key_tag=tag):
        yield make_small_config(SCHEDULED_OVERRIDES)


@pytest.mark.usefixtures("fast_cpp_build")
def test_graphs_from_a_worker_are_cache_hits_and_match_the_eager_step(config, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "1")
    eager, compiled = (make_training_step(config.replace({"train.compile": x})) for x in (False, True))
    counters.clear()
    precompilation.compile_in_parallel(compiled)
    assert counters["aot_autograd"]["autograd_cache_hit"] == 2
    assert all(map(torch.equal, list_tensors(compiled.state_dict()), list_tensors(eager.state_dict())))

    compiled.compiler.backend = lambda graph, inputs: pytest.fail("A graph was not precompiled.")
    initial = train_and_get_weights(eager, 0)
    actual, expected = (train_and_get_weights(step, 6) - initial for step in (compiled, eager))
    assert compute_relative_error(actual, expected) < 1e-7
    actual_means, expected_means = (step.meters.pop_means(6, SINGLE_PROCESS) for step in (compiled, eager))
    assert actual_means == pytest.approx(expected_means)


def test_failed_worker_is_harmless_and_second_start_needs_none(config, monkeypatch):
    commands, popen = [], subprocess.Popen

    def start_failing_worker(command, **options):
        commands.append(command)
        return popen(["false"], **options)

    monkeypatch.setattr(precompilation.subprocess, "Popen", start_failing_worker)
    expected = train_and_get_weights(make_training_step(config))
    for _ in range(2):
        precompilation.compile_in_parallel(traced := make_training_step(config, traced=True))
        assert compute_relative_error(train_and_get_weights(traced), expected) < 1e-8
        assert len(commands) == 1
