"""Scores that are added to a finished sweep reach its report."""

import csv
import re
import shlex
import shutil

import pytest
from commands import RELEASED_DIRECTORY, evaluate_as_json, invoke_cli, train_in_process

import wbgan_dist
from wbgan_dist.checkpoint.networks import find_generators
from wbgan_dist.checkpoint.records import read_saved_evaluations, save_evaluation
from wbgan_dist.reporting.runs import group_runs, read_runs
from wbgan_dist.reporting.tables import compute_score_tables, format_cells, format_evaluations_csv
from wbgan_dist.sampling.export import render_model_card
from wbgan_dist.workflows.neighbours import find_neighbours
from wbgan_dist.workflows.sweep import expand_grid, run_sweep

OVERRIDES = "model.width=2 train.steps=2 eval.every=1 eval.samples=8 log.trackers=[] log.samples_every=0"


@pytest.fixture
def grid(shards, tmp_path):
    """The overrides of a finished sweep in `tmp_path`."""
    overrides = [f"data.path={shards}", *OVERRIDES.split(), "seed=0-1"]
    for trial in expand_grid("demo", overrides, tmp_path):
        train_in_process(*trial.arguments)
    return overrides


@pytest.fixture
def run(shards, tmp_path):
    """A finished run of 2 steps that evaluated nothing."""
    overrides = [*OVERRIDES.split(), "eval.every=0", "checkpoint.every=1"]
    train_in_process("demo", f"data.path={shards}", f"run.dir={tmp_path / 'run'}", *overrides)
    return tmp_path / "run"


def save_scores(run, real, *options):
    return evaluate_as_json(run, "--real", real, "--extractor=pixels", "--samples=8", "--save", *options)


def read_ema_tables(directory):
    scores = compute_score_tables(group_runs(read_runs([directory])))
    return [table for table in scores if table.example_record["generator"] == "ema"]


def test_finished_sweep_prints_command_that_adds_metrics_to_report(grid, tmp_path, capsys):
    run_sweep("demo", grid, tmp_path, None, False, None)
    assert "wbgan eval" not in capsys.readouterr().err
    original_cells = format_cells(*read_ema_tables(tmp_path))

    run_sweep("demo", [*grid, "eval.metrics=[fid,pr]"], tmp_path, None, False, None)
    output = invoke_cli(*shlex.split(re.search("`wbgan (eval .*)`", capsys.readouterr().err)[1]))
    (table,) = read_ema_tables(tmp_path)
    headings, row = format_cells(table)
    assert (headings[6:], row[:6]) == (["Final precision", "Final recall"], original_cells[1])
    printed = [float(text) for text in re.findall(r"recall ([\d.]+)", output)]
    assert table.rows[0].get_final_statistics("recall").values == pytest.approx(printed) and len(printed) == 2


def test_saved_scores_survive_resume_but_not_rollback(grid, shards, tmp_path):
    run = min(tmp_path.iterdir())
    wbgan_dist.evaluate(run, shards, extractor="pixels", samples=12)
    assert len(read_ema_tables(run)) == 1
    invoke_cli("eval", run, "--real", shards, "--extractor=pixels", "--samples=12", "--all", "--save")
    train_in_process(run, "train.steps=3")
    assert read_ema_tables(run)[1].rows[0].steps.tolist()[-2:] == [1, 2]
    train_in_process(run, "run.resume_step=1")
    assert read_ema_tables(run)[1].rows[0].steps.max() == 1
    result = wbgan_dist.evaluate(run, shards, extractor="pixels", samples=12, save=True)
    assert f",3,96,ema,{result['fid']}," in format_evaluations_csv(group_runs(read_runs([run])))


def test_source_that_is_not_one_run_raises(shards):
    with pytest.raises(wbgan_dist.UserError, match="--save requires a run"):
        wbgan_dist.evaluate(RELEASED_DIRECTORY / "export", shards, extractor="pixels", save=True)
    with pytest.raises(wbgan_dist.UserError, match=r"directory of runs\. Give one of them, such as .*biggan"):
        wbgan_dist.evaluate(RELEASED_DIRECTORY, shards, extractor="pixels")
    with pytest.raises(wbgan_dist.UserError, match=r"directory of runs\. Give one of them, such as .*biggan"):
        find_generators(RELEASED_DIRECTORY)


