"""Load a generator or a critic from a run, a checkpoint or an export, and write generator snapshots."""

import hashlib
import json
import os
import shlex
import textwrap
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import safetensors
import safetensors.torch
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from wbgan_dist.checkpoint.hub import download_hub_file, is_hub_model
from wbgan_dist.checkpoint.records import (
    Record,
    find_best_evaluations,
    get_effective_starts,
    get_protocol_key,
    get_rollback_steps,
    parse_step_from_name,
    read_copy_checks,
    read_evaluations,
    read_fingerprint,
    read_ranking_evaluations,
    read_starts,
    read_status,
)
from wbgan_dist.checkpoint.serialization import (
    Checkpoint,
    CorruptCheckpointError,
    Manifest,
    list_checkpoints,
    list_current_checkpoints,
    list_parts,
    read_checkpoint,
)
from wbgan_dist.config.plugin_hashes import compute_plugin_hash
from wbgan_dist.config.plugins import is_plugin
from wbgan_dist.config.schema import ModelConfig, parse_number
from wbgan_dist.distributed.collectives import disable_collectives
from wbgan_dist.models import build_networks
from wbgan_dist.models.sampler import CALIBRATION_VERSION, Sampler, convert_labels
from wbgan_dist.models.state import StateDict
from wbgan_dist.models.whitening import preprocess_critic_input
from wbgan_dist.system import urls
from wbgan_dist.system.console import log_info, log_warning
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.files import get_cache_directory, write_atomically
from wbgan_dist.system.gpu import configure_cudnn
from wbgan_dist.system.pixels import normalize_images
from wbgan_dist.system.run_layout import (
    CHECKPOINTS_DIRECTORY,
    GENERATORS_DIRECTORY,
    MANIFEST_FILE,
    STARTS_FILE,
    is_run_directory,
)

SNAPSHOT_FORMAT = 2
METADATA_KEY = "wbgan_generator"
EXPORT_FILE = "generator.safetensors"
# The checkpoint part (a safetensors file) of each variant. "plain" is non-EMA.
GENERATOR_PARTS = {"ema": "average", "plain": "generator"}
CRITIC_PARTS = ("critic", "feature_critic")  # an export may have these too, each in its own file


