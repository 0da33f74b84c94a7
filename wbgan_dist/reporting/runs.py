"""Read run directories for the report, and group the runs that differ only in their seed."""

import json
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from wbgan_dist.checkpoint.records import (
    Record,
    Status,
    find_runs,
    get_effective_starts,
    get_protocol_key,
    is_evaluation,
    merge_evaluations,
    parse_step_from_name,
    read_fingerprint,
    read_ranking_evaluations,
    read_saved_evaluations,
    read_starts,
    read_status,
    stream_metrics,
)
from wbgan_dist.config.schema import PAIR_BOUND_NAMES, Config
from wbgan_dist.reporting.settings import (
    ChangedValue,
    Settings,
    find_unique_suffixes,
    format_value,
    get_length_settings,
    get_trained_settings,
    make_labels,
    read_run_config,
    shorten_path_settings,
)
from wbgan_dist.system.run_layout import SAMPLES_DIRECTORY


@dataclass
class Run:
    directory: Path
    name: str  # the directory as displayed in the report
    config: Config  # of its latest launch
    settings: Settings  # including changes at resumes
    fingerprint: str | None
    status: Status
    starts: list[Record]
    steps: np.ndarray  # of the training records
    terms: dict[str, np.ndarray]  # each record's mean since the previous record; NaN where missing
    evaluations: list[Record]
    training_protocol_keys: set[str]  # of the evaluations during training

    @property
    def last_step(self) -> int:
        return int(self.steps.max(initial=0))

    @property
    def diverged(self) -> bool:
        """Whether the run diverged or collapsed. The tables count both as diverged."""
        return self.status.has_degenerated

    @property
    def has_lr_decay(self) -> bool:
        """Whether the learning rate depends on the run's length, which is then part of the experiment."""
        return self.settings["train.lr_decay"] != "none"

    @property
    def devices(self) -> list[str]:
        """Such as `8 × NVIDIA H100`, for each hardware configuration that it ran on."""
        jobs = (start["devices"] for start in self.starts)
        return list(dict.fromkeys(f"{len(job)} × {' or '.join(sorted(set(job)))}" for job in jobs))

    def compute_means(self, term: str, edges: Sequence[float] | np.ndarray) -> np.ndarray:
        """Return the mean of `term` between consecutive `edges`, ignoring gaps. NaN past the end."""
        values = self.terms.get(term, np.full(len(self.steps), np.nan))
        is_finite = np.isfinite(values)
        totals = np.diff(self._compute_cumulative_sums(np.where(is_finite, values, 0), edges))
        counts = np.diff(self._compute_cumulative_sums(is_finite, edges))
        return totals / np.where(counts > 0, counts, np.nan)

    def estimate_seconds(self, steps: np.ndarray) -> np.ndarray:
        """Return the training time up to each of `steps`. Release 0.1.0 logged only throughput."""
        times = {0: 0.0}
        if {"images", "images_per_second"} <= self.terms.keys():
            durations = np.diff(self.terms["images"], prepend=0) / self.terms["images_per_second"]
            times |= dict(zip(self.steps.tolist(), np.cumsum(durations).tolist(), strict=True))
        times |= {record["step"]: record["seconds"] for record in self.evaluations if "seconds" in record}
        return np.interp(steps, sorted(times), [times[step] for step in sorted(times)], right=np.nan)

    def select_evaluations(self, protocol_key: str, generator: str) -> list[Record]:
        """Return the evaluations with this protocol and generator variant."""
        records = (record for record in self.evaluations if record["generator"] == generator)
        return [record for record in records if get_protocol_key(record) == protocol_key]

    def find_best_step(self, fids: dict[int, float], example_record: Record, max_step: float) -> int | None:
        """Return the step of `--step best`, or None if `fids` (of `example_record`'s protocol) lacks it.

        The minimum of `fids` is used only if they are on the training data and cover every ranked step.
        """
        generator = example_record["generator"]
        records = [x for x in self.ranking_evaluations if x["generator"] == generator]
        protocol_key = get_protocol_key(records[-1]) if records else None
        ranking = {
            x["step"]: x["fid"]
            for x in records
            if 0 < x["step"] <= max_step and get_protocol_key(x) == protocol_key
        }
        is_training_data = example_record["data_fingerprint"] == self.fingerprint
        if not ranking or (is_training_data and ranking.keys() <= fids.keys()):
            ranking = fids
        best_step = min(ranking, key=lambda step: (ranking[step], step), default=None)
        return best_step if best_step in fids else None

    @cached_property
    def ranking_evaluations(self) -> list[Record]:
        return read_ranking_evaluations(self.directory)

    def list_grids(self) -> list[tuple[int, Path]]:
        """Return the step and path of each sample grid in order, ignoring steps that were rolled back."""
        paths = self.directory.glob(f"{SAMPLES_DIRECTORY}/step-*.png")
        grids = ((parse_step_from_name(path), path) for path in paths)
        end = max(self.last_step, self.status.step)
        return sorted(grid for grid in grids if 0 <= grid[0] <= end)

    def _compute_cumulative_sums(self, values: np.ndarray, edges: Sequence[float] | np.ndarray) -> np.ndarray:
        steps = np.append(0, self.steps)
        return np.interp(edges, steps, np.append(0, np.cumsum(values * np.diff(steps))), right=np.nan)


