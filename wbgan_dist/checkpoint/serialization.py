"""The checkpoint format: safetensors files, and a manifest with their checksums and the run's health.

`checkpoints/step-NNNNNNNN/` holds `manifest.json`, which has `format`, each file's `sha256` and the fields of
`Manifest`, and one `PART.safetensors` file for each part:

- `generator`, `average` (the generator's EMA), `critic` and `feature_critic`: the network's `state_dict`.
- `generator_adam`, `critic_adam` and `feature_critic_adam`: the optimizer's moments, `first.NAME` and
  `second.NAME`, and its count of `updates`.
- `meters`: the sums for the next log record.
- `controller`: the state of `loss.clip_target`.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from pydantic import BaseModel
from torch import Tensor

from wbgan_dist.checkpoint.records import get_rollback_steps, read_starts
from wbgan_dist.system.console import log_warning
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.files import compute_sha256, fsync_path
from wbgan_dist.system.run_layout import CHECKPOINTS_DIRECTORY, MANIFEST_FILE

CHECKPOINT_FORMAT = 2
COLLAPSE_STEPS = 2000  # of uninterrupted symptoms, after which training stops; healthy runs have brief ones
COLLAPSE_CHECKS = 3  # the minimum number of consecutive checks with symptoms
RECOVERY_STEPS = 500  # without symptoms, after which a checkpoint counts as healthy again
HEALTHY_CHECKPOINTS = 2  # exempt from pruning; two, since the newer may already be collapsing


class Health(BaseModel, frozen=True):
    """The run's history of collapse symptoms, which each checkpoint stores."""

    symptoms: str | None = None  # at the latest check
    first_symptom_step: int = 0  # of the consecutive checks that found symptoms
    symptom_check_count: int = 0
    last_symptom_step: int | None = None
    was_diverse: bool = False  # whether the generator's images have ever differed between seeds
    symptoms_accepted: bool = False  # by resuming explicitly from a checkpoint that has them
    healthy_steps: tuple[int, ...] = ()  # of the newest healthy checkpoints, oldest first

    @property
    def is_collapsed(self) -> bool:
        """Whether the symptoms have lasted long enough to stop the run."""
        has_persisted = (self.last_symptom_step or 0) - self.first_symptom_step >= COLLAPSE_STEPS
        return has_persisted and self.symptom_check_count >= COLLAPSE_CHECKS and not self.symptoms_accepted

    def describe_symptoms(self) -> str | None:
        return self.symptoms and f"At step {self.last_symptom_step} the run looks collapsed: {self.symptoms}."

    def record_check(self, step: int, symptoms: str | None, is_diverse: bool) -> Self:
        return self.model_copy(
            update={
                "symptoms": symptoms,
                "first_symptom_step": self.first_symptom_step if self.symptom_check_count else step,
                "symptom_check_count": self.symptom_check_count + 1 if symptoms else 0,
                "last_symptom_step": step if symptoms else self.last_symptom_step,
                "was_diverse": self.was_diverse or is_diverse,
                "symptoms_accepted": self.symptoms_accepted and bool(symptoms),
            }
        )

    def record_checkpoint(self, step: int) -> Self:
        if self.last_symptom_step is not None and step - self.last_symptom_step < RECOVERY_STEPS:
            return self
        return self.model_copy(update={"healthy_steps": (*self.healthy_steps, step)[-HEALTHY_CHECKPOINTS:]})


class CorruptCheckpointError(UserError):
    pass


class Manifest(BaseModel):
    run: str  # a unique id, which copies of the run share
    step: int  # also the position in the data, the noise and the metrics log
    config: dict[str, Any]
    fingerprint: str
    classes: dict[str, int]  # images in each class; empty for an unconditional model
    recipe: dict[str, Any] | None = None  # how the data was prepared; format 1 has none
    features: list[str] = []  # every feature network that these weights were trained with
    seconds: float | None = None  # of training; format 1 has none
    presets: list[str] | None = None  # from which the run began; releases up to 0.2.0 did not record them
    user_keys: list[str] = []  # the settings that the user overrode at the first start
    feature_checksums: dict[str, str] = {}  # of the weights files that the loss uses, by network
    health: Health = Health()
    total_steps: int | None = None  # the run's length, once it is fixed
    rollback_count: int = 0  # the rollbacks in starts.jsonl when it was saved


@dataclass
class Checkpoint:
    manifest: Manifest
    parts: dict[str, dict[str, Tensor]]


def get_checkpoint_directory(run: Path, step: int) -> Path:
    return run / CHECKPOINTS_DIRECTORY / f"step-{step:08d}"


def list_checkpoints(run: Path) -> dict[int, Path]:
    """Return the checkpoint directories by step, in ascending order."""
    parent = run / CHECKPOINTS_DIRECTORY
    try:  # `glob` would treat an unreadable directory as empty
        names = os.listdir(parent) if os.path.lexists(parent) else []  # noqa: PTH208
    except OSError as error:
        raise UserError(
            f"Cannot read {parent}: {error.strerror}. Check its permissions and mount."
        ) from error
    return dict(sorted((int(name[5:]), parent / name) for name in names if re.fullmatch(r"step-\d+", name)))


