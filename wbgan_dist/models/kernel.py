"""A Triton kernel that computes all layers' spectral norm matrix-vector products in two launches."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_ROWS, BLOCK_COLUMNS = tl.constexpr(16), tl.constexpr(256)  # the tile of `products_kernel`


def compute_power_products(matrices: list[Tensor], us: list[Tensor]) -> tuple[Tensor, Tensor]:
    """`spectral.compute_power_products`, for contiguous `matrices` that share one storage."""
    base = matrices[0]
    layouts = tuple((matrix.storage_offset() - base.storage_offset(), *matrix.shape) for matrix in matrices)

    def multiply(vectors: Tensor, transposed: bool) -> Tensor:
        table, length = _make_block_table(layouts, transposed, base.device)
        results = base.new_empty(length)
        products_kernel[(len(table),)](base, vectors, results, table, transposed, enable_fp_fusion=True)
        return results

    right_vectors = multiply(torch.cat(us), transposed=True)
    return right_vectors, multiply(right_vectors, transposed=False)


@cache  # a CUDA graph cannot capture the host-to-device copy, so the warm-up must create the table
def _make_block_table(
    layouts: tuple[tuple[int, ...], ...], transposed: bool, device: torch.device
) -> tuple[Tensor, int]:
    """Return the arguments of each thread block, and the total output length.

    Each of `layouts` is the (storage offset, rows, columns) of a matrix.
    """
    table, input_offset, output_offset = [], 0, 0
    for offset, rows, columns in layouts:
        n, m = (columns, rows) if transposed else (rows, columns)
        table += [(offset, input_offset, output_offset, n, m, i) for i in range(0, n, BLOCK_ROWS.value)]
        input_offset, output_offset = input_offset + m, output_offset + n
    return torch.tensor(table, device=device), output_offset


@triton.jit
def products_kernel(
    matrices: tl.tensor, vectors: tl.tensor, results: tl.tensor, table: tl.tensor, TRANSPOSED: tl.constexpr
) -> None:
    block = table + 6 * tl.program_id(0)
    matrix = matrices + tl.load(block)
    vector = vectors + tl.load(block + 1)
    result = results + tl.load(block + 2)
    n, m, i = tl.load(block + 3), tl.load(block + 4), tl.load(block + 5) + tl.arange(0, BLOCK_ROWS)
    partial_sums = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), matrices.dtype.element_ty)
    for start in range(0, m, BLOCK_COLUMNS):
        j = start + tl.arange(0, BLOCK_COLUMNS)[None, :]
        offsets = j * n + i[:, None] if TRANSPOSED else i[:, None] * m + j
        entries = tl.load(matrix + offsets, (i[:, None] < n) & (j < m), other=0.0)
        partial_sums += entries * tl.load(vector + j, j < m, other=0.0)
    tl.store(result + i, tl.sum(partial_sums, 1), i < n)
