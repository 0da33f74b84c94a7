"""`wbgan sample` and `wbgan project`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from wbgan_dist.cli.data import reject_url
from wbgan_dist.cli.options import GeneratorVariant, Overwrite, Source, Step, Trust, Weights
from wbgan_dist.system.console import log_info
from wbgan_dist.system.errors import UserError

MIN_FPS, MAX_FPS = 0.1, 240

app = typer.Typer()


@app.command()
def sample(
    source: Source,
    out: Annotated[
        Path, Argument(help="A directory, or a file: .png, .gif, .mp4, .npz and others.", callback=reject_url)
    ],
    seeds: Annotated[
        str | None, Option(help="A list such as 1,5,10-12.", show_default="0-63; 0-3 to interpolate")
    ] = None,
    per_class: Annotated[
        int | None, Option(min=1, metavar="N", help="Write N images of each class, in a directory per class.")
    ] = None,
    latents: Annotated[
        Path | None,
        Option(help="The latents.safetensors of `wbgan project`. Any --seeds follow.", callback=reject_url),
    ] = None,
    grid: Annotated[bool, Option("--grid", help="Write one grid of all the seeds.")] = False,
    show_seeds: Annotated[bool, Option("--show-seeds", help="Caption a grid with its seeds.")] = False,
    interpolate: Annotated[
        bool, Option("--interpolate", help="Interpolate through the seeds or latents. A video implies it.")
    ] = False,
    frames: Annotated[
        int | None, Option(min=1, help="The animation's total frame count.", show_default="24 for each seed")
    ] = None,
    fps: Annotated[float | None, Option(help="The animation's frames per second.", show_default="20")] = None,
    labels: Annotated[
        list[str] | None,
        Option(
            "--class",
            help="The class name. To interpolate between classes, repeat it for each latent and seed.",
            show_default="sampled from the seed",
        ),
    ] = None,
    truncation_psi: Annotated[
        float,
        Option(
            "--truncation-psi",
            "--trunc",
            help="Trade variety for quality, as in StyleGAN: 1 is off, 0 the average image; try 0.7.",
        ),
    ] = 1.0,
    truncation: Annotated[
        float | None, Option(min=0, help="For BigGAN and DCGAN: bound each component of z to ± this value.")
    ] = None,
    step: Step = None,
    generator: GeneratorVariant = "ema",
    trust: Trust = False,
    overwrite: Overwrite = False,
) -> None:
    """Generate images from a trained generator."""
    from wbgan_dist.checkpoint.networks import load_generator
    from wbgan_dist.distributed.context import select_device_type
    from wbgan_dist.models.latents import Latents
    from wbgan_dist.models.seeds import parse_seeds
    from wbgan_dist.sampling.formats import ANIMATION_SUFFIXES, VIDEO_CODECS
    from wbgan_dist.sampling.writer import SampleWriter, get_output_suffix

    suffix = get_output_suffix(out)
    interpolate = interpolate or suffix in VIDEO_CODECS
    if per_class and (seeds, latents) != (None, None):
        raise UserError("--per-class is mutually exclusive with --seeds and --latents. Omit it, or them.")
    if per_class and interpolate:
        raise UserError("--per-class cannot be interpolated. Give --seeds or --latents.")
    is_animation = interpolate and suffix in ("", ".npz", *ANIMATION_SUFFIXES, *VIDEO_CODECS)
    if (frames, fps) != (None, None) and not is_animation:
        raise UserError("--frames and --fps need an animation: .mp4, or .gif or .webp with --interpolate.")
    if show_seeds and (per_class or latents or interpolate or suffix == ".npz" or not (suffix or grid)):
        raise UserError("--show-seeds needs a grid of seeds, as in `grid.png --seeds 0-63`.")
    label, other_labels = (labels[0], labels[1:]) if labels else (None, [])
    if other_labels and not (interpolate and (suffix or not grid)):
        raise UserError(
            "--class can be repeated only in an interpolation. Give one, --interpolate or --per-class."
        )
    if fps is not None and not MIN_FPS <= fps <= MAX_FPS:
        raise UserError(f"--fps must be from {MIN_FPS} to {MAX_FPS}, got {fps:g}.")
    selection: Any = parse_seeds(seeds or ("0-3" if interpolate else "0-63")) if seeds or not latents else []
    if not (suffix or grid or interpolate):
        selection = sorted(set(selection))  # each block of seeds is then generated once
    if latents:
        selection = [Latents.load(latents), *selection]
    sampler = load_generator(source, select_device_type(), ema=generator == "ema", step=step, trust=trust)
    if interpolate and (other_labels or latents):
        selection, label, truncation = sampler.get_keyframes(selection, labels, truncation), None, None
    writer = SampleWriter(sampler, label, truncation, truncation_psi, overwrite)
    if interpolate:
        paths = [out] if suffix else [out / "interpolation.gif", out / "interpolation.png"]
        writer.write_interpolation(selection, paths, frames, fps)
        if suffix or not grid:
            return
    samples = writer.select_per_class(per_class) if per_class else writer.select_samples(selection)
    if suffix or grid:
        captions = list(map(str, selection)) if show_seeds else ()
        writer.write_file(samples, out if suffix else out / "grid.png", captions)
        if suffix == ".gif":
            log_info("It is a still grid. For an animation, add --interpolate --overwrite.")
    else:
        writer.write_images(samples, out)


@app.command()
def project(
    source: Source,
    images: Annotated[list[Path], Argument(metavar="IMAGE...", help="Image files, or directories of them.")],
    out: Annotated[
        Path, Option(help="The directory for the latents and reconstructions.", callback=reject_url)
    ],
    labels: Annotated[
        list[str] | None,
        Option(
            "--class",
            help="The class of all images, or repeat it for each image.",
            show_default="that of the nearest sample",
        ),
    ] = None,
    steps: Annotated[int, Option(min=1, help="Optimization steps for each batch.")] = 500,
    batch_size: Annotated[
        int | None, Option(min=1, help="Images per batch.", show_default="by resolution")
    ] = None,
    extractor: Annotated[
        str, Option(help="The perceptual loss's network, as timm:NAME, or `pixels` for none.")
    ] = "timm:resnet18.a1_in1k",
    weights: Weights = None,
    step: Step = None,
    generator: GeneratorVariant = "ema",
    trust: Trust = False,
    overwrite: Overwrite = False,
) -> None:
    """Find the latents of real images."""
    from wbgan_dist.checkpoint.networks import load_generator
    from wbgan_dist.distributed.context import select_device_type
    from wbgan_dist.workflows.project import write_projection

    sampler = load_generator(source, select_device_type(), ema=generator == "ema", step=step, trust=trust)
    options = {"steps": steps, "batch_size": batch_size, "extractor": extractor, "weights": weights}
    write_projection(sampler, images, out, overwrite, label=labels, **options)
