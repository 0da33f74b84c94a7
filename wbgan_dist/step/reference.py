"""A single-process training step in standard PyTorch: the baseline of `wbgan bench` and the tests' oracle.

It shares only the networks, augmentations, whitening and Newton-Schulz iterations with `TrainingStep`.
"""

import copy
import math
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wbgan_dist.config.plugins import is_plugin
from wbgan_dist.config.schema import PAIR_BOUND_NAMES, Config
from wbgan_dist.models import build_networks
from wbgan_dist.models.layers import ForcedUnitNorm, SpectralNormMixin, normalize_filters
from wbgan_dist.models.spectral import power_iteration
from wbgan_dist.models.whitening import preprocess_critic_input
from wbgan_dist.step.augment import augment
from wbgan_dist.step.batch import Batch, UpdateInputs
from wbgan_dist.step.muon import is_muon_weight, run_newton_schulz
from wbgan_dist.step.schedule import ScheduleValues
from wbgan_dist.system.errors import UserError


class ReferenceTrainer:
    def __init__(self, config: Config, num_classes: int, device: torch.device, dtype: torch.dtype) -> None:
        loss, train, sinkhorn = config.loss, config.train, config.sinkhorn
        unsupported_options = {
            "a distance other than sinkhorn": loss.distances - {"sinkhorn"},
            "sinkhorn.group_size": sinkhorn.group_size,
            "sinkhorn.features": sinkhorn.features != "pixels",
            "loss plug-ins": any(map(is_plugin, (loss.adversarial, loss.penalty, loss.bound))),
            "train.freeze": train.freeze,
            "loss.bound_floor": config.loss.bound_floor,
        }
        if names := ", ".join(name for name, value in unsupported_options.items() if value):
            raise UserError(f"The plain PyTorch step does not support {names}. Add --no-plain to skip it.")
        self.config, self.autocast = config, dtype == torch.bfloat16
        self.dtype = torch.float32 if self.autocast else dtype
        self.preprocess = partial(preprocess_critic_input, model=config.model)
        modules = build_networks(config.model, num_classes, config.seed)
        self.generator, self.critic = (self._use_reference_layers(network, device) for network in modules)
        self.heads: nn.Module | None = None
        if config.model.feature_critic != "none":
            from wbgan_dist.step.features import make_feature_critic  # timm takes a second to import

            self.extract_tokens, heads = make_feature_critic(config, num_classes, device, self.dtype, None)
            self.heads = self._use_reference_layers(heads.module, device)
        networks = [network for network in (self.generator, self.critic, self.heads) if network]
        self.latent_dim = cast(int, self.generator.latents)
        self.ema: list[Tensor] = copy.deepcopy(list(self.generator.parameters()))
        self.muon_momenta = {
            weight: torch.zeros_like(weight)
            for network in networks
            for name, weight in network.named_parameters()
            if train.optimizer == "muon" and is_muon_weight(name, weight.shape)
        }
        self.adam_optimizers = {
            network: torch.optim.Adam(
                [weight for weight in network.parameters() if weight not in self.muon_momenta],
                eps=train.eps,
                fused=self.autocast or None,
            )
            for network in networks
        }
        self.penalty_multiplier, self.update_count = torch.ones((), dtype=self.dtype, device=device), 0
        self.clipped_ema = 0 * self.penalty_multiplier

    def step(self, batch: Batch) -> None:
        schedule, flip = ScheduleValues(*batch.schedule_values.tolist()), self.config.data.flip
        for index in range(len(batch.real)):
            inputs = batch.get_update_inputs(index, flip, self.dtype)
            with torch.no_grad():
                fake = self._forward(self.generator, inputs.noise.latents, inputs.labels)
            loss = self.compute_critic_loss(inputs, fake, schedule)
            self._update(self.critic, loss, schedule.critic_lr, schedule.beta2)
            if self.heads:
                real = inputs.real.to(self.dtype) / 127.5 - 1
                real_scores = self._score_tokens(real, inputs.noise.augment_real, inputs.labels)
                fake_scores = self._score_tokens(fake, inputs.noise.augment_fake, inputs.labels)
                loss = torch.relu(2 - real_scores + fake_scores).mean()
                self._update(self.heads, loss, schedule.critic_lr, schedule.beta2)
        loss = self.compute_generator_loss(batch.get_update_inputs(len(batch.real), flip, self.dtype))
        self._update(self.generator, loss, schedule.generator_lr, schedule.beta2)
        with torch.no_grad():
            torch._foreach_lerp_(self.ema, list(self.generator.parameters()), schedule.ema_rate)

    def compute_critic_loss(
        self, inputs: UpdateInputs, fake: Tensor, schedule: ScheduleValues[float]
    ) -> Tensor:
        loss, noise, labels = self.config.loss, inputs.noise, inputs.labels
        penalty = loss.penalty if inputs.penalize else "none"
        real = inputs.real.to(self.dtype) / 127.5 - 1
        pixels, (real, fake) = (real.detach(), fake.detach()), map(self.preprocess, (real, fake))
        real.requires_grad_(penalty in ("gpreal", "div", "r1", "r12"))
        fake.requires_grad_(penalty in ("div", "r12"))
        real_input = self._augment(real, noise.augment_real)
        fake_input = self._augment(fake, noise.augment_fake)
        score = partial(self._forward, self.critic, labels=labels)
        real_scores, fake_scores = score(real_input), score(fake_input)
        interpolated = fake_input
        if penalty == "gp":
            offset = noise.mix.view(-1, 1, 1, 1) * (fake_input - real_input)
            interpolated = (real_input + offset).requires_grad_()
        grad_norm = _compute_gradient_norm
        penalties = {
            "gp": lambda: (grad_norm(score(interpolated), interpolated) - 1) ** 2,
            "gpreal": lambda: grad_norm(real_scores, real_input) ** 2,
            "div": lambda: grad_norm(real_scores, real_input) ** 6 + grad_norm(fake_scores, fake_input) ** 6,
            "r1": lambda: grad_norm(real_scores, real) ** 2,
            "r12": lambda: grad_norm(real_scores, real) ** 2 + grad_norm(fake_scores, fake) ** 2,
            "none": lambda: real_scores.new_zeros(()),
        }[penalty]()
        weight = loss.penalty_every * schedule.penalty_weight * self.penalty_multiplier
        adversarial = self._compute_adversarial_term(real_scores, fake_scores, *pixels, schedule.bound_scale)
        return adversarial + weight * penalties.mean()

    def _compute_adversarial_term(
        self, real_scores: Tensor, fake_scores: Tensor, real: Tensor, fake: Tensor, bound_scale: float
    ) -> Tensor:
        loss = self.config.loss
        if loss.adversarial == "hinge":
            return (1 - real_scores).clamp(min=0).mean() + (1 + fake_scores).clamp(min=0).mean()
        if loss.adversarial == "nonsaturating":
            return -F.logsigmoid(real_scores).mean() - F.logsigmoid(-fake_scores).mean()
        if loss.adversarial == "relativistic":
            return -F.logsigmoid(real_scores - fake_scores).mean()
        w = real_scores.mean() - fake_scores.mean()
        if loss.bound == "none":
            return -w
        if loss.bound not in PAIR_BOUND_NAMES:
            if not isinstance(loss.bound, str):
                return -w + torch.relu(w - bound_scale * loss.bound)
            return -w + torch.relu(w - bound_scale * torch.mul(*self.compute_cost_and_plan(fake, real)).sum())
        gaps = real_scores[None, :] - fake_scores[:, None]
        cost, plan = torch.ones_like(gaps), torch.full_like(gaps, 1 / gaps.numel())
        if loss.bound == "pairs":
            cost, plan = self.compute_cost_and_plan(fake, real)
        margins = bound_scale * cost / cost.mean()
        if loss.clip_target:
            clipped = (plan * (gaps > margins)).sum()
            self.clipped_ema = 0.98 * self.clipped_ema + 0.02 * clipped
            gain_factor = (0.2 + self.clipped_ema / loss.clip_target).clamp(max=1)
            gain = (0.02 + 0.18 / 2 ** (self.update_count / 1000)) * gain_factor
            self.penalty_multiplier = self.penalty_multiplier * torch.exp(gain * (clipped - loss.clip_target))
            self.update_count += 1
        if loss.bound == "soft-pairs":
            drift = torch.cat([real_scores, fake_scores]).mean() ** 2
            return -F.logsigmoid(gaps - margins).mean() - bound_scale + 0.4 * drift
        return -(plan * gaps.minimum(margins)).sum()

    def compute_generator_loss(self, inputs: UpdateInputs) -> Tensor:
        loss, noise, labels = self.config.loss, inputs.noise, inputs.labels
        real = inputs.real.to(self.dtype) / 127.5 - 1
        fake = self._forward(self.generator, noise.latents, labels)
        scores = self._forward(self.critic, self._augment(self.preprocess(fake), noise.augment_fake), labels)
        is_soft = loss.bound == "soft-pairs"
        if loss.adversarial == "relativistic" or is_soft:
            with torch.no_grad():
                real_input = self._augment(self.preprocess(real), noise.augment_real)
                real_scores = self._forward(self.critic, real_input, labels)
            scores = (scores[:, None] if is_soft else scores) - real_scores
        is_linear = loss.adversarial in ("wasserstein", "hinge") and not is_soft
        total = -(scores if is_linear else F.logsigmoid(scores)).mean()
        if loss.generator_weight:
            total = total + loss.generator_weight * torch.mul(*self.compute_cost_and_plan(fake, real)).sum()
        if not self.heads:
            return total
        feature_loss = -self._score_tokens(fake, noise.augment_fake, labels).mean()
        pixel_gradient, feature_gradient = (
            torch.autograd.grad(term, fake)[0] for term in (total, feature_loss)
        )
        gradient = pixel_gradient + feature_gradient * (pixel_gradient.norm() / feature_gradient.norm())
        return (fake * gradient).sum()  # its gradient with respect to `fake` is `gradient`

    def _score_tokens(self, images: Tensor, noise: Tensor, labels: Tensor) -> Tensor:
        assert self.heads
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.autocast):
            return self.heads(self.extract_tokens(self._augment(images, noise)), labels)

    def compute_cost_and_plan(self, fake: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        cost, settings = torch.cdist(fake.flatten(1), real.flatten(1)), self.config.sinkhorn
        if settings.cost == "normalized":
            cost = cost**2 / (cost**2).max()
        with torch.no_grad():
            final_epsilon = settings.epsilon * (cost.mean() if settings.cost == "euclidean" else 1)
            g = cost.mean(0, keepdim=True)
            for iteration in range(100):
                epsilon = final_epsilon * 5 ** max(0, 1 - iteration / 50)
                f = -epsilon * ((g - cost) / epsilon).logsumexp(1, keepdim=True)
                g = -epsilon * ((f - cost) / epsilon).logsumexp(0, keepdim=True)
            plan = ((f + g - cost) / epsilon - math.log(len(real))).exp()
        return cost, plan

    def _augment(self, images: Tensor, noise: Tensor) -> Tensor:
        return augment(images, noise, self.config.train.augment)

    def _forward(self, network: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=self.autocast):
            return network(inputs, labels).to(self.dtype)

    def _use_reference_layers(self, network: nn.Module, device: torch.device) -> nn.Module:
        for layer in network.modules():
            layer.forward = getattr(layer, "reference_forward", layer.forward)
        _normalize_all_filters(network.to(device, self.dtype))
        return network.to(memory_format=torch.channels_last) if self.autocast else network

    def _update(self, network: nn.Module, loss: Tensor, lr: float, beta2: float) -> None:
        optimizer, beta1 = self.adam_optimizers[network], self.config.train.betas[0]
        lr_ratio = self.config.train.adam_lr_ratio if self.muon_momenta else 1
        optimizer.param_groups[0].update(lr=lr * lr_ratio, betas=(beta1, beta2))
        network.zero_grad()
        loss.backward(inputs=list(network.parameters()))
        for layer in network.modules():
            if isinstance(layer, SpectralNormMixin) and layer.u is not None:
                layer.u = power_iteration(layer.weight.detach(), layer.u)[1]
        optimizer.step()
        for weight in network.parameters():
            if weight in self.muon_momenta:
                momentum = self.muon_momenta[weight].lerp_(cast(Tensor, weight.grad), 1 - beta1)
                weight.data -= lr * orthogonalize(momentum, torch.bfloat16 if self.autocast else None)
        _normalize_all_filters(network)


def _normalize_all_filters(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, ForcedUnitNorm):
            layer.weight.data.copy_(normalize_filters(layer.weight.data))


def _compute_gradient_norm(scores: Tensor, images: Tensor) -> Tensor:
    return torch.autograd.grad(scores.sum(), images, create_graph=True)[0].flatten(1).norm(dim=1)


def orthogonalize(momentum: Tensor, precision: torch.dtype | None = None) -> Tensor:
    """Return Muon's direction for one weight."""
    matrix = (momentum.flatten(1) / (momentum.norm() + 1e-20)).to(precision or momentum.dtype)
    return run_newton_schulz(matrix[None]).to(momentum.dtype).view(momentum.shape) * max(matrix.shape) ** 0.5
