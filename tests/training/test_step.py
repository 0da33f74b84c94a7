"""`TrainingStep` matches `ReferenceTrainer`, and its compiled and captured forms match the eager one."""

import pytest
import torch
from cases import (
    CPU,
    PAIRS_OVERRIDES,
    SCHEDULED_OVERRIDES,
    SHALLOW_OVERRIDES,
    SINGLE_PROCESS,
    compute_gradients,
    compute_relative_error,
    make_small_config,
    make_test_batch,
    make_training_step,
    stack_terms,
    train_and_get_weights,
)
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from wbgan_dist.step.compilation import Compiler, list_tensors, replace_tensors
from wbgan_dist.step.cuda_graphs import CudaGraphPool
from wbgan_dist.step.reference import ReferenceTrainer
from wbgan_dist.step.training_step import DivergenceError, TrainingStep
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.gpu import configure_cudnn

BIGGAN_OVERRIDES = (
    "model.arch=biggan model.conditional=true data.flip=true train.augment=color,translation,cutout"
)
FEATURE_OVERRIDES = "sinkhorn.features=timm:test_resnet.r160_in1k@32 sinkhorn.weights={}"


@pytest.mark.parametrize(
    "settings",
    [
        "loss.penalty=gp train.critic_steps=2 train.critic_lr=1e-3 train.batch_size=32",
        "loss.penalty=div loss.bound=none",
        "loss.penalty=gpreal loss.bound=1e-3 loss.generator_weight=2 train.augment=color",
        "model.arch=biggan loss.penalty=gp sinkhorn.cost=normalized loss.bound_scale=0.01",
        "model.arch=biggan model.conditional=true loss.penalty=gpreal loss.generator_weight=0",
        "loss.adversarial=hinge loss.penalty=none train.lr=2e-2",
        "loss.adversarial=nonsaturating loss.penalty=r1 loss.penalty_every=3 train.augment=color,cutout",
        "loss.adversarial=relativistic loss.penalty=r12 train.augment=color,translation data.flip=true",
        f"{PAIRS_OVERRIDES} loss.bound=all-pairs schedule.images=64 schedule.after=16 "
        "schedule.penalty_weight=3",
        f"{SCHEDULED_OVERRIDES} sinkhorn.epsilon=0.05 train.critic_steps=2 "
        "model.resolution=64x32 model.channels=1",
        SHALLOW_OVERRIDES,
        "train.optimizer=muon model.whiten=true loss.adversarial=relativistic loss.generator_weight=1",
    ],
)
def test_weight_updates_match_reference_trainer(settings):
    # With a small eps, Adam would amplify rounding errors wherever the true gradient is 0.
    config = make_small_config(f"{settings} train.eps=1e-2")
    training_step = make_training_step(config)
    reference = ReferenceTrainer(config, 3 * config.model.conditional, CPU, torch.float64)
    initial = train_and_get_weights(training_step, 0)
    for step in range(12):
        reference.step(make_test_batch(config, training_step.latent_dim, step))
    expected = [
        layout.join(module.state_dict(), initial)
        for network, module in (
            (training_step.generator, reference.generator),
            (training_step.critic, reference.critic),
        )
        for layout in (network.weight_layout, network.spectral_u_layout)
    ]
    expected += [weight.detach().flatten() for weight in reference.ema]
    actual = train_and_get_weights(training_step, 12)
    assert compute_relative_error(actual - initial, torch.cat(expected) - initial) < 1e-7


@pytest.mark.parametrize(
    "settings",
    [
        "loss.bound=debiased",
        "loss.bound_scale=1e-4",
        "loss.bound=exact sinkhorn.group_size=4 loss.penalty=div",
        f"{PAIRS_OVERRIDES} model.arch=biggan train.augment=color,translation",
        "loss.adversarial=relativistic loss.penalty=r12",
        "loss.adversarial=own_variants:average_relativistic",
        FEATURE_OVERRIDES,
    ],
)
def test_accumulation_changes_only_the_batch_norm_statistics(settings, feature_weights):
    settings = settings.format(feature_weights)
    full_batch, accumulated = (
        make_training_step(make_small_config(f"{settings} train.accumulate={count}")) for count in (1, 4)
    )
    batch = make_test_batch(full_batch.config, full_batch.latent_dim, step=1)
    generator_gradients = [compute_gradients(step, batch)[1].gradient for step in (accumulated, full_batch)]
    assert compute_relative_error(*generator_gradients) > 1e-3
    for training_step in (full_batch, accumulated):
        training_step.generator.module.eval()  # fixed statistics
    for actual, expected in zip(
        compute_gradients(accumulated, batch), compute_gradients(full_batch, batch), strict=True
    ):
        assert compute_relative_error(actual.gradient, expected.gradient) < 1e-10
        assert compute_relative_error(stack_terms(actual), stack_terms(expected)) < 1e-10
        assert torch.equal(actual.spectral_u, expected.spectral_u)


