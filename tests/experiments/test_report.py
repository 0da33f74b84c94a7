import csv
import itertools
import re

import numpy as np
import pytest
from commands import run_wbgan
from PIL import Image
from written_runs import write_run, write_starts

from wbgan_dist.checkpoint.records import (
    Status,
    append_records,
    read_evaluations,
    write_metrics,
    write_status,
)
from wbgan_dist.config.presets import list_presets, load_config, to_yaml
from wbgan_dist.reporting import figures, tables
from wbgan_dist.reporting.report import collect_findings, write_report
from wbgan_dist.reporting.runs import group_runs, label_by_directory, read_runs
from wbgan_dist.reporting.settings import make_labels, read_run_config
from wbgan_dist.reporting.tables import compute_score_tables, format_cells
from wbgan_dist.system.errors import UserError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


def read_groups(directory):
    return group_runs(read_runs([directory]))


def count_runs_by_label(directory):
    return {group.label: len(group.runs) for group in read_groups(directory)}


def read_findings(directory):
    return " ".join(text for _, text in collect_findings(read_groups(directory)))


def write_grid(run, step, colours):
    (run / "samples").mkdir(exist_ok=True)
    Image.fromarray(np.uint8(colours).reshape(1, -1, 3)).save(run / f"samples/step-{step:08d}.png")


def read_table_rows(directory):
    """Return the rows of the non-EMA generator's FID table, without the headings."""
    return format_cells(compute_score_tables(read_groups(directory))[0])[1:]


@pytest.mark.parametrize("best_steps", [(1000, 1000, 500), (500, 500, 500)])
def test_scores_of_best_steps_include_every_seed_and_are_not_final(tmp_path, best_steps):
    for seed, (step, fid) in enumerate(zip(best_steps, (4, 6, 11), strict=True)):
        run = write_run(tmp_path / str(seed), f"seed={seed}", fids={step: fid})
        append_records(run / "evaluations.jsonl", [x | {"rollback_count": 0} for x in read_evaluations(run)])
        write_run(run, f"seed={seed}")  # without evaluations during training
    ((*_, step, final, best),) = read_table_rows(tmp_path)
    assert (step, final, best) == ("–", "–", "7.000 ± 3.606")
    assert "a last step is not evaluated" in read_findings(tmp_path)


def test_rescored_best_fid_is_that_of_the_current_best_step(tmp_path):
    write_run(tmp_path, fids={200: 9, 500: 4, 1000: 6})
    record = read_evaluations(tmp_path)[-1] | {"samples": 900, "rollback_count": 0}

    def save_and_read_cells(step, fid, recall):
        append_records(
            tmp_path / "evaluations.jsonl", [record | {"step": step, "fid": fid, "recall": recall}]
        )
        (table,) = (x for x in compute_score_tables(read_groups(tmp_path)) if not x.is_training_protocol)
        return dict(zip(*format_cells(table), strict=True))

    assert save_and_read_cells(200, 1, 0.1)["Best FID"] == "–"
    cells = save_and_read_cells(500, 3, 0.5)
    assert (cells["Best FID"], cells["recall at best step"]) == ("3.000", "0.5000")
    cells = save_and_read_cells(1000, 5, 0.7)  # now every step is rescored
    assert (cells["Best FID"], cells["Final recall"]) == ("1.000", "0.7000")


def test_best_fid_excludes_untrained_generator(tmp_path):
    write_run(tmp_path / "run", fids={0: 1, 50: 3, 100: 5})
    assert read_table_rows(tmp_path)[0][-2:] == ["5.000", "3.000"]


def test_labels_include_derived_settings(tmp_path):
    settings = {
        "bound=none generator_weight=0": ["loss.bound=none"],
        "bound=none generator_weight=0.5": ["loss.bound=none", "loss.generator_weight=0.5"],
        "bound=sinkhorn generator_weight=0.5": [],
    }
    for index, overrides in enumerate(settings.values()):
        write_run(tmp_path / f"{index}a", *overrides, fids={100: 1})
        write_run(
            tmp_path / f"{index}b", *overrides, "seed=1", "train.steps=9", "data.path=copy", fids={100: 1}
        )
    assert count_runs_by_label(tmp_path) == dict.fromkeys(settings, 2)


