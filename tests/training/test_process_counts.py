"""Gradients and trained weights do not depend on the world size."""

from pathlib import Path

import pytest
import torch
from cases import compute_relative_error
from commands import run_wbgan
from gradients_worker import GRADIENT_CASES, NEAR_BOUND_CASES, TRAINING_CASES


@pytest.fixture(scope="module")
def results(tmp_path_factory, feature_weights, feature_critic):
    directory, worker = tmp_path_factory.mktemp("gradients"), Path(__file__).with_name("gradients_worker.py")
    for world_size in (1, 2, 4):
        arguments = directory / str(world_size), feature_weights, feature_critic
        run_wbgan(*arguments, processes=world_size, program=[worker])
    return {world_size: torch.load(directory / str(world_size)) for world_size in (1, 2, 4)}


@pytest.mark.parametrize("case", GRADIENT_CASES + NEAR_BOUND_CASES)
def test_gradients_are_independent_of_world_size(results, case):
    for world_size in (2, 4):
        for name in ("critic", "generator", "terms"):
            assert compute_relative_error(results[world_size][case][name], results[1][case][name]) < 1e-9


@pytest.mark.parametrize("case", NEAR_BOUND_CASES)
def test_clipping_is_decided_on_the_global_batch(results, case):
    for world_size in (2, 4):
        assert results[world_size][case]["critic_terms"]["clipped"] == ("above" in case)


@pytest.mark.parametrize("case", TRAINING_CASES)
def test_trained_weights_are_independent_of_world_size(results, case):
    for world_size in (2, 4):
        assert compute_relative_error(results[world_size][case], results[1][case]) < 1e-9
