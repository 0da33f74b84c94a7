"""A resumed run keeps its recorded settings, even if its preset has changed."""

import json
import shutil
from functools import partial

import pytest
from commands import RELEASED_DIRECTORY, invoke_cli, train_in_process
from jobs import (
    compute_state_difference,
    list_logged_steps,
    list_saved_steps,
    make_tiny_arguments,
    read_records,
    read_state,
    run_failing_job,
    run_job,
)

from wbgan_dist.config import presets
from wbgan_dist.workflows.sweep import expand_grid

COMMON_YAML = "log: {every: 1, samples_every: 0, trackers: []}\neval: {every: 0}\n"
OLD_PRESET = f"""{COMMON_YAML}model: {{arch: dcgan, resolution: 32, width: 2}}
data: {{flip: true}}
train: {{batch_size: 24, steps: 3, lr: 1e-3, eps: 0.01}}
"""
# Its batch size is not divisible by two processes, and its resolution exceeds that of the shards.
NEW_PRESET = f"""{COMMON_YAML}model: {{arch: wbgan, resolution: 64, width: 4}}
loss: {{bound: all-pairs, generator_weight: 2}}
train: {{batch_size: 7, images: 700, lr: 3e-3}}
"""


def install_presets(directory, text):
    """Return a `prepare` callback that gives a job the presets `recipe` and `other`, both with `text`."""
    directory.mkdir(exist_ok=True)
    for name in ("recipe", "other"):
        (directory / f"{name}.yaml").write_text(text)
    return partial(set_preset_directory, directory)


def set_preset_directory(directory):
    presets.PRESET_DIRECTORY = directory


@pytest.fixture(scope="module")
def original_run(shards, tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    arguments = f"data.path={shards}", f"run.dir={directory / 'run'}", "checkpoint.every=2"
    run_job("train", "recipe", *arguments, prepare=install_presets(directory / "presets", OLD_PRESET))
    return directory / "run"


@pytest.fixture
def run(original_run, tmp_path):
    """A run that was interrupted after step 2 of 3."""
    run = shutil.copytree(original_run, tmp_path / "1")
    shutil.rmtree(run / "checkpoints/step-00000003")
    return run


@pytest.fixture
def install_new_presets(tmp_path):
    return install_presets(tmp_path / "presets", NEW_PRESET)


def test_recipe_is_kept_when_only_one_node_has_the_run(
    shards, original_run, run, install_new_presets, tmp_path
):
    arguments = "recipe", f"data.path={shards}", f"run.dir={tmp_path}/{{rank}}"
    output = run_job("train", *arguments, prepare=install_new_presets, processes=2, nodes=True)
    assert "keeps its own" in output and "model.arch" in output
    for copy in (tmp_path / "0", run):
        assert list_logged_steps(copy) == [1, 2, 3]
        assert compute_state_difference(read_state(copy, 3), read_state(original_run, 3)) < 1e-5


def test_user_settings_and_other_presets_are_compared(shards, run, install_new_presets, tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: recipe\ntrain: {lr: 3e-3}")
    arguments = f"data.path={shards}", f"run.dir={run}"
    for source in (["recipe", "train.lr=3e-3"], [tmp_path / "mine.yaml"]):
        output = run_failing_job("train", *source, *arguments, prepare=install_new_presets)
        assert "another experiment: train.lr was 0.001 and is now 0.003. " in output
    output = run_failing_job("train", "other", "model.resolution=32", *arguments, prepare=install_new_presets)
    assert "model.arch was dcgan and is now wbgan" in output


def test_overrides_may_conflict_with_the_changed_preset(shards, run, install_new_presets):
    overrides = "train.accumulate=2", "run.allow_changes=train.accumulate,train.lr", "train.steps=4"
    run_job(
        "train", "recipe", f"data.path={shards}", f"run.dir={run}", *overrides, prepare=install_new_presets
    )
    config = read_records(run, "starts.jsonl")[-1]["config"]
    assert (list_logged_steps(run), config["train.batch_size"], config["train.lr"]) == (
        [1, 2, 3, 4],
        24,
        3e-3,
    )


def test_released_run_keeps_its_recipe(install_new_presets, tmp_path):
    run = shutil.copytree(RELEASED_DIRECTORY / "dcgan", tmp_path / "run")
    arguments = f"data.path={RELEASED_DIRECTORY / 'shards'}", f"run.dir={run}", "train.steps=5"
    run_job("train", "recipe", *arguments, prepare=install_new_presets)
    expected = json.loads((RELEASED_DIRECTORY / "dcgan-next.jsonl").read_text().splitlines()[-1])
    assert read_records(run)[-1]["critic_loss"] == pytest.approx(expected["critic_loss"], rel=1e-4)


def test_sweep_recognizes_its_finished_runs(shards, original_run, install_new_presets, tmp_path, monkeypatch):
    monkeypatch.setattr(presets, "PRESET_DIRECTORY", tmp_path / "presets")
    shutil.copytree(original_run, tmp_path / "sweep/recipe_shards_seed0")
    old, new = expand_grid("recipe", [f"data.path={shards}", "seed=0,1"], tmp_path / "sweep")
    assert (old.get_final_state(), old.config.model.arch, new.config.model.arch) == (
        "finished",
        "dcgan",
        "wbgan",
    )


def test_resume_from_a_template_keeps_the_recorded_checkpoint_count(shards, tmp_path):
    (template := tmp_path / "mine.yaml").write_text(invoke_cli("presets", "demo"))
    _, *overrides = make_tiny_arguments(shards, tmp_path / "run", "checkpoint.every=1")
    train_in_process(template, *overrides, "checkpoint.keep=9")
    train_in_process(template, *overrides, "train.steps=5")
    assert list_saved_steps(tmp_path / "run") == [0, 1, 2, 3, 4, 5]


def test_resume_keeps_the_learning_rate_of_a_start_that_saved_no_checkpoint(shards, run, install_new_presets):
    arguments = "train", "recipe", f"data.path={shards}", f"run.dir={run}"
    run_job(*arguments, "train.lr=5e-4", "run.allow_changes=train.lr", prepare=install_new_presets)
    shutil.rmtree(run / "checkpoints/step-00000003")
    run_job(*arguments, "train.steps=4", prepare=install_new_presets)
    assert read_records(run, "starts.jsonl")[-1]["config"]["train.lr"] == 5e-4


def test_resume_keeps_logging_checkpoint_and_evaluation_settings(shards, tmp_path):
    expected = {"log.early_steps": 2, "checkpoint.minutes": 1, "eval.batch_size": 8, "eval.weights": "a.pt"}
    overrides = [f"{key}={value}" for key, value in expected.items()]
    train_in_process(*make_tiny_arguments(shards, tmp_path, "train.steps=1", "run.minutes=60", *overrides))
    train_in_process(*make_tiny_arguments(shards, tmp_path, "train.steps=2"))
    train_in_process(*make_tiny_arguments(shards, tmp_path, "train.steps=3", "eval.extractor=dinov2"))
    _, resumed, other_extractor = (start["config"] for start in read_records(tmp_path, "starts.jsonl"))
    assert {key: resumed[key] for key in expected} == expected
    assert resumed["run.minutes"] is None and other_extractor["eval.weights"] is None
