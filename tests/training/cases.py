"""Small configurations, training steps and batches, and functions that return their gradients and weights."""

import numpy as np
import torch

from wbgan_dist.config.presets import load_config
from wbgan_dist.distributed.context import DistributedContext
from wbgan_dist.step.batch import make_batch
from wbgan_dist.step.compilation import Compiler
from wbgan_dist.step.schedule import ScheduleValues
from wbgan_dist.step.training_step import TrainingStep

CPU = torch.device("cpu")
SINGLE_PROCESS = DistributedContext(0, 1, 0, CPU, None)
SMALL_OVERRIDES = "model.resolution=32 model.width=2 train.batch_size=8 train.precision=fp64"
# A pair bound that clips some pairs from the first step on.
PAIRS_OVERRIDES = "loss.bound=pairs loss.bound_scale=0.05 loss.penalty=r1 loss.penalty_weight=0.3"
# Adds every setting whose effect varies by step: schedules, the controller and a lazy penalty.
SCHEDULED_OVERRIDES = (
    f"{PAIRS_OVERRIDES} loss.clip_target=0.2 loss.penalty_every=2 train.augment=color,translation,cutout "
    "train.lr=1e-3 train.eps=1e-2 schedule.images=32 schedule.lr=1e-4 schedule.beta2=0.9 "
    "schedule.bound_scale=0.2 schedule.ema_images=1 schedule.augment_probability=0.3"
)
SHALLOW_OVERRIDES = (
    "model.arch=wbgan model.width=4 model.whiten=true model.conditional=true train.optimizer=muon "
    f"{SCHEDULED_OVERRIDES} loss.bound=all-pairs train.betas=0.4,0.99"
)
RESNET_OVERRIDES = (
    "model.arch=resnet model.width=4 model.whiten=true model.conditional=true loss.bound=soft-pairs "
    "loss.penalty_weight=0.2 loss.penalty_every=2 train.optimizer=muon train.lr=0.05 train.eps=1e-2 "
    "train.lr_decay=inverse-sqrt train.betas=0.4,0.99 train.augment=scale,color,translation,cutout "
    "train.augment_probability=0.6 train.adam_lr_ratio=0.5"
)


def make_small_config(settings=""):
    return load_config("celeba64", f"{SMALL_OVERRIDES} {settings}".split())


def make_training_step(config, traced=False):
    compiler = Compiler(lambda graph, inputs: graph) if traced else None
    return TrainingStep(config, 3 if config.model.conditional else 0, CPU, compiler)


def make_test_batch(config, latent_dim, step=0, rows=None):
    rows, shape = rows or range(config.train.batch_size), config.model.shape

    def read_batch(batch_index):
        rng = np.random.default_rng(batch_index)
        coarse = rng.integers(0, 256, (config.train.batch_size, 4, 4, shape.channels), dtype=np.uint8)
        images = coarse.repeat(shape.height // 4, 1).repeat(shape.width // 4, 2)
        return images[rows], rng.integers(0, 3, len(images))[rows]

    return make_batch(config, read_batch, rows, latent_dim, step)


def compute_gradients(training_step, batch=None):
    """Return the critic's and the generator's `GradientResult`, both at the current weights."""
    config, dtype = training_step.config, training_step.dtype
    batch = batch or make_test_batch(config, training_step.latent_dim)
    critic_inputs = batch.get_update_inputs(0, config.data.flip, dtype)
    generator_inputs = batch.get_update_inputs(len(batch.real), config.data.flip, dtype)
    schedule, all_real = ScheduleValues(*batch.schedule_values), training_step.gather_reals(critic_inputs)
    with torch.no_grad():
        critic = training_step.compute_critic_gradient(
            critic_inputs, all_real, schedule.penalty_weight, schedule.bound_scale
        )
        return critic, training_step.compute_generator_gradient(generator_inputs, all_real)


def stack_terms(result):
    return torch.stack([term for term in result.terms if term is not None])


def train_and_get_weights(training_step, steps=3, rows=None):
    """Train for `steps` steps, and return the generator's, critic's and EMA's state as one flat tensor."""
    for step in range(steps):
        training_step.step(make_test_batch(training_step.config, training_step.latent_dim, step, rows))
    return torch.cat(
        [*training_step.generator.flat_state, *training_step.critic.flat_state, training_step.ema.weights]
    )


def compute_relative_error(actual, expected):
    """Relative to the largest entry, because a bias before a norm has a gradient of pure rounding error."""
    return float((actual - expected).abs().max() / expected.abs().max())
