"""The gradients of a step as pure functions of flat weights and inputs, and gradient accumulation.

Every loss term is computed on the global batch, and its gradient is the mean of the ranks' gradients.
With count = `train.accumulate`, micro-batch i holds rows i, i + count, i + 2 × count, ... of the global batch
at any world size.
"""

from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import grad
from torch.autograd.function import FunctionCtx
from torch.utils._pytree import tree_map_only

from wbgan_dist import objective
from wbgan_dist.bounds import compute_soft_pairs_bound, resolve_bound
from wbgan_dist.config.plugins import is_plugin
from wbgan_dist.config.schema import Config
from wbgan_dist.distributed.collectives import all_gather, all_reduce_mean
from wbgan_dist.models.norms import split_batch_norm
from wbgan_dist.models.state import FlatState, FunctionalModule, StateDict
from wbgan_dist.models.whitening import preprocess_critic_input
from wbgan_dist.objective import CriticTerms, FeatureCriticTerms, GeneratorTerms, ImageBatches
from wbgan_dist.sinkhorn.distances import DISTANCES, Transport
from wbgan_dist.step.augment import augment
from wbgan_dist.step.batch import UpdateInputs
from wbgan_dist.step.compilation import Compiler, list_tensors, replace_tensors
from wbgan_dist.step.custom_losses import resolve_adversarial_loss, resolve_penalty
from wbgan_dist.system.pixels import normalize_images

# (weights, network input, the update's other inputs) -> one row per image
ForwardPass = Callable[[StateDict, Tensor, UpdateInputs], Tensor]
Terms = CriticTerms | FeatureCriticTerms | GeneratorTerms


class FeatureCritic(NamedTuple):
    extract_tokens: Callable[[Tensor], list[Tensor]]  # frozen
    heads: FunctionalModule


class GradientResult(NamedTuple):
    gradient: Tensor
    spectral_u: Tensor  # after this update's power iteration
    terms: Terms
    norm: Tensor  # of this rank's gradient, for the finiteness check


GradientFunction = Callable[..., GradientResult]  # (inputs, *tensors shared by all micro-batches)


