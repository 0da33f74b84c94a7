"""The Triton kernels without a GPU: their values in Triton's interpreter, and their compilation."""

import os
import subprocess
import sys

import pytest
import torch

from wbgan_dist.system.gpu import validate_triton_kernel

triton = pytest.importorskip("triton")

INTERPRETER_SCRIPT = """
import torch
from wbgan_dist.models import spectral
from wbgan_dist.sinkhorn import kernel, solvers
torch.manual_seed(0)
for shape, scale in [((1, 32, 32), 50), ((2, 5, 19), 500), ((1, 1, 1), 1)]:
    cost = scale * torch.rand(shape)
    expected = solvers.solve_in_log_domain(cost)
    torch.testing.assert_close(kernel.solve_in_log_domain(cost), expected, atol=1e-5, rtol=0)
matrix, u, v = (torch.rand(2, *sides, dtype=torch.float64) for sides in [(21, 300), (1, 21), (1, 300)])
for arguments in [(matrix, u, v, 32.0, 0.75), (matrix.mT, v, u, 1.0, 0.0), (matrix.mT, v, u, 2.0, 0.5)]:
    torch.testing.assert_close(kernel.rescale(*arguments), solvers.rescale(*arguments))
parts = torch.randn(9000, dtype=torch.float64).split([7, 600, 1, 12, 8100, 280])[1:]
matrices = [part.view(rows, -1) for part, rows in zip(parts, [2, 1, 12, 270, 20])][::-1]
us = [torch.randn(len(matrix), dtype=torch.float64) for matrix in matrices]
actual = spectral._compute_products_with_triton(matrices, us)
torch.testing.assert_close(actual, spectral.compute_power_products(matrices, us))
assert solvers._is_triton_usable(torch.device("cpu")) and spectral._is_triton_usable(torch.device("cpu"))
"""


def test_triton_kernels_match_pytorch():
    subprocess.run(
        [sys.executable, "-c", INTERPRETER_SCRIPT], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )


def raise_compiler_error():
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("run_kernel", "message"),
    [(raise_compiler_error, "C compiler"), (lambda: torch.zeros(2), "wrong values")],
)
def test_failing_kernel_is_disabled_with_warning(monkeypatch, run_kernel, message):
    warnings = []
    monkeypatch.setattr("wbgan_dist.system.gpu.log_warning", warnings.append)
    assert not validate_triton_kernel("the operation", run_kernel, torch.ones(2))
    assert message in warnings[0]


@pytest.mark.parametrize("compute_capability", [80, 90])
def test_triton_kernels_compile_for_a100_and_h100(compute_capability):
    from triton.backends.compiler import GPUTarget

    from wbgan_dist.models.kernel import products_kernel
    from wbgan_dist.sinkhorn.kernel import log_domain_kernel, rescale_kernel

    for kernel, types, constants, warps in [
        (log_domain_kernel, "*fp32 *fp32 i32 i32 constexpr", {"SIDE": 128}, 16),
        (log_domain_kernel, "*fp64 *fp64 i32 i32 constexpr", {"SIDE": 16}, 1),
        (rescale_kernel, "*fp32 " * 4 + "fp32 fp32 i32 i32 i32 constexpr", {"column_stride": 1}, 4),
        (rescale_kernel, "*fp64 " * 4 + "fp32 fp32 i32 i32 constexpr i32", {"row_stride": 1}, 4),
        (products_kernel, "*fp32 *fp32 *fp32 *i64 constexpr", {"TRANSPOSED": True}, 4),
        (products_kernel, "*fp64 *fp64 *fp64 *i64 constexpr", {"TRANSPOSED": False}, 4),
    ]:
        signature = dict(zip(kernel.arg_names, types.split(), strict=True))
        source = triton.compiler.ASTSource(kernel, signature, constants)
        options = {"num_warps": warps, "enable_fp_fusion": True}
        assert triton.compile(source, GPUTarget("cuda", compute_capability, 32), options).asm["cubin"]
