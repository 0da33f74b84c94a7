"""The architecture registry, and the validation of plug-in architectures.

A generator maps (latents, labels) to images, and a critic maps (images, labels) to scores.
"""

import inspect
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from wbgan_dist.config.plugins import capture_python_state, check_signature, is_plugin, resolve_component
from wbgan_dist.config.schema import ModelConfig
from wbgan_dist.distributed.collectives import disable_collectives
from wbgan_dist.models.biggan import biggan
from wbgan_dist.models.dcgan import dcgan
from wbgan_dist.models.norms import BatchNorm, MinibatchStd
from wbgan_dist.models.r3gan import r3gan
from wbgan_dist.models.resnet import resnet
from wbgan_dist.models.wbgan import wbgan
from wbgan_dist.system.errors import UserError

VALIDATION_BATCH_SIZE = 4
MAX_CRITIC_OUTPUTS = 16  # the loss is traced once for each

# (shape, width, num_classes) -> (generator, critic). The generator's attribute `latents` is its input size.
Architecture = Callable[..., tuple[nn.Module, nn.Module]]
ARCHITECTURES: dict[str, Architecture] = {
    "resnet": resnet,
    "wbgan": wbgan,
    "dcgan": dcgan,
    "dcgan-nonorm": partial(dcgan, norm=nn.Identity),
    "biggan": biggan,
    "r3gan": r3gan,
}
ARCHITECTURES_WITHOUT_BATCH_STATISTICS = ("resnet", "wbgan", "r3gan")


def build_networks(
    model: ModelConfig, num_classes: int, seed: int = 0, validate_plugin: bool = True
) -> tuple[nn.Module, nn.Module]:
    """Return (generator, critic). Training needs `validate_plugin`, and inference does not."""
    architecture = resolve_component(ARCHITECTURES, model.arch, "architecture")
    check_signature(architecture, model.arch, "resolution, width, classes")
    takes_shape = next(iter(inspect.signature(architecture).parameters), None) == "shape"
    if not takes_shape and not model.shape.is_square_rgb:
        raise UserError(
            f"model.arch={model.arch} supports only square RGB images, got {model.shape}. For other shapes, "
            "name its first parameter `shape`: it then has `height`, `width` and `channels`."
        )
    arguments = model.shape if takes_shape else model.resolution, model.width, max(num_classes, 1)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        networks = architecture(*arguments)
        if validate_plugin and is_plugin(model.arch):
            validate_networks(*architecture(*arguments), model)
    return networks


@torch.no_grad()
@disable_collectives()
def validate_networks(generator: nn.Module, critic: nn.Module, model: ModelConfig) -> None:
    """Reject networks whose output would depend on the world size, on compilation or on resuming.

    Mutates the parameters of `generator` and `critic`; pass copies.
    """

    def make_error(problem: str) -> UserError:
        return UserError(f"The architecture {model.arch} cannot be trained: {problem}")

    latent_dim = getattr(generator, "latents", None)
    if not isinstance(latent_dim, int):
        raise make_error(
            f"its generator's attribute `latents` (its input size) must be an int, got {latent_dim!r}."
        )
    shape = model.shape
    images = 2 * torch.rand(VALIDATION_BATCH_SIZE, shape.channels, shape.height, shape.width) - 1
    test_cases = {
        "generator": (generator, torch.randn(VALIDATION_BATCH_SIZE, latent_dim), images.shape),
        "critic": (critic, images, (VALIDATION_BATCH_SIZE,)),
    }
    for role, (network, inputs, output_shape) in test_cases.items():
        for weight in network.parameters():
            if weight.requires_grad and not weight.any():  # a zero-initialized gate would mask its branch
                weight.normal_(std=0.01)
        problem = _find_unsupported_layer(network) or _find_forward_error(
            network, inputs, tuple(output_shape)
        )
        if problem := problem or _find_batch_dependence(network, inputs):
            raise make_error(f"its {role} {problem}")


