"""The `Trainer`: it builds the data pipeline and the networks, starts or resumes the run, and trains it."""

import copy
import sys
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from wbgan_dist.checkpoint.records import Status, get_rollback_steps, read_starts
from wbgan_dist.checkpoint.resume import (
    ResumePoint,
    check_resume_point,
    check_same_feature_weights,
    find_resume_point,
    resume_run,
)
from wbgan_dist.checkpoint.run_directory import Heartbeat, RunDirectory
from wbgan_dist.checkpoint.save import Checkpointer, get_part_sizes, initialize_run, record_start
from wbgan_dist.checkpoint.serialization import Manifest
from wbgan_dist.config.plugin_hashes import compute_plugin_hashes
from wbgan_dist.config.schema import Config, Role
from wbgan_dist.data.dataset import Loader
from wbgan_dist.distributed.context import DistributedContext, get_distributed_context
from wbgan_dist.distributed.watchdog import Watchdog
from wbgan_dist.evaluation.features import MAX_OUTAGE_SECONDS
from wbgan_dist.models.layers import set_precision
from wbgan_dist.models.sampler import Sampler
from wbgan_dist.step.batch import Batch, get_batch_indices, make_batch, prefetch_batches
from wbgan_dist.step.precompilation import precompile_step
from wbgan_dist.step.training_step import DivergenceError, TrainingStep
from wbgan_dist.system.console import log_info, log_warning
from wbgan_dist.system.errors import (
    DataUnavailableError,
    StopRequestedError,
    UserError,
    get_exhausted_memory_type,
)
from wbgan_dist.system.urls import redact_url, redact_urls_in_text
from wbgan_dist.training import preflight
from wbgan_dist.training.callbacks import EvaluationCallback, LoggingCallback, SamplingCallback, is_due
from wbgan_dist.training.collapse import CollapseDetector, CollapseError, get_initial_health
from wbgan_dist.training.display import log_banner
from wbgan_dist.training.hints import format_sample_command, format_train_command
from wbgan_dist.training.length import RunLength
from wbgan_dist.training.pretrained import PRETRAINED_PARTS, PretrainedInit, load_pretrained_weights
from wbgan_dist.training.stopping import DIRECTORY_MOVED, STOP_REASONS, StopRequest

OUTAGE_SAVE_SECONDS = 10  # without data, after which a checkpoint is saved
SIGNALLED_DISK_FULL_TIMEOUT_SECONDS = 60  # replaces run.stall_timeout once a signal has arrived
MAX_QUEUED_STEPS = 4  # that the host may enqueue ahead of the GPU
MAX_SYNC_INTERVAL_STEPS = 250


def train(config: Config, request: StopRequest) -> Status:
    """Start or resume the run, and train until it finishes or a stop is requested."""
    with ExitStack() as resources:
        context = get_distributed_context()
        watchdog = Watchdog(context, config.run.peer_timeout, config.run.stall_timeout)
        resources.enter_context(watchdog)
        devices = preflight.gather_device_names(context)
        trainer = Trainer(config, context, watchdog, resources, lock=True, request=request)
        trainer.start(request, devices)
        status = trainer.run()
    run, config = str(trainer.directory.path), trainer.config
    if status.state == "stopped":
        command = format_train_command(config, run) if trainer.directory.has_moved else "the same command"
        log_info(f"Stopped by {status.reason}, and saved at step {status.step}. Run {command} to resume.")
    else:
        log_info(f"Finished at step {status.step}. {format_sample_command(config, run)} generates images.")
        if status.step == trainer.start_step:
            command = format_train_command(config, run, f"train.steps={2 * status.step}")
            log_info(f"No steps remained. To extend the run, give a greater length: {command}.")
    if status.warning:
        log_warning(f"{status.warning} {trainer.detector.describe_recovery()}")
    return status


