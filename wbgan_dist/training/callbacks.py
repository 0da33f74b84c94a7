"""The trainer's callbacks for logging, sampling and evaluation. None of them changes the training state."""

import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from PIL.Image import Image
from torch import Tensor

from wbgan_dist.checkpoint.networks import StoredGenerator, get_snapshot_path, write_generator
from wbgan_dist.checkpoint.records import Record, append_records, read_evaluations
from wbgan_dist.checkpoint.serialization import Manifest
from wbgan_dist.distributed.collectives import disable_collectives
from wbgan_dist.evaluation.extractors import has_feature_leakage
from wbgan_dist.evaluation.features import compute_critic_gap, make_sampler_label_source
from wbgan_dist.models.sampler import Sampler
from wbgan_dist.models.whitening import preprocess_critic_input
from wbgan_dist.step.batch import Batch
from wbgan_dist.system.console import log_warning
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.files import write_atomically
from wbgan_dist.system.pixels import normalize_images
from wbgan_dist.system.run_layout import METRICS_FILE, SAMPLES_DIRECTORY
from wbgan_dist.training.display import ProgressDisplay, warn_of_slow_cpu_run
from wbgan_dist.training.grids import GridLayout, is_early_grid_step
from wbgan_dist.training.preflight import EVALUATION_MEMORY_HINT, translate_memory_errors
from wbgan_dist.training.trackers import Trackers

if TYPE_CHECKING:
    from wbgan_dist.training.loop import Trainer

FORECAST_SECONDS = 10  # of training in one start, after which its speed predicts the run's time and disk use
MAX_STOP_GRID_SECONDS = 10


def is_due(step: int, interval: int, total_steps: int) -> bool:
    return interval > 0 and (step % interval == 0 or step == total_steps)


class LoggingCallback(ExitStack):
    """Writes the training records. `training_seconds` excludes warm-up, sampling and evaluation."""

    def __init__(self, trainer: "Trainer", manifest: Manifest) -> None:
        super().__init__()
        self.trainer, self.images_per_step = trainer, trainer.config.train.images_per_step
        self.training_seconds = manifest.seconds or 0.0
        self.trackers = self.enter_context(
            Trackers(trainer.directory, trainer.config, manifest.run, manifest.step)
        )
        self.display = self.enter_context(
            ProgressDisplay(manifest.step, trainer.length.fixed_total_steps, self.images_per_step)
        )
        self._seen_variants: set[bool] = set()  # of `Batch.penalize`, each of which is compiled separately
        self._forecast_origin, self._has_forecast = (manifest.step, self.training_seconds), False
        self._last_time = 0.0  # the clock reading that `training_seconds` is current to
        self.restart_timer(manifest.step)

    def log(self, step: int, batch: Batch) -> None:
        """Call this after every step."""
        trainer, log_config, status = self.trainer, self.trainer.config.log, self.trainer.heartbeat.status
        previous_time, self._last_time = self._last_time, time.perf_counter()
        is_new_variant = batch.penalize not in self._seen_variants
        is_warm_up = not self._seen_variants or (is_new_variant and trainer.training_step.compiled)
        self._seen_variants.add(batch.penalize)
        if not is_warm_up:
            self.training_seconds += self._last_time - previous_time
        trainer.length.update(step, self.training_seconds)
        status.steps = trainer.length.fixed_total_steps
        status.budget_seconds = trainer.length.get_remaining_budget(self.training_seconds)
        self.display.advance(step, status.steps)
        if is_new_variant:  # its first step also waits for data, or compiles
            self._forecast_origin = step, self.training_seconds
        elif not self._has_forecast:
            self._check_forecast_if_due(step)
        if step <= log_config.early_steps or is_due(step, log_config.every, trainer.total_steps):
            trainer.detector.check_if_due(step, self._write_training_record(step).get("penalty"))
            self.restart_timer(step)
        elif is_new_variant:
            self.restart_timer(step)
        status.step = step

    def restart_timer(self, step: int) -> None:
        """Exclude the time since the last step from `training_seconds` and from the next throughput."""
        self._last_time = time.perf_counter()
        self._interval_start = step, self._last_time

    def get_progress_fields(self, step: int) -> Record:
        return {"step": step, "images": step * self.images_per_step, "seconds": self.training_seconds}

    def write_records(self, records: list[Record]) -> None:
        self.trainer.directory.run_on_writer_ranks(lambda run: append_records(run / METRICS_FILE, records))
        for record in records:
            self.trackers.log(record)

    def _check_forecast_if_due(self, step: int) -> None:
        """Not a collective: each rank follows its own clock."""
        trainer, (origin_step, origin_seconds) = self.trainer, self._forecast_origin
        if (seconds := self.training_seconds - origin_seconds) < FORECAST_SECONDS:
            return
        self._has_forecast, step_seconds = True, seconds / (step - origin_step)
        remaining_steps = trainer.length.estimate_remaining_steps(step, self.training_seconds, step_seconds)
        if not trainer.config.train.is_timed:
            warn_of_slow_cpu_run(trainer, remaining_steps * step_seconds)
        elif trainer.context.is_main:  # the check at start-up did not know the step count
            try:
                trainer.check_disk_space(trainer.directory.path, remaining_steps)
            except UserError as error:
                log_warning(f"At this speed, {error}")

    def _write_training_record(self, step: int) -> Record:
        trainer = self.trainer
        means = trainer.training_step.meters.pop_means(step, trainer.context)  # synchronizes the device
        (start_step, start_time), now = self._interval_start, time.perf_counter()
        self.training_seconds += now - self._last_time
        speed = trainer.heartbeat.status.steps_per_second = (step - start_step) / (now - start_time)
        record = self.get_progress_fields(step) | means | {"images_per_second": speed * self.images_per_step}
        self.write_records([record])
        self.display.show_training_record(record, trainer.heartbeat.status.budget_seconds)
        return record