@pytest.mark.parametrize(
    ("starts", "expected"),
    [
        ([(0, "train.lr=0.5"), (900,)], {"lr=0.001": 1, "lr=0.5→0.001@900": 1}),
        (
            [(0,), (300, "train.lr=0.5"), (600, "train.lr=0.5"), (700,)],
            {"lr=0.001": 1, "lr=0.001→0.5@300→0.001@700": 1},
        ),
        ([(0, "train.lr=0.5"), (1000,)], {"lr=0.001": 1, "lr=0.5": 1}),  # the last launch took no step
        ([(0, "run.init_from=runs/parent"), (500,)], {"init_from=none": 1, "init_from=parent": 1}),
        ([(0,), (500, "train.lr=0.5"), (400,)], None),  # rolled back
        ([(0,), (500, "run.init_from=ignored", "data.path=moved")], None),
    ],
)
def test_labels_reflect_settings_of_all_launches(tmp_path, starts, expected):
    write_starts(write_run(tmp_path / "a", "seed=0"), (0,))
    write_starts(write_run(tmp_path / "b", "seed=1"), *starts)
    assert (
        count_runs_by_label(tmp_path) == expected
        if expected
        else list(count_runs_by_label(tmp_path).values()) == [2]
    )


def test_runs_are_grouped_by_resolved_precision(tmp_path):
    jobs = [{"devices": ["CPU"]}, {"devices": ["V100"], "precision": "fp32"}, {"devices": ["H100"]}]
    for seed, job in enumerate(jobs):
        run = write_run(tmp_path / str(seed), f"seed={seed}")
        append_records(
            run / "starts.jsonl", [job | {"step": 0, "config": read_run_config(run).to_flat_dict()}]
        )
    assert count_runs_by_label(tmp_path) == {"precision=fp32": 2, "precision=bf16": 1}


def test_transport_term_is_subtracted_with_weight_at_each_step(tmp_path):
    write_starts(write_run(tmp_path, wasserstein=[1, 1]), (0, "loss.generator_weight=0.4"), (100,))
    [group] = read_groups(tmp_path)
    assert group.label == "generator_weight=0.4→0.5@100"
    assert group.runs[0].terms["generator_loss"].tolist() == [17 - 12, 17 - 15]


def test_runs_with_different_fingerprints_are_separate_groups(tmp_path):
    write_run(tmp_path / "a", "seed=0", fids={100: 1})
    write_run(tmp_path / "b", "seed=1", fids={100: 1}, data_fingerprint="def")
    assert count_runs_by_label(tmp_path) == {"data=shards#abc": 1, "data=shards#def": 1}


def test_labels_use_full_keys_when_short_keys_collide():
    settings = [{"data.path": f"{n}/cats", "run.init_from": None, "a.lr": n, "b.lr": -n} for n in (1, 2)]
    assert make_labels(settings) == ["data=1/cats a.lr=1 b.lr=-1", "data=2/cats a.lr=2 b.lr=-2"]


def test_schedule_keys_are_not_shortened():
    settings = [{"data.path": None, "run.init_from": None, "schedule.lr": rate} for rate in (0, 1)]
    assert make_labels(settings) == ["schedule.lr=0", "schedule.lr=1"]


def test_run_without_fingerprint_is_grouped_by_data_path(tmp_path):
    write_run(tmp_path / "a", "seed=0", fids={100: 1})
    write_run(tmp_path / "b", "seed=1", "data.path=copy", fids={100: 1})
    write_run(tmp_path / "c", "seed=2", "data.path=copy", state="running")
    write_run(tmp_path / "d", "seed=3", "data.path=a/dogs", fids={100: 1}, data_fingerprint="def")
    assert count_runs_by_label(tmp_path) == {"data=shards": 3, "data=dogs": 1}


def test_paper_presets_have_distinct_labels(tmp_path):
    rows = [name for name in list_presets() if name.startswith("paper/")]
    for index, name in enumerate(rows):
        (write_run(tmp_path / str(index)) / "config.yaml").write_text(to_yaml(load_config(name)))
    assert list(count_runs_by_label(tmp_path).values()) == [1] * len(rows)


