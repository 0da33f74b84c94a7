"""Run `wbgan train`, and divide its wall time between steps, evaluations, checkpoints and sample grids.

python benchmarks/whole_run.py PRESET data.path=SHARDS run.dir=DIRECTORY [key=value ...]
"""

import atexit
import sys
import time

from profiling import Profile


def main():
    start_time, profile = time.perf_counter(), Profile(time.perf_counter)
    from wbgan_dist import cli
    from wbgan_dist.distributed.launchers import configure_compile_cache

    configure_compile_cache()
    from wbgan_dist.step.compilation import Compiler
    from wbgan_dist.step.cuda_graphs import CudaGraphPool
    from wbgan_dist.training import loop
    from wbgan_dist.training.callbacks import EvaluationCallback, SamplingCallback
    from wbgan_dist.training.loop import Trainer

    profile.seconds_by_part["Start-up"] = time.perf_counter() - start_time
    profile.time_calls(Trainer, "__init__", "Start-up")
    profile.time_calls(Trainer, "start", "Start-up")
    profile.time_calls(loop, "precompile_step", "Start-up")
    profile.time_calls(Compiler, "_compile", "Start-up")
    profile.time_calls(CudaGraphPool, "_add_call", "Start-up")
    profile.time_calls(Trainer, "_run_loop", "Steps and logging")
    profile.time_calls(Trainer, "_save_checkpoint", "Checkpoints")
    profile.time_calls(SamplingCallback, "write_grid", "Sample grids")
    profile.time_calls(EvaluationCallback, "evaluate", "Evaluations")
    atexit.register(lambda: profile.print_table("The command, seconds", time.perf_counter() - start_time))
    sys.argv.insert(1, "train")
    cli.main()


if __name__ == "__main__":
    main()