@dataclass(frozen=True)
class StoredGenerator:
    """A generator in a checkpoint directory, or in a single file (an export or a snapshot)."""

    path: Path
    step: int
    variant: str  # "ema" or "plain" (non-EMA)
    model: ModelConfig
    classes: dict[str, int]
    preprocessing: dict[str, Any] | None  # how its data was prepared, if that is recorded
    feature_networks: list[str]  # the names of the frozen networks that it was trained with
    rollback_count: int = 0  # as in `Manifest`
    critic_checksums: dict[str, str] = field(default_factory=dict)  # of an export's `CRITIC_PARTS`
    hub_url: str | None = None  # if set, `path` is in the Hub cache
    balance_classes: bool = False  # its `data.balance_classes`, which only calibration needs

    @property
    def source(self) -> str:
        return self.hub_url or str(self.path)

    @classmethod
    def from_manifest(cls, manifest: Manifest, path: Path, variant: str) -> Self:
        model = ModelConfig(**manifest.config["model"])
        provenance = manifest.recipe, manifest.features, manifest.rollback_count
        balanced = manifest.config["data"].get("balance_classes", False)
        return cls(
            path, manifest.step, variant, model, manifest.classes, *provenance, balance_classes=balanced
        )

    @classmethod
    def from_file(cls, path: Path, hub_url: str | None = None) -> Self:
        metadata = _read_metadata(path)
        try:
            return cls(
                path,
                metadata["step"],
                metadata["kind"],
                ModelConfig(**metadata["model"]),
                metadata["classes"],
                metadata.get("recipe"),  # format 1 lacks this key and the following ones
                metadata.get("features", []),
                metadata.get("rollback_count", 0),
                metadata.get("critic_sha256", {}),
                hub_url,
            )
        except (KeyError, ValueError):
            raise UserError(
                f"{hub_url or path} is not a generator that this wbgan-dist can build. "
                f"Give a {EXPORT_FILE}, or upgrade if a later version exported it."
            ) from None

    def list_critic_parts(self) -> list[str]:
        """Return those of `CRITIC_PARTS` that are stored with the generator."""
        if self.path.is_dir():
            return [part for part in CRITIC_PARTS if part in list_parts(self.path)]
        parts = [part for part in CRITIC_PARTS if part in self.critic_checksums]
        return [part for part in parts if self.hub_url or self.path.with_name(f"{part}.safetensors").exists()]

    def read_state_dict(self, part: str) -> StateDict:
        """Return `part`. An export or a snapshot has one generator, whichever variant `part` names."""
        if self.path.is_dir():
            return _read_checkpoint_with_hint(self.path, [part]).parts[part]
        path = self.path.with_name(f"{part}.safetensors") if part in CRITIC_PARTS else self.path
        if self.hub_url and part in CRITIC_PARTS:
            path = download_hub_file(self.hub_url, path.name, commit=path.parent.name)
        expected, state = _read_metadata(path)["sha256"], safetensors.torch.load_file(path)
        if _compute_checksum(state) != expected:
            raise UserError(f"{path} is corrupt: its weights do not match their checksum. Copy it again.")
        if self.critic_checksums.get(part, expected) != expected:
            raise UserError(f"{path} belongs to another export than {self.path}. Replace it, or remove it.")
        return state

    def load_network(self, part: str) -> nn.Module:
        network = build_networks(self.model, len(self.classes), validate_plugin=False)[part == "critic"]
        if edit := describe_architecture_edit(self):
            log_warning(f"{edit} Its output may be wrong.")
        network.load_state_dict(self.read_state_dict(part))
        return network

    def load(self, device: torch.device | str = "cpu") -> Sampler:
        sampler = Sampler(self.load_network(GENERATOR_PARTS[self.variant]), self.model, self.classes)
        sampler.preprocessing = self.preprocessing
        return self._calibrate(sampler, device) if self.path.is_dir() else sampler.to(device)

    def _calibrate(self, sampler: Sampler, device: torch.device | str) -> Sampler:
        """Batch norm calibration is slow on a CPU, so its result is cached under the weights' checksum."""
        cache_inputs = [
            CALIBRATION_VERSION,
            self.variant,
            self.model,
            self.classes,
            torch.device(device).type,
        ]
        key = hashlib.sha256(f"{cache_inputs} {_compute_checksum(sampler.state_dict())}".encode()).hexdigest()
        path = get_cache_directory("calibration") / f"{key}.safetensors"
        sampler.to(device)
        if is_plugin(self.model.arch):  # its code may have changed
            return sampler.calibrate(self.variant == "ema", self.balance_classes)
        with suppress(UserError, OSError):  # missing or corrupt: recompute it
            sampler.load_state_dict(replace(self, path=path).read_state_dict("buffers"), strict=False)
            return sampler
        sampler.calibrate(self.variant == "ema", self.balance_classes)
        with suppress(OSError):
            write_state_dict(path, dict(sampler.named_buffers()), {})
        return sampler


def write_generator(stored: StoredGenerator, sampler: Sampler) -> None:
    metadata = {
        "step": stored.step,
        "kind": stored.variant,
        "model": stored.model.model_dump(),
        "classes": stored.classes,
        "recipe": stored.preprocessing,
        "features": stored.feature_networks,
    }
    optional_metadata = {"rollback_count": stored.rollback_count, "critic_sha256": stored.critic_checksums}
    metadata |= {key: value for key, value in optional_metadata.items() if value}
    write_state_dict(stored.path, sampler.generator.state_dict(), metadata)


def get_snapshot_path(run: Path, step: int, variant: str) -> Path:
    return run / GENERATORS_DIRECTORY / f"step-{step:08d}-{variant}.safetensors"


def _read_metadata(path: Path) -> dict[str, Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = json.loads((file.metadata() or {})[METADATA_KEY])
    except (safetensors.SafetensorError, KeyError, ValueError):
        raise UserError(
            f"{path} is not a valid export. Give an exported .safetensors file, a run or a checkpoint. "
            "Other programs' weights, such as StyleGAN's pickles, are not supported."
        ) from None
    if metadata["format"] > SNAPSHOT_FORMAT:
        raise UserError(
            f"{path} has format {metadata['format']}, from a later wbgan-dist. Upgrade to open it."
        )
    return metadata


def write_state_dict(path: Path, state: StateDict, metadata: dict[str, Any]) -> str:
    """Return the checksum of `state`."""
    state = {name: tensor.cpu().contiguous() for name, tensor in state.items()}
    checksum = _compute_checksum(state)
    header = json.dumps({"format": SNAPSHOT_FORMAT, **metadata, "sha256": checksum})
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(state, {METADATA_KEY: header}))
    return checksum


