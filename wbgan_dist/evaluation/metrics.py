"""Metrics computed from features. All arithmetic is float64, and no global random state is used.

torchmetrics' KID and Inception Score are not used, because they copy all the features, which takes gigabytes.
"""

import statistics
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from wbgan_dist.system.errors import UserError

KID_SUBSETS, KID_SUBSET_SIZE = 100, 1000
IS_SPLITS = 10
NEIGHBOUR_COUNT = 3
MIN_CLASS_IMAGES = 2  # for a covariance
TILE_SIZE = 2048  # rows and columns per block of the distance matrix, which bounds its memory


@dataclass(frozen=True)
class Gaussian:
    mean: Tensor  # [d]
    covariance: Tensor  # [d, d]

    @classmethod
    def from_sums(cls, count: int, total: Tensor, products: Tensor) -> Self:
        """`total` is the sum of `count` feature vectors, and `products` that of their outer products."""
        mean = total / count
        return cls(mean, (products - count * torch.outer(mean, mean)) / (count - 1))

    @cached_property
    def factor(self) -> Tensor:
        """A [d, rank] matrix F with F Fᵀ = covariance."""
        eigenvalues, eigenvectors = torch.linalg.eigh(self.covariance)
        is_nonzero = eigenvalues > eigenvalues[-1] * len(eigenvalues) * torch.finfo(eigenvalues.dtype).eps
        return eigenvectors[:, is_nonzero] * eigenvalues[is_nonzero].sqrt()


def compute_frechet_distance(real: Gaussian, fake: Gaussian) -> float:
    """|μ₁ − μ₂|² + tr(Σ₁ + Σ₂ − 2 √(Σ₁Σ₂)) (Heusel et al., 2017)."""
    # Fᵀ Σ₂ F has the eigenvalues of Σ₁Σ₂ but is symmetric, so they are real and eigvalsh applies.
    roots = torch.linalg.eigvalsh(real.factor.T @ fake.covariance @ real.factor).clamp(min=0).sqrt()
    trace_term = real.covariance.trace() + fake.covariance.trace() - 2 * roots.sum()
    return ((real.mean - fake.mean).square().sum() + trace_term).clamp(min=0).item()


@dataclass(frozen=True)
class LabeledFeatures:
    features: Tensor  # [n, d]
    labels: Tensor  # [n], indices into `classes`
    classes: list[str]

    def group_rows(self) -> dict[str, Tensor]:
        """Return the row indices of each class."""
        counts = self.labels.bincount(minlength=len(self.classes)).tolist()
        return dict(zip(self.classes, self.labels.argsort(stable=True).split(counts), strict=True))


def compute_intra_class_distance(real: LabeledFeatures, fake: LabeledFeatures) -> dict[str, Any]:
    """The Fréchet distance for each class name, and their mean (Miyato and Koyama, 2018).

    A class with fewer than `MIN_CLASS_IMAGES` in either set has the distance None, and is not in the mean.
    """
    real_groups, fake_groups = real.group_rows(), fake.group_rows()
    per_class: dict[str, dict[str, Any]] = {}
    for name in real_groups | fake_groups:
        real_rows, fake_rows = (groups.get(name, real.labels[:0]) for groups in (real_groups, fake_groups))
        per_class[name] = {"fid": None, "samples": len(fake_rows), "real_samples": len(real_rows)}
        if min(len(real_rows), len(fake_rows)) >= MIN_CLASS_IMAGES:
            per_class[name]["fid"] = _compute_low_rank_distance(
                real.features[real_rows], fake.features[fake_rows]
            )
    if not (distances := [entry["fid"] for entry in per_class.values() if entry["fid"] is not None]):
        raise UserError(
            f"intra_fid needs a class with at least {MIN_CLASS_IMAGES} samples and {MIN_CLASS_IMAGES} real "
            "images, and there is none. Evaluate more images."
        )
    return {"intra_fid": statistics.fmean(distances), "per_class": per_class}


