"""Muon's direction (Jordan et al., 2024) for the matrices in a flat tensor."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from itertools import cycle

import torch
from torch import Tensor

from wbgan_dist.distributed.collectives import all_reduce_sum, get_rank, get_world_size
from wbgan_dist.models.rows import FlatRows, get_matrix_shape

NEWTON_SCHULZ_ITERATIONS = 4
# With these, the singular values approach 1 quickly, but do not converge to it.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
CUDA_STREAM_COUNT = 6


def is_muon_weight(name: str, shape: torch.Size) -> bool:
    """Select hidden layers' matrices and filters, and not vectors, embeddings, or maps to RGB or a score.

    Embeddings are recognized by name, because a plug-in's need not be an `nn.Embedding`.
    """
    return min(get_matrix_shape(shape)) > 3 and "embedding" not in name


def assign_ranks(matrices: Mapping[str, tuple[int, int]], world_size: int) -> dict[str, int]:
    """Assign each matrix, costliest first, to the rank that has the least work so far."""
    costs = {name: count_flops(*shape) for name, shape in matrices.items()}
    loads, ranks = [0] * world_size, {}
    for name in sorted(costs, key=lambda name: -costs[name]):
        ranks[name] = loads.index(min(loads))
        loads[ranks[name]] += costs[name]
    return ranks


def count_flops(row_count: int, column_count: int) -> int:
    """Return the floating-point operations of `run_newton_schulz` on one matrix."""
    short_side, long_side = sorted((row_count, column_count))
    return NEWTON_SCHULZ_ITERATIONS * 2 * short_side**2 * (2 * long_side + short_side)


class Muon:
    """Each rank orthogonalizes its share of the matrices, in `precision` if that is given."""

    def __init__(
        self, shapes: Mapping[str, torch.Size], rows: FlatRows, precision: torch.dtype | None
    ) -> None:
        self.rows, self.precision = rows, precision
        matrices = {name: get_matrix_shape(x) for name, x in shapes.items() if is_muon_weight(name, x)}
        self.sizes = [shape.numel() for shape in shapes.values()]
        ranks = assign_ranks(matrices, get_world_size())
        local_row_counts = {name: matrices[name][0] for name in ranks if ranks[name] == get_rank()}
        self.row_counts = [local_row_counts.get(name, 0) for name in shapes]
        self.local_mask = rows.make_row_values(dict.fromkeys(local_row_counts, 1))
        self.gains = rows.make_row_values({name: max(shape) ** 0.5 for name, shape in matrices.items()})

    def compute_direction(self, momentum: Tensor, other_direction: Tensor) -> Tensor:
        """A collective. Each matrix has a root mean square of about 1, and the rest is `other_direction`."""
        norms = self.rows.compute_weight_sums(momentum.square()).sqrt() + 1e-20
        normalized = (momentum / self.rows.expand(norms)).to(self.precision or momentum.dtype)
        orthogonalized = _orthogonalize(normalized, self.sizes, self.row_counts)
        if get_world_size() > 1:
            # The other ranks add zeros, so all ranks get bitwise identical sums, even on different devices.
            is_local = self.rows.expand(self.local_mask) > 0
            orthogonalized = all_reduce_sum(torch.where(is_local, orthogonalized, 0))
        gains = self.rows.expand(self.gains)
        return torch.where(gains > 0, gains * orthogonalized, other_direction)


def run_newton_schulz(stack: Tensor) -> Tensor:
    """Move the singular values of each matrix in `stack` [n, rows, columns] close to 1."""
    is_tall = stack.shape[1] > stack.shape[2]
    x, (a, b, c) = stack.mT if is_tall else stack, NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).contiguous()


@torch.library.custom_op("wbgan::orthogonalize", mutates_args=())
def _orthogonalize(flat: Tensor, sizes: list[int], row_counts: list[int]) -> Tensor:
    """Split `flat` by `sizes`, and orthogonalize the chunks whose row count is not 0, batched by shape."""
    chunks = list(flat.split(sizes))
    groups: dict[tuple[int, int], list[int]] = defaultdict(list)
    for index, row_count in enumerate(row_counts):
        if row_count:
            groups[row_count, sizes[index] // row_count].append(index)
    stacks = [torch.stack([chunks[i].view(shape) for i in indices]) for shape, indices in groups.items()]
    results = _run_on_streams(stacks) if flat.is_cuda else map(run_newton_schulz, stacks)
    for indices, result in zip(groups.values(), results, strict=True):
        for index, matrix in zip(indices, result, strict=True):
            chunks[index] = matrix.flatten()
    return torch.cat(chunks)


_orthogonalize.register_fake(lambda flat, sizes, row_counts: torch.empty_like(flat))


def _run_on_streams(stacks: list[Tensor]) -> list[Tensor]:
    """Distribute `stacks` over `CUDA_STREAM_COUNT` streams, because one stack underutilizes a GPU."""
    main_stream, streams, results = torch.cuda.current_stream(), _get_streams()[: len(stacks)], []
    for stream in streams:
        stream.wait_stream(main_stream)
    for stack, stream in zip(stacks, cycle(streams)):
        with torch.cuda.stream(stream):
            results.append(run_newton_schulz(stack))
    for stream in streams:
        main_stream.wait_stream(stream)
    return results


@cache
def _get_streams() -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream() for _ in range(CUDA_STREAM_COUNT)]
