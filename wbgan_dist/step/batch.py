"""The inputs of a step (images, noise and schedule values), and their prefetching to the device."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import astuple
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from wbgan_dist.config.schema import Config
from wbgan_dist.data.dataset import LabeledImages
from wbgan_dist.models.noise import Distribution, NoiseStream, sample_noise
from wbgan_dist.step.augment import DIFFAUGMENT_FLAG_COUNT, DIFFAUGMENT_PARAMETER_COUNT, SCALE_PARAMETER_COUNT
from wbgan_dist.step.schedule import UNLIMITED_EXTENT, RunExtent, compute_schedule

BatchReader = Callable[[int], LabeledImages]  # batch index -> this rank's rows

PREFETCH_STEPS = 3
ALIGNMENT_BYTES = 256  # of each tensor in a transfer, as for cudaMalloc


class Noise(NamedTuple):
    """One row per image. `latents` is standard normal, and the others are uniform values or 0/1 flags."""

    latents: Tensor
    mix: Tensor  # the gradient penalty's interpolation coefficient between a real and a fake image
    flip: Tensor
    augment_real: Tensor
    augment_fake: Tensor


class UpdateInputs(NamedTuple):
    """This rank's n rows for one optimizer update."""

    real: Tensor  # [n, C, H, W], uint8
    labels: Tensor  # of both the real and the fake images
    noise: Noise
    penalize: bool
    fake: Tensor | None = None  # None if the update must generate them


class Batch(NamedTuple):
    """This rank's n rows for K critic updates and one generator update."""

    real: Tensor  # [K, n, H, W, C], uint8
    labels: Tensor  # [K, n]
    noise: Noise  # each [K + 1, n, ...]
    schedule_values: Tensor  # the fields of `ScheduleValues`, in float64
    penalize: bool  # false on the steps that a lazy penalty skips

    def get_update_inputs(self, update_index: int, flip: bool, dtype: torch.dtype) -> UpdateInputs:
        """Update K is the generator's. It has its own noise, and reuses the real images of update K - 1."""
        real_index = min(update_index, len(self.real) - 1)
        real = self.real[real_index].permute(0, 3, 1, 2)
        if flip:
            real = torch.where(self.noise.flip[real_index, :, None, None, None] < 0.5, real.flip(3), real)
        noise = Noise(*(tensor[update_index].to(dtype) for tensor in self.noise))
        return UpdateInputs(
            real, self.labels[real_index], noise, self.penalize and update_index == real_index
        )

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return tree_map_only(Tensor, function, self)


def get_batch_indices(config: Config, step: int) -> range:
    """Return the indices of the loader's batches to use after `step` completed steps."""
    return range(step * config.train.critic_steps, (step + 1) * config.train.critic_steps)


def make_batch(
    config: Config,
    read_rows: BatchReader,
    rows: range,
    latent_dim: int,
    step: int,
    extent: RunExtent = UNLIMITED_EXTENT,
) -> Batch:
    """Return the batch to use after `step` completed steps."""
    real, labels = map(_stack_arrays, zip(*map(read_rows, get_batch_indices(config, step)), strict=True))
    schedule, update_count = compute_schedule(config, step, extent), config.train.critic_steps + 1
    probability = schedule.augment_probability

    # These arrays are small, and NumPy has less overhead per operation than PyTorch.
    def sample(distribution: Distribution, stream: NoiseStream, *shape: int) -> np.ndarray:
        return sample_noise(distribution, stream, rows, (update_count, *shape), config.seed, step).numpy()

    z = sample("standard_normal", NoiseStream.LATENTS, latent_dim)
    uniform = sample("random", NoiseStream.UNIFORM, 2 + 2 * DIFFAUGMENT_PARAMETER_COUNT)
    flags = sample("random", NoiseStream.AUGMENT_FLAGS, 2, DIFFAUGMENT_FLAG_COUNT) < probability
    augment = [uniform[..., 2:].reshape(*flags.shape[:3], -1), flags]  # axis 2: real, fake
    if "scale" in config.train.augment:
        scaling = sample("random", NoiseStream.AUGMENT_SCALE, 2, 1 + SCALE_PARAMETER_COUNT)
        augment += [scaling[..., :1] < probability, scaling[..., 1:]]
    noise = z, uniform[..., 0], uniform[..., 1], *np.concatenate(augment, 3).transpose(2, 0, 1, 3)
    return Batch(
        torch.from_numpy(real),
        torch.from_numpy(labels * config.model.conditional),
        Noise(*(torch.from_numpy(array.swapaxes(0, 1).copy()) for array in noise)),
        torch.tensor(schedule, dtype=torch.float64),
        penalize=config.loss.penalty != "none" and step % config.loss.penalty_every == 0,
    )