def _find_unsupported_layer(network: nn.Module) -> str | None:
    for layer in network.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            return (
                f"has {type(layer).__name__}, whose statistics would cover only one process's images. "
                "Use wbgan_dist.models.norms.BatchNorm, which uses the global batch's statistics."
            )
    if len(list(network.named_parameters(remove_duplicate=False))) > len(list(network.parameters())):
        return "has a parameter with two names. Keep a shared layer in one attribute, and call it twice."
    return None


def _find_forward_error(network: nn.Module, inputs: Tensor, expected_shape: tuple[int, ...]) -> str | None:
    initial_state = [torch.get_rng_state(), *(buffer.clone() for buffer in network.buffers())]
    first = _run_forward(network, inputs)
    is_critic = len(expected_shape) == 1
    has_several_outputs = is_critic and first.ndim == 2 and 1 < first.shape[1] <= MAX_CRITIC_OUTPUTS
    if (first[:, 0] if has_several_outputs else first).shape != expected_shape:
        alternative = f", or 2 to {MAX_CRITIC_OUTPUTS} scores for each" if is_critic else ""
        return (
            f"must return the shape {expected_shape} for {len(inputs)} inputs{alternative}, "
            f"got {tuple(first.shape)}."
        )
    if not all(map(torch.equal, initial_state, [torch.get_rng_state(), *network.buffers()])):
        return (
            "uses random numbers or modifies its buffers. Remove dropout. For noise inputs use "
            "wbgan_dist.models.noise.make_noise, and for spectral norm the layers of "
            "wbgan_dist.models.layers with spectral=True."
        )
    state = _capture_module_state(network)  # after the first call, which may fill a cache
    second = _run_forward(network, inputs)
    changed = [name for name, value in _capture_module_state(network).items() if state.get(name) != value]
    if changed or _exceeds_tolerance(first, second, 1e-5):
        return (
            f"changes {changed[0] if changed else 'its result'} from call to call. Python state is constant "
            "once compiled, and is not checkpointed. Use only the inputs, parameters and constant buffers."
        )
    return None


def _find_batch_dependence(network: nn.Module, inputs: Tensor) -> str | None:
    for layer in network.modules():
        if isinstance(layer, BatchNorm):
            layer.eval()  # its batch dependence is allowed, because it is independent of the world size
        if isinstance(layer, MinibatchStd):  # likewise
            layer.register_forward_hook(lambda _, args, y: torch.cat([args[0], 0 * y[:, -1:]], 1))
    outputs = _run_forward(network, inputs)
    # The first input's output, in a batch of copies of that input, followed by the unchanged other outputs.
    mixed_outputs = torch.cat([_run_forward(network, inputs[[0] * len(inputs)])[:1], outputs[1:]])
    half_outputs = torch.cat([_run_forward(network, half) for half in inputs.chunk(2)])
    if _exceeds_tolerance(outputs, mixed_outputs, 1e-5) or _exceeds_tolerance(outputs, half_outputs, 1e-3):
        return (
            "has an output that depends on the rest of its batch, and so on the number of processes. Use "
            "BatchNorm and MinibatchStd from wbgan_dist.models.norms, which see the global batch."
        )
    return None


def _run_forward(network: nn.Module, inputs: Tensor) -> Tensor:
    return network(inputs.clone(), torch.zeros(len(inputs), dtype=torch.long))


def _exceeds_tolerance(first: Tensor, second: Tensor, tolerance: float) -> bool:
    return bool((first - second).abs().max() > tolerance * first.abs().max())


def _capture_module_state(network: nn.Module) -> dict[str, str]:
    builtin_keys = tuple(f".{name}" for name in vars(nn.Module()))
    layers = [capture_python_state(layer, path or "self") for path, layer in network.named_modules()]
    return {key: value for state in layers for key, value in state.items() if not key.endswith(builtin_keys)}
