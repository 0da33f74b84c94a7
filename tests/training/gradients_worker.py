"""Save the rank-averaged gradients and the trained weights of every case, at the launcher's world size."""

import sys
from itertools import product

import torch
from cases import (
    PAIRS_OVERRIDES,
    RESNET_OVERRIDES,
    SCHEDULED_OVERRIDES,
    SHALLOW_OVERRIDES,
    compute_gradients,
    make_small_config,
    make_test_batch,
    make_training_step,
    stack_terms,
    train_and_get_weights,
)

from wbgan_dist.distributed.collectives import all_reduce_mean
from wbgan_dist.distributed.context import get_distributed_context

BOUND_OVERRIDES = ["loss.bound=none", "loss.bound=0.01", "loss.bound=sinkhorn", "sinkhorn.cost=normalized"]
GRADIENT_CASES = [
    f"model.arch={arch} loss.penalty={penalty} {bound}"
    for arch, penalty, bound in product(["dcgan", "biggan"], ["gp", "gpreal", "div"], BOUND_OVERRIDES)
] + [
    "loss.bound=exact",
    "loss.bound=debiased",
    "loss.bound=debiased sinkhorn.group_size=4 train.accumulate=2",
    "loss.bound=own_variants:mean_gap loss.generator_weight=0.5",
    "model.arch=biggan model.conditional=true train.augment=color,translation,cutout train.accumulate=2",
    "loss.bound=sinkhorn traced",
    f"{PAIRS_OVERRIDES} sinkhorn.group_size=4 train.accumulate=2",
    f"{PAIRS_OVERRIDES} loss.bound=all-pairs model.arch=r3gan model.width=8 model.conditional=true",
    "loss.adversarial=relativistic loss.penalty=r12 train.augment=color,translation train.accumulate=2",
    "loss.adversarial=own_variants:average_relativistic loss.penalty=own_variants:gpfake train.accumulate=2",
    "sinkhorn.features=timm:test_resnet.r160_in1k@32 sinkhorn.weights={weights} sinkhorn.group_size=4",
    RESNET_OVERRIDES + " {feature_critic}",
    "model.arch=own_variants:noisy loss.bound=soft-pairs loss.penalty=r12",
]
NEAR_BOUND_CASES = [
    f"{side} train.accumulate={count}" for side in ("w_above_bound", "w_below_bound") for count in (1, 2)
]
TRAINING_CASES = [
    f"{SCHEDULED_OVERRIDES} train.accumulate=2",
    f"{SHALLOW_OVERRIDES} train.accumulate=2",
    f"{SCHEDULED_OVERRIDES} train.critic_steps=2",
    RESNET_OVERRIDES + " {feature_critic} train.accumulate=2",
]


def make_config(settings):
    return make_small_config(settings.format(weights=sys.argv[2], feature_critic=sys.argv[3]))


def compute_results(settings, context):
    config = make_config(settings.removesuffix("traced"))
    training_step = make_training_step(config, traced=settings.endswith("traced"))
    batch = make_test_batch(config, training_step.latent_dim, step=1, rows=context.get_local_range(8))
    critic, generator = compute_gradients(training_step, batch)
    return {
        "critic": all_reduce_mean(critic.gradient),
        "generator": all_reduce_mean(generator.gradient),
        "terms": torch.cat([stack_terms(critic), stack_terms(generator)]),
        "critic_terms": critic.terms._asdict(),
    }


def compute_near_bound_results(case, context):
    """Use a constant bound so close to the global W that the ranks' local values lie on both sides of it."""
    side, settings = case.split()
    for seed in range(20):  # a bound must be positive, and an untrained critic's W has either sign
        w = compute_results(f"{settings} seed={seed}", context)["critic_terms"]["wasserstein"].item()
        if w > 0:
            break
    bound = w * (0.999 if side == "w_above_bound" else 1.001)
    return compute_results(f"{settings} seed={seed} loss.bound={bound}", context)


if __name__ == "__main__":
    context = get_distributed_context()
    results = {case: compute_results(case, context) for case in GRADIENT_CASES}
    results |= {case: compute_near_bound_results(case, context) for case in NEAR_BOUND_CASES}
    for case in TRAINING_CASES:
        results[case] = train_and_get_weights(
            make_training_step(make_config(case)), 6, context.get_local_range(8)
        )
    if context.is_main:
        torch.save(results, sys.argv[1])
