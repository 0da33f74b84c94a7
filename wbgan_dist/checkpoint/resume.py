"""Find the checkpoint to resume from on any node, check that this start may continue it, and load it."""

import os
import shlex
import uuid
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from wbgan_dist.checkpoint import records
from wbgan_dist.checkpoint.networks import EXPORT_FILE, format_steps, get_snapshot_path
from wbgan_dist.checkpoint.records import Record, Status
from wbgan_dist.checkpoint.replication import replicate_missing_files
from wbgan_dist.checkpoint.run_directory import RunDirectory, archive_later_files, truncate_metrics
from wbgan_dist.checkpoint.save import (
    TrainingState,
    load_training_state,
    verify_checkpoint,
    write_checkpoint_if_missing,
)
from wbgan_dist.checkpoint.serialization import (
    CorruptCheckpointError,
    Manifest,
    get_checkpoint_directory,
    list_current_checkpoints,
)
from wbgan_dist.config.plugin_hashes import get_plugin_names
from wbgan_dist.config.presets import get_latest_config, resolve_for_run
from wbgan_dist.config.schema import Config, Role
from wbgan_dist.distributed.context import DistributedContext
from wbgan_dist.distributed.launchers import was_restarted
from wbgan_dist.models import ARCHITECTURES_WITHOUT_BATCH_STATISTICS
from wbgan_dist.system.console import log_info, log_warning
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.run_layout import (
    CONFIG_FILE,
    GENERATORS_DIRECTORY,
    METRICS_FILE,
    SAMPLES_DIRECTORY,
    relocate_path,
)


class NodeCopy(NamedTuple):
    """The contents of one writer's copy of the run directory."""

    manifest: Manifest | None  # of the newest valid checkpoint
    corrupt: dict[Path, str]  # the error message of each newer checkpoint
    status: Status | None
    has_steps: bool  # whether metrics.jsonl has a record after step 0
    has_files: bool  # whether it has a config, metrics, samples or snapshots
    rollback_steps: list[int]  # the target of each rollback, in order
    start_count: int


@dataclass(frozen=True)
class ResumePoint:
    manifest: Manifest
    source_rank: int  # the rank whose copy has that checkpoint
    status: Status | None
    starts: list[Record]
    corrupt: list[Path]  # newer, corrupt checkpoints in this rank's copy
    errors: list[str]  # of the corrupt checkpoints in all copies
    common_step: int  # the last step of history that this rank's copy shares with the source rank's
    is_rollback: bool = False  # whether run.resume_step chose the checkpoint

    @property
    def step(self) -> int:
        return self.manifest.step

    @property
    def is_finished(self) -> bool:
        """Whether the run finished at this step. Releases up to 0.2.0 did not record `total_steps`."""
        if self.manifest.total_steps is None and self.status:
            return (self.status.state, self.status.step) == ("finished", self.step)
        return self.manifest.total_steps == self.step

    @property
    def latest_config(self) -> Config:
        return get_latest_config(self.starts, self.manifest.config)


def find_resume_point(directory: RunDirectory, config: Config) -> ResumePoint | None:
    """Return the point that all ranks resume from, or None for a new run. Nothing is written."""
    context = directory.context
    # `check_ranks_agree` later rejects a run.resume_step that differs between ranks.
    requested = context.run_on_rank_zero(lambda: config.run.resume_step)  # a step, or "best"
    point = _find_newest_point(directory, config, is_step_requested=requested is not None)
    if point is None:
        if requested is not None:
            raise UserError(f"run.resume_step={requested} needs a run, and {directory.path} holds none.")
        return None
    if requested is not None:
        if context.run_on_rank_zero(partial(_is_rollback_applied, point, config)):
            log_info(
                f"The previous start applied run.resume_step={requested}, so this one continues from step "
                f"{point.step}. To roll back again, change a setting, or start once without run.resume_step."
            )
        else:
            point = _find_requested_point(directory, point, requested)
    if point.manifest.seconds is None:
        read_seconds = partial(records.sum_logged_seconds, directory.path, point.step)
        point.manifest.seconds = context.run_on_rank(read_seconds, point.source_rank)
    return point


