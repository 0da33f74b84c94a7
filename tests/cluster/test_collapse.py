"""Runs that collapse or diverge, and rollbacks to an earlier checkpoint."""

import re
import shlex
import shutil

import pytest
import torch
from jobs import (
    compute_state_difference,
    get_status,
    list_logged_steps,
    list_saved_steps,
    make_tiny_arguments,
    read_records,
    read_state,
    run_failing_job,
    run_job,
)
from safetensors.torch import load_file, save_file

from wbgan_dist.checkpoint import serialization
from wbgan_dist.checkpoint.networks import find_generators
from wbgan_dist.checkpoint.serialization import Health, get_checkpoint_directory
from wbgan_dist.sampling.export import render_model_card
from wbgan_dist.step.training_step import TrainingStep
from wbgan_dist.training import collapse

EVERY_STEP = "checkpoint.every=1", "checkpoint.keep=9"


def zero_generator_from_step(first_step, warm_up_steps=0):
    """Make the generator return one grey image from `first_step` on. Training stops after five such steps."""
    take_step, batches = TrainingStep.step, []

    def take_step_and_zero(training_step, batch):
        take_step(training_step, batch)
        batches.append(batch)
        if len(batches) >= first_step:
            training_step.generator.flat_state.weights.zero_()

    TrainingStep.step, serialization.COLLAPSE_STEPS = take_step_and_zero, 4
    collapse.WARM_UP_STEPS = warm_up_steps


def collapse_at_step_4():
    zero_generator_from_step(4)


def collapse_at_step_1():
    zero_generator_from_step(1)


def get_suggested_arguments(output):
    return shlex.split(re.findall(r"`wbgan (train [^`]*)`", output)[-1])


@pytest.fixture(scope="module")
def collapsed_run(shards, tmp_path_factory):
    run = tmp_path_factory.mktemp("collapsed") / "it's :cat: [b]"
    arguments = make_tiny_arguments(shards, run, "train.steps=12", "checkpoint.every=1", "checkpoint.keep=2")
    return run, run_failing_job("train", *arguments, processes=2, prepare=collapse_at_step_4)


@pytest.fixture(scope="module")
def healthy_run(shards, tmp_path_factory):
    run = tmp_path_factory.mktemp("healthy")
    output = run_job(
        "train", *make_tiny_arguments(shards, run, *EVERY_STEP, "eval.every=1", "eval.samples=8")
    )
    assert "collapsed" not in output
    return run


@pytest.fixture
def run(healthy_run, tmp_path):
    return shutil.copytree(healthy_run, tmp_path / "0")


def test_collapsed_run_stops_and_keeps_healthy_checkpoints(collapsed_run):
    run, output = collapsed_run
    assert "At step 4 the run looks collapsed: the generator gives nearly one image" in output
    assert (get_status(run)["state"], get_status(run)["step"], list_saved_steps(run)) == (
        "collapsed",
        8,
        [2, 3, 7, 8],
    )
    assert "has ended" in run_failing_job("train", run)


def test_commands_report_the_collapse(collapsed_run, shards, tmp_path):
    run, _ = collapsed_run
    assert "run.resume_step=3" in run_job("status", run)
    assert "Seed 0 collapsed" in run_job("report", run, "--out", tmp_path / "report")
    output = run_job("eval", run, "--real", shards, "--extractor=pixels", "--samples=8", "--json")
    assert '"collapsed": true' in output and "looked collapsed at step 8" in output
    cards = [render_model_card(find_generators(run, step=step)[0], 128) for step in (3, 8)]
    assert [b"looked collapsed" in card for card in cards] == [False, True]


def test_suggested_command_continues_from_healthy_checkpoint(collapsed_run, tmp_path):
    command, original, *overrides = get_suggested_arguments(collapsed_run[1])
    assert original == str(collapsed_run[0])
    run = shutil.copytree(original, tmp_path / "run")
    assert "resuming at step 3" in run_job(command, run, *overrides)
    assert (get_status(run)["state"], get_status(run)["warning"]) == ("finished", None)
    assert list_logged_steps(run) == list(range(1, 13))


def test_resuming_explicitly_from_collapsed_step_accepts_symptoms(collapsed_run, tmp_path):
    run = shutil.copytree(collapsed_run[0], tmp_path / "run")
    run_job("train", run, "run.resume_step=8", prepare=collapse_at_step_1)
    assert (get_status(run)["state"], list_saved_steps(run)) == ("finished", [2, 3, 8, 11, 12])
    assert "looks collapsed" in get_status(run)["warning"]


def test_suggested_command_continues_diverged_run(shards, tmp_path):
    schedule = "schedule.after=48", "schedule.images=1", "schedule.lr=1e30"
    output = run_failing_job(
        "train", *make_tiny_arguments(shards, tmp_path, *schedule, "checkpoint.every=2", "train.steps=9")
    )
    assert "diverged" in output
    assert "resuming at step 2" in run_job(*get_suggested_arguments(output), "schedule.lr=1e-4")


def test_generator_that_was_never_diverse_is_not_collapsed(shards, tmp_path):
    output = run_job(
        "train",
        *make_tiny_arguments(shards, tmp_path, "train.steps=8", *EVERY_STEP),
        prepare=start_with_zero_generator,
    )
    assert "collapsed" not in output


