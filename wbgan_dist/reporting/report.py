"""`wbgan report`: a self-contained HTML page with findings, and its figures and tables as files."""

import base64
import io
import re
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path

import jinja2
import matplotlib.style
import numpy as np
from matplotlib.layout_engine import ConstrainedLayoutEngine
from PIL import Image

from wbgan_dist.checkpoint.records import get_configs_by_step, get_protocol_key
from wbgan_dist.reporting import figures, tables
from wbgan_dist.reporting.runs import Group, group_runs, label_by_directory, read_runs
from wbgan_dist.reporting.settings import find_differing_keys, format_value, get_length_settings
from wbgan_dist.reporting.tables import compute_score_tables, make_memorisation_table
from wbgan_dist.system.console import log_info
from wbgan_dist.system.files import check_overwrite, write_atomically
from wbgan_dist.system.run_layout import check_output_path

INDEX_FILE = "index.html"
LOW_CLIP_FRACTION, HIGH_CLIP_FRACTION = 0.01, 0.75  # of the critic's updates, or of the pairs
CONVERGENCE_TOLERANCE = 0.2  # the relative change in W between the last two fifths of a run


def write_report(
    paths: Sequence[Path], output_directory: Path, overwrite: bool, short_labels: bool = False
) -> None:
    check_output_path(output_directory / INDEX_FILE)
    check_overwrite(output_directory / INDEX_FILE, overwrite)
    groups = group_runs(read_runs(paths))
    if short_labels:
        label_by_directory(groups)
    score_tables, findings = compute_score_tables(groups), collect_findings(groups)

    contents = {f"{table.name}.tex": tables.format_latex(table).encode() for table in score_tables}
    if score_tables:
        contents["fid.csv"] = tables.format_summary_csv(score_tables).encode()
        contents["evaluations.csv"] = tables.format_evaluations_csv(groups).encode()

    def embed_figure(report_figure: figures.ReportFigure) -> dict[str, str | int]:
        contents.update(_render_figure(report_figure))
        return _make_image_attributes(contents[f"{report_figure.name}.png"])

    template = files("wbgan_dist.reporting").joinpath("report.html").read_text(encoding="utf-8")
    with matplotlib.style.context(["default", figures.STYLE]):  # figures are created lazily, while rendering
        page = jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined).render(
            groups=groups,
            findings=findings,
            fid_sections=[(table, figures.make_fid_figures(table)) for table in score_tables],
            training_figures=figures.make_training_figures(groups),
            sample_figures=figures.make_sample_figures(groups),
            memorisation_table=make_memorisation_table(groups),
            memorisation_figures=figures.make_memorisation_figures(groups),
            differing_keys=find_differing_keys([group.settings for group in groups]),
            format_cells=tables.format_cells,
            format_value=format_value,
            embed_figure=embed_figure,
        )
    _write_files(contents | {INDEX_FILE: page.encode()}, output_directory, overwrite)
    for label, text in findings:
        log_info(f"{label}: {text}" if label else text)
    log_info(f"Wrote {output_directory / INDEX_FILE}, with its figures and tables beside it.")


def _write_files(contents: dict[str, bytes], output_directory: Path, overwrite: bool) -> None:
    for name in contents:
        check_overwrite(output_directory / name, overwrite)
    # Delete the files that a previous report links to, so that no stale figure looks current.
    index_path = output_directory / INDEX_FILE
    previous_page = index_path.read_text("utf-8", "replace") if index_path.exists() else ""
    if "<title>WBGAN report</title>" in previous_page:
        for name in re.findall(r'<a href="([\w-]+\.(?:pdf|png|tex|csv))"', previous_page):
            (output_directory / name).unlink(missing_ok=True)
    for name, content in contents.items():
        with write_atomically(output_directory / name) as path:
            path.write_bytes(content)


def _render_figure(report_figure: figures.ReportFigure) -> Iterator[tuple[str, bytes]]:
    ConstrainedLayoutEngine(h_pad=0.08).execute(report_figure.figure)  # once, and not again for each format
    for file_format in ("pdf", "png"):
        file = io.BytesIO()
        report_figure.figure.savefig(file, format=file_format)
        yield f"{report_figure.name}.{file_format}", file.getvalue()


def _make_image_attributes(png: bytes) -> dict[str, str | int]:
    """Return the attributes of an <img> with a data URL. WebP keeps the page small enough to email."""
    file, image = io.BytesIO(), Image.open(io.BytesIO(png)).convert("RGB")
    image.save(file, "webp", quality=80, method=2)
    source = f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"src": source, "width": round(image.width / 1.5)}


