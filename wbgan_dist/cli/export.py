"""`wbgan export`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from wbgan_dist.cli.data import reject_url
from wbgan_dist.cli.options import GeneratorVariant, Overwrite, Source, Step, Trust
from wbgan_dist.system.console import log_info

app = typer.Typer()


@app.command()
def export(
    source: Source,
    out: Annotated[
        Path,
        Argument(
            help="A directory for the Hub, or one .safetensors, .pt2 or .onnx file.", callback=reject_url
        ),
    ],
    step: Step = None,
    generator: GeneratorVariant = "ema",
    with_critic: Annotated[
        bool, Option("--with-critic", help="Also write the critic (discriminator), for fine-tuning.")
    ] = False,
    trust: Trust = False,
    overwrite: Overwrite = False,
) -> None:
    """Save a generator as safetensors and a torch.export program, with a model card, or as ONNX."""
    from wbgan_dist.checkpoint.networks import find_generator_with_critic, find_generators
    from wbgan_dist.sampling.export import export_generator

    if with_critic:
        stored = find_generator_with_critic(source, variant=generator, step=step, trust=trust)
    else:
        (stored,) = find_generators(source, variant=generator, step=step, trust=trust)
    paths = export_generator(stored, out, overwrite, with_critic)
    log_info(f"Wrote the {stored.variant} generator of step {stored.step} to {', '.join(map(str, paths))}.")
    if paths[-1].name == "MODEL_CARD.md":
        log_info(f"{out / 'README.md'} has your edits, so it was not replaced. The Hub shows only that file.")
