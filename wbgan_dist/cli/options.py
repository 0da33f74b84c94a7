"""Arguments and options of the commands that read a generator."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from wbgan_dist.cli.data import CROP_HELP, reject_url

EXTRACTOR_HELP = "inception-tv, inception-tf, dinov2, dinov2-small, dinov2-small@98, timm:NAME or pixels."

Weights = Annotated[
    Path | None, Option(help="The extractor's weights, for a machine without internet.", callback=reject_url)
]
Size = Annotated[
    str | None,
    Option(
        help="Crop and resize image files to this size, such as 64 or 64x32.",
        show_default="from the generator or the shards, or the images' median shorter side",
    ),
]
Channels = Annotated[
    int | None, Option(help="3 for colour, 1 for grey, or 4 for RGBA.", show_default="from the shards")
]
Crop = Annotated[str | None, Option(help=CROP_HELP, show_default="from the shards, or center")]
BatchSize = Annotated[int | None, Option(min=1, help="Images per batch.", show_default="250; 16 on a CPU")]
Fp32 = Annotated[bool, Option("--fp32", help="Keep the extractor in float32 on a GPU.")]
Source = Annotated[
    str,
    Argument(
        metavar="RUN_OR_CHECKPOINT", help="A run, a checkpoint, an export or hf://USER/NAME[@REVISION]."
    ),
]
GeneratorVariant = Annotated[
    Literal["ema", "plain"], Option(help="The EMA weights, or the non-EMA (plain) weights.")
]
Step = Annotated[
    str | None,
    Option(metavar="N|best", help="A saved step, or `best` for the lowest FID.", show_default="the newest"),
]
Trust = Annotated[bool, Option("--trust", help="Import the generator's custom architecture.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing files.")]
