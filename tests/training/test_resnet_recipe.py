"""The recommended recipe: residual networks, the smooth bound, the feature critic and the schedules."""

import math

import pytest
import timm
import torch
import torch.nn.functional as F
from cases import (
    CPU,
    RESNET_OVERRIDES,
    compute_gradients,
    compute_relative_error,
    make_small_config,
    make_test_batch,
    make_training_step,
    train_and_get_weights,
)
from commands import invoke_cli, train_demo

from wbgan_dist.checkpoint.serialization import get_checkpoint_directory, read_checkpoint
from wbgan_dist.config.schema import ModelConfig
from wbgan_dist.models import build_networks
from wbgan_dist.models.resnet import OutputConv, StemConv
from wbgan_dist.models.whitening import whiten
from wbgan_dist.step import augment
from wbgan_dist.step.features import PatchProjection
from wbgan_dist.step.reference import ReferenceTrainer
from wbgan_dist.step.schedule import RunExtent, compute_schedule
from wbgan_dist.system.errors import UserError


@pytest.mark.parametrize("resolution", [16, "48x32", 128])
@pytest.mark.parametrize(("channels", "num_classes"), [(1, 0), (3, 5), (4, 2)])
def test_outputs_have_unit_scale_for_any_shape(resolution, channels, num_classes):
    model = ModelConfig(arch="resnet", resolution=resolution, channels=channels, width=16)
    generator, critic = build_networks(model, num_classes)
    torch.manual_seed(0)
    labels = torch.arange(8) % max(num_classes, 1)
    images = generator(torch.randn(8, generator.latents), labels)
    assert images.shape == (8, channels, model.shape.height, model.shape.width)
    assert 0.1 < images.std() < 1
    assert 0.01 < critic(images, labels).std() < 3


@pytest.mark.parametrize("layer", [StemConv(12, 8, 3), OutputConv(6, 3, 1)])
def test_padded_convolution_matches_the_reference(layer):
    torch.manual_seed(0)
    if layer.bias is not None:
        layer.bias.data.normal_()
    x = torch.randn(2, layer.in_channels, 6, 4)
    torch.testing.assert_close(layer.convolve_padded(x), layer.reference_forward(x))


@pytest.mark.parametrize("has_feature_critic", [False, True])
def test_training_matches_the_reference_trainer(feature_critic, has_feature_critic):
    config = make_small_config(f"{RESNET_OVERRIDES} {feature_critic if has_feature_critic else ''}")
    training_step, reference = make_training_step(config), ReferenceTrainer(config, 3, CPU, torch.float64)
    train_and_get_weights(training_step, steps=3)
    for step in range(3):
        reference.step(make_test_batch(config, reference.latent_dim, step))
    for actual, expected in [
        (training_step.generator, reference.generator),
        (training_step.critic, reference.critic),
    ]:
        expected_weights = torch.cat([weight.detach().flatten() for weight in expected.parameters()])
        assert compute_relative_error(actual.flat_state.weights, expected_weights) < 1e-8


def test_filters_keep_unit_norm_and_move_by_the_learning_rate():
    training_step = make_training_step(make_small_config(RESNET_OVERRIDES))
    weight = training_step.generator.state_dict()["blocks.0.conv2.weight"]
    initial = weight.clone()
    train_and_get_weights(training_step, steps=1)
    assert (weight - initial).square().mean().sqrt().item() == pytest.approx(0.05, rel=0.3)
    torch.testing.assert_close(weight.square().mean((1, 2, 3)), torch.ones(len(weight), dtype=weight.dtype))


def test_accumulation_and_tracing_do_not_change_training(feature_critic):
    settings = f"{RESNET_OVERRIDES} {feature_critic}"
    expected = train_and_get_weights(make_training_step(make_small_config(settings)), steps=2)
    accumulated = make_training_step(make_small_config(f"{settings} train.accumulate=2"))
    traced = make_training_step(make_small_config(settings), traced=True)
    assert compute_relative_error(train_and_get_weights(accumulated, steps=2), expected) < 1e-9
    assert compute_relative_error(train_and_get_weights(traced, steps=2), expected) < 1e-9


def test_feature_critic_changes_only_the_generator_gradient(feature_critic):
    (critic, generator), (critic_with_heads, generator_with_heads) = (
        compute_gradients(make_training_step(make_small_config(f"{RESNET_OVERRIDES} {settings}")))
        for settings in ("", feature_critic)
    )
    assert torch.equal(critic.gradient, critic_with_heads.gradient)
    assert compute_relative_error(generator_with_heads.gradient, generator.gradient) > 0.05


