"""Compare sharding and loading with plain Pillow and webdataset. Needs Linux, and takes about three minutes.

    python benchmarks/data.py [sharding] [small] [loading] [caching] [scaling]

Each implementation runs in a separate process, on generated images with the spectrum of photographs.
"""

import io
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

BATCH_SIZE = 128
DISTINCT_IMAGE_COUNT = 50  # the other files are hard links to these


@dataclass(frozen=True)
class Measurement:
    seconds: float
    cpu_seconds: float  # less sensitive to other load than `seconds`
    megabytes: float  # peak anonymous PSS of the process and its workers
    values: list[float]  # parsed from stdout

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s ({self.cpu_seconds:.1f} s of CPU), {self.megabytes:.0f} MB"


def measure_process(*arguments: object) -> Measurement:
    start, start_cpu, peak = time.perf_counter(), get_child_cpu_seconds(), 0
    command = [sys.executable, *map(str, arguments)]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        while True:
            try:
                output, errors = process.communicate(timeout=0.5)
                break
            except subprocess.TimeoutExpired:
                with suppress(OSError, psutil.Error):
                    peak = max(
                        peak, sum(map(read_anonymous_kilobytes, [process, *process.children(recursive=True)]))
                    )
    if process.returncode:
        sys.exit(errors)
    values = [float(token) for token in output.split()]
    return Measurement(time.perf_counter() - start, get_child_cpu_seconds() - start_cpu, peak / 1e3, values)


def get_child_cpu_seconds() -> float:
    return os.times().children_user + os.times().children_system


def read_anonymous_kilobytes(process: psutil.Process) -> int:
    return int(Path(f"/proc/{process.pid}/smaps_rollup").read_text().partition("Pss_Anon:")[2].split()[0])


def generate_photos(directory: Path, count: int, side: int) -> Path:
    directory.mkdir()
    rng = np.random.default_rng(0)
    frequency = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side)) + 1 / side
    for index in range(DISTINCT_IMAGE_COUNT):
        planes = np.fft.irfft2(
            np.fft.rfft2(rng.standard_normal((3, side, side), np.float32)) / frequency**1.3
        )
        pixels = 128 + 45 * (planes + planes[0]) / planes.std() / 1.5
        image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8).transpose(1, 2, 0))
        image.save(directory / f"{index:06}.jpg", quality=90)
    for index in range(DISTINCT_IMAGE_COUNT, count):
        os.link(directory / f"{index % DISTINCT_IMAGE_COUNT:06}.jpg", directory / f"{index:06}.jpg")
    return directory


def measure_sharding(source: Path, output_directory: Path, size: int, *options: str) -> Measurement:
    return measure_process(
        "-m", "wbgan_dist", "shard", source, output_directory, "--size", size, "--overwrite", *options
    )


def measure_cold_loading(shards: Path, *epochs: int) -> Measurement:
    shutil.rmtree(os.environ["WBGAN_CACHE"], ignore_errors=True)
    return measure_process(__file__, "run_wbgan_loader", shards, *epochs)


def run_baseline_sharding(source: str, output_directory: str) -> None:
    from webdataset import ShardWriter

    with ShardWriter(f"{output_directory}/baseline-%06d.tar", maxcount=1000, verbose=0) as writer:
        for path in sorted(Path(source).iterdir()):
            image = Image.open(path).convert("RGB").resize((128, 128), Image.Resampling.LANCZOS)
            writer.write({"__key__": path.stem, "png": image})


def get_total_cpu_seconds() -> float:
    """Includes the workers that have exited."""
    return time.process_time() + get_child_cpu_seconds()


def run_webdataset_loader(shards: str) -> None:
    """Print images per second, and µs of CPU per image."""
    from torch.utils.data import DataLoader
    from webdataset import WebDataset

    start, start_cpu = time.perf_counter(), get_total_cpu_seconds()
    samples = WebDataset(sorted(map(str, Path(shards).glob("*.tar"))), shardshuffle=100).shuffle(1000)
    batches = DataLoader(
        samples.decode("rgb8").to_tuple("png").batched(BATCH_SIZE), None, num_workers=psutil.cpu_count()
    )
    count = sum(len(images) for (images,) in batches)
    print(count / (time.perf_counter() - start), (get_total_cpu_seconds() - start_cpu) / count * 1e6)


