"""Measure a GPU run's wall time before its first step, and the host's CPU time for each later step.

    python benchmarks/host.py PRESET data.path=SHARDS [key=value ...]

The CUDA graph is captured but then not replayed, so the GPU's speed does not affect the result.
Set WBGAN_CACHE to an empty directory to measure a first start.
"""

import sys
import tempfile
import time

from profiling import Profile

WARM_UP_STEPS, TIMED_STEPS = 200, 1000


def main():
    start_time = time.perf_counter()
    from wbgan_dist import cli
    from wbgan_dist.distributed.launchers import configure_compile_cache

    configure_compile_cache()
    import torch

    from wbgan_dist.data.dataset import Loader
    from wbgan_dist.step import batch, compilation, cuda_graphs
    from wbgan_dist.step.training_step import TrainingStep
    from wbgan_dist.training import loop
    from wbgan_dist.training.callbacks import LoggingCallback

    profile = Profile(time.perf_counter)
    profile.seconds_by_part["Importing"] = time.perf_counter() - start_time
    profile.time_calls(compilation.Compiler, "_compile", "Tracing")
    profile.time_calls(compilation.TracedGraph, "compile", "Compiling, or loading from the cache")
    profile.time_calls(loop, "precompile_step", "Waiting for the compiling workers")
    profile.time_calls(cuda_graphs.CudaGraphPool, "_add_call", "Warm-up, capture and validation")
    profile.time_calls(loop.Trainer, "__init__", "Building the networks and opening the data")
    profile.time_calls(Loader, "read_batch", "Reading the images")
    profile.time_calls(loop, "make_batch", "Noise and schedules")
    profile.time_calls(batch, "_copy_to_gpu", "Copying to the GPU")
    profile.time_calls(TrainingStep, "step", "Launching the step")
    log, start_times = LoggingCallback.log, []

    def log_and_report(logger, step, batch):
        log(logger, step, batch)
        if step == 2:  # with a lazy penalty, the first two steps compile
            profile.print_table("Start-up, seconds", time.perf_counter() - start_time)
            profile.clock = time.thread_time
            torch.cuda.CUDAGraph.replay = lambda graph: None
        elif step == WARM_UP_STEPS:
            profile.seconds_by_part.clear()
            start_times.append(time.process_time())
        elif step == WARM_UP_STEPS + TIMED_STEPS:
            profile.print_table("A step, CPU ms", time.process_time() - start_times[0], 1000 / TIMED_STEPS)
            sys.exit()

    LoggingCallback.log = log_and_report
    with tempfile.TemporaryDirectory() as run:
        sys.argv[1:] = ["train", *sys.argv[1:], f"run.dir={run}", "eval.every=0", "log.trackers=[]"]
        sys.argv += ["log.every=1_000_000", "log.early_steps=0", "log.samples_every=0"]
        cli.main()


if __name__ == "__main__":
    main()