def test_card_labels_saved_scores_of_exported_generator(run, shards):
    other_shards = run.with_name("other")
    invoke_cli("shard", RELEASED_DIRECTORY / "0.2.0/images", other_shards, "--size=32")
    (truncated,) = save_scores(run, shards, "--truncation-psi=0.5")
    (untruncated,), (other,) = save_scores(run, shards), save_scores(run, other_shards)
    save_scores(run, shards, "--step=1")
    save_scores(run, shards, "--generator=plain")
    card = render_model_card(find_generators(run)[0], 8).decode()
    assert re.findall(r"\| Metric \| (.*) \|\n.*\n\| (.*) \| (.*) \|", card) == [
        ("Value on training data", "FID", f"{untruncated['fid']:.5g}"),
        ("Value on other data", "FID", f"{other['fid']:.5g}"),
        ("Value on training data", "FID at truncation psi 0.5", f"{truncated['fid']:.5g}"),
    ]
    assert str(run) not in card


def test_best_step_uses_saved_protocol_with_most_steps(run, shards):
    for step, fid in enumerate([9, 3, 5]):
        (record,) = save_scores(run, shards, f"--step={step}")
        save_evaluation(run, record | {"fid": fid, "rollback_count": 0})
    save_scores(run, shards, "--samples=12")
    assert find_generators(run, step="best")[0].step == 1
    for step, fid in enumerate([9, 5, 3]):  # equally many steps, on other data
        save_evaluation(
            run, record | {"step": step, "fid": fid, "data_fingerprint": "0", "rollback_count": 0}
        )
    assert find_generators(run, step="best")[0].step == 1


def test_saved_scores_have_training_time_and_held_out_label(run, shards):
    other_shards = run.with_name("other")
    invoke_cli("shard", RELEASED_DIRECTORY / "0.2.0/images", other_shards, "--size=32")
    train_in_process(run, "train.steps=3", f"data.validation={other_shards}")
    save_scores(run, other_shards)
    assert read_ema_tables(run)[0].data_role == "held-out"
    assert "Value on held-out data" in render_model_card(find_generators(run)[0], 8).decode()
    (row,) = csv.DictReader(format_evaluations_csv(group_runs(read_runs([run]))).splitlines())
    assert float(row["training_seconds"]) > 0


def test_neighbours_refuses_to_write_training_images_into_export(run, shards, tmp_path):
    invoke_cli("export", run, tmp_path / "export")
    with pytest.raises(wbgan_dist.UserError, match="is inside an export"):
        find_neighbours(str(run), str(shards), tmp_path / "export/copies.png", extractor="pixels")


def test_export_removes_partial_files_of_killed_export(run, tmp_path):
    partial_file, other_file = (
        tmp_path / ".f2d97136.a[1].safetensors",
        tmp_path / ".previous.a[1].safetensors",
    )
    partial_file.touch()
    other_file.touch()
    invoke_cli("export", run, tmp_path / "a[1].safetensors")
    assert (partial_file.exists(), other_file.exists()) == (False, True)


def test_training_refuses_export_as_run_directory(run, shards, tmp_path):
    invoke_cli("export", run, export_directory := tmp_path / "export")
    expected = set(export_directory.iterdir())
    with pytest.raises(wbgan_dist.UserError, match="holds an export"):
        train_in_process("demo", f"data.path={shards}", f"run.dir={export_directory}", *OVERRIDES.split())
    assert set(export_directory.iterdir()) == expected


def test_run_without_config_file_has_status_and_resumes(run):
    expected = (run / "config.yaml").read_text().replace("steps: 2\n", "steps: 3\n")
    (run / "config.yaml").unlink()
    (run / "starts.jsonl").unlink()
    assert "finished" in invoke_cli("status", run)
    train_in_process(run, "train.steps=3")
    assert (run / "config.yaml").read_text() == expected


def test_rollback_to_pruned_step_suggests_its_generator(run, shards):
    save_scores(run, shards, "--step=1")
    shutil.rmtree(run / "checkpoints/step-00000001")
    with pytest.raises(wbgan_dist.UserError, match=r"checkpoint\.keep.*run\.init_from=.*step-00000001-ema"):
        train_in_process(run, "run.resume_step=1")


def test_repeated_save_updates_records(run, shards):
    first_results = save_scores(run, shards, "--all", "--metrics=pr")
    save_scores(run, shards, "--truncation-psi=0.5")
    save_scores(run, shards, "--all")
    truncated, *records = read_saved_evaluations(run)
    assert truncated["protocol"]["truncation_psi"] == 0.5
    assert [record["recall"] for record in records] == [result["recall"] for result in first_results]


def test_truncated_table_has_psi_in_name_and_no_best_of_one_step(run, shards):
    save_scores(run, shards, "--truncation-psi=0.5")
    (table,) = read_ema_tables(run)
    assert re.fullmatch(r"fid-ema-training-psi0_5-\w{8}", table.name)
    assert format_cells(table)[0][3:] == ["Step", "Final FID"]
