"""A run's length in steps. With `train.minutes`, it is estimated from the speed and then fixed."""

import math

from wbgan_dist.checkpoint.serialization import Manifest
from wbgan_dist.config.schema import TrainConfig
from wbgan_dist.distributed.context import DistributedContext
from wbgan_dist.step.batch import PREFETCH_STEPS
from wbgan_dist.step.schedule import COOLDOWN_FRACTION, RunExtent
from wbgan_dist.system.console import log_info
from wbgan_dist.system.errors import UserError

CALIBRATION_FRACTION = 0.25  # of train.minutes. It ends before the cooldown, which needs the step count
INITIAL_TOTAL_STEPS = 1000  # the estimate until the first step has been timed
ESTIMATE_STEP_RATIO = 1.1  # the ratio between the steps at which the ranks agree on a new estimate


class RunLength:
    """`total_steps` is an estimate until `is_step_count_fixed`. All ranks hold the same values."""

    def __init__(
        self, train: TrainConfig, dataset_size: int, manifest: Manifest | None, context: DistributedContext
    ) -> None:
        self.minutes, self.dataset_size, self.context = train.minutes or 0.0, dataset_size, context
        self.total_steps, self.is_step_count_fixed, self.next_estimate_step = INITIAL_TOTAL_STEPS, False, 0
        if not train.is_timed:
            self.total_steps, self.is_step_count_fixed = train.compute_total_steps(dataset_size), True
            if manifest and self.total_steps < manifest.step:
                raise UserError(
                    f"The run length must be at least the current step, {manifest.step}, got "
                    f"{self.total_steps} steps. Raise train.steps, or roll back with run.resume_step."
                )
        elif manifest:
            seconds = manifest.seconds or 0.0
            is_unchanged = manifest.config["train"].get("minutes") == self.minutes
            if not is_unchanged and 60 * self.minutes < seconds:
                raise UserError(
                    f"train.minutes must be at least the {seconds / 60:.3g} minutes already trained, got "
                    f"{self.minutes:g}. Raise it, or roll back with run.resume_step."
                )
            if is_unchanged and manifest.total_steps:
                self.total_steps, self.is_step_count_fixed = manifest.total_steps, True
            else:
                self.total_steps += manifest.step
                self._estimate_total_steps(manifest.step, seconds, min_steps=manifest.step)

    @property
    def extent(self) -> RunExtent:
        return RunExtent(self.total_steps if self.is_step_count_fixed else math.inf, self.dataset_size)

    @property
    def fixed_total_steps(self) -> int | None:
        return self.total_steps if self.is_step_count_fixed else None

    def get_remaining_budget(self, seconds: float) -> float | None:
        """Return the seconds of `train.minutes` left after `seconds`, or None if the step count is fixed."""
        return None if self.is_step_count_fixed else max(0.0, 60 * self.minutes - seconds)

    def estimate_remaining_steps(self, step: int, seconds: float, step_seconds: float) -> int:
        """`seconds` is the training time up to `step`, and each later step takes `step_seconds`."""
        if self.is_step_count_fixed:
            return self.total_steps - step
        return round((60 * self.minutes - seconds) / step_seconds)

    def update(self, step: int, seconds: float) -> None:
        """All ranks call this after every step, with the training time so far."""
        if self.is_step_count_fixed or step < self.next_estimate_step:
            return
        self.next_estimate_step = math.ceil(step * ESTIMATE_STEP_RATIO)
        # Prefetched batches were scheduled without a cooldown, so the cooldown must begin after them.
        min_steps = math.ceil((step + PREFETCH_STEPS + 1) / (1 - COOLDOWN_FRACTION))
        self._estimate_total_steps(step, self.context.run_on_rank_zero(lambda: seconds), min_steps)

    def _estimate_total_steps(self, step: int, seconds: float, min_steps: int) -> None:
        if seconds <= 0:  # the steps that compile are not timed
            return
        self.total_steps = max(round(step * 60 * self.minutes / seconds), min_steps)
        self.is_step_count_fixed = seconds >= CALIBRATION_FRACTION * 60 * self.minutes
        if self.is_step_count_fixed:
            log_info(f"At this speed, train.minutes={self.minutes:g} is train.steps={self.total_steps}.")