def _compute_checksum(state: StateDict) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(state.items()):
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()


def is_collapsed(stored: StoredGenerator) -> bool:
    """Whether training found symptoms of a collapse at the generator's step."""
    if stored.path.is_dir() and read_checkpoint(stored.path, []).manifest.health.symptoms:
        return True
    if not (run := find_run(stored)):
        return False
    status = read_status(run)  # releases up to 0.2.0 recorded it only there
    if status and status.warning and status.step == stored.step:
        return True
    return any(record.get("collapsed") for record in read_evaluations(run) if record["step"] == stored.step)


def warn_if_collapsed(stored: StoredGenerator) -> bool:
    """Return whether a warning was logged."""
    if collapsed := is_collapsed(stored):
        log_warning(f"The run looked collapsed at step {stored.step:,} ({stored.path}). Use an earlier step.")
    return collapsed


def find_copy_check(stored: StoredGenerator) -> Record | None:
    """Return the result of `wbgan neighbours` that found the most copies at the generator's step.

    A result without copies counts only if it is for the training shards.
    """
    if not (run := find_run(stored)):
        return None
    results = [
        result
        for result, _ in read_copy_checks(run)
        if (result["step"], result.get("rollback_count", 0)) == (stored.step, stored.rollback_count)
        and (result["copied"] or result["data_fingerprint"] == read_fingerprint(run))
    ]
    return max(results, key=lambda result: result["copied"], default=None)


def warn_if_memorised(stored: StoredGenerator) -> None:
    if (result := find_copy_check(stored)) and result["copied"]:
        log_warning(
            f"`wbgan neighbours` found that {result['copied']:.1%} of the samples of step {stored.step:,} "
            f"copy images of {result['real']}. Check an earlier step before you share the generator."
        )


def describe_architecture_edit(stored: StoredGenerator) -> str | None:
    """Return a message if the generator's run recorded another hash for its plug-in architecture."""
    name, run = stored.model.arch, find_run(stored)
    if not (is_plugin(name) and run):
        return None
    for start in get_effective_starts(read_starts(run), stored.step)[-1:]:
        recorded = start.get("plugin_hashes", {}).get(name)
        if recorded and compute_plugin_hash("model.arch", name) not in (recorded, None):
            return f"Step {stored.step:,} of {run} was trained with other code for {name} (hash {recorded})."
    return None


def find_run(stored: StoredGenerator) -> Path | None:
    directory = stored.path.resolve().parent
    return directory.parent if directory.name in (GENERATORS_DIRECTORY, CHECKPOINTS_DIRECTORY) else None


StepSelector = int | str | None  # a number or "best"; by default, the newest


def load_generator(
    path: str | PathLike[str],
    device: torch.device | str = "cpu",
    *,
    ema: bool = True,
    step: StepSelector = None,
    trust: bool = False,
) -> Sampler:
    """The generator of a run, a checkpoint, an export or hf://USER/NAME[@REVISION].

    `step` selects one of a run's saved steps: a number, or "best" for the lowest FID. By default it is
    the newest. `trust` lets the generator import a custom architecture.
    """
    (stored,) = find_generators(path, variant="ema" if ema else "plain", step=step, trust=trust)
    status = None if step is not None else read_status(Path(path).expanduser())  # only a run has one
    if status and status.step > stored.step:
        log_warning(
            f"Using step {stored.step:,}, the newest saved step. {path} reached step {status.step:,}."
        )
    elif status:
        log_info(f"Using step {stored.step:,}, the newest saved step.")
    warn_if_collapsed(stored)
    warn_if_memorised(stored)
    return stored.load(device)


def contains_generator(path: Path) -> bool:
    is_export = path.suffix.lower() in (".safetensors", ".pt2") or (path / EXPORT_FILE).exists()
    return is_export or _is_run_or_checkpoint(path)


def list_sweep_runs(source: str) -> list[str]:
    """Return the runs that are immediate subdirectories of `source`."""
    if urls.get_scheme(source) or contains_generator(Path(source)):
        return []
    return sorted(str(path.parent) for path in Path(source).glob(f"*/{STARTS_FILE}"))


def reject_sweep(source: str) -> None:
    if runs := list_sweep_runs(source):
        raise UserError(f"{source} is a directory of runs. Give one of them, such as {runs[0]}.")


