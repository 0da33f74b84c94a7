"""Time and peak memory of every command and Python call, with start-up, on a small and a large input.

    python benchmarks/cli.py IMAGES [small|large]

IMAGES is a directory or zip of thousands of images of 128 px or more.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Resolution, preset, evaluation samples, sampled images, and the batch size for bounded_pair_loss.
INPUTS = {
    "small": (32, "demo", 1000, 64, 64),
    "large": (128, "celebahq128 train.batch_size=8", 1000, 1000, 1024),
}
WRITE_ARRAYS_SCRIPT = """
import numpy as np
from wbgan_dist.data.dataset import open_dataset
shards = open_dataset("shards", None)
np.save("array.npy", pixels := shards.read(np.arange(len(shards)))[0])
np.savez_compressed("array.npz", pixels)
"""
PAIR_LOSS_SCRIPT = """
import torch
scores, images = torch.randn(2, {batch}, requires_grad=True), torch.rand(2, {batch}, 3, {size}, {size})
wbgan_dist.bounded_pair_loss(*scores, *images).backward()
"""


def make_cli_arguments(command):
    return ["-m", "wbgan_dist", *shlex.split(command)]


def make_python_arguments(code):
    return ["-c", f"import wbgan_dist\n{code}"]


def time_command(title, arguments, expected_exit_code=0):
    """CPU seconds count the command's workers too. The memory is that of its largest process."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        errors = process.stderr.read()
        _, wait_status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(wait_status) != expected_exit_code:
        sys.exit(errors)
    wall, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    print(f"| {title} | {wall:.2f} | {cpu:.2f} | {usage.ru_maxrss / 1024:,.0f} |", flush=True)


def measure_commands(images, name):
    size, preset, samples, seeds, batch = INPUTS[name]
    time_command(
        f"`shard` to {size} px, {name}",
        make_cli_arguments(f"shard {shlex.quote(str(images))} shards --size {size}"),
    )
    subprocess.run(
        [sys.executable, *make_python_arguments(WRITE_ARRAYS_SCRIPT)],
        check=True,
        env=os.environ | {"WBGAN_CACHE": "array-cache"},
    )
    train = f"train {preset} data.path=shards eval.every=0 log.samples_every=0 train.steps=1"
    real_options = "--real shards --extractor pixels"
    for title, arguments in {
        "`shard` from .npy": make_cli_arguments(f"shard array.npy from-npy --size {size}"),
        "`shard` from .npz, with `--holdout`": make_cli_arguments(
            f"shard array.npz from-npz --size {size} --holdout 100"
        ),
        "`verify`": make_cli_arguments("verify shards"),
        "`train`: start, decode, one step, save": make_cli_arguments(f"{train} run.dir=run"),
        "`train`: resume, one step, save": make_cli_arguments(f"{train} run.dir=run train.steps=2"),
        "`train`: `run.init_from`, one step, save": make_cli_arguments(
            f"{train} run.dir=tuned run.init_from=run"
        ),
        f"`eval`, {samples:,} samples, first": make_cli_arguments(
            f"eval run {real_options} --samples {samples}"
        ),
        f"`eval`, {samples:,} samples, again": make_cli_arguments(
            f"eval run {real_options} --samples {samples}"
        ),
        "`wbgan_dist.evaluate`, the same": make_python_arguments(
            f"wbgan_dist.evaluate('run', 'shards', extractor='pixels', samples={samples})"
        ),
        f"`neighbours`, {samples:,} samples": make_cli_arguments(
            f"neighbours run {real_options} --samples {samples} --out a.png"
        ),
        "`neighbours`, all the images": make_cli_arguments(
            f"neighbours array.npy {real_options} --out b.png"
        ),
        f"`sample`, {seeds:,} files": make_cli_arguments(f"sample run images --seeds 1-{seeds}"),
        "`export`": make_cli_arguments("export run export"),
        "`wbgan_dist.load_critic`": make_python_arguments("wbgan_dist.load_critic('run')"),
        f"`wbgan_dist.bounded_pair_loss`, batch {batch:,}": make_python_arguments(
            PAIR_LOSS_SCRIPT.format(batch=batch, size=size)
        ),
        "`status`": make_cli_arguments("status run"),
        "`report`": make_cli_arguments("report run --out report"),
    }.items():
        time_command(f"{title}, {name}", arguments)


def main(images, names):
    print("| Command | Seconds | CPU seconds | Peak MiB |\n|---|---|---|---|")
    time_command("`--help`", make_cli_arguments("--help"))
    time_command("`train` with a misspelt key", make_cli_arguments("train demo sede=1"), expected_exit_code=1)
    for name in names:
        with tempfile.TemporaryDirectory() as directory:
            os.chdir(directory)
            os.environ["WBGAN_CACHE"] = f"{directory}/cache"
            measure_commands(images, name)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:] or INPUTS)
