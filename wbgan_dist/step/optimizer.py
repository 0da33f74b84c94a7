"""Adam and Muon on a network's flat weight tensor, with replicated or ZeRO-sharded state.

With `train.optimizer=muon`, the weights that `is_muon_weight` selects follow Muon (Jordan et al., 2024), and
the others follow Adam at `train.adam_lr_ratio` times the learning rate. Adam's first moment is also Muon's
momentum, so both settings have the same state. This is the only module that calls DeepSpeed.
"""

import atexit
import os
import warnings
from argparse import Namespace
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
import torch.distributed as dist
from accelerate.utils import patch_environment
from torch import Tensor, nn

from wbgan_dist.config.schema import TrainConfig
from wbgan_dist.distributed.collectives import all_gather, broadcast, get_local_chunk, get_world_size
from wbgan_dist.models.state import FlatLayout, FunctionalModule, StateDict, Stateful, copy_state_dict
from wbgan_dist.step.compilation import Compiler
from wbgan_dist.step.muon import Muon
from wbgan_dist.system.errors import UserError

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


class Moments(NamedTuple):
    """Adam's moving averages of the gradient (`first`) and of its square (`second`)."""

    first: Tensor
    second: Tensor
    update_count: Tensor

    @classmethod
    def zeros_like(cls, weights: Tensor) -> Self:
        update_count = weights.new_zeros((), dtype=torch.int64)
        return cls(torch.zeros_like(weights), torch.zeros_like(weights), update_count)

    def to_state_dict(self, layout: FlatLayout) -> StateDict:
        moments: Mapping[str, Tensor] = {"first": self.first, "second": self.second}
        views = {f"{key}.{name}": x for key in moments for name, x in layout.split(moments[key]).items()}
        return views | {"updates": self.update_count}


def compute_adam_direction(
    gradient: Tensor, moments: Moments, beta1: float, beta2: Tensor, eps: float
) -> Tensor:
    """Update `moments` in place and return Adam's direction. `torch.optim.Adam` reads `beta2` on the host."""
    first, second, update_count = moments
    t, rate = update_count.add_(1).to(gradient.dtype), (1 - beta2).to(gradient.dtype)
    first.lerp_(gradient, 1 - beta1)
    second.lerp_(gradient.square(), rate)
    bias_correction = -torch.expm1(t * torch.log1p(-rate))  # 1 - beta2^t, without cancellation
    return first / (second / bias_correction).sqrt_().add_(eps).mul_(1 - beta1**t)


class FlatOptimizer(Stateful):
    """Averages the gradient over the ranks and applies Adam or Muon, with the state replicated on each rank.

    Every method is a collective. `muon_dtype` is the precision of the Newton-Schulz iterations. The
    network's unit-norm filters are renormalized after each update.
    """

    capturable = True  # in a CUDA graph

    def __init__(
        self,
        weights: Tensor,
        network: FunctionalModule,
        config: TrainConfig,
        compiler: Compiler,
        muon_dtype: torch.dtype | None = None,
    ) -> None:
        self.weights, self.network, self.layout, self.config = weights, network, network.weight_layout, config
        self.muon = Muon(self.layout.shapes, network.rows, muon_dtype) if config.optimizer == "muon" else None
        self.moments, self.apply_gradient = Moments.zeros_like(weights), compiler(self._apply_gradient)

    def start_update(self, gradient: Tensor, lr: Tensor, beta2: Tensor) -> Callable[[], None]:
        """Start to average `gradient`, and return a function that waits for that and updates the weights."""
        world_size = get_world_size()
        reduction = dist.all_reduce(gradient.div_(world_size), async_op=True) if world_size > 1 else None

        def finish_update() -> None:
            if reduction:
                reduction.wait()
            self.apply_gradient(self.weights, gradient, self.moments, lr, beta2)

        return finish_update

    def update(self, gradient: Tensor, lr: Tensor, beta2: Tensor) -> None:
        self.start_update(gradient, lr, beta2)()

    def _apply_gradient(
        self, weights: Tensor, gradient: Tensor, moments: Moments, lr: Tensor, beta2: Tensor
    ) -> None:
        direction = compute_adam_direction(gradient, moments, self.config.betas[0], beta2, self.config.eps)
        if self.muon:
            adam_direction = self._gather(direction * self.config.adam_lr_ratio)
            direction = self.muon.compute_direction(self._gather(moments.first), adam_direction)
            direction = self._get_partition(direction)
        updated = weights - direction * lr.to(weights.dtype)
        if (mask := self.network.unit_norm_mask) is not None:
            # Sums round differently on different devices, so all ranks use the scales of rank 0.
            scales = broadcast(self.network.rows.compute_scales(self._gather(updated), mask))
            updated = updated * self._get_partition(self.network.rows.expand(scales))
        weights.copy_(updated)

    def _gather(self, partition: Tensor) -> Tensor:
        """Return the full flat tensor from this rank's `partition`. Without ZeRO they are the same."""
        return partition

    def _get_partition(self, full: Tensor) -> Tensor:
        return full

    def state_dict(self) -> StateDict:
        """Return the full moments, which do not depend on the backend or the world size."""
        first, second, update_count = self.moments
        return Moments(self._gather(first), self._gather(second), update_count).to_state_dict(self.layout)


