"""One step of Algorithm 1 (critic updates, generator update, EMA), and meters for its loss terms."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import cast

import torch
from torch import Tensor

from wbgan_dist.config.plugins import is_plugin
from wbgan_dist.config.schema import Config
from wbgan_dist.distributed.collectives import all_gather
from wbgan_dist.distributed.context import DistributedContext
from wbgan_dist.models import build_networks
from wbgan_dist.models.state import EMA, FunctionalModule, StateDict, Stateful
from wbgan_dist.models.transfer import find_frozen_weights
from wbgan_dist.objective import CriticTerms, GeneratorTerms
from wbgan_dist.step.batch import Batch, UpdateInputs
from wbgan_dist.step.compilation import Compiler, list_tensors
from wbgan_dist.step.cuda_graphs import CudaGraphPool
from wbgan_dist.step.custom_losses import validate_custom_losses
from wbgan_dist.step.gradients import GradientResult, bind_gradients, generate_fake_batches
from wbgan_dist.step.optimizer import FlatOptimizer, ZeroOptimizer
from wbgan_dist.step.schedule import PenaltyWeightController, ScheduleValues, compute_schedule
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.gpu import configure_cudnn

GRADIENT_NORM_SUFFIX = "_gradient_norm"  # these terms differ by rank, so they are checked but not logged
MAX_BATCHES_PER_PASS = 5  # limits the memory of a generator pass that serves several critic updates


class DivergenceError(UserError):
    def __init__(self, step: int, term: str) -> None:
        super().__init__(
            f"Training diverged in step {step}: {term} is not finite. No checkpoint contains that step."
        )
        self.step = step


class Meter:
    """Running sums of one network's loss terms. They stay on the device until they are read."""

    def __init__(self, names: Sequence[str], updates_per_step: int, like: Tensor) -> None:
        self.names, self.updates_per_step = names, updates_per_step
        # A column per term. Rows: the sum, the number of values, and the updates with a non-finite sum.
        self.totals = like.new_zeros(3, len(names), dtype=torch.float64)
        self.zero, self.one = like.new_zeros(()), like.new_ones(())

    def add(self, result: GradientResult) -> None:
        terms = [*result.terms, result.norm]
        values = [self.zero if term is None else term for term in terms]
        counts = [self.zero if term is None else self.one for term in terms]
        self.totals[:2].add_(torch.stack(values + counts).view(2, -1))
        self.totals[2].add_((0 * self.totals[0]).isnan())  # 0 × x is NaN if x is NaN or infinite


class Meters(Stateful):
    def __init__(self, critic_steps: int, like: Tensor) -> None:
        self.critic = Meter([*CriticTerms._fields, f"critic{GRADIENT_NORM_SUFFIX}"], critic_steps, like)
        self.generator = Meter([*GeneratorTerms._fields, f"generator{GRADIENT_NORM_SUFFIX}"], 1, like)
        self.meters = self.critic, self.generator

    def check_finite(self, step: int, context: DistributedContext) -> None:
        """Synchronize with the device, and raise on every rank for any rank's earliest non-finite term."""
        failures = []
        for meter_index, meter in enumerate(self.meters):
            for term_index, count in enumerate(meter.totals[2].tolist()):
                if count:
                    first_step = step + 1 - math.ceil(count / meter.updates_per_step)
                    failures.append((first_step, meter_index, -count, term_index, meter.names[term_index]))
        if failures := list(chain.from_iterable(context.all_gather_object(failures))):
            first_step, *_, name = min(failures)
            raise DivergenceError(first_step, name)

    def pop_means(self, step: int, context: DistributedContext) -> dict[str, float | None]:
        """Return each term's mean since the last call, or None if it was not computed, and reset the sums."""
        self.check_finite(step, context)
        means = {}
        for meter in self.meters:
            for name, (total, count, _) in zip(meter.names, meter.totals.T.tolist(), strict=True):
                if not name.endswith(GRADIENT_NORM_SUFFIX):
                    means[name] = total / count if count else None
            meter.totals.zero_()
        return means

    def state_dict(self) -> StateDict:
        return {
            name: row for meter in self.meters for name, row in zip(meter.names, meter.totals.T, strict=True)
        }

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """A term that `state_dict` lacks keeps its initial value of zero."""
        super().load_state_dict({name: state_dict.get(name, row) for name, row in self.state_dict().items()})


