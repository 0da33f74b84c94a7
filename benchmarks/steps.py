"""Measure the step times in docs/performance.md with `wbgan bench`, on the GPU or else the CPU.

python benchmarks/steps.py [recipes] [new] [bound] [shapes] [key=value ...]
"""

import json
import subprocess
import sys

RECIPES = {
    "DCGAN-64": "celeba64",
    "BigGAN-64": "paper/biggan64-wbgan-gp sinkhorn.cost=euclidean",
    "BigGAN-128": "celebahq128 loss.penalty=gp",
}
GROUPS = {
    "recipes": RECIPES,
    "new": {
        "wbgan64": "wbgan64",
        "wbgan128": "wbgan128",
        "Shallow, 64 px": "baselines/shallow64",
        "Shallow, 128 px": "baselines/shallow64 model.resolution=128",
        "DCGAN-64, pairs, R1, steered": "celeba64 model.arch=dcgan-nonorm loss.bound=pairs loss.penalty=r1 "
        "loss.clip_target=0.2",
        "R3GAN-64, batch 64": "baselines/r3gan64 train.batch_size=64",
    },
    "bound": {
        f"{name}, no bound": f"{recipe} loss.bound=none --no-plain" for name, recipe in RECIPES.items()
    },
    "shapes": {
        "DCGAN-32, batch 8, div": "celeba64 model.resolution=32 train.batch_size=8 loss.penalty=div",
        "DCGAN-32, batch 1,024": "celeba64 model.resolution=32 train.batch_size=1024",
        "BigGAN-32, width 96, batch 8, div": "celebahq128 model.resolution=32 model.width=96 "
        "train.batch_size=8 loss.penalty=div",
        "BigGAN-256, batch 8, gpreal": "celebahq128 model.resolution=256 train.batch_size=8",
    },
}
TABLE_HEADER = (
    "| Step | wbgan, ms | Plain, ms | Speed-up | Peak GiB, wbgan / plain | TFLOP/s | First step, s |\n"
)
TABLE_HEADER += "|---" * 7 + "|"


def main(arguments):
    overrides = [argument for argument in arguments if "=" in argument]
    groups = [argument for argument in arguments if "=" not in argument]
    print(TABLE_HEADER)
    for group in groups or GROUPS:
        for name, settings in GROUPS[group].items():
            command = [sys.executable, "-m", "wbgan_dist", "bench", *settings.split(), *overrides]
            command += ["--json", "--rounds=3"]
            print(
                format_row(name, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout),
                flush=True,
            )


def format_row(name, output):
    """Return a Markdown table row for `output`, the stdout of `wbgan bench --json`."""
    result = json.loads(output)
    optimized = result["steps"].pop("wbgan")
    baseline = min(result["steps"].values(), key=lambda step: step["ms"], default=None)
    cells = [name, format_time_range(optimized), "", "", f"{optimized['peak_gib']:.2f}"]
    if baseline:
        cells[2:] = (
            format_time_range(baseline),
            f"{result['speedup']:.2f}",
            f"{cells[4]} / {baseline['peak_gib']:.2f}",
        )
    return f"| {' | '.join(cells)} | {optimized['tflops']:.3g} | {optimized['first_step_seconds']:.0f} |"


def format_time_range(step):
    digits = int(step["ms"] < 100)
    return "{ms:,.{0}f} ({ms_min:,.{0}f}–{ms_max:,.{0}f})".format(digits, **step)


if __name__ == "__main__":
    main(sys.argv[1:])
