"""`wbgan bench`: time the training step against the PyTorch reference, interleaved on one device."""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from wbgan_dist.config.schema import Config
from wbgan_dist.distributed.context import get_distributed_context
from wbgan_dist.step.batch import Batch, make_penalty_cycle
from wbgan_dist.step.precompilation import precompile_step
from wbgan_dist.step.reference import ReferenceTrainer
from wbgan_dist.step.training_step import TrainingStep
from wbgan_dist.system.console import log_info
from wbgan_dist.system.errors import UserError
from wbgan_dist.training import preflight

ROUND_SECONDS = 0.5


@dataclass
class BenchmarkCase:
    step: Callable[[Batch], None]
    batches: list[Batch]
    device: torch.device
    times_ms: list[float] = field(default_factory=list)

    def time_step(self, repeats: int) -> float:
        """Return the mean duration of a step, in seconds."""
        start = time.perf_counter()
        for batch in repeats * self.batches:
            self.step(batch)
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats / len(self.batches)


def run_benchmark(config: Config, rounds: int, include_baseline: bool) -> dict[str, Any]:
    context = get_distributed_context()
    if context.world_size > 1:
        raise UserError(
            f"`wbgan bench` requires one process, got {context.world_size}. "
            "For multi-device throughput, see the log of `wbgan train`."
        )
    device = context.device
    torch.backends.cudnn.benchmark = True  # as in training
    factories: dict[str, Callable[[], TrainingStep | ReferenceTrainer]] = {}
    if include_baseline:
        factories["plain fp32"] = lambda: ReferenceTrainer(config, 1, device, torch.float32)
    if include_baseline and device.type == "cuda":
        factories["plain bf16"] = lambda: ReferenceTrainer(config, 1, device, torch.bfloat16)
    cases, results = {}, {}
    with ExitStack() as resources:
        factories["wbgan"] = lambda: resources.enter_context(TrainingStep(config, 1, device))
        for name, make_trainer in factories.items():
            log_info(f"Warming up {name}.")
            cases[name], results[name] = _warm_up(config, make_trainer, device)
        repeat_counts = {name: max(1, int(ROUND_SECONDS / case.time_step(1))) for name, case in cases.items()}
        for _ in range(rounds):
            for name, case in cases.items():
                case.times_ms.append(1000 * case.time_step(repeat_counts[name]))

    flops = count_flops(config)
    for name, case in cases.items():
        median = statistics.median(case.times_ms)
        results[name] |= {"ms": median, "ms_min": min(case.times_ms), "ms_max": max(case.times_ms)}
        results[name]["tflops"] = flops / median / 1e9
    baseline_times = [result["ms"] for name, result in results.items() if name != "wbgan"]
    return {
        "device": preflight.gather_device_names(context)[0],
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "flop_per_step": flops,
        "steps": results,
        "speedup": min(baseline_times) / results["wbgan"]["ms"] if baseline_times else None,
    }


def count_flops(config: Config) -> int:
    """Count the FLOPs of convolutions and matrix products in one training step, on meta tensors."""
    config = config.replace({"train.compile": False, "train.backend": "ddp"})
    training_step = TrainingStep(config, 1, meta := torch.device("meta"))
    with _FlopCounter() as counter:
        for batch in make_penalty_cycle(config, training_step.latent_dim, meta):
            training_step.step(batch)
    return counter.total // config.loss.penalty_every


class _FlopCounter(TorchDispatchMode):
    """`FlopCounterMode` without its module hooks, which fail under `autograd.grad`."""

    total = 0

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = operator(*arguments, **(options or {}))
        if formula := flop_registry.get(operator.overloadpacket):
            self.total += formula(*arguments, **(options or {}), out_val=result)
        return result


def _warm_up(
    config: Config, make_trainer: Callable[[], TrainingStep | ReferenceTrainer], device: torch.device
) -> tuple[BenchmarkCase, dict[str, float]]:
    torch.cuda.empty_cache()
    initial_bytes, trainer = torch.cuda.memory_reserved(), make_trainer()
    batches = make_penalty_cycle(config, trainer.latent_dim, device)
    start_time = time.perf_counter()
    if isinstance(trainer, ReferenceTrainer):  # it reads schedule_values on the host
        batches = [batch._replace(schedule_values=batch.schedule_values.cpu()) for batch in batches]
    else:
        precompile_step(trainer)
    case = BenchmarkCase(trainer.step, batches, device)
    case.time_step(1)
    first_step_seconds = time.perf_counter() - start_time
    if device.type == "cuda":  # steady state: excludes autotuning buffers, includes the CUDA graph pool
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        case.time_step(1)
        peak_bytes = torch.cuda.max_memory_reserved() - initial_bytes
    else:
        peak_bytes = _measure_host_peak(lambda: case.time_step(1))
    return case, {"first_step_seconds": first_step_seconds, "peak_gib": peak_bytes / 2**30}


def _measure_host_peak(step: Callable[[], object]) -> int:
    """Return the peak bytes of host memory allocated for tensors during `step`."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
