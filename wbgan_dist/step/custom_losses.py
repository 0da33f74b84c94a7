"""Resolve the adversarial loss and the penalty by name, and validate loss plug-ins at start-up."""

from collections.abc import Callable

import torch
from torch import Tensor

from wbgan_dist.config.plugins import capture_python_state, check_signature, is_plugin, resolve_component
from wbgan_dist.config.schema import Config
from wbgan_dist.distributed.collectives import disable_collectives
from wbgan_dist.objective import ADVERSARIAL_LOSSES, PENALTIES, AdversarialLoss, Augment, Critic, ImageBatches
from wbgan_dist.step.compilation import list_tensors
from wbgan_dist.system.errors import UserError

# (critic, real, fake, mix) -> (the real scores and then the fake scores, the mean penalty)
PenaltyPlugin = Callable[[Critic, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
SIGNATURES = {"adversarial loss": "real, fake", "bound": "fake, real", "penalty": "critic, real, fake, mix"}


def resolve_adversarial_loss(config: Config) -> AdversarialLoss:
    return resolve_component(ADVERSARIAL_LOSSES, config.loss.adversarial, "adversarial loss")


def resolve_penalty(config: Config) -> Callable[[Critic, Augment, ImageBatches, Tensor], Tensor]:
    if not is_plugin(config.loss.penalty):
        return PENALTIES[config.loss.penalty]
    plugin: PenaltyPlugin = resolve_component({}, config.loss.penalty, "penalty")

    def compute_penalty_rows(critic: Critic, augment: Augment, images: ImageBatches, mix: Tensor) -> Tensor:
        images = augment(images)
        scores, mean = plugin(critic, images["real"], images["fake"], mix)
        return torch.column_stack([*scores.chunk(2), mean.expand_as(mix)])

    return compute_penalty_rows


@disable_collectives()
@torch.enable_grad()
def validate_custom_losses(config: Config, device: torch.device) -> None:
    """Reject a plug-in whose result would depend on compilation, on resuming or on the world size."""
    loss, shape, rng = config.loss, config.model.shape, torch.Generator().manual_seed(0)
    if not any(map(is_plugin, (loss.adversarial, loss.penalty, loss.bound))):
        return
    size = 2, 4, shape.channels, shape.height, shape.width
    contrast = torch.linspace(0.25, 1, 4).view(4, 1, 1, 1)  # so that the batch's halves differ
    real, fake = (contrast * (2 * torch.rand(size, generator=rng) - 1)).to(device)
    mix = torch.rand(4, generator=rng).to(device)

    def critic(images: Tensor) -> Tensor:
        return images.pow(3).mean((2, 3)).sum(1).exp()

    if is_plugin(name := loss.adversarial):
        scores = critic(real), critic(fake.clone().requires_grad_()).clone()
        _, generator_loss = _validate_plugin(name, "adversarial loss", scores, [(), ()])
        if not (generator_loss.requires_grad or loss.generator_weight):
            raise UserError(
                f"The generator's loss, the second result of {name}, has no gradient with respect to `fake`. "
                "Compute it from `fake` without detach(): each loss updates only its own network."
            )
    if is_plugin(name := str(loss.bound)):
        _validate_plugin(name, "bound", (fake, real), [()])
    if is_plugin(name := loss.penalty):
        _, full_mean = _validate_plugin(name, "penalty", (critic, real, fake, mix), [(8,), ()])
        half_means = [
            _validate_plugin(name, "penalty", (critic, real[half], fake[half], mix[half]), [(4,), ()])[1]
            for half in (slice(2), slice(2, None))
        ]
        if (sum(half_means) / 2 - full_mean).abs() > 1e-4 * full_mean.abs():
            raise UserError(
                f"The penalty {name} is not a mean over images, so it would depend on the number of "
                "processes. Compute a value for each image from that image alone, and return their mean."
            )


def _validate_plugin(
    name: str, component: str, arguments: tuple, expected_shapes: list[tuple]
) -> list[Tensor]:
    """Call the plug-in twice on `arguments`, check that it is stateless, and return its outputs."""
    plugin: Callable[..., object] = resolve_component({}, name, component)
    check_signature(plugin, name, SIGNATURES[component])
    results = list_tensors(plugin(*arguments))
    if (shapes := [tuple(result.shape) for result in results]) != expected_shapes:
        raise UserError(
            f"The {component} {name} must return tensors of shapes {expected_shapes}, got {shapes}."
        )
    state = capture_python_state(plugin, name)  # after the first call, which may fill a cache
    repeated = list_tensors(plugin(*arguments))
    changed = [key for key, value in capture_python_state(plugin, name).items() if state.get(key) != value]
    if changed or any(((a - b).abs() > 1e-5 * a.abs()).any() for a, b in zip(results, repeated, strict=True)):
        raise UserError(
            f"The {component} {name} changes {changed[0] if changed else 'its result'} from call to call. "
            "Python state is constant once compiled, and is not checkpointed. Use only the arguments. For a "
            "time-varying value, use schedule.penalty_weight, schedule.bound_scale or loss.penalty_every."
        )
    return results