def test_seeds_are_averaged_at_last_common_step(tmp_path):
    write_run(tmp_path / "a", "seed=0", fids={100: 10, 200: 20}, log_every=20)
    write_run(tmp_path / "b", "seed=1", fids={100: 30, 200: 24, 300: 1}, log_every=30)
    assert read_table_rows(tmp_path)[0][1:] == ["2", "0", "200", "22.00 ± 2.83", "17.00 ± 9.90"]


def test_other_metrics_have_columns_in_all_tables(tmp_path):
    write_run(tmp_path / "a", "loss.bound=3", "seed=0", fids={100: 9}, kid=0.01, recall=0.5)
    write_run(tmp_path / "b", "loss.bound=3", "seed=1", fids={100: 9}, kid=0.03)
    write_run(tmp_path / "c", "loss.bound=4", fids={100: 9})
    groups = read_groups(tmp_path)
    scores = compute_score_tables(groups)
    assert [row[5:] for row in format_cells(scores[0])] == [
        ["Final KID", "Final recall"],
        ["0.02000 ± 0.01414", "0.5000 (1 of 2)"],
        ["–", "–"],
    ]
    assert r"0.02000 $\pm$ 0.01414" in tables.format_latex(scores[0])
    summary = csv.DictReader(tables.format_summary_csv(scores[:1]).splitlines())
    assert [(row["final_kid_mean"], row["final_recall_seeds"]) for row in summary] == [
        ("0.02", "1"),
        ("", "0"),
    ]
    evaluations = csv.DictReader(tables.format_evaluations_csv(groups).splitlines())
    assert [row["kid"] for row in evaluations][::2] == ["0.01", "0.03", ""]


def test_short_labels_are_directory_names_unless_ambiguous(tmp_path):
    for bound, name in enumerate(["ours_seed0", "a/base-seed0", "b/base-seed0"], 1):
        write_run(tmp_path / name, f"loss.bound={bound}")
    label_by_directory(groups := read_groups(tmp_path))
    assert [group.label for group in groups] == ["ours", "base bound=2", "base bound=3"]


def test_diverged_and_lagging_seeds_are_counted(tmp_path):
    write_run(tmp_path / "a", "loss.bound=3", "seed=0", fids={100: 50, 200: 20})
    write_run(tmp_path / "b", "loss.bound=3", "seed=1", fids={100: 40}, state="diverged")
    write_run(tmp_path / "c", "loss.bound=3", "seed=2", fids={100: 90}, state="running")
    write_run(tmp_path / "d", "loss.bound=4", fids={100: 70}, state="diverged")
    write_run(tmp_path / "e", "loss.bound=5", wasserstein=[], state="diverged")
    assert read_table_rows(tmp_path) == [
        ["bound=3", "3", "1", "200", "20.00 (1 of 3)", "30.00 ± 14.14 (2 of 3)"],
        ["bound=4", "1", "1", "–", "–", "70.00"],
        ["bound=5", "1", "1", "–", "–", "–"],
    ]


def test_groups_of_unequal_length_are_also_compared_at_one_step(tmp_path):
    write_run(tmp_path / "a", "loss.bound=3", fids={100: 50, 200: 40, 300: 10})
    write_run(tmp_path / "b", "loss.bound=4", fids={100: 60, 200: 30})
    assert [line[-1] for line in format_cells(compute_score_tables(read_groups(tmp_path))[0])] == [
        "FID at step 200",
        "40.00",
        "30.00",
    ]


@pytest.mark.parametrize(
    "other_metadata",
    [{"samples": 9}, {"channels": 1}, {"extractor": "resnet18"}, {"data_fingerprint": "def"}],
)
def test_protocols_and_generators_are_never_averaged(tmp_path, other_metadata):
    write_run(tmp_path / "a", "seed=0", fids={100: 10})
    write_run(tmp_path / "b", "seed=1", fids={100: 60}, **other_metadata)
    finals = {
        scores.name: scores.rows[0].get_statistics_at(100).values
        for scores in compute_score_tables(read_groups(tmp_path))
    }
    assert list(finals.values()) == [[10], [5], [60], [30]]
    assert all(re.fullmatch(r"fid-(plain|ema)-training-\w{8}", name) for name in finals)
    assert "2 evaluation protocols" in collect_findings(read_groups(tmp_path))[0][1]


