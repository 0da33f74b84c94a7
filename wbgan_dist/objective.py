"""The training objective. Equation numbers are the paper's.

    W = mean D(real) - mean D(fake)
    Eq. 7, critic:    -min(W, bound) + penalty_weight × penalty
    Eq. 9, generator: -mean D(fake) + generator_weight × distance

`real` and `fake` are the critic's scores of the global batch. `bounds.py` estimates the unscaled bound.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import relu, softplus

from wbgan_dist.bounds import Bound, compute_score_differences
from wbgan_dist.config.schema import LossConfig

AdversarialLoss = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # (real, fake) -> (critic, generator)
Critic = Callable[[Tensor], Tensor]  # images [n, C, H, W] -> scores [n], or [n, outputs]
ImageBatches = dict[str, Tensor]  # with the keys "real" and "fake"
Augment = Callable[[ImageBatches], ImageBatches]

DRIFT_WEIGHT = 0.4  # of the squared mean score, under a smooth bound
TOKEN_BOUND = 2.0  # the feature critic's bound on D(real) - D(fake), per token
FEATURE_GRADIENT_RATIO = 1.0  # feature critic's gradient norm / pixel critic's, with respect to the fakes


class CriticTerms(NamedTuple):
    """The field names are keys of metrics.jsonl and of checkpoints. A term that was not computed is None."""

    bound: Tensor | None
    wasserstein: Tensor
    penalty: Tensor | None
    clipped: Tensor
    critic_loss: Tensor
    real_score: Tensor
    fake_score: Tensor
    penalty_weight: Tensor | None
    feature_gap: Tensor | None = None  # the feature critic's W


class FeatureCriticTerms(NamedTuple):
    feature_gap: Tensor


class GeneratorTerms(NamedTuple):
    sinkhorn: Tensor | None
    generator_loss: Tensor


def compute_critic_terms(
    config: LossConfig,
    adversarial_loss: AdversarialLoss,
    real: Tensor,
    fake: Tensor,
    bound: Bound | None,
    bound_scale: Tensor,
    penalties: Tensor | None,
    penalty_weight: Tensor,
) -> CriticTerms:
    """Eq. 7. `penalties` has one value per image, and is None on the steps that a lazy penalty skips."""
    if bound is None:
        loss, clipped = adversarial_loss(real, fake)[0], real.new_zeros(())
    else:
        limit = bound_scale.to(bound.limit.dtype) * bound.limit.detach()
        bound = bound._replace(limit=limit.clamp(min=config.bound_floor))
        bounded_w, clipped = apply_bound(real, fake, bound)
        loss = -bounded_w
        if bound.smooth:  # differences of scores leave their mean free to drift
            loss = loss + DRIFT_WEIGHT * ((real.mean() + fake.mean()) / 2).square()
    penalty = None if penalties is None else penalty_weight.to(loss.dtype) * penalties.mean()
    return CriticTerms(
        bound=None if bound is None else bound.mean(),
        wasserstein=real.mean() - fake.mean(),
        penalty=penalty,
        clipped=clipped,
        critic_loss=loss if penalty is None else loss + config.penalty_every * penalty,
        real_score=real.mean(),
        fake_score=fake.mean(),
        penalty_weight=None if penalty is None else penalty_weight.to(loss.dtype, copy=True),
    )


def apply_bound(real: Tensor, fake: Tensor, bound: Bound) -> tuple[Tensor, Tensor]:
    """Return min(W, bound) and the clipped fraction. With a plan, the minimum is taken per pair."""
    gaps, pair_weights = compute_score_differences(real, fake, bound.plan)
    clipped = gaps > bound.limit
    if bound.smooth:
        bounded = bound.limit - softplus(bound.limit - gaps)
    else:
        bounded = torch.where(clipped, bound.limit, gaps)
    return (pair_weights * bounded).sum(), (pair_weights * clipped).sum()


def compute_generator_adversarial_loss(
    adversarial_loss: AdversarialLoss, real: Tensor, fake: Tensor, smooth_bound: Bound | None
) -> Tensor:
    """The first term of Eq. 9. Under a smooth bound, a pair's loss vanishes as D(fake) exceeds D(real)."""
    if smooth_bound is None:
        return adversarial_loss(real, fake)[1]
    gaps, pair_weights = compute_score_differences(real, fake, smooth_bound.plan)
    return (pair_weights * softplus(gaps)).sum()