def list_current_checkpoints(run: Path, *, warn: bool = False) -> dict[int, Path]:
    """Like `list_checkpoints`, without those of another run or of a history that a rollback abandoned.

    Such checkpoints appear when one directory is copied over another.
    """
    checkpoints, starts = list_checkpoints(run), read_starts(run)
    run_id, rollback_steps = starts[-1].get("run") if starts else None, get_rollback_steps(starts)
    for step, checkpoint_directory in list(checkpoints.items()):
        with suppress(UserError, OSError):  # loading reports a corrupt manifest
            manifest = read_checkpoint(checkpoint_directory, []).manifest
            # A new run saves step 0 before it records its start.
            if step > 0 and run_id not in (None, manifest.run):
                reason = f"it belongs to run {manifest.run}, and this directory holds run {run_id}"
            elif step > (target := min(rollback_steps[manifest.rollback_count :], default=step)):
                reason = f"the rollback to step {target} abandoned it"
            else:
                continue
            del checkpoints[step]
            if warn:
                log_warning(f"{checkpoint_directory} is ignored: {reason}.")
    return checkpoints


def write_checkpoint(checkpoint: Checkpoint, run: Path) -> None:
    """Write atomically: to a staging directory, which is then renamed."""
    directory = get_checkpoint_directory(run, checkpoint.manifest.step)
    staging_directory = _clear_staging_directory(directory.parent)
    try:
        staging_directory.mkdir(parents=True)
        checksums = {}
        for part, tensors in checkpoint.parts.items():
            checksums[part] = _write_file(
                staging_directory / f"{part}.safetensors", safetensors.torch.save(tensors)
            )
        content = {"format": CHECKPOINT_FORMAT, **checkpoint.manifest.model_dump(), "sha256": checksums}
        _write_file(
            staging_directory / MANIFEST_FILE,
            json.dumps(content | {"checksum": _compute_checksum(content)}, indent=2).encode(),
        )
        fsync_path(staging_directory)
        staging_directory.rename(directory)
        fsync_path(directory.parent)
    except OSError as error:
        shutil.rmtree(staging_directory, ignore_errors=True)
        raise UserError(
            f"Could not write {directory}: {error.strerror}. Earlier checkpoints are intact. "
            "Free disk space or repair the disk, and run the same command to resume."
        ) from error


def remove_checkpoint(directory: Path) -> None:
    """Rename it first, so that a kill leaves no partial checkpoint."""
    shutil.rmtree(directory.rename(_clear_staging_directory(directory.parent)))


def read_checkpoint(directory: Path, parts: Iterable[str] | None = None) -> Checkpoint:
    """Read and verify `parts`, by default all of them."""
    content = _read_manifest(directory)
    names = list_parts(directory) if parts is None else parts
    return Checkpoint(
        Manifest.model_validate(content), {name: _read_part(directory, name, content) for name in names}
    )


def list_parts(directory: Path) -> list[str]:
    content = _read_manifest(directory)
    return [*content["sha256"], *["meters"] * (content["format"] == 1)]


def _read_manifest(directory: Path) -> dict[str, Any]:
    with _translate_corruption_errors(directory):
        content = json.loads((directory / MANIFEST_FILE).read_bytes())
        if content.pop("checksum") != _compute_checksum(content):
            raise ValueError(f"{MANIFEST_FILE} does not match its checksum")
    if content["format"] > CHECKPOINT_FORMAT:
        raise UserError(
            f"{directory} has format {content['format']}, from a later wbgan-dist. Upgrade to open it."
        )
    return content


def _read_part(directory: Path, part: str, content: dict[str, Any]) -> dict[str, Tensor]:
    if (content["format"], part) == (1, "meters"):
        return _convert_format_1_meters(content)
    path = directory / f"{part}.safetensors"
    with _translate_corruption_errors(directory):
        if compute_sha256(path) != content["sha256"][part]:
            raise ValueError(f"{path.name} does not match its checksum")
        return safetensors.torch.load_file(path)


@contextmanager
def _translate_corruption_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, ValueError, KeyError) as error:
        reason = f"{MANIFEST_FILE} is not valid JSON" if isinstance(error, json.JSONDecodeError) else error
        raise CorruptCheckpointError(f"The checkpoint {directory} is corrupt: {reason}.") from error


def _convert_format_1_meters(content: dict[str, Any]) -> dict[str, Tensor]:
    """A format 1 manifest holds each term's sum of per-step means, or zero if it was not computed."""
    meters, steps = {}, content["step"] - content["tally_since"]
    for term, total in content["tally"].items():
        updates = (
            1 if term.startswith(("generator", "sinkhorn")) else content["config"]["train"]["critic_steps"]
        )
        count = steps * (total != 0 or term not in ("bound", "sinkhorn"))
        meters[term] = updates * torch.tensor([total, count, 0], dtype=torch.float64)
    return meters


def _clear_staging_directory(checkpoints: Path) -> Path:
    shutil.rmtree(checkpoints / ".partial", ignore_errors=True)
    return checkpoints / ".partial"


def _write_file(path: Path, data: bytes) -> str:
    path.write_bytes(data)
    fsync_path(path)
    return hashlib.sha256(data).hexdigest()


def _compute_checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
