"""`wbgan train`, `presets`, `demo` and `bench`."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from wbgan_dist.cli.data import reject_url
from wbgan_dist.distributed.launchers import warn_of_unused_slurm_tasks
from wbgan_dist.system.errors import get_registry_entry

app = typer.Typer()

Source = Annotated[str, Argument(metavar="PRESET_YAML_OR_RUN", help="See `wbgan presets`.")]
Overrides = Annotated[list[str] | None, Argument(metavar="KEY=VALUE", help="Such as data.path=shards/cats.")]


@app.command()
def train(source: Source, overrides: Overrides = None) -> None:
    """Train a model. To resume, repeat the command or pass the run directory instead of the preset."""
    from wbgan_dist.config.presets import load_config
    from wbgan_dist.training.stopping import StopRequest

    config = load_config(source, overrides or [])
    config.data.require_path()
    warn_of_unused_slurm_tasks()
    # Handle signals during the slow import of torch, and until exit: a launcher may repeat its signal.
    stop_request = StopRequest(config.run.minutes)

    from wbgan_dist.training.loop import train

    train(config, stop_request)


@app.command()
def presets(
    name: Annotated[str | None, Argument(help="The preset to print, as a file to edit.")] = None,
) -> None:
    """List the presets, or print one as YAML."""
    from wbgan_dist.config.presets import format_preset_template, list_presets

    if name is None:
        for preset, path in list_presets().items():
            print(f"{preset:<33} {path.read_text().splitlines()[0].removeprefix('# ')}")
    else:
        get_registry_entry(list_presets(), name, "preset")
        print(format_preset_template(name), end="")


@app.command()
def demo(
    out: Annotated[Path, Option(help="The run directory.", callback=reject_url)] = Path("runs/demo"),
) -> None:
    """Shard, train, evaluate and sample digits, in under two minutes on a CPU."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # more threads gain little, and contend with other jobs
    from wbgan_dist.workflows.demo import run_demo

    run_demo(out)


@app.command()
def bench(
    source: Source = "celeba64",
    overrides: Overrides = None,
    rounds: Annotated[int, Option(min=1, help="Timed rounds per implementation.")] = 7,
    plain: Annotated[bool, Option(help="Also time the baseline in plain PyTorch.")] = True,
    as_json: Annotated[bool, Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Time the compiled training step against plain PyTorch."""
    from wbgan_dist.config.presets import load_config

    config = load_config(source, overrides or [])
    if config.train.compile == "auto":
        config = config.replace({"train.compile": True})

    os.environ.update(KINETO_LOG_LEVEL="6", TORCH_CPP_LOG_LEVEL="ERROR")  # silence the memory profiler
    from wbgan_dist.workflows.bench import run_benchmark

    result = run_benchmark(config, rounds, plain)
    if as_json:
        print(json.dumps(result))
        return
    print("{device}, {threads} threads, torch {torch}".format(**result))
    print(f"{'':<12}{'ms/step':>10}{'fastest':>10}{'slowest':>10}{'peak GiB':>10}{'TFLOP/s':>10}")
    for name, timing in result["steps"].items():
        columns = "{ms:>10.1f}{ms_min:>10.1f}{ms_max:>10.1f}{peak_gib:>10.2f}{tflops:>10.3g}".format(**timing)
        print(f"{name:<12}{columns}")
    if result["speedup"]:
        print(f"{result['speedup']:.2f} times as fast as the faster plain step")
