"""The report's figures. A line is the mean over seeds, and its band spans them."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import inf
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from wbgan_dist.checkpoint.records import Record, get_protocol_key
from wbgan_dist.reporting.runs import Group
from wbgan_dist.reporting.tables import ScoreRow, ScoreTable, get_held_out_evaluations, read_latest_neighbours
from wbgan_dist.system.images import remove_alpha

STYLE: dict[str, Any] = {
    "text.parse_math": False,  # labels are the user's text
    "pdf.fonttype": 42,  # conferences reject Type 3 fonts
    "savefig.dpi": 160,
    "font.size": 9,
    "axes.titlesize": 9,
    "figure.labelsize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.92",
    "lines.linewidth": 1.3,
    "legend.frameon": False,
}
# Okabe and Ito's colours, which colour-blind readers can tell apart. More groups get further figures.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
FOOTER_STYLE: dict[str, Any] = {"x": 0.995, "y": 0.01, "ha": "right", "size": 7, "color": "0.35"}
MARKERS = "os^Dv<>"
MAX_PANELS = 12  # per figure
PROGRESSION_GRIDS = 5  # per group
MAX_POINTS = 300  # per training curve
LINE_HEIGHT_INCHES = 0.15  # of one line of text
SECONDS_PER_UNIT = {"hours": 3600, "minutes": 60, "seconds": 1}
TERMS_WITH_DEDICATED_FIGURES = {"images", "seconds", "wasserstein", "bound", "clipped", "generator_loss"}


@dataclass
class ReportFigure:
    name: str  # the stem of its output files
    caption: str
    figure: Figure


def make_fid_figures(scores: ScoreTable) -> Iterator[ReportFigure]:
    """Plot FID against steps, and against training time if the logs record it."""
    yield from _plot_fid(scores, scores.name, scores.caption, "step", lambda row: row.steps)
    seconds = [row.seconds for row in scores.rows]
    if max_seconds := np.nanmax(np.concatenate([[0], *seconds])):
        unit = next((unit for unit, scale in SECONDS_PER_UNIT.items() if max_seconds > 2 * scale), "seconds")
        devices = sorted({device for row in scores.rows for run in row.group.runs for device in run.devices})
        caption = f"FID on {scores.data_role} data against the time spent in training steps, "
        caption += f"on {' or '.join(devices) or 'unknown'}."
        caption += " The runs' hardware differs, and is listed under Settings." * (len(devices) > 1)
        name, scale = f"{scores.name}-time", SECONDS_PER_UNIT[unit]
        yield from _plot_fid(scores, name, caption, f"{unit} of training", lambda row: row.seconds / scale)


def make_training_figures(groups: Sequence[Group]) -> Iterator[ReportFigure]:
    groups = [group for group in groups if any(run.last_step for run in group.runs)]
    early_steps = max((run.config.log.early_steps for group in groups for run in group.runs), default=0)
    is_linear = all(group.settings["loss.adversarial"] in ("wasserstein", "hinge") for group in groups)
    loss_label = "−D(G(z))" if is_linear else "adversarial loss"
    for name, caption, y_label, terms in (
        ("wasserstein", "W against its bound", "W", ["wasserstein", "bound"]),
        ("generator-loss", "The generator's loss without its transport term", loss_label, ["generator_loss"]),
    ):
        for stem, page in _paginate(name, groups, MAX_PANELS):
            yield ReportFigure(stem, f"{caption}.", _plot_by_group(page, terms, y_label))
        for stem, page in _paginate(f"{name}-early", groups if early_steps else [], MAX_PANELS):
            figure = _plot_by_group(page, terms, y_label, early_steps)
            yield ReportFigure(stem, f"{caption}, in the first steps.", figure)
    for stem, page in _paginate("clipped", [group for group in groups if group.is_bounded], MAX_PANELS):
        bounds_pairs = any(group.bounds_pairs for group in page)
        figure = _plot_by_group(page, ["clipped"], "clipped" if bounds_pairs else "updates clipped")
        for axes in figure.axes:
            axes.set(yscale="linear", ylim=(-0.03, 1.03))
            axes.yaxis.set_major_formatter("{x:.0%}")
        caption = "The fraction of the critic's updates in which W was above its bound."
        caption += " For a bound on pairs, the fraction of pairs." * bounds_pairs
        yield ReportFigure(stem, caption, figure)
    for stem, page in _paginate("terms", groups, len(COLOURS)):
        logged_terms = {term for group in page for run in group.runs for term in run.terms}
        if terms := sorted(logged_terms - TERMS_WITH_DEDICATED_FIGURES):
            yield ReportFigure(stem, "All other logged values.", _plot_by_term(page, terms))


def make_sample_figures(groups: Sequence[Group]) -> Iterator[ReportFigure]:
    series = []  # each group's title and grids
    for group in groups:
        if candidates := [(grids, run.config.seed) for run in group.runs if (grids := run.list_grids())]:
            grids, seed = max(candidates, key=lambda pair: pair[0][-1][0])  # ties go to the lowest seed
            series.append((f"{group.label}\nseed {seed}", grids))
    for stem, page in _paginate("samples", series, MAX_PANELS):
        figure = _make_panels([f"{title}, step {grids[-1][0]:,}" for title, grids in page], height=3.4)
        for axes, (_, grids) in zip(figure.axes, page, strict=True):
            _show_grid(axes, grids[-1][1])
        yield ReportFigure(stem, "Each group's latest samples, from the generator's EMA.", figure)
    series = [(title, grids) for title, grids in series if len(grids) > 1]
    for stem, page in _paginate("progression", series, MAX_PANELS // 2):
        figure = Figure(figsize=(10.2, 2.5 * len(page)))
        for row, (title, grids) in zip(figure.subfigures(len(page), squeeze=False).flat, page, strict=True):
            row.suptitle(_wrap_text(title.replace("\n", ", "), 140), fontsize=9)
            for position, (step, path) in enumerate(_select_grids(grids), 1):
                _show_grid(
                    row.add_subplot(1, PROGRESSION_GRIDS, position, title=f"step {step:,}"), path, "auto"
                )
        yield ReportFigure(stem, "The same seeds as training proceeds.", figure)


def _select_grids(grids: list[tuple[int, Path]]) -> list[tuple[int, Path]]:
    """Return the last grid, and those nearest to a third, a ninth and so on of its step."""
    remaining, selected = list(grids), []
    for power in range(min(PROGRESSION_GRIDS, len(grids))):
        selected.append(min(remaining, key=lambda grid: abs(grid[0] - grids[-1][0] / 3**power)))
        remaining.remove(selected[-1])
    return sorted(selected)


def _show_grid(axes: Axes, path: Path, interpolation: str = "none") -> None:
    with Image.open(path) as image:
        image.thumbnail((512, 512))
        pixels = remove_alpha(image).convert("RGB")  # grey would get a colour map
        axes.imshow(pixels, interpolation=interpolation)
    axes.set_axis_off()


def make_memorisation_figures(groups: Sequence[Group]) -> Iterator[ReportFigure]:
    held_out_groups = [group for group in groups if any(map(get_held_out_evaluations, group.runs))]
    for stem, page in _paginate("held-out", held_out_groups, len(COLOURS)):
        figure = _make_panels(["Critic's gap, in standard deviations", "Held-out FID of the EMA"])
        for group, colour in zip(page, COLOURS, strict=False):
            for run in group.runs:
                for _, segment in groupby(get_held_out_evaluations(run), _get_held_out_protocol):
                    records = list(segment)
                    steps = [record["step"] for record in records]
                    for key, axes in zip(("critic_gap", "validation_fid"), figure.axes, strict=True):
                        axes.plot(steps, [record[key] for record in records], color=colour, marker=".")
        _label_axes(figure, "")
        _add_legend(figure, [group.label for group in page])
        yield ReportFigure(stem, "A line for each seed. The table above has each FID's protocol.", figure)
    for group_index, group in enumerate(groups, 1):
        entries = [(*pair, run.config.seed) for run in group.runs if (pair := read_latest_neighbours(run))]
        if entries := [entry for entry in entries if entry[1].exists()]:
            result, path, seed = max(entries, key=lambda entry: entry[0]["copied"])
            with Image.open(path) as image:
                figure = Figure(figsize=(image.width / 128, image.height / 128))
                figure.subplots().imshow(image, interpolation="none")
            figure.axes[0].set_axis_off()
            caption = f"{group.label}, seed {seed}, step {result['step']:,}: the most likely copies."
            yield ReportFigure(f"neighbours-{group_index}", f"{caption} Copies have a red frame.", figure)


def _get_held_out_protocol(record: Record) -> tuple[str, str]:
    return get_protocol_key(record), record["validation_fingerprint"]


def _paginate[T](name: str, items: Sequence[T], max_items: int) -> Iterator[tuple[str, Sequence[T]]]:
    """Split `items` evenly into pages of at most `max_items`, and yield each with its file stem."""
    page_count = -(-len(items) // max_items)
    for page_index in range(page_count):
        part = items[len(items) * page_index // page_count : len(items) * (page_index + 1) // page_count]
        yield f"{name}-part{page_index + 1}" if page_index else name, part


def _plot_fid(
    scores: ScoreTable, name: str, caption: str, x_label: str, get_x: Callable[[ScoreRow], np.ndarray]
) -> Iterator[ReportFigure]:
    """All pages have the same axis limits, and show the other pages' groups in grey."""
    rows = [(row, row.split_unaligned_seeds()) for row in scores.rows]
    all_parts = [part for _, parts in rows for part in parts if len(part.steps)]
    caption += " Seeds that are evaluated at different steps have a line each." * any(
        len(parts) > 1 for _, parts in rows
    )
    max_x = np.nanmax(np.concatenate([get_x(part) for part in all_parts]))
    values = np.concatenate([row.fids[np.isfinite(row.fids)] for row in scores.rows])
    # Rows with feature leakage are omitted, since a grey line has no label to warn of it.
    means = [np.c_[get_x(x), np.nanmean(x.fids, axis=0)] for x in all_parts if not x.has_feature_leakage]
    for stem, page in _paginate(name, rows, len(COLOURS)):
        figure = Figure(figsize=(8, 4))
        axes = figure.subplots()
        if any(len(parts) > 1 for _, parts in page):
            figure.text(s="Lines without a band are single seeds", **FOOTER_STYLE)
        if len(page) < len(rows):
            axes.add_collection(
                LineCollection(means[:: len(means) // 100 + 1], color="0.85", lw=0.6, zorder=1)
            )
        for (_, parts), colour, marker in zip(page, COLOURS, MARKERS, strict=False):
            for part in parts:
                _plot_band(
                    axes, part.group, get_x(part), part.fids, color=colour, marker=marker, markersize=3
                )
        axes.update_datalim([(max_x, y) for y in (values.min(), values.max())])
        y_label = "FID on {0} data ({extractor}, {generator})".format(
            scores.data_role, **scores.example_record
        )
        if values.max() > 10 * values.min() > 0:  # a decade has three ticks
            y_label += "\nlogarithmic scale"
            axes.set_yscale("log")
            axes.yaxis.set(major_locator=ticker.LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}")
            axes.minorticks_off()
        _label_axes(figure, y_label, x_label)
        _add_legend(figure, [row.label for row, _ in page], MARKERS)
        yield ReportFigure(stem, caption, figure)


def _plot_by_group(groups: Sequence[Group], terms: list[str], y_label: str, max_step: float = inf) -> Figure:
    """A panel for each group, since scales differ a hundredfold between bounds and penalties."""
    figure = _make_panels([group.label for group in groups])
    for group, axes in zip(groups, figure.axes, strict=True):
        _plot_terms(axes, [(group, term) for term in terms], max_step)
    _label_axes(figure, y_label)
    if len(terms) > 1:
        _add_legend(figure, terms)
    return figure


def _plot_by_term(groups: Sequence[Group], terms: list[str]) -> Figure:
    figure = _make_panels(terms)
    for term, axes in zip(terms, figure.axes, strict=True):
        _plot_terms(axes, [(group, term) for group in groups], inf)
    _label_axes(figure, "")
    _add_legend(figure, [group.label for group in groups])
    return figure


def _plot_terms(axes: Axes, curves: list[tuple[Group, str]], max_step: float) -> None:
    plotted_values = []
    for (group, term), colour in zip(curves, COLOURS, strict=False):
        steps = _select_steps(group, max_step)
        seed_values = np.array([run.compute_means(term, np.append(0, steps)) for run in group.runs])
        _plot_band(axes, group, steps, seed_values, max_step, color=colour, marker="." * (len(steps) < 10))
        plotted_values.append(seed_values[np.isfinite(seed_values)])
    magnitudes = np.abs(np.concatenate(plotted_values))
    if magnitudes.any() and magnitudes.max() > 100 * (median := np.median(magnitudes[magnitudes > 0])):
        # On a linear scale, a diverging value would flatten the rest of the curve.
        axes.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(median)))
        axes.locator_params("y", numticks=5)
        axes.yaxis.set_major_formatter("{x:.3g}")