class Trainer:
    """Construct it, then call `start` and `run`, on all ranks. `resources` closes what it opens.

    The constructor runs the cheapest checks first, and passes the name and result of each to `report`.
    With `lock=False` it leaves the run directory unchanged, as `wbgan doctor` requires.
    """

    def __init__(
        self,
        config: Config,
        context: DistributedContext,
        watchdog: Watchdog,
        resources: ExitStack,
        *,
        lock: bool,
        request: StopRequest | None = None,
        report: Callable[[str, str], None] = lambda check, result: None,
    ) -> None:
        self.context, self.watchdog, self._resources = context, watchdog, resources
        preflight.check_run_paths(config)
        self.directory = RunDirectory(Path(config.run.dir), context)
        if lock:
            resources.enter_context(self.directory.lock())
        point = self.resume_point = find_resume_point(self.directory, config)
        self.start_step = point.step if point else 0

        # `requested` keeps the URLs' credentials. `self.config` is redacted, and is the one that is recorded.
        requested = preflight.resolve_config(preflight.adopt_recorded_recipe(config, point, context), context)
        preflight.warn_of_ignored_lengths(requested)
        # Only a resume waits for the end of an outage, since the URL of a new run may be mistyped.
        retry_until = (lambda: request.reason) if point and request else None
        dataset = self.dataset = preflight.open_training_dataset(requested, context, retry_until)
        if not point and not requested.data.balance_classes:
            dataset.check_classes_are_mixed()
        redacted_urls = _get_redacted_urls(requested)
        self.redacted_keys = list(redacted_urls)
        config = self.config = requested.replace(redacted_urls | _get_inherited_settings(requested, point))
        shard_count = len(dataset.shards)
        report("Data", f"{len(dataset):,} images in {shard_count:,} shard{'s' * (shard_count > 1)}")
        preflight.check_ranks_agree(config, dataset, context)
        report("Agreement", "every process has the same settings and data")

        batch_size = config.train.batch_size
        local_rows = context.get_local_range(batch_size)
        node_rows = context.get_node_indices(batch_size)
        loader = Loader(dataset, config.seed, batch_size, local_rows, node_rows, config.data.balance_classes)
        # Entered before the loader, whose exit unblocks the thread if it is waiting for a shard.
        self._prefetch_executor = resources.enter_context(ThreadPoolExecutor(1, "prefetch"))
        self.loader = resources.enter_context(loader)

        self.feature_checksums = context.run_on_rank_zero(lambda: preflight.compute_feature_checksums(config))
        self.plugin_hashes = context.run_on_rank_zero(lambda: compute_plugin_hashes(config))
        if point:
            check_resume_point(point, requested, dataset.fingerprint, self.plugin_hashes, context)
            check_same_feature_weights(point.manifest, config, self.feature_checksums)
            preflight.warn_of_pruning(config, point, self.directory)
        # After `check_resume_point`, whose error explains changed data better than a held-out mismatch does.
        self.held_out = preflight.open_held_out_dataset(requested, dataset, context, request, retry_until)
        self.length = RunLength(config.train, len(dataset), point.manifest if point else None, context)
        report("Run", f"{config.run.dir} " + (f"resumes at step {point.step:,}" if point else "is new"))
        self.evaluator = preflight.make_evaluator(config, dataset, context, self.held_out)
        if self.evaluator:
            report("Extractor", f"{config.eval.extractor} is loaded")

        self.classes = preflight.get_class_counts(config, dataset)
        self.training_step = resources.enter_context(TrainingStep(config, len(self.classes), context.device))
        latent_dim = self.training_step.latent_dim
        self._make_batch = partial(make_batch, config, self.loader.read_batch, local_rows, latent_dim)
        self.pretrained = None if point else context.run_on_rank_zero(self._load_pretrained_weights)
        for title, text in self.pretrained.summary.items() if self.pretrained else ():
            report(title, text)
        self._part_sizes = get_part_sizes(self.training_step)
        disk_summary = self.directory.run_on_writer_ranks(
            lambda run: self.check_disk_space(run, self.total_steps - self.start_step)
        )
        report("Disk", disk_summary or "")

    @property
    def total_steps(self) -> int:
        return self.length.total_steps

    def check_disk_space(self, run: Path, remaining_steps: int) -> str:
        return preflight.check_disk_space(
            run, self.config, self._part_sizes, len(self.classes), remaining_steps
        )

    def start(self, request: StopRequest, devices: list[str]) -> None:
        """Load the checkpoint or save step 0, record this start, and create the callbacks."""
        config, directory, point, resources = self.config, self.directory, self.resume_point, self._resources
        directory.get_disk_full_timeout = lambda: (
            SIGNALLED_DISK_FULL_TIMEOUT_SECONDS if request.signal else config.run.stall_timeout
        )
        manifest = self._open_run(devices)
        warning = manifest.health.describe_symptoms()
        if point and point.status and not point.manifest.health.healthy_steps and not point.is_rollback:
            warning = point.status.warning  # releases up to 0.2.0 recorded it only in status.json
        steps = self.length.fixed_total_steps
        status = Status(state="running", step=self.start_step, steps=steps, warning=warning)
        self.heartbeat = resources.enter_context(Heartbeat(directory, status))
        self.watchdog.on_failure = self.heartbeat.fail
        log_banner(self, devices)

        self.synchronizer = StopSynchronizer(directory, request)
        self.checkpointer = resources.enter_context(
            Checkpointer(directory, config, self.training_step, manifest)
        )
        self.detector = CollapseDetector(self, manifest.health)
        self.logger = resources.enter_context(LoggingCallback(self, manifest))
        self.sampling = SamplingCallback(self)
        self.evaluation = EvaluationCallback(self, manifest)

    def run(self) -> Status:
        """Run the loop, and record in status.json how it ended."""
        memory_hint = preflight.get_step_memory_hint(self.config, self.context)
        try:
            with preflight.translate_memory_errors(self.context.device, "a training step", memory_hint):
                self._run_loop()
            return self._finish("finished")
        except StopRequestedError as stop:
            return self._finish("stopped", str(stop))
        except DataUnavailableError as error:
            status = self._finish("stopped", str(error))
            raise UserError(f"{error} The run is saved at step {status.step}.") from None
        except (DivergenceError, CollapseError) as error:
            reason = f"{error} {self.detector.describe_recovery()}"
            if isinstance(error, DivergenceError):
                self._finish("diverged", reason, error.step)
            else:
                self._finish("collapsed", reason)
            raise UserError(reason) from None
        except Exception as error:
            self._mark_failed_if_fatal(error)
            raise

    def _run_loop(self) -> None:
        # Sampling and evaluation follow their step's checkpoint, so a resume repeats interrupted ones.
        self.sampling.write_grid(self.start_step)
        if self.evaluation.is_due(self.start_step):
            self.evaluation.evaluate(self.start_step)
        if self.start_step < self.total_steps:
            self.raise_if_stop_requested()
            precompile_step(self.training_step)

        steps = range(self.start_step, self.total_steps if self.length.is_step_count_fixed else sys.maxsize)
        with closing(self.iterate_batches(steps)) as batch_futures:
            for step, batch_future in enumerate(batch_futures, self.start_step + 1):
                batch = self._wait_for_batch(batch_future, completed_step=step - 1)
                self.training_step.step(batch)
                self.watchdog.record_progress()
                self.detector.latest_batch = batch
                self.logger.log(step, batch)

                flags = self.synchronizer.synchronize(self.checkpointer.is_save_requested)
                is_last_step = step == self.total_steps
                should_evaluate = self.evaluation.is_due(step)
                if (
                    is_due(step, self.config.checkpoint.every, self.total_steps)
                    or is_last_step
                    or should_evaluate
                    or flags.should_save
                    or flags.stop_reason
                    or self.detector.health.is_collapsed
                ):
                    self._save_checkpoint(step)
                self.detector.raise_if_collapsed(step)
                if flags.stop_reason and (should_evaluate or not is_last_step):
                    raise StopRequestedError(flags.stop_reason)
                self.sampling.write_grid_if_due(step)
                if should_evaluate:
                    self.evaluation.evaluate(step)
                if is_last_step:
                    break

    def raise_if_stop_requested(self, wait_seconds: int = 0) -> None:
        self._record_data_wait(wait_seconds)
        self.watchdog.record_progress()
        if reason := self.synchronizer.get_stop_reason():
            raise StopRequestedError(reason)

    def iterate_batches(self, steps: range) -> Generator[Future[Batch], None, None]:
        return prefetch_batches(
            lambda step: self._make_batch(step, self.length.extent),
            steps,
            self.context.device,
            self._prefetch_executor,
        )

    def make_sampler(self, variant: str, calibrate: bool = True) -> Sampler:
        """Return a float32 copy of the `ema` or the `plain` (non-EMA) generator."""
        source = self.training_step.ema if variant == "ema" else self.training_step.generator
        generator = copy.deepcopy(self.training_step.generator.module)
        set_precision(generator, None)
        generator.load_state_dict(source.state_dict())
        sampler = Sampler(generator.float(), self.config.model, self.classes)
        return sampler.calibrate(variant == "ema", self.config.data.balance_classes) if calibrate else sampler

    def _load_pretrained_weights(self) -> PretrainedInit | None:
        components = self.training_step.stateful_components
        networks = {"generator": self.training_step.generator, "critic": self.training_step.critic}
        frozen_keys = [f"{part}.{key}" for part, network in networks.items() for key in network.frozen]
        target_states = {
            part: components[part].state_dict() for part in PRETRAINED_PARTS if part in components
        }
        pretrained = load_pretrained_weights(self.config, self.classes, target_states, frozen_keys)
        if pretrained:
            self.training_step.normalize_filters()
        return pretrained

    def _open_run(self, devices: list[str]) -> Manifest:
        """Resume or initialize the run, and return the manifest from which later checkpoints derive."""
        config, directory, point, state = self.config, self.directory, self.resume_point, self.training_step
        if point:
            resume_run(directory, point, state)
            manifest, starts = point.manifest, point.starts
        else:
            features = self.pretrained.features if self.pretrained else []
            manifest = initialize_run(
                directory, config, state, features, self.dataset, self.classes, self.feature_checksums
            )
            starts = self.context.run_on_rank_zero(lambda: read_starts(directory.path))
        is_rollback = bool(point and point.is_rollback)
        details = {
            "rollback": is_rollback,
            "finished": bool(point and point.is_finished),  # at this step, by an earlier start
            "plugin_hashes": self.plugin_hashes,
            "data_fingerprint": manifest.fingerprint,
            "validation_fingerprint": self.held_out and self.held_out.fingerprint,
        }
        directory.run_on_writer_ranks(
            lambda run: record_start(run, config, manifest, devices, state.precision, starts, details)
        )
        return manifest.model_copy(
            update={
                "features": sorted({*manifest.features, *config.feature_networks}),
                "feature_checksums": self.feature_checksums,
                "health": get_initial_health(manifest, is_rollback),
                "rollback_count": len(get_rollback_steps(starts)) + is_rollback,
            }
        )

    def _wait_for_batch(self, batch_future: Future[Batch], completed_step: int) -> Batch:
        """While any rank waits for a shard, poll for stop requests. Save before stopping or failing."""
        context = self.context
        if context.world_size > 1 and not self.loader.may_block(
            get_batch_indices(self.config, completed_step)
        ):
            return batch_future.result()
        for seconds in count(1):
            try:
                with context.propagate_errors():
                    is_ready = (
                        bool(wait([batch_future], timeout=1).done) and batch_future.result() is not None
                    )
            except UserError as error:
                self._save_checkpoint(completed_step)
                raise DataUnavailableError(str(error)) from None
            if all(context.all_gather_object(is_ready)):
                break
            if reason := self.synchronizer.get_stop_reason():
                self._save_checkpoint(completed_step)
                raise StopRequestedError(reason)
            if seconds == OUTAGE_SAVE_SECONDS and self._save_checkpoint(completed_step):
                log_warning(
                    f"No data has arrived for {seconds} s. The run is saved at step {completed_step}, "
                    "and continues to wait."
                )
            self._record_data_wait(seconds)
            if seconds < MAX_OUTAGE_SECONDS:
                self.watchdog.record_progress()
        self._record_data_wait(0)
        return batch_future.result()

    def _record_data_wait(self, seconds: int) -> None:
        """Report a long wait for data in status.json, or clear the report."""
        is_outage = seconds >= OUTAGE_SAVE_SECONDS
        self.heartbeat.status.reason = f"It has been waiting for data for {seconds} s." if is_outage else None

    def _save_checkpoint(self, step: int) -> bool:
        """Return False if `step` was already saved."""
        if step == self.checkpointer.manifest.step:
            return False
        self.training_step.meters.check_finite(step, self.context)
        health = self.detector.record_checkpoint(step)
        self.checkpointer.save(step, self.logger.training_seconds, health, self.length.fixed_total_steps)
        return True

    def _finish(self, state: str, reason: str | None = None, step: int | None = None) -> Status:
        """Complete the checkpoint, then write the status and a grid. `step` defaults to the checkpoint's."""
        self.checkpointer.wait_for_write()
        reason = reason and redact_urls_in_text(reason)
        status = self.heartbeat.finish(state, step or self.checkpointer.manifest.step, reason)
        if state in ("stopped", "collapsed"):
            self.sampling.write_stop_grid(status.step, self.synchronizer.request.signal)
        return status

    def _mark_failed_if_fatal(self, error: Exception) -> None:
        """Mark the run `failed` if a requeued job would raise the same error. Not a collective."""
        is_first_step = self.heartbeat.status.step == self.start_step
        if is_first_step or isinstance(error, preflight.OutOfMemoryError) or get_exhausted_memory_type(error):
            reason = str(error).partition("\n")[0] or type(error).__name__
            self.watchdog.broadcast_failure(redact_urls_in_text(reason))


