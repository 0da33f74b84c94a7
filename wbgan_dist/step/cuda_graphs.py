"""Capture functions in CUDA graphs, validate the graphs, and replay them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from wbgan_dist.step.compilation import (
    get_signature_and_tensors,
    list_tensors,
    replace_tensors,
    snapshot_tensors,
)
from wbgan_dist.system.errors import UserError

CUDA_GRAPH_HINT = "Set train.cuda_graph=false to disable CUDA graphs."


@dataclass
class CapturedCall[R]:
    static_inputs: list[Tensor]  # the graph reads from these addresses
    run: Callable[[], R]
    replay: Callable[[], R]


class CudaGraphPool:
    """CUDA graphs that share a memory pool, so a replay overwrites the outputs of all earlier replays."""

    def __init__(self, state: list[Tensor]) -> None:
        self.state = state  # the tensors that the captured functions modify in place
        self.captured_calls: list[CapturedCall] = []
        self.graphs: list[torch.cuda.CUDAGraph] = []

    def capture_function[**P, R](self, function: Callable[P, R]) -> Callable[P, R]:
        """Wrap `function`, which returns gradients, so that it replays one CUDA graph per call signature."""
        captured_calls: dict[Hashable, CapturedCall[R]] = {}

        def call(*arguments: P.args, **keywords: P.kwargs) -> R:
            call_inputs = arguments, keywords
            key, tensors = get_signature_and_tensors(call_inputs)
            if key not in captured_calls:
                inputs = [tensor.clone() for tensor in tensors]
                arguments, keywords = replace_tensors(call_inputs, inputs)
                run = partial(function, *arguments, **keywords)
                captured_calls[key] = CapturedCall(inputs, run, run)
                self._add_call(captured_calls[key])
            captured = captured_calls[key]
            torch._foreach_copy_(captured.static_inputs, tensors)
            return captured.replay()

        return call

    def _add_call(self, new_call: CapturedCall) -> None:
        """Release and recapture all graphs, so that warm-up memory and pool memory never coexist."""
        self.release()
        self.captured_calls.append(new_call)
        restore_state = snapshot_tensors(self.state)

        def get_gradients(call: Callable[[], object]) -> list[Tensor]:
            """Return the non-scalar outputs of `call`, and restore `self.state`."""
            gradients = [
                output.to("cpu", torch.float32, copy=True) for output in list_tensors(call()) if output.ndim
            ]
            restore_state()
            return gradients

        # Three uncaptured runs: the first compiles, and the other two measure the nondeterminism.
        _, first, second = (get_gradients(lambda: self.warm_up(new_call.run)) for _ in range(3))
        try:
            for captured in self.captured_calls:
                captured.replay = self.capture_graph(captured.run)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise UserError(
                f"Capturing the step in a CUDA graph failed. {CUDA_GRAPH_HINT} Cause: {error!r}"
            ) from error
        # Two attempts, because rounding may clip a W that is at its bound. All ranks must run both.
        matches = [
            all(map(_is_within_tolerance, get_gradients(new_call.replay), first, second)) for _ in range(2)
        ]
        if not any(matches):
            raise UserError(
                f"The CUDA graph's gradients differ from those of the uncaptured step. {CUDA_GRAPH_HINT}"
            )

    def warm_up[R](self, run: Callable[[], R]) -> R:
        """Trigger compilation, autotuning and NCCL initialization, on a side stream as capture requires."""
        _get_side_stream().wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(_get_side_stream()):
            result = run()
        torch.cuda.synchronize()
        return result

    def capture_graph[R](self, run: Callable[[], R]) -> Callable[[], R]:
        graph, pool = torch.cuda.CUDAGraph(), self.graphs[0].pool() if self.graphs else None
        # In the default mode, a CUDA call on the prefetch thread or an NCCL thread invalidates the capture.
        with torch.cuda.graph(graph, pool, _get_side_stream(), capture_error_mode="thread_local"):
            result = run()
        self.graphs.append(graph)

        def replay() -> R:
            graph.replay()
            return result

        return replay

    def release(self) -> None:
        """NCCL cannot shut down while a graph holds its kernels."""
        for captured in self.captured_calls:
            captured.replay = captured.run
        while self.graphs:
            self.graphs.pop().reset()
        torch.cuda.empty_cache()


@cache
def _get_side_stream() -> torch.cuda.Stream:
    """Return one shared stream. The allocator caches per stream, so a second would double the memory."""
    return torch.cuda.Stream()


def _is_within_tolerance(replayed: Tensor, expected: Tensor, repeated: Tensor) -> bool:
    """The tolerance grows with the nondeterminism between two uncaptured runs, up to 50% of the norm."""
    tolerance = (10 * (repeated - expected).norm() + 0.1 * expected.norm()).minimum(0.5 * expected.norm())
    return bool((replayed - expected).norm() <= tolerance or not tolerance.isfinite())
