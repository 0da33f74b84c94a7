"""`wbgan neighbours`: plot samples beside their nearest training images, and count the copies."""

import json
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from wbgan_dist.checkpoint.networks import EXPORT_FILE, StepSelector, find_run
from wbgan_dist.checkpoint.records import read_fingerprint
from wbgan_dist.data.dataset import ImageSet
from wbgan_dist.data_tools.images import PreprocessingOverrides, read_preprocessing_config
from wbgan_dist.distributed.context import get_distributed_context
from wbgan_dist.evaluation.extractors import Extractor, warn_if_slow_on_cpu
from wbgan_dist.evaluation.features import ImageSource, make_image_source
from wbgan_dist.evaluation.neighbours import Matches, find_matches
from wbgan_dist.system import urls
from wbgan_dist.system.console import log_info, log_warning
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.files import check_overwrite, format_error, write_atomically
from wbgan_dist.system.images import remove_alpha, to_pil_image
from wbgan_dist.system.run_layout import NEIGHBOURS_DIRECTORY, check_output_path, is_run_directory
from wbgan_dist.workflows.evaluate import GeneratorSelection, Samples, open_real, open_samples

DEFAULT_SAMPLE_COUNT = 1000
MAX_PLOTTED_SAMPLES = 16
HEADINGS = ("sample", "nearest by pixels", "next", "by features", "next")
CELL_WIDTH, MARGIN, HEADER_HEIGHT = 96, 4, 16  # pixels


