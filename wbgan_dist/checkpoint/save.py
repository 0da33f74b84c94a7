"""Write a run's first checkpoint and start records, and later checkpoints in the background."""

import platform
import shutil
import subprocess
import time
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from wbgan_dist.checkpoint.records import (
    Record,
    append_records,
    find_best_evaluations,
    get_rollback_steps,
    read_evaluations,
    read_starts,
    write_metrics,
)
from wbgan_dist.checkpoint.run_directory import RunDirectory, archive_later_files
from wbgan_dist.checkpoint.serialization import (
    Checkpoint,
    Health,
    Manifest,
    get_checkpoint_directory,
    list_checkpoints,
    list_current_checkpoints,
    list_parts,
    read_checkpoint,
    remove_checkpoint,
    write_checkpoint,
)
from wbgan_dist.config.presets import PER_LAUNCH_DEFAULTS, TRAINING_KEYS, get_layers, to_yaml
from wbgan_dist.config.schema import Config
from wbgan_dist.data.dataset import Dataset
from wbgan_dist.distributed.context import DistributedContext, broadcast_tensors
from wbgan_dist.distributed.launchers import get_slurm_attempt, mark_run_as_opened
from wbgan_dist.system.files import fsync_path, write_atomically
from wbgan_dist.system.run_layout import CONFIG_FILE, METRICS_FILE, STARTS_FILE

StateParts = dict[str, dict[str, Tensor]]


class TrainingState(Protocol):
    """Each method is a collective."""

    def state_dict(self) -> StateParts: ...

    def load_state_dict(self, parts: StateParts, /) -> None: ...

    def check_replicas(self, context: DistributedContext) -> None: ...


def get_part_sizes(state: TrainingState) -> dict[str, int]:
    """Return the size of each checkpoint part in bytes."""
    return {name: sum(tensor.nbytes for tensor in part.values()) for name, part in state.state_dict().items()}


def verify_checkpoint(directory: Path) -> Manifest:
    """Verify the checksum of every part, with one part in memory at a time."""
    for part in list_parts(directory):
        read_checkpoint(directory, [part])
    return read_checkpoint(directory, []).manifest


def load_training_state(
    state: TrainingState, checkpoint_directory: Path | None, context: DistributedContext, source_rank: int
) -> None:
    """Broadcast each part from `source_rank`: from the checkpoint if it has the part, else from `state`.

    No rank holds more than one part at a time.
    """
    current_state = state.state_dict()

    def get_part(part: str) -> dict[str, Tensor]:
        if checkpoint_directory and part in list_parts(checkpoint_directory):
            return read_checkpoint(checkpoint_directory, [part]).parts[part]
        return current_state[part]

    for part in current_state:
        state.load_state_dict({part: broadcast_tensors(context, source_rank, partial(get_part, part))})


def write_checkpoint_if_missing(state: TrainingState, manifest: Manifest, directory: RunDirectory) -> None:
    parts = state.state_dict()

    def write_if_missing(run: Path) -> None:
        if manifest.step not in list_checkpoints(run):
            write_checkpoint(Checkpoint(manifest, copy_to_host(parts)), run)

    directory.run_on_writer_ranks(write_if_missing)