@pytest.mark.usefixtures("fast_cpp_build")
def test_compiled_step_matches_eager():
    eager, compiled = (
        make_training_step(make_small_config(f"{SHALLOW_OVERRIDES} train.compile={enabled}"))
        for enabled in (False, True)
    )
    initial = train_and_get_weights(eager, 0)
    actual, expected = (train_and_get_weights(step, 6) - initial for step in (compiled, eager))
    assert compute_relative_error(actual, expected) < 1e-7
    assert compiled.meters.pop_means(6, SINGLE_PROCESS) == pytest.approx(
        eager.meters.pop_means(6, SINGLE_PROCESS)
    )


def test_double_backward_matches_eager_with_default_cpp_build():
    """`fast_cpp_build` replaces Inductor's Python wrapper and -O3 in the tests that compile a whole step."""

    @torch.enable_grad()
    def compute_penalty_gradient(weight, images):
        weight, images = (x.detach().requires_grad_() for x in (weight, images))
        (gradient,) = torch.autograd.grad(
            torch.conv2d(images, weight).tanh().sum(), images, create_graph=True
        )
        return torch.autograd.grad(gradient.square().sum(), weight)[0]

    inputs = [torch.randn(4, 3, size, size, dtype=torch.float64) for size in (3, 8)]
    actual = Compiler()(compute_penalty_gradient)(*inputs)
    assert compute_relative_error(actual, compute_penalty_gradient(*inputs)) < 1e-10


@pytest.mark.parametrize(
    "settings", [f"{BIGGAN_OVERRIDES} loss.bound=debiased", "loss.bound=none", FEATURE_OVERRIDES]
)
def test_traced_step_matches_eager_with_accumulation(settings, feature_weights):
    config = make_small_config(f"{settings.format(feature_weights)} train.accumulate=2")
    actual, expected = (train_and_get_weights(make_training_step(config, traced)) for traced in (True, False))
    assert compute_relative_error(actual, expected) < 1e-8


@pytest.mark.parametrize("settings", ["", BIGGAN_OVERRIDES])
def test_bf16_gradients_align_with_fp32(settings):
    fp32_step, bf16_step = (
        make_training_step(make_small_config(f"{settings} model.width=8 train.precision={precision}"))
        for precision in ("fp32", "bf16")
    )
    for actual, expected in zip(compute_gradients(bf16_step), compute_gradients(fp32_step), strict=True):
        assert actual.gradient.dtype == torch.float32
        assert 0.97 < torch.cosine_similarity(actual.gradient, expected.gradient, 0) < 1 - 1e-6


def test_compilation_error_suggests_disabling_compile():
    training_step = TrainingStep(make_small_config(), 0, CPU, Compiler(lambda graph, inputs: 1 / 0))
    with pytest.raises(UserError, match=r"train.compile=false.*ZeroDivisionError"):
        train_and_get_weights(training_step)


class CpuGraphPool(CudaGraphPool):
    """Simulates CUDA graphs: operators are recorded once on static tensors, and replayed without Python."""

    def warm_up(self, run):
        return run()

    def capture_graph(self, run):
        initial_state, results = [tensor.clone() for tensor in self.state], []
        with tracing(TracingContext(FakeTensorMode())):  # or make_fx creates a mode for each operator
            graph = make_fx(lambda: results.append(run()) or list_tensors(results))()
        for tensor, initial in zip(self.state, initial_state, strict=True):
            tensor.copy_(initial)
        return lambda: replace_tensors(results[0], graph())


@pytest.mark.parametrize("capturable", [True, False])
def test_captured_step_matches_eager(capturable):
    config = make_small_config(f"{SCHEDULED_OVERRIDES} train.critic_steps=2 data.flip=true")
    eager, captured = make_training_step(config), make_training_step(config)
    captured.critic_optimizer.capturable = capturable
    captured.capture(CpuGraphPool)
    assert compute_relative_error(train_and_get_weights(captured, 8), train_and_get_weights(eager, 8)) < 1e-8
    assert captured.meters.pop_means(8, SINGLE_PROCESS) == pytest.approx(
        eager.meters.pop_means(8, SINGLE_PROCESS)
    )