class ZeroOptimizer(FlatOptimizer):
    """ZeRO stage 1 or 2 through DeepSpeed: each rank updates, and holds the moments of, one partition."""

    capturable = False

    def __init__(self, weights: Tensor, network: FunctionalModule, config: TrainConfig, *args: Any) -> None:
        if weights.dtype != torch.float32:
            raise UserError(
                f"train.precision=fp64 requires train.backend=ddp, got {config.backend}: "
                "DeepSpeed updates weights in fp32."
            )
        self.parameter = nn.Parameter(weights.clone())  # DeepSpeed moves it into a padded buffer of its own
        self.optimizer = _CallbackOptimizer(self.parameter)
        self.engine = _create_engine(self.parameter, self.optimizer, stage=int(str(config.backend)[-1]))
        (self.partition,) = self.optimizer.param_groups[0]["params"]  # now only this rank's slice
        super().__init__(self.partition.detach(), network, config, *args)
        self.full_weights = weights

    def start_update(self, gradient: Tensor, lr: Tensor, beta2: Tensor) -> Callable[[], None]:
        """Update at once, because DeepSpeed reduces the gradient itself."""
        self.optimizer.callback = lambda: self.apply_gradient(
            self.weights, self.partition.grad, self.moments, lr, beta2
        )
        with torch.enable_grad():
            self.engine.backward(self.parameter.dot(gradient))  # a loss whose gradient is `gradient`
        self.engine.step()
        self.full_weights.copy_(self.parameter.detach())
        return lambda: None

    def _gather(self, partition: Tensor) -> Tensor:
        return all_gather(partition)[: len(self.full_weights)]

    def _get_partition(self, full: Tensor) -> Tensor:
        return get_local_chunk(nn.functional.pad(full, (0, get_world_size() * len(self.weights) - len(full))))

    @torch.no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Load the moments, and copy the network's current weights into DeepSpeed's buffers."""
        moments = Moments.zeros_like(self.full_weights)._replace(update_count=self.moments.update_count)
        copy_state_dict(moments.to_state_dict(self.layout), state_dict)
        self.parameter.copy_(self.full_weights)
        self.weights.copy_(self._get_partition(self.full_weights))
        self.moments.first.copy_(self._get_partition(moments.first))
        self.moments.second.copy_(self._get_partition(moments.second))


class _CallbackOptimizer(torch.optim.Optimizer):
    """DeepSpeed calls `step` between reducing the gradient and gathering the weights."""

    callback: Callable[[], None]

    def __init__(self, parameter: nn.Parameter) -> None:
        super().__init__([parameter], {})

    def step(self) -> None:  # type: ignore[override]
        self.callback()


def _create_engine(parameter: nn.Parameter, optimizer: _CallbackOptimizer, stage: int) -> "DeepSpeedEngine":
    deepspeed = _import_deepspeed(parameter.device)
    if not dist.is_initialized():  # DeepSpeed requires a process group at world size 1 too
        backend = "nccl" if parameter.is_cuda else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(dist.destroy_process_group)
    config = {
        "train_micro_batch_size_per_gpu": 1,  # required, and unused
        "gradient_clipping": 0,  # its default is 1
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": len(parameter),  # its default takes 2 GB
            "compute_grad_norm": False,  # it synchronizes with the GPU, and skips non-finite updates
        },
    }
    with patch_environment(local_rank=os.environ.get("LOCAL_RANK", "0")):
        engine, *_ = deepspeed.initialize(
            Namespace(device_rank=parameter.device.index or 0),  # not LOCAL_RANK: one GPU may be visible
            model=nn.ParameterList([parameter]),
            optimizer=optimizer,
            config=config,
        )
    return engine


def _import_deepspeed(device: torch.device) -> ModuleType:
    os.environ.setdefault("DS_ACCELERATOR", device.type)  # avoids an auto-detection warning on every rank
    try:
        import deepspeed
    except ModuleNotFoundError:
        raise UserError(
            'ZeRO needs DeepSpeed, which is not installed. Run `pip install ".[zero]"` in the source '
            "directory, or set train.backend=ddp."
        ) from None
    deepspeed.runtime.zero.utils.ZERO_SUPPORTED_OPTIMIZERS.append(_CallbackOptimizer)  # it is elementwise
    deepspeed.ops.__compatible_ops__ = {}  # unused; probing logs warnings, and building takes minutes
    warnings.filterwarnings("ignore", ".*all_gather_into_tensor.*", FutureWarning)  # called by DeepSpeed
    return deepspeed
