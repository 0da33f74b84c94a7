"""Checkpointable training state, and networks as pure functions of flat tensors.

With one flat tensor of weights, a network of any depth needs one all-reduce, Adam kernel and EMA update.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.func import functional_call

from wbgan_dist.models.layers import ForcedUnitNorm, SpectralNormMixin, normalize_filters, set_precision
from wbgan_dist.models.rows import FlatRows
from wbgan_dist.models.spectral import apply_spectral_norm
from wbgan_dist.system.errors import UserError

StateDict = dict[str, Tensor]


class Stateful(ABC):
    """A component of the training state. Saving, loading and CUDA graph capture all use its `state_dict`."""

    @abstractmethod
    def state_dict(self) -> StateDict:
        """Return the live tensors or views of them, not copies."""

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        copy_state_dict(self.state_dict(), state_dict)


@torch.no_grad()
def copy_state_dict(target: StateDict, source: Mapping[str, Tensor]) -> None:
    """Copy a checkpoint's tensors in place, because CUDA graphs hold the addresses of `target`'s."""
    for name in sorted({*target, *source}):
        actual, expected = (tuple(s[name].shape) if name in s else "no such tensor" for s in (source, target))
        if actual != expected:
            raise UserError(
                f"Shape mismatch for {name}: the checkpoint has {actual}, the model has {expected}. "
                "Use the architecture that the checkpoint was saved with."
            )
    for name, tensor in target.items():
        tensor.copy_(source[name])


class FlatLayout:
    """Converts between named tensors and their concatenation in one flat tensor."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.shapes = {name: tensor.shape for name, tensor in tensors.items()}

    def split(self, flat: Tensor) -> StateDict:
        chunks = flat.split([shape.numel() for shape in self.shapes.values()])
        return {name: x.view(shape) for (name, shape), x in zip(self.shapes.items(), chunks, strict=True)}

    def join(self, tensors: Mapping[str, Tensor], like: Tensor) -> Tensor:
        chunks = (tensors[name].detach().flatten().to(like) for name in self.shapes)
        return torch.cat([like.new_empty(0), *chunks])


class FlatState(NamedTuple):
    weights: Tensor
    spectral_u: Tensor  # the singular vectors of spectral norm


class FunctionalModule(Stateful):
    """A module as a function of a `FlatState`. `frozen` weights stay in it, and get a zero gradient."""

    def __init__(
        self, module: nn.Module, precision: torch.dtype | None = None, frozen: Collection[str] = ()
    ) -> None:
        self.module = module
        set_precision(module, precision)
        self.spectral_weight_names = {  # by the name of the layer's singular vector
            f"{name}.u": f"{name}.weight"
            for name, layer in module.named_modules()
            if isinstance(layer, SpectralNormMixin) and layer.u is not None
        }
        state, like = module.state_dict(), next(module.parameters())
        weights = {
            name: weight
            for name, weight in module.named_parameters()
            if weight.requires_grad or name in self.spectral_weight_names.values()
        }
        self.frozen = [name for name, w in weights.items() if name in frozen or not w.requires_grad]
        self.filter_rms = {  # of the unit-norm layers' weights in the forward pass
            f"{name}.weight": layer.filter_rms
            for name, layer in module.named_modules()
            if isinstance(layer, ForcedUnitNorm) and f"{name}.weight" in weights
        }
        self.weight_layout = FlatLayout(weights)
        self.spectral_u_layout = FlatLayout({name: state[name] for name in self.spectral_weight_names})
        flat_weights = self.weight_layout.join(state, like)
        self.flat_state = FlatState(flat_weights, self.spectral_u_layout.join(state, like))
        self.unit_norm_mask = None  # 1 for each row that the optimizer renormalizes
        if unit_norm_names := self.filter_rms.keys() - self.frozen:
            self.unit_norm_mask = self.rows.make_row_values(dict.fromkeys(unit_norm_names, 1))
        self.normalize_filters()

    def normalize_filters(self) -> None:
        """Call this after setting weights that no update produced. The forward pass assumes unit norms."""
        for name, weight in self.weight_layout.split(self.flat_state.weights).items():
            if name in self.filter_rms:
                weight.copy_(normalize_filters(weight))

    @cached_property
    def rows(self) -> FlatRows:
        """Lazy, because its index is as large as the weights."""
        return FlatRows(self.weight_layout.shapes, self.flat_state.weights)

    def normalize(self, state: FlatState) -> tuple[StateDict, Tensor]:
        """Return the named weights with spectral norm applied, and `spectral_u` after its power iteration."""
        mask = self.unit_norm_mask
        flat = state.weights if mask is None else self.rows.project_gradient(state.weights, mask)
        weights = self.weight_layout.split(flat)
        u_vectors = self.spectral_u_layout.split(state.spectral_u)
        weights |= {name: weights[name].detach() for name in self.frozen}
        matrices = [weights[name] for name in self.spectral_weight_names.values()]
        normalized = apply_spectral_norm(matrices, list(u_vectors.values()))
        for (u_name, name), pair in zip(self.spectral_weight_names.items(), normalized, strict=True):
            weights[name], u_vectors[u_name] = pair
        return weights, self.spectral_u_layout.join(u_vectors, state.spectral_u)

    def __call__(self, weights: StateDict, inputs: Tensor | list[Tensor], labels: Tensor) -> Tensor:
        """Run the module with `weights` from `normalize`."""
        # With u=None, the layers do not apply spectral norm a second time.
        no_u_vectors = cast(StateDict, dict.fromkeys(self.spectral_weight_names))
        prenormalized = {f"{name}_override": weights[name] * rms for name, rms in self.filter_rms.items()}
        return functional_call(self.module, weights | no_u_vectors | prenormalized, (inputs, labels))

    def state_dict(self) -> StateDict:
        """Return the module's state dict, with views of `flat_state` as its weights and singular vectors."""
        weights = self.weight_layout.split(self.flat_state.weights)
        return self.module.state_dict() | weights | self.spectral_u_layout.split(self.flat_state.spectral_u)


class EMA(Stateful):
    """The exponential moving average of a network's weights."""

    def __init__(self, network: FunctionalModule) -> None:
        self.network, self.weights = network, network.flat_state.weights.clone()

    def update(self, rate: Tensor) -> None:
        self.weights.lerp_(self.network.flat_state.weights, rate.to(self.weights.dtype))

    def state_dict(self) -> StateDict:
        return self.network.state_dict() | self.network.weight_layout.split(self.weights)
