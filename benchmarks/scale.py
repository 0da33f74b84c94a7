"""Count a step's communication, and estimate its scaling efficiency with a simple model of a cluster.

    python benchmarks/scale.py --step-ms 20 celebahq128 [key=value ...]

Each GPU holds `train.batch_size` images. The traffic is counted by running the step on meta tensors.
"""

import argparse
import math
from functools import partial

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from wbgan_dist.config.presets import load_config
from wbgan_dist.config.schema import MAX_TRANSPORT_BATCH_SIZE, PAIR_BOUND_NAMES
from wbgan_dist.sinkhorn import solvers
from wbgan_dist.sinkhorn.solvers import SCALING_STAGES
from wbgan_dist.step import muon
from wbgan_dist.step.batch import make_random_batch
from wbgan_dist.step.training_step import TrainingStep

# Assumed, for nodes of eight H100s with one 400 Gb/s link per GPU.
GPUS_PER_NODE = 8
BYTES_PER_SECOND = {"within a node": 300e9, "across nodes": 150e9}
LATENCY_SECONDS_PER_HOP = 8e-6  # a collective takes log2(world_size) hops
# Fractions of the step that overlap with an all-reduce: the feature critic's pass with the critic's, and the
# critic's update with the feature critic's.
OVERLAP_FRACTIONS = {"critic_optimizer": 0.25, "feature_critic_optimizer": 0.02}
MUON_FLOPS_PER_SECOND = 600e12  # optimistic, so that sharing Muon's matrices saves little
# Fitted to the solver's times on an H100.
MEMORY_BYTES_PER_SECOND = 2.5e12
SECONDS_PER_LAUNCH = 4e-6
SECONDS_PER_SMALL_PLAN = 350e-6  # 128 × 128, on one multiprocessor


class TrafficCounter(TorchDispatchMode):
    """Records the bytes that rank 0 receives in each collective, and the work of its solver and of Muon."""

    def __init__(self):
        super().__init__()
        self.received_bytes, self.plan_shapes, self.muon_flops = [], [], 0
        self.overlap_fractions = {}  # by the index of the collective

    def record_overlap(self, start_update, fraction, *arguments):
        self.overlap_fractions[len(self.received_bytes)] = fraction
        return start_update(*arguments)

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        name, world_size = operator.name(), dist.get_world_size()
        if "all_gather" in name:
            self.received_bytes.append(arguments[0].nbytes * (world_size - 1))
        elif "all_reduce" in name or "allreduce" in name:
            self.received_bytes.append(2 * tree_leaves(arguments)[0].nbytes * (world_size - 1) / world_size)
        elif "broadcast" in name and "c10d" in name:
            self.received_bytes.append(tree_leaves(arguments)[0].nbytes)
        elif name == "wbgan::plan":
            self.plan_shapes.append(arguments[0].shape)
        elif name == "wbgan::orthogonalize":
            chunks = zip(*arguments[1:], strict=True)
            self.muon_flops += sum(muon.count_flops(rows, size // rows) for size, rows in chunks if rows)
        return operator(*arguments, **(options or {}))


def count_traffic(config, world_size):
    local_batch_size = config.train.batch_size
    settings = {"train.compile": False, "train.backend": "ddp", "train.precision": "bf16"}
    config = config.replace(settings | {"train.batch_size": local_batch_size * world_size})
    dist.init_process_group("meta:fake,cpu:fake", store=FakeStore(), rank=0, world_size=world_size)
    training_step = TrainingStep(config, 1, meta := torch.device("meta"))
    traffic = TrafficCounter()
    for name, fraction in OVERLAP_FRACTIONS.items() if training_step.feature_critic else ():
        optimizer = getattr(training_step, name)
        optimizer.start_update = partial(traffic.record_overlap, optimizer.start_update, fraction)
    with traffic:
        training_step.step(make_random_batch(config, training_step.latent_dim, local_batch_size, meta))
    dist.destroy_process_group()
    return traffic


def estimate_solver_seconds(shape):
    _, n, m = shape
    if max(n, m) <= solvers.MAX_LOG_DOMAIN_SIZE:
        return SECONDS_PER_SMALL_PLAN * n * m / solvers.MAX_LOG_DOMAIN_SIZE**2 + SECONDS_PER_LAUNCH
    product_count = 2 * sum(count for _, count in SCALING_STAGES)  # each reads the kernel matrix once
    setup_launch_count = 10 * (len(SCALING_STAGES) + 1)  # approximate, for building the kernel matrices
    seconds_per_launch = SECONDS_PER_LAUNCH + 4 * shape.numel() / MEMORY_BYTES_PER_SECOND
    return (product_count + setup_launch_count) * seconds_per_launch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step-ms", type=float, required=True, help="on one GPU, from `wbgan bench`")
    parser.add_argument("preset")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    config = load_config(arguments.preset, arguments.overrides)
    single_gpu_muon_flops = count_traffic(config, 1).muon_flops
    print("| GPUs | Batch | Collectives | MB received | Traffic, ms | Plans, ms | Muon, ms | Efficiency |")
    print("|---|---|---|---|---|---|---|---|")
    for world_size in (8, 64, 512):
        global_batch_size = world_size * config.train.batch_size
        uses_pairs = config.loss.distances or config.loss.bound in PAIR_BOUND_NAMES
        if uses_pairs and global_batch_size > MAX_TRANSPORT_BATCH_SIZE:
            continue
        traffic = count_traffic(config, world_size)
        bandwidth = BYTES_PER_SECOND["within a node" if world_size <= GPUS_PER_NODE else "across nodes"]
        latency = LATENCY_SECONDS_PER_HOP * math.log2(world_size)
        times_ms = [1e3 * (latency + byte_count / bandwidth) for byte_count in traffic.received_bytes]
        communication_ms = sum(times_ms)
        for index, fraction in traffic.overlap_fractions.items():
            communication_ms -= min(times_ms[index], fraction * arguments.step_ms)
        solver_ms = 1e3 * sum(map(estimate_solver_seconds, traffic.plan_shapes))
        muon_ms = 1e3 * (traffic.muon_flops - single_gpu_muon_flops) / MUON_FLOPS_PER_SECOND
        efficiency = arguments.step_ms / (arguments.step_ms + communication_ms + solver_ms + muon_ms)
        print(
            f"| {world_size} | {global_batch_size:,} | {len(traffic.received_bytes)} "
            f"| {sum(traffic.received_bytes) / 1e6:,.0f} | {communication_ms:.1f} | {solver_ms:.1f} "
            f"| {muon_ms:+.2f} | {efficiency:.1%} |"
        )


if __name__ == "__main__":
    main()
