"""`wbgan eval`, `stats`, `fetch` and `neighbours`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from wbgan_dist.checkpoint.records import FEATURE_LEAKAGE_NOTE, METRIC_TITLES
from wbgan_dist.cli.data import Background, Range, Resample, reject_url
from wbgan_dist.cli.options import (
    EXTRACTOR_HELP,
    BatchSize,
    Channels,
    Crop,
    Fp32,
    Overwrite,
    Size,
    Step,
    Trust,
    Weights,
)
from wbgan_dist.cli.train import Overrides
from wbgan_dist.config.schema import DEFAULT_EXTRACTOR
from wbgan_dist.config.shape import CHANNEL_SUFFIXES
from wbgan_dist.system.console import log_info

MAX_PRINTED_CLASSES = 20

app = typer.Typer()


@app.command("eval")
def evaluate(
    source: Annotated[str, Argument(help="A run, a sweep, a checkpoint, an export, or images.")],
    real: Annotated[str, Option(help="Shards, a directory, archive or array of images, or .npz statistics.")],
    extractor: Annotated[str | None, Option(help=EXTRACTOR_HELP, show_default=DEFAULT_EXTRACTOR)] = None,
    metrics: Annotated[str, Option(help="A comma-separated list of fid, intra_fid, kid, is and pr.")] = "fid",
    samples: Annotated[int | None, Option(min=2, show_default="50,000, or all the images")] = None,
    generator: Annotated[
        Literal["ema", "plain", "both"], Option(help="The EMA weights, or the non-EMA (plain) weights.")
    ] = "ema",
    step: Step = None,
    truncation_psi: Annotated[
        float, Option(help="Truncate the generator as `wbgan sample` does. 1 is off.")
    ] = 1.0,
    all_steps: Annotated[bool, Option("--all", help="Evaluate every saved step of a run.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print each result as a line of JSON.")] = False,
    save: Annotated[
        bool, Option("--save", help="Keep the results in the run for `wbgan report`, and the generator.")
    ] = False,
    weights: Weights = None,
    size: Size = None,
    channels: Channels = None,
    crop: Crop = None,
    value_range: Range = None,
    background: Background = None,
    resample: Resample = None,
    batch_size: BatchSize = None,
    fp32: Fp32 = False,
    trust: Trust = False,
) -> None:
    """Evaluate a generator, or a set of images, against real images."""
    from wbgan_dist.data.colour import parse_value_range
    from wbgan_dist.data_tools.images import PreprocessingOverrides
    from wbgan_dist.distributed.context import get_distributed_context
    from wbgan_dist.workflows.evaluate import GeneratorSelection, evaluate, list_sources

    metric_names = [name.strip() for name in metrics.split(",")]
    options = {"weights": weights, "metrics": metric_names, "batch_size": batch_size, "fp32": fp32}
    preprocessing = PreprocessingOverrides(
        size, channels, crop, parse_value_range(value_range), background, resample
    )
    selection = GeneratorSelection(generator, step, all_steps, trust)
    context = get_distributed_context()
    for path in context.run_on_rank_zero(lambda: list_sources(source, selection)):
        for result in evaluate(
            path, real, extractor, samples, preprocessing, selection, options, truncation_psi, save
        ):
            if context.is_main:
                print(json.dumps(result) if as_json else _format_evaluation(result), flush=True)


@app.command()
def stats(
    images: Annotated[str, Argument(help="Shards, or a directory, archive or array of images.")],
    out: Annotated[Path, Argument(help="The .npz file to write.", callback=reject_url)],
    extractor: Annotated[str, Option(help=EXTRACTOR_HELP)] = DEFAULT_EXTRACTOR,
    weights: Weights = None,
    size: Size = None,
    channels: Channels = None,
    crop: Crop = None,
    value_range: Range = None,
    background: Background = None,
    resample: Resample = None,
    batch_size: BatchSize = None,
    fp32: Fp32 = False,
) -> None:
    """Save the images' feature mean and covariance (mu and sigma), for `eval` or another FID tool."""
    from wbgan_dist.data.colour import parse_value_range
    from wbgan_dist.data_tools.images import PreprocessingOverrides
    from wbgan_dist.workflows.evaluate import save_statistics

    options = {"weights": weights, "batch_size": batch_size, "fp32": fp32}
    preprocessing = PreprocessingOverrides(
        size, channels, crop, parse_value_range(value_range), background, resample
    )
    save_statistics(images, out, extractor, preprocessing, options)


