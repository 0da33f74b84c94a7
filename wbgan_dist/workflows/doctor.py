"""`wbgan doctor`: the trainer's preflight checks and a few timed steps, with nothing saved."""

import gc
import math
import shutil
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import count

import torch
import torch.distributed as dist
from rich.filesize import decimal

from wbgan_dist.config.schema import Config, RunConfig
from wbgan_dist.data.dataset import Dataset
from wbgan_dist.distributed.context import DistributedContext, get_distributed_context
from wbgan_dist.distributed.watchdog import Watchdog
from wbgan_dist.step.precompilation import precompile_step
from wbgan_dist.step.training_step import TrainingStep
from wbgan_dist.system.console import format_duration, log_info
from wbgan_dist.system.errors import UserError
from wbgan_dist.training import preflight
from wbgan_dist.training.loop import Trainer
from wbgan_dist.training.preflight import (
    EVALUATION_MEMORY_HINT,
    OutOfMemoryError,
    get_memory_peak_and_capacity,
    get_step_memory_hint,
    list_larger_accumulations,
    translate_memory_errors,
)

CHECK_TIMEOUT_SECONDS = 900
MESSAGE_BYTES = 2**24
REPEAT_COUNT = 5


def run_doctor(config: Config | None) -> None:
    context, run_config = get_distributed_context(), config.run if config else RunConfig()
    stall_timeout = (
        run_config.stall_timeout if "stall_timeout" in run_config.model_fields_set else CHECK_TIMEOUT_SECONDS
    )
    with ExitStack() as resources:
        watchdog = resources.enter_context(Watchdog(context, run_config.peer_timeout, stall_timeout))

        def report(check: str, summary: str) -> None:
            log_info(f"ok  {check:<10} {summary}")
            watchdog.record_progress()

        devices = preflight.gather_device_names(context)
        node_count = len(set(context.all_gather_object(socket.gethostname())))
        report(
            "Devices", f"{preflight.summarize_devices(devices)}, on {node_count} node{'s' * (node_count > 1)}"
        )
        if context.world_size > 1:
            report("Links", _time_collectives(context))
        if config:
            trainer = Trainer(config, context, watchdog, resources, lock=False, report=report)
            seconds = _time_steps_or_suggest_accumulation(trainer)
            report("Steps", f"{1e3 * seconds:,.0f} ms each after warm-up; all ranks have identical weights")
            with context.propagate_errors():
                cache_summary = _check_cache(trainer.dataset)
            report("Cache", cache_summary)
            forecast = _forecast_time(trainer, seconds)  # before the memory peak, which it may raise
            log_info(f"    {'Memory':<10} {_describe_peak_memory(trainer)}")
            log_info(f"    {'Time':<10} {forecast}")


def _check_cache(dataset: Dataset) -> str:
    """The timed steps read only a few shards, but the cache must have space for an epoch."""
    directory = dataset.shards[0].directory
    epoch_bytes = min(dataset.cache_bytes, sum(shard.bytes for shard in dataset.shards))
    required_bytes = max(
        0, epoch_bytes - sum(shard.bytes for shard in dataset.shards if shard.is_allocated())
    )
    free_bytes = shutil.disk_usage(directory).free
    summary = f"decoded shards need {decimal(required_bytes)} more in {directory}"
    summary += f", and {decimal(free_bytes)} are free"
    if free_bytes < required_bytes:
        raise UserError(f"The {summary}. Set WBGAN_CACHE to a larger disk, or lower data.cache_gb.")
    return summary


