"""The run directory: moves and copies, retention, unrelated files, and the records in it."""

import itertools
import json
import os
import shutil
import signal
import socket
import threading
import time
import tracemalloc
import zipfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from commands import RELEASED_DIRECTORY, train_in_process
from jobs import (
    UNLIMITED_STEPS,
    Job,
    assert_stopped_cleanly,
    get_last_step,
    get_status,
    list_logged_steps,
    list_saved_steps,
    make_tiny_arguments,
    read_files,
    read_records,
    run_failing_job,
    run_job,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from wbgan_dist.checkpoint import records
from wbgan_dist.checkpoint.networks import find_generators, load_generator
from wbgan_dist.checkpoint.serialization import get_checkpoint_directory, remove_checkpoint
from wbgan_dist.config.presets import load_config
from wbgan_dist.data_tools.images import PreprocessingOverrides
from wbgan_dist.distributed.context import get_distributed_context
from wbgan_dist.evaluation.evaluator import Evaluator
from wbgan_dist.sampling.export import export_generator
from wbgan_dist.step import training_step
from wbgan_dist.step.compilation import Compiler
from wbgan_dist.step.training_step import TrainingStep
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.files import write_atomically
from wbgan_dist.training import callbacks, loop
from wbgan_dist.training.preflight import get_step_memory_hint
from wbgan_dist.training.stopping import SIGNALS
from wbgan_dist.workflows.evaluate import GeneratorSelection, evaluate

EVALUATION_OVERRIDES = "eval.every=2", "eval.samples=8", "eval.at_start=false"


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.fixture(scope="module")
def finished_run(shards, tmp_path_factory):
    run = tmp_path_factory.mktemp("finished") / "run"
    overrides = "checkpoint.every=1", "checkpoint.keep=5", "log.samples_every=2", "log.trackers=tensorboard"
    train_in_process(*make_tiny_arguments(shards, run, *EVALUATION_OVERRIDES, *overrides))
    return run


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "copy")


@pytest.mark.parametrize("file", ["", "config.yaml"])
def test_copied_run_resumes_in_the_copy(finished_run, run, file):
    train_in_process(run / file, "train.steps=5")
    assert (list_logged_steps(run), list_logged_steps(finished_run)) == ([1, 2, 3, 4, 5], [1, 2, 3, 4])
    assert list_saved_steps(finished_run) == [0, 1, 2, 3, 4]


def test_moved_run_resolves_relative_data_path(shards, tmp_path, monkeypatch):
    shutil.copytree(shards, tmp_path / "project/shards")
    monkeypatch.chdir(tmp_path / "project")
    train_in_process(*make_tiny_arguments("shards", "runs/a", "train.steps=1"))
    shutil.copytree("runs/a", tmp_path / "elsewhere")
    (tmp_path / "shards").mkdir()  # an unrelated directory with the same name
    monkeypatch.chdir(tmp_path)
    run_job("train", tmp_path / "elsewhere", "train.steps=2")
    Path("project").rename("moved")  # with its data
    train_in_process("moved/runs/a", "train.steps=3")
    assert (list_logged_steps(tmp_path / "elsewhere"), list_logged_steps(tmp_path / "moved/runs/a")) == (
        [1, 2],
        [1, 2, 3],
    )
    assert list_names(tmp_path) == ["elsewhere", "moved", "shards"]


@pytest.mark.parametrize("is_absolute", [False, True])
def test_moved_project_resolves_recorded_absolute_paths(
    shards, finished_run, tmp_path, monkeypatch, is_absolute
):
    shutil.copytree(shards, tmp_path / "project/shards")
    shutil.copytree(finished_run, tmp_path / "project/base")
    monkeypatch.chdir(tmp_path / "project")
    base = Path.cwd() if is_absolute else Path()
    overrides = f"run.init_from={base / 'base'}", "train.steps=1"
    train_in_process(*make_tiny_arguments(base / "shards/*.tar", base / "runs/a", *overrides))
    monkeypatch.chdir(tmp_path)
    train_in_process("project/runs/a", "train.steps=2")  # records an absolute data.path
    monkeypatch.chdir(Path("project").rename("moved"))
    assert train_in_process("runs/a", "train.steps=3", f"run.init_from={Path.cwd() / 'base'}").step == 3
    with pytest.raises(UserError, match="already holds a run"):
        train_in_process("runs/a", f"run.init_from={finished_run}")