class Gradients:
    """The networks' gradient functions. `wrap_pass` wraps each forward pass, to run it in micro-batches."""

    def __init__(
        self,
        config: Config,
        generator: FunctionalModule,
        critic: FunctionalModule,
        extract_features: Callable[[Tensor], Tensor] | None,
        feature_critic: FeatureCritic | None,
        wrap_pass: Callable[[ForwardPass], ForwardPass] = lambda forward_pass: forward_pass,
    ) -> None:
        self.loss_config, self.augmentations = config.loss, config.train.augment
        self.generator, self.critic = generator, critic
        self.adversarial_loss, self.penalty = resolve_adversarial_loss(config), resolve_penalty(config)
        self.preprocess = partial(preprocess_critic_input, model=config.model)
        self.estimate_bound = resolve_bound(config.loss.bound)
        self.transport = Transport(**config.sinkhorn.model_dump(exclude={"features", "weights"}))
        self.generate = wrap_pass(lambda weights, z, inputs: generator(weights, z, inputs.labels))
        self.score_and_penalize = wrap_pass(self._score_and_penalize)
        self.score_real = wrap_pass(partial(self._score, "real"))
        self.score_fake = wrap_pass(partial(self._score, "fake"))
        self.extract_features = extract_features and wrap_pass(lambda weights, x, inputs: extract_features(x))
        self.feature_critic, self.score_fake_features = feature_critic, wrap_pass(self._score_fake_features)

    @torch.enable_grad()
    def compute_critic_gradient(
        self,
        generator: FlatState,
        critic: FlatState,
        inputs: UpdateInputs,
        all_real: Tensor,
        penalty_weight: Tensor,
        bound_scale: Tensor,
    ) -> GradientResult:
        """Return the gradient of Eq. 7 with respect to the critic's weights."""
        fake = self._get_fakes(generator, inputs)
        bound = None
        if self.estimate_bound:
            bound = self.estimate_bound(self.transport, fake, normalize_images(all_real, fake.dtype))
        flat_weights = critic.weights.detach().requires_grad_()
        weights, spectral_u = self.critic.normalize(FlatState(flat_weights, critic.spectral_u))
        rows = all_gather(self.score_and_penalize(weights, fake, inputs))
        compute_terms = partial(
            objective.compute_critic_terms,
            self.loss_config,
            self.adversarial_loss,
            bound=bound,
            bound_scale=bound_scale,
            penalties=rows[:, -1] if inputs.penalize else None,
            penalty_weight=penalty_weight,
        )
        terms = _average_over_outputs(compute_terms, *rows[:, :-1].chunk(2, 1))
        return _make_result(grad(terms.critic_loss, flat_weights)[0], spectral_u, terms)

    @torch.enable_grad()
    def compute_feature_critic_gradient(
        self, generator: FlatState, heads: FlatState, inputs: UpdateInputs
    ) -> GradientResult:
        assert self.feature_critic
        fake = self._get_fakes(generator, inputs)
        flat_weights = heads.weights.detach().requires_grad_()
        weights, spectral_u = self.feature_critic.heads.normalize(FlatState(flat_weights, heads.spectral_u))
        images = {"real": normalize_images(inputs.real, fake.dtype), "fake": fake}
        real_scores, fake_scores = self._score_tokens(weights, images, inputs).chunk(2)
        loss = objective.compute_feature_critic_loss(real_scores, fake_scores)
        terms = FeatureCriticTerms(all_reduce_mean((real_scores - fake_scores).mean().detach()))
        return _make_result(grad(loss, flat_weights)[0], spectral_u, terms)

    @torch.enable_grad()
    def compute_generator_gradient(
        self,
        generator: FlatState,
        critic: FlatState,
        heads: FlatState | None,
        inputs: UpdateInputs,
        all_real: Tensor,
    ) -> GradientResult:
        """Return the gradient of Eq. 9, and of the feature critic's term, with respect to the generator."""
        flat_weights = generator.weights.detach().requires_grad_()
        weights, spectral_u = self.generator.normalize(FlatState(flat_weights, generator.spectral_u))
        fake = self.generate(weights, inputs.noise.latents, inputs)
        adversarial_term = self._compute_adversarial_term(self.critic.normalize(critic)[0], fake, inputs)
        distance = self._compute_distance(fake, inputs, all_real)
        terms = objective.compute_generator_terms(self.loss_config, adversarial_term, distance)

        pixel_loss, feature_losses = terms.generator_loss, []
        if distance is not None and self.extract_features:
            pixel_loss = adversarial_term
            feature_losses.append((self.loss_config.generator_weight, distance))
        if self.feature_critic and heads:
            scores = self.score_fake_features(self.feature_critic.heads.normalize(heads)[0], fake, inputs)
            feature_losses.append((objective.FEATURE_GRADIENT_RATIO, -scores.mean()))
        fake_gradient = _balance_gradients(fake, pixel_loss, feature_losses)
        return _make_result(grad(fake, flat_weights, fake_gradient)[0], spectral_u, terms)

    def _get_fakes(self, generator: FlatState, inputs: UpdateInputs) -> Tensor:
        if inputs.fake is not None:
            return inputs.fake
        return self.generate(self.generator.normalize(generator)[0], inputs.noise.latents, inputs).detach()

    def _compute_adversarial_term(self, weights: StateDict, fake: Tensor, inputs: UpdateInputs) -> Tensor:
        fake_scores = self.score_fake(weights, fake, inputs)
        real_scores = torch.zeros_like(fake_scores)
        is_smooth = self.estimate_bound is compute_soft_pairs_bound
        smooth_bound = compute_soft_pairs_bound(self.transport, fake) if is_smooth else None
        if is_smooth or self.adversarial_loss not in objective.GENERATOR_IGNORES_REALS:
            real = normalize_images(inputs.real, fake.dtype)
            real_scores = self.score_real(weights, real, inputs)
        compute_loss = partial(
            objective.compute_generator_adversarial_loss, self.adversarial_loss, smooth_bound=smooth_bound
        )
        scores = all_gather(torch.stack([real_scores, fake_scores], 1))
        return _average_over_outputs(compute_loss, *scores.unbind(1))

    def _score_tokens(self, head_weights: StateDict, images: ImageBatches, inputs: UpdateInputs) -> Tensor:
        """Return scores [n × len(images), tokens] of the augmented images, which are not whitened."""
        assert self.feature_critic
        tokens = self.feature_critic.extract_tokens(torch.cat(list(self._augment(images, inputs).values())))
        return self.feature_critic.heads(head_weights, tokens, inputs.labels.repeat(len(images)))

    def _score_fake_features(self, head_weights: StateDict, fake: Tensor, inputs: UpdateInputs) -> Tensor:
        return self._score_tokens(head_weights, {"fake": fake}, inputs).mean(1)

    def _compute_distance(self, fake: Tensor, inputs: UpdateInputs, all_real: Tensor) -> Tensor | None:
        """Return the transport distance of Eq. 9, which is computed before augmentation."""
        if not self.loss_config.generator_weight:
            return None
        if self.extract_features:
            real_features = self.extract_features({}, normalize_images(inputs.real, fake.dtype), inputs)
            fake_features = self.extract_features({}, fake, inputs)
            return self.transport.compute_feature_distance(fake_features, all_gather(real_features))
        compute_distance = DISTANCES[self.loss_config.generator_distance]
        return compute_distance(self.transport, fake, normalize_images(all_real, fake.dtype))

    @torch.enable_grad()
    def _score_and_penalize(self, weights: StateDict, fake: Tensor, inputs: UpdateInputs) -> Tensor:
        def critic(images: Tensor) -> Tensor:
            """Score one or more concatenated batches."""
            with split_batch_norm(batch_count := len(images) // len(fake)):
                return self.critic(weights, images, inputs.labels.repeat(batch_count))

        penalty = self.penalty if inputs.penalize else objective.PENALTIES["none"]
        real = normalize_images(inputs.real, fake.dtype)
        images = {"real": self.preprocess(real), "fake": self.preprocess(fake)}
        return penalty(critic, lambda images: self._augment(images, inputs), images, inputs.noise.mix)

    def _score(self, name: str, weights: StateDict, images: Tensor, inputs: UpdateInputs) -> Tensor:
        """`name` is "real" or "fake", and selects the augmentation noise."""
        augmented = self._augment({name: self.preprocess(images)}, inputs)[name]
        return self.critic(weights, augmented, inputs.labels)

    def _augment(self, images: ImageBatches, inputs: UpdateInputs) -> ImageBatches:
        noise = {"real": inputs.noise.augment_real, "fake": inputs.noise.augment_fake}
        return {name: augment(images[name], noise[name], self.augmentations) for name in images}


def generate_fake_batches(
    generator: FunctionalModule, state: FlatState, latents: Tensor, labels: Tensor
) -> Tensor:
    """Generate the fakes of several critic updates, [updates, n, C, H, W], in one forward pass."""
    with split_batch_norm(len(labels)):
        fakes = generator(generator.normalize(state)[0], latents.flatten(0, 1), labels.flatten())
    return fakes.unflatten(0, labels.shape)


def _average_over_outputs[R](compute: Callable[[Tensor, Tensor], R], real: Tensor, fake: Tensor) -> R:
    """Return the mean of `compute` over the critic's outputs. The scores are [n] or [n, outputs]."""
    first, *others = map(compute, *(scores.reshape(len(scores), -1).T for scores in (real, fake)))
    return _average_trees(first, others, 1 + len(others)) if others else first


def _balance_gradients(
    fake: Tensor, pixel_loss: Tensor, feature_losses: list[tuple[float, Tensor]]
) -> Tensor:
    """Return the sum of the losses' gradients with respect to `fake`.

    Feature losses have arbitrary scales, so the gradient of each `(ratio, loss)` in `feature_losses` is
    rescaled to `ratio` times the norm of `pixel_loss`'s gradient.
    """
    total = pixel_gradient = grad(pixel_loss, fake)[0]
    for ratio, loss in feature_losses:
        (gradient,) = grad(loss, fake)
        squared_norms = torch.stack([pixel_gradient.square().sum(), gradient.square().sum()])
        pixel_norm, norm = all_reduce_mean(squared_norms).sqrt()
        total = total + ratio * pixel_norm / norm.clamp(min=1e-30) * gradient
    return total


def _make_result(gradient: Tensor, spectral_u: Tensor, terms: Terms) -> GradientResult:
    return tree_map_only(Tensor, Tensor.detach, GradientResult(gradient, spectral_u, terms, gradient.norm()))


def bind_gradients(
    config: Config,
    generator: FunctionalModule,
    critic: FunctionalModule,
    extract_features: Callable[[Tensor], Tensor] | None,
    feature_critic: FeatureCritic | None,
    compiler: Compiler,
) -> tuple[GradientFunction, GradientFunction, GradientFunction]:
    """Return the critic's, feature critic's and generator's gradient functions, bound to the live weights."""
    count, loss = config.train.accumulate, config.loss
    make_gradients = partial(Gradients, config, generator, critic, extract_features, feature_critic)
    full_batch = make_gradients()
    micro_batched = make_gradients(lambda forward_pass: _run_in_micro_batches(forward_pass, count, compiler))
    heads = feature_critic.heads.flat_state if feature_critic else None

    def bind(method: GradientFunction, couples_images: bool, *state: FlatState | None) -> GradientFunction:
        if count > 1 and couples_images:
            return partial(method, micro_batched, generator.flat_state, *state)
        compiled = compiler(partial(method, full_batch))
        return _average_over_micro_batches(partial(compiled, generator.flat_state, *state), count)

    # A loss couples the images unless it is a mean over them.
    critic_couples_images = is_plugin(loss.adversarial) or loss.bound != "none"
    generator_couples_images = (
        is_plugin(loss.adversarial) or loss.generator_weight > 0 or loss.bound == "soft-pairs"
    )
    generator_couples_images |= heads is not None  # the gradient norms are balanced on the global batch
    return (
        bind(Gradients.compute_critic_gradient, critic_couples_images, critic.flat_state),
        bind(Gradients.compute_feature_critic_gradient, False, heads),
        bind(Gradients.compute_generator_gradient, generator_couples_images, critic.flat_state, heads),
    )


def _average_over_micro_batches(compute_gradient: GradientFunction, count: int) -> GradientFunction:
    """Accumulate the gradient of a loss that is a mean over images."""

    def compute_mean(inputs: UpdateInputs, *shared_arguments: Tensor) -> GradientResult:
        results = (compute_gradient(x, *shared_arguments) for x in _split_micro_batches(inputs, count))
        first = next(results)
        return _average_trees(first, results, count)._replace(spectral_u=first.spectral_u)

    return compute_mean if count > 1 else compute_gradient


def _run_in_micro_batches(forward_pass: ForwardPass, count: int, compiler: Compiler) -> ForwardPass:
    """Run `forward_pass` in `count` micro-batches, for a loss that couples the images of the batch.

    No activations are stored: the backward pass recomputes each micro-batch. The output is differentiable
    with respect to `x` if `x.requires_grad`, and otherwise with respect to `weights`.
    """

    @compiler
    def forward(weights: StateDict, x: Tensor, inputs: UpdateInputs) -> Tensor:
        return forward_pass(weights, x, inputs).detach()

    @compiler
    @torch.enable_grad()
    def backward(
        weights: StateDict, x: Tensor, inputs: UpdateInputs, grad_output: Tensor, needs_input_grad: bool
    ) -> list[Tensor]:
        weights = {
            name: weight.detach().requires_grad_(not needs_input_grad) for name, weight in weights.items()
        }
        x = x.detach().requires_grad_(needs_input_grad)
        leaves = [x] if needs_input_grad else list(weights.values())
        return list(grad(forward_pass(weights, x, inputs), leaves, grad_output, materialize_grads=True))

    def run_batch(weights: StateDict, x: Tensor, inputs: UpdateInputs) -> Tensor:
        detached, needs_input_grad = (
            {name: weight.detach() for name, weight in weights.items()},
            x.requires_grad,
        )

        def compute_gradients(grad_output: Tensor) -> list[Tensor]:
            micro_batches = _split_micro_batches((x, inputs, grad_output), count)
            gradients = (backward(detached, *micro_batch, needs_input_grad) for micro_batch in micro_batches)
            if needs_input_grad:
                return [_interleave_rows([gradient for (gradient,) in gradients])]
            return _sum_tensor_lists(next(gradients), gradients)

        with torch.no_grad():
            micro_batches = _split_micro_batches((x.detach(), inputs), count)
            output = _interleave_rows([forward(detached, *micro_batch) for micro_batch in micro_batches])
        return _AttachBackward.apply(
            output, compute_gradients, *([x] if needs_input_grad else weights.values())
        )

    return run_batch


def _split_micro_batches[T](tree: T, count: int) -> list[T]:
    return [replace_tensors(tree, [tensor[i::count] for tensor in list_tensors(tree)]) for i in range(count)]


def _average_trees[T](first: T, others: Iterable[T], count: int) -> T:
    """Return the mean of `count` pytrees. `others` is consumed one tree at a time."""
    total = _sum_tensor_lists(list_tensors(first), map(list_tensors, others))
    return replace_tensors(first, torch._foreach_div(total, count))


def _sum_tensor_lists(first: list[Tensor], others: Iterable[list[Tensor]]) -> list[Tensor]:
    return reduce(lambda total, tensors: list(torch._foreach_add(total, tensors)), others, first)


def _interleave_rows(micro_batches: list[Tensor]) -> Tensor:
    return torch.stack(micro_batches, 1).flatten(0, 1)


class _AttachBackward(torch.autograd.Function):
    """Returns the precomputed `output`. Its backward pass calls `compute_gradients` for those of `inputs`."""

    @staticmethod
    def forward(
        ctx: FunctionCtx, output: Tensor, compute_gradients: Callable[[Tensor], list[Tensor]], *inputs: Tensor
    ) -> Tensor:
        ctx.compute_gradients = compute_gradients  # type: ignore[attr-defined]
        return output.view_as(output)

    @staticmethod
    def backward(ctx: FunctionCtx, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.compute_gradients(grad_output)  # type: ignore[attr-defined]
