"""List the GPU kernels of a training step, with their microseconds and launches per step.

python benchmarks/kernels.py PRESET [key=value ...]
"""

import sys

from wbgan_dist.distributed.launchers import configure_compile_cache


def main(preset, *overrides):
    configure_compile_cache()
    import torch

    from wbgan_dist.config.presets import load_config
    from wbgan_dist.step.batch import make_penalty_cycle
    from wbgan_dist.step.training_step import TrainingStep

    config, device = load_config(preset, overrides), torch.device("cuda", 0)
    with TrainingStep(config, 1, device) as training_step:
        batches = 2 * make_penalty_cycle(config, training_step.latent_dim, device)

        def run_steps():
            for batch in batches:
                training_step.step(batch)
            torch.cuda.synchronize()

        for _ in range(3):
            run_steps()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            run_steps()
    for event in sorted(profile.key_averages(), key=lambda event: -event.device_time_total):
        microseconds, launch_count = event.device_time_total / len(batches), event.count / len(batches)
        print(f"{microseconds:8.1f} {launch_count:7.2f} {event.key:.120}")


if __name__ == "__main__":
    main(*sys.argv[1:])
