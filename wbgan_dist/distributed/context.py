"""Select the device, join a distributed job, and communicate over its CPU process group."""

import atexit
import ctypes
import os
import re
import socket
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, Literal, NamedTuple, NoReturn, cast

import torch
import torch.distributed as dist
from torch import Tensor

from wbgan_dist.distributed.launchers import abort_process
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.files import format_error


class TorchBuild(NamedTuple):
    """A published build of torch."""

    torch_version: str
    cuda_version: str
    capabilities: range


CURRENT_BUILD = TorchBuild("2.16", "13.2", range(75, 130))
# The last one for CUDA 12 drivers and for Maxwell, Pascal and Volta (pytorch/pytorch#190385).
LEGACY_BUILD = TorchBuild("2.14", "12.6", range(50, 100))


def select_device_type() -> Literal["cuda", "cpu"]:
    """Raise `UserError` for a GPU that torch cannot use, instead of silently falling back to the CPU."""
    from accelerate.utils import parse_flag_from_env

    if parse_flag_from_env("ACCELERATE_USE_CPU"):
        return "cpu"
    with warnings.catch_warnings(action="ignore"):  # the errors below replace the warnings of torch
        if torch.cuda.is_available():
            _check_compute_capability(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
            return "cuda"
        _check_no_unusable_gpu()
        return "cpu"


def _check_compute_capability(index: int) -> None:
    if torch.version.cuda is None:  # ROCm
        return
    major, minor = torch.cuda.get_device_capability(index)
    capability = 10 * major + minor
    # Machine code (sm) runs on later GPUs of the same major version, and PTX (compute) on all later ones.
    for code_type, target in re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list())):
        if int(target) <= capability and (code_type == "compute" or int(target) // 10 == major):
            return
    builds = [build for build in (CURRENT_BUILD, LEGACY_BUILD) if capability in build.capabilities]
    _raise_gpu_error(
        f"it has no code for the {torch.cuda.get_device_name(index)}, of compute capability {major}.{minor}",
        f"Install {_format_install_hint(builds[0])}" if builds else "Use another GPU",
    )


def _check_no_unusable_gpu() -> None:
    # NVML's count of visible GPUs, or -1 on failure. No public function returns it in every build.
    gpu_count = torch.cuda._device_count_nvml()
    if gpu_count == 0:
        return
    try:
        torch.cuda.init()
    except AssertionError:
        if gpu_count > 0:
            _raise_gpu_error("it was built without CUDA", f"Install {_format_install_hint(CURRENT_BUILD)}")
    except RuntimeError as error:
        if match := re.search(r"too old \(found version (\d+)0(\d)0\)", str(error)):
            hint = "Update it to release 580 or later"
            if match[1] == "12":
                hint += f", or for a GPU older than Blackwell install {_format_install_hint(LEGACY_BUILD)}"
            _raise_gpu_error(f"the NVIDIA driver is too old, for CUDA {match[1]}.{match[2]}", hint)
        if gpu_count > 0:
            _raise_gpu_error(str(error).splitlines()[0].rstrip("."), "Check the driver with nvidia-smi")


def _format_install_hint(build: TorchBuild) -> str:
    """`--force-reinstall` would also replace NumPy, Pillow and fsspec with the copies in PyTorch's index."""
    index_url = f"https://download.pytorch.org/whl/cu{build.cuda_version.replace('.', '')}"
    instruction = (
        f"torch {build.torch_version} for CUDA {build.cuda_version}: `pip uninstall --yes torch torchvision "
        f'&& pip install "torch=={build.torch_version}.*" torchvision --index-url {index_url}`'
    )
    if build == LEGACY_BUILD:
        instruction += " (pip reports that wbgan-dist requires a newer torch, but installs it)"
    return instruction


def _raise_gpu_error(cause: str, hint: str) -> NoReturn:
    raise UserError(
        f"Torch {torch.__version__} cannot use the GPU of {socket.gethostname()}: {cause}. {hint}. "
        'To run on the CPU, set CUDA_VISIBLE_DEVICES="".'
    )


GLOO_HINT = (
    "Gloo connects the hosts even where NCCL connects the GPUs: set GLOO_SOCKET_IFNAME to the network "
    "interface that the nodes share, as `ip address` names it."
)
NCCL_HINT = (
    "NCCL_DEBUG=INFO logs how NCCL connects the GPUs, and NCCL_SOCKET_IFNAME selects its network interface."
)


@contextmanager
def guard_rendezvous(world_size: int, timeout_seconds: float) -> Iterator[None]:
    """Limit the time to join, since torch has one timeout for joining and for all later collectives."""
    timeout_message = (
        f"The {world_size} processes did not all join within {timeout_seconds} s. "
        f"{_format_address_hint()} {GLOO_HINT} {NCCL_HINT}"
    )
    timer = threading.Timer(timeout_seconds, abort_process, [timeout_message])
    timer.start()
    try:
        yield
    except RuntimeError as error:  # Gloo does not raise `DistError`
        raise UserError(_format_join_error(error, world_size)) from error
    finally:
        timer.cancel()


def _format_join_error(error: RuntimeError, world_size: int) -> str:
    """Since torch 2.15, NCCL also connects inside `init_process_group`."""
    reason = " ".join(str(error).partition("\nException raised from")[0].split()).rstrip(".")
    if "NCCL" in reason and (last_error := _get_nccl_last_error()) not in reason:
        reason += f": {last_error}"
    # NCCL goes on to suggest sharing the GPU, which training does not support.
    if duplicate := re.search("Duplicate GPU detected|Multiple Ranks are using the same GPU", reason):
        return f'NCCL reports "{duplicate[0]}". Start one process for each GPU.'
    if "EADDRINUSE" in reason:
        hint = "Set MASTER_PORT, or the launcher's port option, to a free port."
    elif "NCCL" in reason:
        hint = f"Look for an error on the other nodes. {NCCL_HINT}"
    else:
        hint = f"{_format_address_hint()} {GLOO_HINT}"
    return f"The {world_size} processes did not all join: {reason}. {hint}"


def _get_nccl_last_error() -> str:
    """Torch 2.16 reports only NCCL's error code, such as "invalid usage", and has no binding for the text."""
    for library in (None, torch._C.__file__):  # the linker's order: LD_PRELOAD, then torch's dependencies
        if get_last_error := getattr(ctypes.CDLL(library), "ncclGetLastError", None):
            get_last_error.restype = ctypes.c_char_p
            return get_last_error(None).decode(errors="replace").strip(". \n")
    return ""


def _format_address_hint() -> str:
    return (
        "Look for an error on the other nodes, and check that they reach "
        f"{os.environ.get('MASTER_ADDR')}, port {os.environ.get('MASTER_PORT')}."
    )


# One rank may index a data set or download weights while the others wait. The watchdog detects dead ranks.
COLLECTIVE_TIMEOUT = timedelta(hours=6)
JOIN_TIMEOUT_SECONDS = 900  # a node may take minutes to import torch from a busy file system


@dataclass(frozen=True)
class DistributedContext:
    rank: int
    world_size: int
    local_rank: int
    device: torch.device
    cpu_group: dist.ProcessGroup | None  # Gloo, so its collectives never synchronize with a GPU

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def is_node_main(self) -> bool:
        return self.local_rank == 0

    def get_local_range(self, count: int) -> range:
        """Return this rank's contiguous part of `range(count)`, which may be empty."""
        return range(count * self.rank // self.world_size, count * (self.rank + 1) // self.world_size)

    def get_node_indices(self, count: int) -> list[int]:
        """Return the local ranges of all ranks on this node, concatenated. This is a collective."""
        ranges = self.all_gather_object((local_host := socket.gethostname(), self.get_local_range(count)))
        return [index for host, indices in ranges if host == local_host for index in indices]

    def all_gather_object[T](self, value: T) -> list[T]:
        """Return every rank's `value` in rank order. The values are pickled, so keep them small."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, group=self.cpu_group)
        return values

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Synchronize on exit, and raise any rank's `UserError` or `OSError` on every rank.

        The block must not call a collective.
        """
        local_message = None
        try:
            yield
        except (UserError, OSError) as error:
            local_message = format_error(error)
        for message in self.all_gather_object(local_message):
            if message is not None:
                raise UserError(message)

    def run_on_rank[T](self, function: Callable[[], T], source: int) -> T:
        """Call `function` on rank `source` only, and return its result on every rank."""
        with self.propagate_errors():
            results: list[Any] = [function() if self.rank == source else None]
        if self.world_size > 1:
            dist.broadcast_object_list(results, source, self.cpu_group)
        return results[0]

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        return self.run_on_rank(function, 0)


@cache
def get_distributed_context() -> DistributedContext:
    """Join the job that the launcher started. Without a launcher, the world size is 1."""
    from accelerate import PartialState

    world_size = int(os.environ.get("WORLD_SIZE", 1))
    # Without `cpu`, `PartialState` ignores `accelerate launch --cpu`, and creates no group without a GPU.
    cpu = select_device_type() == "cpu"
    with guard_rendezvous(world_size, JOIN_TIMEOUT_SECONDS):
        state = PartialState(cpu=cpu, timeout=COLLECTIVE_TIMEOUT)
        cpu_group = create_cpu_group(COLLECTIVE_TIMEOUT) if state.num_processes > 1 else None
    if state.num_processes != world_size:
        raise UserError(
            f"WORLD_SIZE is {world_size}, but {state.num_processes} processes connected. "
            "Start the job with `accelerate launch --multi_gpu` or `torchrun`."
        )
    if dist.is_initialized():
        # Gloo's threads free their last tensors late, and abort the process if Python has finalized.
        atexit.register(time.sleep, 0.2)
        atexit.register(state.destroy_process_group)
    device = state.device if state.device.type == "cuda" else torch.device("cpu")
    return DistributedContext(
        state.process_index, state.num_processes, state.local_process_index, device, cpu_group
    )


def create_cpu_group(timeout: timedelta) -> dist.ProcessGroup:
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))


