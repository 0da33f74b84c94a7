"""`wbgan eval` and `wbgan stats`, and the matching of real images' preprocessing to that of the samples."""

import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from wbgan_dist.checkpoint.hub import is_hub_model
from wbgan_dist.checkpoint.networks import (
    StepSelector,
    StoredGenerator,
    contains_generator,
    describe_architecture_edit,
    find_generators,
    find_run,
    get_snapshot_path,
    list_sweep_runs,
    reject_sweep,
    warn_if_collapsed,
    write_generator,
)
from wbgan_dist.checkpoint.records import save_evaluation
from wbgan_dist.config.schema import DEFAULT_EXTRACTOR, MAX_EVAL_SAMPLES
from wbgan_dist.config.shape import Shape
from wbgan_dist.data import layout
from wbgan_dist.data.dataset import ImageSet
from wbgan_dist.data.decoding import ImageTransform
from wbgan_dist.data_tools.images import (
    ImageFiles,
    PreprocessingOverrides,
    prepare_images,
    read_preprocessing_config,
)
from wbgan_dist.data_tools.writer import PreprocessingConfig
from wbgan_dist.distributed.context import get_distributed_context
from wbgan_dist.evaluation.evaluator import Evaluator, read_statistics, resolve_extractor_name
from wbgan_dist.evaluation.extractors import has_feature_leakage, warn_if_slow_on_cpu
from wbgan_dist.evaluation.features import make_image_source, make_label_source, make_sampler_label_source
from wbgan_dist.models.latent_space import check_truncation_psi
from wbgan_dist.models.sampler import Sampler
from wbgan_dist.system import urls
from wbgan_dist.system.console import log_info
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.run_layout import check_output_path

DEFAULT_SAMPLE_COUNT = 50_000


class GeneratorSelection(NamedTuple):
    """Which of a run's generators to load."""

    variant: Literal["ema", "plain", "both"] = "ema"
    step: StepSelector = None
    all_steps: bool = False
    trust: bool = False


@dataclass(frozen=True)
class Samples:
    """Either generators or images."""

    generators: list[StoredGenerator]
    images: ImageSet | None
    shape: Shape
    preprocessing: PreprocessingConfig | None  # of the generators' training data, or of the images' shards
    overrides: PreprocessingOverrides

    @property
    def crop(self) -> str | None:
        return self.overrides.crop or (self.preprocessing.transform.crop if self.preprocessing else None)


def open_samples(
    source: str, real: str, overrides: PreprocessingOverrides, selection: GeneratorSelection
) -> Samples:
    if _is_generator(real):
        raise UserError(f"--real must be real images, but {real} is a generator. Swap the two arguments.")
    if _is_generator(source):
        generators = find_generators(source, **selection._asdict())
        shape, recipe = generators[-1].model.shape, generators[-1].preprocessing
        if Shape.parse(overrides.size or shape.size, overrides.channels or shape.channels) != shape:
            raise UserError(f"--size and --channels must be omitted or match {source}, which has {shape}.")
        preprocessing = PreprocessingConfig.from_dict(recipe) if recipe else None
        return Samples(generators, None, shape, preprocessing, overrides)
    reject_sweep(source)
    if selection.step is not None:
        raise UserError(f"--step requires a run directory, but {urls.redact_url(source)} is not a run.")
    images, _ = prepare_images(source, overrides, read_preprocessing_config(real), are_samples=True)
    return Samples([], images, images.shape, read_preprocessing_config(source), overrides)


def list_sources(source: str, selection: GeneratorSelection) -> list[str]:
    """Return `source`, or the runs of a sweep after checking that `selection` is valid for all of them."""
    runs = list_sweep_runs(source)
    for run in runs:
        find_generators(run, **selection._asdict())
    return runs or [source]


def open_real(real: str, samples: Samples) -> tuple[ImageSet, ImageTransform]:
    overrides = replace(samples.overrides, size=samples.shape.size, channels=samples.shape.channels)
    images, transform = prepare_images(real, overrides, samples.preprocessing)
    if not isinstance(images, ImageFiles):
        check_crop(real, transform.to_dict(), samples.crop)
    elif samples.generators and images.is_celeba and not samples.crop:
        raise UserError(
            f"The generator does not record how its data was cropped, and {real} has CelebA's 178×218. "
            "Pass --crop celeba or --crop center, whichever its training shards used."
        )
    return images, transform


def check_crop(real: str, metadata: dict[str, Any], expected_crop: str | None) -> None:
    """Reject shards or statistics whose crop is not `expected_crop`, since they cannot be re-cropped."""
    if expected_crop and (actual_crop := metadata.get("crop", expected_crop)) != expected_crop:
        raise UserError(
            f"{urls.redact_url(real)} has the crop `{actual_crop}`, not `{expected_crop}`. "
            f"Pass a local directory of the original images, or --crop {actual_crop} to accept the mismatch."
        )


def _is_generator(path: str) -> bool:
    """Whether `path` holds a generator. Other than a Hub model, only shards can be read from a URL."""
    if is_hub_model(path):
        return True
    if not urls.get_scheme(path):
        return contains_generator(Path(path))
    redacted_path = urls.redact_url(path)
    if redacted_path.lower().endswith((".safetensors", ".pt2", ".zip", ".parquet", *layout.ARRAY_EXTENSIONS)):
        raise UserError(
            f"{redacted_path} is not a set of shards, so it cannot be read from a URL. Download it first."
        )
    return False