@pytest.mark.parametrize(
    ("bound", "logged", "expected"),
    [
        ("sinkhorn", {"clipped": 0}, "is never active"),
        ("sinkhorn", {"clipped": 0.002}, r"almost never active: it clips 0\.2%"),
        ("sinkhorn", {"clipped": 0.3}, "^$"),
        ("sinkhorn", {"clipped": 0.85}, "nearly always active: it clips 85%"),
        (
            "none",
            {"wasserstein": [90, 40, 20, 9, 6, 5, 5.2, 5, 4.9, 5.1]},
            r"converges near 5\..*loss.bound=5\.$",
        ),
        ("pairs", {"clipped": 0.85}, "85% of the pairs, which then contribute no gradient"),
        ("none loss.adversarial=hinge", {}, "^$"),
        ("none", {"wasserstein": range(10)}, "not converged: from 6.5 to 8.5"),
        ("none", {"wasserstein": [-1] * 10}, "no constant bound"),
        ("none", {"state": "diverged"}, "^Seed 0 diverged in step 1,001.$"),
    ],
)
def test_findings_describe_clipping_and_suggest_constant_bound(tmp_path, bound, logged, expected):
    write_run(tmp_path, *f"loss.bound={bound}".split(), fids={1000: 1}, **logged)
    assert re.search(expected, read_findings(tmp_path))


@pytest.mark.parametrize(("loss", "y_label"), [("hinge", "−D(G(z))"), ("nonsaturating", "adversarial loss")])
def test_generator_loss_axis_label_matches_loss_type(tmp_path, loss, y_label):
    write_run(tmp_path, f"loss.adversarial={loss}")
    report_figure = next(
        candidate
        for candidate in figures.make_training_figures(read_groups(tmp_path))
        if candidate.name == "generator-loss"
    )
    assert report_figure.figure.axes[0].get_ylabel() == y_label


def test_curves_join_seeds_that_logged_at_different_rates(tmp_path):
    write_run(tmp_path / "a", "seed=0", wasserstein=[1, 3, 5, 7], log_every=50)
    write_run(tmp_path / "b", "seed=1", wasserstein=[11], log_every=100)
    axes_by_name = {
        report_figure.name: report_figure.figure.axes[0]
        for report_figure in figures.make_training_figures(read_groups(tmp_path))
    }
    mean_line, solid_line = axes_by_name["wasserstein"].lines[:2]
    assert mean_line.get_xydata().tolist() == [[50, 6], [100, 7], [150, 5], [200, 7]]
    assert solid_line.get_ydata().tolist() == [6, 7, None, None]
    assert axes_by_name["generator-loss"].lines[0].get_ydata().tolist() == [
        12,
        14,
        10,
        14,
    ]  # no transport term


def test_long_run_is_downsampled_except_in_early_figure(tmp_path):
    values = np.ones(20_000)
    values[7] = 50
    write_run(tmp_path, "log.early_steps=1000", wasserstein=values.tolist(), log_every=1)
    lines = {
        report_figure.name: report_figure.figure.axes[0].lines[0]
        for report_figure in figures.make_training_figures(read_groups(tmp_path))
    }
    assert len(lines["wasserstein"].get_xdata()) <= 300
    assert lines["wasserstein-early"].get_ydata().tolist() == values[:1000].tolist()


def test_divergence_is_marked_and_uses_symlog_scale(tmp_path):
    write_run(tmp_path, "loss.bound=none", wasserstein=[3, 2, 2, 1e9], state="diverged")
    [axes] = next(figures.make_training_figures(read_groups(tmp_path))).figure.axes
    assert axes.get_yscale() == "symlog"
    assert [line.get_xydata().tolist() for line in axes.lines if line.get_marker() == "x"] == [[[400, 1e9]]]


