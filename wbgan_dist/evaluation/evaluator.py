"""Compute metrics against real images or their statistics, and read and write statistics files.

A statistics file is the `.npz` that FID tools exchange: `mu` and `sigma`, to which this package adds `label`.
"""

import copy
import hashlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from wbgan_dist.config.schema import DEFAULT_EXTRACTOR
from wbgan_dist.config.shape import Shape
from wbgan_dist.data import decoding
from wbgan_dist.data.dataset import ImageSet
from wbgan_dist.distributed.context import DistributedContext
from wbgan_dist.evaluation import metrics
from wbgan_dist.evaluation.extractors import Extractor
from wbgan_dist.evaluation.features import (
    FeatureStatistics,
    ImageSource,
    LabelSource,
    ProgressCheck,
    extract_features,
    make_image_source,
    make_label_source,
)
from wbgan_dist.evaluation.metrics import MIN_CLASS_IMAGES, Gaussian, LabeledFeatures
from wbgan_dist.system.console import log_info, log_warning
from wbgan_dist.system.errors import UserError, get_registry_entry
from wbgan_dist.system.files import compute_sha256, get_cache_directory, write_atomically
from wbgan_dist.system.urls import redact_url

CACHE_VERSION = 2  # part of the cache key; version 1 was computed from decoded shards without checksums

StatisticsMetadata = dict[str, Any]  # extractor, protocol and dataset; empty for another tool's file


def write_statistics(path: Path, statistics: FeatureStatistics, metadata: StatisticsMetadata) -> None:
    arrays: dict[str, Any] = {
        "mu": statistics.gaussian.mean.cpu().numpy(),
        "sigma": statistics.gaussian.covariance.cpu().numpy(),
        "label": json.dumps(metadata),
    }
    if len(statistics.features):
        arrays["features"] = statistics.features.cpu().numpy()
    if labeled := statistics.labeled:
        arrays |= {"class_indices": labeled.labels.numpy(), "classes": json.dumps(labeled.classes)}
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, **arrays)


def read_statistics(
    path: Path, device: torch.device, with_features: bool = False
) -> tuple[FeatureStatistics, StatisticsMetadata]:
    if not path.is_file():
        raise UserError(
            f"--real: {redact_url(str(path))} is not a local file. Pass an .npz file or the real images."
        )
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            mean, covariance = (torch.tensor(file[key], device=device).double() for key in ("mu", "sigma"))
            empty, has_features = torch.empty(0, 0), with_features and "features" in file
            features = torch.from_numpy(file["features"]).to(device) if has_features else empty
            metadata = json.loads(file["label"].item()) if "label" in file else {}
            labeled = None
            if "classes" in file:
                labels, classes = torch.from_numpy(file["class_indices"]), json.loads(file["classes"].item())
                labeled = LabeledFeatures(features, labels, classes)
        if mean.ndim != 1 or covariance.shape != 2 * mean.shape or not (mean + covariance).isfinite().all():
            raise ValueError("mu must be a finite [d] vector and sigma a finite [d, d] square matrix")
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # zipfile and NumPy raise many exception types for a corrupt file
        raise UserError(
            f"{path} does not contain mu and sigma ({error}). "
            "Pass the real images as --real, or create the file with `wbgan stats`."
        ) from error
    if with_features and not has_features:
        raise UserError(f"{path} has no features, which kid and pr need. Pass the real images as --real.")
    return FeatureStatistics(Gaussian(mean, covariance), features, empty, labeled), metadata


def resolve_extractor_name(path: Path, requested_name: str | None, shape: Shape | None) -> str:
    """Validate the statistics file against `shape`, and return `requested_name` or the file's extractor."""
    _, metadata = read_statistics(path, torch.device("cpu"))
    stored_shape = Shape.parse(metadata["resolution"], metadata.get("channels", 3)) if metadata else shape
    if shape and stored_shape != shape:
        raise UserError(
            f"{path} has statistics for {stored_shape}, but the samples have {shape}. Recompute it with "
            f"`wbgan stats --size {shape.size}{f' --channels {shape.channels}' * (shape.channels != 3)}`."
        )
    if not (requested_name or metadata):  # both Inceptions have 2,048 features, so a mismatch is undetectable
        raise UserError(
            f"{path} does not record its extractor, so --extractor is required: "
            "inception-tf for pytorch-fid, torch-fidelity and TensorFlow."
        )
    return requested_name or metadata["extractor"]


