"""Measure the results in docs/performance.md: `python benchmarks/evaluation.py IMAGES`."""

import argparse
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import scipy.linalg
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_fidelity.metric_prc import calculate_precision_recall_full
from torchmetrics.image import FrechetInceptionDistance, InceptionScore, KernelInceptionDistance

from wbgan_dist import FrechetDistance
from wbgan_dist.checkpoint.networks import find_generators
from wbgan_dist.config.shape import Shape
from wbgan_dist.data_tools.images import open_images
from wbgan_dist.distributed.context import get_distributed_context
from wbgan_dist.evaluation.evaluator import Evaluator
from wbgan_dist.evaluation.extractors import Extractor
from wbgan_dist.evaluation.features import make_image_source
from wbgan_dist.evaluation.metrics import (
    Gaussian,
    LabeledFeatures,
    compute_frechet_distance,
    compute_intra_class_distance,
    compute_precision_recall,
)


class InMemoryImages:
    """Decoded images, so that file reading is not timed."""

    fingerprint = "benchmark"

    def __init__(self, images: Tensor) -> None:
        self.images, self.shape = images.permute(0, 2, 3, 1).numpy(), Shape(*images.shape[2:])

    def __len__(self) -> int:
        return len(self.images)

    def read(self, indices: np.ndarray) -> tuple[np.ndarray, None]:
        return self.images[indices], None


class StockInception(nn.Module):
    """The `inception-tv` protocol as one would write it for torchmetrics."""

    num_features = 2048

    def __init__(self) -> None:
        super().__init__()
        self.model = timm.create_model("inception_v3.tv_in1k", pretrained=True).eval()
        self.register_buffer("mean", torch.tensor(timm.data.IMAGENET_DEFAULT_MEAN).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(timm.data.IMAGENET_DEFAULT_STD).view(3, 1, 1))

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        images = F.interpolate(images / 255, 299, mode="bilinear", align_corners=True)
        maps = self.model.forward_features((images - self.mean) / self.std)
        return self.model.forward_head(maps, pre_logits=True)


class PrecomputedFeatures(nn.Identity):
    """Lets torchmetrics take features in place of images."""

    num_features = 2048


def measure_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def measure_agreement(real: Tensor, fake: Tensor, stock: StockInception) -> None:
    """Compare `Evaluator` with other libraries, which get features from the unmodified network."""
    evaluator = Evaluator(
        InMemoryImages(real), get_distributed_context(), metrics=["kid", "is", "pr"], fp32=True
    )
    actual = evaluator.compute_metrics(make_image_source(InMemoryImages(fake)), len(fake))
    device = get_distributed_context().device
    x, y = (
        torch.cat([stock(batch.to(device)) for batch in image_set.split(16)]).cpu()
        for image_set in (real, fake)
    )

    fid = FrechetInceptionDistance(PrecomputedFeatures())
    kid = KernelInceptionDistance(PrecomputedFeatures(), subset_size=min(len(x), 1000))
    for metric in fid, kid:
        metric.update(x.double(), real=True)
        metric.update(y.double(), real=False)
    score = InceptionScore(PrecomputedFeatures())
    score.update(stock.model.fc(y.to(device)).detach().cpu())
    precision, recall = calculate_precision_recall_full(y, x)
    a, b = (np.cov(image_set.double(), rowvar=False) for image_set in (x, y))
    scipy_fid = (x - y).double().mean(0).square().sum() + np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real)

    def compute_seeded(metric: KernelInceptionDistance | InceptionScore) -> Tensor:
        torch.manual_seed(0)  # the same subsets and splits as Evaluator's
        return metric.compute()[0]

    print(f"Agreement, {len(real)} images against {len(fake)} others")
    for name, library, expected in [
        ("fid", "torchmetrics", fid.compute()),
        ("fid", "SciPy", scipy_fid),
        ("kid", "torchmetrics", compute_seeded(kid)),
        ("is", "torchmetrics", compute_seeded(score)),
        ("precision", "torch-fidelity", precision),
        ("recall", "torch-fidelity", recall),
    ]:
        error = actual[name] / expected - 1
        print(f"  {name:<9} {actual[name]:<12.7g} {library:<14} {expected:<12.7g} {error:+.1e}")


def measure_speed(real: Tensor, fake: Tensor, stock: StockInception, repeats: int = 3) -> None:
    """Time repeat evaluations, interleaving the implementations."""
    evaluator, device = (
        Evaluator(InMemoryImages(real), get_distributed_context()),
        get_distributed_context().device,
    )
    metric = FrechetInceptionDistance(stock).to(device)
    distance_times = []

    def run_torchmetrics(keep_real: bool) -> None:
        metric.reset_real_features = not keep_real
        metric.reset()
        for images in [fake] if keep_real else [real, fake]:
            for batch in images.split(evaluator.batch_size):
                metric.update(batch.to(device), real=images is real)
        distance_times.append(measure_seconds(metric.compute))

    np.save(real_path := Path(os.environ["WBGAN_CACHE"], "real.npy"), real.permute(0, 2, 3, 1).numpy())
    frechet_distance = FrechetDistance(real_path).to(device)

    def run_frechet_distance() -> None:
        frechet_distance.reset()
        frechet_distance.update(fake)
        frechet_distance.compute()

    implementations = {
        "wbgan": lambda: evaluator.compute_metrics(
            lambda indices: fake[indices.start : indices.stop], len(fake)
        ),
        "wbgan_dist.FrechetDistance": run_frechet_distance,
        "torchmetrics": lambda: run_torchmetrics(keep_real=False),
        "torchmetrics, reset_real_features=False": lambda: run_torchmetrics(keep_real=True),
    }
    implementations["wbgan"]()
    run_frechet_distance()
    times = [
        [measure_seconds(implementation) for implementation in implementations.values()]
        for _ in range(repeats)
    ]
    medians = [statistics.median(column) for column in zip(*times, strict=True)]
    print(f"A repeat FID, {len(real)} images against {len(fake)}, median of {repeats}")
    for name, median in zip(implementations, medians, strict=True):
        print(f"  {name:<40} {median:6.2f} s  {median / medians[0]:.1f}×")
    print(f"  Of torchmetrics' times, the distance itself is {statistics.median(distance_times):.2f} s")


