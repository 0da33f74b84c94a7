"""Training, evaluation and projection as Python calls. They run what the `wbgan` commands run."""

import os
import shlex
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from wbgan_dist.checkpoint.records import Record, is_evaluation, read_evaluations, stream_metrics
from wbgan_dist.config.presets import load_config
from wbgan_dist.distributed.launchers import configure_compile_cache
from wbgan_dist.system.arguments import convert_arguments
from wbgan_dist.system.errors import UserError
from wbgan_dist.training.stopping import StopRequest

if TYPE_CHECKING:  # these import torch
    from wbgan_dist.models.latents import Latents
    from wbgan_dist.models.sampler import Sampler

PathLike = str | os.PathLike[str]

# Set by this package and its dependencies. Other new variables may be another thread's, and are kept.
ENVIRONMENT_PREFIXES = ("TORCHINDUCTOR_", "TRITON_", "KMP_", "DS_", "CUDA_MODULE_LOADING", "PYTORCH_NVML_")


@dataclass(frozen=True)
class Result(os.PathLike[str]):
    """The outcome of `train`. As a path, it is the run directory."""

    dir: Path
    state: str  # "finished", or "stopped" with a checkpoint to resume from
    step: int
    reason: str | None  # why it stopped, such as "SIGINT"
    warning: str | None  # set if the run looks collapsed

    def __fspath__(self) -> str:
        return str(self.dir)

    @property
    def metrics(self) -> list[Record]:
        """The training records of `metrics.jsonl`."""
        return [record for record in stream_metrics(self.dir) if not is_evaluation(record)]

    @property
    def evaluations(self) -> list[Record]:
        """The evaluation records of `metrics.jsonl`. At each step, the EMA's is the last."""
        return read_evaluations(self.dir)


@convert_arguments
def train(preset: PathLike, settings: Mapping[str, Any] | list[str] | str | None = None) -> Result:
    """Start a run, or resume it.

    `preset` is a preset's name, a YAML file or a run directory. `settings` override it, as in
    `{"data.path": "shards/cats", "train.steps": 1000}`, or as the command's `key=value` arguments in a list
    or in one string. An interrupt saves the run, and returns. Invalid settings or data raise `UserError`.
    """
    try:
        settings = shlex.split(settings) if isinstance(settings, str) else settings
    except ValueError as error:
        raise UserError(f"settings is not a valid command line: {error}. Pass a dict instead.") from None
    config = load_config(os.fspath(preset), settings or {})
    config.data.require_path()
    with StopRequest(config.run.minutes) as request, _isolate_global_state():
        from wbgan_dist.training import loop

        status = loop.train(config, request)
    if request.signal not in (None, "SIGINT"):  # forward the signal to the caller's handler
        signal_number = signal.Signals[request.signal]
        if callable(signal.getsignal(signal_number)):
            signal.raise_signal(signal_number)
    return Result(Path(config.run.dir).absolute(), status.state, status.step, status.reason, status.warning)


@convert_arguments
def evaluate(
    source: PathLike,
    real: PathLike,
    *,
    extractor: str | None = None,
    metrics: str | list[str] | tuple[str, ...] = "fid",
    samples: int | None = None,
    step: int | str | None = None,
    generator: Literal["ema", "plain"] = "ema",
    truncation_psi: float = 1,
    weights: PathLike | None = None,
    size: int | str | None = None,
    channels: int | None = None,
    crop: str | None = None,
    levels: tuple[float, float] | str | None = None,
    background: str | tuple[int, int, int] | None = None,
    resample: str | None = None,
    batch_size: int | None = None,
    fp32: bool = False,
    trust: bool = False,
    save: bool = False,
) -> dict[str, Any]:
    """Score a run, a checkpoint, an export or images against `real` images or statistics.

    The options are those of `wbgan eval`, with `levels` for `--range`. A call scores one generator, so there
    is no `--all`, `--generator both` or sweep. The result is what `--json` prints: `fid`, any other metrics,
    and the evaluation protocol. Invalid arguments raise `UserError`.
    """
    for name, count in {"samples": samples, "batch_size": batch_size}.items():
        if count is not None and count < 1:
            raise UserError(f"{name} must be a positive integer, got {name}={count!r}.")
    metrics = metrics.replace(",", " ").split() if isinstance(metrics, str) else metrics
    with _isolate_global_state():
        from wbgan_dist.data.colour import parse_value_range
        from wbgan_dist.data_tools.images import PreprocessingOverrides
        from wbgan_dist.workflows import evaluate as workflow
        from wbgan_dist.workflows.evaluate import GeneratorSelection

        options = {
            "weights": weights and Path(weights).expanduser(),
            "metrics": metrics,
            "batch_size": batch_size,
            "fp32": fp32,
        }
        value_range = parse_value_range(_join_values(levels))
        overrides = PreprocessingOverrides(
            size, channels, crop, value_range, _join_values(background), resample
        )
        selection = GeneratorSelection(generator, step, trust=trust)
        paths = os.path.expanduser(source), os.path.expanduser(real)  # noqa: PTH111 (Path would merge a URL's slashes)
        (result,) = workflow.evaluate(
            *paths, extractor, samples, overrides, selection, options, truncation_psi, save
        )
    return result


def _join_values(values: tuple | str | None) -> str | None:
    """Return a tuple in the comma-separated form of a command's option."""
    return ",".join(map(str, values)) if isinstance(values, tuple) else values


def project(
    generator: "Sampler | PathLike",
    images: Any,
    *,
    label: str | list[str] | None = None,
    steps: int = 500,
    batch_size: int | None = None,
    extractor: str = "timm:resnet18.a1_in1k",
    weights: PathLike | None = None,
) -> "Latents":
    """Return the latents from which `generator.images` reconstructs `images`, as `wbgan project` finds them.

    `generator` is a result of `load_generator`, or its path. `images` is an image file, a directory, a PIL
    image, a uint8 array or tensor, or a list of those. `label` is one class name, or one for each image.
    """
    with _isolate_global_state():
        from wbgan_dist.checkpoint.networks import load_generator
        from wbgan_dist.distributed.context import select_device_type
        from wbgan_dist.sampling.targets import list_images, read_targets
        from wbgan_dist.workflows.project import project_images

        if isinstance(generator, str | os.PathLike):
            generator = load_generator(generator, select_device_type())
        targets = read_targets(list_images(images), generator)
        return project_images(generator, targets, label, steps, batch_size, extractor, weights)


@contextmanager
def _isolate_global_state() -> Iterator[None]:
    """Apply the global settings of a fresh process inside the block, and restore the caller's on exit."""
    with ExitStack() as stack:
        stack.callback(_remove_added_variables, set(os.environ))
        if (working_directory := str(Path.cwd())) not in sys.path:  # plug-ins are imported from there
            sys.path.append(working_directory)
            stack.callback(sys.path.remove, working_directory)
        configure_compile_cache()
        import torch

        stack.enter_context(torch.inference_mode(False))  # which also turns gradients on
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        if (dtype := torch.get_default_dtype()) != torch.float32:
            torch.set_default_dtype(torch.float32)
            stack.callback(torch.set_default_dtype, dtype)
        with suppress(RuntimeError):  # raised if the caller has set a precision per backend
            # TF32 is too coarse for the transport cost matrix.
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                torch.set_float32_matmul_precision("highest")
                stack.callback(torch.set_float32_matmul_precision, precision)
        yield


def _remove_added_variables(original_names: set[str]) -> None:
    for name in os.environ.keys() - original_names:
        if name.startswith(ENVIRONMENT_PREFIXES):
            del os.environ[name]