def resume_run(directory: RunDirectory, point: ResumePoint, state: TrainingState) -> None:
    """Restore the training state, and every writer's copy of the directory, to `point`."""
    load_training_state(
        state, get_checkpoint_directory(directory.path, point.step), directory.context, point.source_rank
    )
    directory.run_on_writer_ranks(lambda run: _rename_corrupt_checkpoints(point.corrupt))
    directory.run_on_writer_ranks(
        partial(archive_later_files, step=point.common_step, include_checkpoints=True)
    )
    write_checkpoint_if_missing(state, point.manifest, directory)
    truncate_metrics(directory, point.step, point.source_rank)
    replicate_missing_files(directory)


def is_same_training(config: Config, other: Config) -> bool:
    """Whether the two would take the same steps from one checkpoint."""
    return (
        config.get_experiment_settings() == other.get_experiment_settings()
        and config.train.precision == other.train.precision
    )


def _find_newest_point(
    directory: RunDirectory, config: Config, is_step_requested: bool
) -> ResumePoint | None:
    run, context = directory.path, directory.context
    local = directory.run_on_writer_ranks(_inspect_copy)
    copies = {rank: copy for rank, copy in enumerate(context.all_gather_object(local)) if copy}
    manifests = {rank: copy.manifest for rank, copy in copies.items() if copy.manifest}
    errors = list(dict.fromkeys(error for copy in copies.values() for error in copy.corrupt.values()))

    if not manifests:
        if any(context.all_gather_object((run / EXPORT_FILE).exists())):
            raise UserError(
                f"run.dir={run} holds an export, which a run would replace as the directory's generator. "
                "Choose another run.dir, and give the export as run.init_from to fine-tune it."
            )
        has_files = any(copy.has_files for copy in copies.values())
        _check_can_start_new_run(run, errors, has_files, any(context.all_gather_object(was_restarted(run))))
        return None
    if len({manifest.run for manifest in manifests.values()}) > 1:
        raise UserError(f"The nodes hold different runs in {run}. Move all but one of them elsewhere.")
    # A node that was absent during a rollback holds later steps, of the abandoned history.
    # One that was killed while it received its copy may have the checkpoint but not yet the records.
    source_rank = max(
        manifests,
        key=lambda rank: (len(copies[rank].rollback_steps), manifests[rank].step, copies[rank].start_count),
    )
    manifest, source = manifests[source_rank], copies[source_rank]
    if manifest.step == 0 and not is_step_requested:
        _check_can_start_new_run(run, errors)
        has_init_from = context.run_on_rank_zero(lambda: bool(config.run.init_from))
        would_lose_weights = manifest.config["run"]["init_from"] and not has_init_from
        has_degenerated = source.status and source.status.has_degenerated
        if not (would_lose_weights or has_degenerated or any(copy.has_steps for copy in copies.values())):
            return None  # it never took a step, so a new run loses nothing
    starts = context.run_on_rank(lambda: records.read_starts(run), source_rank)
    missed_rollback_steps = source.rollback_steps[len(local.rollback_steps) if local else 0 :]
    common_step = min([manifest.step, *missed_rollback_steps])
    corrupt = list(local.corrupt) if local else []
    return ResumePoint(manifest, source_rank, source.status, starts, corrupt, errors, common_step)


def _is_rollback_applied(newest: ResumePoint, config: Config) -> bool:
    """A requeued job repeats its command, and must not lose its progress by rolling back again."""
    latest = newest.latest_config
    if latest.run.resume_step != config.run.resume_step:
        return False
    resolved = resolve_for_run(config, newest.manifest.model_dump(), latest)
    # A launcher may have replaced `auto` in what the latest start recorded.
    same_precision = resolved.train.precision in ("auto", latest.train.precision)
    return same_precision and resolved.get_experiment_settings() == latest.get_experiment_settings()


