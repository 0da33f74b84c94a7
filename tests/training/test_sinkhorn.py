"""Sinkhorn distances and transport plans, compared with POT."""

import numpy as np
import ot
import pytest
import torch
from cases import compute_relative_error
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits

from wbgan_dist import bounded_loss, sinkhorn_distance
from wbgan_dist.sinkhorn.distances import Transport
from wbgan_dist.sinkhorn.solvers import solve_by_scaling, solve_plan


@pytest.fixture(scope="module")
def digits():
    return torch.from_numpy(load_digits().images)[:, None] / 8 - 1


def compute_pot_distance(fake, real, cost="euclidean"):
    """Return the cost of POT's converged plan. The plan is constant, and the costs are differentiable."""
    costs = torch.cdist(fake.flatten(1), real.flatten(1))
    costs = costs if cost == "euclidean" else costs**2 / (costs**2).max()
    values = costs.detach().numpy()
    epsilon = 0.01 * values.mean() if cost == "euclidean" else 0.01
    plan = ot.sinkhorn(
        ot.unif(len(fake)), ot.unif(len(real)), values, epsilon, numItermax=200_000, stopThr=1e-6
    )
    return (torch.from_numpy(plan) * costs).sum()


def compute_value_and_gradient(distance, fake, *arguments):
    fake = fake.clone().requires_grad_()
    value = distance(fake, *arguments)
    return value.item(), torch.autograd.grad(value, fake)[0]


@pytest.mark.parametrize("cost", ["euclidean", "normalized"])
@pytest.mark.parametrize("batch_size", [16, 64, 256])
def test_distance_and_gradient_match_pot(digits, cost, batch_size):
    fake, real = digits[:batch_size], digits[-batch_size:]
    expected, expected_gradient = compute_value_and_gradient(compute_pot_distance, fake, real, cost)
    actual, gradient = compute_value_and_gradient(sinkhorn_distance, fake.float(), real.float(), cost)
    assert actual == pytest.approx(expected, rel=1e-3)
    assert (gradient - expected_gradient).norm() < 0.03 * expected_gradient.norm()
    assert sinkhorn_distance(fake, real, cost, "geomloss").item() == pytest.approx(expected, rel=1e-2)


def test_exact_solver_matches_pot_emd(digits):
    costs = ot.dist(digits[:40].flatten(1).numpy(), digits[-40:].flatten(1).numpy(), "euclidean")
    assert sinkhorn_distance(digits[:40], digits[-40:], solver="exact") == pytest.approx(
        ot.emd2([], [], costs)
    )


def test_debiased_distance_subtracts_within_batch_distances(digits):
    def compute_expected_distance(fake, real):
        (x, x2), (y, y2) = fake.chunk(2), real.chunk(2)
        return (
            compute_pot_distance(x, y)
            + compute_pot_distance(x2, y2)
            - compute_pot_distance(x, x2)
            - compute_pot_distance(y, y2)
        ) / 2

    fake, real = 0.5 * digits[:64], digits[-64:]
    expected, expected_gradient = compute_value_and_gradient(compute_expected_distance, fake, real)
    actual, gradient = compute_value_and_gradient(Transport().compute_debiased_distance, fake, real)
    assert actual == pytest.approx(expected, rel=1e-2)
    assert (gradient - expected_gradient).norm() < 0.03 * expected_gradient.norm()


def test_grouped_distance_is_mean_over_groups(digits):
    fake, real = digits[:32], digits[-32:]
    group_distances = [
        sinkhorn_distance(*pair).item() for pair in zip(fake.split(8), real.split(8), strict=True)
    ]
    assert Transport(group_size=8).compute_distance(fake, real).item() == pytest.approx(
        np.mean(group_distances)
    )
    assert np.mean(group_distances) > sinkhorn_distance(fake, real)