def find_generators(
    source: str | PathLike[str],
    *,
    variant: Literal["ema", "plain", "both"] = "ema",
    step: StepSelector = None,
    all_steps: bool = False,
    trust: bool = False,
) -> list[StoredGenerator]:
    """Return the generators of an export, a checkpoint or a run: at the newest step, `step` or all steps."""
    if all_steps and step is not None:
        raise UserError("--all and --step are mutually exclusive. Omit one of them.")
    variants: list[str] = list(GENERATOR_PARTS) if variant == "both" else [variant]
    source = os.fspath(source)
    hub_url = source if is_hub_model(source) else None
    path = download_hub_file(hub_url, EXPORT_FILE) if hub_url else Path(source).expanduser()
    if not path.exists():
        raise UserError(
            f"There is no {source}. Give a run directory, a checkpoint, an export or hf://USER/NAME."
        )
    if (path / EXPORT_FILE).exists() and not _is_run_or_checkpoint(path):
        path /= EXPORT_FILE
    if path.is_file():
        generators = [StoredGenerator.from_file(path, hub_url)]
        if variant == "plain" and generators[0].variant != "plain":
            raise UserError(f"{source} holds only the EMA generator. Take the plain generator from its run.")
    elif (path / MANIFEST_FILE).exists():
        generators = _find_in_checkpoint(path, variants)
    else:
        generators, step = _find_in_run(path, variants, step, all_steps), None
    if not generators:
        reject_sweep(str(path))
        raise UserError(f"{path} holds no checkpoint. Give a run directory, a checkpoint or an export.")
    if step is not None and str(step).strip() != str(generators[0].step):
        raise UserError(
            f"{source} holds only step {generators[0].step}. Omit the step, or give the run directory."
        )
    for stored in generators:
        if is_plugin(stored.model.arch) and not trust:
            raise UserError(
                f"{source} uses a custom architecture, {stored.model.arch}, and opening it would import that "
                "module. If you trust it, add --trust (in Python, trust=True)."
            )
    return generators


def find_generator_with_critic(
    source: str | PathLike[str],
    *,
    variant: Literal["ema", "plain"] = "ema",
    step: StepSelector = None,
    trust: bool = False,
) -> StoredGenerator:
    """Like `find_generators`, but `step` selects among a run's checkpoints: snapshots have no critic."""
    path = Path(source).expanduser()
    if step is not None and (checkpoints := list_current_checkpoints(path)):
        try:
            source, step = checkpoints[resolve_step(path, step, checkpoints, variant)], None
        except UserError:
            (snapshot,) = find_generators(source, variant=variant, step=step, trust=trust)
            raise UserError(
                f"{source} keeps only the generator of step {snapshot.step}, since its checkpoint was "
                f"pruned. For a critic, give one of {format_steps(checkpoints)}."
            ) from None
    (stored,) = find_generators(source, variant=variant, step=step, trust=trust)
    if "critic" not in stored.list_critic_parts():
        raise UserError(
            f"{source} holds only a generator. A critic needs a checkpoint, in a run or on its own, "
            "or an export that was written with --with-critic."
        )
    return stored


def resolve_step(run: Path, step: int | str, saved_steps: Collection[int], variant: str = "ema") -> int:
    """Resolve a step number, or "best": the lowest FID under the run's latest evaluation protocol."""
    selector = str(step).strip().lower()
    if selector == "best":
        records = [
            record
            for record in read_ranking_evaluations(run)
            if record["generator"] == variant and record["step"] in saved_steps
        ]
        if not records:
            raise UserError(
                f"{run} has no saved step that was evaluated, so `best` is undefined. Give a step number."
            )
        protocol_key = get_protocol_key(records[-1])
        best = find_best_evaluations(records)[protocol_key]
        step_count = len({record["step"] for record in records if get_protocol_key(record) == protocol_key})
        log_info(
            f"{run}: the best of {step_count:,} evaluated step(s) is {best['step']:,}, with FID "
            f"{best['fid']:.5g} on {best['extractor']} and {best['samples']:,} samples."
        )
        return best["step"]
    if (requested_step := parse_number(selector.replace(",", ""))) not in saved_steps:
        hint = "`best`, or " if read_ranking_evaluations(run) else ""
        raise UserError(f"{run} has no saved step {step}. Give {hint}one of {format_steps(saved_steps)}.")
    return requested_step


def format_steps(steps: Collection[int]) -> str:
    return textwrap.shorten(", ".join(map(str, sorted(steps, reverse=True))), 200, placeholder=" …")


def _is_run_or_checkpoint(path: Path) -> bool:
    return is_run_directory(path) or (path / MANIFEST_FILE).exists()


