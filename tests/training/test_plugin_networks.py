"""Plug-in networks with noise inputs, batch statistics and several outputs."""

import pytest
import scipy.stats
import torch
from cases import (
    compute_gradients,
    compute_relative_error,
    make_small_config,
    make_test_batch,
    make_training_step,
)
from own_variants import noisy
from torch.nn.functional import softplus

from wbgan_dist.config.schema import ModelConfig
from wbgan_dist.models import validate_networks
from wbgan_dist.models.noise import make_noise
from wbgan_dist.system.errors import UserError


def test_noise_is_normal_and_uncorrelated_across_images_inputs_and_positions():
    latents = torch.randn(8, 128, generator=torch.Generator().manual_seed(0))
    noise = torch.cat([make_noise(latents, (128, 128), index) for index in (0, 1)])
    assert scipy.stats.kstest(noise.flatten(), "norm").pvalue > 0.01
    shifted = torch.cat([noise, noise.roll(1, 1), noise.roll(1, 2)]).flatten(1)
    assert (torch.corrcoef(shifted) - torch.eye(len(shifted))).abs().max() < 0.04


def test_noise_is_independent_of_batch_truncation_and_precision():
    latents = torch.randn(8, 128, generator=torch.Generator().manual_seed(0))
    assert torch.equal(make_noise(0.7 * latents[3:5], (4, 4)), make_noise(latents, (4, 4))[3:5])
    assert torch.equal(make_noise(latents.bfloat16(), (64, 64)), make_noise(latents, (64, 64)).bfloat16())


@pytest.mark.parametrize("traced", [False, True])
def test_critic_gradient_averages_outputs_and_separates_real_and_fake_statistics(traced):
    config = make_small_config("model.arch=own_variants:noisy loss.bound=soft-pairs loss.penalty=none")
    training_step = make_training_step(config, traced)
    generator, critic = training_step.generator.module, training_step.critic.module
    inputs = make_test_batch(config, generator.latents).get_update_inputs(0, config.data.flip, torch.float64)
    real_scores = critic(inputs.real.double() / 127.5 - 1, inputs.labels)
    fake_scores = critic(generator(inputs.noise.latents, inputs.labels), inputs.labels)
    drift = torch.cat([real_scores, fake_scores]).mean(0).square().mean()
    loss = softplus(1 - real_scores[:, None] + fake_scores).mean() + 0.4 * drift
    expected = torch.cat([x.flatten() for x in torch.autograd.grad(loss, list(critic.parameters()))])
    assert real_scores.shape == (8, 2)
    assert compute_relative_error(compute_gradients(training_step)[0].gradient, expected) < 1e-9


def test_too_many_critic_outputs_are_rejected():
    with pytest.raises(UserError, match="2 to 16 scores"):
        validate_networks(*noisy(32, 4, 1, output_count=17), ModelConfig(resolution=32))
