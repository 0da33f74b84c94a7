"""Triton implementations of functions in `solvers.py`, with far fewer kernel launches."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from wbgan_dist.sinkhorn import solvers

INITIAL_TEMPERATURE_FRACTION = tl.constexpr(solvers.INITIAL_TEMPERATURE_FRACTION)
MIN_INITIAL_TEMPERATURE = tl.constexpr(solvers.MIN_INITIAL_TEMPERATURE)
MAX_INITIAL_TEMPERATURE = tl.constexpr(solvers.MAX_INITIAL_TEMPERATURE)
ITERATIONS = tl.constexpr(solvers.ITERATIONS)
ANNEALING_ITERATIONS = tl.constexpr(solvers.ANNEALING_ITERATIONS)
MAX_OVER_RELAXATION = tl.constexpr(solvers.MAX_OVER_RELAXATION)
LOG2_E = tl.constexpr(math.log2(math.e))
BLOCK_ROWS, BLOCK_COLUMNS = tl.constexpr(16), tl.constexpr(256)  # the tile of `rescale_kernel`


def solve_in_log_domain(cost: Tensor) -> Tensor:
    """`solvers.solve_in_log_domain` in one launch. Each plan must fit in one thread block's registers."""
    problem_count, n, m = cost.shape
    side, plans = triton.next_power_of_2(max(n, m, 16)), torch.empty_like(cost)
    warps = max(1, side * side // 1024)  # 32 entries a thread
    log_domain_kernel[(problem_count,)](cost, plans, n, m, side, num_warps=warps, enable_fp_fusion=True)
    return plans


@triton.jit
def log_domain_kernel(costs: tl.tensor, plans: tl.tensor, n: int, m: int, SIDE: tl.constexpr) -> None:
    row, column = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
    mask = (row < n) & (column < m)
    offsets = tl.program_id(0) * n * m + row * m + column
    cost = tl.load(costs + offsets, mask, other=0.0)
    scaled_mean = tl.sum(cost) / (n * m) * INITIAL_TEMPERATURE_FRACTION
    temperature = tl.minimum(tl.maximum(scaled_mean, MIN_INITIAL_TEMPERATURE), MAX_INITIAL_TEMPERATURE)
    annealing_factor = tl.exp(tl.log(temperature) / ANNEALING_ITERATIONS)
    cost = tl.where(mask, cost - tl.sum(cost, 1, keep_dims=True) / m, 0.0)
    log_plan = (tl.sum(cost, 0, keep_dims=True) / n - cost) / temperature
    for axis in tl.static_range(1, -1, -1):
        log_plan = tl.where(mask, log_plan, -1e30)  # the padding carries no mass
        log_plan -= tl.max(log_plan, axis, keep_dims=True)
        log_plan -= tl.log(tl.sum(tl.exp(log_plan), axis, keep_dims=True))
    # From here on, every row and column has an entry near one, so no sum underflows.
    log_plan = tl.where(mask, log_plan * annealing_factor * LOG2_E, -1e30)
    for _ in range(1, ANNEALING_ITERATIONS):
        plan = tl.exp2(log_plan)
        row_sums = tl.where(row < n, tl.sum(plan, 1, keep_dims=True), 1.0)
        column_sums = tl.where(column < m, tl.sum(plan * (1 / row_sums), 0, keep_dims=True), 1.0)
        log_plan = (log_plan - tl.log2(row_sums) - tl.log2(column_sums)) * annealing_factor
    plan = tl.exp2(log_plan)
    for _ in range(ANNEALING_ITERATIONS, ITERATIONS):
        plan *= 1 / tl.where(row < n, tl.sum(plan, 1, keep_dims=True), 1.0)
        plan *= 1 / tl.where(column < m, tl.sum(plan, 0, keep_dims=True), 1.0)
    tl.store(plans + offsets, plan / m, mask)


def rescale(kernel: Tensor, u: Tensor, v: Tensor, mass: float, over_relaxation: float) -> Tensor:
    """`solvers.rescale` in one launch, with the rows distributed over thread blocks."""
    problem_count, n, m = kernel.shape
    result = torch.empty_like(u)
    grid = problem_count, triton.cdiv(n, BLOCK_ROWS.value)
    strides = kernel.stride()[1:]
    rescale_kernel[grid](kernel, u, v, result, mass, over_relaxation, n, m, *strides, enable_fp_fusion=True)
    return result


@triton.jit
def rescale_kernel(
    kernel: tl.tensor,
    u: tl.tensor,
    v: tl.tensor,
    result: tl.tensor,
    mass: float,
    over_relaxation: float,
    n: int,
    m: int,
    row_stride: int,
    column_stride: int,
) -> None:
    problem, row = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    row_pointers = kernel + problem * n * m + row[:, None] * row_stride
    products = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), kernel.dtype.element_ty)
    for column_start in range(0, m, BLOCK_COLUMNS):
        column = column_start + tl.arange(0, BLOCK_COLUMNS)[None, :]
        entries = tl.load(row_pointers + column * column_stride, (row[:, None] < n) & (column < m), other=0.0)
        products += entries * tl.load(v + problem * m + column, column < m, other=0.0)
    balanced = mass / tl.sum(products, 1)
    previous = tl.load(u + problem * n + row, row < n, other=1.0)
    factor = tl.exp(over_relaxation * (tl.log(balanced) - tl.log(previous)))
    tl.store(result + problem * n + row, balanced * tl.minimum(factor, MAX_OVER_RELAXATION), row < n)
