"""The components of the shallow recipe: whitening, Muon and weight normalization."""

import numpy as np
import pytest
import scipy.fft
import torch
from cases import (
    SHALLOW_OVERRIDES,
    compute_gradients,
    compute_relative_error,
    make_small_config,
    make_training_step,
    stack_terms,
    train_and_get_weights,
)

import wbgan_dist
from wbgan_dist.config.schema import ModelConfig
from wbgan_dist.models import build_networks
from wbgan_dist.models.rows import FlatRows
from wbgan_dist.models.whitening import CHROMA_GAIN, FREQUENCY_EXPONENT, NYQUIST_GAIN, whiten
from wbgan_dist.step.muon import Muon, assign_ranks, is_muon_weight


@pytest.mark.parametrize(("colour", "gain"), [([1], 1), ([1, 1, 1], 1), ([1, 0, -1], CHROMA_GAIN)])
@pytest.mark.parametrize(("row", "column"), [(0, 0), (3, 0), (0, 40), (31, 47)])
def test_whitening_gain_follows_frequency_and_chroma(row, column, colour, gain):
    spectrum = np.zeros((1, len(colour), 32, 48))
    spectrum[0, :, row, column] = colour
    basis_image = torch.tensor(scipy.fft.idctn(spectrum, axes=(2, 3), norm="ortho"))
    frequency = np.linalg.norm([row / 32, column / 48, 1 / 32])
    assert (
        compute_relative_error(
            whiten(basis_image), gain * NYQUIST_GAIN * frequency**FREQUENCY_EXPONENT * basis_image
        )
        < 1e-12
    )


@pytest.mark.parametrize("precision", [None, torch.bfloat16])
@pytest.mark.parametrize("shape", [(16, 8, 3, 3), (200, 24)])
def test_muon_keeps_singular_vectors_and_equalizes_singular_values(shape, precision):
    torch.manual_seed(0)
    left, singular_values, right = torch.linalg.svd(torch.randn(shape).flatten(1), full_matrices=False)
    momentum = (left * torch.logspace(-6, -7, len(singular_values)) @ right).view(shape)
    shapes = dict.fromkeys(("first", "second"), momentum.shape)
    flat = torch.cat([momentum, 0 * momentum]).flatten()
    directions = Muon(shapes, FlatRows(shapes, flat), precision).compute_direction(flat, flat + 1)
    direction, zero_direction = directions.view(2, *shape)
    actual = left.T @ direction.flatten(1) @ right.T / max(len(left), right.shape[1]) ** 0.5
    assert actual.diag().min() > 0.6 and actual.diag().max() < 1.25
    assert (actual - actual.diag().diag()).abs().max() < 0.1
    assert not zero_direction.any()


def test_muon_balances_matrices_over_ranks():
    matrices = {
        "small": (8, 8),
        "wide": (64, 576),
        "tall": (576, 64),
        "square": (64, 64),
        "large": (128, 1152),
    }
    assert assign_ranks(matrices, 2) == {"large": 0, "wide": 1, "tall": 1, "square": 1, "small": 1}
    assert sorted(assign_ranks(matrices, 64).values()) == [0, 1, 2, 3, 4]


def test_muon_excludes_heads_embeddings_and_biases():
    for network in build_networks(ModelConfig(arch="wbgan", resolution=32, width=8), 10):
        for name, weight in network.named_parameters():
            expected = name.startswith(("stem", "blocks")) and name.endswith("weight")
            assert is_muon_weight(name, weight.shape) == expected


def test_loss_terms_are_invariant_to_hidden_filter_norm():
    original, scaled = (make_training_step(make_small_config(SHALLOW_OVERRIDES)) for _ in range(2))
    for network in (scaled.generator, scaled.critic):
        for name, weight in network.state_dict().items():
            weight *= 7 if is_muon_weight(name, weight.shape) else 1
    for actual, expected in zip(compute_gradients(scaled), compute_gradients(original), strict=True):
        assert compute_relative_error(stack_terms(actual), stack_terms(expected)) < 1e-9
        assert actual.norm < 0.99 * expected.norm


def test_accumulation_matches_full_batch():
    full_batch, accumulated = (
        make_training_step(make_small_config(f"{SHALLOW_OVERRIDES} train.accumulate={count}"))
        for count in (1, 4)
    )
    assert (
        compute_relative_error(train_and_get_weights(accumulated), train_and_get_weights(full_batch)) < 1e-9
    )


def test_loaded_critic_whitens_its_input(shards, tmp_path):
    overrides = {
        "model.width": 4,
        "train.batch_size": 8,
        "train.steps": 2,
        "log.trackers": [],
        "eval.every": 0,
    }
    wbgan_dist.train("baselines/shallow32", overrides | {"data.path": shards, "run.dir": tmp_path / "run"})
    critic, images = wbgan_dist.load_critic(tmp_path / "run"), torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(critic(images), critic.network(whiten(images), None))