def test_many_groups_are_paginated_with_equal_axes(tmp_path):
    for bound in range(1, 16):
        write_run(tmp_path / str(bound), f"loss.bound={bound}", fids={100: bound} if bound > 1 else None)
    expected = [f"bound={bound}" for bound in range(1, 16)]
    fid_figures = [
        report_figure.figure
        for report_figure in figures.make_fid_figures(compute_score_tables(read_groups(tmp_path))[0])
        if "time" not in report_figure.name
    ]
    assert [text.get_text() for figure in fid_figures for text in figure.legends[0].texts] == expected
    assert len(fid_figures) == 3 and len({figure.axes[0].axis() for figure in fid_figures}) == 1
    wasserstein_figures = list(itertools.islice(figures.make_training_figures(read_groups(tmp_path)), 2))
    assert [report_figure.name for report_figure in wasserstein_figures] == [
        "wasserstein",
        "wasserstein-part2",
    ]
    assert [
        axes.get_title() for report_figure in wasserstein_figures for axes in report_figure.figure.axes
    ] == expected


def test_single_evaluated_step_shows_range_of_seeds(tmp_path):
    for seed, fid in enumerate([4, 5, 9]):
        write_run(tmp_path / str(seed), f"seed={seed}", fids={100: fid})
    figure = next(figures.make_fid_figures(compute_score_tables(read_groups(tmp_path))[0])).figure
    assert figure.axes[0].lines[-1].get_xydata().tolist() == [[100, 4], [100, 9]]
    assert [text.get_text() for text in figure.texts] == ["Mean and min–max over seeds"]


def test_saved_held_out_scores_have_stable_names_and_include_validation_fids(tmp_path):
    validation = {"validation_fid": 7, "validation_samples": 90, "validation_fingerprint": "def"}
    write_run(tmp_path, fids={100: 4, 200: 2}, log_every=20, related=False, **validation)
    last = read_evaluations(tmp_path)[-1]

    def save_and_read_tables(step, fingerprint):
        record = {key: value for key, value in last.items() if key not in validation} | {"rollback_count": 0}
        record |= {"step": step, "fid": 8, "real_samples": 90, "data_fingerprint": fingerprint}
        append_records(tmp_path / "evaluations.jsonl", [record])
        return {table.name: table for table in compute_score_tables(read_groups(tmp_path))}

    before, after = save_and_read_tables(200, "def"), save_and_read_tables(0, "ghi")
    (held_out,), (other,) = before.keys() - {"fid-ema", "fid-plain"}, after.keys() - before.keys()
    assert all(after[name].caption == table.caption for name, table in before.items())
    for name, role in {"fid-ema": "training", held_out: "held-out", other: "other"}.items():
        assert f"({role} data" in after[name].caption
        assert f"{role} data" in next(figures.make_fid_figures(after[name])).figure.axes[0].get_ylabel()
    assert format_cells(after[held_out])[1][4:] == ["8.000", "8.000"]  # step 200 is best on training data
    rows = csv.DictReader(tables.format_evaluations_csv(read_groups(tmp_path)).splitlines())
    assert [row["validation_fid"] for row in rows if "abc" in row["protocol"]] == ["7"] * 4


def test_custom_terms_are_plotted_at_their_logged_steps(tmp_path):
    write_run(tmp_path, wasserstein=[])
    records = [{"step": 1, "gone": 2}, {"step": 2, "new": 5, "never": None, "word": "a"}]
    write_metrics(tmp_path, [*records, {"step": 3, "new": None}, {"step": 4, "new": 7}])
    *_, terms = figures.make_training_figures(read_groups(tmp_path))
    plotted = {axes.get_title(): axes.lines[0].get_ydata().tolist() for axes in terms.figure.axes}
    assert plotted == {"gone": [2, None, None, None], "new": [None, 5, None, 7]}
    assert "bound" not in read_findings(tmp_path)


def test_fid_time_axis_uses_logged_seconds_or_throughput(tmp_path):
    write_starts(write_run(tmp_path / "a", "seed=0", fids={100: 9, 200: 3}), (0,))  # 0.5 s a step
    write_starts(write_run(tmp_path / "b", "seed=1", fids={100: 7}, seconds=100, state="running"), (0,))
    _, time_figure = figures.make_fid_figures(compute_score_tables(read_groups(tmp_path))[0])
    assert time_figure.figure.axes[0].lines[0].get_xydata().tolist() == [[75, 8], [100, 3]]
    assert (
        time_figure.figure.axes[0].get_xlabel() == "seconds of training" and "1 × CPU" in time_figure.caption
    )


