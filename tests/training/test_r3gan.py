"""The R3GAN networks match the outputs of their authors' code, and the published parameter counts."""

import pytest
import torch
import torch.nn.functional as F
from r3gan_reference import REFERENCE, build_reference_networks, get_reference_tensors

from wbgan_dist.config.schema import ModelConfig
from wbgan_dist.models import build_networks
from wbgan_dist.models.layers import set_precision

Z, REAL, LABELS = (REFERENCE[name] for name in ("z", "real", "labels"))


def compute_outputs_and_gradients(generator, critic):
    real, fake = REAL.clone().requires_grad_(), generator(Z, LABELS)
    real_scores, fake_scores = critic(real, LABELS), critic(fake, LABELS)
    image_gradients = torch.autograd.grad((real_scores + fake_scores).sum(), [real, fake], create_graph=True)
    r1, r2 = (gradient.square().sum((1, 2, 3)) for gradient in image_gradients)
    (F.softplus(fake_scores - real_scores) + r1 + r2).mean().backward(
        inputs=list(critic.parameters()), retain_graph=True
    )
    F.softplus(real_scores - fake_scores).mean().backward(inputs=list(generator.parameters()))
    outputs = {"fake": fake, "real_scores": real_scores, "fake_scores": fake_scores, "r1": r1, "r2": r2}
    return outputs, {
        "generator": get_actual_and_expected_gradient(generator, "generator"),
        "critic": get_actual_and_expected_gradient(critic, "critic"),
    }


def get_actual_and_expected_gradient(network, name):
    expected = get_reference_tensors("gradients", name)
    pairs = [(weight.grad.flatten(), expected[key].flatten()) for key, weight in network.named_parameters()]
    return [torch.cat(parts) for parts in zip(*pairs, strict=True)]


@pytest.mark.parametrize("use_reference_forward", [False, True])
def test_outputs_penalties_and_gradients_match_authors_code(use_reference_forward):
    generator, critic = build_reference_networks()
    for layer in (*generator.modules(), *critic.modules()) if use_reference_forward else ():
        layer.forward = getattr(layer, "reference_forward", layer.forward)
    outputs, gradients = compute_outputs_and_gradients(generator, critic)
    comparisons = {name: (output, REFERENCE[name]) for name, output in outputs.items()} | gradients
    for name, (actual, expected) in comparisons.items():
        assert (actual - expected).abs().max() < 1e-4 * expected.abs().max(), name


def test_bf16_gradients_align_with_reference():
    for network in (networks := build_reference_networks()):
        set_precision(network, torch.bfloat16)
    outputs, gradients = compute_outputs_and_gradients(*networks)
    assert {output.dtype for output in outputs.values()} == {torch.float32}
    for actual, expected in gradients.values():
        assert 0.99 < torch.cosine_similarity(actual, expected, 0) < 1 - 1e-6


@pytest.mark.parametrize(
    ("resolution", "expected_counts"),
    [(32, [20_732_160, 20_683_776]), (64, [22_429_824, 22_381_440]), (256, [23_057_952, 23_009_568])],
)
def test_parameter_counts_match_paper(resolution, expected_counts):
    with torch.device("meta"):
        networks = build_networks(ModelConfig(arch="r3gan", resolution=resolution, width=96), 1)
    assert [sum(weight.numel() for weight in network.parameters()) for network in networks] == expected_counts


def test_initial_weight_stds_match_paper():
    generator, critic = build_networks(ModelConfig(arch="r3gan", resolution=32, width=16), 100)
    block, gain = critic.stages[0][0], (2 / 1.04) ** 0.5 / 8**0.25
    expected_stds = {
        block.expand.weight: gain / 128**0.5,
        block.grouped.weight: gain / 12,
        block.grouped.bias: 0,
        block.project.weight: 0,
        generator.basis: 1,
        generator.stem.weight: 128**-0.5,
        generator.embedding.weight: 0.1,
        critic.depthwise: 0.25,
        critic.embedding.weight: 0.1 / 128**0.5,
    }
    for weight, expected in expected_stds.items():
        assert weight.detach().std().item() == pytest.approx(expected, rel=0.05)


@torch.no_grad()
def test_generator_clamps_only_in_eval_mode():
    generator = build_reference_networks()[0]
    unclamped = generator(4 * Z, LABELS)
    assert unclamped.abs().max() > 1
    assert torch.equal(generator.eval()(4 * Z, LABELS), unclamped.clamp(-1, 1))