@pytest.mark.parametrize("key", ["data.path", "data.validation"])
def test_missing_data_error_names_the_setting(run, tmp_path, key):
    with pytest.raises(UserError, match=f"is missing.* add {key}=PATH"):
        train_in_process(run, f"{key}={tmp_path / 'absent'}")


@pytest.mark.parametrize("file", ["average.safetensors", "manifest.json"])
def test_corrupt_newest_checkpoint_error_suggests_repair(run, file):
    (get_checkpoint_directory(run, 4) / file).write_bytes(b"corrupt")
    with pytest.raises(UserError, match=f"is corrupt.* --step, or run `wbgan train {run}`"):
        load_generator(run)
    train_in_process(run)
    load_generator(run)


def test_released_run_resumes_from_another_working_directory(tmp_path):
    run = shutil.copytree(RELEASED_DIRECTORY, tmp_path / "released") / "dcgan"
    train_in_process(run, "train.steps=4")
    assert list_logged_steps(run) == [1, 2, 3, 4]
    assert read_records(run)[-1]["seconds"] > sum(
        8 / record["images_per_second"] for record in read_records(run)[:3]
    )


def test_directory_with_config_file_is_not_a_run(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "config.yaml").write_text("extends: demo\nrun: {dir: there}\n")
    assert load_config(str(tmp_path / "config.yaml")).run.dir == "there"
    with pytest.raises(UserError, match="not a run directory"):
        load_config(str(tmp_path))


def test_best_checkpoint_of_each_protocol_is_retained(run):
    best_step = min(
        (record["fid"], record["step"]) for record in read_records(run) if record.get("generator") == "ema"
    )[1]
    train_in_process(run, "train.steps=9", "eval.samples=12", "checkpoint.keep=2")
    assert {best_step, 4, 8, 9} <= set(list_saved_steps(run)) and len(set(list_saved_steps(run)) - {4}) <= 4


def test_resume_inherits_checkpoint_keep(shards, tmp_path):
    train_in_process(*make_tiny_arguments(shards, tmp_path, "checkpoint.every=1", "checkpoint.keep=9"))
    train_in_process(*make_tiny_arguments(shards, tmp_path, "train.steps=5"))
    assert list_saved_steps(tmp_path) == list(range(6))
    train_in_process(*make_tiny_arguments(shards, tmp_path, "train.steps=6", "checkpoint.keep=2"))
    assert list_saved_steps(tmp_path) == [4, 5, 6]


def test_renamed_checkpoint_is_rejected(run):
    get_checkpoint_directory(run, 4).rename(get_checkpoint_directory(run, 9))
    with pytest.raises(UserError, match="holds step 4"):
        train_in_process(run)


def test_changing_initial_penalty_weight_with_clip_target_is_rejected(shards, tmp_path):
    train_in_process(*make_tiny_arguments(shards, tmp_path, "loss.bound=all-pairs", "loss.clip_target=0.2"))
    with pytest.raises(UserError, match="has no effect"):
        train_in_process(tmp_path, "loss.penalty_weight=3", "run.allow_changes=loss.penalty_weight")


def test_evaluation_skips_checkpoint_pruned_while_it_runs(shards, run):
    shutil.rmtree(run / "generators")  # so that every step is read from its checkpoint
    selection, options = GeneratorSelection("ema", all_steps=True), {"metrics": ["fid"]}
    results = evaluate(str(run), str(shards), "pixels", 8, PreprocessingOverrides(), selection, options)
    assert next(results)["step"] == 0
    remove_checkpoint(get_checkpoint_directory(run, 3))
    assert [result["step"] for result in results] == [1, 2, 4]