def reduce_sum_to_rank_zero(context: DistributedContext, local: Tensor) -> Tensor:
    """Return the sum of `local` over ranks on rank 0. The result on other ranks is undefined."""
    if context.world_size == 1:
        return local
    total = local.cpu()
    dist.reduce(total, dst=0, group=context.cpu_group)
    return total.to(local.device)


def broadcast_tensors(
    context: DistributedContext, source: int, make_tensors: Callable[[], dict[str, Tensor]]
) -> dict[str, Tensor]:
    """Call `make_tensors` on rank `source`, and broadcast them. Pickling them would make an extra copy."""
    with context.propagate_errors():
        tensors = make_tensors() if context.rank == source else {}
    if context.world_size == 1:
        return tensors
    shapes = context.run_on_rank(
        lambda: {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}, source
    )
    for name, (shape, dtype) in shapes.items():
        tensors[name] = (
            tensors[name].cpu().contiguous() if name in tensors else torch.empty(shape, dtype=dtype)
        )
        dist.broadcast(tensors[name], src=source, group=context.cpu_group)
    return tensors


def gather_rows_to_rank_zero(context: DistributedContext, rows: Tensor) -> Tensor:
    """Concatenate all ranks' `rows` on rank 0. Other ranks return their own `rows`."""
    counts = context.all_gather_object(len(rows))
    if not context.is_main:
        dist.send(rows.cpu(), dst=0, group=context.cpu_group)
        return rows
    parts = [rows]
    for rank, count in enumerate(counts[1:], start=1):
        part = torch.empty(count, rows.shape[1], dtype=rows.dtype)
        dist.recv(part, src=rank, group=context.cpu_group)
        parts.append(part.to(rows.device))
    return torch.cat(parts) if len(parts) > 1 else rows
