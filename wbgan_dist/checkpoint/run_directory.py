"""A run directory: its lock, its writer ranks, its heartbeat and rollbacks."""

import errno
import os
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from wbgan_dist.checkpoint import records
from wbgan_dist.checkpoint.records import Status, write_status
from wbgan_dist.checkpoint.serialization import list_checkpoints
from wbgan_dist.distributed.context import DistributedContext
from wbgan_dist.system.console import log_info, log_warning
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.files import TEMPORARY_PREFIX_GLOB, fsync_path, lock_file
from wbgan_dist.system.run_layout import (
    CHECKPOINTS_DIRECTORY,
    CONFIG_FILE,
    GENERATORS_DIRECTORY,
    LOCK_FILE,
    METRICS_FILE,
    SAMPLES_DIRECTORY,
    STARTS_FILE,
    STATUS_FILE,
)

MARKER_GLOB = ".job-" + "[0-9a-f]" * 32
ROLLED_BACK_DIRECTORY = "rolled-back"
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
MIN_HEARTBEAT_SECONDS = 2  # between writes of a changed status
MAX_HEARTBEAT_SECONDS = 15  # between writes of an unchanged status


class RunDirectory:
    """On a shared file system, rank 0 is the writer. Otherwise each node has a writer and a complete copy.

    `lock` and `run_on_writer_ranks` are collectives.
    """

    def __init__(self, path: Path, context: DistributedContext) -> None:
        self.path, self.context = path, context
        self.is_writer = context.is_node_main  # until `lock` determines which nodes share a copy
        self.has_moved = False
        self.get_disk_full_timeout: Callable[[], float] = lambda: 0  # in seconds
        self._marker_name = ""  # of the file that identifies the directory as this job's
        self._descriptor = -1  # of the locked directory
        self._initial_target = os.path.realpath(path)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Lock the directory. If the job ends without a checkpoint, remove what this call created."""
        context = self.context
        new_paths = [
            path for path in (self.path / LOCK_FILE, self.path, *self.path.parents) if not path.exists()
        ]
        marker = self.path / f".job-{context.run_on_rank_zero(lambda: uuid.uuid4().hex)}"
        self.is_writer = False
        with ExitStack() as resources:
            # Rank 0 goes first. Another node becomes a writer only if it does not see a marker of this job.
            for is_candidate in (context.is_main, context.is_node_main and not context.is_main):
                with context.propagate_errors():
                    if is_candidate and _create_marker(marker):
                        self.is_writer = True
                        self._acquire_lock(resources, marker)
                        self._marker_name, self._descriptor = marker.name, os.open(self.path, os.O_RDONLY)
                        resources.callback(self._clean_up, new_paths)
            for stale_marker in set(self.path.glob(MARKER_GLOB)) - {marker} if self.is_writer else ():
                stale_marker.unlink()
            yield

    def resolve_path(self) -> Path:
        """Return the current path of the locked directory, which the user may have renamed or deleted."""
        if self._marker_name and (not (self.path / self._marker_name).exists() or self._is_link_to_copy()):
            path = Path(f"/proc/self/fd/{self._descriptor}").resolve()
            if not (path / self._marker_name).exists():
                raise UserError(
                    f"run.dir={self.path} was deleted, replaced or moved during training (its file "
                    f"{self._marker_name} is missing), so this job stops without saving."
                )
            log_warning(f"run.dir={self.path} was moved to {path}. Training saves there and stops.")
            self.path, self.has_moved = path, True
        return self.path

    def _is_link_to_copy(self) -> bool:
        """Whether a symbolic link in the path now leads to another directory. A copy has the marker too."""
        has_new_target = os.path.realpath(self.path) != self._initial_target
        return has_new_target and not self.path.samefile(f"/proc/self/fd/{self._descriptor}")

    def run_on_writer_ranks[T](self, function: Callable[[Path], T]) -> T | None:
        """Return `function(path)` on writers, and None elsewhere. Errors are raised on all ranks."""
        with self.context.propagate_errors():
            result = self.retry_on_disk_full(function) if self.is_writer else None
        return result

    def retry_on_disk_full[T](self, function: Callable[[Path], T]) -> T:
        """Return `function(path)`, retrying each second while the disk is full. It must be safe to retry."""
        start_time, has_warned = time.monotonic(), False
        while True:
            path = self.resolve_path()
            try:
                return function(path)
            except (OSError, UserError) as error:
                if self.resolve_path() != path:  # renamed during the call
                    continue
                cause = error if isinstance(error, OSError) else error.__cause__
                is_disk_full = getattr(cause, "errno", None) in DISK_FULL_ERRNOS
                if not is_disk_full or time.monotonic() - start_time >= self.get_disk_full_timeout():
                    raise
            if not has_warned:
                has_warned = True
                log_warning(f"The disk of {self.path} is full. Training waits until space is freed.")
            time.sleep(1)

    def _acquire_lock(self, resources: ExitStack, marker: Path) -> None:
        try:
            resources.enter_context(lock_file(self.path / LOCK_FILE, wait=False))
        except OSError as error:
            marker.unlink(missing_ok=True)
            raise UserError(
                f"Another job is training in {self.path}{_describe_running_job(self.path)}. "
                "Stop it, or choose another run.dir."
                if isinstance(error, BlockingIOError)
                else f"Cannot lock {self.path}: {error.strerror}. run.dir must support file locks."
            ) from error

    def _clean_up(self, new_paths: list[Path]) -> None:
        os.close(self._descriptor)
        with suppress(OSError):  # the directory is no longer this job's, or one of `new_paths` is not empty
            (self.path / self._marker_name).unlink()
            if not (self.path / CHECKPOINTS_DIRECTORY).exists():
                for path in new_paths:
                    path.unlink() if path == self.path / LOCK_FILE else path.rmdir()


def _describe_running_job(run: Path) -> str:
    status, starts = records.read_status(run), records.read_starts(run)
    if not (status and status.state == "running" and starts):  # the job is still starting
        return ""
    slurm_job = f", Slurm job {job_id}" if (job_id := starts[-1].get("slurm_job")) else ""
    return f" (last recorded: host {status.host}, PID {status.pid}{slurm_job})"


def _create_marker(marker: Path) -> bool:
    """Return False if another rank has created it. Exclusive creation is atomic on NFS too."""
    try:
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch(exist_ok=False)
    except OSError as error:
        if isinstance(error, FileExistsError) and marker.parent.is_dir():
            return False
        if link := next((path for path in marker.parents if path.is_symlink() and not path.exists()), None):
            raise UserError(f"{link} links to {link.readlink()}, which does not exist.") from error
        raise UserError(
            f"Cannot write in {marker.parent}: {error.strerror}. Choose another run.dir."
        ) from error
    return True


class Heartbeat:
    """Rewrites status.json from `status` on a thread, so that a stale file indicates a dead job.

    The first call of `finish` or `fail` sets the final state.
    """

    def __init__(self, directory: RunDirectory, status: Status) -> None:
        self.directory = directory
        self.status = status.model_copy(update={"host": socket.gethostname(), "pid": os.getpid()})
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._write_periodically, name="heartbeat", daemon=True)

    def __enter__(self) -> Self:
        self.directory.run_on_writer_ranks(self._write_status)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop_event.set()
        self._thread.join()

    def finish(self, state: str, step: int, reason: str | None = None) -> Status:
        """All ranks must call this."""
        self.__exit__()
        self.status = self.status.model_copy(update={"state": state, "step": step, "reason": reason})
        self.directory.run_on_writer_ranks(self._write_status)
        return self.status

    def fail(self, reason: str) -> None:
        """Any thread may call this. It is not a collective."""
        if self.directory.is_writer and not self._stop_event.is_set():
            self.__exit__()
            self.status.state, self.status.reason = "failed", reason
            with suppress(OSError, UserError):
                self._write_status(self.directory.resolve_path())

    def _write_periodically(self) -> None:
        while self.directory.is_writer and not self._stop_event.wait(MIN_HEARTBEAT_SECONDS):
            if (
                self.status != self._last_status
                or time.monotonic() - self._write_time > MAX_HEARTBEAT_SECONDS
            ):
                with suppress(OSError, UserError):  # such as a full disk; the next iteration retries
                    self._write_status(self.directory.resolve_path())

    def _write_status(self, run: Path) -> None:
        self.status.updated = time.time()
        status = self.status.model_copy()
        write_status(run, status)
        self._last_status, self._write_time = status, time.monotonic()


def archive_later_files(run: Path, step: int, *, include_checkpoints: bool) -> None:
    """Move the grids, snapshots and checkpoints after `step` to a new directory under `rolled-back/`."""

    def find_outputs(pattern: str) -> list[Path]:
        return [
            file for name in (SAMPLES_DIRECTORY, GENERATORS_DIRECTORY) for file in (run / name).glob(pattern)
        ]

    for partial_file in find_outputs(f"{TEMPORARY_PREFIX_GLOB}step-*"):  # left by a killed job
        partial_file.unlink()
    outputs = [file for file in find_outputs("step-*") if records.parse_step_from_name(file) > step]
    checkpoints = list_checkpoints(run) if include_checkpoints else {}
    later_checkpoints = [directory for saved_step, directory in checkpoints.items() if saved_step > step]
    if not (outputs or later_checkpoints):
        return
    destination = run / ROLLED_BACK_DIRECTORY / uuid.uuid4().hex[:6]
    destination.mkdir(parents=True)
    if later_checkpoints:  # with copies of the records, the destination is a complete run directory
        (destination / CHECKPOINTS_DIRECTORY).mkdir()
        for name in (CONFIG_FILE, METRICS_FILE, STARTS_FILE, STATUS_FILE):
            if (run / name).exists():
                shutil.copy(run / name, destination)
    for directory in later_checkpoints:  # oldest first: after a kill, the run still has its newest
        directory.rename(destination / CHECKPOINTS_DIRECTORY / directory.name)
    for file in outputs:
        file.rename(destination / file.name)
    moved = "Checkpoints, samples" if later_checkpoints else "Samples"
    log_info(f"{moved} and generators of the steps that will be repeated were moved to {destination}.")


def truncate_metrics(directory: RunDirectory, step: int, source_rank: int) -> None:
    """Give every writer the metrics of `source_rank` up to `step`, in chunks to bound the memory."""
    chunks = records.read_log_chunks(directory.path, step)
    temporary_path = directory.path / f".rewound-{METRICS_FILE}"
    try:
        directory.run_on_writer_ranks(lambda run: temporary_path.write_bytes(b""))
        while chunk := directory.context.run_on_rank(lambda: next(chunks, b""), source_rank):
            directory.run_on_writer_ranks(lambda run: records.append_bytes(temporary_path, chunk))
        directory.run_on_writer_ranks(lambda run: fsync_path(temporary_path))
        directory.run_on_writer_ranks(lambda run: temporary_path.replace(run / METRICS_FILE))
    finally:
        if directory.is_writer:
            temporary_path.unlink(missing_ok=True)
