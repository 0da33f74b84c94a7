import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from commands import RELEASED_DIRECTORY, invoke_cli, make_command, run_wbgan
from written_runs import write_run, write_starts

from wbgan_dist.checkpoint.records import read_metrics, read_starts, read_status
from wbgan_dist.config.presets import load_config
from wbgan_dist.system.errors import UserError
from wbgan_dist.workflows.sweep import (
    _make_job_slots,
    expand_grid,
    run_sweep,
    submit_slurm_array,
    train_locally,
)

FAST_OVERRIDES = ("model.width=2", "eval.every=0", "log.trackers=[]", "log.every=1")


def list_run_names(*overrides, sources="demo"):
    data = [] if "data.path" in str(overrides) else ["data.path=cats"]
    return [trial.directory.name for trial in expand_grid(sources, [*data, *overrides], Path("out"))]


def test_seeds_vary_slowest():
    assert list_run_names("seed=0,1", "loss.bound=none,3") == [
        "demo_cats_bound=none_seed0",
        "demo_cats_bound=3_seed0",
        "demo_cats_bound=none_seed1",
        "demo_cats_bound=3_seed1",
    ]


def test_seed_ranges_are_expanded():
    assert list_run_names("seed=0-2,7") == [f"demo_cats_seed{seed}" for seed in (0, 1, 2, 7)]


def test_run_names_are_stable_when_grid_grows():
    narrow = list_run_names("loss.bound=none,sinkhorn", "train.lr=1e-3", "train.steps=10")
    wide = list_run_names(
        *("train.lr=0.002,0.001", "loss.generator_weight=0,0.5", "loss.bound=3,Sinkhorn,none"),
        *("data.path=dogs,/moved/cats", "seed=0,1", "train.steps=20"),
        sources="celeba64,demo",
    )
    assert set(narrow) < set(wide)
    assert len(set(wide)) == 2 * 2 * 3 * 2 * 2 * 2


def test_commas_in_brackets_and_braces_do_not_split():
    overrides = ["data.path=a-{0,1}.tar", "train.betas=[0,0.9],[0.5,0.9]"]
    configs = [trial.config for trial in expand_grid("demo", overrides, Path())]
    assert [config.train.betas for config in configs] == [(0, 0.9), (0.5, 0.9)]
    assert {config.data.path for config in configs} == {"a-{0,1}.tar"}


def test_conflicting_combination_suggests_yaml_and_documented_example_works(tmp_path):
    trials = expand_grid("wbgan32", ["loss.adversarial=wasserstein,hinge"], tmp_path)
    assert [trial.config.loss.bound for trial in trials] == ["soft-pairs", "none"]
    with pytest.raises(UserError, match=r"set loss.bound=none\. .*`wbgan sweep wbgan32,other.yaml`"):
        expand_grid("wbgan32", ["loss.adversarial=wasserstein,hinge", "loss.bound=pairs"], tmp_path)
    for overrides in ["loss.adversarial=hinge", "loss.bound=pairs", "seed=0,1"], ["train.lr=1e-3,-1"]:
        with pytest.raises(UserError, match=r"^(?!.*YAML)"):
            expand_grid("wbgan32", overrides, tmp_path)
    documentation = (Path(__file__).parents[2] / "docs/experiments.md").read_text()
    (tmp_path / "hinge.yaml").write_text(re.search(r"```yaml\n(.*?)```", documentation, re.S)[1])
    losses = [trial.config.loss for trial in expand_grid(f"wbgan32,{tmp_path}/hinge.yaml", [], tmp_path)]
    assert [(loss.adversarial, loss.bound) for loss in losses] == [
        ("wasserstein", "soft-pairs"),
        ("hinge", "none"),
    ]


