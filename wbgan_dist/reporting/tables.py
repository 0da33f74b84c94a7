"""The report's tables, as cells, LaTeX and CSV: FID over seeds for each protocol, and memorisation."""

import csv
import hashlib
import io
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np

from wbgan_dist.checkpoint.records import (
    FEATURE_LEAKAGE_NOTE,
    METRIC_TITLES,
    Record,
    classify_data,
    get_protocol_key,
    read_copy_checks,
)
from wbgan_dist.config.shape import CHANNEL_SUFFIXES
from wbgan_dist.reporting.runs import Group, Run

OTHER_METRICS = [metric for metric in METRIC_TITLES if metric != "fid"]
GENERATOR_TITLES = {"plain": "plain generator", "ema": "generator's EMA"}
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "–": "--", "→": r"$\to$"}
)
MEMORISATION_HEADINGS = ["Setting", "Seed", "Critic's gap", "Held-out FID", "Copied"]
FID_FORMAT = (
    "{validation_fid:.4g} ({extractor}, {samples:,} samples against {validation_samples:,} images) "
    "at step {step:,}"
)
COPIED_FORMAT = (
    "{copied:.1%} of {samples:,} at step {step:,} ({extractor}); "
    "{close:.1%} are close, as {real_close:.1%} of real images are"
)


@dataclass
class SeedStatistics:
    """One metric value from each seed that has it."""

    values: list[float]

    @property
    def mean(self) -> float | None:
        return fmean(self.values) if self.values else None

    @property
    def std(self) -> float | None:
        return stdev(self.values) if len(self.values) > 1 else None

    def to_columns(self, name: str) -> dict[str, float | None]:
        return {f"{name}_mean": self.mean, f"{name}_deviation": self.std, f"{name}_seeds": len(self.values)}