def evaluate(
    source: str,
    real: str,
    extractor: str | None,
    sample_count: int | None,
    overrides: PreprocessingOverrides,
    selection: GeneratorSelection,
    evaluator_options: dict[str, Any],
    truncation_psi: float = 1,
    save: bool = False,
) -> Iterator[dict[str, Any]]:
    check_truncation_psi(truncation_psi)
    context, source_name = get_distributed_context(), urls.redact_url(source)
    overrides = replace(overrides, with_labels="intra_fid" in evaluator_options["metrics"])
    with context.propagate_errors():
        fake = open_samples(source, real, overrides, selection)
        generators, images = fake.generators, fake.images
        if save and not (generators and find_run(generators[0])):
            raise UserError(f"--save requires a run or a sweep directory, got {source_name}.")
        if save and (edit := next(filter(None, map(describe_architecture_edit, generators)), None)):
            raise UserError(f"{edit} Restore the code, or omit --save.")
        if generators and sample_count and sample_count > MAX_EVAL_SAMPLES:
            raise UserError(
                f"samples={sample_count:,} exceeds the limit of {MAX_EVAL_SAMPLES:,} generated images."
            )
        if images and truncation_psi != 1:
            raise UserError(f"--truncation-psi requires a generator, but {source_name} holds images.")
        if images and sample_count and sample_count > len(images):
            raise UserError(f"--samples={sample_count}, but {source_name} has only {len(images)} images.")
        reference: ImageSet | Path = Path(real)
        if not is_statistics(real):
            reference, transform = open_real(real, fake)
            metadata = transform.to_dict()
    if isinstance(reference, Path):
        extractor = context.run_on_rank_zero(lambda: resolve_extractor_name(reference, extractor, fake.shape))
        metadata = context.run_on_rank_zero(lambda: read_statistics(reference, torch.device("cpu"))[1])
        check_crop(real, metadata, fake.crop)
        if "background" in metadata:  # other tools and releases up to 0.2.0 do not record it
            training_transform = fake.preprocessing.transform if fake.preprocessing else None
            ImageTransform.from_dict(metadata).check_rendering(
                real, training_transform, overrides.background, overrides.resample
            )

    extractor = extractor or DEFAULT_EXTRACTOR
    if not isinstance(reference, Path):  # a statistics file determines the extractor
        warn_if_slow_on_cpu(extractor, context.device)
    evaluator = Evaluator(reference, context, extractor=extractor, progress=True, **evaluator_options)
    if save and not evaluator.metadata["real_samples"]:
        raise UserError(f"--save requires real images or a file from `wbgan stats` as --real, got {real}.")
    metadata = {key: metadata.get(key) for key in ("crop", "range")}
    if images is not None:
        fingerprint = context.run_on_rank_zero(lambda: images.fingerprint)
        count = sample_count or len(images)
        result = evaluator.compute_metrics(
            make_image_source(images, count), count, label_source=make_label_source(images, count)
        )
        yield result | metadata | {"source": source_name, "samples_fingerprint": fingerprint}
    for stored in generators:
        if len(generators) > 1 and not all(context.all_gather_object(stored.path.exists())):
            log_info(f"Skipping {stored.path}: training pruned it during the evaluation.")
            continue
        with context.propagate_errors():
            sampler = stored.load(context.device)
            collapsed = {"collapsed": True} if warn_if_collapsed(stored) else {}
        result = evaluator.compute_metrics(
            sampler.make_image_source(truncation_psi=truncation_psi),
            sample_count or DEFAULT_SAMPLE_COUNT,
            label_source=make_sampler_label_source(sampler),
        )
        result["related"] = has_feature_leakage(extractor, stored.feature_networks)
        result |= collapsed
        if truncation_psi != 1:  # otherwise the protocol equals that of training's evaluations
            result["protocol"] = result["protocol"] | {"truncation_psi": truncation_psi}
        result |= metadata | {"source": stored.source, "step": stored.step, "generator": stored.variant}
        if save:
            context.run_on_rank_zero(partial(_save_result, result, stored, sampler))
        yield result


def _save_result(result: dict[str, Any], stored: StoredGenerator, sampler: Sampler) -> None:
    """Keep a snapshot of the generator too, since training may prune its checkpoint."""
    run = find_run(stored)
    assert run
    if not (snapshot_path := get_snapshot_path(run, stored.step, stored.variant)).exists():
        write_generator(replace(stored, path=snapshot_path), sampler)
    save_evaluation(run, result | {"rollback_count": stored.rollback_count})


def save_statistics(
    images: str,
    output_path: Path,
    extractor: str,
    overrides: PreprocessingOverrides,
    evaluator_options: dict[str, Any],
) -> None:
    context = get_distributed_context()
    with context.propagate_errors():
        if output_path.suffix != ".npz":
            raise UserError(f"The output (the second argument) must be an .npz file, got {output_path}.")
        check_output_path(output_path)
        if output_path.exists():
            raise UserError(f"{output_path} already exists. Remove it, or choose another output path.")
        real, transform = prepare_images(images, overrides)
        check_crop(images, transform.to_dict(), overrides.crop)
    evaluator = Evaluator(real, context, extractor=extractor, progress=True, **evaluator_options)
    evaluator.save_statistics(output_path, **transform.to_dict())
    log_info(f"Wrote the statistics of {len(real):,} images to {output_path}.")


def is_statistics(path: str) -> bool:
    """Whether `path` is a statistics file. An .npz file may hold images instead."""
    if not path.lower().endswith(".npz") or urls.get_scheme(path):
        return False
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as arrays:
        return bool({"mu.npy", "sigma.npy"} & set(arrays.namelist()))
    return True
