"""CPU seconds of what users do with a trained generator, at a usual size and at ten times that size.

    python benchmarks/generator_commands.py CONDITIONAL_RUN

Commands and Python calls run in this process after a warm-up, so the times exclude imports.
"""

import os
import shlex
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import wbgan_dist
from wbgan_dist.cli import app

EXTRACTOR = "timm:resnet18.a1_in1k@64"
PROJECTION_STEPS = 20


def list_cases(run, scale):
    """Yield each case's title, its command, and its Python call if it has one. `scale` is 1 or 10."""
    generator, quoted_run = wbgan_dist.load_generator(run), shlex.quote(str(run))
    per_class, frame_count, image_count = 20 * scale, 96 * scale, 4 * scale
    count = per_class * len(generator.classes)
    yield (
        f"{count:,} labelled samples, truncated",
        f"sample {quoted_run} labelled --per-class {per_class} --truncation-psi 0.7",
        lambda: [generator.images(range(per_class), name, truncation_psi=0.7) for name in generator.classes],
    )
    yield f"{count:,} images to RGBA shards", "shard labelled rgba --size 32 --channels 4 --workers 1", None
    yield (
        f"Intra-class FID of {count:,} samples",
        f"eval {quoted_run} --real labelled --metrics intra_fid --extractor {EXTRACTOR} --samples {count}",
        lambda: wbgan_dist.evaluate(run, "labelled", metrics="intra_fid", extractor=EXTRACTOR, samples=count),
    )
    yield (
        f"A video of {frame_count} frames",
        f"sample {quoted_run} walk.mp4 --frames {frame_count}",
        lambda: generator.interpolate("0-3", frame_count=frame_count),
    )
    paths = sorted(map(str, Path("labelled").rglob("*.png")))[:image_count]
    yield (
        f"Projection of {image_count} images, {PROJECTION_STEPS} steps",
        f"project {quoted_run} {shlex.join(paths)} --out projected --steps {PROJECTION_STEPS}",
        lambda: wbgan_dist.project(generator, paths, steps=PROJECTION_STEPS),
    )
    if scale == 1:
        yield "Export to ONNX", f"export {quoted_run} generator.onnx", None


def measure_cpu_seconds(function):
    start = time.process_time() + sum(os.times()[2:4])
    with tempfile.TemporaryDirectory() as cache, redirect_stdout(sys.stderr):
        os.environ["WBGAN_CACHE"] = cache
        function()
    return time.process_time() + sum(os.times()[2:4]) - start


def main(run):
    print("| Task | Command | Python call |\n|---|---|---|")
    for scale, is_warm_up in [(1, True), (1, False), (10, False)]:
        with tempfile.TemporaryDirectory() as directory:
            os.chdir(directory)
            for title, command, call in list_cases(run, scale):
                functions = [lambda command=command: app(shlex.split(command), standalone_mode=False), call]
                times = [f"{measure_cpu_seconds(function):.1f}" if function else "" for function in functions]
                if not is_warm_up:
                    print(f"| {title} | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
