"""Operations on the rows of all the weights in a flat tensor, each in one kernel for all weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


class FlatRows:
    """A row is `weight[i]`, such as a filter. A weight with fewer than two dimensions is a single row."""

    def __init__(self, shapes: Mapping[str, torch.Size], like: Tensor) -> None:
        self.names, self.like = list(shapes), like.new_empty(0)
        matrix_shapes = torch.tensor([get_matrix_shape(shape) for shape in shapes.values()])
        self.row_counts, column_counts = matrix_shapes.unbind(1)
        lengths = column_counts.repeat_interleave(self.row_counts)
        self.row_lengths = lengths.to(like)
        self.row_offsets, self.row_indices = _index_segments(lengths, like.device)
        self.weight_offsets, self.weight_indices = _index_segments(self.row_counts, like.device)

    def make_row_values(self, weight_values: Mapping[str, float]) -> Tensor:
        """Return each row's value in `weight_values`, by the name of its weight, or 0."""
        values = torch.tensor([weight_values.get(name, 0) for name in self.names], dtype=self.like.dtype)
        return values.repeat_interleave(self.row_counts).to(self.like.device)

    def compute_row_means(self, flat: Tensor) -> Tensor:
        return _sum_segments(flat, self.row_offsets) / self.row_lengths

    def compute_weight_sums(self, flat: Tensor) -> Tensor:
        """Return, for each row, the sum over its whole weight."""
        return _sum_segments(_sum_segments(flat, self.row_offsets), self.weight_offsets)[self.weight_indices]

    def expand(self, row_values: Tensor) -> Tensor:
        """Return a flat tensor in which each element has the value of its row."""
        return row_values.index_select(0, self.row_indices)

    def compute_scales(self, flat: Tensor, mask: Tensor) -> Tensor:
        """Return the factor that gives each row a mean square of one, or 1 where its `mask` is 0."""
        return torch.where(mask > 0, self.compute_row_means(flat.square()).rsqrt(), 1)

    def project_gradient(self, flat: Tensor, mask: Tensor) -> Tensor:
        """Return `flat`, whose rows with a `mask` of 1 must be normalized. They get a tangent gradient."""
        return _ProjectGradient.apply(flat, mask, self)


class _ProjectGradient(torch.autograd.Function):
    """Equivalent to normalizing rows that are normalized already, without the cost of the forward pass."""

    @staticmethod
    def forward(ctx: Any, flat: Tensor, mask: Tensor, rows: FlatRows) -> Tensor:
        ctx.save_for_backward(flat, mask)
        ctx.rows = rows
        return flat.view_as(flat)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (flat, mask), rows = ctx.saved_tensors, ctx.rows
        return gradient - flat * rows.expand(mask * rows.compute_row_means(gradient * flat)), None, None


def get_matrix_shape(shape: torch.Size) -> tuple[int, int]:
    return (shape[0], shape[1:].numel()) if len(shape) > 1 else (1, shape.numel())


def _index_segments(lengths: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the boundaries of consecutive segments of `lengths`, and the segment index of each element."""
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    return offsets.to(device), torch.repeat_interleave(lengths.int()).to(device)


def _sum_segments(values: Tensor, offsets: Tensor) -> Tensor:
    return torch.segment_reduce(values, "sum", offsets=offsets, unsafe=True)  # validation would synchronize
