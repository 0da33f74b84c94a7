"""Spectral norm (Miyato et al., 2018): a weight divided by its largest singular value, sigma."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wbgan_dist.system.gpu import validate_triton_kernel

EPS = 1e-6


def power_iteration(weight: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    """Return sigma, differentiable in `weight`, and the next estimate of the left singular vector `u`."""
    matrix = weight.flatten(1)
    left_vector = matrix @ F.normalize(u @ matrix.detach(), dim=0, eps=EPS)
    return left_vector.norm(), F.normalize(left_vector.detach(), dim=0, eps=EPS)


def apply_spectral_norm(weights: list[Tensor], u_vectors: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Return (weight / sigma, next `u`) for each of `weights`: `power_iteration`, batched over the layers."""
    if not weights:
        return []
    matrices = [weight.detach().flatten(1) for weight in weights]
    flat_right, flat_left, (right_norms, left_norms) = _compute_products_and_norms(matrices, u_vectors)
    right_vectors = flat_right.split([matrix.shape[1] for matrix in matrices])
    left_vectors = flat_left.split([matrix.shape[0] for matrix in matrices])
    # The compiler makes one kernel of each `_foreach_div`.
    u_vectors = list(torch._foreach_div(left_vectors, left_norms.unbind()))
    sigmas = (left_norms / right_norms).unbind()
    vs = [right / norm for right, norm in zip(right_vectors, right_norms, strict=True)]
    quotients = torch._foreach_div([weight.detach() for weight in weights], sigmas)
    return list(
        zip(map(_DivideBySigma.apply, quotients, weights, sigmas, u_vectors, vs), u_vectors, strict=True)
    )


def compute_power_products(matrices: list[Tensor], u_vectors: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the concatenation of u W over the layers, and that of W (u W)."""
    right_vectors = [u @ matrix for matrix, u in zip(matrices, u_vectors, strict=True)]
    left_vectors = [matrix @ right for matrix, right in zip(matrices, right_vectors, strict=True)]
    return torch.cat(right_vectors), torch.cat(left_vectors)


@torch.library.custom_op("wbgan::compute_products_and_norms", mutates_args=())
def _compute_products_and_norms(
    matrices: list[Tensor], u_vectors: list[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """`compute_power_products` and their norms. A custom operator avoids compiling a kernel per shape."""
    shares_storage = len({matrix.untyped_storage().data_ptr() for matrix in matrices}) == 1
    is_supported = u_vectors[0].is_cuda and shares_storage and all(map(Tensor.is_contiguous, matrices))
    use_triton = is_supported and _is_triton_usable(u_vectors[0].device)
    right, left = (_compute_products_with_triton if use_triton else compute_power_products)(
        matrices, u_vectors
    )
    rows, columns = zip(*(matrix.shape for matrix in matrices), strict=True)
    norms = torch._foreach_norm(right.split(columns) + left.split(rows))
    return right, left, torch.stack(norms).clamp(min=EPS**2).view(2, -1)


@_compute_products_and_norms.register_fake
def _(matrices: list[Tensor], u_vectors: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    right, left = (u_vectors[0].new_empty(sum(matrix.shape[axis] for matrix in matrices)) for axis in (1, 0))
    return right, left, u_vectors[0].new_empty(2, len(u_vectors))


def _compute_products_with_triton(matrices: list[Tensor], u_vectors: list[Tensor]) -> tuple[Tensor, Tensor]:
    from wbgan_dist.models import kernel

    return kernel.compute_power_products(matrices, u_vectors)


@cache
def _is_triton_usable(device: torch.device) -> bool:
    values = torch.arange(900, device=device).sin().abs()
    arguments = [values[:600].view(2, 300), values[600:].view(20, 15)], [values[:2], values[:20]]
    return validate_triton_kernel(
        "spectral norm",
        lambda: torch.cat(_compute_products_with_triton(*arguments)),
        torch.cat(compute_power_products(*arguments)),
    )


class _DivideBySigma(torch.autograd.Function):
    """Attaches to the precomputed `quotient` the gradient of W / sigma, where sigma = u W v."""

    @staticmethod
    def forward(ctx: Any, quotient: Tensor, weight: Tensor, sigma: Tensor, u: Tensor, v: Tensor) -> Tensor:
        ctx.save_for_backward(weight, sigma, u, v)
        return quotient.view_as(quotient)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        weight, sigma, u, v = ctx.saved_tensors
        projection = (grad_output * weight).sum() / sigma
        return None, (grad_output - torch.outer(projection * u, v).view_as(weight)) / sigma, None, None, None
