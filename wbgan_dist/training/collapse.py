"""Detect that a run has collapsed although its losses are finite, and suggest a recovery command."""

import time
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from wbgan_dist.checkpoint.serialization import COLLAPSE_STEPS, Health, Manifest
from wbgan_dist.distributed.collectives import disable_collectives
from wbgan_dist.step.batch import Batch
from wbgan_dist.system.console import log_info, log_warning
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.pixels import to_uint8
from wbgan_dist.training.hints import format_train_command

if TYPE_CHECKING:
    from wbgan_dist.training.loop import Trainer

WARM_UP_STEPS = 100  # before which no symptom is reported: the first updates often cause brief ones
MAX_PENALTY = 1e5
MIN_DIVERSITY = 0.1  # as a fraction of the data's
SATURATION_MARGIN = 16  # real values within this of 0 or 255 count as saturated; a generator may clip them
IMAGE_COUNT = 16  # of reals and of fakes in a check
MAX_CHECK_TIME_FRACTION = 0.002  # of the training time that periodic checks may take
MAX_INTERVAL_SECONDS = 60  # between periodic checks; a GPU's first check is slow
SYMPTOM_INTERVAL_STEPS = 200  # between periodic checks while symptoms persist
LEARNING_RATE_KEYS = ("train.lr", "train.critic_lr", "train.generator_lr", "schedule.lr")


class CollapseError(UserError):
    """Raised on all ranks, after the save of the current step has started."""


class CollapseDetector:
    """All ranks must call its methods, at steps where the host synchronizes with the device anyway."""

    def __init__(self, trainer: "Trainer", health: Health) -> None:
        self.trainer, self.context, self.health = trainer, trainer.context, health
        self.checked_step, self.next_check_time = trainer.start_step, 0.0
        self.latest_penalty: float | None = None
        self.latest_batch: Batch | None = None
        self.reals: list[tuple[Tensor, int]] = []  # from several batches, if rank 0 has few rows of each
        # An untrained generator may return one image for every seed. That is a symptom only as a regression.
        self.initial_diversity = self._measure_initial_diversity() if self.context.is_main else 0.0

    def check_if_due(self, step: int, penalty: float | None) -> None:
        """Call this with each logged mean of the penalty, which is None if a lazy penalty was skipped."""
        self.latest_penalty = penalty or self.latest_penalty
        is_recheck_due = self.health.symptoms and step - self.checked_step >= SYMPTOM_INTERVAL_STEPS
        if is_recheck_due or self.context.run_on_rank_zero(
            lambda: time.perf_counter() > self.next_check_time
        ):
            self._update_health(step)

    def record_checkpoint(self, step: int) -> Health:
        """Check the weights that are about to be saved, and return the health to save with them."""
        self._update_health(step)
        self.health = self.health.record_checkpoint(step)
        return self.health

    def raise_if_collapsed(self, step: int) -> None:
        if self.health.is_collapsed:
            raise CollapseError(
                f"Training stopped at step {step}: the run has looked collapsed since step "
                f"{self.health.first_symptom_step}, and {self.health.symptoms}. If its samples are "
                f"acceptable, resume with run.resume_step={step}."
            )

    def describe_recovery(self) -> str:
        """Return the command that resumes a diverged or collapsed run from its last healthy checkpoint."""
        settings, step = self.trainer.config.to_flat_dict(), self.health.healthy_steps[-1]
        run, redacted_keys = settings["run.dir"], " and ".join(self.trainer.redacted_keys)
        rates = {key: settings[key] / 2 for key in LEARNING_RATE_KEYS if settings[key]}
        command = format_train_command(
            self.trainer.config,
            run if "/" in run else f"./{run}",
            f"run.resume_step={step}",
            *(f"{key}={rate:g}" for key, rate in rates.items()),
            f"run.allow_changes={','.join(rates)}",
        )
        credentials = f", with the credentials of {redacted_keys} added" if redacted_keys else ""
        return (
            f"To continue from step {step}, the last healthy checkpoint, at half the learning rate, "
            f"run {command}{credentials}."
        )

    def _update_health(self, step: int) -> None:
        if step > self.checked_step:
            self.health = self.context.run_on_rank_zero(lambda: self._assess_health(step))
            self.checked_step = step
        warning, status = self.health.describe_symptoms(), self.trainer.heartbeat.status
        if warning and not status.warning and step < self.trainer.total_steps:  # the final message repeats it
            log_warning(
                f"{warning} Training stops if that lasts for {COLLAPSE_STEPS:,} steps. "
                f"{self.describe_recovery()}"
            )
        elif status.warning and not warning:
            log_info(f"At step {step} the run no longer looks collapsed.")
        status.warning = warning

    def _assess_health(self, step: int) -> Health:
        batch, start_time = self.latest_batch, time.perf_counter()
        assert batch
        rows = batch.real[0, :IMAGE_COUNT].cpu().permute(0, 3, 1, 2), batch.labels[0].tolist()
        self.reals = [*self.reals, *zip(*rows, strict=False)][-IMAGE_COUNT:]
        real = torch.stack([image for image, _ in self.reals])
        labels = torch.tensor([label for _, label in self.reals])
        fake = self._generate_images(labels)

        fake_diversity, real_diversity = (compute_diversity(images, labels) for images in (fake, real))
        threshold = MIN_DIVERSITY * real_diversity
        # The factor of 2 is hysteresis: early in training, the diversity may cross the threshold by chance.
        is_diverse = max(fake_diversity, self.initial_diversity) > 2 * threshold > 0
        symptoms = find_symptoms(self.latest_penalty, fake, real)
        if fake_diversity < threshold and (is_diverse or self.health.was_diverse):
            symptoms.append(
                f"the generator gives nearly one image for every seed (two differ by {fake_diversity:.1f} "
                f"grey levels, and two real images by {real_diversity:.1f})"
            )
        interval = (time.perf_counter() - start_time) / MAX_CHECK_TIME_FRACTION
        self.next_check_time = start_time + min(interval, MAX_INTERVAL_SECONDS)
        health = self.health.record_check(step, " and ".join(symptoms) or None, is_diverse)
        if step < WARM_UP_STEPS:  # `last_symptom_step` remains, so that no rollback targets these weights
            return health.model_copy(update={"symptoms": None, "symptom_check_count": 0})
        return health

    def _measure_initial_diversity(self) -> float:
        labels = torch.zeros(IMAGE_COUNT, dtype=torch.long)
        return compute_diversity(self._generate_images(labels), labels)

    def _generate_images(self, labels: Tensor) -> Tensor:
        # In training mode, batch norm uses batch statistics and needs no calibration.
        sampler = self.trainer.make_sampler("plain", calibrate=False).train()
        latents = sampler.inputs(range(IMAGE_COUNT))[0]
        repeated_labels = labels.repeat(IMAGE_COUNT)[:IMAGE_COUNT].to(latents.device)
        with disable_collectives():
            return to_uint8(sampler(latents, repeated_labels))[: len(labels)].cpu()