def test_run_names_are_sanitized_and_contain_no_credentials():
    urls = "data.path=https://me:sec,ret@host/cats?sig=a,b,s3://key:secret@bucket/dogs"
    assert list_run_names(urls) == ["demo_cats_seed0", "demo_dogs_seed0"]
    assert list_run_names("loss.bound=../my module:f") == ["demo_cats_bound=..-my-module-f_seed0"]
    long = list_run_names(f"loss.bound=m:{'é' * 300}1,m:{'é' * 300}2")
    assert len(set(long)) == 2 and all(len(name.encode()) < 255 for name in long)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("loss.bound=none,sinkhron", "Did you mean sinkhorn"),
        ("train.batch_size=32,128", "fewer than train.batch_size=128"),
        ("model.resolution=32,64", "64 px are needed"),
        ("train.steps=1,2", "takes one value"),
        ("run.dir=here", "--out"),
        ("data.path=a/cats,b/cats", "different names"),
        ("seed=0,1 seed=2", "seed is set twice"),
        ("seed=0-1000", "at most 1,000 seeds"),
        ("eval.extractor=pixles", "Did you mean pixels"),
        ("eval.metrics=[fid,kdi]", "no metric named 'kdi'"),
        ("loss.penalty=gp,absent:penalty", "absent:penalty cannot be imported"),
        ("model.conditional=false,true", "DCGAN takes no classes"),
        ("run.init_from=,absent", "absent"),
        ("sinkhorn.features=pixels,timm:absent", "no pretrained model named"),
    ],
)
def test_invalid_trial_raises_before_any_run_starts(shards, tmp_path, override, message):
    data = [] if "data.path" in override else [f"data.path={shards}"]
    with pytest.raises(UserError, match=message):
        run_sweep("demo", [*data, *override.split()], tmp_path, None, False, None)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("recorded", "state", "requested", "expected"),
    [
        ("train.steps=1000", "finished", "train.steps=1000", "finished"),
        ("train.steps=1000", "finished", "train.steps=500", "finished"),
        ("train.steps=1000", "finished", "train.steps=2000", None),
        ("train.epochs=3", "finished", "train.epochs=3", "finished"),
        ("train.epochs=3", "finished", "train.epochs=4", None),
        ("train.steps=2000", "diverged", "train.steps=3000", "diverged"),
        ("train.steps=2000", "running", "train.steps=2000", None),
        ("train.lr=0.1", "finished", "train.steps=1000", None),  # as after its YAML file was edited
    ],
)
def test_final_state_is_none_while_training_remains(tmp_path, recorded, state, requested, expected):
    [trial] = expand_grid("demo", ["data.path=shards", requested], tmp_path)
    write_run(trial.directory, recorded, state=state)
    assert trial.get_final_state() == expected


@pytest.mark.parametrize(
    ("visible", "count", "jobs", "gpus", "threads"),
    [
        ("2,GPU-ab", 2, None, ["2", "GPU-ab"], "4"),
        (None, 2, 4, ["0", "1", "0", "1"], "2"),
        ("", 0, None, [""], "8"),
    ],
)
def test_job_slots_divide_gpus_and_threads(monkeypatch, visible, count, jobs, gpus, threads):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    expected = [{"CUDA_VISIBLE_DEVICES": gpu, "OMP_NUM_THREADS": threads} for gpu in gpus]
    assert _make_job_slots(jobs, run_count=10) == expected


def test_dry_run_lists_derived_and_changed_settings(shards, tmp_path, capsys):
    grid = [f"data.path={shards}", "loss.bound=none,sinkhorn"]
    run = expand_grid("demo", grid, tmp_path)[1].directory
    write_starts(write_run(run, grid[0], "train.lr=0.5", state="stopped"), (0, "train.lr=0.5"))
    run_sweep("demo", grid, tmp_path, None, True, None)
    assert [line.split()[3:] for line in capsys.readouterr().out.splitlines()] == [
        ["bound=none", "generator_weight=0", "lr=0.001"],
        ["bound=sinkhorn", "generator_weight=0.5", "lr=0.5→0.001@1000"],
    ]


def test_finished_sweep_rejects_replaced_shards(shards, tmp_path):
    released, data = Path(__file__).parents[1] / "released", tmp_path / "cats"
    data.symlink_to(released / "shards")
    arguments = str(released / "dcgan/config.yaml"), [f"data.path={data}"], tmp_path / "out"
    [trial] = expand_grid(*arguments)
    config = shutil.copytree(released / "dcgan", trial.directory) / "config.yaml"
    config.write_text(config.read_text().replace("path: shards", f"path: {data}"))
    run_sweep(*arguments, None, True, None)
    assert trial.get_final_state() == "finished"

    data.unlink()
    data.symlink_to(shards)
    with pytest.raises(UserError, match="was trained on other data"):
        run_sweep(*arguments, None, True, None)


