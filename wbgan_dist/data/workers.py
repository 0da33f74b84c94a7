"""A pool of worker processes that exit when their parent does."""

import gc
import multiprocessing
import os
import signal
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from queue import SimpleQueue
from typing import Any, Self

from PIL import Image

from wbgan_dist.system.errors import UserError


def count_cpu_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class WorkerPool:
    """Workers are forked, like a DataLoader's.

    A spawned worker would take seconds to import webdataset, run the caller's `__main__` again, and lack
    its Pillow plug-ins. A fork deadlocks if it needs a lock that another thread held, so tasks must not use
    torch, whose threads are running, and a pool must not be entered while a progress bar is displayed.

    Each worker has a separate pipe, which closes if it dies. ProcessPoolExecutor shares one pipe, and hangs
    if a worker is killed while sending a message.
    """

    def __init__(self, worker_count: int) -> None:
        self.worker_count = worker_count
        self._processes: list[BaseProcess] = []
        self._idle_pipes: SimpleQueue[Connection] = SimpleQueue()
        self._threads = ThreadPoolExecutor(worker_count, "workers")

    def __enter__(self) -> Self:
        context = multiprocessing.get_context("fork")
        for _ in range(self.worker_count):
            parent_pipe, child_pipe = context.Pipe()
            with child_pipe, warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".* is multi-threaded, use of fork", DeprecationWarning)
                self._processes.append(context.Process(target=_run_worker, args=(child_pipe, os.getpid())))
                self._processes[-1].start()
            self._idle_pipes.put(parent_pipe)
        return self

    def __exit__(self, *exception: object) -> None:
        """Kill the workers, which fails all running and queued tasks immediately."""
        for process in self._processes:
            process.kill()
        self._threads.shutdown()
        for process in self._processes:
            process.join()
        while not self._idle_pipes.empty():
            self._idle_pipes.get().close()

    def submit[R](self, function: Callable[..., R], *arguments: Any) -> Future[R]:
        try:
            return self._threads.submit(self._call_worker, function, arguments)
        except RuntimeError:  # another thread has shut the pool down
            raise _make_worker_error() from None

    def map[T, R](self, function: Callable[[T], R], tasks: Iterable[T]) -> Iterator[R]:
        """Yield the results in order, with a bounded number of pending tasks to limit memory."""
        pending: deque[Future[R]] = deque()
        for task in tasks:
            pending.append(self.submit(function, task))
            if len(pending) > 4 * self.worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def _call_worker[R](self, function: Callable[..., R], arguments: tuple) -> R:
        pipe = self._idle_pipes.get()
        try:
            pipe.send((function, arguments))
            result, error = pipe.recv()
        except (EOFError, OSError):
            raise _make_worker_error() from None
        finally:
            self._idle_pipes.put(pipe)
        if error:
            raise error
        return result


def _make_worker_error() -> UserError:
    return UserError("An image decoding worker was killed, probably by the out-of-memory killer. Run again.")


def _run_worker(pipe: Connection, parent_pid: int) -> None:
    gc.freeze()  # the parent's garbage may hold CUDA tensors, which a child must not free
    Image.core.set_blocks_max(4)  # reuse image buffers to avoid page faults
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(signal_number, signal.SIG_IGN)  # the parent needs data until it has stopped

    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((function(*arguments), None))
        except Exception as error:
            if not isinstance(error, UserError):
                error.add_note(traceback.format_exc())  # a traceback is not pickled
            pipe.send((None, error))