@dataclass
class ScoreRow:
    group: Group
    curves: list[tuple[Run, dict[int, float]]]  # each run's FID by step; empty if it has none
    has_feature_leakage: bool  # whether they trained on the features of a network related to the extractor
    records: list[tuple[int, Record]]  # the evaluations of all seeds, each with its run's index
    is_from_training: bool  # whether training used this protocol, and not only `wbgan eval --save`

    @classmethod
    def from_group(cls, group: Group, protocol_key: str, generator: str) -> "ScoreRow":
        curves, all_records = [], []
        for index, run in enumerate(group.runs):
            records = run.select_evaluations(protocol_key, generator)
            curves.append((run, {record["step"]: record["fid"] for record in records}))
            all_records += [(index, record) for record in records]
        has_feature_leakage = any(record.get("related") for _, record in all_records)
        is_from_training = any(protocol_key in run.training_protocol_keys for run in group.runs)
        return cls(group, curves, has_feature_leakage, all_records, is_from_training)

    @property
    def label(self) -> str:
        return self.group.label + f" ({FEATURE_LEAKAGE_NOTE})" * self.has_feature_leakage

    @cached_property
    def steps(self) -> np.ndarray:
        """The steps at which any seed was evaluated."""
        return np.array(sorted({step for _, fids in self.curves for step in fids}))

    @cached_property
    def fids(self) -> np.ndarray:
        """[run, step], NaN where a run has none."""
        return np.array([[fids.get(step, np.nan) for step in self.steps] for _, fids in self.curves])

    @property
    def seconds(self) -> np.ndarray:
        """The training time up to each of the steps, averaged over the seeds that were evaluated there."""
        times = [run.estimate_seconds(self.steps) for run in self.group.runs]
        masked = np.ma.masked_invalid(np.where(np.isfinite(self.fids), times, np.nan))
        return masked.mean(axis=0).filled(np.nan)

    def split_unaligned_seeds(self) -> list["ScoreRow"]:
        """Return a row for each seed if a mean by step would mix different seeds or times, or else [self]."""
        has_gaps = any(
            step not in fids and step <= run.status.step
            for run, fids in self.finished_curves
            for step in self.steps
        )
        if not (has_gaps or self.is_timed):
            return [self]
        return [
            replace(self, group=replace(self.group, runs=[run]), curves=[(run, fids)], records=[])
            for run, fids in self.curves
        ]

    @cached_property
    def final_steps(self) -> list[int | None]:
        """By run, the last step evaluated by the most seeds, counting only finished ones if any.

        Saved scores may be of steps that were selected by FID, so they need every finished seed's last step.
        Seeds with equal `train.minutes` finish at different steps, so each has its own final step.
        """
        has_last_steps = all(run.status.step in fids for run, fids in self.finished_curves)
        if not has_last_steps and (self.is_timed or not self.is_from_training):
            return [None] * len(self.curves)
        if self.is_timed and self.finished_curves:
            return [
                run.status.step if fids and run.status.state == "finished" else None
                for run, fids in self.curves
            ]
        stable = [(run, fids) for run, fids in self.curves if not run.diverged]
        seed_counts = Counter(step for _, fids in self.finished_curves or stable for step in fids)
        final_step = max(seed_counts, key=lambda step: (step > 0, seed_counts[step], step), default=None)
        return [final_step] * len(self.curves)

    @property
    def is_timed(self) -> bool:
        return isinstance(self.group.settings["train.minutes"], float)

    @cached_property
    def finished_curves(self) -> list[tuple[Run, dict[int, float]]]:
        return [(run, fids) for run, fids in self.curves if fids and run.status.state == "finished"]

    @property
    def final_step_range(self) -> list[int]:
        """The minimum and maximum of `final_steps`, without duplicates."""
        steps = sorted({step for step in self.final_steps if step is not None})
        return steps[:1] + steps[1:][-1:]

    @property
    def final_step(self) -> int | None:
        return min(self.final_step_range, default=None)

    def get_statistics_at(self, step: int | None) -> SeedStatistics:
        return SeedStatistics([fids[step] for _, fids in self.curves if step in fids])

    def get_final_statistics(self, metric: str = "fid") -> SeedStatistics:
        return self._get_statistics(self.final_steps, metric, allow_missing=self.is_from_training)

    def get_best_statistics(self, metric: str = "fid") -> SeedStatistics:
        return self._get_statistics(self.best_steps, metric, allow_missing=False)

    def _get_statistics(
        self, steps: Sequence[int | None], metric: str, allow_missing: bool
    ) -> SeedStatistics:
        values = [record.get(metric) for index, record in self.records if record["step"] == steps[index]]
        if None in values and not allow_missing:  # the seeds that have it may be a selection by FID
            return SeedStatistics([])
        return SeedStatistics([value for value in values if value is not None])

    @cached_property
    def best_steps(self) -> list[int | None]:
        """By run, the best step after 0 and within the shortest finished run, or up to `final_step`.

        Diverged seeds are included, and unfinished ones only if they have reached that limit.
        If the best step of a finished seed has no score, no seed has a best step.
        """
        lengths = [math.inf if self.is_timed else run.status.step for run, _ in self.finished_curves]
        limit, steps = min(lengths, default=self.final_step or math.inf), list[int | None]()
        for run, fids in self.curves:
            is_finished = run.status.state == "finished"
            is_included = run.diverged or is_finished or max(fids, default=0) >= limit
            candidates = {step: fid for step, fid in fids.items() if is_included and 0 < step <= limit}
            if self.is_from_training or not candidates:
                steps.append(min(candidates, key=candidates.__getitem__, default=None))
                continue
            steps.append(run.find_best_step(candidates, self.records[0][1], limit))
            if is_finished and steps[-1] is None:
                return [None] * len(self.curves)
        return steps


@dataclass
class ScoreTable:
    """The FIDs of one protocol and one generator variant, which are therefore comparable."""

    example_record: Record  # any one of its evaluations, for the protocol
    rows: list[ScoreRow]
    is_training_protocol: bool  # whether it is the only protocol that the runs used during training

    @property
    def name(self) -> str:
        """The stem of its output files. Saving further evaluations never gives it to another protocol."""
        digest = hashlib.sha256(get_protocol_key(self.example_record).encode()).hexdigest()[:8]
        psi = self.example_record["protocol"].get("truncation_psi")
        label = self.data_role if psi is None else f"{self.data_role} psi{psi:g}".replace(".", "_")
        suffix = "" if self.is_training_protocol else f"-{label.replace(' ', '-')}-{digest}"
        return f"fid-{self.example_record['generator']}{suffix}"

    @cached_property
    def data_role(self) -> str:
        """Whether the real images are `training`, `held-out` or `other` data for the evaluated runs."""
        fingerprint = self.example_record["data_fingerprint"]
        runs = (run for row in self.rows for run, fids in row.curves if fids)
        roles = {classify_data(fingerprint, run.fingerprint, run.starts + run.evaluations) for run in runs}
        return " or ".join(sorted(roles))

    @property
    def truncation_note(self) -> str:
        psi = self.example_record["protocol"].get("truncation_psi")
        return "" if psi is None else f" at truncation psi {psi:g}"

    @property
    def caption(self) -> str:
        channels = CHANNEL_SUFFIXES[self.example_record.get("channels") or 3]
        generator = GENERATOR_TITLES[self.example_record["generator"]] + self.truncation_note
        return (
            "FID of the {0}, on {extractor} features: {samples:,} samples against {real_samples:,} "
            "real images at {resolution} px{1} ({2} data {data_fingerprint})."
        ).format(generator, channels, self.data_role, **self.example_record)

    @cached_property
    def common_step(self) -> int | None:
        """The last step that all rows share, if their final steps differ."""
        rows = [row for row in self.rows if row.final_step]
        final_steps = {row.final_step for row in rows if row.final_step}
        if len(final_steps) < 2:
            return None
        shared_steps = set.intersection(*({step for _, fids in row.curves for step in fids} for row in rows))
        shared_steps = shared_steps.intersection(*(fids for row in rows for _, fids in row.finished_curves))
        return max((step for step in shared_steps if 0 < step <= min(final_steps)), default=None)