def test_saved_evaluation_keeps_its_generator_after_pruning(shards, run):
    shutil.rmtree(run / "generators")
    arguments = str(run), str(shards), "pixels", 8, PreprocessingOverrides(), GeneratorSelection("ema", "3")
    (expected,) = evaluate(*arguments, {"metrics": ["fid"]}, save=True)
    remove_checkpoint(get_checkpoint_directory(run, 3))
    (actual,) = evaluate(*arguments, {"metrics": ["fid"]})
    assert (actual["step"], actual["fid"]) == (3, expected["fid"])


def test_saved_evaluations_define_the_best_step_if_training_has_none(shards, tmp_path):
    train_in_process(*make_tiny_arguments(shards, tmp_path, "checkpoint.every=2"))
    arguments = str(tmp_path), str(shards), "pixels", 8, PreprocessingOverrides()
    options, all_steps = {"metrics": ["fid"]}, GeneratorSelection("ema", all_steps=True)
    results = list(evaluate(*arguments, all_steps, options, save=True))
    (best,) = evaluate(*arguments, GeneratorSelection("ema", "best"), options)
    assert len(results) == 3 and best["fid"] == min(result["fid"] for result in results)


def test_accumulation_may_change_only_without_batch_statistics(shards, tmp_path):
    for architecture in ("resnet", "dcgan"):
        train_in_process(*make_tiny_arguments(shards, tmp_path / architecture, f"model.arch={architecture}"))
    train_in_process(tmp_path / "resnet", "train.steps=5", "train.accumulate=2")
    assert list_saved_steps(tmp_path / "resnet")[-1] == 5
    with pytest.raises(UserError, match=r"run.allow_changes=train.accumulate"):
        train_in_process(tmp_path / "dcgan", "train.steps=5", "train.accumulate=2")


def test_unrelated_hidden_files_are_preserved(run):
    user_files = [run / name for name in (".job-script", ".lock", ".notes")]
    for file in user_files:
        file.write_text("mine")
    train_in_process(run, "train.steps=5")
    assert [file.read_text() for file in user_files] == ["mine"] * 3


def test_unreadable_checkpoint_directory_is_rejected(run):
    shutil.rmtree(run / "checkpoints")
    (run / "checkpoints").symlink_to("/not/mounted")
    with pytest.raises(UserError, match=r"Cannot read .*checkpoints"):
        train_in_process(run)


def test_changing_init_from_is_rejected(shards, finished_run, run, tmp_path):
    with pytest.raises(UserError, match="initialized from random weights"):
        train_in_process(run, f"run.init_from={finished_run}")
    fine_tuned_run = tmp_path / "tuned"
    for steps, init_from in enumerate([finished_run, f"{finished_run}/", ""], 1):
        train_in_process(
            *make_tiny_arguments(shards, fine_tuned_run, f"train.steps={steps}", f"run.init_from={init_from}")
        )
        assert load_config(str(fine_tuned_run)).run.init_from == str(finished_run)


def test_outputs_of_rolled_back_steps_are_archived(run):
    (get_checkpoint_directory(run, 4) / "critic.safetensors").write_bytes(b"corrupt")
    train_in_process(run, "train.steps=3", "eval.every=0", "log.samples_every=0")
    assert [stored.step for stored in find_generators(run, all_steps=True)] == [0, 1, 2, 3]
    assert list_names(run / "samples") == [f"step-{step:08d}.png" for step in (0, 1, 2)]
    assert len(list(run.glob("rolled-back/*/step-00000004*"))) == 3
    assert max(record["step"] for record in read_records(run)) == 3
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/penalty")] == [1, 2, 3]


def test_resume_removes_partial_outputs(run):
    output_paths = [run / "samples/step-00000004.png", run / "generators/step-00000004-ema.safetensors"]
    writers = [write_atomically(path) for path in [*output_paths, run / "samples/mine.png"]]
    paths = [writer.__enter__() for writer in writers]
    for path in paths:
        path.touch()
    train_in_process(run)
    assert [path.exists() for path in paths] == [False, False, True]