def _find_in_run(
    run: Path, variants: list[str], step: StepSelector, all_steps: bool
) -> list[StoredGenerator]:
    checkpoints = list_current_checkpoints(run, warn=True)
    if checkpoints and not all_steps and step is None:
        return _find_in_checkpoint(checkpoints[max(checkpoints)], variants)
    rollback_steps = get_rollback_steps(read_starts(run))
    snapshot_steps = {
        saved_step
        for saved_step in map(parse_step_from_name, (run / GENERATORS_DIRECTORY).glob("step-*"))
        if all(_has_current_snapshot(run, saved_step, variant, rollback_steps) for variant in variants)
    }
    steps = sorted(snapshot_steps | checkpoints.keys())
    if steps and step is not None:
        steps = [resolve_step(run, step, steps, variants[0])]
    elif not all_steps:  # the checkpoints were deleted
        steps = steps[-1:]
    generators = []
    for saved_step in steps:
        if saved_step in snapshot_steps:
            paths = (get_snapshot_path(run, saved_step, variant) for variant in variants)
            generators += [StoredGenerator.from_file(path) for path in paths]
        else:
            generators += _find_in_checkpoint(checkpoints[saved_step], variants)
    return generators


def _has_current_snapshot(run: Path, step: int, variant: str, rollback_steps: list[int]) -> bool:
    """Whether the snapshot exists, and was written after every rollback to an earlier step."""
    path = get_snapshot_path(run, step, variant)
    return path.exists() and all(
        step <= target or index < StoredGenerator.from_file(path).rollback_count
        for index, target in enumerate(rollback_steps)
    )


def _read_checkpoint_with_hint(directory: Path, parts: list[str]) -> Checkpoint:
    """If the checkpoint is corrupt and its run has others, the error says how to use them."""
    try:
        return read_checkpoint(directory, parts)
    except CorruptCheckpointError as error:
        run = directory.parent.parent
        checkpoints = [path for step, path in list_checkpoints(run).items() if step > 0]
        if not set(checkpoints) - {directory}:
            raise
        command = shlex.join(["wbgan", "train", str(run)])
        repair = f", or run `{command}`, which repeats the steps since the last valid checkpoint"
        raise UserError(
            f"{error} Select another with --step{repair * (directory == checkpoints[-1])}."
        ) from None


def _find_in_checkpoint(directory: Path, variants: list[str]) -> list[StoredGenerator]:
    manifest = _read_checkpoint_with_hint(directory, parts=[]).manifest
    return [StoredGenerator.from_manifest(manifest, directory, variant) for variant in variants]


class TrainedCritic(nn.Module):
    """Maps `images` [n, C, H, W], in [-1, 1] or uint8, and `labels` [n] if conditional, to scores [n]."""

    def __init__(self, network: nn.Module, model: ModelConfig, classes: dict[str, int]) -> None:
        super().__init__()
        self.network, self.model, self.classes = network, model, classes
        self.requires_grad_(False)

    def forward(self, images: Tensor, labels: Tensor | ArrayLike | None = None) -> Tensor:
        shape, parameter = self.model.shape, next(self.parameters())
        if images.shape[1:] != (expected := (shape.channels, shape.height, shape.width)):
            raise ValueError(f"Expected a batch of images of shape {expected}, got {tuple(images.shape)}.")
        if labels is None and self.classes:
            raise ValueError(f"A conditional critic needs `labels`, as indices into {list(self.classes)}")
        if not isinstance(labels, Tensor):
            labels = convert_labels(0 if labels is None else labels, self.classes, images)
        self.network.train()  # a plug-in's batch norm has no calibrated statistics
        with configure_cudnn(), disable_collectives():
            images = normalize_images(images, parameter.dtype).to(parameter)
            return self.network(preprocess_critic_input(images, self.model), labels.to(parameter.device))


def load_critic(
    path: str | PathLike[str],
    device: torch.device | str = "cpu",
    *,
    step: StepSelector = None,
    trust: bool = False,
) -> TrainedCritic:
    """The critic of a run, a checkpoint, or a local or hf:// export with one. Higher scores mean more real.

    `step` chooses among a run's checkpoints: a number, or "best" for the lowest FID. By default it is the
    newest. `trust` lets the critic import a custom architecture.
    """
    stored = find_generator_with_critic(path, step=step, trust=trust)
    return TrainedCritic(stored.load_network("critic"), stored.model, stored.classes).to(device)