@given(
    batch_size=st.integers(1, 5),
    contrast=st.sampled_from([0, 1e-4, 1]),
    cost=st.sampled_from(["euclidean", "normalized"]),
    solver=st.sampled_from(["builtin", "geomloss", "exact"]),
)
def test_identical_batches_have_finite_distance_and_gradient(batch_size, contrast, cost, solver):
    images = contrast * torch.linspace(-1, 1, batch_size * 192).view(batch_size, 3, 8, 8)
    value, gradient = compute_value_and_gradient(sinkhorn_distance, images, images, cost, solver)
    assert 0 < value <= 1.001
    assert gradient.isfinite().all()


def test_distance_is_unchanged_by_uint8_input_and_autocast():
    real = torch.randint(0, 256, (8, 3, 8, 8), dtype=torch.uint8)
    fake = torch.rand(8, 3, 8, 8)
    expected = sinkhorn_distance(fake, real / 127.5 - 1)
    with torch.autocast("cpu"):
        assert compute_relative_error(sinkhorn_distance(fake, real), expected) < 1e-6


@pytest.mark.parametrize(("w", "loss", "expected_gradient"), [(2.0, -2.0, -1.0), (5.0, -3.0, 0.0)])
def test_bounded_loss_has_gradient_only_for_w_below_bound(w, loss, expected_gradient):
    w, bound = torch.tensor(w, requires_grad=True), torch.tensor(3.0, requires_grad=True)
    actual = bounded_loss(w, bound)
    actual.backward()
    assert (actual.item(), w.grad.item(), bound.grad) == (loss, expected_gradient, None)


def make_edge_case_costs(digits, case, batch_size):
    """Return Euclidean costs with a mean of 1."""
    fake, real = digits[:batch_size].flatten(1).clone(), digits[-batch_size:].flatten(1).clone()
    if case == "far outliers":
        fake[0], real[1] = 50, -50
    elif case == "collapsed":
        fake = fake[:2].repeat(batch_size // 2, 1)
    elif case == "identical":
        fake = real
    elif case == "unequal":
        fake = fake[: batch_size // 3]
    costs = torch.cdist(fake, real)
    return costs / costs.mean()


@pytest.mark.parametrize("epsilon", [0.001, 0.01, 1])
@pytest.mark.parametrize("case", ["typical", "far outliers", "collapsed", "identical", "unequal"])
@pytest.mark.parametrize("batch_size", [48, 160])
def test_plan_marginals_and_cost_are_accurate_for_edge_cases(digits, batch_size, case, epsilon):
    costs = make_edge_case_costs(digits, case, batch_size)
    actual = solve_plan(costs[None].float() / epsilon, "builtin")[0].double()
    n, m = costs.shape
    torch.testing.assert_close(actual.sum(0), torch.full_like(actual[0], 1 / m), rtol=1e-4, atol=0)
    assert (actual.sum(1) - 1 / n).abs().sum() < 0.05
    if epsilon < 0.01:  # POT's kernel would underflow, and the optimal assignment approximates the plan
        expected = ot.emd2([], [], costs.numpy())
    else:
        reduced = costs - costs.amin(1, keepdim=True)
        reduced = (reduced - reduced.amin(0)).numpy()
        expected = (ot.sinkhorn([], [], reduced, epsilon, numItermax=3000, warn=False) * costs.numpy()).sum()
    assert (actual * costs).sum().item() == pytest.approx(expected, abs=3e-3)


@given(
    seed=st.integers(0, 1000),
    n=st.integers(1, 40),
    m=st.integers(1, 40),
    scale=st.sampled_from([0, 1, 1e3, 1e6]),
)
def test_scaling_solver_does_not_overflow(seed, n, m, scale):
    costs = scale * torch.randn(2, n, m, generator=torch.Generator().manual_seed(seed)).exp()
    torch.testing.assert_close(solve_by_scaling(costs).sum((1, 2)), torch.ones(2))


def test_nan_cost_propagates_to_plan():
    costs = torch.rand(1, 130, 130)
    costs[0, 3, 5] = torch.nan
    assert solve_plan(costs, "builtin").isnan().any()