def _time_collectives(context: DistributedContext) -> str:
    """Time an all-reduce and an all-gather between the training devices, and verify their results."""
    rank, world_size = context.rank, context.world_size
    local = torch.full((MESSAGE_BYTES // 4 // world_size,), float(rank), device=context.device)
    gathered = local.new_empty(world_size, len(local))
    gather_seconds = _measure_seconds(lambda: dist.all_gather(list(gathered), local), context)
    reduced = gathered.clone()
    dist.all_reduce(reduced)
    expected = torch.arange(world_size, device=context.device)[:, None]
    is_correct = bool((gathered == expected).all() and (reduced == world_size * expected).all())
    if not all(context.all_gather_object(is_correct)):
        raise UserError(
            "A collective returned incorrect values. Run with NCCL_DEBUG=INFO to inspect the interconnect."
        )
    reduce_seconds = _measure_seconds(lambda: dist.all_reduce(reduced), context)
    timings = f"all-reduce {1e3 * reduce_seconds:.1f} ms, all-gather {1e3 * gather_seconds:.1f} ms"
    return f"{MESSAGE_BYTES // 2**20} MiB: {timings}"


def _time_steps_or_suggest_accumulation(trainer: Trainer) -> float:
    """Return the seconds per step. If memory runs out, search for a `train.accumulate` that fits."""
    config, context = trainer.config, trainer.context
    try:
        with translate_memory_errors(
            context.device, "a training step", get_step_memory_hint(config, context)
        ):
            return _time_steps(trainer, trainer.training_step)
    except OutOfMemoryError as error:
        if context.world_size > 1:  # the other ranks may be waiting inside the step, so none can try again
            raise
        message = str(error).partition(". ")[0]
    trainer.training_step.close()
    del trainer.training_step
    for accumulate in list_larger_accumulations(config, context):
        trainer.watchdog.record_progress()
        gc.collect()  # the last attempt's tensors
        if _fits_in_memory(trainer, config.replace({"train.accumulate": accumulate})):
            raise OutOfMemoryError(f"{message}. It fits with train.accumulate={accumulate}.")
    raise OutOfMemoryError(f"{message}, at any train.accumulate. Use more GPUs, or a smaller model.")


def _fits_in_memory(trainer: Trainer, config: Config) -> bool:
    device = trainer.context.device
    with suppress(OutOfMemoryError), translate_memory_errors(device, "a training step", ""):
        with TrainingStep(config, len(trainer.classes), device) as training_step:
            _time_steps(trainer, training_step)
        return True
    return False


def _time_steps(trainer: Trainer, training_step: TrainingStep) -> float:
    """A lazy penalty has two step variants. Each compiles on first use, so each is timed separately."""
    loss = trainer.config.loss
    fraction_by_penalize = {loss.penalty != "none": 1 / loss.penalty_every}
    if loss.penalty_every > 1:
        fraction_by_penalize[False] = 1 - fraction_by_penalize[True]
    step_count = len(fraction_by_penalize) * (REPEAT_COUNT + 1)

    def take_step(penalize: bool) -> None:
        training_step.step(next(batches).result()._replace(penalize=penalize))

    precompile_step(training_step)
    with closing(trainer.iterate_batches(range(step_count))) as batches:
        seconds = sum(
            fraction * _measure_seconds(partial(take_step, penalize), trainer.context)
            for penalize, fraction in fraction_by_penalize.items()
        )
    training_step.meters.check_finite(step_count, trainer.context)
    training_step.check_replicas(trainer.context)
    return seconds


def _forecast_time(trainer: Trainer, step_seconds: float) -> str:
    """Feature extraction of the real images is not included."""
    config, evaluator = trainer.config, trainer.evaluator
    trained_seconds = (trainer.resume_point and trainer.resume_point.manifest.seconds) or 0
    remaining_steps = trainer.length.estimate_remaining_steps(
        trainer.start_step, trained_seconds, step_seconds
    )
    # With train.minutes, the first check did not know the step count.
    trainer.directory.run_on_writer_ranks(lambda run: trainer.check_disk_space(run, remaining_steps))
    total_seconds, components = remaining_steps * step_seconds, [f"{remaining_steps:,} steps"]
    if evaluator:
        batch_size, world_size = evaluator.batch_size, trainer.context.world_size
        with translate_memory_errors(trainer.context.device, "an evaluation", EVALUATION_MEMORY_HINT):
            start_time = time.perf_counter()
            sampler = trainer.make_sampler("ema")
            calibration_seconds, first_seeds = time.perf_counter() - start_time, count(0, batch_size)
            batches = map(
                sampler.make_image_source(), (range(seed, seed + batch_size) for seed in first_seeds)
            )
            batch_seconds = _measure_seconds(lambda: evaluator.extractor(next(batches)), trainer.context)
        batch_count = math.ceil(config.eval.samples / (batch_size * world_size))
        evaluation_seconds = calibration_seconds + batch_seconds * batch_count
        evaluation_count = math.ceil(remaining_steps / config.eval.every)
        evaluation_count += config.eval.at_start and not trainer.start_step
        plain_count = evaluation_count if config.eval.plain == "always" else min(evaluation_count, 1)
        all_seconds = (evaluation_count + plain_count) * evaluation_seconds
        total_seconds += all_seconds
        components.append(f"{evaluation_count:,} evaluations, which take {format_duration(all_seconds)}")
    return f"about {format_duration(total_seconds)} for {' and '.join(components)}"


def _describe_peak_memory(trainer: Trainer) -> str:
    device = trainer.context.device
    peak, capacity = max(trainer.context.all_gather_object(get_memory_peak_and_capacity(device)))
    owner = "its GPU's" if device.type == "cuda" else "its host's"
    fit = f"train.accumulate={trainer.config.train.accumulate} fits"
    return f"a process peaks at {decimal(peak)} of {owner} {decimal(capacity)}, so {fit}"


def _measure_seconds(function: Callable[[], object], context: DistributedContext) -> float:
    """Return the slowest rank's mean time per call, after a warm-up call that connects and compiles."""
    times = []
    for repeats in (1, REPEAT_COUNT):
        for _ in range(repeats):
            function()
        torch.get_device_module(context.device).synchronize()
        context.all_gather_object(None)
        times.append(time.perf_counter())
    return (times[1] - times[0]) / REPEAT_COUNT