def test_symptoms_are_reported_only_after_warm_up(shards, tmp_path):
    arguments = make_tiny_arguments(shards, tmp_path, "train.steps=6", *EVERY_STEP)
    output = run_job("train", *arguments, prepare=collapse_during_warm_up)
    assert set(re.findall(r"At step (\d+) the run looks collapsed", output)) == {"6"}
    assert "run.resume_step=3" in get_suggested_arguments(output)


def collapse_during_warm_up():
    zero_generator_from_step(4, warm_up_steps=6)


def start_with_zero_generator():
    initialize = TrainingStep.__init__

    def initialize_to_zero(training_step, *arguments):
        initialize(training_step, *arguments)
        training_step.generator.flat_state.weights.zero_()

    TrainingStep.__init__ = initialize_to_zero
    collapse_at_step_1()


def test_saturation_is_relative_to_the_data():
    digits = torch.tensor([0] * 8 + [255, 128], dtype=torch.uint8)
    assert collapse.find_symptoms(3.0, digits, digits) == []
    assert collapse.find_symptoms(None, digits, digits.clamp(5, 250)) == []
    assert "90% of" in collapse.find_symptoms(None, digits, torch.full_like(digits, 128))[0]
    assert "penalty is 1e+06" in collapse.find_symptoms(1e6, digits, digits)[0]


def test_diversity_is_measured_within_classes():
    images = torch.tensor([0, 2, 200, 204], dtype=torch.uint8).view(4, 1, 1, 1)
    assert collapse.compute_diversity(images, torch.tensor([0, 0, 1, 1])) == 3
    assert collapse.compute_diversity(images[1:3], torch.tensor([0, 1])) == 198


def test_intermittent_symptoms_neither_stop_the_run_nor_replace_healthy_checkpoints():
    health = Health().record_checkpoint(50)
    for step in range(100, 9000, 100):
        health = health.record_check(step, "saturated" if step % 1000 else None, True).record_checkpoint(step)
        assert (health.is_collapsed, health.healthy_steps) == (False, (50,))
    assert health.record_check(9500, None, True).record_checkpoint(9500).healthy_steps == (50, 9500)


def test_rollback_restores_optimizer_and_deletes_nothing(healthy_run, run):
    run_job("train", run, "run.resume_step=2")
    assert compute_state_difference(read_state(run, 4), read_state(healthy_run, 4)) == 0
    (abandoned,) = run.glob("rolled-back/*")
    assert (list_saved_steps(abandoned), read_records(abandoned), list_logged_steps(run)) == (
        [3, 4],
        read_records(healthy_run),
        [1, 2, 3, 4],
    )


def test_repeated_command_does_not_roll_back_again(run):
    best_step = min(
        (record["fid"], record["step"]) for record in read_records(run) if record.get("generator") == "ema"
    )[1]
    for steps in (5, 6):
        run_job("train", run, "run.resume_step=best", f"train.steps={steps}")
    run_job("train", run, "train.steps=7")
    assert [start["step"] for start in read_records(run, "starts.jsonl")] == [0, best_step, 5, 6]


def test_invalid_resume_step_changes_nothing(shards, run, tmp_path):
    assert "Give one of 4, 3, 2, 1, 0" in run_failing_job("train", run, "run.resume_step=7")
    (get_checkpoint_directory(run, 2) / "critic.safetensors").write_bytes(b"corrupt")
    assert "is corrupt" in run_failing_job("train", run, "run.resume_step=2")
    assert list_saved_steps(run) == [0, 1, 2, 3, 4]
    assert "holds none" in run_failing_job(
        "train", *make_tiny_arguments(shards, tmp_path / "new", "run.resume_step=2")
    )


def test_node_that_missed_a_rollback_takes_the_new_history(shards, run, tmp_path):
    current, change = shutil.copytree(run, tmp_path / "1"), ("train.lr=1e-4", "run.allow_changes=train.lr")
    run_job("train", current, "run.resume_step=1", "train.steps=3", *change)
    arguments = make_tiny_arguments(shards, tmp_path / "{rank}", "train.lr=1e-4", *EVERY_STEP)
    assert "resuming at step 3" in run_job("train", *arguments, processes=2, nodes=True)
    assert list_saved_steps(run) == [0, 1, 2, 3, 4]
    for step in (2, 3):
        assert compute_state_difference(read_state(run, step), read_state(current, step)) == 0


def test_allow_changes_applies_to_one_start(run):
    run_job("train", run, "train.lr=1e-4", "run.allow_changes=train.lr")  # which saves no checkpoint
    assert "is now 1000.0" in run_failing_job("train", run, "train.lr=1e3")
    run_job("train", run, "train.steps=5")
    assert read_records(run, "starts.jsonl")[-1]["config"]["train.lr"] == 1e-4


def test_resume_rejects_changed_feature_weights(shards, feature_weights, tmp_path):
    path = shutil.copy(feature_weights, tmp_path / "weights.safetensors")
    features = "sinkhorn.features=timm:test_resnet.r160_in1k", f"sinkhorn.weights={path}"
    run_job("train", *make_tiny_arguments(shards, tmp_path / "run", *features, "train.steps=1"))
    save_file({name: 2 * tensor for name, tensor in load_file(feature_weights).items()}, path)
    assert "other weights" in run_failing_job("train", tmp_path / "run", "train.steps=2")


def test_sample_count_above_limit_is_rejected(shards, healthy_run):
    output = run_failing_job(
        "eval", healthy_run, "--real", shards, "--extractor=pixels", "--samples=5000000000"
    )
    assert "limit of 1,000,000" in output