def test_invalid_status_file_raises_with_its_path(shards, tmp_path):
    [trial] = expand_grid("demo", [f"data.path={shards}"], tmp_path)
    (write_run(trial.directory) / "status.json").write_text('{"healthy": true}')
    with pytest.raises(UserError, match=r"status\.json is corrupt"):
        run_sweep("demo", [f"data.path={shards}"], tmp_path, None, True, None)


def test_slurm_credentials_are_passed_only_through_environment(tmp_path, monkeypatch):
    url = "data.path=https://me:pass'word@data.invalid/cats?sig=token"
    programs = {
        "squeue": "",
        "sbatch": 'echo "$@" >sbatch; tee script | SLURM_ARRAY_TASK_ID=0 bash',
        "srun": f'echo "$@" >srun; shift 3; {shlex.quote(sys.executable)} -c "$SHOW" "$@" >received',
        "scontrol": "exit 1",
    }
    (tmp_path / "bin").mkdir()
    for name, text in programs.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setenv(
        "SHOW", "from wbgan_dist import cli; cli.app = lambda argv, **_: print(*argv); cli.main()"
    )
    monkeypatch.chdir(tmp_path)
    submit_slurm_array(expand_grid("demo", [url], Path("out")), Path("out"), None, "")
    assert url in Path("received").read_text().split()
    for path in [Path("sbatch"), Path("script"), Path("srun"), *Path("out").glob("*/*")]:
        assert not re.search("word|token", path.read_text().replace(str(tmp_path), ""))


def test_unusable_gpu_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "_device_count_nvml", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=RuntimeError("too old (found version 12040)")))
    with pytest.raises(UserError, match="cu126"):
        train_locally(expand_grid("demo", [], tmp_path), None)


def test_sweep_continues_after_failed_and_diverged_runs(shards, tmp_path, capsys):
    grid = [f"data.path={shards}", *FAST_OVERRIDES, "train.steps=3", "train.lr=1e-3,1e30,1e-4"]
    failing, diverging, stable = (trial.directory for trial in expand_grid("demo", grid, tmp_path / "runs"))
    (failing / "samples").mkdir(parents=True)

    result = run_wbgan("sweep", "demo", *grid, "--out", tmp_path / "runs", fails=True)
    assert "1 failed, 1 diverged, 1 finished" in result.stderr
    assert "but no checkpoint" in result.stderr
    assert read_starts(stable)[0]["precision"] == "fp32"
    assert "Finished at step 3" in (stable / "train.log").read_text()

    run_sweep("demo", grid, tmp_path / "runs", None, True, None)
    assert [line.rsplit(maxsplit=2) for line in capsys.readouterr().out.splitlines()] == [
        ["to do", str(failing), "lr=0.001"],
        ["diverged", str(diverging), "lr=1e+30"],
        ["finished", str(stable), "lr=0.0001"],
    ]
    assert (
        "lr=1e+30: Seed 0 diverged" in run_wbgan("report", tmp_path / "runs", "--out", tmp_path / "r").stderr
    )
    states = {run["run"]: run["state"] for run in json.loads(run_wbgan("status", tmp_path, "--json").stdout)}
    assert states == {str(failing): "not started", str(diverging): "diverged", str(stable): "finished"}


def test_sigterm_saves_running_trial_and_rerun_resumes(shards, tmp_path):
    grid = [f"data.path={shards}", *FAST_OVERRIDES]
    first, second = (trial.directory for trial in expand_grid("demo", [*grid, "seed=0,1"], tmp_path))
    command = make_command("sweep", "demo", *grid, "seed=0,1", "train.steps=100000", "--out", tmp_path)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not read_metrics(first):
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
        assert "1 not started, 1 stopped" in process.communicate()[1]
    saved_status = read_status(first)
    assert (process.returncode, saved_status.state, read_status(second)) == (143, "stopped", None)
    assert "not started" in invoke_cli("status", second)

    run_wbgan("sweep", "demo", *grid, f"train.steps={saved_status.step + 1}", "--out", tmp_path)
    starts = [json.loads(line)["step"] for line in (first / "starts.jsonl").read_text().splitlines()]
    assert (starts, read_status(first).state) == ([0, saved_status.step], "finished")