def compute_score_tables(groups: Sequence[Group]) -> list[ScoreTable]:
    records = [record for group in groups for run in group.runs for record in run.evaluations]
    training_keys = {key for group in groups for run in group.runs for key in run.training_protocol_keys}
    examples = {(get_protocol_key(record), record["generator"]): record for record in records}
    tables = []
    for (protocol_key, generator), example_record in examples.items():
        rows = [ScoreRow.from_group(group, protocol_key, generator) for group in groups]
        # Keep groups without any evaluation: their seeds may all have diverged before the first.
        rows = [
            row
            for row in rows
            if any(fids for _, fids in row.curves) or not any(run.evaluations for run in row.group.runs)
        ]
        tables.append(ScoreTable(example_record, rows, training_keys == {protocol_key}))
    return tables


def _find_other_metrics(records: Sequence[Record], candidates: Sequence[str] = OTHER_METRICS) -> list[str]:
    return [metric for metric in candidates if any(metric in record for record in records)]


def _has_final_or_no_values(row: ScoreRow, metric: str) -> bool:
    """Whether a column of final values suits `row`. A group that diverged has only best steps."""
    is_best_only = row.get_best_statistics(metric).values and not row.get_final_statistics(metric).values
    return row.is_from_training or not (is_best_only and row.finished_curves)


def format_cells(scores: ScoreTable) -> list[list[str]]:
    """The headings, then a row for each group."""
    common_step = scores.common_step
    metrics = _find_other_metrics([record for row in scores.rows for _, record in row.records])
    has_best = any(  # otherwise it would repeat the final FID
        run.diverged or fids.keys() - {final_step}
        for row in scores.rows
        for (run, fids), final_step in zip(row.curves, row.final_steps, strict=True)
    )
    table = [["Setting", "Seeds", "Diverged", "Step", "Final FID"] + ["Best FID"] * has_best]
    table[0] += [f"FID at step {common_step:,}"] if common_step else []
    has_final = {x: all(_has_final_or_no_values(row, x) for row in scores.rows) for x in metrics}
    table[0] += [
        ("Final {}" if has_final[x] else "{} at best step").format(METRIC_TITLES[x]) for x in metrics
    ]
    for row in scores.rows:
        columns = [row.get_final_statistics()] + [row.get_best_statistics()] * has_best
        columns += [row.get_statistics_at(common_step)] if common_step else []
        columns += [
            (row.get_final_statistics if has_final[x] else row.get_best_statistics)(x) for x in metrics
        ]
        seed_count, step = len(row.curves), "–".join(f"{step:,}" for step in row.final_step_range) or "–"
        table.append([row.label, str(seed_count), str(_count_diverged(row)), step])
        table[-1] += [_format_statistics(statistics, seed_count) for statistics in columns]
    return table


def format_latex(scores: ScoreTable) -> str:
    header, *body = (
        " & ".join(cell.translate(LATEX_ESCAPES) for cell in cells) + r" \\" for cells in format_cells(scores)
    )
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{scores.caption.translate(LATEX_ESCAPES)} Mean $\pm$ standard deviation over seeds.}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * (len(format_cells(scores)[0]) - 1)}}}",
        *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def format_summary_csv(tables: Sequence[ScoreTable]) -> str:
    records = []
    metrics = _find_other_metrics(
        [record for scores in tables for row in scores.rows for _, record in row.records]
    )
    for scores in tables:
        example = scores.example_record
        for row in scores.rows:
            record: dict[str, Any] = {"setting": row.group.label, "generator": example["generator"]}
            record |= {"seeds": len(row.curves), "diverged": _count_diverged(row)}
            record |= {"final_step": row.final_step, "common_step": scores.common_step}
            final, common = row.get_final_statistics(), row.get_statistics_at(scores.common_step)
            best = row.get_best_statistics()
            for name, statistics in {"final": final, "best": best, "common": common}.items():
                record |= statistics.to_columns(name)
            record |= {"extractor": example["extractor"], "protocol": get_protocol_key(example)}
            record["related"] = row.has_feature_leakage
            for metric in metrics:
                record |= row.get_final_statistics(metric).to_columns(f"final_{metric}")
                record |= row.get_best_statistics(metric).to_columns(f"best_{metric}")
            records.append(record | {"max_final_step": max(row.final_step_range, default=None)})
    return _format_csv(records)