def _compute_low_rank_distance(real: Tensor, fake: Tensor) -> float:
    """`compute_frechet_distance` for two sets of features, in matrices no larger than the sets' ranks."""

    def factorize(features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean, and a [min(n, d), d] matrix F with Fᵀ F = covariance."""
        mean = features.mean(0)
        factor = (features - mean) / (len(features) - 1) ** 0.5
        return mean, torch.linalg.qr(factor, mode="r").R if len(factor) > len(mean) else factor

    (real_mean, real_factor), (fake_mean, fake_factor) = factorize(real.double()), factorize(fake.double())
    shorter, longer = sorted([real_factor, fake_factor], key=len)
    cross = shorter @ longer.T  # its singular values are the eigenvalues of √(Σ₁Σ₂)
    roots = torch.linalg.eigvalsh(cross @ cross.T).clamp(min=0).sqrt()
    trace_term = real_factor.square().sum() + fake_factor.square().sum() - 2 * roots.sum()
    return ((real_mean - fake_mean).square().sum() + trace_term).clamp(min=0).item()


def compute_kernel_distance(real: Tensor, fake: Tensor) -> dict[str, float]:
    """The unbiased MMD² under a cubic kernel, over random subsets (Bińkowski et al., 2018)."""
    subset_size = min(KID_SUBSET_SIZE, len(real), len(fake))
    generator = torch.Generator().manual_seed(0)

    def sample_subset(features: Tensor) -> Tensor:
        return features[torch.randperm(len(features), generator=generator)[:subset_size]].double()

    def compute_kernel(x: Tensor, y: Tensor) -> Tensor:
        return (x @ y.T / x.shape[1] + 1) ** 3

    def compute_mmd(x: Tensor, y: Tensor) -> Tensor:
        within = (compute_kernel(x, x) + compute_kernel(y, y)).fill_diagonal_(0).sum() / (
            subset_size * (subset_size - 1)
        )
        return within - 2 * compute_kernel(x, y).mean()

    estimates = torch.stack(
        [compute_mmd(sample_subset(real), sample_subset(fake)) for _ in range(KID_SUBSETS)]
    )
    return {"kid": estimates.mean().item(), "kid_std": estimates.std(correction=0).item()}


def compute_inception_score(logits: Tensor) -> dict[str, float]:
    """exp E KL(p(y|x) ‖ p(y)), over splits (Salimans et al., 2016)."""

    def score_split(split: Tensor) -> Tensor:
        probabilities = split.double().softmax(dim=1)
        return (
            torch.special.entr(probabilities.mean(0)).sum() - torch.special.entr(probabilities).sum(1).mean()
        ).exp()

    # Shuffled, because image directories are often sorted by class.
    order = torch.randperm(len(logits), generator=torch.Generator().manual_seed(0))
    scores = torch.stack([score_split(split) for split in logits[order].chunk(IS_SPLITS)])
    return {"is": scores.mean().item(), "is_std": scores.std().item()}


def compute_precision_recall(real: Tensor, fake: Tensor) -> dict[str, float]:
    """The fraction of each set within the other's nearest-neighbour balls (Kynkäänniemi et al., 2019)."""
    real_radii, fake_radii = _compute_radii(real), _compute_radii(fake)
    is_fake_covered = torch.zeros_like(fake_radii, dtype=torch.bool)
    is_real_covered = torch.zeros_like(real_radii, dtype=torch.bool)
    for rows in _split_tiles(real):
        for columns in _split_tiles(fake):
            distances = _compute_distances(real[rows], fake[columns])
            is_fake_covered[columns] |= (distances <= real_radii[rows, None]).any(dim=0)
            is_real_covered[rows] |= (distances <= fake_radii[columns]).any(dim=1)
    return {
        "precision": is_fake_covered.double().mean().item(),
        "recall": is_real_covered.double().mean().item(),
    }


def _compute_radii(points: Tensor) -> Tensor:
    """Each point's distance to its k-th neighbour. Its nearest point is itself."""
    nearest = points.new_full((len(points), NEIGHBOUR_COUNT + 1), torch.inf, dtype=torch.float64)
    for rows in _split_tiles(points):
        for columns in _split_tiles(points):
            candidates = torch.cat([nearest[rows], _compute_distances(points[rows], points[columns])], dim=1)
            nearest[rows] = candidates.topk(NEIGHBOUR_COUNT + 1, largest=False).values
    return nearest[:, -1]


def _split_tiles(points: Tensor) -> list[slice]:
    return [slice(start, start + TILE_SIZE) for start in range(0, len(points), TILE_SIZE)]


def _compute_distances(x: Tensor, y: Tensor) -> Tensor:
    return torch.cdist(x.double(), y.double())