def _get_redacted_urls(config: Config) -> dict[str, str]:
    """Return the redacted value of each path setting that contains credentials."""
    paths = {key: path for key, path in config.select_by_role(Role.PATH).items() if isinstance(path, str)}
    return {key: redact_url(path) for key, path in paths.items() if redact_url(path) != path}


def _get_inherited_settings(config: Config, point: ResumePoint | None) -> dict[str, Any]:
    """Return the settings that a resumed run takes from its checkpoint."""
    if point is None:
        return {}
    recorded = point.manifest.config
    settings = {"run.init_from": recorded["run"]["init_from"]}
    if "keep" not in config.checkpoint.model_fields_set:  # the default must not prune retained checkpoints
        settings["checkpoint.keep"] = max(config.checkpoint.keep, recorded["checkpoint"]["keep"])
    return settings


class ControlFlags(NamedTuple):
    stop_reason: str | None = None
    should_save: bool = False


class StopSynchronizer:
    """Makes all ranks save or stop after the same step, with about one all-reduce per second."""

    def __init__(self, directory: RunDirectory, request: StopRequest) -> None:
        self.context, self.directory, self.request = directory.context, directory, request
        self.interval_steps, self.steps_until_sync, self.sync_time = 1, 1, time.monotonic()
        self.queued_events: deque[torch.cuda.Event] = deque()

    def synchronize(self, is_save_requested: bool) -> ControlFlags:
        """Call this on all ranks after every step."""
        self._limit_queued_steps()
        self.steps_until_sync -= 1
        if self.steps_until_sync > 0 and self.context.world_size > 1:
            return ControlFlags()
        previous_time, self.sync_time = self.sync_time, time.monotonic()
        steps_per_second = self.interval_steps / max(self.sync_time - previous_time, 1e-6)
        interval = int(min(steps_per_second, 2 * self.interval_steps, MAX_SYNC_INTERVAL_STEPS))
        reason_index, should_save, negated_min_interval = self._all_reduce_max(
            self._get_reason_index(), is_save_requested, -interval
        )
        self.steps_until_sync = self.interval_steps = max(1, -negated_min_interval)
        return ControlFlags(STOP_REASONS[reason_index], bool(should_save))

    def get_stop_reason(self) -> str | None:
        """Return the reason to stop, if any rank has one. This is a collective."""
        return STOP_REASONS[self._all_reduce_max(self._get_reason_index())[0]]

    def _get_reason_index(self) -> int:
        return STOP_REASONS.index(DIRECTORY_MOVED if self.directory.has_moved else self.request.reason)

    def _all_reduce_max(self, *values: int) -> list[int]:
        if self.context.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.context.cpu_group)
        return tensor.tolist()

    def _limit_queued_steps(self) -> None:
        """Bound the GPU's queue, so that a save fits in the scheduler's grace period."""
        if self.context.device.type == "cuda":
            self.queued_events.append(torch.cuda.current_stream().record_event())
            if len(self.queued_events) > MAX_QUEUED_STEPS:
                self.queued_events.popleft().synchronize()