def compute_generator_terms(
    config: LossConfig, adversarial_term: Tensor, distance: Tensor | None
) -> GeneratorTerms:
    """Eq. 9. `distance` is None if `loss.generator_weight` is 0."""
    transport_term = 0 if distance is None else config.generator_weight * distance
    return GeneratorTerms(sinkhorn=distance, generator_loss=adversarial_term + transport_term)


def compute_feature_critic_loss(real: Tensor, fake: Tensor) -> Tensor:
    """Eq. 7 on token scores [n, tokens], with no penalty and with `TOKEN_BOUND` on each token pair."""
    return -(real - fake).clamp(max=TOKEN_BOUND).mean()


def wasserstein_loss(real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
    return fake.mean() - real.mean(), -fake.mean()


def hinge_loss(real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
    return (relu(1 - real) + relu(1 + fake)).mean(), -fake.mean()


def nonsaturating_loss(real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
    return (softplus(-real) + softplus(fake)).mean(), softplus(-fake).mean()


def relativistic_loss(real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
    """RpGAN, as in R3GAN: `real[i]` is paired with `fake[i]`."""
    return softplus(fake - real).mean(), softplus(real - fake).mean()


ADVERSARIAL_LOSSES: dict[str, AdversarialLoss] = {
    "wasserstein": wasserstein_loss,
    "hinge": hinge_loss,
    "nonsaturating": nonsaturating_loss,
    "relativistic": relativistic_loss,
}
GENERATOR_IGNORES_REALS = (wasserstein_loss, hinge_loss, nonsaturating_loss)


@dataclass(frozen=True)
class Penalty:
    """A gradient penalty: the sum of `function(‖∇D(x)‖²)` over the image batches x that `inputs` names."""

    inputs: tuple[str, ...] = ()  # of "real", "fake" and "interpolated"
    function: Callable[[Tensor], Tensor] = lambda squared_norm: squared_norm
    default_weight: float = 1.0
    through_augmentation: bool = False  # differentiate with respect to the images before augmentation

    def __call__(self, critic: Critic, augment: Augment, images: ImageBatches, mix: Tensor) -> Tensor:
        """Return a row for each image pair: the real's scores, the fake's, and the unweighted penalty."""
        images = images if self.through_augmentation else augment(images)
        if "interpolated" in self.inputs:
            images = images | {"interpolated": images["real"].lerp(images["fake"], mix.view(-1, 1, 1, 1))}
        leaves = {name: images[name].detach().requires_grad_() for name in self.inputs}
        images = augment(images | leaves) if self.through_augmentation else images | leaves
        scores: dict[str, Tensor] = {}
        for names in (self.inputs, [name for name in images if name not in self.inputs]):
            if names:  # one forward pass for the penalized batches, and one for the others
                chunks = critic(torch.cat([images[name] for name in names])).chunk(len(names))
                scores.update(zip(names, chunks, strict=True))
        outputs = [scores[name] for name in self.inputs]
        squared_norms = _compute_squared_gradient_norms(outputs, list(leaves.values())) if leaves else []
        penalty = sum(map(self.function, squared_norms), torch.zeros_like(mix))
        return torch.column_stack([scores["real"], scores["fake"], penalty])


PENALTIES = {
    # The clamp avoids 0 / 0 in the square root's derivative where the critic is constant.
    "gp": Penalty(("interpolated",), lambda x: (x.clamp(min=1e-24).sqrt() - 1).square(), default_weight=10),
    "gpreal": Penalty(("real",), default_weight=10),  # zero-centred, at the augmented reals
    "div": Penalty(("real", "fake"), lambda x: x.pow(3)),  # k ‖∇D‖^p with k = 2 and p = 6
    "r1": Penalty(("real",), through_augmentation=True),
    "r12": Penalty(("real", "fake"), through_augmentation=True),
    "none": Penalty(),
}


def get_penalty_weight(config: LossConfig) -> float:
    """Return the penalty weight of Eq. 7 at step 0. A plug-in penalty's default is 1."""
    return config.penalty_weight or PENALTIES.get(config.penalty, Penalty()).default_weight


def score_and_slope(critic: Critic, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return D(x) and ‖∇D(x)‖² for each x in `images`. This is public, for plug-in penalties."""
    images = images.detach().requires_grad_()
    scores = critic(images)
    return scores, _compute_squared_gradient_norms([scores], [images])[0]


def _compute_squared_gradient_norms(scores: list[Tensor], images: list[Tensor]) -> list[Tensor]:
    gradients = torch.autograd.grad([batch.sum() for batch in scores], images, create_graph=True)
    return [gradient.square().sum((1, 2, 3)) for gradient in gradients]