def find_neighbours(
    source: str,
    real: str,
    output_path: Path,
    *,
    extractor: str,
    samples: int | None = None,
    step: StepSelector = None,
    weights: Path | None = None,
    crop: str | None = None,
    background: str | None = None,
    resample: str | None = None,
    batch_size: int | None = None,
    trust: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    context, generator_metadata = get_distributed_context(), dict[str, Any]()
    context.run_on_rank_zero(lambda: _prepare_output_path(output_path, overwrite))
    image_source: ImageSource
    with context.propagate_errors():
        overrides = PreprocessingOverrides(crop=crop, background=background, resample=resample)
        fake = _open_samples(source, real, overrides, GeneratorSelection(step=step, trust=trust))
        training_images, _ = open_real(real, fake)
        if fake.images is None:
            (stored,) = fake.generators
            image_source = stored.load(context.device).make_image_source()
            count = samples or DEFAULT_SAMPLE_COUNT
            generator_metadata = {"step": stored.step, "generator": stored.variant}
        else:
            count = min(samples or len(fake.images), len(fake.images))
            image_source = make_image_source(fake.images, count)
    run = find_run(fake.generators[0]) if fake.generators else None
    if run and context.run_on_rank_zero(lambda: read_fingerprint(run) != training_images.fingerprint):
        log_warning(
            f"{source} was not trained on {urls.redact_url(real)} itself. Check its data.path too: "
            "a model card reports the absence of copies only for those shards."
        )
    on_gpu = context.device.type == "cuda"
    log_info(f"Comparing {count:,} samples with {len(training_images):,} training images by {extractor}.")
    warn_if_slow_on_cpu(extractor, context.device)
    network = Extractor(extractor, context, weights, half=on_gpu)
    batch_size = batch_size or (128 if on_gpu else 16)
    matches = find_matches(image_source, count, training_images, network, context, batch_size)

    def write_result() -> dict[str, Any]:
        assert matches
        copy_indices = (matches.copy_score > 1).nonzero()[:, 0].tolist()
        result = {
            "copied": len(copy_indices) / count,
            "close": matches.close_fraction,
            "real_close": matches.real_close_fraction,
            "samples": count,
            "real_samples": len(training_images),
            "extractor": extractor,
            "protocol": network.protocol,
            "source": urls.redact_url(source),
            "real": urls.redact_url(real),
            "data_fingerprint": training_images.fingerprint,
            **(generator_metadata | {"seeds": copy_indices} if generator_metadata else {}),
        }
        with write_atomically(output_path) as path:
            _render_comparison(matches, image_source, training_images).save(path)
        if generator_metadata and is_run_directory(Path(source)):
            _save_in_run(result | {"rollback_count": stored.rollback_count}, output_path, Path(source))
        return result

    return context.run_on_rank_zero(write_result)


def _open_samples(
    source: str, real: str, overrides: PreprocessingOverrides, selection: GeneratorSelection
) -> Samples:
    """Open the samples, converting images to the real shards' shape if the shards cannot match theirs."""
    fake, preprocessing = open_samples(source, real, overrides, selection), read_preprocessing_config(real)
    shape = preprocessing.transform.shape if preprocessing else None
    if fake.images and shape and not shape.can_downscale_to(fake.shape):
        overrides = replace(overrides, size=shape.size, channels=shape.channels)
        return open_samples(source, real, overrides, selection)
    return fake


def _prepare_output_path(output_path: Path, overwrite: bool) -> None:
    if output_path.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp") or output_path.is_dir():
        raise UserError(f"--out must be a .png, .jpg or .webp file, got {output_path}.")
    if output_path.with_name(EXPORT_FILE).exists():
        raise UserError(
            f"--out={output_path} is inside an export, which would then publish the training images "
            "that the picture shows. Choose another directory."
        )
    check_output_path(output_path)
    check_overwrite(output_path, overwrite)
    output_path.parent.mkdir(parents=True, exist_ok=True)


def _render_comparison(matches: Matches, image_source: ImageSource, training_images: ImageSet) -> Image.Image:
    """Render one row for each sample with a top `copy_score`, in two columns. Copies get a red frame."""
    top_indices = matches.copy_score.argsort(descending=True, stable=True)[:MAX_PLOTTED_SAMPLES].tolist()
    nearest = training_images.read(matches.neighbours[top_indices].flatten().numpy())[0]
    shape, count = training_images.shape, len(top_indices)
    row_count, column_width = -(-count // 2), len(HEADINGS) * (CELL_WIDTH + MARGIN) + HEADER_HEIGHT
    height = max(1, round(CELL_WIDTH * shape.height / shape.width))
    resample = Image.Resampling.NEAREST if shape.width <= CELL_WIDTH else Image.Resampling.LANCZOS
    canvas_size = column_width * min(2, count), HEADER_HEIGHT + row_count * (height + MARGIN)
    drawer = ImageDraw.Draw(canvas := Image.new("RGB", canvas_size, "white"))
    for position, (index, neighbours) in enumerate(zip(top_indices, np.split(nearest, count), strict=True)):
        sample = image_source(range(index, index + 1))[0].permute(1, 2, 0).cpu().numpy()
        left = MARGIN + position // row_count * column_width
        top = HEADER_HEIGHT + position % row_count * (height + MARGIN)
        if matches.copy_score[index] > 1:
            drawer.rectangle((left - 3, top - 3, left + CELL_WIDTH + 2, top + height + 2), "red")
        for column, (heading, pixels) in enumerate(zip(HEADINGS, [sample, *neighbours], strict=True)):
            # The search also matches mirror images, so show the orientation that is nearer to `sample`.
            aligned = min(pixels, pixels[:, ::-1], key=lambda x: np.square(x - sample.astype(float)).sum())
            cell = remove_alpha(to_pil_image(aligned)).resize((CELL_WIDTH, height), resample)
            canvas.paste(cell, (x := left + column * (CELL_WIDTH + MARGIN), top))
            if top == HEADER_HEIGHT:
                drawer.text((x, 1), heading, "black")
    return canvas


def _save_in_run(result: dict[str, Any], image_path: Path, run: Path) -> None:
    """Save the result and its image in the run directory, where reports and exports read them."""
    stem = run / NEIGHBOURS_DIRECTORY / f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"
    try:
        with write_atomically(stem.with_suffix(".png")) as path, Image.open(image_path) as image:
            image.save(path)
        with write_atomically(stem.with_suffix(".json")) as path:
            path.write_text(json.dumps(result) + "\n", encoding="utf-8")
    except OSError as error:
        log_warning(f"The run's report will not show this result. {format_error(error)}")
