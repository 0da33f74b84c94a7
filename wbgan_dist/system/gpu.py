"""cuDNN settings, and the start-up validation of Triton kernels."""

import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.backends import cudnn

from wbgan_dist.system.console import log_warning


@contextmanager
def configure_cudnn(tune: bool = False, deterministic: bool = False) -> Iterator[None]:
    """Disable TF32, and keep the caller's determinism flags. `tune` sets `cudnn.benchmark`."""
    with ExitStack() as restore:
        if deterministic and not torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(True)
            restore.callback(torch.use_deterministic_algorithms, False)
        deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
        tune = tune and not deterministic  # benchmarking selects different kernels from run to run
        with cudnn.flags(cudnn.enabled, benchmark=tune, deterministic=deterministic, allow_tf32=False):
            yield


def validate_triton_kernel(operation: str, run_kernel: Callable[[], Tensor], expected: Tensor) -> bool:
    """Return whether `run_kernel` succeeds and matches `expected`. Synchronizes, so cache the result."""
    try:
        actual = run_kernel()
    # Raised, respectively, if Triton, libcuda, a C compiler or Python's headers are missing.
    except (ImportError, AssertionError, RuntimeError, subprocess.CalledProcessError) as error:
        log_warning(f"Triton is unavailable, so {operation} is slower: {error!r}")
        return False
    if not (matches := torch.allclose(actual, expected, rtol=1e-2, atol=1e-4)):
        log_warning(f"Triton gives wrong values on this GPU, so {operation} uses slower PyTorch code.")
    return matches