def _find_requested_point(directory: RunDirectory, newest: ResumePoint, requested: int | str) -> ResumePoint:
    run, context = directory.path, directory.context
    checkpoints = directory.run_on_writer_ranks(list_current_checkpoints) or {}
    steps_by_rank = context.all_gather_object([step for step in checkpoints if step <= newest.common_step])
    steps = sorted({step for rank_steps in steps_by_rank for step in rank_steps})
    step = requested
    if requested == "best":
        step = context.run_on_rank(partial(_find_best_step, run, steps), newest.source_rank)
    if step not in steps:
        available = format_steps(steps)
        message = f"{run} has no checkpoint for run.resume_step={requested}. Give one of {available}."
        if (snapshot_path := get_snapshot_path(run, int(step), "ema")).exists():
            message += (
                " A higher checkpoint.keep retains more. To continue from that step's generator with a new "
                f"critic, start another run with run.init_from={snapshot_path}."
            )
        raise UserError(message)
    source_rank = newest.source_rank
    if step not in steps_by_rank[source_rank]:
        source_rank = next(rank for rank, rank_steps in enumerate(steps_by_rank) if step in rank_steps)
    # Every copy of it is verified, since each node retains its own copy.
    local = directory.run_on_writer_ranks(
        lambda run: step in checkpoints and verify_checkpoint(checkpoints[int(step)])
    )
    manifest = context.run_on_rank(lambda: local, source_rank)
    assert isinstance(manifest, Manifest)
    common_step = min(newest.common_step, manifest.step)
    return replace(
        newest, manifest=manifest, source_rank=source_rank, common_step=common_step, is_rollback=True
    )


def _find_best_step(run: Path, steps: list[int]) -> int:
    """Return the step with the lowest EMA FID under the run's latest protocol."""
    evaluations = records.read_evaluations(run)
    candidates = [
        record for record in evaluations if record["generator"] == "ema" and record["step"] in steps
    ]
    if not candidates:
        raise UserError(
            f"run.resume_step=best needs an evaluated checkpoint, and {run} has none. Give a step number."
        )
    return records.find_best_evaluations(candidates)[records.get_protocol_key(candidates[-1])]["step"]


def _rename_corrupt_checkpoints(directories: list[Path]) -> None:
    for directory in filter(Path.exists, directories):
        directory.rename(directory.with_name(f"damaged-{directory.name}-{uuid.uuid4().hex[:6]}"))


def _inspect_copy(run: Path) -> NodeCopy:
    manifest, corrupt = None, {}
    for checkpoint_directory in reversed(list_current_checkpoints(run, warn=True).values()):
        try:
            manifest = verify_checkpoint(checkpoint_directory)
            break
        except CorruptCheckpointError as error:
            corrupt[checkpoint_directory] = str(error)
    if manifest and checkpoint_directory != get_checkpoint_directory(run, manifest.step):
        raise UserError(
            f"{checkpoint_directory} holds step {manifest.step}. Restore its name, or move it elsewhere."
        )
    has_steps = any(record["step"] > 0 for record in records.stream_metrics(run))
    has_files = any(
        (run / name).exists() for name in (CONFIG_FILE, METRICS_FILE, SAMPLES_DIRECTORY, GENERATORS_DIRECTORY)
    )
    starts, status = records.read_starts(run), records.read_status(run)
    rollback_steps = records.get_rollback_steps(starts)
    return NodeCopy(manifest, corrupt, status, has_steps, has_files, rollback_steps, len(starts))


def _check_can_start_new_run(
    run: Path, errors: list[str], has_files: bool = False, is_restart: bool = False
) -> None:
    if errors:
        raise UserError(
            f"{errors[0]} There is no valid checkpoint after step 0, and a run never restarts implicitly. "
            "Restore one from a backup, or choose another run.dir."
        )
    if has_files:
        raise UserError(
            f"{run} holds a run's files, but no checkpoint. Restore one, or choose another run.dir."
        )
    if is_restart:
        raise UserError(
            f"This job was restarted, but finds no run in {run}. "
            "Check that the directory is mounted, or submit a new job."
        )


def check_resume_point(
    point: ResumePoint,
    config: Config,
    fingerprint: str,
    plugin_hashes: dict[str, str],
    context: DistributedContext,
) -> None:
    """Raise on all ranks unless `config` may continue from `point`."""
    status = point.status
    _check_same_experiment(point, config, fingerprint)
    context.run_on_rank_zero(lambda: _check_same_init_from(point, config))
    _check_same_plugins(point, config, plugin_hashes)
    has_new_code = find_edited_plugins(config, plugin_hashes, point.starts[-1:])
    repeats_same_training = not (point.is_rollback or has_new_code) and is_same_training(
        config, point.latest_config
    )
    if status and status.has_degenerated and repeats_same_training:
        raise UserError(f"The run in {config.run.dir} has ended. {status.reason}")
    for error in point.errors:
        log_warning(f"{error} Training renames it, and resumes from step {point.step}.")


