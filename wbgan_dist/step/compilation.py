"""Compile functions with Inductor.

`torch.compile` does not support double backward. Each function is therefore traced, with its derivatives and
collectives, into one forward-only FX graph, and Inductor compiles that graph.
"""

import gc
import logging
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from wbgan_dist.distributed.collectives import get_world_size
from wbgan_dist.distributed.context import get_distributed_context
from wbgan_dist.system.errors import UserError, get_exhausted_memory_type

CompiledGraph = Callable[..., Sequence[Tensor]]
Backend = Callable[[torch.fx.GraphModule, list[Tensor]], CompiledGraph]

# Higher thresholds make Inductor recompute, rather than store, the normalization layers' fp32 activations.
# Its defaults count the read of a per-channel mean like the read of a feature map.
INDUCTOR_OPTIONS = {
    "realize_reads_threshold": 16,
    "realize_acc_reads_threshold": 24,
    "realize_opcount_threshold": 60,
    "triton.mix_order_reduction": False,  # this fusion fails an assertion on pixel norm's backward pass
    "graph_partition": False,  # it serves only Inductor's own CUDA graphs
    "loop_reindexing_after_fusion": False,  # its search takes a fifth of the compilation time
}


def compile_with_inductor(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> CompiledGraph:
    """`torch.compile` would trace `graph` again, and `torch._inductor.compile` has no cache."""
    import torch._inductor

    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # warns if CUDA is absent
    known_options = torch._inductor.list_options()  # they differ between releases of torch
    options = {key: value for key, value in INDUCTOR_OPTIONS.items() if key in known_options}
    with torch._inductor.config.patch(options), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "TensorFloat32")  # TF32 is too coarse for the Gram matrix
        warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")  # each kernel sets enable_fp_fusion
        return torch._inductor.standalone_compile(graph, list(inputs), dynamic_shapes="from_example_inputs")


class TracedGraph:
    """An FX graph that returns zeros, and modifies nothing, until `compile` is called."""

    def __init__(self, module: torch.fx.GraphModule, inputs: list[Tensor], backend: Backend) -> None:
        self.module, self.inputs, self.backend = module, inputs, backend
        self.node_count = len(module.graph.nodes)
        self.compiled: CompiledGraph | None = None

    def compile(self) -> None:
        with _translate_errors(), _disable_garbage_collection():
            self.compiled = self.backend(self.module, self.inputs)
        del self.module, self.inputs

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        if self.compiled:
            return self.compiled(*tensors)
        examples = [node.meta["val"] for node in tree_leaves(list(self.module.graph.output_node().args))]
        return [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).zero_() for x in examples
        ]


@dataclass
class Compiler:
    """A decorator that compiles a function once for each signature. With no backend, it is eager.

    Compilation is a collective: all ranks must call with a new signature at the same point.
    """

    backend: Backend | None = compile_with_inductor
    deferred_graphs: list[TracedGraph] | None = None

    def __call__[**P, R](self, function: Callable[P, R]) -> Callable[P, R]:
        compiled_functions: dict[Hashable, Callable[[list[Tensor]], R]] = {}

        @torch.no_grad()
        def call(*arguments: P.args, **keywords: P.kwargs) -> R:
            call_inputs = arguments, keywords
            key, tensors = get_signature_and_tensors(call_inputs)
            if key not in compiled_functions:
                compiled_functions[key] = self._compile(function, call_inputs)
            return compiled_functions[key](tensors)

        return call if self.backend else function

    @contextmanager
    def defer_compilation(self) -> Iterator[list[TracedGraph]]:
        """Yield a list that receives the graphs traced in the block. The caller must compile each."""
        self.deferred_graphs = []
        try:
            yield self.deferred_graphs
        finally:
            self.deferred_graphs = None

    def _compile[R](
        self, function: Callable[..., R], call_inputs: tuple[tuple, dict]
    ) -> Callable[[list[Tensor]], R]:
        from torch.fx.experimental.proxy_tensor import make_fx

        results: list[R] = []

        def call_with_tensors(*tensors: Tensor) -> list[Tensor]:
            arguments, keywords = replace_tensors(call_inputs, tensors)
            results.append(function(*arguments, **keywords))
            return list_tensors(results)

        assert self.backend
        with _synchronize_ranks(), _translate_errors(), _disable_garbage_collection():
            trace = make_fx(call_with_tensors, tracing_mode="fake", _allow_non_fake_inputs=True)
            graph = trace(*list_tensors(call_inputs))
            graph.graph.eliminate_dead_code()
            _replace_views(graph.graph)
            graph.recompile()
            traced = TracedGraph(graph, list_tensors(call_inputs), self.backend)
            if self.deferred_graphs is None:
                traced.compile()
            else:
                self.deferred_graphs.append(traced)
        return lambda tensors: replace_tensors(results[0], traced(*tensors))


def _replace_views(graph: torch.fx.Graph) -> None:
    """Inductor traces the graph again with decompositions, whose strides may not allow a recorded view."""
    for view in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
        for node in graph.find_nodes(op="call_function", target=view):
            node.target = torch.ops.aten.reshape.default


@contextmanager
def _synchronize_ranks() -> Iterator[None]:
    """Put a Gloo barrier before and after the block, and raise one rank's `UserError` on all.

    Inductor loads kernels while it autotunes and in a program's first call. A load waits for pending GPU
    collectives and holds the GIL, so a rank that is ahead of the others would block its watchdog thread.
    """
    if get_world_size() == 1:
        yield
        return
    get_distributed_context().all_gather_object(None)
    with get_distributed_context().propagate_errors():
        yield


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """The compiler allocates millions of long-lived objects, which each collection would scan."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Raise a compiler failure as a `UserError`, unless its cause is an out-of-memory error."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None:  # autotuning wraps errors in a RuntimeError, and that in an InductorError
            if get_exhausted_memory_type(cause):
                raise cause from None
            cause = cause.__context__
        raise UserError(
            f"Compiling the step failed. Set train.compile=false to run in eager mode. Cause: {error!r}"
        ) from error


def get_signature_and_tensors(tree: object) -> tuple[Hashable, list[Tensor]]:
    """A trace or a CUDA graph specializes on the signature: shapes, strides, dtypes and other leaves."""
    leaves = tree_leaves(tree)
    signature = tuple((x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in leaves)
    return signature, [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def list_tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def replace_tensors[R](tree: R, tensors: Sequence[Tensor]) -> R:
    """Return a copy of the pytree `tree` whose tensor leaves are `tensors`, in order."""
    (leaves, spec), replacements = tree_flatten(tree), iter(tensors)
    return tree_unflatten([next(replacements) if isinstance(leaf, Tensor) else leaf for leaf in leaves], spec)


def snapshot_tensors(tensors: list[Tensor]) -> Callable[[], None]:
    """Copy `tensors` to the host, and return a function that restores their values."""
    copies = [tensor.to("cpu", copy=True) for tensor in tensors]

    def restore() -> None:
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.copy_(copy)

    return restore
