"""The networks at non-default image shapes, and the validation of architecture plug-ins."""

import itertools
import random
import sys

import pytest
import torch
from torch import nn

from wbgan_dist.config.presets import load_config
from wbgan_dist.config.schema import ModelConfig
from wbgan_dist.models import ARCHITECTURES, build_networks
from wbgan_dist.models.layers import Conv
from wbgan_dist.models.norms import BatchNorm
from wbgan_dist.system.errors import UserError


def compute_outputs_and_gradients(generator, critic, z, labels):
    fake = generator(z, labels)
    scores = critic(fake, labels)
    (image_gradient,) = torch.autograd.grad(scores.sum(), fake, create_graph=True)
    weights = [*generator.parameters(), *critic.parameters()]
    gradients = torch.autograd.grad(scores.sum() + image_gradient.square().sum(), weights)
    return fake, scores, torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize(
    ("size", "channels", "expected"),
    [("64x32", 1, (1, 32, 64)), ("64x96", 3, (3, 96, 64)), (56, 1, (1, 56, 56))],
)
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_forward_matches_reference_forward_for_any_shape(arch, size, channels, expected):
    model = ModelConfig(arch=arch, resolution=size, channels=channels, width=2)
    networks = nn.ModuleList(build_networks(model, 1 if "dcgan" in arch else 2)).double()
    for weight in networks.parameters():
        weight.data += 0.01 * torch.randn_like(weight)  # some are initialized to zero
    inputs = torch.randn(3, networks[0].latents, dtype=torch.float64), torch.tensor([0, 1, 0])
    optimized = compute_outputs_and_gradients(*networks, *inputs)
    assert (optimized[0].shape, optimized[1].shape) == ((3, *expected), (3,))
    for layer in networks.modules():
        layer.forward = getattr(layer, "reference_forward", layer.forward)
    for actual, reference in zip(optimized, compute_outputs_and_gradients(*networks, *inputs), strict=True):
        assert (actual - reference).abs().max() < 1e-9 * reference.abs().max()


@pytest.mark.parametrize(("resolution", "classes"), [(128, 5), (512, 1), (1024, 5)])
@torch.no_grad()
def test_r3gan_supports_high_resolutions_at_odd_width(resolution, classes):
    generator, critic = build_networks(ModelConfig(arch="r3gan", resolution=resolution, width=3), classes)
    images = generator(torch.randn(1, generator.latents), label := torch.tensor([classes - 1]))
    assert (images.shape, critic(images, label).shape) == ((1, 3, resolution, resolution), (1,))


def test_conv_padding_defaults_to_half_kernel_size():
    images = torch.zeros(1, 3, 8, 8)
    assert [Conv(3, 2, 4, 2, **options)(images).shape[2] for options in ({}, {"padding": 1})] == [5, 4]


def test_dcgan_nonorm_omits_only_instance_norm():
    networks = build_networks(ModelConfig(arch="dcgan-nonorm", resolution=64, width=64), 1)
    counts = [sum(weight.numel() for weight in network.parameters()) for network in networks]
    assert counts == [5_142_083, 4_316_545 - 2 * (128 + 256 + 512)]


@pytest.mark.parametrize(
    ("size", "message"),
    [("178x218", "multiples of 32, such as 160x192"), (100, "such as 96"), (12, "from 16"), ("big", "64x32")],
)
def test_invalid_resolution_error_suggests_valid_one(size, message):
    with pytest.raises(UserError, match=message):
        load_config("celeba64", [f"model.resolution={size}"])


def test_resolution_strings_are_normalized():
    sizes = [ModelConfig(resolution=size).resolution for size in ("64x64", "64", 64, "64 X 32", "64×32")]
    assert sizes == [64, 64, 64, "64x32", "64x32"]


CALLS = []


class GatedFunction(nn.Module):
    """Adds `function(x, self)` to its input, multiplied by a zero-initialized gate."""

    def __init__(self, function):
        super().__init__()
        self.function, self.calls, self.norm = function, itertools.count(), BatchNorm(8)
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x + self.gate * self.function(x, self)


class Network(nn.Sequential):
    latents = 4

    def forward(self, inputs, labels):
        return super().forward(inputs)


@pytest.fixture
def build_plugin(monkeypatch):
    def build_plugin(role=None, function=None, **settings):
        def architecture(shape, width, classes):
            image_shape = shape.channels, shape.height, shape.width
            value_count = image_shape[0] * image_shape[1] * image_shape[2]
            first, second = (
                GatedFunction(function) if role == name else nn.Tanh() for name in ("generator", "critic")
            )
            generator = Network(
                nn.Linear(4, 8), first, nn.Linear(8, value_count), nn.Unflatten(1, image_shape)
            )
            return generator, Network(
                nn.Flatten(), nn.Linear(value_count, 8), second, nn.Linear(8, 1), nn.Flatten(0)
            )

        monkeypatch.setattr(sys.modules[__name__], "architecture", architecture, raising=False)
        return build_networks(
            ModelConfig(arch=f"{__name__}:architecture", **{"resolution": 32} | settings), 0
        )

    return build_plugin


def test_plugin_needs_shape_parameter_for_rectangles(build_plugin):
    generator, _ = build_plugin(resolution="28x20", channels=1)
    assert generator(torch.randn(2, 4), None).shape == (2, 1, 20, 28)
    with pytest.raises(UserError, match="name its first parameter `shape`"):
        build_networks(ModelConfig(arch="own_variants:mlp", resolution="64x32"), 0)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, layer: x.std(0).mean(), "rest of its batch"),
        (lambda x, layer: x.view(-1, 2, 8).std(1).mean(1).repeat_interleave(2)[:, None], "rest of its batch"),
        (lambda x, layer: x * len(x), "rest of its batch"),
        (lambda x, layer: x * (next(layer.calls) > 1000), r"\.calls from call to call"),
        (lambda x, layer: CALLS.append(0) or x, "CALLS from call to call"),
        (lambda x, layer: x + 100 * random.random(), "its result from call to call"),
    ],
)
@pytest.mark.parametrize("role", ["generator", "critic"])
def test_batch_dependent_or_stateful_plugin_is_rejected(build_plugin, role, function, message):
    random.seed(0)
    with pytest.raises(UserError, match=f"its {role} .*{message}"):
        build_plugin(role, function)


@pytest.mark.parametrize(
    "function",
    [lambda x, layer: layer.norm(x), lambda x, layer: x * vars(layer).setdefault("cache", torch.ones(8))],
)
def test_global_batch_norm_and_cache_pass_validation_unmodified(build_plugin, function):
    generator, _ = build_plugin("generator", function)
    assert generator[1].gate == 0
    assert all(layer.training for layer in generator.modules())
