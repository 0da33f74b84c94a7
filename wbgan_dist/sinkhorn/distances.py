"""Transport distances between a batch of generated images and a batch of real ones.

`fake` holds this rank's rows and `real` the global batch. Each rank computes the cost rows of its fakes, the
rows are all-gathered, and every rank solves the same transport problem.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from wbgan_dist.distributed.collectives import all_gather, get_local_chunk
from wbgan_dist.sinkhorn.solvers import SOLVERS, solve_plan
from wbgan_dist.system.errors import get_registry_entry
from wbgan_dist.system.pixels import normalize_images


def compute_euclidean_cost(squared_distances: Tensor) -> tuple[Tensor, Tensor | float]:
    """Return the paper's cost, in Wasserstein-1 units, and the scale that multiplies epsilon."""
    cost = squared_distances.sqrt()
    return cost, cost.mean((1, 2), keepdim=True)


def compute_normalized_cost(squared_distances: Tensor) -> tuple[Tensor, Tensor | float]:
    """Return the authors' code's cost, whose gradient also flows through the maximum, and a scale of 1."""
    return squared_distances / squared_distances.amax((1, 2), keepdim=True), 1.0


COSTS: dict[str, Callable[[Tensor], tuple[Tensor, Tensor | float]]] = {
    "euclidean": compute_euclidean_cost,
    "normalized": compute_normalized_cost,
}


