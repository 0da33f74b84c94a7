"""Errors while the process groups are created."""

import ctypes
import socket
from functools import partial

import pytest
import torch.distributed as dist
from jobs import run_failing_job

from wbgan_dist.distributed import context

NCCL_FAILURE = "Failed to initialize NCCL communicator: invalid usage (run with NCCL_DEBUG=WARN for details)"
DUPLICATE_GPU = "Multiple Ranks are using the same GPU/Partition. Set NCCL_MULTI_RANK_GPU_ENABLE=1"


def fail_nccl_initialization(last_error=None):
    """Raise torch 2.16's error. Without `last_error`, a call to the real NCCL records one."""

    def init_process_group(*arguments, **options):
        if last_error:
            context._get_nccl_last_error = lambda: last_error
        else:
            ctypes.CDLL("libnccl.so.2").ncclCommCount(None, None)
        raise RuntimeError(NCCL_FAILURE)

    dist.init_process_group = init_process_group


def test_duplicate_gpu_error_suggests_one_process_per_gpu():
    output = run_failing_job("doctor", processes=2, prepare=partial(fail_nccl_initialization, DUPLICATE_GPU))
    assert "using the same GPU" in output and "one process for each GPU" in output
    assert "IFNAME" not in output and "NCCL_MULTI_RANK_GPU_ENABLE" not in output


@pytest.mark.skipif(not dist.is_nccl_available(), reason="This build of torch has no NCCL.")
def test_nccl_error_includes_nccl_last_error():
    output = run_failing_job("doctor", processes=2, prepare=fail_nccl_initialization)
    assert "comm argument is NULL" in output and "NCCL_SOCKET_IFNAME" in output
    assert "GLOO_SOCKET_IFNAME" not in output


def test_gloo_error_names_the_interface_variable():
    assert "set GLOO_SOCKET_IFNAME" in run_failing_job(
        "doctor", processes=2, env={"GLOO_SOCKET_IFNAME": "absent0"}
    )


def test_port_in_use_error_has_no_gloo_hint():
    with socket.create_server(("127.0.0.1", 0)) as server:
        environment = {"WORLD_SIZE": 2, "RANK": 0, "LOCAL_RANK": 0, "MASTER_ADDR": "127.0.0.1"}
        output = run_failing_job("doctor", env=environment | {"MASTER_PORT": server.getsockname()[1]})
    assert "to a free port" in output and "GLOO_SOCKET_IFNAME" not in output