def test_status_tracks_running_job(shards, tmp_path):
    with Job("train", *make_tiny_arguments(shards, tmp_path, UNLIMITED_STEPS), processes=2) as job:
        job.wait_until(lambda: get_last_step(tmp_path) and get_status(tmp_path)["steps_per_second"])
        first = get_status(tmp_path)
        job.wait_until(lambda: get_status(tmp_path)["step"] > first["step"])
        assert first["updated"] < get_status(tmp_path)["updated"] <= time.time()
    assert (first["state"], first["steps"]) == ("running", 1_000_000)
    assert (first["host"], first["pid"]) == (socket.gethostname(), job.processes[0].pid)


def test_training_time_accumulates_across_resumes_and_excludes_evaluation(run, monkeypatch, capsys):
    def score_slowly(*arguments):
        offsets.append(1000)
        return score(*arguments)

    score, clock, offsets = Evaluator.compute_metrics, time.perf_counter, []
    monkeypatch.setattr(Evaluator, "compute_metrics", score_slowly)
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(offsets))
    train_in_process(run, "train.steps=8", "eval.metrics=kid,pr")
    seconds = [record["seconds"] for record in read_records(run) if "fid" not in record]
    assert seconds == sorted(set(seconds)) and read_records(run)[-1]["seconds"] == seconds[-1] < 1000
    assert read_records(run)[-1]["evaluation_seconds"] > 1000
    stderr = capsys.readouterr().err
    assert all(
        fragment in stderr for fragment in ("evaluating the ema generator", "KID", "precision", "recall")
    )


def test_training_time_excludes_compilation_of_each_step_variant(shards, tmp_path, monkeypatch):
    def compile_slowly(graph, inputs):
        durations.append(1000)
        return graph

    def take_step_in_one_second(*arguments):
        durations.append(1)
        take_step(*arguments)

    take_step, durations = TrainingStep.step, []
    monkeypatch.setattr(training_step, "Compiler", partial(Compiler, compile_slowly))
    monkeypatch.setattr(TrainingStep, "step", take_step_in_one_second)
    monkeypatch.setattr(callbacks, "time", SimpleNamespace(perf_counter=lambda: sum(durations)))
    settings = "model.arch=wbgan loss.bound=none loss.penalty_every=2 train.compile=true log.every=4"
    train_in_process(*make_tiny_arguments(shards, tmp_path, *settings.split()))
    (record,) = read_records(tmp_path)
    assert 1000 in durations
    assert (record["seconds"], record["images_per_second"]) == (2, 24)  # steps 1 and 2 compile


