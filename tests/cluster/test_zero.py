import sys
from itertools import product
from pathlib import Path

import pytest
import torch
from jobs import make_tiny_arguments, run_failing_job, run_job

from wbgan_dist.config.schema import TrainConfig
from wbgan_dist.distributed.context import get_distributed_context
from wbgan_dist.models.state import FunctionalModule
from wbgan_dist.step.compilation import Compiler
from wbgan_dist.step.optimizer import FlatOptimizer, ZeroOptimizer
from wbgan_dist.step.reference import orthogonalize
from wbgan_dist.system.errors import UserError

WEIGHT_COUNT = 1001  # not divisible by three ranks


def make_optimizer(weights, train):
    network = FunctionalModule(torch.nn.ParameterList([weights[:101], weights[101:].view(20, 45)]))
    return (FlatOptimizer if train.backend == "ddp" else ZeroOptimizer)(
        weights, network, train, Compiler(None)
    )


def update_with_each_backend():
    """Take four updates with gradients above DeepSpeed's default clip norm, reloading the state after two."""
    context, results = get_distributed_context(), {}
    for name, backend in product(("adam", "muon"), ("ddp", "zero1", "zero2")):
        train = TrainConfig(optimizer=name, backend=backend, betas=(0.5, 0.9))
        weights = torch.linspace(-1, 1, WEIGHT_COUNT)
        address, optimizer = weights.data_ptr(), make_optimizer(weights, train)
        for step in range(4):
            if step == 2:
                moments, current_weights = optimizer.state_dict(), weights.clone()
                optimizer = make_optimizer(weights.zero_(), train)
                weights.copy_(current_weights)
                optimizer.load_state_dict(moments)
            with torch.no_grad():
                optimizer.update(
                    make_gradient(step, context.rank), *torch.tensor([0.01, 0.9], dtype=torch.float64)
                )
        assert weights.data_ptr() == address
        results[name, backend] = [weights, torch.cat([x.flatten() for x in optimizer.state_dict().values()])]
        if backend != "ddp":
            assert optimizer.moments.first.numel() == optimizer.moments.second.numel() == 334
            assert optimizer.engine.zero_optimization_stage() == int(backend[-1])
    torch.save(results, Path(sys.argv[1]))


def make_gradient(step, rank):
    return 100 * torch.randn(WEIGHT_COUNT, generator=torch.Generator().manual_seed(10 * step + rank))


def test_backends_match_adam_on_mean_gradient_and_zero_shards_state(tmp_path):
    output = run_job(tmp_path / "{rank}.pt", processes=3, program=update_with_each_backend)
    assert output == ""

    weights = torch.linspace(-1, 1, WEIGHT_COUNT)
    muon_weights = weights.clone()
    adam = torch.optim.Adam([weights], 0.01, (0.5, 0.9), TrainConfig().eps)
    for step in range(4):
        weights.grad = sum(make_gradient(step, rank) for rank in range(3)) / 3
        adam.step()
        direction = orthogonalize(adam.state[weights]["exp_avg"][101:].view(20, 45))
        muon_weights[101:] -= 0.01 * direction.flatten()
    muon_weights[:101] = weights[:101]
    state = torch.cat([adam.state[weights][key].flatten() for key in ("exp_avg", "exp_avg_sq", "step")])
    for rank in range(3):
        for (name, backend), (actual_weights, actual_state) in torch.load(tmp_path / f"{rank}.pt").items():
            parts = (flat.split(WEIGHT_COUNT) for flat in (actual_state, state))
            for actual, expected in [
                (actual_weights, muon_weights if name == "muon" else weights),
                *zip(*parts, strict=True),
            ]:
                assert (actual - expected).norm() <= 1e-6 * expected.norm(), (name, backend)


def test_zero_rejects_fp64():
    with pytest.raises(UserError, match="backend=ddp"):
        make_optimizer(torch.zeros(WEIGHT_COUNT, dtype=torch.float64), TrainConfig(backend="zero1"))


def hide_deepspeed():
    sys.modules["deepspeed"] = None


def test_missing_deepspeed_names_the_extra(shards, tmp_path):
    assert "[zero]" in run_failing_job(
        "train", *make_tiny_arguments(shards, tmp_path, "train.backend=zero1"), prepare=hide_deepspeed
    )