def read_runs(paths: Sequence[Path]) -> list[Run]:
    directories = find_runs(paths)
    suffixes = find_unique_suffixes(map(str, directories))
    return [_read_run(path, suffixes[str(path)] if path.is_absolute() else str(path)) for path in directories]


def _read_run(directory: Path, name: str) -> Run:
    config, status = read_run_config(directory), read_status(directory) or Status(state="running", step=0)
    terms, evaluations = _parse_records(stream_metrics(directory))
    protocol_keys, saved = set(map(get_protocol_key, evaluations)), read_saved_evaluations(directory)
    held_out = _convert_validation_fids(evaluations, saved)
    evaluations = [
        {"images": record["step"] * config.train.images_per_step} | record
        for record in merge_evaluations([*evaluations, *held_out, *saved])
    ]
    steps = terms.pop("step").astype(int)
    starts = get_effective_starts(read_starts(directory), max(status.step, steps.max(initial=0)))
    settings = get_trained_settings(config, list(map(_resolve_precision, starts)))
    if {"generator_loss", "sinkhorn"} <= terms.keys():
        # The paper's "generator loss" is -D(G(z)) alone, without the transport term.
        weight = settings["loss.generator_weight"]
        weights = weight.values if isinstance(weight, ChangedValue) else {0: weight}
        step_weights = np.array(list(weights.values()))[np.searchsorted(list(weights), steps) - 1]
        terms["generator_loss"] -= np.nan_to_num(terms["sinkhorn"]) * step_weights
    fingerprint = read_fingerprint(directory)
    return Run(
        directory,
        name,
        config,
        settings,
        fingerprint,
        status,
        starts,
        steps,
        terms,
        evaluations,
        protocol_keys,
    )


def _convert_validation_fids(evaluations: list[Record], saved: list[Record]) -> list[Record]:
    """Return each `validation_fid` as an evaluation, if one of `saved` has its generator and protocol."""
    saved_keys = {(record["generator"], get_protocol_key(record)) for record in saved}
    converted = (
        json.loads(get_protocol_key(record))
        | {key: record[key] for key in ("step", "images", "generator", "related")}
        | {"fid": record["validation_fid"], "real_samples": record["validation_samples"]}
        | {"data_fingerprint": record["validation_fingerprint"]}
        for record in evaluations
        if "validation_fid" in record
    )
    return [record for record in converted if (record["generator"], get_protocol_key(record)) in saved_keys]


def _resolve_precision(start: Record) -> Record:
    """Resolve `train.precision=auto`. Release 0.1.0 did not record it, and used bf16 on all recent GPUs."""
    if start["config"]["train.precision"] != "auto":
        return start
    precision = start.get("precision", "fp32" if "CPU" in start["devices"] else "bf16")
    return start | {"config": start["config"] | {"train.precision": precision}}