def make_random_batch(config: Config, latent_dim: int, size: int, device: torch.device) -> Batch:
    real = np.random.default_rng(0).integers(0, 256, (size, *astuple(config.model.shape)), dtype=np.uint8)
    batch = make_batch(config, lambda _: (real, np.zeros(size, np.int64)), range(size), latent_dim, step=0)
    return batch.map(lambda tensor: tensor.to(device))


def make_penalty_cycle(config: Config, latent_dim: int, device: torch.device) -> list[Batch]:
    """Return the `loss.penalty_every` batches of one lazy-regularization cycle."""
    first = make_random_batch(config, latent_dim, config.train.batch_size, device)
    return [first] + [first._replace(penalize=False)] * (config.loss.penalty_every - 1)


def _stack_arrays(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """`np.stack` would copy a single array too, which is 100 MB for 32 images of 1024 px."""
    return np.stack(arrays) if len(arrays) > 1 else arrays[0][None]


def prefetch_batches(
    create_batch: Callable[[int], Batch], steps: range, device: torch.device, executor: Executor
) -> Generator[Future[Batch], None, None]:
    """Yield a future for the batch of each of `steps`. `executor` creates it and copies it to `device`."""

    def load_batch(step: int) -> Batch:
        return _copy_to_gpu(create_batch(step), *streams) if streams else create_batch(step)

    # PyTorch reuses 32 streams per priority. Priority -1 keeps this one distinct from any stream in capture.
    streams = (torch.cuda.Stream(device, -1), torch.cuda.current_stream()) if device.type == "cuda" else None
    pending = deque(executor.submit(load_batch, step) for step in steps[:PREFETCH_STEPS])
    try:
        for step in steps:
            if step + PREFETCH_STEPS in steps:
                pending.append(executor.submit(load_batch, step + PREFETCH_STEPS))
            yield pending.popleft()
    finally:
        for batch in pending:
            batch.cancel()


def _copy_to_gpu(batch: Batch, copy_stream: torch.cuda.Stream, compute_stream: torch.cuda.Stream) -> Batch:
    """Copy on `copy_stream`, concurrently with the running step. Only the calling thread blocks."""
    with torch.cuda.device(copy_stream.device), torch.cuda.stream(copy_stream):
        batch = copy_in_one_transfer(batch, copy_stream.device)
        copy_stream.synchronize()
    batch.real.record_stream(compute_stream)  # prevents reuse of the whole buffer while the step reads it
    return batch


def copy_in_one_transfer(batch: Batch, device: torch.device) -> Batch:
    """Return a copy of `batch` whose tensors are views of one buffer on `device`."""
    tensors = batch.real, batch.labels, batch.schedule_values, *batch.noise
    *offsets, size = accumulate((x.nbytes + -x.nbytes % ALIGNMENT_BYTES for x in tensors), initial=0)
    staging = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
    staging_bytes = staging.numpy()
    for tensor, offset in zip(tensors, offsets, strict=True):
        staging_bytes[offset : offset + tensor.nbytes] = tensor.numpy().reshape(-1).view(np.uint8)
    buffer = staging.to(device, non_blocking=True)
    real, labels, schedule_values, *noise = (
        buffer.view(x.dtype).as_strided(x.shape, x.stride(), offset // x.itemsize)
        for x, offset in zip(tensors, offsets, strict=True)
    )
    return Batch(real, labels, Noise(*noise), schedule_values, batch.penalize)
