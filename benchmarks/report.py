"""CPU time and peak memory of `wbgan report` and `wbgan status`, on synthetic runs.

    python benchmarks/report.py [CASE ...]

A usual sweep has 8 settings of 3 seeds, each with 2,000 log lines and 20 evaluations.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from wbgan_dist.checkpoint.records import Status, append_records, write_status
from wbgan_dist.config.presets import load_config, to_yaml
from wbgan_dist.system.run_layout import CONFIG_FILE, METRICS_FILE, STARTS_FILE

# The numbers of settings, seeds and log records.
CASES = {"usual": (8, 3, 2000), "wide": (84, 3, 2000), "long": (8, 3, 20_000), "longest": (1, 1, 1_000_000)}
TERMS = ("bound", "wasserstein", "penalty", "clipped", "critic_loss", "sinkhorn", "generator_loss")
EVALUATION_METADATA = {
    "extractor": "pixels",
    "samples": 500,
    "real_samples": 900,
    "resolution": 32,
    "data_fingerprint": "a",
}
EVALUATION_METADATA["protocol"] = {"weights": None, "preprocessing": "areas", "precision": "fp32"}


def write_run(run, bound, seed, record_count):
    config = load_config("demo", ["data.path=shards", f"loss.bound={bound}", f"seed={seed}"])
    random = np.random.default_rng([bound, seed])
    (run / "samples").mkdir(parents=True)
    (run / CONFIG_FILE).write_text(to_yaml(config))
    append_records(run / STARTS_FILE, [{"step": 0, "devices": ["CPU"], "config": config.to_flat_dict()}])
    for steps in np.split(100 * np.arange(1, record_count + 1), 20):
        records = [
            {"step": step, "images": 32 * step, "images_per_second": 2000 + 100 * bound}
            | dict(zip(TERMS, random.random(len(TERMS)).tolist(), strict=True))
            for step in steps.tolist()
        ]
        last = {key: records[-1][key] for key in ("step", "images")}
        fid = bound + random.random() + 1000 * record_count / last["step"]
        records += [
            last | {"generator": variant, "fid": fid} | EVALUATION_METADATA for variant in ("plain", "ema")
        ]
        append_records(run / METRICS_FILE, records)
    grid = Image.fromarray(random.integers(0, 256, (64, 64, 3), np.uint8)).resize((256, 256))
    grid.save(run / f"samples/step-{100 * record_count:08d}.png")
    write_status(run, Status(state="finished", step=100 * record_count))


def measure_command(*arguments):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    _, wait_status, usage = os.wait4(
        subprocess.Popen([sys.executable, "-m", "wbgan_dist", *arguments], **quiet).pid, 0
    )
    return (
        "failed"
        if wait_status
        else f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss / 1024:.0f} MiB"
    )


if __name__ == "__main__":
    print("| Settings × seeds × log lines | `report` | `status` |\n|---|---|---|")
    for setting_count, seed_count, record_count in map(CASES.__getitem__, sys.argv[1:] or CASES):
        with tempfile.TemporaryDirectory() as directory:
            for bound, seed in np.ndindex(setting_count, seed_count):
                write_run(Path(directory, f"{bound}-{seed}"), bound + 1, seed, record_count)
            report, status = (
                measure_command("report", directory, "--out", f"{directory}/out"),
                measure_command("status", directory),
            )
        print(f"| {setting_count} × {seed_count} × {record_count:,} | {report} | {status} |", flush=True)