def get_initial_health(manifest: Manifest, is_rollback: bool) -> Health:
    health = manifest.health
    if not health.healthy_steps:  # step 0, or a checkpoint of a release up to 0.2.0
        return health.record_checkpoint(manifest.step)
    if is_rollback:
        return health.model_copy(update={"symptoms_accepted": bool(health.symptoms)})
    if health.is_collapsed:  # give the changed settings COLLAPSE_STEPS to take effect
        return health.model_copy(update={"symptom_check_count": 0})
    return health


def find_symptoms(penalty: float | None, fake: Tensor, real: Tensor) -> list[str]:
    """Detect an exploded penalty, or uint8 fakes more saturated than the reals (digits are mostly black)."""
    symptoms = []
    if penalty is not None and penalty > MAX_PENALTY:
        symptoms.append(f"the critic's penalty is {penalty:.2g}")
    fake_fraction, real_fraction = _compute_saturation(fake, 0), _compute_saturation(real, SATURATION_MARGIN)
    if 1 - fake_fraction < (1 - real_fraction) / 2:
        symptoms.append(
            f"{fake_fraction:.0%} of the generator's pixel values are saturated "
            f"({real_fraction:.0%} in the data)"
        )
    return symptoms


def compute_diversity(images: Tensor, labels: Tensor) -> float:
    """The mean absolute difference of two images of one class, or of any two if no class has two."""
    if len(images) < 2:
        return 0.0
    values = images.flatten(1)
    values = values[:, :: values.shape[1] // 2**16 * 2 + 1].float()  # subsamples large images
    distances = torch.pdist(values, p=1) / values.shape[1]
    same_class = torch.pdist(labels[:, None].double()) == 0
    return float((distances[same_class] if same_class.any() else distances).mean())


def _compute_saturation(images: Tensor, margin: int) -> float:
    return int(torch.count_nonzero((images <= margin) | (images >= 255 - margin))) / images.numel()