def copy_to_host(parts: StateParts) -> StateParts:
    """Return a CPU copy, which later steps do not modify."""
    return {
        part: {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
        for part, tensors in parts.items()
    }


def initialize_run(
    directory: RunDirectory,
    config: Config,
    state: TrainingState,
    features: list[str],
    dataset: Dataset,
    classes: dict[str, int],
    feature_checksums: dict[str, str],
) -> Manifest:
    """Broadcast rank 0's state and save it as step 0.

    `features` names the feature networks that the weights from `run.init_from` were trained with.
    """
    manifest = Manifest(
        run=directory.context.run_on_rank_zero(lambda: uuid.uuid4().hex),
        step=0,
        config=config.model_dump(mode="json"),
        fingerprint=dataset.fingerprint,
        recipe=dataset.recipe,
        classes=classes,
        features=features,
        seconds=0,
        presets=list(get_layers(config).preset_names),
        user_keys=sorted(get_layers(config).user_keys & TRAINING_KEYS),
        feature_checksums=feature_checksums,
    )
    load_training_state(state, None, directory.context, source_rank=0)
    directory.run_on_writer_ranks(_remove_empty_run)
    write_checkpoint_if_missing(state, manifest, directory)
    directory.run_on_writer_ranks(lambda run: write_metrics(run, []))
    return manifest


def _remove_empty_run(run: Path) -> None:
    """Remove the files of a run that never took a step. Its checkpoint goes last, in case of a kill."""
    archive_later_files(run, step=-1, include_checkpoints=False)
    for name in (CONFIG_FILE, METRICS_FILE):
        (run / name).unlink(missing_ok=True)
    if (initial_checkpoint := get_checkpoint_directory(run, 0)).exists():
        remove_checkpoint(initial_checkpoint)


def record_start(
    run: Path,
    config: Config,
    manifest: Manifest,
    devices: list[str],
    precision: str,
    earlier_starts: list[Record],
    details: Record,
) -> None:
    """Write config.yaml, and append to starts.jsonl a record that includes `details`."""
    slurm_job, slurm_restart = get_slurm_attempt()
    with write_atomically(run / CONFIG_FILE) as path:
        path.write_text(to_yaml(config), encoding="utf-8")
    start = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "run": manifest.run,
        "step": manifest.step,
        "versions": {name: version(name) for name in ("wbgan-dist", "torch", "accelerate", "numpy")}
        | {"python": platform.python_version(), "cuda": torch.version.cuda},
        "revision": _get_git_revision(),
        "devices": devices,
        "precision": precision,
        "working_folder": str(Path.cwd()),  # the base of relative paths in the config
        "slurm_job": slurm_job,
        "slurm_restart": slurm_restart,
        "config": config.to_flat_dict(),
        **details,
    }
    with write_atomically(run / STARTS_FILE) as path:
        append_records(path, [*earlier_starts, start])
    mark_run_as_opened(run)


def _get_git_revision() -> str | None:
    """Return the commit hash, when running from a git checkout."""
    root = Path(__file__).resolve().parents[2]
    if not (root / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=40"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None


class Checkpointer(ExitStack):
    """Writes checkpoints on a background thread, and prunes old ones. `manifest` is that of the latest."""

    def __init__(
        self, directory: RunDirectory, config: Config, state: TrainingState, manifest: Manifest
    ) -> None:
        super().__init__()
        self.directory, self.config, self.state, self.manifest = directory, config, state, manifest
        self._save_time = time.monotonic()
        self._executor = self.enter_context(ThreadPoolExecutor(1, "checkpoint"))
        self._write_future: Future[None] | None = None

    @property
    def is_save_requested(self) -> bool:
        """Whether `checkpoint.minutes` have passed, or a write failed, which `save` raises on all ranks."""
        future = self._write_future
        has_failed = future is not None and future.done() and future.exception() is not None
        return has_failed or time.monotonic() - self._save_time > 60 * self.config.checkpoint.minutes

    def save(self, step: int, seconds: float, health: Health, total_steps: int | None) -> None:
        """All ranks must call this. It blocks only for the previous write and the device-to-host copy."""
        self.wait_for_write()
        self.state.check_replicas(self.directory.context)
        parts = self.state.state_dict()
        config = self.config.replace(PER_LAUNCH_DEFAULTS).model_dump(mode="json")
        fields = {
            "step": step,
            "seconds": seconds,
            "config": config,
            "health": health,
            "total_steps": total_steps,
        }
        self.manifest, self._save_time = self.manifest.model_copy(update=fields), time.monotonic()
        if self.directory.is_writer:
            write = partial(self._write_and_prune, Checkpoint(self.manifest, copy_to_host(parts)))
            self._write_future = self._executor.submit(self.directory.retry_on_disk_full, write)

    def wait_for_write(self) -> None:
        self.directory.run_on_writer_ranks(lambda run: self._write_future and self._write_future.result())

    def _write_and_prune(self, checkpoint: Checkpoint, run: Path) -> None:
        fsync_path(run / METRICS_FILE)
        if checkpoint.manifest.step not in list_checkpoints(run):  # an earlier attempt may have written it
            write_checkpoint(checkpoint, run)
        directories, starts = list_current_checkpoints(run), read_starts(run)
        evaluations = [
            record
            for record in read_evaluations(run)
            if record["generator"] == "ema" and record["step"] in directories
        ]
        retained_steps = {
            *list(directories)[-self.config.checkpoint.keep :],
            *checkpoint.manifest.health.healthy_steps,
            *(record["step"] for record in find_best_evaluations(evaluations).values()),
            *(start["step"] for start in starts if start.get("finished")),
            *get_rollback_steps(starts)[-1:],
        }
        for step in directories.keys() - retained_steps:
            remove_checkpoint(directories[step])