def _parse_records(records: Iterable[Record]) -> tuple[dict[str, np.ndarray], list[Record]]:
    """Split `records` into one array per numeric training key, and the list of evaluations."""
    columns = {"step": (steps := array("d"))}
    evaluations: list[Record] = []
    for record in records:
        if is_evaluation(record):
            evaluations.append(record)
            continue
        while steps and steps[-1] >= record["step"]:  # the run was rolled back and repeated these steps
            for column in columns.values():
                column.pop()
        while evaluations and evaluations[-1]["step"] >= record["step"]:
            evaluations.pop()
        numeric_values = {name: value for name, value in record.items() if isinstance(value, int | float)}
        for name in numeric_values.keys() - columns.keys():
            columns[name] = array("d", [np.nan]) * len(steps)
        for name, column in columns.items():
            column.append(numeric_values.get(name, np.nan))
    return {name: np.frombuffer(column) for name, column in columns.items()}, evaluations


@dataclass
class Group:
    """Runs that differ only in their seed. `label` lists the settings that distinguish the group."""

    label: str
    settings: Settings
    runs: list[Run]  # by seed

    @property
    def is_bounded(self) -> bool:
        return self.settings["loss.bound"] != "none"

    @property
    def bounds_pairs(self) -> bool:
        return self.settings["loss.bound"] in PAIR_BOUND_NAMES

    @cached_property
    def steps(self) -> np.ndarray:
        """The steps that any seed logged."""
        return np.unique(np.concatenate([run.steps for run in self.runs]))


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Unbounded groups come first, as the baselines."""
    runs = sorted(runs, key=lambda run: run.config.seed)
    groups_by_settings: dict[tuple[str, ...], Group] = {}
    for run, dataset_name in zip(runs, _name_datasets(runs), strict=True):
        run_settings = run.settings | {"data.path": dataset_name}
        length = get_length_settings(run.config) if run.has_lr_decay else {}
        key = tuple(map(format_value, (run_settings | length).values()))
        groups_by_settings.setdefault(key, Group("", run_settings, [])).runs.append(run)
    groups = list(groups_by_settings.values())
    for group in groups:
        lengths = [get_length_settings(run.config) for run in group.runs]
        for name in lengths[0]:
            values = sorted({length[name] for length in lengths}, key=_make_sort_key)
            group.settings[name] = values if len(values) > 1 else values[0]
    groups.sort(key=lambda group: (group.is_bounded, list(map(_make_sort_key, group.settings.values()))))
    short_settings = shorten_path_settings([group.settings for group in groups])
    for group, label, settings in zip(groups, make_labels(short_settings), short_settings, strict=True):
        group.label, group.settings = label, settings
    return groups


def label_by_directory(groups: Sequence[Group]) -> None:
    """Label each group with its first run's directory name. Groups with equal names keep their settings."""
    names = [re.sub(r"(?<=.)[-_]seed\d+$", "", group.runs[0].directory.resolve().name) for group in groups]
    counts = Counter(names)
    for group, name in zip(groups, names, strict=True):
        group.label = name if counts[name] == 1 else f"{name} {group.label}"


def _name_datasets(runs: Sequence[Run]) -> list[str]:
    """Return a dataset name per run, unique per fingerprint. Paths and fingerprints are many-to-many."""
    paths = [run.settings["data.path"] for run in runs]
    fingerprints_by_path: dict[str, list[str]] = defaultdict(list)
    for run, path in zip(runs, paths, strict=True):
        if run.fingerprint and run.fingerprint not in fingerprints_by_path[path]:
            fingerprints_by_path[path].append(run.fingerprint)
    names: dict[str | None, str] = {}
    for path, fingerprints in fingerprints_by_path.items():
        for fingerprint in fingerprints:
            names.setdefault(fingerprint, path if len(fingerprints) == 1 else f"{path}#{fingerprint}")
    # A run without a fingerprint is assumed to share the only one that its path has had.
    assumed = {path: values[0] for path, values in fingerprints_by_path.items() if len(values) == 1}
    return [
        names.get(run.fingerprint or assumed.get(path), path) for run, path in zip(runs, paths, strict=True)
    ]


def _make_sort_key(value: Any) -> tuple[bool, float, str]:
    """A sort key for values of any type: None first, and numbers in numeric order."""
    return value is not None, value if isinstance(value, int | float) else 0, str(value)