class SamplingCallback:
    """Writes grids of the EMA generator's images to the run directory and the trackers."""

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer, self.interval = trainer, trainer.config.log.samples_every
        self.layout = GridLayout.from_shape(trainer.config.model.shape, len(trainer.classes))
        self.render_seconds = 0.0  # of the latest grid

    def write_grid_if_due(self, step: int) -> None:
        if is_early_grid_step(step, self.interval) or is_due(step, self.interval, self.trainer.total_steps):
            self.write_grid(step)

    def write_grid(self, step: int) -> None:
        if self.interval:
            grid = self.trainer.directory.run_on_writer_ranks(partial(self._save_if_missing, step))
            self.trainer.logger.trackers.log_grid(grid, step)
            self.trainer.logger.restart_timer(step)

    def write_stop_grid(self, step: int, signal: str | None) -> None:
        """Call this once the checkpoint is on disk. A scheduler's grace period may not fit a slow grid."""
        is_slow = self.render_seconds > MAX_STOP_GRID_SECONDS and signal != "SIGINT"
        if not any(self.trainer.context.all_gather_object(is_slow)):
            self.trainer.directory.get_disk_full_timeout = lambda: 0
            try:
                self.write_grid(step)
            except (OSError, UserError) as error:  # the run is saved, and its next start writes this grid
                log_warning(f"The sample grid of step {step} was not written: {error}")

    def _save_if_missing(self, step: int, run: Path) -> Image | None:
        path, start_time = run / SAMPLES_DIRECTORY / f"step-{step:08d}.png", monotonic()
        if path.exists():
            return None
        # Calibration can take minutes on a CPU, so the first grid uses batch statistics instead.
        sampler = self.trainer.make_sampler("ema", calibrate=step > 0)
        with disable_collectives():
            grid = self.layout.render(sampler.train(step == 0))
        self.render_seconds = monotonic() - start_time
        with write_atomically(path) as temporary_path:
            grid.save(temporary_path, compress_level=1)
        return grid


class EvaluationCallback:
    """Evaluates the non-EMA and EMA generators every `eval.every` steps, and saves a snapshot of each."""

    def __init__(self, trainer: "Trainer", manifest: Manifest) -> None:
        self.trainer, self.manifest = trainer, manifest
        evaluations = trainer.context.run_on_rank_zero(lambda: read_evaluations(trainer.directory.path))
        self.evaluated_steps = {record["step"] for record in evaluations if record["generator"] == "ema"}

    def is_due(self, step: int) -> bool:
        config = self.trainer.config.eval
        is_scheduled = is_due(step, config.every, self.trainer.total_steps) and (step > 0 or config.at_start)
        return is_scheduled and step not in self.evaluated_steps

    def evaluate(self, step: int) -> None:
        trainer, logger = self.trainer, self.trainer.logger
        with translate_memory_errors(trainer.context.device, "an evaluation", EVALUATION_MEMORY_HINT):
            critic_gap = self._compute_critic_gap()
            records = []
            for variant in ("plain", "ema"):
                start_time, sampler = time.perf_counter(), trainer.make_sampler(variant)
                if variant == "ema" or trainer.config.eval.plain == "always" or step == trainer.total_steps:
                    record = self._evaluate_generator(sampler, step, variant)
                    records.append(
                        record | {"evaluation_seconds": time.perf_counter() - start_time} | critic_gap
                    )
                trainer.directory.run_on_writer_ranks(partial(self._write_snapshot, sampler, step, variant))
        logger.write_records(records)
        logger.display.show_evaluation_records(records)
        logger.restart_timer(step)

    def _evaluate_generator(self, sampler: Sampler, step: int, variant: str) -> Record:
        trainer, display = self.trainer, self.trainer.logger.display
        assert trainer.evaluator
        sample_count = trainer.config.eval.samples
        image_source, generated_count = sampler.make_image_source(), 0

        def generate_images(seeds: range) -> Tensor:
            nonlocal generated_count
            generated_count += len(seeds) * trainer.context.world_size
            return image_source(seeds)

        def report_progress(wait_seconds: int) -> None:
            display.show_evaluation_progress(step, variant, min(generated_count, sample_count), sample_count)
            trainer.raise_if_stop_requested(wait_seconds)

        display.show_evaluation_progress(step, variant, 0, sample_count)
        label_source = make_sampler_label_source(sampler)
        metrics = trainer.evaluator.compute_metrics(
            generate_images, sample_count, report_progress, label_source
        )
        metrics["related"] = has_feature_leakage(metrics["extractor"], self.manifest.features)
        if trainer.detector.health.symptoms:
            metrics["collapsed"] = True
        return trainer.logger.get_progress_fields(step) | {"generator": variant} | metrics

    def _compute_critic_gap(self) -> Record:
        trainer, critic = self.trainer, self.trainer.training_step.critic
        if not trainer.held_out:
            return {}
        weights, _ = critic.normalize(critic.flat_state)

        def score_images(images: Tensor, labels: Tensor) -> Tensor:
            images = normalize_images(images, trainer.training_step.dtype)
            images = preprocess_critic_input(images, trainer.config.model)
            return critic(weights, images, labels * bool(trainer.classes)).view(len(images), -1).mean(1)

        gap = compute_critic_gap(
            score_images, trainer.dataset, trainer.held_out, trainer.context, trainer.raise_if_stop_requested
        )
        return {"critic_gap": gap}

    def _write_snapshot(self, sampler: Sampler, step: int, variant: str, run: Path) -> None:
        stored = StoredGenerator.from_manifest(self.manifest, get_snapshot_path(run, step, variant), variant)
        write_generator(replace(stored, step=step), sampler)