def test_feature_heads_learn_to_score_reals_above_fakes(feature_critic):
    training_step = make_training_step(
        make_small_config(
            f"{RESNET_OVERRIDES} {feature_critic} train.generator_lr=1e-9 train.augment_probability=0"
        )
    )
    inputs = make_test_batch(training_step.config, training_step.latent_dim).get_update_inputs(
        0, False, training_step.dtype
    )
    initial_gap = training_step.compute_feature_critic_gradient(inputs).terms.feature_gap
    train_and_get_weights(training_step, steps=8)
    assert training_step.compute_feature_critic_gradient(inputs).terms.feature_gap > initial_gap + 0.1


def test_feature_critic_rejects_a_convolutional_network(feature_weights):
    settings = (
        f"model.feature_critic=timm:test_resnet.r160_in1k train.feature_critic_weights={feature_weights}"
    )
    with pytest.raises(UserError, match="is not a vision transformer"):
        make_training_step(make_small_config(settings))


def test_patch_projection_matches_the_convolution():
    torch.manual_seed(0)
    conv, images = timm.layers.PatchEmbed(patch_size=14, embed_dim=8).proj, torch.randn(2, 3, 30, 44)
    torch.testing.assert_close(PatchProjection(conv)(images), conv(images))


def test_scale_matches_grid_sample():
    torch.manual_seed(0)
    images, uniform = torch.randn(5, 3, 16, 24, dtype=torch.float64), torch.rand(5, 4, dtype=torch.float64)
    zoom, aspect, row_shift, column_shift = (2 * uniform - 1).T
    theta = torch.zeros(5, 2, 3, dtype=torch.float64)
    theta[:, 0, 0], theta[:, 1, 1] = (0.25 * zoom - 0.12 * aspect).exp(), (0.25 * zoom + 0.12 * aspect).exp()
    theta[:, 0, 2], theta[:, 1, 2] = column_shift / 8 * 24 / 23, row_shift / 8 * 16 / 15
    grid = F.affine_grid(theta, images.shape, align_corners=True)
    expected = F.grid_sample(images, grid, padding_mode="reflection", align_corners=True)
    torch.testing.assert_close(augment.apply_scale(images, uniform), expected)


def test_color_transforms_treat_alpha_separately():
    torch.manual_seed(0)
    images, uniform = torch.randn(2, 4, 16, 16), torch.rand(2, 3)
    rgb, alpha = images.split(3, 1)
    torch.testing.assert_close(
        augment.jitter_color(images, uniform), torch.cat([augment.jitter_color(rgb, uniform), alpha], 1)
    )
    torch.testing.assert_close(whiten(images), torch.cat([whiten(rgb), whiten(alpha)], 1))


@pytest.mark.parametrize(
    ("step", "factor"), [(0, 1), (150, 1 / 2), (400, 1 / 3), (750, 0.5 / 4), (999, 0.05 / math.sqrt(20.98))]
)
def test_learning_rate_decays_to_the_end_of_the_run(step, factor):
    schedule = compute_schedule(make_small_config(RESNET_OVERRIDES), step, RunExtent(1000, 1))
    assert schedule.generator_lr == pytest.approx(0.05 * factor)


@pytest.mark.parametrize(("dataset_size", "expected"), [(500_000, 0), (4000, 0.4), (400, 0.8), (8, 0.8)])
def test_auto_augmentation_follows_the_epoch_count(dataset_size, expected):
    config = make_small_config(f"{RESNET_OVERRIDES} train.augment_probability=auto")
    extent = RunExtent(10**6, dataset_size)

    assert compute_schedule(config, 10_000, extent).augment_probability == pytest.approx(expected)


def test_pretrained_ema_filters_are_normalized(shards, tmp_path):
    settings = f"model.arch=resnet model.width=4 train.batch_size=4 train.lr=0.5 data.path={shards}"
    settings += " log.trackers= log.samples_every=0 eval.every=0"
    train_demo(settings, f"run.dir={tmp_path}/source train.steps=8")
    invoke_cli("export", tmp_path / "source", export := tmp_path / "ema.safetensors")
    train_demo(settings, f"run.dir={tmp_path}/target train.steps=1 run.init_from={export}")
    source, target = (
        read_checkpoint(get_checkpoint_directory(tmp_path / name, step)).parts[part]["stem.weight"]
        for name, step, part in [("source", 8, "average"), ("target", 0, "generator")]
    )
    assert source.square().mean() < 0.999
    torch.testing.assert_close(target, source / source.square().mean(1, keepdim=True).sqrt())