def find_edited_plugins(config: Config, hashes: dict[str, str], starts: list[Record]) -> dict[str, str]:
    """Describe, by config key, each plug-in whose hash differs from all those that `starts` recorded."""
    edited = {}
    for key, name in get_plugin_names(config).items():
        recorded = [digest for start in starts if (digest := start.get("plugin_hashes", {}).get(name))]
        if recorded and name in hashes and hashes[name] not in recorded:
            edited[key] = f"the hash of {name} was {recorded[-1]} and is now {hashes[name]}"
    return edited


def _check_same_plugins(point: ResumePoint, config: Config, hashes: dict[str, str]) -> None:
    """The code may be that of the start that saved the checkpoint, or that of the latest start."""
    saving_start = records.get_effective_starts(point.starts, point.step)[-1:]
    edited = find_edited_plugins(config, hashes, saving_start + point.starts[-1:])
    message = f"{config.run.dir} was trained with other code: {'; '.join(edited.values())}."
    if not edited.keys() <= set(config.run.allow_changes):
        keys = ",".join(dict.fromkeys([*config.run.allow_changes, *edited]))
        raise UserError(
            f"{message} Restore the code, choose another run.dir, or add 'run.allow_changes=[{keys}]'."
        )
    if edited:
        log_warning(f"{message} The new code applies after step {point.step}.")


def check_same_feature_weights(manifest: Manifest, config: Config, checksums: dict[str, str]) -> None:
    """`checksums` maps each feature network's name to the checksum of its weights file."""
    for name, actual in checksums.items():
        expected = manifest.feature_checksums.get(name, actual)
        key = config.feature_networks[name]
        if actual != expected and key not in config.run.allow_changes:
            raise UserError(
                f"{config.run.dir} was trained with other weights for {name}: their SHA-256 began with "
                f"{expected}, and now begins with {actual}. Give the original file as {key}, "
                f"or add run.allow_changes={key}."
            )


def _check_same_init_from(point: ResumePoint, config: Config) -> None:
    """The command that began a run also resumes it, so run.init_from may be repeated but not changed."""
    recorded_path, requested_path = point.manifest.config["run"]["init_from"], config.run.init_from
    accepted_paths = [recorded_path] if recorded_path else []
    first_start = next((start for start in point.starts if start.get("run") == point.manifest.run), {})
    if recorded_path and (base := first_start.get("working_folder")):  # it may have moved with the run
        first_directory = Path(base, first_start["config"]["run.dir"])
        accepted_paths.append(relocate_path(Path(base, recorded_path), first_directory, Path(config.run.dir)))
    if requested_path and os.path.realpath(requested_path) not in map(os.path.realpath, accepted_paths):
        raise UserError(
            f"{config.run.dir} already holds a run, initialized from {recorded_path or 'random weights'}. "
            f"To start from {requested_path}, choose another run.dir. To resume, omit run.init_from."
        )


def _check_same_experiment(point: ResumePoint, config: Config, fingerprint: str) -> None:
    """A setting may differ from the checkpoint's if this start allows it, or the latest start had it."""
    recorded = Config.model_validate(point.manifest.config).get_experiment_settings() | {
        "data": point.manifest.fingerprint
    }
    latest = recorded | point.latest_config.get_experiment_settings()
    requested = config.get_experiment_settings() | {"data": fingerprint}
    changeable = config.select_by_role(Role.EXPERIMENT).keys()
    changed = [key for key in requested if requested[key] != recorded[key]]
    changed = [key for key in changed if key not in changeable or requested[key] != latest[key]]
    if config.model.arch in ARCHITECTURES_WITHOUT_BATCH_STATISTICS:  # micro-batches change only rounding
        changed = [key for key in changed if key != "train.accumulate"]
    if rejected := [key for key in changed if key not in changeable or key not in config.run.allow_changes]:
        differences = "; ".join(f"{key} was {recorded[key]} and is now {requested[key]}" for key in rejected)
        hint = f", or add run.allow_changes={','.join(changed)}" if changeable >= set(changed) else ""
        raise UserError(
            f"{config.run.dir} holds another experiment: {differences}. Choose another run.dir "
            f"(run.init_from={shlex.quote(config.run.dir)} starts it from these weights){hint}."
        )
    if "loss.penalty_weight" in changed and recorded["loss.clip_target"] and config.loss.clip_target:
        raise UserError(
            "With loss.clip_target, loss.penalty_weight is only the initial weight, so changing it on resume "
            "has no effect. Change loss.clip_target, or set it to none."
        )