def measure_intra_class_distance() -> None:
    """Time the distances alone, on 50,000 random features of Inception's size in each set."""
    features = torch.randn(2, 50_000, 2048, device=get_distributed_context().device)
    for class_count in 10, 100, 1000:
        labels, classes = torch.arange(50_000) % class_count, list(map(str, range(class_count)))
        real, fake = (LabeledFeatures(rows, labels, classes) for rows in features)
        seconds = measure_seconds(partial(compute_intra_class_distance, real, fake))
        print(f"Intra-class FID of {class_count:,} classes: {seconds:.1f} s")


def measure_full_size(real: Tensor, generator: Path | None, count: int = 50_000) -> None:
    """Time the FID at the paper's sample count, in both precisions."""
    mirrored = real.flip(3).to(get_distributed_context().device)

    def read_mirrored(indices: range) -> Tensor:
        return mirrored[torch.arange(indices.start, indices.stop, device=mirrored.device) % len(mirrored)]

    image_source = (
        find_generators(generator)[0].load(get_distributed_context().device).make_image_source()
        if generator
        else read_mirrored
    )
    print(f"FID on {count:,} samples of {generator or 'the mirrored images'}, real statistics cached")
    fids = []
    for fp32 in False, True:
        evaluator = Evaluator(InMemoryImages(real), get_distributed_context(), fp32=fp32)
        evaluator.compute_metrics(image_source, evaluator.batch_size)
        start = time.perf_counter()
        result = evaluator.compute_metrics(image_source, count)
        print(
            f"  {result['protocol']['precision']}  {time.perf_counter() - start:5.2f} s  {result['fid']:.4f}"
        )
        fids.append(result["fid"])
    print(f"  Reduced precision moves it by {fids[0] / fids[1] - 1:+.3%}")


def measure_float16_error(real: Tensor, fake: Tensor) -> None:
    """Measure the effect of float16 on the FID, on any device."""

    def compute_fid(half: bool) -> float:
        extractor = Extractor("inception-tv", get_distributed_context(), half=half)
        feature_sets = [
            torch.cat([extractor(batch)[0] for batch in image_set.split(16)]).double()
            for image_set in (real, fake)
        ]
        return compute_frechet_distance(
            *(Gaussian(image_set.mean(0), image_set.T.cov()) for image_set in feature_sets)
        )

    change = compute_fid(half=True) / compute_fid(half=False) - 1
    print(f"float16 moves the FID of {len(real)} images against {len(fake)} by {change:+.3%}")


def measure_precision_recall_memory() -> float:
    """The peak GiB of a process that holds two sets of 50,000 features and compares them."""
    real, fake = torch.randn(2, 50_000, 2048, device=get_distributed_context().device)
    compute_precision_recall(real, fake)
    if real.is_cuda:
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", help="shards, or a directory or zip of images")
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--generator", type=Path, help="a run or export of that size, to time on a GPU")
    parser.add_argument("--full", action="store_true", help="on a CPU, add memory and float16: 20 minutes")
    arguments = parser.parse_args()

    device = get_distributed_context().device
    on_gpu = device.type == "cuda"
    torch.backends.cudnn.allow_tf32 = False  # as in Extractor
    hardware = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"{hardware}, torch {torch.__version__}, load {os.getloadavg()[0]:.1f}")

    if on_gpu or arguments.full:
        # In a separate process, and first, because a child inherits its parent's peak RSS.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peak = pool.submit(measure_precision_recall_memory).result()
        print(f"Precision and recall, 50,000 against 50,000: peak {peak:.2f} GiB")

    source = open_images(arguments.images, arguments.size)
    images = make_image_source(source)(range(len(source) if on_gpu else 128))
    real, fake = images[: len(images) // 2 * 2].chunk(2)
    stock = StockInception().to(device)
    with tempfile.TemporaryDirectory() as os.environ["WBGAN_CACHE"]:
        measure_agreement(real, fake, stock)
        torch.backends.cudnn.allow_tf32 = True  # PyTorch's default, which stock torchmetrics runs under
        measure_speed(real, fake, stock)
        torch.backends.cudnn.allow_tf32 = False
        measure_intra_class_distance()
        if on_gpu:
            measure_full_size(images, arguments.generator)
        else:
            print("FID on 50,000 samples: not measured without a GPU")
        if arguments.full:
            measure_float16_error(real, fake)


if __name__ == "__main__":
    main()