def _select_steps(group: Group, max_step: float) -> np.ndarray:
    """Every logged step up to `max_step`, or a few hundred of them spread over the run."""
    if max_step < inf:
        return group.steps[group.steps <= max_step]
    spaced = group.steps[np.searchsorted(group.steps, np.linspace(0, group.steps[-1], MAX_POINTS + 1)[1:])]
    return np.union1d(spaced, [run.last_step for run in group.runs if run.last_step])


def _plot_band(
    axes: Axes, group: Group, x: np.ndarray, seed_values: np.ndarray, max_step: float = inf, **style: Any
) -> None:
    """Plot the mean and range of `seed_values` [run, x]. The line is dotted where a seed is NaN."""
    is_finite = np.isfinite(seed_values)
    if not is_finite.any():
        return
    masked = np.ma.masked_invalid(seed_values)
    mean, minimum, maximum = masked.mean(axis=0), masked.min(axis=0), masked.max(axis=0)
    axes.fill_between(x, minimum, maximum, color=style["color"], alpha=0.18, lw=0)
    axes.plot(x, mean, linestyle=":", **style)
    axes.plot(x, np.ma.masked_where(~is_finite.all(axis=0), mean), color=style["color"])
    if mean.count() == 1 and masked.count() > 1:  # a band at one x has no width
        axes.plot(np.tile(x, (2, 1)), np.ma.vstack([minimum, maximum]), marker="_", color=style["color"])
    if len(seed_values) > 1 and not axes.figure.texts:
        axes.figure.text(s="Mean and min–max over seeds", **FOOTER_STYLE)
    for run, values, mask in zip(group.runs, seed_values, is_finite, strict=True):
        if run.diverged and mask.any() and run.status.step <= max_step:
            axes.plot(x[mask][-1], values[mask][-1], "x", color=style["color"], markersize=8, mew=2)


