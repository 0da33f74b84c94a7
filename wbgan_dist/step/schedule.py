"""Hyperparameter schedules, as functions of the step and `RunExtent`, and the penalty weight controller."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from wbgan_dist.config.schema import Config
from wbgan_dist.models.state import StateDict, Stateful
from wbgan_dist.objective import get_penalty_weight

EMA_RAMPUP_FRACTION = 0.1  # the EMA's half-life is at most this fraction of the completed steps
LR_REFERENCE_STEPS = 50  # inverse-sqrt is 1 / sqrt(1 + step / LR_REFERENCE_STEPS)
COOLDOWN_FRACTION, FINAL_LR_FRACTION = 0.5, 0.05  # the linear decay that ends an inverse-sqrt run
# The `auto` probability rises with the logarithm of the epoch count, between these counts.
AUGMENT_EPOCHS, MAX_AUGMENT_PROBABILITY = (2, 200), 0.8

# The controller's gain decays, so that it corrects a poor initial weight quickly and then holds it steady.
INITIAL_GAIN, FINAL_GAIN, GAIN_HALF_LIFE_UPDATES = 0.2, 0.02, 1000
# Multiplies the gain while no pair is clipped, because an untrained critic clips none at any penalty weight.
UNCLIPPED_GAIN_FACTOR = 0.2
CLIPPED_EMA_RATE = 0.02
PENALTY_WEIGHT_RANGE = 1e-4, 1e4


class RunExtent(NamedTuple):
    total_steps: float
    dataset_size: float


UNLIMITED_EXTENT = RunExtent(math.inf, math.inf)


class ScheduleValues[T](NamedTuple):
    """Floats on the host, and tensors inside the step, where tracing would make a float a constant."""

    critic_lr: T
    generator_lr: T
    beta2: T
    penalty_weight: T
    bound_scale: T
    augment_probability: T
    ema_rate: T  # 1 - decay


def compute_schedule(
    config: Config, step: int, extent: RunExtent = UNLIMITED_EXTENT
) -> ScheduleValues[float]:
    """Return the hyperparameters to use after `step` completed steps."""
    loss, train, schedule = config.loss, config.train, config.schedule
    progress = min(max((step * train.images_per_step - schedule.after) / (schedule.images or 1), 0), 1)

    def interpolate(start: float, end: float | None) -> float:
        return start if end is None else start + (end - start) * (1 - math.cos(math.pi * progress)) / 2

    decay = interpolate(train.lr, schedule.lr) / train.lr
    if train.lr_decay == "inverse-sqrt":
        decay *= compute_lr_decay(step, extent.total_steps)
    if train.augment_probability == "auto":
        augment_probability = compute_augment_probability(step * train.images_per_step / extent.dataset_size)
    else:
        augment_probability = interpolate(train.augment_probability, schedule.augment_probability)
    half_life = min(
        interpolate(train.ema_images, schedule.ema_images) / train.batch_size,
        EMA_RAMPUP_FRACTION * (step + 1),
    )
    return ScheduleValues(
        critic_lr=decay * (train.critic_lr or train.lr),
        generator_lr=decay * (train.generator_lr or train.lr),
        beta2=interpolate(train.betas[1], schedule.beta2),
        penalty_weight=interpolate(get_penalty_weight(loss), schedule.penalty_weight),
        bound_scale=interpolate(loss.bound_scale, schedule.bound_scale),
        augment_probability=augment_probability,
        ema_rate=1 - 0.5 ** (1 / half_life) if half_life else 1.0,
    )


def compute_lr_decay(step: int, total_steps: float) -> float:
    """Return the learning rate's multiplier. It does not depend on `total_steps` before the cooldown."""
    cooldown = min(max((1 - step / total_steps) / COOLDOWN_FRACTION, FINAL_LR_FRACTION), 1)
    return cooldown / math.sqrt(1 + step / LR_REFERENCE_STEPS)


def compute_augment_probability(epochs: float) -> float:
    """Return the `auto` probability. It rises with `epochs`, since the critic overfits repeated images."""
    start_epoch, end_epoch = AUGMENT_EPOCHS
    return MAX_AUGMENT_PROBABILITY * min(math.log(max(epochs / start_epoch, 1), end_epoch / start_epoch), 1)


class PenaltyWeightController(Stateful):
    """Adapts the penalty weight until the fraction of clipped pairs equals `target`."""

    def __init__(self, target: float, weight: float, device: torch.device) -> None:
        self.target = target
        self.weight = torch.tensor(weight, dtype=torch.float64, device=device)
        self.update_count, self.clipped_ema = torch.zeros_like(self.weight), torch.zeros_like(self.weight)

    def update(self, clipped: Tensor) -> None:
        """A larger weight reduces the critic's gradient norm, and with it the fraction `clipped`."""
        self.clipped_ema.lerp_(clipped.to(self.clipped_ema.dtype), CLIPPED_EMA_RATE)
        gain = FINAL_GAIN + (INITIAL_GAIN - FINAL_GAIN) * 0.5 ** (self.update_count / GAIN_HALF_LIFE_UPDATES)
        gain *= (UNCLIPPED_GAIN_FACTOR + self.clipped_ema / self.target).clamp(max=1)
        self.weight.mul_(torch.exp(gain * (clipped - self.target))).clamp_(*PENALTY_WEIGHT_RANGE)
        self.update_count += 1

    def state_dict(self) -> StateDict:
        return {"weight": self.weight, "updates": self.update_count, "recent": self.clipped_ema}
