"""Estimators of the bound on W = mean D(real) - mean D(fake), and bounded losses for other training loops.

The paper bounds W itself. The pair bounds apply to D(real) - D(fake) of each pair of images.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from wbgan_dist.config.plugins import is_plugin, resolve_component
from wbgan_dist.distributed.collectives import all_gather, all_reduce_mean, get_world_size
from wbgan_dist.sinkhorn.distances import DISTANCES, Transport, prepare_batches


class Bound(NamedTuple):
    limit: Tensor  # on W or, with a plan, on each pair's D(real) - D(fake)
    plan: Tensor | None = None  # the weight of each pair: [groups, fakes, reals], summing to one
    smooth: bool = False  # whether a softplus replaces the minimum

    def mean(self) -> Tensor:
        return self.limit if self.plan is None else (self.plan * self.limit).sum()


def compute_score_differences(real: Tensor, fake: Tensor, plan: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return D(real) - D(fake) and its weight for each pair in `plan`, or W and 1 if `plan` is None."""
    if plan is None:
        return real.mean() - fake.mean(), real.new_ones(())
    return real.view(len(plan), 1, -1) - fake.view(len(plan), -1, 1), plan


def compute_plan_pairs_bound(transport: Transport, fake: Tensor, all_real: Tensor) -> Bound:
    """Weight the pairs by the Sinkhorn plan, and bound each by its cost divided by the mean cost."""
    cost, plan = transport.compute_cost_and_plan(fake, all_real)
    return Bound(cost / cost.mean((1, 2), keepdim=True), plan / len(plan))


def compute_all_pairs_bound(transport: Transport, fake: Tensor, all_real: Tensor | None = None) -> Bound:
    """Weight all pairs equally, and bound each by 1. Only the length, dtype and device of `fake` are used."""
    batch_size = len(fake) * get_world_size()
    group_size = transport.group_size or batch_size
    plan_shape = batch_size // group_size, group_size, group_size
    return Bound(fake.new_ones(()), fake.new_full(plan_shape, 1 / (batch_size * group_size)))


def compute_soft_pairs_bound(transport: Transport, fake: Tensor, all_real: Tensor | None = None) -> Bound:
    """`all-pairs` with a softplus: for single pairs, the relativistic loss (Jolicoeur-Martineau, 2019)."""
    return compute_all_pairs_bound(transport, fake)._replace(smooth=True)


# (transport, this rank's fakes, all ranks' reals) -> bound
BoundEstimator = Callable[[Transport, Tensor, Tensor], Bound]
PAIR_BOUNDS: dict[str, BoundEstimator] = {
    "pairs": compute_plan_pairs_bound,
    "all-pairs": compute_all_pairs_bound,
    "soft-pairs": compute_soft_pairs_bound,
}


def resolve_bound(setting: float | str) -> BoundEstimator | None:
    """Return the estimator for `loss.bound`: a constant, a distance, a plug-in, a pair bound or "none"."""
    if not isinstance(setting, str):
        return lambda transport, fake, real: Bound(fake.new_full((), setting))
    if setting in DISTANCES:
        return lambda transport, fake, real: Bound(DISTANCES[setting](transport, fake, real))
    if is_plugin(setting):  # it gets the global batch, so its result is independent of the world size
        plugin: Callable[[Tensor, Tensor], Tensor] = resolve_component({}, setting, "bound")
        return lambda transport, fake, real: Bound(plugin(all_gather(fake), real).to(fake.dtype))
    return None if setting == "none" else PAIR_BOUNDS[setting]


def bounded_loss(w: Tensor, bound: Tensor | float) -> Tensor:
    """Eq. 7 without the penalty: -W + [W - bound]+, which is -W up to the bound and constant above it.

    `w` is computed from this rank's images. It is clipped if its mean over the ranks exceeds `bound`.
    """
    limit = torch.as_tensor(bound, dtype=w.dtype, device=w.device).detach()
    return torch.where(all_reduce_mean(w.detach()) > limit, -limit, -w)


def bounded_pair_loss(
    real_scores: Tensor,
    fake_scores: Tensor,
    real: Tensor | None = None,
    fake: Tensor | None = None,
    margin: float = 1.0,
) -> Tensor:
    """-sum of plan × min(D(real) - D(fake), margin × cost / mean cost), over the global batch's pairs.

    With the images `real` and `fake`, the plan is Sinkhorn's. Otherwise all pairs have equal weight and cost.
    """
    if (real is None) != (fake is None):
        raise ValueError(
            f"real and fake must be passed together, got only {'fake' if real is None else 'real'}."
        )
    arguments = {"real_scores": real_scores, "fake_scores": fake_scores, "real": real, "fake": fake}
    shapes = {name: tuple(tensor.shape) for name, tensor in arguments.items() if tensor is not None}
    if {shape[:1] for shape in shapes.values()} != {(real_scores.numel(),)}:
        raise ValueError(f"Arguments must have equal length and one score per image, got shapes {shapes}.")
    dtype = torch.promote_types(fake_scores.dtype, torch.float32)
    with torch.no_grad(), torch.autocast(fake_scores.device.type, enabled=False):
        if real is None or fake is None:
            bound = compute_all_pairs_bound(Transport(), fake_scores.to(dtype))
        else:
            bound = compute_plan_pairs_bound(Transport(), *prepare_batches(fake, real))
    real_scores, fake_scores = (all_gather(local.flatten().to(dtype)) for local in (real_scores, fake_scores))
    (gaps, plan), limit = (
        compute_score_differences(real_scores, fake_scores, bound.plan),
        margin * bound.limit,
    )
    return -(plan * torch.where(gaps > limit, limit, gaps)).sum()