class TrainingStep(ExitStack):
    """Holds all mutable training state. Closing it releases its CUDA graphs."""

    def __init__(
        self, config: Config, num_classes: int, device: torch.device, compiler: Compiler | None = None
    ) -> None:
        super().__init__()
        self.config, loss, train, on_gpu = config, config.loss, config.train, device.type == "cuda"
        self.precision = _resolve_precision(train.precision, device)
        self.dtype = torch.float64 if self.precision == "fp64" else torch.float32
        amp_dtype = torch.bfloat16 if self.precision == "bf16" else None
        self.compiled = on_gpu if train.compile == "auto" else train.compile
        self.num_classes, self.device = num_classes, device
        compiler = self.compiler = compiler or (Compiler() if self.compiled else Compiler(None))

        validate_custom_losses(config, torch.device("cpu") if device.type == "meta" else device)
        modules = build_networks(config.model, num_classes, config.seed)
        self.generator, self.critic = (
            FunctionalModule(module.to(device, self.dtype), amp_dtype, frozen)
            for module, frozen in zip(modules, find_frozen_weights(*modules, train.freeze), strict=True)
        )
        self.latent_dim = cast(int, self.generator.module.latents)
        self.ema = EMA(self.generator)

        def make_optimizer(network: FunctionalModule) -> FlatOptimizer:
            optimizer_class = FlatOptimizer if train.backend in (None, "ddp") else ZeroOptimizer
            return optimizer_class(network.flat_state.weights, network, train, compiler, amp_dtype)

        self.generator_optimizer = make_optimizer(self.generator)
        self.critic_optimizer = make_optimizer(self.critic)
        self.meters = Meters(train.critic_steps, self.ema.weights)
        self.stateful_components: dict[str, Stateful] = {  # file names in checkpoints, in load order
            "generator": self.generator,
            "average": self.ema,
            "critic": self.critic,
            "generator_adam": self.generator_optimizer,  # the "*_adam" files also hold Muon's momentum
            "critic_adam": self.critic_optimizer,
            "meters": self.meters,
        }
        self.controller = None
        if loss.clip_target:
            initial_weight = compute_schedule(config, 0).penalty_weight
            self.controller = PenaltyWeightController(loss.clip_target, initial_weight, device)
            self.stateful_components["controller"] = self.controller

        self.feature_critic = None
        if config.model.feature_critic != "none":
            from wbgan_dist.step.features import make_feature_critic  # timm takes a second to import

            self.feature_critic = make_feature_critic(config, num_classes, device, self.dtype, amp_dtype)
            self.feature_critic_optimizer = make_optimizer(self.feature_critic.heads)
            self.stateful_components["feature_critic"] = self.feature_critic.heads
            self.stateful_components["feature_critic_adam"] = self.feature_critic_optimizer

        features = None
        if config.sinkhorn.features != "pixels":
            from wbgan_dist.step.features import FeatureMaps  # timm takes a second to import

            features = FeatureMaps(config.sinkhorn, config.model.shape, device, amp_dtype or self.dtype)
        (
            self.compute_critic_gradient,
            self.compute_feature_critic_gradient,
            self.compute_generator_gradient,
        ) = bind_gradients(config, self.generator, self.critic, features, self.feature_critic, compiler)
        self.generate_fake_batches = compiler(partial(generate_fake_batches, self.generator))
        self.update: Callable[[Batch], list[Tensor]] = self.run_updates
        solves_on_host = "exact" in loss.distances or config.sinkhorn.solver != "builtin"
        self.captured = on_gpu and self.compiled and train.cuda_graph and not solves_on_host
        if self.captured:
            self.capture()

    def step(self, batch: Batch) -> None:
        with self.configure_torch():
            self.update(batch)

    @contextmanager
    def configure_torch(self) -> Iterator[None]:
        with (
            torch.no_grad(),
            torch.autograd.set_multithreading_enabled(False),  # a backward pass may compile, or be captured
            configure_cudnn(tune=True, deterministic=self.config.train.deterministic),
        ):
            yield

    def run_updates(self, batch: Batch) -> list[Tensor]:
        """Return the last critic and generator gradients, with which `CudaGraphPool` validates a replay."""
        schedule, update_count = ScheduleValues(*batch.schedule_values), len(batch.real)
        for index, fake in enumerate(self._generate_shared_fakes(batch)):
            inputs = batch.get_update_inputs(index, self.config.data.flip, self.dtype)._replace(fake=fake)
            all_real = self.gather_reals(inputs)
            penalty_weight = self.controller.weight if self.controller else schedule.penalty_weight
            critic_result = self.compute_critic_gradient(
                inputs, all_real, penalty_weight, schedule.bound_scale
            )
            rates = schedule.critic_lr, schedule.beta2
            pending_updates = [self.critic_optimizer.start_update(critic_result.gradient, *rates)]
            self.critic.flat_state.spectral_u.copy_(critic_result.spectral_u)
            if self.feature_critic:  # overlaps with the all-reduce of the critic's gradient
                feature_result = self.compute_feature_critic_gradient(inputs._replace(penalize=False))
                pending_updates.append(
                    self.feature_critic_optimizer.start_update(feature_result.gradient, *rates)
                )
                terms = critic_result.terms._replace(**feature_result.terms._asdict())
                critic_result = critic_result._replace(terms=terms)
            for finish_update in pending_updates:  # the first overlaps with the second's all-reduce
                finish_update()
            self.meters.critic.add(critic_result)
            if self.controller:
                self.controller.update(cast(CriticTerms, critic_result.terms).clipped)

        inputs = batch.get_update_inputs(update_count, self.config.data.flip, self.dtype)
        generator_result = self.compute_generator_gradient(inputs, all_real)
        self.generator_optimizer.update(generator_result.gradient, schedule.generator_lr, schedule.beta2)
        self.generator.flat_state.spectral_u.copy_(generator_result.spectral_u)
        self.meters.generator.add(generator_result)
        self.ema.update(schedule.ema_rate)
        return [critic_result.gradient, generator_result.gradient]

    def _generate_shared_fakes(self, batch: Batch) -> Iterable[Tensor | None]:
        """Return the fakes of each critic update from one pass, or None for each if it must generate them."""
        config, update_count = self.config, len(batch.real)
        is_shared = update_count > 1 or self.feature_critic is not None
        is_supported = config.train.accumulate == 1 and not is_plugin(config.model.arch)
        if is_shared and is_supported and update_count <= MAX_BATCHES_PER_PASS:
            latents = batch.noise.latents[:update_count].to(self.dtype)
            return self.generate_fake_batches(self.generator.flat_state, latents, batch.labels)
        return [None] * update_count

    def gather_reals(self, inputs: UpdateInputs) -> Tensor:
        """All-gather the uint8 real images. Return an empty batch if no loss term compares pixels."""
        if not self.config.compares_pixels:
            return inputs.real[:0]
        return all_gather(inputs.real.movedim(1, 3)).movedim(3, 1)

    def capture(self, pool_class: type[CudaGraphPool] = CudaGraphPool) -> None:
        """Capture the step in a CUDA graph, or only its two gradients if the optimizer is not capturable."""
        if self.critic_optimizer.capturable:
            graphs = pool_class(list_tensors(self.state_dict()))
            self.update = graphs.capture_function(self.run_updates)
        else:
            graphs = pool_class([])
            self.compute_critic_gradient = graphs.capture_function(self.compute_critic_gradient)
            self.compute_generator_gradient = graphs.capture_function(self.compute_generator_gradient)
        self.callback(graphs.release)

    def state_dict(self) -> dict[str, StateDict]:
        """A collective. The tensors are on the device, and the next step may modify them."""
        return {name: component.state_dict() for name, component in self.stateful_components.items()}

    def load_state_dict(self, state_dict: Mapping[str, Mapping[str, Tensor]]) -> None:
        """A component that `state_dict` lacks is left unchanged."""
        for name, component in self.stateful_components.items():
            if name in state_dict:
                component.load_state_dict(state_dict[name])

    def normalize_filters(self) -> None:
        """Restore the unit norms, which pretrained weights lack if they are an average or a slice."""
        for component in self.stateful_components.values():
            if isinstance(component, FunctionalModule):
                component.normalize_filters()

    def check_replicas(self, context: DistributedContext) -> None:
        """Raise on every rank unless all ranks hold bitwise identical, finite weights."""
        components = self.stateful_components.values()
        weights = [x.flat_state.weights for x in components if isinstance(x, FunctionalModule)]
        checksums = context.all_gather_object(
            [(int(w.view(torch.int32).sum()), bool(w.isfinite().all())) for w in weights]
        )
        if mismatched_ranks := [rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]]:
            raise UserError(
                f"Process {mismatched_ranks[0]} no longer holds the same weights as process 0, so no "
                "checkpoint was saved. Its device may be faulty. Run the same command without that device to "
                "resume from the last checkpoint."
            )
        if not all(finite for _, finite in checksums[0]):
            raise UserError("The weights are not finite, so no checkpoint was saved. Lower train.lr.")


def _resolve_precision(setting: str, device: torch.device) -> str:
    has_bf16 = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    if setting == "bf16" and not has_bf16:
        raise UserError(
            f"{torch.cuda.get_device_name(device)} does not support train.precision=bf16. Use fp32."
        )
    if setting != "auto":
        return setting
    return "bf16" if device.type == "cuda" and has_bf16 else "fp32"
