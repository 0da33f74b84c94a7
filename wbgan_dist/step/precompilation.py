"""Compile a step's graphs in parallel processes, since Inductor's code generation uses one core.

A worker builds and traces the same step, and compiles its share of the graphs into Inductor's cache. The
training process then loads them from there, so a worker's failure only costs time.
"""

import hashlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import torch

from wbgan_dist.config.schema import Config
from wbgan_dist.data.workers import count_cpu_cores
from wbgan_dist.distributed.collectives import get_world_size
from wbgan_dist.step.batch import make_penalty_cycle
from wbgan_dist.step.compilation import TracedGraph, list_tensors, snapshot_tensors
from wbgan_dist.step.training_step import TrainingStep

MIN_WORKER_NODE_COUNT = 500  # a smaller graph compiles faster than a worker starts
WORKER_MEMORY_BYTES = 4 * 2**30  # an allowance for torch, CUDA and Inductor
RANK_VARIABLES = ("WORLD_SIZE", "RANK", "LOCAL_RANK")  # a worker must not join the launcher's process group


def precompile_step(training_step: TrainingStep) -> None:
    """Compile `training_step` in parallel if it allows that. Otherwise its first calls compile it."""
    # A worker cannot trace collectives, and ZeRO's state cannot be restored after a dry run.
    if training_step.captured and training_step.critic_optimizer.capturable and get_world_size() == 1:
        compile_in_parallel(training_step)


def compile_in_parallel(training_step: TrainingStep) -> None:
    """Compile every graph of `training_step`, whose state is unchanged. This requires a world size of 1."""
    graphs = _trace_graphs(training_step)
    marker_path = _get_marker_path(graphs)
    large_indices = [index for index, x in enumerate(graphs) if x.node_count >= MIN_WORKER_NODE_COUNT]
    worker_indices = [] if marker_path.exists() else large_indices[1:]
    memory_limit = psutil.virtual_memory().available // WORKER_MEMORY_BYTES
    worker_count = min(len(worker_indices), count_cpu_cores() - 1, memory_limit)
    with training_step.configure_torch():
        with _run_workers(training_step, [worker_indices[i::worker_count] for i in range(worker_count)]):
            for index, graph in enumerate(graphs):
                if index not in worker_indices:
                    graph.compile()
        for index in worker_indices:
            graphs[index].compile()
    marker_path.touch()


def _trace_graphs(training_step: TrainingStep) -> list[TracedGraph]:
    """Return the step's graphs, largest first, from a dry run with and without the penalty."""
    batches = make_penalty_cycle(training_step.config, training_step.latent_dim, training_step.device)
    with training_step.configure_torch(), training_step.compiler.defer_compilation() as graphs:
        restore_state = snapshot_tensors(list_tensors(training_step.state_dict()))
        for batch in batches[:2]:
            training_step.run_updates(batch)
        restore_state()
    return sorted(graphs, key=lambda graph: -graph.node_count)


def _get_marker_path(graphs: list[TracedGraph]) -> Path:
    """Return the file that exists once `graphs` are in Inductor's cache, so that no worker is needed."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    signatures = [(graph.module.code, [x.shape for x in graph.inputs]) for graph in graphs]
    key = torch.__version__, torch.compiler.config.cache_key_tag, signatures
    return Path(cache_dir(), f"compiled-{hashlib.sha256(repr(key).encode()).hexdigest()}")


@contextmanager
def _run_workers(training_step: TrainingStep, shares: Sequence[list[int]]) -> Iterator[None]:
    """Start a worker for each share of graph indices. Wait for them on exit, or kill them on an error."""
    environment = {name: value for name, value in os.environ.items() if name not in RANK_VARIABLES}
    environment.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(count_cpu_cores() // (len(shares) + 1)))
    with ExitStack() as cleanup:
        workers = []
        for indices in shares:
            stdin = cleanup.enter_context(tempfile.TemporaryFile())
            pickle.dump(
                (training_step.config, training_step.num_classes, training_step.device, indices), stdin
            )
            stdin.seek(0)
            command, silent = [sys.executable, "-m", __name__], subprocess.DEVNULL
            worker = subprocess.Popen(command, env=environment, stdin=stdin, stdout=silent, stderr=silent)
            workers.append(cleanup.enter_context(worker))
            cleanup.callback(worker.kill)
        yield
        for worker in workers:
            worker.wait()


def _run_worker(config: Config, num_classes: int, device: torch.device, indices: list[int]) -> None:
    Path("/proc/self/oom_score_adj").write_text("1000")  # the first victim at a cgroup's memory limit
    if device.index:
        torch.cuda.set_device(device)
    training_step = TrainingStep(config, num_classes, device)
    graphs = _trace_graphs(training_step)
    with training_step.configure_torch():
        for index in indices:
            graphs[index].compile()


if __name__ == "__main__":
    _run_worker(*pickle.load(sys.stdin.buffer))
