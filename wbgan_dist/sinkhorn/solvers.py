"""Solvers for the transport plan between two uniform batches.

A solver takes costs divided by epsilon, [problems, n, m], and returns plans that each sum to 1. A temperature
is a multiple of epsilon. Iteration counts are fixed, so the host never synchronizes and all ranks agree.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from wbgan_dist.system.gpu import validate_triton_kernel

# The initial temperature is a fraction of the mean cost, clamped, so a smaller epsilon is annealed further.
INITIAL_TEMPERATURE_FRACTION, MIN_INITIAL_TEMPERATURE, MAX_INITIAL_TEMPERATURE = 1 / 25, 5.0, 100.0

ITERATIONS = 100  # in the log domain
ANNEALING_ITERATIONS = 50  # over these, the temperature falls geometrically to 1

# `solve_by_scaling` builds a kernel matrix per stage: (exponent of the initial temperature, iterations).
SCALING_STAGES = ((1.0, 10), (0.5, 12), (0.0, 18))
OVER_RELAXATION = 0.7  # each update is extended by this fraction in the log domain (Thibault et al., 2017)
MAX_OVER_RELAXATION = 1.6  # the largest factor at which every update still increases the dual objective
MIN_LOG_KERNEL = -60.0  # bounds the scaling vectors, and avoids slow denormal numbers
MAX_LOG_DOMAIN_SIZE = 128  # the largest side of a plan that fits in one GPU thread block's registers

Solver = Callable[[Tensor], Tensor]
Rescale = Callable[[Tensor, Tensor, Tensor, float, float], Tensor]


def solve_in_log_domain(cost: Tensor) -> Tensor:
    """Run Sinkhorn iterations on the plan's logarithm, which scales inversely with the temperature."""
    initial_temperature = compute_initial_temperature(cost)
    log_plan = -center_cost(cost) / initial_temperature
    annealing_factor = initial_temperature ** (1 / ANNEALING_ITERATIONS)
    for iteration in range(ITERATIONS):
        log_plan = log_plan.log_softmax(2).log_softmax(1)
        if iteration < ANNEALING_ITERATIONS:
            log_plan *= annealing_factor
    return log_plan.exp() / cost.shape[2]


def rescale(kernel: Tensor, u: Tensor, v: Tensor, mass: float, over_relaxation: float) -> Tensor:
    """Return the `u` that gives each row of diag(u) K diag(v) the sum `mass`, with over-relaxation."""
    balanced = mass / torch.bmm(v, kernel.mT)
    return balanced * (balanced / u).pow(over_relaxation).clamp(max=MAX_OVER_RELAXATION)


def solve_by_scaling(cost: Tensor, rescale: Rescale = rescale) -> Tensor:
    """Represent the plan as diag(u) K diag(v), so that an iteration is two matrix-vector products."""
    n, m = cost.shape[1:]
    initial_temperature = compute_initial_temperature(cost)
    # With these potentials, every row and column of the first kernel contains a 1, even for an outlier.
    f = cost.amin(2, keepdim=True)
    kernel = cost - f
    g = kernel.amin(1, keepdim=True)
    ones = cost.new_ones(len(cost), 1, n), torch.ones_like(g)
    for exponent, iterations in SCALING_STAGES:
        temperature, (u, v) = initial_temperature**exponent, ones
        torch.sub(f, cost, out=kernel).add_(g).div_(temperature).clamp_(min=MIN_LOG_KERNEL).exp_()
        for remaining in range(iterations, 0, -1):
            # The last stage's last two iterations are not over-relaxed, so that the marginals hold.
            over_relaxation = OVER_RELAXATION if remaining > 2 or exponent else 0.0
            u = rescale(kernel, u, v, m / n, over_relaxation)
            v = rescale(kernel.mT, v, u, 1.0, over_relaxation)
        f, g = f.addcmul(temperature, u.mT.log()), g.addcmul(temperature, v.log())
    return kernel.mul_(u.mT).mul_(v / m)


def compute_initial_temperature(cost: Tensor) -> Tensor:
    temperature = INITIAL_TEMPERATURE_FRACTION * cost.mean((1, 2), keepdim=True)
    return temperature.clamp(MIN_INITIAL_TEMPERATURE, MAX_INITIAL_TEMPERATURE)


def center_cost(cost: Tensor) -> Tensor:
    """Subtract the row and column means, which preserves the plan and reduces rounding error."""
    cost = cost - cost.mean(2, keepdim=True)
    return cost - cost.mean(1, keepdim=True)


def solve_builtin(cost: Tensor) -> Tensor:
    use_triton = cost.is_cuda and _is_triton_usable(cost.device)
    log_domain, scaling = _get_triton_solvers() if use_triton else (solve_in_log_domain, solve_by_scaling)
    return (log_domain if max(cost.shape[1:]) <= MAX_LOG_DOMAIN_SIZE else scaling)(cost)


def solve_with_geomloss(cost: Tensor) -> Tensor:
    """geomloss returns only the regularised dual, so the plan is rebuilt from its potentials."""
    from geomloss import SamplesLoss

    initial_temperature, cost = float(compute_initial_temperature(cost).max()), center_cost(cost)
    problems, n, m = cost.shape
    # `SamplesLoss` requires point clouds. These are placeholders, which its `cost` tells apart by identity.
    sources, targets = cost.new_zeros(problems, n, 1), cost.new_zeros(problems, m, 1)
    solve = SamplesLoss(
        p=1,
        blur=1.0,
        diameter=initial_temperature,
        scaling=initial_temperature ** (-1 / (2 * ITERATIONS)),  # its averaged updates converge half as fast
        cost=lambda first, _: cost if first is sources else cost.mT,
        debias=False,
        potentials=True,
        backend="tensorized",
    )
    with torch.no_grad():  # geomloss enables autograd globally; this block restores the mode on exit
        f, g = solve(sources, targets)
    return (f.view(problems, n, 1) + g.view(problems, 1, m) - cost).softmax(1) / m


def solve_exact(cost: Tensor) -> Tensor:
    """Solve the optimal assignment problem on the host."""
    from scipy.optimize import linear_sum_assignment

    plans = torch.zeros(cost.shape, dtype=cost.dtype)
    # SciPy rejects NaN. `cost` keeps it, so it still propagates to the distance.
    for plan, cost_matrix in zip(plans, cost.nan_to_num(0, 0, 0).cpu().numpy(), strict=True):
        plan[linear_sum_assignment(cost_matrix)] = 1 / len(cost_matrix)
    return plans.to(cost.device)


SOLVERS: dict[str, Solver] = {"builtin": solve_builtin, "geomloss": solve_with_geomloss, "exact": solve_exact}


@torch.library.custom_op("wbgan::plan", mutates_args=())
def solve_plan(cost: Tensor, solver: str) -> Tensor:
    """A custom operator, so that the compiler does not unroll the iterations."""
    return SOLVERS[solver](cost.contiguous()).contiguous()


solve_plan.register_fake(lambda cost, solver: cost.new_empty(cost.shape))


def _get_triton_solvers() -> tuple[Solver, Solver]:
    from wbgan_dist.sinkhorn import kernel

    return kernel.solve_in_log_domain, partial(solve_by_scaling, rescale=kernel.rescale)


@cache
def _is_triton_usable(device: torch.device) -> bool:
    cost = 10 * torch.arange(2 * 20 * 24, device=device).sin().view(2, 20, 24)
    return validate_triton_kernel(
        "the Sinkhorn distance",
        lambda: torch.stack([solve(cost) for solve in _get_triton_solvers()]),
        torch.stack([solve_in_log_domain(cost), solve_by_scaling(cost)]),
    )