def test_feature_leakage_is_marked_in_all_outputs(tmp_path):
    write_run(tmp_path / "a", "loss.bound=3", fids={100: 2}, related=True)
    write_run(tmp_path / "b", "loss.bound=4", fids={100: 9})
    expected = ["bound=3 (biased: trained on related features)", "bound=4"]
    scores = compute_score_tables(read_groups(tmp_path))
    assert [line[0] for line in read_table_rows(tmp_path)] == expected and expected[0] in tables.format_latex(
        scores[0]
    )
    legends = [report_figure.figure.legends[0].texts for report_figure in figures.make_fid_figures(scores[0])]
    assert [[" ".join(text.get_text().split()) for text in texts] for texts in legends] == [expected] * 2
    for text in (tables.format_summary_csv(scores), tables.format_evaluations_csv(read_groups(tmp_path))):
        flags = {(row["setting"], row["related"]) for row in csv.DictReader(text.splitlines())}
        assert flags == {("bound=3", "True"), ("bound=4", "False")}
    assert read_findings(tmp_path).count("related to pixels") == 1


def test_rolled_back_steps_are_excluded(tmp_path):
    write_run(tmp_path, fids={100: 50, 200: 1, 300: 1}, wasserstein=[1, 2, 3], state="running")
    append_records(tmp_path / "metrics.jsonl", [{"step": 200, "wasserstein": 9}])
    write_status(tmp_path, Status(state="running", step=100))
    for step in (100, 300):
        write_grid(tmp_path, step, [128] * 3)
    [run] = read_runs([tmp_path])
    assert read_table_rows(tmp_path)[0][3:] == ["100", "50.00"]
    assert run.terms["wasserstein"].tolist() == [1, 9] and run.list_grids()[-1][0] == 100


def test_findings_include_the_recorded_collapse_warning(tmp_path):
    write_run(tmp_path, fids={1000: 1})
    for warning, expected in {None: "", "It looks collapsed.": "Seed 0: It looks collapsed."}.items():
        write_status(tmp_path, Status(state="finished", step=1000, updated=1, warning=warning))
        assert read_findings(tmp_path) == expected


def test_overwrite_removes_old_report_files_and_keeps_others(tmp_path):
    write_report([write_run(tmp_path / "old", fids={100: 1}, wasserstein=[])], tmp_path / "out", False)
    assert (tmp_path / "out/fid-ema.tex").exists()
    (tmp_path / "out/fid-mine.tex").touch()
    write_report([write_run(tmp_path / "new", wasserstein=[])], tmp_path / "out", True)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"index.html", "fid-mine.tex"}


@pytest.mark.parametrize("text", ['{"state": "ok"}', "[]", ""])
def test_invalid_status_file_raises_with_its_path(tmp_path, text):
    (write_run(tmp_path) / "status.json").write_text(text)
    with pytest.raises(UserError, match=r"status\.json is corrupt"):
        read_runs([tmp_path])


def test_page_is_self_contained_escaped_and_written_without_torch(tmp_path):
    write_run(tmp_path / "=1+1", "loss.bound=$\\x_{$:<b>&%", fids={100: 20, 200: 2})
    write_grid(tmp_path / "=1+1", 200, [99, 0, 0])
    without_torch = "import sys; sys.modules['torch'] = None; from wbgan_dist.cli import main; main()"
    run_wbgan("report", "=1+1", "--out", "out", program=("-c", without_torch), cwd=tmp_path)

    output_directory = tmp_path / "out"
    page = (output_directory / "index.html").read_text()
    assert "&lt;b&gt;&amp;%" in page and "<b>" not in page
    assert re.findall(r'src="(\w+):', page) == ["data"] * page.count("<img") == ["data"] * 9
    linked = set(re.findall(r'href="([\w.-]+)"', page))
    assert linked == {path.name for path in output_directory.iterdir()} - {"index.html"}
    assert (
        r"\$\textbackslash{}x\_\{\$:\textless{}b\textgreater{}\&\% & 1"
        in (output_directory / "fid-ema.tex").read_text()
    )
    assert b"/Type3" not in (output_directory / "fid-ema.pdf").read_bytes()
    first = next(csv.DictReader((output_directory / "evaluations.csv").read_text().splitlines()))
    assert (first["run"], first["fid"]) == ("'=1+1", "20")
    summary = csv.DictReader((output_directory / "fid.csv").read_text().splitlines())
    assert {row["generator"]: float(row["final_mean"]) for row in summary} == {"plain": 2, "ema": 1}


