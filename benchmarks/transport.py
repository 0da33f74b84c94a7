"""Measure the bias, variance, accuracy and time of the distances between real batches, by batch size.

OMP_NUM_THREADS=1 python benchmarks/transport.py IMAGES [SIZE]
"""

import sys
import time
import timeit
from functools import partial

import numpy as np
import ot
import torch

from wbgan_dist.data_tools.images import open_images
from wbgan_dist.sinkhorn.distances import Transport
from wbgan_dist.sinkhorn.solvers import solve_plan
from wbgan_dist.system.pixels import normalize_images

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DISTANCES = {
    "sinkhorn": Transport().compute_distance,
    "exact": Transport(solver="exact").compute_distance,
    "debiased": Transport().compute_debiased_distance,
}


def main(images, resolution=64):
    dataset, rng = open_images(images, int(resolution)), np.random.default_rng(0)
    indices = np.arange(min(len(dataset), 16_384))
    pixels = normalize_images(torch.tensor(dataset.read(indices)[0]), torch.float32).movedim(3, 1)

    def sample_batch_pair(batch_size):
        sampled_indices = rng.choice(indices, 2 * batch_size, replace=2 * batch_size > len(indices))
        return pixels[sampled_indices].to(DEVICE).chunk(2)

    print(f"{dataset.shape} on {DEVICE}, mean ± standard deviation over 20 pairs of batches\n")
    print("| Batch | " + " | ".join(DISTANCES) + " | Worst error against POT |\n" + "|---" * 5 + "|")
    for batch_size in (8, 32, 64, 128, 512):
        pairs = [sample_batch_pair(batch_size) for _ in range(20)]
        values = np.array([[float(distance(*pair)) for distance in DISTANCES.values()] for pair in pairs])
        cells = [
            f"{mean:.1f} ± {std:.1f}" for mean, std in zip(values.mean(0), values.std(0, ddof=1), strict=True)
        ]
        max_error = max(
            abs(actual / compute_pot_distance(*pair) - 1)
            for actual, pair in zip(values[:, 0], pairs, strict=True)
        )
        print(f"| {batch_size} | {' | '.join(cells)} | {max_error:.3%} |")

    print("\n| Batch | Plan, ms | Misplaced mass | POT, ms | In float32 | Iterations | Distance, ms |")
    print("|---" * 7 + "|")
    for batch_size in (128, 512, 2048, 8192):
        print(f"| {batch_size:,} | {' | '.join(compare_with_pot(*sample_batch_pair(batch_size)))} |")


def compare_with_pot(fake, real):
    """Time POT at the fewest iterations, in multiples of 10, that match the built-in solver's accuracy."""
    cost = torch.cdist(fake.flatten(1), real.flatten(1))[None]
    cost /= 0.01 * cost.mean()
    plan_ms = measure_milliseconds(lambda: solve_plan(cost, "builtin").sum().item())
    distance_ms = measure_milliseconds(lambda: Transport().compute_distance(fake, real).item())
    if len(fake) > 2048:  # converging would take many minutes
        return [plan_ms, "", "", "", "", distance_ms]
    reduced = (cost[0] - cost[0].amin(1, keepdim=True)).cpu().numpy()  # avoids underflow in POT's kernel

    def solve_with_pot(costs, iterations):
        return ot.sinkhorn([], [], costs, 1.0, numItermax=iterations, stopThr=0, warn=False)

    converged_plan = solve_with_pot(reduced_float64 := reduced.astype(float), 2000)
    error = np.abs(solve_plan(cost, "builtin")[0].cpu().numpy() - converged_plan).sum()
    iteration_count = next(
        n for n in range(10, 2001, 10) if np.abs(solve_with_pot(reduced, n) - converged_plan).sum() <= error
    )
    pot_ms = [
        measure_milliseconds(partial(solve_with_pot, costs, iteration_count))
        for costs in (reduced_float64, reduced)
    ]
    return [plan_ms, f"{error / 2:.2%}", *pot_ms, str(iteration_count), distance_ms]


def measure_milliseconds(function):
    """Return the minimum of three timings. On a CPU it is process time, which other jobs affect less."""
    clock = time.perf_counter if DEVICE == "cuda" else time.process_time
    return f"{1e3 * min(timeit.repeat(function, timer=clock, number=1, repeat=3)):,.1f}"


def compute_pot_distance(fake, real):
    cost = torch.cdist(fake.flatten(1).double(), real.flatten(1).double()).cpu().numpy()
    return ot.sinkhorn2([], [], cost, 0.01 * cost.mean(), numItermax=50_000, stopThr=1e-6, warn=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
