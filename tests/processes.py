"""Real processes, forked from a server that has imported the libraries, to save seconds for each."""

import multiprocessing
import os
import shutil
import socket
import sys
import tempfile
import weakref
from pathlib import Path

TIMEOUT_SECONDS = 600

FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(
    [
        "pytest",
        "timm",
        "deepspeed",
        "wbgan_dist.reporting.report",
        "wbgan_dist.training.loop",
        "wbgan_dist.training.tensorboard",
        "commands",
        "preload",
    ]
)


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Ranks:
    """Calls `prepare` and `program` on each rank, with `arguments` in `sys.argv` and `{rank}` filled in.

    With `nodes`, every process is local rank 0 of a separate node. `output` has the standard error of all
    ranks, and their standard output unless `stdout_path` is given.
    """

    def __init__(
        self, *arguments, program, processes=1, nodes=False, env=None, prepare=None, stdout_path=None
    ):
        directory = Path(tempfile.mkdtemp())
        weakref.finalize(self, shutil.rmtree, directory)
        self.log_path = directory / "log"
        self.log_path.touch()
        self.processes, port = [], find_free_port()
        for rank in range(processes):
            rank_environment = {
                "WORLD_SIZE": processes,
                "RANK": rank,
                "LOCAL_RANK": 0 if nodes else rank,
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": port,
                "TORCHELASTIC_ERROR_FILE": f"{directory}/{rank}/error.json",
            }
            environment = os.environ | (rank_environment if processes > 1 else {}) | (env or {})
            argv = [str(argument).replace("{rank}", str(rank)) for argument in arguments]
            streams = {1: stdout_path or self.log_path, 2: self.log_path}
            self.processes.append(
                FORK_SERVER.Process(target=_run_rank, args=(program, argv, environment, streams, prepare))
            )
            self.processes[-1].start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.processes:
            process.kill()
            process.join()

    @property
    def output(self):
        return self.log_path.read_text()

    def wait_for_exit_codes(self, ranks=slice(None)):
        """The code is None for a rank that is still running after the timeout."""
        for process in self.processes[ranks]:
            process.join(TIMEOUT_SECONDS)
        return [process.exitcode for process in self.processes[ranks]]


def _run_rank(program, argv, env, streams, prepare):
    import numpy as np
    import torch

    os.environ.clear()
    os.environ.update({name: str(value) for name, value in env.items()})
    for descriptor, path in streams.items():
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.argv = ["wbgan", *argv]
    # Like new interpreters, the ranks must not share the state of the global random number generators.
    np.random.seed()
    torch.default_generator.seed()
    if prepare:
        prepare()
    program()