def test_run_directory_with_equals_sign_loads_as_config(tmp_path):
    (trial,) = expand_grid("demo", ["data.path=shards", "loss.bound=none"], tmp_path)
    write_starts(write_run(trial.directory, "loss.bound=none"), (0, "loss.bound=none"))
    assert "=" in trial.directory.name and load_config(str(trial.directory)).loss.bound == "none"


def test_final_state_is_kept_when_data_moves(tmp_path):
    (trial,) = expand_grid("demo", ["data.path=/moved/shards"], tmp_path)
    write_run(trial.directory, state="diverged")
    assert trial.get_final_state() == "diverged"


def test_sweep_of_an_earlier_release_is_not_continued_with_a_changed_preset(tmp_path):
    released, sweep = RELEASED_DIRECTORY / "0.2.0", tmp_path / "sweep"
    grid = f"data.path={released}/shards model.resolution=48x32 model.width=2 model.conditional=true"
    grid = [
        *grid.split(),
        "train.batch_size=8",
        "train.steps=7",
        "train.lr=0.003",
        "eval.every=0",
        "seed=0,1",
    ]
    (preset := tmp_path / "wbgan32.yaml").write_text("extends: baselines/shallow32")
    shutil.copytree(released / "wbgan", expand_grid(str(preset), grid, sweep)[0].directory)
    with pytest.raises(UserError, match=r"Release 0\.2\.0 began .* model\.arch=wbgan.* wbgan32\.yaml"):
        run_sweep("wbgan32", grid, sweep, None, True, None)
    run_sweep(str(preset), grid, sweep, None, True, None)


def test_renamed_shards_reuse_run_directories_with_the_same_fingerprint(shards, tmp_path):
    def list_names(*data_names):
        paths = ",".join(str(tmp_path / name) for name in data_names)
        trials = expand_grid(str(source / "config.yaml"), [f"data.path={paths}", "seed=0-2"], sweep)
        return [trial.directory.name.removeprefix("config_") for trial in trials]

    source, sweep = RELEASED_DIRECTORY / "dcgan", tmp_path / "out"
    (tmp_path / "cats").symlink_to(RELEASED_DIRECTORY / "shards")
    (tmp_path / "renamed").symlink_to(RELEASED_DIRECTORY / "shards")
    (tmp_path / "other").symlink_to(shards)
    run = shutil.copytree(source, sweep / "config_cats_seed0")
    (run / "starts.jsonl").unlink(missing_ok=True)
    write_starts(run, (0, "data.path=/removed/cats"))
    for name in ("config_cats_seed1", "config_renamed_seed0"):  # queued, and never started
        (sweep / name).mkdir()
    assert list_names("renamed") == ["cats_seed0", "cats_seed1", "renamed_seed2"]
    assert list_names("other") == ["other_seed0", "other_seed1", "other_seed2"]
    assert list_names("cats", "renamed")[:2] == ["cats_seed0", "renamed_seed0"]


@pytest.mark.parametrize("change", [None, "truncated shard", "other index"])
def test_copied_project_prefers_its_own_shards_if_they_are_identical(shards, tmp_path, change):
    original, copy = tmp_path / "original", tmp_path / "copy"
    run = write_run(original / "runs/a", f"data.path={shutil.copytree(shards, original / 'shards')}")
    start = {"working_folder": str(original), "config": {"run.dir": "runs/a"}}
    (run / "starts.jsonl").write_text(json.dumps(start))
    shutil.copytree(original, copy)
    if change == "truncated shard":
        next(copy.glob("shards/*.tar")).write_bytes(b"")
    elif change == "other index":
        index_path = next(copy.glob("shards/*.json"))
        index_path.write_bytes(index_path.read_bytes()[::-1])
    assert load_config(str(copy / "runs/a")).data.path == str((original if change else copy) / "shards")