def _make_panels(titles: list[str], height: float = 2.3) -> Figure:
    columns = 2 if len(titles) == 4 else min(len(titles), 3)
    rows = -(-len(titles) // columns)
    titles = [_wrap_text(title, 40) for title in titles]
    height += LINE_HEIGHT_INCHES * max(len(title.splitlines()) for title in titles)
    figure = Figure(figsize=(max(3.4 * columns, 5), height * rows + 0.3))
    for position, title in enumerate(titles, 1):
        figure.add_subplot(rows, columns, position).set_title(title, y=1)  # y skips slow auto-layout
    return figure


def _add_legend(figure: Figure, labels: list[str], markers: Sequence[str] = ("",) * len(COLOURS)) -> None:
    """Add a legend above the panels, and increase the figure's height to fit it."""
    columns = 2 if figure.get_figwidth() > 7 or max(map(len, labels)) < 20 else 1
    labels = [_wrap_text(label, 44) for label in labels]
    handles = [
        Line2D([], [], color=colour, marker=marker) for colour, marker in zip(COLOURS, markers, strict=True)
    ]
    figure.legend(handles[: len(labels)], labels, loc="outside upper center", ncols=columns)
    line_count = -(-len(labels) // columns) * max(len(label.splitlines()) for label in labels)
    figure.set_figheight(figure.get_figheight() + LINE_HEIGHT_INCHES * line_count)


def _wrap_text(text: str, width: int) -> str:
    return "\n".join(textwrap.fill(line, width) for line in text.splitlines())


def _label_axes(figure: Figure, y_label: str, x_label: str = "step") -> None:
    """Give all panels the same range. Matplotlib's shared axes are slow with many panels."""
    end = max(0, *(axes.dataLim.x1 for axes in figure.axes)) or 1
    for axes in figure.axes:
        axes.set_xlim(-0.02 * end, 1.03 * end)
        if x_label == "step":
            axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
            axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        if not axes.has_data():
            axes.text(0.5, 0.8, "no values", ha="center", transform=axes.transAxes)
    if len(figure.axes) == 1:
        figure.axes[0].set(xlabel=x_label, ylabel=y_label)
    else:
        figure.supxlabel(x_label)
        figure.supylabel(y_label)