def test_report_contains_only_path_suffixes(tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "make_training_figures", lambda read_groups: [])
    monkeypatch.setattr(figures, "make_fid_figures", lambda scores: [])
    for name in "ab":
        paths = f"data.path=/home/private/{name}/cats", "run.init_from=/home/private/faces"
        write_run(tmp_path / "private" / name / "run", *paths, fids={100: 1}, data_fingerprint=name)
    write_report([tmp_path / "private"], output_directory := tmp_path / "out", False)
    assert not [path.name for path in output_directory.iterdir() if "private" in path.read_text()]
    assert all(
        f"<td>{suffix}</td>" in (output_directory / "index.html").read_text()
        for suffix in ("a/cats", "faces", "b/run")
    )


def test_report_accepts_run_without_records(tmp_path):
    write_report([write_run(tmp_path / "run", wasserstein=[], state="running")], tmp_path / "out", False)
    assert "Seed 0 is unfinished" in (tmp_path / "out/index.html").read_text()


@pytest.mark.parametrize("name", ["index.html", "wasserstein.pdf"])
def test_existing_files_require_overwrite(tmp_path, name):
    run = write_run(tmp_path / "run", "loss.bound=none")
    (tmp_path / name).write_text("user content")
    with pytest.raises(UserError, match="--overwrite"):
        write_report([run], tmp_path, False)
    assert {path.name for path in tmp_path.iterdir()} == {"run", name}
    write_report([run], tmp_path, True)
    assert (tmp_path / name).read_bytes() != b"user content"


def test_directory_without_runs_raises(tmp_path):
    with pytest.raises(UserError, match="no run in"):
        read_runs([tmp_path])


def test_progression_shows_five_grids_up_to_the_last(tmp_path):
    run = write_run(tmp_path / "run")
    for step in (0, 1, 2, 4, 8, 16, 32, 64, 100):
        write_grid(run, step, [step] * 3)
    _, progression = figures.make_sample_figures(read_groups(tmp_path))
    shown = {axes.get_title(): axes.images[0].get_array()[0, 0, 0] for axes in progression.figure.axes}
    assert list(shown.items()) == [(f"step {step}", step) for step in (1, 4, 8, 32, 100)]


def test_greyscale_samples_are_plotted_without_colour_map(tmp_path):
    (write_run(tmp_path / "run") / "samples").mkdir()
    Image.fromarray(np.uint8([[60, 120]])).save(tmp_path / "run/samples/step-00000100.png")
    (report_figure,) = figures.make_sample_figures(read_groups(tmp_path))
    (image,) = report_figure.figure.axes[0].images
    assert image.to_rgba(image.get_array(), bytes=True)[0, :, :3].tolist() == [[60] * 3, [120] * 3]