def run_wbgan_loader(shards: str, *epochs: str) -> None:
    """Print the same for each count of `epochs`, including opening the shards and starting workers."""
    from wbgan_dist.data.dataset import Loader, open_dataset

    for epoch_count in map(int, epochs):
        start, start_cpu = time.perf_counter(), get_total_cpu_seconds()
        dataset = open_dataset(shards, None)
        with Loader(dataset, 0, BATCH_SIZE, range(BATCH_SIZE)) as loader:
            count = sum(
                len(loader.read_batch(step)[0]) for step in range(epoch_count * len(dataset) // BATCH_SIZE)
            )
        print(count / (time.perf_counter() - start), (get_total_cpu_seconds() - start_cpu) / count * 1e6)


def benchmark_sharding(directory: Path) -> None:
    count = 1000
    source = generate_photos(directory / "large", count, 1024)
    first = measure_sharding(source, directory / "shards", 128)
    baseline = measure_process(__file__, "run_baseline_sharding", source, directory)
    wbgan_seconds = (first.seconds + measure_sharding(source, directory / "shards", 128).seconds) / 2
    print(f"Sharding {count:,} JPEGs from 1024 to 128 px, start-up included")
    speedup = baseline.seconds / wbgan_seconds
    print(f"  baseline {baseline.seconds:.1f} s, wbgan {wbgan_seconds:.1f} s ({speedup:.1f}× faster)")


def benchmark_small(directory: Path) -> None:
    """SMALL_IMAGES may name a directory of labelled parquet files, such as CIFAR-10's, to use instead."""
    if not (source := Path(os.environ.get("SMALL_IMAGES", directory / "parquet"))).exists():
        source.mkdir()
        images = []
        for path in generate_photos(directory / "photos", DISTINCT_IMAGE_COUNT, 32).iterdir():
            Image.open(path).save(file := io.BytesIO(), "PNG")
            images.append(file.getvalue())
        table = pa.table({"image": images * 1000, "label": list(range(10)) * 100 * len(images)})
        pq.write_table(table, source / "train.parquet", use_dictionary=False, compression="none")
    source_bytes = sum(path.stat().st_size for path in source.glob("*.parquet"))
    print(f"Sharding labelled PNGs of 32 px from {source_bytes / 1e6:.0f} MB of parquet, start-up included")
    for options in [], ["--compress"]:
        sharding = measure_sharding(source, shards := directory / "shards", 32, "--labels=label", *options)
        shard_bytes = sum(path.stat().st_size for path in shards.glob("shard-*"))
        print(f"  {' '.join(options) or 'default'}: {sharding}; {shard_bytes / 1e6:.0f} MB of shards")
        print(f"    first epoch: {measure_cold_loading(shards, 1).values[1]:.0f} µs of CPU per image")


def benchmark_loading(directory: Path) -> None:
    measure_sharding(generate_photos(directory / "small", 20_000, 64), shards := directory / "shards", 64)
    repeats = [
        measure_process(__file__, "run_webdataset_loader", shards).values
        + measure_cold_loading(shards, 1, 20).values
        for _ in range(2)
    ]
    values = np.mean(repeats, axis=0).reshape(3, 2)
    print("Loading 20,000 PNGs of 64 px")
    for name, (rate, cpu) in zip(
        ["WebDataset DataLoader", "first epoch", "later epochs"], values, strict=True
    ):
        print(f"  {name}: {rate:,.0f} images/s, {cpu:.1f} µs of CPU per image")


def benchmark_caching(directory: Path) -> None:
    from wbgan_dist.data.dataset import open_dataset

    measure_sharding(generate_photos(directory / "few", 10, 32), shards := directory / "shards", 32)
    (template,) = open_dataset(str(shards), None).shards
    print("Caching a shard of 10 images in a full cache, in ms of CPU, the mean over two rounds of eviction")
    for count in (100, 10_000, 100_000):
        (cache := directory / str(count)).mkdir()
        for index in range(count):
            with (cache / f"{index}.pixels").open("wb") as file:
                file.truncate(template.bytes)
        entry = replace(template, directory=cache, limit_bytes=count * template.bytes)
        start, fill_count = time.process_time(), max(100, count // 16)
        for index in range(fill_count):
            entry.fill()
            entry.file.rename(cache / f"added-{index}.pixels")
        print(f"  among {count:>7,}: {(time.process_time() - start) / fill_count * 1e3:.1f}")


def benchmark_scaling(directory: Path) -> None:
    print("Growth with the number of 32 px images, start-up included")
    for count in (20_000, 200_000):
        sharding = measure_sharding(
            generate_photos(directory / str(count), count, 32), shards := directory / f"shards-{count}", 32
        )
        loading = measure_cold_loading(shards, 1)
        print(f"  {count:>7,}: shard {sharding}; first epoch {loading}")


SUBPROCESS_FUNCTIONS = {
    function.__name__: function
    for function in (run_baseline_sharding, run_webdataset_loader, run_wbgan_loader)
}
BENCHMARKS = {
    function.__name__.removeprefix("benchmark_"): function
    for function in (
        benchmark_sharding,
        benchmark_small,
        benchmark_loading,
        benchmark_caching,
        benchmark_scaling,
    )
}

if __name__ == "__main__":
    names = sys.argv[1:] or list(BENCHMARKS)
    if names[0] in SUBPROCESS_FUNCTIONS:
        SUBPROCESS_FUNCTIONS[names[0]](*names[1:])
        sys.exit()
    for name in names:
        with tempfile.TemporaryDirectory() as directory:
            os.environ["WBGAN_CACHE"] = f"{directory}/cache"
            BENCHMARKS[name](Path(directory))
        print(f"  (load average {os.getloadavg()[0]:.1f} on {psutil.cpu_count()} cores)", flush=True)