@dataclass(frozen=True)
class Transport:
    cost: str = "euclidean"
    solver: str = "builtin"
    group_size: int | None = None  # transport only within groups of this many consecutive images
    epsilon: float = 0.01

    def compute_cost_and_plan(self, fake: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        """Both have the shape [groups, fakes, reals]."""
        fake, real = _flatten_pixels(fake), _flatten_pixels(real)
        cost, scale = COSTS[self.cost](self._compute_grouped_squared_distances(fake, real))
        return cost, self._compute_plan(cost, scale)

    def compute_distance(self, fake: Tensor, real: Tensor) -> Tensor:
        """Eq. 6: the cost of the plan, with no entropy term."""
        fake, real = _flatten_pixels(fake), _flatten_pixels(real)
        return self._compute_transport_cost(self._compute_grouped_squared_distances(fake, real))

    def compute_exact_distance(self, fake: Tensor, real: Tensor) -> Tensor:
        return replace(self, solver="exact").compute_distance(fake, real)

    def compute_debiased_distance(self, fake: Tensor, real: Tensor) -> Tensor:
        """Return the fake-to-real distance of half-batches, minus the fake-to-fake and real-to-real ones."""
        fake, real = _flatten_pixels(fake), _flatten_pixels(real)
        fake_to_real = self._compute_grouped_squared_distances(fake, real)
        fake_to_fake = self._compute_grouped_squared_distances(fake, all_gather(fake.detach()))
        real_to_real = self._compute_grouped_squared_distances(get_local_chunk(real), real)
        first, second = slice(fake_to_real.shape[1] // 2), slice(fake_to_real.shape[1] // 2, None)
        # An entry is differentiable in its row's image only. The transpose adds the gradient for its column.
        fake_to_fake = fake_to_fake + (fake_to_fake - fake_to_fake.detach()).mT
        between = torch.cat([fake_to_real[:, first, first], fake_to_real[:, second, second]])
        within = torch.cat([fake_to_fake[:, first, second], real_to_real[:, first, second]])
        return self._compute_transport_cost(between) - self._compute_transport_cost(within)

    def compute_feature_distance(self, fake: Tensor, real: Tensor) -> Tensor:
        """Return the fake-to-real distance minus the fake-to-fake distance, divided by the mean cost.

        `fake` and `real` are [images, problems, features], and the result is the mean over the problems.
        """
        fake_to_real = self._compute_grouped_squared_distances(fake, real).sqrt()
        fake_to_fake = self._compute_grouped_squared_distances(fake, all_gather(fake.detach())).sqrt()
        scale = fake_to_real.detach().mean((1, 2), keepdim=True)
        # Twice the maximum cost on the diagonal keeps the plan from matching a fake with itself.
        diagonal = torch.eye(fake_to_fake.shape[1], dtype=torch.bool, device=fake.device)
        max_cost = fake_to_fake.detach().amax((1, 2), keepdim=True)
        fake_to_fake = torch.where(diagonal, 2 * max_cost, fake_to_fake)
        cost = torch.cat([fake_to_real / scale, fake_to_fake / scale])
        to_reals, to_fakes = (self._compute_plan(cost, 1.0) * cost).sum((1, 2)).chunk(2)
        return (to_reals - to_fakes).mean()

    def _compute_grouped_squared_distances(self, local: Tensor, gathered: Tensor) -> Tensor:
        """Map [images, ..., features] to the squared distances within each group: [problems, n, m]."""
        rows, size = compute_squared_distances(local.movedim(0, -2), gathered.movedim(0, -2)), self.group_size
        rows = rows.movedim(-2, 0).reshape(len(local), -1, len(gathered))
        if size is not None:
            indices = torch.arange(len(gathered), device=local.device)
            columns = get_local_chunk(indices)[:, None, None] // size * size + indices[:size]
            rows = rows.gather(2, columns.expand(-1, rows.shape[1], -1))
        rows = all_gather(rows)
        return rows.unflatten(0, (-1, size or len(rows))).transpose(1, 2).flatten(0, 1)

    def _compute_plan(self, cost: Tensor, scale: Tensor | float) -> Tensor:
        return solve_plan((cost / (self.epsilon * scale)).detach(), self.solver)

    def _compute_transport_cost(self, squared_distances: Tensor) -> Tensor:
        cost, scale = COSTS[self.cost](squared_distances)
        return (self._compute_plan(cost, scale) * cost).sum((1, 2)).mean()


DISTANCES = {
    "sinkhorn": Transport.compute_distance,
    "debiased": Transport.compute_debiased_distance,
    "exact": Transport.compute_exact_distance,
}


def compute_squared_distances(x: Tensor, y: Tensor) -> Tensor:
    """Return the squared distance between each row of `x` and each row of `y`, via the Gram matrix."""
    squared_distances = x.square().sum(-1)[..., None] + y.square().sum(-1)[..., None, :] - 2 * x @ y.mT
    return squared_distances.clamp(min=1e-6 * x.shape[-1])  # sqrt has an infinite derivative at 0


def _flatten_pixels(images: Tensor) -> Tensor:
    """Flatten in channels-last order, the trainer's memory format, so that no copy is made."""
    return images.movedim(1, -1).flatten(1)


def prepare_batches(fake: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """Return `fake` and the all-gathered `real` in at least float32, because bf16 loses small distances."""
    if fake.shape[1:] != real.shape[1:]:
        raise ValueError(
            f"fake and real must have the same image shape, got {tuple(fake.shape)} and {tuple(real.shape)}."
        )
    dtype = torch.promote_types(fake.dtype, torch.float32)
    return normalize_images(fake, dtype), normalize_images(all_gather(real.detach()), dtype)


def sinkhorn_distance(fake: Tensor, real: Tensor, cost: str = "euclidean", solver: str = "builtin") -> Tensor:
    """The Sinkhorn distance between two batches of images in [-1, 1], differentiable in `fake`.

    `real` may be uint8. Once `torch.distributed` is initialised, every rank must call this with the same
    batch size. The distance then covers the global batch, and gradients averaged over the ranks are exact.

    """
    get_registry_entry(COSTS, cost, "cost")
    get_registry_entry(SOLVERS, solver, "solver")
    if solver == "exact" and len(fake) != len(real):
        raise ValueError(f"solver='exact' requires equal batch sizes, got {len(fake)} and {len(real)}.")
    with torch.autocast(fake.device.type, enabled=False):
        return Transport(cost, solver).compute_distance(*prepare_batches(fake, real))