def test_metrics_file_is_truncated_in_bounded_memory(run, monkeypatch):
    monkeypatch.setattr(records, "LOG_CHUNK_BYTES", 1000)
    log = run / "metrics.jsonl"
    log.write_text((json.dumps(read_records(run)[0]) + "\n") * 5000 + log.read_text())
    before = log.read_bytes()
    tracemalloc.start()
    largest_chunk = max(map(len, records.read_log_chunks(run, 4)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert largest_chunk < 2000 and peak < len(before) / 10
    train_in_process(run)
    assert log.read_bytes() == before


@pytest.mark.parametrize("override", ["eval.every=1", "log.samples_every=1"])
def test_disk_check_counts_snapshots_and_grids(shards, tmp_path, monkeypatch, override):
    usage = shutil.disk_usage(tmp_path)._replace(free=20_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(UserError, match=r"(generators|samples) [\d.]+ MB"):
        train_in_process(*make_tiny_arguments(shards, tmp_path, "train.steps=900", override))


@pytest.mark.parametrize("name", ["status.json", "starts.jsonl", "metrics.jsonl"])
def test_unrelated_file_with_reserved_name_is_rejected_and_preserved(shards, tmp_path, name):
    (tmp_path / name).write_text('{"ok": true}\n')
    with pytest.raises(UserError, match=name):
        train_in_process(*make_tiny_arguments(shards, tmp_path))
    assert list_names(tmp_path) == [name] and (tmp_path / name).read_text() == '{"ok": true}\n'


@pytest.mark.parametrize(
    "override", ["run.init_from=absent", "model.conditional=true", "run.dir=s3://a:b@c/d"]
)
def test_rejected_run_creates_no_directory(shards, tmp_path, monkeypatch, override):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError):
        train_in_process(*make_tiny_arguments(shards, "runs/new", override))
    assert list_names(tmp_path) == []


def test_rejected_two_node_job_creates_no_directory(shards, tmp_path):
    run_failing_job(
        "train",
        *make_tiny_arguments(shards, tmp_path / "runs/new", "run.init_from=absent"),
        processes=2,
        nodes=True,
    )
    assert list_names(tmp_path) == []


def test_huge_step_count_is_supported(shards, tmp_path):
    with Job(
        "train", *make_tiny_arguments(shards, tmp_path, "train.steps=1e18", "log.samples_every=100")
    ) as job:
        job.wait_until(lambda: get_last_step(tmp_path) > 1)
        job.send_signal(signal.SIGTERM)
        assert "centuries left" in job.wait_for_exit()


def test_training_restores_signal_handlers_and_joins_threads(shards, tmp_path):
    def get_handlers_and_threads():
        return list(map(signal.getsignal, SIGNALS)), set(threading.enumerate())

    before = get_handlers_and_threads()
    assert (
        train_in_process(
            *make_tiny_arguments(shards, tmp_path, *EVALUATION_OVERRIDES, "log.trackers=tensorboard")
        ).state
        == "finished"
    )
    assert get_handlers_and_threads() == before


def test_export_rejects_run_weights_and_unsupported_suffix_as_output(run, tmp_path):
    (stored,) = find_generators(run)
    for out in (stored.path, stored.path / "critic.safetensors", *run.glob("generators/*")):
        with pytest.raises(UserError, match="saved weights"):
            export_generator(stored, out, overwrite=True)
    with pytest.raises(UserError, match=r"cannot be a \.ckpt file"):
        export_generator(stored, tmp_path / "g.CKPT", overwrite=False)
    assert list_names(tmp_path) == ["copy"]


def test_export_contains_no_local_paths(run, tmp_path):
    weights, program, *_ = export_generator(find_generators(run)[0], tmp_path / "v1.2", overwrite=False)
    with zipfile.ZipFile(program) as archive:
        content = b"".join(map(archive.read, archive.namelist())) + weights.read_bytes()
    for path in (tmp_path, Path(torch.__file__).parent, Path(loop.__file__).parents[1]):
        assert os.fsencode(path) not in content


@pytest.mark.parametrize("key", ["data.path", "data.validation", "eval.weights", "sinkhorn.weights"])
def test_relative_input_path_resolves_from_another_working_directory(tmp_path, key):
    (tmp_path / "input").mkdir()
    (tmp_path / "run").mkdir()
    (tmp_path / "run/starts.jsonl").touch()
    (tmp_path / "run/config.yaml").write_text(f"run.dir: run\n{key}: input\n")
    assert load_config(str(tmp_path / "run")).to_flat_dict()[key] == str(tmp_path / "input")


def call_before_second_step(monkeypatch, action):
    take_step, calls = TrainingStep.step, itertools.count(1)

    def take_step_after_action(*arguments):
        if next(calls) == 2:
            action()
        take_step(*arguments)

    monkeypatch.setattr(TrainingStep, "step", take_step_after_action)


def test_job_does_not_write_into_replaced_directory(shards, finished_run, tmp_path, monkeypatch):
    run = tmp_path / "run"

    def replace_directory():
        shutil.rmtree(run)
        shutil.copytree(finished_run, run)

    call_before_second_step(monkeypatch, replace_directory)
    with pytest.raises(UserError, match="deleted, replaced or moved"):
        train_in_process(*make_tiny_arguments(shards, run, "train.steps=9"))
    assert read_files(run) == read_files(finished_run)


def test_renamed_run_saves_and_stops(shards, tmp_path, monkeypatch):
    call_before_second_step(monkeypatch, lambda: (tmp_path / "run").rename(tmp_path / "renamed"))
    train_in_process(*make_tiny_arguments(shards, tmp_path / "run", "log.trackers=tensorboard"))
    assert_stopped_cleanly(tmp_path / "renamed", "a move of run.dir")
    assert list_saved_steps(tmp_path / "renamed") == [0, 2]
    assert list(tmp_path.iterdir()) == [tmp_path / "renamed"]


def test_checkpoint_of_another_run_is_not_loaded_or_deleted(shards, finished_run, tmp_path, capsys):
    train_in_process(*make_tiny_arguments(shards, tmp_path, "train.steps=2", "checkpoint.keep=2"))
    for step in (1, 4):
        shutil.copytree(
            get_checkpoint_directory(finished_run, step), get_checkpoint_directory(tmp_path, step)
        )
    assert find_generators(tmp_path)[0].step == 2
    assert "it belongs to run" in " ".join(capsys.readouterr().err.split())
    train_in_process(tmp_path, "train.steps=6", "checkpoint.every=1")
    assert read_records(tmp_path, "starts.jsonl")[-1]["step"] == 2
    assert 1 in list_saved_steps(tmp_path) and list(tmp_path.glob("rolled-back/*/checkpoints/step-00000004"))


def test_backup_updated_after_rollback_ignores_abandoned_checkpoints(run, tmp_path):
    backup = shutil.copytree(run, tmp_path / "backup")
    train_in_process(run, "run.resume_step=1", "train.steps=2")
    shutil.copytree(run, backup, dirs_exist_ok=True)
    assert list_saved_steps(backup) == [0, 1, 2, 3, 4]
    assert find_generators(backup)[0].step == 2
    train_in_process(backup, "train.steps=5")
    assert read_records(backup, "starts.jsonl")[-1]["step"] == 2


def test_extension_retains_final_checkpoint(shards, tmp_path):
    for steps in (2, 6):
        overrides = f"train.steps={steps}", "checkpoint.every=1", "checkpoint.keep=2"
        train_in_process(*make_tiny_arguments(shards, tmp_path, *overrides))
    assert list_saved_steps(tmp_path) == [2, 5, 6]


def test_extension_retains_final_checkpoint_of_released_run(tmp_path):
    run = shutil.copytree(RELEASED_DIRECTORY, tmp_path / "released") / "dcgan"
    train_in_process(run, "train.steps=6", "checkpoint.every=1", "checkpoint.keep=2")
    assert list_saved_steps(run) == [3, 5, 6]


def test_rollback_target_is_not_pruned(run):
    train_in_process(run, "run.resume_step=1", "train.steps=5", "eval.every=0", "checkpoint.keep=2")
    assert list_saved_steps(run) == [1, 4, 5]


def test_fine_tuning_run_killed_at_step_0_resumes_without_init_from(shards, finished_run, tmp_path):
    train_in_process(*make_tiny_arguments(shards, tmp_path, f"run.init_from={finished_run}", "train.steps=1"))
    remove_checkpoint(get_checkpoint_directory(tmp_path, 1))
    (tmp_path / "metrics.jsonl").write_text("")
    expected = read_files(get_checkpoint_directory(tmp_path, 0))
    train_in_process(*make_tiny_arguments(shards, tmp_path))
    assert read_files(get_checkpoint_directory(tmp_path, 0)) == expected
    assert load_config(str(tmp_path)).run.init_from == str(finished_run)


@pytest.mark.parametrize(("keep", "expect_warning"), [(2, True), (5, False)])
def test_lowering_checkpoint_keep_warns_before_pruning(run, capsys, keep, expect_warning):
    train_in_process(run, f"checkpoint.keep={keep}")
    stderr = " ".join(capsys.readouterr().err.split())
    assert (f"checkpoint.keep was 5 and is now {keep}" in stderr) == expect_warning
    assert list_saved_steps(run) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("length", ["train.steps=3", "train.images=24", "train.minutes=1e-9"])
def test_length_below_current_step_is_rejected(run, length):
    expected = read_files(run)
    with pytest.raises(UserError, match="must be at least"):
        train_in_process(run, length)
    assert read_files(run) == expected


@pytest.mark.parametrize(("architecture", "needs_permission"), [("resnet", False), ("dcgan", True)])
def test_memory_hint_names_allow_changes_only_with_batch_statistics(architecture, needs_permission):
    config = load_config("demo", [f"model.arch={architecture}"])
    hint = get_step_memory_hint(config, get_distributed_context())
    assert "train.accumulate=2" in hint and ("run.allow_changes" in hint) == needs_permission