@app.command()
def fetch(
    source: Annotated[
        str, Argument(help=f"A preset, a YAML file, a run, or an extractor: {EXTRACTOR_HELP}")
    ] = DEFAULT_EXTRACTOR,
    overrides: Overrides = None,
) -> None:
    """Download the weights that a training run or an extractor needs, and print their paths."""
    from wbgan_dist.workflows.fetch import fetch_all_weights

    if lines := list(fetch_all_weights(source, overrides or [])):
        print("\n".join(lines))
    else:
        log_info(f"{source} needs no download.")


def _format_evaluation(result: dict[str, Any]) -> str:
    metrics = [f"{title} {result[key]:.5g}" for key, title in METRIC_TITLES.items() if key in result]
    generator = f" (step {result['step']}, {result['generator']})" if "step" in result else ""
    real = "statistics from another tool"
    if result["real_samples"]:
        real = "{real_samples:,} real images of {resolution} px, data {data_fingerprint}".format(**result)
    real += "".join(f", {key} {result[key]}" for key in ("crop", "range") if result[key])
    real += f",{suffix}" if (suffix := CHANNEL_SUFFIXES.get(result["channels"])) else ""
    method = "{extractor} in {protocol[precision]}, {samples:,} samples".format(**result)
    if (psi := result["protocol"].get("truncation_psi")) is not None:
        method += f" at truncation psi {psi:g}"
    metrics[-1] += f" ({FEATURE_LEAKAGE_NOTE})" * result.get("related", False)
    lines = [f"{result['source']}{generator}: {', '.join(metrics)}", f"{method} against {real}"]
    return "\n  ".join(
        filter(None, [*lines, *_format_classes(result.get("per_class", {})), result.get("note")])
    )


def _format_classes(per_class: dict[str, dict[str, Any]]) -> Iterator[str]:
    """Yield a line for each of the classes with the highest FID."""
    scored = [(name, entry) for name, entry in per_class.items() if entry["fid"] is not None]
    for name, entry in sorted(scored, key=lambda item: -item[1]["fid"])[:MAX_PRINTED_CLASSES]:
        yield "FID {fid:<8.5g} {!r}, {samples:,} samples against {real_samples:,}".format(name, **entry)
    if len(scored) > MAX_PRINTED_CLASSES:
        yield f"These are the highest of {len(scored):,} classes. --json lists all."


NEIGHBOURS_SUMMARY = """\
{source}{suffix}: {copied:.1%} of {samples:,} samples are copies of a training image
  {close:.1%} are close to one, as {real_close:.1%} of the training images are to another
  by thumbnails and the {extractor} extractor, against {real_samples:,} images
  {out} shows the samples nearest to a training image, with copies framed in red"""


@app.command()
def neighbours(
    source: Annotated[str, Argument(help="A run, a checkpoint, an export, or images.")],
    real: Annotated[str, Option(help="The training images: shards, or a directory, archive or array.")],
    out: Annotated[Path, Option(help="The image file to write.", callback=reject_url)],
    extractor: Annotated[str, Option(help=EXTRACTOR_HELP)] = DEFAULT_EXTRACTOR,
    samples: Annotated[int | None, Option(min=1, show_default="1,000, or all the images")] = None,
    step: Step = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
    weights: Weights = None,
    crop: Crop = None,
    background: Background = None,
    resample: Resample = None,
    batch_size: Annotated[int | None, Option(min=1, show_default="128; 16 on a CPU")] = None,
    trust: Trust = False,
    overwrite: Overwrite = False,
) -> None:
    """Show samples beside their nearest training images, and count the copies."""
    from wbgan_dist.distributed.context import get_distributed_context
    from wbgan_dist.workflows.neighbours import find_neighbours

    result = find_neighbours(
        source,
        real,
        out,
        extractor=extractor,
        samples=samples,
        step=step,
        weights=weights,
        crop=crop,
        background=background,
        resample=resample,
        batch_size=batch_size,
        trust=trust,
        overwrite=overwrite,
    )
    if get_distributed_context().is_main:
        suffix = f" (step {result['step']})" if "step" in result else ""
        print(json.dumps(result) if as_json else NEIGHBOURS_SUMMARY.format(out=out, suffix=suffix, **result))
