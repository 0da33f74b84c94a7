"""Pair bounds, the penalty weight controller, the feature transport term, and loss plug-ins."""

import itertools

import numpy as np
import ot
import pytest
import torch
from cases import (
    CPU,
    PAIRS_OVERRIDES,
    compute_gradients,
    compute_relative_error,
    make_small_config,
    make_test_batch,
    make_training_step,
    train_and_get_weights,
)
from own_variants import mlp

from wbgan_dist import bounded_pair_loss, sinkhorn_distance
from wbgan_dist.objective import score_and_slope
from wbgan_dist.sinkhorn.distances import Transport
from wbgan_dist.step.features import _pool_to_grid
from wbgan_dist.step.schedule import PenaltyWeightController
from wbgan_dist.system.errors import UserError


@pytest.fixture
def batch():
    torch.manual_seed(0)
    real, fake = 2 * torch.rand(2, 16, 3, 4, 4, dtype=torch.float64) - 1
    return real, fake, *torch.randn(2, 16, dtype=torch.float64, requires_grad=True)


def test_pair_loss_matches_pot(batch):
    real, fake, real_scores, fake_scores = batch
    cost = torch.cdist(real.flatten(1), fake.flatten(1))
    uniform = torch.full((16,), 1 / 16, dtype=torch.float64)
    plan = ot.sinkhorn(uniform, uniform, cost, 0.01 * cost.mean(), method="sinkhorn_log", warn=False)
    expected = -(plan * torch.minimum(real_scores[:, None] - fake_scores, 0.5 * cost / cost.mean())).sum()
    assert bounded_pair_loss(real_scores, fake_scores, real, fake, 0.5).item() == pytest.approx(
        expected.item(), 5e-3
    )


def test_all_pairs_loss_equals_relativistic_hinge(batch):
    *_, real_scores, fake_scores = batch
    expected = sum(max(0, 2 - (y - x)) for y in real_scores.tolist() for x in fake_scores.tolist()) / 256 - 2
    assert bounded_pair_loss(real_scores[:, None], fake_scores[:, None], margin=2).item() == pytest.approx(
        expected
    )


def compute_results(settings):
    """Return the critic's and the generator's `GradientResult` at the initial weights."""
    return compute_gradients(make_training_step(make_small_config(settings)))


def test_unclipped_pair_gradient_equals_unbounded_gradient():
    unclipped, _ = compute_results(f"{PAIRS_OVERRIDES} loss.bound_scale=1e3")
    unbounded, _ = compute_results(f"{PAIRS_OVERRIDES} loss.bound=none")
    assert unclipped.terms.clipped == 0
    # The tolerance is the error of the plan's marginals.
    assert compute_relative_error(unclipped.gradient, unbounded.gradient) < 1e-2


def test_fully_clipped_pair_loss_equals_scaled_sinkhorn_distance(batch):
    real, fake, real_scores, fake_scores = batch
    loss = bounded_pair_loss(real_scores + 100, fake_scores, real, fake, margin=3)
    scale = 3 / torch.cdist(real.flatten(1), fake.flatten(1)).mean()
    torch.testing.assert_close(-loss, scale * sinkhorn_distance(fake, real))
    assert not torch.autograd.grad(loss, real_scores)[0].any()


