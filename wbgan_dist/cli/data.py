"""`wbgan shard` and `wbgan verify`."""

import re
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

app = typer.Typer()

SOURCE_HELP = "A directory, zip, tar, parquet, .npy or .npz file, local or at hf://datasets/USER/NAME."
CROP_HELP = "center, pad (letterbox the entire image), or celeba for the paper's crop of aligned CelebA."

Range = Annotated[
    str | None,
    Option(
        "--range", metavar="LOW,HIGH", help="The values of black and white, in images of more than 8 bits."
    ),
]
Background = Annotated[
    str | None,
    Option(
        metavar="COLOR",
        help="The colour behind transparency and in padding, such as '#808080'.",
        show_default="white",
    ),
]
Resample = Annotated[
    str | None, Option(help="lanczos, bicubic, or nearest for pixel art.", show_default="set by --crop")
]


def reject_url(path: Path | None) -> Path | None:
    """`Path` would read s3://bucket as a directory `s3:`. The error omits the URL and so its password."""
    if re.match(r"\w{2,}:/", str(path)):
        raise typer.BadParameter("It must be a local path, not a URL.")
    return path


def check_source(source: str) -> str:
    return source if source.startswith("hf://") else str(reject_url(Path(source)))


@app.command()
def shard(
    source: Annotated[str, Argument(help=SOURCE_HELP, callback=check_source)],
    out: Annotated[Path, Argument(help="A new or empty directory for the shards.", callback=reject_url)],
    size: Annotated[
        str, Option(help="In pixels: 64, or 64x32 for width by height. Generated images can be no larger.")
    ],
    channels: Annotated[int, Option(help="3 for colour, 1 for grey, or 4 for RGBA.")] = 3,
    crop: Annotated[str, Option(help=CROP_HELP)] = "center",
    value_range: Range = None,
    background: Background = None,
    resample: Resample = None,
    encoding: Annotated[str, Option(help="png, jpeg (lossy, quality 95) or npy (fastest to read).")] = "png",
    compress: Annotated[
        bool, Option("--compress", help="Write .tar.gz shards: half the size for images of about 32 px.")
    ] = False,
    shard_size: Annotated[
        int | None, Option(min=1, help="Images per shard: by default 1000, or fewer if they are large.")
    ] = None,
    labels: Annotated[str | None, Option(help="'folders', a CSV or JSON file, a column, or 'none'.")] = None,
    label_column: Annotated[str | None, Option(help="The column of the label file to use.")] = None,
    missing_labels: Annotated[
        Literal["skip", "keep"] | None,
        Option(help="Skip the images whose label is empty, NA or the like, or keep NA as a class."),
    ] = None,
    partition: Annotated[
        Path | None, Option(help="A file that gives each image's split.", callback=reject_url)
    ] = None,
    split: Annotated[
        str | None,
        Option(help="train, validation or test: by names such as train/, or by --partition (default train)."),
    ] = None,
    only: Annotated[
        list[str] | None,
        Option(
            metavar="PATTERN",
            help="Include only paths such as 'large/*', or all but '!*_mask*'. * also matches slashes. "
            "If the option is repeated, a file must satisfy every pattern.",
        ),
    ] = None,
    every_image: Annotated[bool, Option("--every-image", help="Also include copies and masks.")] = False,
    holdout: Annotated[int, Option(min=0, help="Hold out this many images, in OUT/holdout.")] = 0,
    skip_bad: Annotated[bool, Option("--skip-bad", help="List and skip invalid images.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a complete set of shards.")] = False,
    workers: Annotated[int | None, Option(min=1, help="Worker processes: by default one per core.")] = None,
) -> None:
    """Crop and resize images into WebDataset shards. After an interruption, run it again to resume."""
    from wbgan_dist.data.colour import parse_value_range
    from wbgan_dist.data_tools.shard import write_shards

    write_shards(
        source,
        out,
        size,
        channels=channels,
        crop=crop,
        value_range=parse_value_range(value_range),
        background=background,
        resample=resample,
        encoding=encoding,
        compress=compress,
        shard_size=shard_size,
        labels=labels,
        label_column=label_column,
        partition=partition,
        split=split,
        missing_labels=missing_labels,
        only=only or (),
        every_image=every_image,
        holdout=holdout,
        skip_bad=skip_bad,
        overwrite=overwrite,
        workers=workers,
    )


@app.command()
def verify(shards: Annotated[str, Argument(help="A directory, pattern or URL of shards.")]) -> None:
    """List the shards that are missing, truncated or modified."""
    from wbgan_dist.data_tools.verify import verify_shards

    verify_shards(shards)