def write_decayed_run(directory, seed, length, fids, **options):
    overrides = f"seed={seed}", length, "train.lr_decay=inverse-sqrt"
    return write_run(directory, *overrides, fids=fids, wasserstein=[1] * (max(fids) // 100), **options)


def test_runs_with_lr_decay_are_grouped_by_requested_length(tmp_path):
    write_decayed_run(tmp_path / "a", 0, "train.steps=200", {100: 50, 200: 20})
    write_decayed_run(tmp_path / "b", 0, "train.steps=300", {200: 40, 300: 10})
    write_decayed_run(tmp_path / "c", 1, "train.steps=300", {200: 30}, state="running")
    assert [row[:5] for row in read_table_rows(tmp_path)] == [
        ["steps=200", "1", "0", "200", "20.00"],
        ["steps=300", "2", "0", "300", "10.00 (1 of 2)"],
    ]
    assert "length" not in read_findings(tmp_path)
    decay = "train.lr_decay=inverse-sqrt"
    write_starts(tmp_path / "b", (0, decay, "train.steps=200"), (200, decay, "train.steps=300"))
    assert "The length changed at a resume (seed 0)" in read_findings(tmp_path)


def test_timed_seeds_are_averaged_at_their_own_last_steps(tmp_path):
    write_decayed_run(tmp_path / "a", 0, "train.minutes=5", {100: 50, 200: 20})
    write_decayed_run(tmp_path / "b", 1, "train.minutes=5", {100: 60, 200: 40, 300: 10})
    write_decayed_run(tmp_path / "c", 2, "train.minutes=5", {100: 70, 200: 1}, state="running")
    assert read_table_rows(tmp_path)[0][1:] == ["3", "0", "200–300", *["15.00 ± 7.07 (2 of 3)"] * 2]


def test_timed_seeds_have_no_final_fid_unless_all_last_steps_are_scored(tmp_path):
    write_decayed_run(tmp_path / "a", 0, "train.minutes=5", {200: 20})
    write_decayed_run(tmp_path / "b", 1, "train.minutes=5", {100: 60})
    write_status(tmp_path / "b", Status(state="finished", step=300))
    assert read_table_rows(tmp_path)[0][3:] == ["–", "–", "40.00 ± 28.28"]


def test_timed_seeds_have_separate_curves(tmp_path):
    write_decayed_run(tmp_path / "a", 0, "train.minutes=5", {100: 50, 200: 20})
    write_decayed_run(tmp_path / "b", 1, "train.minutes=5", {100: 60, 300: 10})
    for report_figure in figures.make_fid_figures(compute_score_tables(read_groups(tmp_path))[0]):
        assert {tuple(line.get_ydata()) for line in report_figure.figure.axes[0].lines} == {
            (50, 20),
            (60, 10),
        }


def test_unequal_lengths_without_lr_decay_share_a_row_with_a_finding(tmp_path):
    write_run(tmp_path / "a", "seed=0", "train.steps=100", fids={100: 9}, wasserstein=[1])
    assert "final scores" not in read_findings(tmp_path)
    write_run(tmp_path / "b", "seed=1", "train.steps=1000", fids={100: 9, 1000: 5})
    assert len(read_groups(tmp_path)) == 1
    assert "from step 100, although a run finished at step 1,000" in read_findings(tmp_path)


def test_evaluations_csv_has_a_column_per_class(tmp_path):
    write_run(tmp_path / "a", "seed=0", fids={100: 9})
    write_run(tmp_path / "b", "seed=1", fids={100: 9}, per_class={"cat": {"fid": 3.5}, "dog": {"fid": None}})
    rows = csv.DictReader(tables.format_evaluations_csv(read_groups(tmp_path)).splitlines())
    assert [(row["fid_cat"], row["fid_dog"]) for row in rows][::2] == [("", ""), ("3.5", "")]


@pytest.mark.parametrize(("max_fid", "scale"), [(9, "linear"), (22, "log")])
def test_fid_axis_names_its_scale_and_has_three_ticks(tmp_path, max_fid, scale):
    write_run(tmp_path, fids={100: max_fid, 200: 2.1})
    [axes] = next(figures.make_fid_figures(compute_score_tables(read_groups(tmp_path))[0])).figure.axes
    assert (axes.get_yscale(), "logarithmic" in axes.get_ylabel()) == (scale, scale == "log")
    assert sum(2.1 <= tick <= max_fid for tick in axes.get_yticks()) >= 3


def test_headings_have_sample_counts_and_held_out_fids_have_steps(tmp_path, monkeypatch):
    for name in ("make_fid_figures", "make_training_figures", "make_memorisation_figures"):
        monkeypatch.setattr(figures, name, lambda _: [])  # rendering is slow
    held_out = {"validation_fid": 7, "validation_samples": 90, "critic_gap": 0, "related": False}
    write_run(tmp_path / "a", "seed=0", fids={100: 9}, validation_fingerprint="def", **held_out)
    write_run(tmp_path / "b", "seed=1", fids={100: 9}, samples=200)
    write_report([tmp_path], tmp_path / "report", overwrite=False)
    page = (tmp_path / "report/index.html").read_text()
    assert len(set(re.findall("<h3>.*</h3>", page))) == 4
    assert "against 90 images) at step 100" in page
