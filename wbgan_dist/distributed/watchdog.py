"""Abort the job when a rank dies or hangs. NCCL's watchdog does not monitor replayed CUDA graphs."""

import math
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Self

import torch.distributed as dist

from wbgan_dist.distributed.context import DistributedContext, create_cpu_group
from wbgan_dist.distributed.launchers import abort_process
from wbgan_dist.system.errors import UserError

RESUME_HINT = "A run resumes from its last checkpoint when started again."
PEER_EXITED_MESSAGE = "Another process stopped; see its error message."


class Watchdog:
    """A thread on each rank that exchanges a heartbeat with the other ranks once a second."""

    def __init__(self, context: DistributedContext, peer_timeout: float, stall_timeout: float) -> None:
        self.peer_timeout, self.stall_timeout = peer_timeout, stall_timeout
        self.group = None
        if context.world_size > 1:
            context.all_gather_object(None)  # a barrier, so that a slow start does not count as a timeout
            self.group = create_cpu_group(timedelta(seconds=peer_timeout))
        self.idle_seconds = -math.inf  # counts heartbeats, so it excludes time spent suspended
        self.exit_requested, self.peer_exited = threading.Event(), False
        self.failure: str | None = None
        self.on_failure: Callable[[str], None] = lambda reason: None
        self.thread = threading.Thread(target=self._monitor_peers, name="watchdog", daemon=True)

    def __enter__(self) -> Self:
        self.thread.start()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self.exit_requested.set()
        self.thread.join()
        if self.peer_exited and isinstance(error, RuntimeError):  # a collective that the peer never joined
            raise UserError(PEER_EXITED_MESSAGE) from error

    def record_progress(self) -> None:
        """Reset the stall timer. The first call starts it."""
        self.idle_seconds = 0

    def broadcast_failure(self, failure: str) -> None:
        """Return once every rank has called `on_failure`, even if its main thread is blocked in a step."""
        self.failure = failure
        self.exit_requested.set()
        self.thread.join()

    def _monitor_peers(self) -> None:
        while not any(self._all_gather(self.exit_requested.wait(1))):
            self.idle_seconds += 1
            if self.idle_seconds > self.stall_timeout:
                abort_process(
                    f"The job made no progress for {self.stall_timeout:g} s (run.stall_timeout). "
                    + RESUME_HINT
                )
        self.peer_exited = not self.exit_requested.is_set()
        if failure := next(filter(None, self._all_gather(self.failure)), None):
            self.on_failure(failure)
            self._all_gather(None)  # a barrier: the launcher kills all ranks when one exits
        if not self.exit_requested.wait(self.peer_timeout):
            abort_process(PEER_EXITED_MESSAGE)

    def _all_gather[T](self, value: T) -> list[T]:
        if self.group is None:
            return [value]
        values = [value] * self.group.size()
        try:
            dist.all_gather_object(values, value, group=self.group)
        except RuntimeError:
            abort_process(
                f"A process died, or was silent for {self.peer_timeout:g} s (run.peer_timeout). {RESUME_HINT}"
            )
        return values