def test_pair_loss_rejects_mismatched_arguments(batch):
    real, fake, real_scores, fake_scores = batch
    for arguments, message in [
        ((real_scores, fake_scores[:8]), r"equal length.*'fake_scores': \(8,\)"),
        ((real_scores, fake_scores, real), "passed together, got only real"),
        ((real_scores, fake_scores, real[:8], fake[:8]), r"equal length.*'real': \(8, 3, 4, 4\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            bounded_pair_loss(*arguments)


@pytest.mark.parametrize("initial_weight", [1e-3, 1e3])
def test_controller_converges_to_clip_target(initial_weight):
    controller = PenaltyWeightController(0.2, initial_weight, CPU)
    for _ in range(1500):
        controller.update(1 / (1 + 8 * controller.weight))
    assert controller.weight.item() == pytest.approx(0.5, rel=0.05)


@pytest.mark.parametrize(("clipped", "limit"), [(0, 1e-4), (1, 1e4)])
def test_controller_clamps_penalty_weight(clipped, limit):
    controller = PenaltyWeightController(0.2, 1, CPU)
    for _ in range(2000):
        controller.update(torch.tensor(clipped))
    assert controller.weight == limit


@pytest.mark.parametrize("bound", ["pairs", "all-pairs"])
def test_conditional_generator_learns_two_classes(bound):
    training_step = make_training_step(
        make_small_config(
            f"model.arch=r3gan model.conditional=true loss.bound={bound} loss.penalty=r1 "
            "train.precision=fp32 train.lr=2e-3 train.betas=0,0.9 train.batch_size=4"
        )
    )
    labels = torch.tensor([0, 1, 0, 1])
    real = (40 + 170 * labels).byte().view(1, 4, 1, 1, 1).expand(-1, -1, 32, 32, 3)
    for step in range(80):
        training_step.step(
            make_test_batch(training_step.config, training_step.latent_dim, step)._replace(
                real=real, labels=labels[None]
            )
        )
    torch.manual_seed(0)
    generator, z, labels = (
        training_step.generator,
        torch.randn(200, training_step.latent_dim),
        labels.repeat(50),
    )
    brightness = generator(generator.normalize(generator.flat_state)[0], z, labels).mean((1, 2, 3))
    assert brightness[labels == 0].quantile(0.75) < -0.2 < 0.2 < brightness[labels == 1].quantile(0.25)


def test_feature_distance_matches_pot():
    torch.manual_seed(0)
    fake, real = torch.randn(2, 12, 3, 5, dtype=torch.float64)
    fake.requires_grad_()
    uniform, values = torch.full((12,), 1 / 12, dtype=torch.float64), []
    for x, y in zip(fake.unbind(1), real.unbind(1), strict=True):
        fake_to_real, fake_to_fake = torch.cdist(x, y), torch.cdist(x, x.detach())
        scale, fake_to_fake = fake_to_real.mean().detach(), fake_to_fake + 1e3 * torch.eye(12)
        plans = [ot.sinkhorn(uniform, uniform, c.detach(), 0.1 * scale) for c in (fake_to_real, fake_to_fake)]
        values.append(((plans[0] * fake_to_real).sum() - (plans[1] * fake_to_fake).sum()) / scale)
    expected, actual = sum(values) / 3, Transport(epsilon=0.1).compute_feature_distance(fake, real)
    assert actual.item() == pytest.approx(expected.item(), abs=1e-4)
    assert (
        compute_relative_error(*(torch.autograd.grad(value, fake)[0] for value in (actual, expected))) < 1e-3
    )


class ImageParameterGenerator(torch.nn.Module):
    """Its parameter is a batch of 8 images, so the weight gradient equals the image gradient."""

    latents = 1

    def __init__(self, resolution):
        super().__init__()
        self.images = torch.nn.Parameter(torch.rand(8, 3, resolution, resolution))

    def forward(self, z, labels):
        return self.images if len(z) == 8 else self.images[:1].expand(len(z), -1, -1, -1)


def build_image_parameter_networks(resolution, width, classes):
    return ImageParameterGenerator(resolution), mlp(resolution, width, classes)[1]


def test_feature_gradient_norm_is_generator_weight_times_adversarial_norm(feature_weights):
    settings = "loss.bound=none model.arch=test_losses:build_image_parameter_networks"
    features = f"sinkhorn.features=timm:test_resnet.r160_in1k sinkhorn.weights={feature_weights}"
    adversarial = compute_results(settings)[1].gradient
    total = compute_results(f"{settings} {features} loss.generator_weight=3")[1].gradient
    assert (total - adversarial).norm() == pytest.approx(3 * adversarial.norm())


def test_unknown_or_mismatched_feature_network_is_rejected(feature_weights):
    with pytest.raises(UserError, match="no pretrained model named 'resnet81'"):
        make_training_step(make_small_config("sinkhorn.features=timm:resnet81"))
    with pytest.raises(UserError, match="weights do not match"):
        make_training_step(
            make_small_config(f"sinkhorn.features=timm:resnet18.a1_in1k sinkhorn.weights={feature_weights}")
        )


CALL_COUNTER = itertools.count()


def stateful_penalty(critic, real, fake, mix):
    scores, squared_norms = score_and_slope(critic, torch.cat([real, fake]))
    return scores, (next(CALL_COUNTER) > 1000) * squared_norms.mean()


def max_penalty(critic, real, fake, mix):
    scores, squared_norms = score_and_slope(critic, torch.cat([real, fake]))
    return scores, squared_norms.max()


def stateful_bound(fake, real, calls=[]):  # noqa: B006
    calls.append(None)
    return fake.new_ones(())


class AnnealedLoss:
    scale = 1.0

    def __call__(self, real, fake):
        self.scale *= 1 - 1e-9
        return self.scale * (fake - real).mean(), -fake.mean()


annealed_loss = AnnealedLoss()


def random_loss(real, fake):
    return (fake - real).mean() + np.random.default_rng().random(), -fake.mean()


def unreduced_loss(real, fake):
    return fake - real, -fake


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (
            "loss.penalty=test_losses:stateful_penalty",
            "changes test_losses.CALL_COUNTER.*schedule.penalty_weight",
        ),
        ("loss.penalty=test_losses:max_penalty", "not a mean over images"),
        ("loss.bound=test_losses:stateful_bound", "changes .*calls from call to call"),
        ("loss.adversarial=test_losses:annealed_loss", "changes .*scale from call to call"),
        ("loss.penalty=test_losses:random_loss", r"function of \(critic, real, fake, mix\)"),
        ("model.arch=test_losses:random_loss", r"function of \(resolution, width, classes\)"),
        ("loss.adversarial=test_losses:random_loss", "changes its result"),
        ("loss.adversarial=test_losses:unreduced_loss", r"shapes \[\(\), \(\)\], got \[\(4,\), \(4,\)\]"),
    ],
)
def test_invalid_loss_plugin_is_rejected(setting, message):
    with pytest.raises(UserError, match=message):
        make_training_step(make_small_config(setting))


def test_penalty_weight_multiplies_plugin_penalty():
    default, doubled = (
        make_training_step(make_small_config(f"loss.penalty=own_variants:gpfake {override}"))
        for override in ("", "loss.penalty_weight=2")
    )
    assert compute_gradients(doubled)[0].terms.penalty == 2 * compute_gradients(default)[0].terms.penalty > 0
    assert not torch.equal(train_and_get_weights(default, 1), train_and_get_weights(doubled, 1))


@pytest.mark.parametrize("height, width", [(8, 8), (7, 10), (2, 3)])
def test_grid_pooling_matches_adaptive_average_pooling(height, width):
    x = torch.randn(2, 3, height, width, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(_pool_to_grid(x, 4), torch.nn.functional.adaptive_avg_pool2d(x, 4))