@dataclass(frozen=True)
class Metric:
    compute: Callable[[FeatureStatistics, FeatureStatistics], dict[str, Any]]  # takes (real, fake)
    needs_features: bool = False
    needs_logits: bool = False
    min_images: int = 2


def _compute_intra_fid(real: FeatureStatistics, fake: FeatureStatistics) -> dict[str, Any]:
    assert real.labeled and fake.labeled
    return metrics.compute_intra_class_distance(real.labeled, fake.labeled)


METRICS = {
    "fid": Metric(lambda real, fake: {"fid": metrics.compute_frechet_distance(real.gaussian, fake.gaussian)}),
    "kid": Metric(
        lambda real, fake: metrics.compute_kernel_distance(real.features, fake.features), needs_features=True
    ),
    "is": Metric(lambda real, fake: metrics.compute_inception_score(fake.logits), needs_logits=True),
    "pr": Metric(
        lambda real, fake: metrics.compute_precision_recall(real.features, fake.features),
        needs_features=True,
        min_images=metrics.NEIGHBOUR_COUNT + 1,
    ),
    "intra_fid": Metric(_compute_intra_fid, needs_features=True),
}


def get_default_batch_size(device: torch.device) -> int:
    return 250 if device.type == "cuda" else 16


class Evaluator:
    """All ranks must construct and call it collectively. Only rank 0 reads weights and statistics.

    `real` is the real images, or an `.npz` file of their statistics. FID is always among the metrics.
    With `held_out` images, each result also has `validation_fid`.
    """

    def __init__(
        self,
        real: ImageSet | Path,
        context: DistributedContext,
        *,
        held_out: ImageSet | None = None,
        extractor: str = DEFAULT_EXTRACTOR,
        weights: Path | None = None,
        metrics: Sequence[str] = ("fid",),
        batch_size: int | None = None,
        fp32: bool = False,
        progress: bool = False,
    ) -> None:
        on_gpu = context.device.type == "cuda"
        self.real, self.context, self.progress = real, context, progress
        self.batch_size = batch_size or get_default_batch_size(context.device)
        self.metrics = {name: get_registry_entry(METRICS, name, "metric") for name in ("fid", *metrics)}
        self.needs_features = any(metric.needs_features for metric in self.metrics.values())
        self.needs_logits = any(metric.needs_logits for metric in self.metrics.values())
        self.needs_labels = "intra_fid" in self.metrics
        if self.needs_labels and (isinstance(real, Path) or not real.classes):
            raise UserError(
                "intra_fid needs real images with labels, not unlabelled images or a statistics file. "
                "Use one directory per class, or shards from `wbgan shard --labels`."
            )
        self.extractor = Extractor(extractor, context, weights, half=on_gpu and not fp32)
        if self.needs_logits and not self.extractor.num_classes:
            raise UserError(
                f"The Inception Score needs a classifier, and {extractor} has none. "
                "Remove `is` from the metrics, or use inception-tv."
            )
        self.reference: FeatureStatistics | None = None
        self.metadata: StatisticsMetadata = {"extractor": extractor, "protocol": self.extractor.protocol}
        if isinstance(real, Path):
            self.metadata |= context.run_on_rank_zero(lambda: self._load_reference(real))
        else:
            self._validate_image_count(len(real), "real images")
            self.metadata |= self._describe_images(real)
        self.held_out = self._copy_with_reference(held_out) if held_out else None

    def compute_metrics(
        self,
        image_source: ImageSource,
        count: int,
        check: ProgressCheck = lambda wait_seconds: None,
        label_source: LabelSource | None = None,
    ) -> dict[str, Any]:
        """Compute the metrics of images 0 to `count` − 1.

        All ranks call `check` between batches. It may raise `StopRequestedError` to interrupt the pass.
        Only `intra_fid` reads `label_source`.
        """
        self.validate_samples(count, label_source.classes if label_source else [])
        self._prepare_reference(check)
        if self.held_out:
            self.held_out._prepare_reference(check)
        fake = self._extract_features(
            "samples", image_source, label_source, count, check, keep_logits=self.needs_logits
        )

        def compute_metrics() -> dict[str, Any]:
            assert self.reference and fake
            results = [metric.compute(self.reference, fake) for metric in self.metrics.values()]
            results += [self.held_out._compute_validation_fid(fake)] if self.held_out else []
            return {name: value for result in results for name, value in result.items()}

        values = self.context.run_on_rank_zero(compute_metrics)
        notes = [*self._make_sample_size_notes(count), *self._make_class_notes(values.get("per_class", {}))]
        return values | {"samples": count} | self.metadata | ({"note": " ".join(notes)} if notes else {})

    def validate_samples(self, count: int, classes: list[str]) -> None:
        """Raise `UserError` unless every metric can be computed from `count` samples of `classes`."""
        self._validate_image_count(count, "samples")
        if not self.needs_labels:
            return
        assert not isinstance(self.real, Path)
        if not classes:
            raise UserError(
                "intra_fid needs samples with labels: a conditional generator (model.conditional=true), "
                "one directory per class, or shards from `wbgan shard --labels`."
            )
        if not (common_classes := set(classes) & set(self.real.classes)):
            raise UserError(
                f"intra_fid matches classes by name, but the samples have {_format_names(classes)} and the "
                f"real images have {_format_names(self.real.classes)}. Give them the same names."
            )
        if count < (min_count := MIN_CLASS_IMAGES * len(common_classes)):
            raise UserError(
                f"intra_fid needs at least {min_count:,} samples for {len(common_classes):,} classes, "
                f"got {count:,}."
            )

    def load_real_gaussian(self) -> Gaussian:
        """Return the real images' statistics, from the cache if possible. For a single process only."""
        self._prepare_reference(lambda wait_seconds: None)
        assert self.reference
        return self.reference.gaussian

    def save_statistics(self, path: Path, **extra_metadata: Any) -> None:
        """Write the real images' statistics, for this or another FID tool."""
        self._prepare_reference(lambda wait_seconds: None)
        with self.context.propagate_errors():
            if self.reference:
                write_statistics(path, self.reference, self.metadata | extra_metadata)

    def _describe_images(self, real: ImageSet) -> StatisticsMetadata:
        return {
            "real_samples": len(real),
            "resolution": real.shape.size,
            "channels": real.shape.channels,
            # On one rank only, since the fingerprint may read every file.
            "data_fingerprint": self.context.run_on_rank_zero(lambda: real.fingerprint),
        }

    def _copy_with_reference(self, real: ImageSet) -> Self:
        """Return an evaluator that shares the extractor and computes only the FID against `real`."""
        other = copy.copy(self)
        other.real, other.metadata = real, self.metadata | self._describe_images(real)
        other.reference, other.needs_features, other.needs_labels = None, False, False
        return other

    def _compute_validation_fid(self, fake: FeatureStatistics) -> dict[str, Any]:
        assert self.reference
        return {
            "validation_fid": metrics.compute_frechet_distance(self.reference.gaussian, fake.gaussian),
            "validation_samples": self.metadata["real_samples"],
            "validation_fingerprint": self.metadata["data_fingerprint"],
        }

    def _prepare_reference(self, check: ProgressCheck) -> None:
        if isinstance(self.real, Path):
            return
        label_source = make_label_source(self.real) if self.needs_labels else None
        classes = [label_source.classes] if label_source else []  # a fingerprint covers only their indices
        key_json = json.dumps([CACHE_VERSION, decoding.VERSION, self.metadata, *classes], sort_keys=True)
        key = hashlib.sha256(key_json.encode()).hexdigest()
        path = get_cache_directory("statistics") / f"{key}.npz"

        def load_cached() -> bool:
            with suppress(UserError, OSError):  # missing, corrupt or without features: recompute
                if not self.reference:
                    self.reference, _ = read_statistics(path, self.context.device, self.needs_features)
            return self.reference is not None

        if self.context.run_on_rank_zero(load_cached):
            return
        log_info(
            f"Embedding {len(self.real):,} real images with {self.extractor.name}. The statistics are cached."
        )
        partial_path = path.with_stem(f"{key}-{self.batch_size}{'-features' * self.needs_features}.partial")
        self.reference = self._extract_features(
            "real images",
            make_image_source(self.real),
            label_source,
            len(self.real),
            check,
            partial_path=partial_path,
        )
        if self.reference:
            try:
                write_statistics(path, self.reference, self.metadata)
                partial_path.unlink(missing_ok=True)
            except OSError as error:
                log_warning(
                    f"The real statistics were not cached ({error}). Set WBGAN_CACHE to a writable directory."
                )

    def _extract_features(
        self,
        description: str,
        image_source: ImageSource,
        label_source: LabelSource | None,
        count: int,
        check: ProgressCheck,
        keep_logits: bool = False,
        partial_path: Path | None = None,
    ) -> FeatureStatistics | None:
        return extract_features(
            image_source,
            count,
            self.extractor,
            self.context,
            batch_size=self.batch_size,
            keep_features=self.needs_features,
            keep_logits=keep_logits,
            check=check,
            title=f"{count:,} {description}" if self.progress else None,
            partial_path=partial_path,
            label_source=label_source if self.needs_labels else None,
        )

    def _load_reference(self, path: Path) -> StatisticsMetadata:
        """Load `self.reference` from a statistics file, and return the metadata of its images."""
        self.reference, stored_metadata = read_statistics(path, self.context.device, self.needs_features)
        extractor, feature_dim = self.extractor, len(self.reference.gaussian.mean)
        format_extractor = "{extractor} (weights {protocol[weights]})".format_map
        if stored_metadata and format_extractor(stored_metadata) != format_extractor(self.metadata):
            raise UserError(
                f"{path} was computed with {format_extractor(stored_metadata)}, "
                f"but the extractor is {format_extractor(self.metadata)}. "
                "Use that extractor, or the real images."
            )
        if feature_dim != extractor.feature_dim:
            raise UserError(
                f"{path} has {feature_dim} features, but {extractor.name} outputs {extractor.feature_dim}. "
                "Use the extractor that computed it, or the real images."
            )
        keys = "real_samples", "resolution", "channels", "data_fingerprint"
        return {key: stored_metadata.get(key) for key in keys} | {"statistics_sha256": compute_sha256(path)}

    def _validate_image_count(self, count: int, description: str) -> None:
        for name, metric in self.metrics.items():
            if count < metric.min_images:
                raise UserError(f"{name} needs at least {metric.min_images} {description}, got {count}.")

    def _make_sample_size_notes(self, count: int) -> list[str]:
        image_count = min(count, self.metadata["real_samples"] or count)
        feature_dim = self.extractor.feature_dim
        if image_count > feature_dim:
            return []
        note = (
            f"{image_count} images are too few for {feature_dim} features: their covariance is singular, "
            "and the FID is biased upwards. Compare it only with results for the same image counts."
        )
        if "is" in self.metrics and count <= feature_dim:
            split_size = math.ceil(count / metrics.IS_SPLITS)
            note += f" The Inception Score cannot exceed {split_size}, the number of samples in a split."
        return [note]

    def _make_class_notes(self, per_class: dict[str, dict[str, Any]]) -> Iterator[str]:
        if omitted := [name for name, entry in per_class.items() if entry["fid"] is None]:
            yield (
                f"The intra-class FID omits {len(omitted):,} of {len(per_class):,} classes, which have fewer "
                f"than {MIN_CLASS_IMAGES} samples or real images: {_format_names(omitted)}."
            )
        counts = [min(entry["samples"], entry["real_samples"]) for entry in per_class.values()]
        if small := [count for count in counts if MIN_CLASS_IMAGES <= count <= self.extractor.feature_dim]:
            yield (
                f"{len(small):,} of {len(per_class):,} classes have no more images than features (as few as "
                f"{min(small):,}), so their FIDs are biased upwards, and the more so the fewer they have."
            )


def _format_names(names: list[str]) -> str:
    return ", ".join(map(repr, names[:5])) + ", …" * (len(names) > 5)
