"""Run a `wbgan` command that starts up concurrently with other jobs, but trains and scores under a GPU lock.

    python benchmarks/gpu_command.py LOCK_FILE train PRESET [key=value ...]

It prints one line of JSON with the seconds before it requested the lock, which it then holds until it exits.
The lock is exclusive for `bench` and for a run with `train.minutes`, and is otherwise shared.
"""

import fcntl
import json
import sys
import time
from functools import cache

START_TIME = time.perf_counter()


def main():
    from wbgan_dist import cli
    from wbgan_dist.distributed.launchers import configure_compile_cache

    configure_compile_cache()
    from wbgan_dist.evaluation.evaluator import Evaluator
    from wbgan_dist.training.callbacks import LoggingCallback
    from wbgan_dist.workflows import bench

    lock_path, log, score = sys.argv.pop(1), LoggingCallback.log, Evaluator.compute_metrics
    is_timed = sys.argv[1] == "bench" or any(argument.startswith("train.minutes=") for argument in sys.argv)

    @cache
    def acquire_lock():
        print(json.dumps({"startup_seconds": round(time.perf_counter() - START_TIME, 1)}), flush=True)
        lock_file = open(lock_path, "w")  # noqa: SIM115, PTH123
        fcntl.flock(lock_file, fcntl.LOCK_EX if is_timed else fcntl.LOCK_SH)
        return lock_file

    def log_then_lock(logger, step, batch):
        log(logger, step, batch)
        trainer = logger.trainer
        if step == trainer.start_step + 2:  # with a lazy penalty, the first two steps compile
            acquire_lock()
            logger.restart_timer(step)
        if step == trainer.total_steps and not trainer.config.eval.every:
            acquire_lock().close()

    def lock_then_score(*arguments, **keywords):
        acquire_lock()
        return score(*arguments, **keywords)

    def warm_up_then_lock(*arguments):
        result = warm_up(*arguments)
        acquire_lock()
        return result

    warm_up, bench._warm_up = bench._warm_up, warm_up_then_lock
    LoggingCallback.log, Evaluator.compute_metrics = log_then_lock, lock_then_score
    cli.main()


if __name__ == "__main__":
    main()
