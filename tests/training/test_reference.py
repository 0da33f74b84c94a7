"""Networks, penalties and gradients match those of the WBGAN and R3GAN authors' code."""

import re
from functools import partial
from pathlib import Path

import pytest
import r3gan_reference
import torch
from cases import (
    compute_gradients,
    compute_relative_error,
    make_small_config,
    make_test_batch,
    make_training_step,
)
from safetensors.torch import load_file

from wbgan_dist.config.presets import load_config
from wbgan_dist.config.schema import ModelConfig
from wbgan_dist.models import build_networks

RENAMES = {
    r"^l1": "stem",
    r"^l2_5\.3": "head",
    r"^l2_5": "blocks",
    r"^(blocks\.\d)\.0\.(?=bn|conv)": r"\1.",
    r"^ls\.0": "stem.0",
    r"^ls\.5": "head",
    r"^ls\.(\d)": lambda match: f"blocks.{int(match[1]) - 2}",
    r"\.bn": ".norm",
    r"conv_sc": "shortcut",
    r"u0$": "u",
    r"^(shared|embed)\.": "embedding.",
    r"^output_layer\.0\.gain": "head.0.weight",
    r"^output_layer": "head",
}


def get_reference_tensors(reference, prefix):
    """Return the tensors whose keys start with `prefix`, under this project's parameter names."""
    tensors = {}
    for key, tensor in reference.items():
        if key.startswith(prefix):
            name = re.sub("^linear", "stem" if prefix.endswith("G.") else "head", key.removeprefix(prefix))
            for pattern, replacement in RENAMES.items():
                name = re.sub(pattern, replacement, name)
            tensors[name] = tensor
    return tensors


def make_reference_batch(training_step, real, labels, z, **noise):
    batch = make_test_batch(training_step.config, training_step.latent_dim)
    noise = batch.noise._replace(latents=torch.stack([z, z]), **noise)
    return batch._replace(real=real.permute(0, 2, 3, 1)[None], labels=labels[None], noise=noise)


@pytest.mark.usefixtures("fast_cpp_build")
@pytest.mark.parametrize("compiled", [False, True])
def test_r3gan_loss_and_gradients_match_authors_code(compiled):
    reference = r3gan_reference.REFERENCE
    training_step = make_training_step(
        make_small_config(
            "model.arch=r3gan_reference:build_reference_networks model.conditional=true "
            "loss.adversarial=relativistic loss.penalty=r12 train.batch_size=4 train.precision=fp32 "
            f"train.compile={compiled}"
        )
    )
    batch = make_reference_batch(training_step, reference["real"], reference["labels"].long(), reference["z"])
    critic_result, generator_result = compute_gradients(training_step, batch)
    assert (
        compute_relative_error(critic_result.terms.penalty, (reference["r1"] + reference["r2"]).mean()) < 1e-4
    )
    assert compute_relative_error(critic_result.terms.fake_score, reference["fake_scores"].mean()) < 1e-4
    for name, result in {"critic": critic_result, "generator": generator_result}.items():
        layout = getattr(training_step, name).weight_layout
        expected = layout.join(r3gan_reference.get_reference_tensors("gradients", name), result.gradient)
        assert compute_relative_error(result.gradient, expected) < 1e-4


@pytest.mark.parametrize(
    ("penalty", "traced", "precision"),
    [(penalty, False, precision) for penalty in ("gp", "gpreal", "div") for precision in ("fp64", "fp32")]
    + [(penalty, True, "fp64") for penalty in ("gp", "gpreal", "div")],
)
@pytest.mark.parametrize("name", ["dcgan64", "biggan64", "biggan128"])
def test_outputs_penalties_and_gradients_match_authors_code(name, penalty, traced, precision):
    reference = load_file(Path(__file__).parents[1] / "reference" / f"{name}.safetensors")
    settings = ["model.width=2", "train.batch_size=4", f"train.precision={precision}"]
    training_step = make_training_step(load_config(f"paper/{name}-wgan-{penalty}", settings), traced)
    generator, critic = training_step.generator, training_step.critic
    for network, prefix in ((generator, "G."), (critic, "D.")):
        state = get_reference_tensors(reference, prefix)
        for layout, flat in zip(
            (network.weight_layout, network.spectral_u_layout), network.flat_state, strict=True
        ):
            flat.copy_(layout.join(state, flat))
    z, labels, real = (
        reference["z"].to(training_step.dtype),
        torch.zeros(4, dtype=torch.long),
        reference["real"],
    )
    batch = make_reference_batch(training_step, real, labels, z, mix=reference["t"].expand(2, -1))

    fake = generator(generator.normalize(generator.flat_state)[0], z, labels)
    score = partial(critic, critic.normalize(critic.flat_state)[0])
    assert compute_relative_error(fake, reference["fake"]) < 1e-4
    assert compute_relative_error(score(fake, labels), reference["score.fake"]) < 1e-4
    assert compute_relative_error(score(real.to(z) / 127.5 - 1, labels), reference["score.real"]) < 1e-4

    critic_result, generator_result = compute_gradients(training_step, batch)
    assert compute_relative_error(critic_result.terms.penalty, reference[f"penalty.{penalty}"]) < 1e-4
    expected = critic.weight_layout.join(get_reference_tensors(reference, f"grad.{penalty}.D."), z)
    assert compute_relative_error(critic_result.gradient, expected) < 1e-4
    expected = generator.weight_layout.join(get_reference_tensors(reference, "grad.generator.G."), z)
    # BigGAN-128's rounding error in float32 is about 1e-4, and depends on the CPU's vector width.
    tolerance = 1e-4 if precision == "fp64" else 2e-4
    assert compute_relative_error(generator_result.gradient, expected) < tolerance


@pytest.mark.parametrize(
    ("arch", "resolution", "width", "counts"),
    [
        ("dcgan", 64, 64, [5_142_083, 4_316_545]),
        ("biggan", 64, 32, [8_404_739, 4_888_417]),
        ("biggan", 128, 32, [8_410_307, 9_608_033]),
    ],
)
def test_parameter_counts_match_paper(arch, resolution, width, counts):
    networks = build_networks(ModelConfig(arch=arch, resolution=resolution, width=width), 1)
    assert [sum(weight.numel() for weight in network.parameters()) for network in networks] == counts


@pytest.mark.parametrize("resolution", [32, 64, 128, 256, 512, 1024])
@pytest.mark.parametrize("arch", ["dcgan", "biggan"])
def test_output_shapes_match_resolution(arch, resolution):
    generator, critic = build_networks(ModelConfig(arch=arch, resolution=resolution, width=1), 1)
    labels = torch.zeros(2, dtype=torch.long)
    with torch.no_grad():
        images = generator(torch.randn(2, generator.latents), labels)
        assert images.shape == (2, 3, resolution, resolution)
        assert critic(images, labels).shape == (2,)