def collect_findings(groups: Sequence[Group]) -> list[tuple[str, str]]:
    """Return (group label, message) pairs. The label is empty for messages about the evaluation."""
    records = [record for group in groups for run in group.runs for record in run.evaluations]
    messages = list(dict.fromkeys(record["note"] for record in records if "note" in record))
    if (count := len(set(map(get_protocol_key, records)))) > 1:
        messages.append(f"There are {count} evaluation protocols, whose FIDs are not comparable.")
    findings = [("", text) for text in messages]
    for group in groups:
        bound_messages = _describe_clipping(group) if group.is_bounded else _suggest_constant_bound(group)
        messages = [*_describe_runs(group), *_describe_lengths(group), *bound_messages]
        findings += [(group.label, text) for text in messages]
    return findings


def _describe_runs(group: Group) -> Iterator[str]:
    for run in group.runs:
        seed = f"Seed {run.config.seed}"
        if run.status.state == "collapsed":
            yield f"{seed} collapsed, and was stopped at step {run.status.step:,}. It counts as diverged."
        elif run.diverged:
            yield f"{seed} diverged in step {run.status.step:,}."
        elif run.status.state == "failed":
            yield f"{seed} failed at step {run.last_step:,}. {run.status.reason or ''}".strip()
        elif run.status.state != "finished":
            yield f"{seed} is unfinished, at step {run.last_step:,}."
        elif not run.evaluations:
            yield f"{seed} has no FID. `wbgan eval --save` adds one."
        if run.status.warning:
            yield f"{seed}: {run.status.warning}"
    if len({run.config.seed for run in group.runs}) < len(group.runs):
        yield "Some runs share a seed, so the standard deviation understates the variation between seeds."
    records = (record for run in group.runs for record in run.evaluations)
    for extractor in sorted({record["extractor"] for record in records if record.get("related")}):
        yield (
            f"It trained on the features of a network related to {extractor}, which biases its FID. "
            "Compare it with another extractor."
        )


def _describe_lengths(group: Group) -> Iterator[str]:
    for table in compute_score_tables([group]):
        [row], record = table.rows, table.example_record
        if record["generator"] != "ema" or not row.finished_curves:
            continue
        last_step = max(run.status.step for run, _ in row.finished_curves)
        scores = (
            f"final scores ({record['extractor']}, {record['samples']:,} samples, {table.data_role} data)"
        )
        if row.final_step is None:
            yield f"It has no {scores}: a last step is not evaluated. Run `wbgan eval --save` without --step."
        elif max(row.final_step_range) < last_step:
            yield (
                f"Its {scores} are from step {row.final_step:,}, "
                f"although a run finished at step {last_step:,}."
            )
    resized_seeds = [
        str(run.config.seed)
        for run in group.runs
        if run.has_lr_decay
        and find_differing_keys(
            list(map(get_length_settings, [run.config, *get_configs_by_step(run.starts).values()]))
        )
    ]
    if resized_seeds:
        yield (
            f"The length changed at a resume (seed {', '.join(resized_seeds)}), "
            "so the learning rate may differ from that of a run that began with this length."
        )


def _describe_clipping(group: Group) -> Iterator[str]:
    fractions = [run.compute_means("clipped", [0, run.last_step])[0] for run in group.runs if run.last_step]
    if not (fractions := [fraction for fraction in fractions if np.isfinite(fraction)]):
        return
    fraction = float(np.mean(fractions))
    unit = "pairs" if group.bounds_pairs else "critic's updates"
    summary = f"it clips {100 * fraction:.3g}% of the {unit}"
    if fraction < LOW_CLIP_FRACTION:
        activity = f"almost never active: {summary}" if fraction else "never active"
        yield f"The bound is {activity}. A lower loss.bound_scale tightens it."
    elif fraction > HIGH_CLIP_FRACTION:
        effect = "contribute no gradient" if group.bounds_pairs else "learn from the penalty alone"
        message = f"The bound is nearly always active: {summary}, which then {effect}."
        yield f"{message} A higher loss.bound_scale loosens it."


def _suggest_constant_bound(group: Group) -> Iterator[str]:
    """Suggest the value to which an unbounded run's W converges, as in Appendix D."""
    runs = [run for run in group.runs if len(run.steps) >= 5 and not run.diverged]
    if not runs or group.settings["loss.adversarial"] != "wasserstein":  # no other loss takes a bound
        return
    last_step = max(run.last_step for run in runs)
    edges = last_step * np.array([0.6, 0.8, 1])
    means = [run.compute_means("wasserstein", edges) for run in runs if run.last_step == last_step]
    previous, last = np.median(means, axis=0)
    if np.isnan(previous + last):
        return
    if last <= 0:
        yield f"W ends at {last:.2g}, which suggests no constant bound."
    elif abs(last - previous) <= CONVERGENCE_TOLERANCE * last:
        yield f"W converges near {last:.2g}. For the paper's constant bound, try loss.bound={last:.2g}."
    else:
        yield (
            f"W has not converged: from {previous:.2g} to {last:.2g}. For the paper's constant bound, "
            f"loss.bound={last:.2g} is a first guess; a longer run would give a better one."
        )