def _estimate_seconds(run: Run) -> list[float | None]:
    """Return the training time of each of `run.evaluations`."""
    estimates = run.estimate_seconds(np.array([record["step"] for record in run.evaluations])).tolist()
    times = (record.get("seconds") or x for record, x in zip(run.evaluations, estimates, strict=True))
    return [None if math.isnan(seconds) else seconds for seconds in times]


def format_evaluations_csv(groups: Sequence[Group]) -> str:
    evaluations = [record for group in groups for run in group.runs for record in run.evaluations]
    candidates = [*OTHER_METRICS, "validation_fid", "critic_gap", "kid_std", "is_std"]
    metrics = _find_other_metrics(evaluations, candidates)
    class_names = dict.fromkeys(name for record in evaluations for name in record.get("per_class", ()))
    records = [
        {"setting": group.label, "seed": run.config.seed, "run": run.name, "state": run.status.state}
        | {key: record[key] for key in ("step", "images", "generator", "fid", "extractor")}
        | {"protocol": get_protocol_key(record), "related": bool(record.get("related"))}
        | {metric: record.get(metric) for metric in metrics}
        | {"training_seconds": seconds}
        | {f"fid_{name}": record.get("per_class", {}).get(name, {}).get("fid") for name in class_names}
        for group in groups
        for run in group.runs
        for record, seconds in zip(run.evaluations, _estimate_seconds(run), strict=True)
    ]
    return _format_csv(records)


def _count_diverged(row: ScoreRow) -> int:
    return sum(run.diverged for run in row.group.runs)


def _format_statistics(statistics: SeedStatistics, seed_count: int) -> str:
    """Format mean ± std to four significant digits, with the seed count if some seeds are missing."""
    if statistics.mean is None:
        return "–"
    decimals = max(0, 3 - math.floor(math.log10(max(statistics.mean, 0.01))))
    texts = [f"{value:.{decimals}f}" for value in (statistics.mean, statistics.std) if value is not None]
    count = len(statistics.values)
    return " ± ".join(texts) + (f" ({count} of {seed_count})" if count < seed_count else "")


def _format_csv(records: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(records[0])
    for record in records:  # escape text that a spreadsheet would evaluate as a formula
        writer.writerow(
            f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value
            for value in record.values()
        )
    return text.getvalue()


def get_held_out_evaluations(run: Run) -> list[Record]:
    """The EMA generator's evaluations that had held-out images."""
    return [
        record for record in run.evaluations if "validation_fid" in record and record["generator"] == "ema"
    ]


def read_latest_neighbours(run: Run) -> tuple[Record, Path] | None:
    """Return the newest `wbgan neighbours` result and its image, preferring those on the training data."""
    results = read_copy_checks(run.directory)
    return max(results, key=lambda result: result[0]["data_fingerprint"] == run.fingerprint, default=None)


def make_memorisation_table(groups: Sequence[Group]) -> list[list[str]]:
    """Return the headings and a row for each run with a memorisation metric, or [] if there is none."""
    rows = [
        [group.label, str(run.config.seed), *_format_memorisation_cells(run)]
        for group in groups
        for run in group.runs
    ]
    rows = [row for row in rows if any(row[2:])]
    return [MEMORISATION_HEADINGS, *rows] if rows else []


def _format_memorisation_cells(run: Run) -> list[str]:
    gap = fid = copied = ""
    if evaluations := get_held_out_evaluations(run):
        last = evaluations[-1]
        gap = "{critic_gap:.2f} at step {step:,}".format_map(last)
        fid = FID_FORMAT.format_map(last) + f", {FEATURE_LEAKAGE_NOTE}" * last["related"]
    if neighbours := read_latest_neighbours(run):
        result, _ = neighbours
        copied = COPIED_FORMAT.format_map(result)
        if result["data_fingerprint"] != run.fingerprint:
            copied += f", against {Path(result['real']).name}"
    return [gap, fid, copied]
