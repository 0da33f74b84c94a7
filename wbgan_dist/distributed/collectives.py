"""Collectives that can be differentiated, traced and captured. With one rank they are no-ops.

Each rank differentiates its local loss, and the gradients are then averaged. The backward passes below make
that average equal to the gradient of the loss on the global batch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# The operators under `_functional_collectives`, whose wrappers change names between releases of torch.
_ops = torch.ops._c10d_functional
_is_disabled = ContextVar("collectives_disabled", default=False)


@contextmanager
def disable_collectives() -> Iterator[None]:
    """Treat this rank's batch as the global batch."""
    token = _is_disabled.set(True)
    try:
        yield
    finally:
        _is_disabled.reset(token)


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() and not _is_disabled.get() else 1


def get_rank() -> int:
    return dist.get_rank() if get_world_size() > 1 else 0


def get_local_chunk(gathered: Tensor) -> Tensor:
    """Return the rows of `gathered` that this rank contributed."""
    return gathered if get_world_size() == 1 else gathered.chunk(get_world_size())[dist.get_rank()]


def all_reduce_mean(local: Tensor) -> Tensor:
    """Return the mean over ranks. The backward pass allows a different output gradient on each rank."""
    return local if get_world_size() == 1 else _AllReduceMean.apply(local)


def all_gather(local: Tensor) -> Tensor:
    """Concatenate all ranks' rows. The backward pass requires the same output gradient on every rank."""
    return local if get_world_size() == 1 else _AllGather.apply(local)


def broadcast(local: Tensor) -> Tensor:
    """Return rank 0's `local`. It is not differentiable."""
    return local if get_world_size() == 1 else _ops.wait_tensor(_ops.broadcast(local, 0, _get_group_name()))


def all_reduce_sum(local: Tensor) -> Tensor:
    """Return the sum over ranks. It is not differentiable."""
    if get_world_size() == 1:
        return local
    return _ops.wait_tensor(_ops.all_reduce(local.contiguous(), "sum", _get_group_name()))


def _get_group_name() -> str:
    assert dist.group.WORLD is not None
    return dist.group.WORLD.group_name


class _AllReduceMean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        return all_reduce_sum(local) / get_world_size()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        return _AllReduceMean.apply(grad_output)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        gathered = _ops.all_gather_into_tensor(local.contiguous(), get_world_size(), _get_group_name())
        return _ops.wait_tensor(gathered)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        # Every rank has the same `grad_output`, so the sum over ranks needs no communication.
        return get_world_size() * get_local_chunk(grad_output)