def replay_with_corruption(function, corrupt):
    class CorruptingPool(CpuGraphPool):
        def capture_graph(self, run):
            return lambda: corrupt(run())

    return CorruptingPool([]).capture_function(function)(torch.ones(1000))


@pytest.mark.parametrize("corrupt", [torch.zeros_like, torch.neg, lambda result: result * torch.nan])
@pytest.mark.parametrize("noise", [0, 0.2])
def test_corrupt_replay_is_rejected_despite_nondeterminism(corrupt, noise):
    with pytest.raises(UserError, match=r"train.cuda_graph=false"):
        replay_with_corruption(lambda x: x + noise * torch.randn_like(x), corrupt)


def test_replay_with_rounding_error_is_accepted():
    """Adam's first update is the gradient's sign, so comparing weights would reject this replay."""

    class RoundingPool(CpuGraphPool):
        def capture_graph(self, run):
            def replay():
                training_step.critic_optimizer.update = lambda g, *rest: update(
                    g + 1e-9 * torch.randn_like(g), *rest
                )
                return run()

            return replay

    training_step = make_training_step(
        make_small_config("model.width=1 train.betas=0,0.9 train.eps=1e-12 loss.bound=none")
    )
    update, initial = training_step.critic_optimizer.update, train_and_get_weights(training_step, 0)
    training_step.capture(RoundingPool)
    assert (train_and_get_weights(training_step, 1) - initial).abs().max() == pytest.approx(
        training_step.config.train.lr, rel=1e-3
    )


def test_configure_cudnn_preserves_deterministic_flag(monkeypatch):
    cudnn = torch.backends.cudnn
    with configure_cudnn(tune=True):
        assert (cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32) == (True, False, False)
    with configure_cudnn(tune=True, deterministic=True):
        assert (cudnn.benchmark, cudnn.deterministic) == (False, True)
        assert torch.are_deterministic_algorithms_enabled()
    assert not torch.are_deterministic_algorithms_enabled()
    monkeypatch.setattr(cudnn, "deterministic", True)
    with configure_cudnn(tune=True):
        assert (cudnn.benchmark, cudnn.deterministic) == (False, True)


def test_divergence_error_names_first_nonfinite_step_and_term():
    training_step = make_training_step(make_small_config("train.critic_steps=2"))
    train_and_get_weights(training_step, 2)
    training_step.critic.flat_state.weights[0] = float("nan")
    train_and_get_weights(training_step, 2)
    with pytest.raises(DivergenceError, match="step 3: wasserstein"):
        training_step.meters.check_finite(4, SINGLE_PROCESS)


def test_checkpoint_without_newer_term_or_component_loads():
    old, new = (
        make_training_step(make_small_config(PAIRS_OVERRIDES)),
        make_training_step(make_small_config(f"{PAIRS_OVERRIDES} loss.clip_target=0.2")),
    )
    train_and_get_weights(old, 2)
    saved = old.state_dict()
    del saved["meters"]["real_score"]
    new.load_state_dict(saved)
    assert torch.equal(train_and_get_weights(new, 0), train_and_get_weights(old, 0))
    assert new.meters.pop_means(2, SINGLE_PROCESS) == old.meters.pop_means(2, SINGLE_PROCESS) | {
        "real_score": None
    }


def test_state_dict_with_other_shapes_is_rejected():
    state_dict = make_training_step(make_small_config("model.width=1")).state_dict()
    with pytest.raises(
        UserError, match=r"blocks.0.0.weight: the checkpoint has \(4, 2, 5, 5\), the model has \(8, 4,"
    ):
        make_training_step(make_small_config()).load_state_dict(state_dict)


def test_distances_use_unaugmented_images():
    unaugmented, augmented = (
        make_training_step(make_small_config(f"train.augment={names}")) for names in ("[]", "color,cutout")
    )
    for actual, expected in zip(compute_gradients(augmented), compute_gradients(unaugmented), strict=True):
        assert actual.terms[0] == expected.terms[0]  # the bound, and the generator's distance
        assert actual.terms[1] != expected.terms[1]
