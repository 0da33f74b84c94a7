import http.server
import json
import shutil
import threading
from functools import partial

import numpy as np
import pytest
from commands import evaluate_as_json, invoke_cli, run_wbgan, train_in_process
from digits import DIGITS
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from wbgan_dist.checkpoint.records import read_evaluations
from wbgan_dist.config.presets import load_config
from wbgan_dist.data.dataset import open_dataset
from wbgan_dist.evaluation.features import compute_critic_gap
from wbgan_dist.system.errors import UserError
from wbgan_dist.training.preflight import open_held_out_dataset
from wbgan_dist.workflows.sweep import SINGLE_PROCESS

TINY_ARGUMENTS = (
    "demo",
    "data.path=shards",
    "model.width=2",
    "train.steps=2",
    "eval.every=2",
    "eval.samples=40",
)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("held-out")
    for index, digit in enumerate(DIGITS[:110]):
        (class_directory := data_directory / "images" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(digit).resize((32, 32)).save(class_directory / f"{index}.png")
    invoke_cli(
        "shard",
        data_directory / "images",
        data_directory / "shards",
        "--size=32",
        "--labels=folders",
        "--holdout=40",
    )
    return data_directory


@pytest.fixture(autouse=True)
def change_to_data_directory(data_directory, monkeypatch):
    monkeypatch.chdir(data_directory)


@pytest.fixture(scope="module")
def training_stderr(data_directory):
    return run_wbgan(
        "train", *TINY_ARGUMENTS, "run.dir=run", "data.validation=shards/holdout", cwd=data_directory
    ).stderr


def test_fid_and_validation_fid_match_eval_command(data_directory, training_stderr):
    record = read_evaluations(data_directory / "run")[-1]
    for key, real in {"fid": "shards", "validation_fid": "shards/holdout"}.items():
        (result,) = evaluate_as_json("run", "--real", real, "--extractor=pixels", "--samples=40")
        assert record[key] == pytest.approx(result["fid"], rel=1e-5)
    assert (record["real_samples"], record["validation_samples"]) == (70, 40)
    assert f"{record['validation_fid']:.4g} ema  critic's gap {record['critic_gap']:.2f}" in training_stderr
    events = EventAccumulator(str(next(data_directory.glob("run/**/events.*")).parent)).Reload()
    for tag, key in {"critic_gap": "critic_gap", "fid-pixels/ema": "validation_fid"}.items():
        assert events.Scalars(f"validation/{tag}")[-1].value == pytest.approx(record[key])


def test_critic_gap_is_scale_invariant():
    datasets = [open_dataset(path, 32) for path in ("shards", "shards/holdout")]
    training_scores, held_out_scores = (
        images.read(np.arange(len(images)))[0].mean(axis=(1, 2, 3)) for images in datasets
    )
    expected = (training_scores.mean() - held_out_scores.mean()) / np.sqrt(
        (training_scores.var(ddof=1) + held_out_scores.var(ddof=1)) / 2
    )

    def compute_gap(scale):
        return compute_critic_gap(
            lambda x, _: scale * x.double().mean((1, 2, 3)) + 7, *datasets, SINGLE_PROCESS, lambda _: None
        )

    assert [compute_gap(1e-3), compute_gap(1e3), compute_gap(0)] == pytest.approx([expected, expected, 0])


def test_two_processes_with_url_match_one_and_store_no_credentials(data_directory, training_stderr):
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=data_directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://me:hush-hush@127.0.0.1:{server.server_port}/shards/holdout?token=hush-hush"
        result = run_wbgan("train", *TINY_ARGUMENTS, "run.dir=two", f"data.validation={url}", processes=2)
        server.shutdown()
    for expected, actual in zip(
        read_evaluations(data_directory / "run"), read_evaluations(data_directory / "two"), strict=True
    ):
        for key in ("critic_gap", "validation_fid"):
            assert actual[key] == pytest.approx(expected[key], rel=1e-3, abs=1e-3)
    files = [path.read_bytes() for path in data_directory.glob("two/**/*") if path.is_file()]
    assert not any(b"hush" in text for text in [*files, result.stdout.encode(), result.stderr.encode()])


@pytest.mark.parametrize(
    ("overrides", "is_removed", "expected_path"),
    [([], False, "holdout"), (["data.validation=null"], False, None), ([], True, None)],
)
def test_resume_keeps_omitted_validation_path_or_warns(
    data_directory, tmp_path, monkeypatch, capsys, overrides, is_removed, expected_path
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(data_directory / "shards/holdout", "holdout")
    arguments = *TINY_ARGUMENTS, f"data.path={data_directory}/shards", "run.dir=run", "log.trackers="
    train_in_process(*arguments, "data.validation=holdout")
    if is_removed:
        shutil.rmtree("holdout")
    train_in_process(*arguments, "train.steps=4", *overrides)
    assert load_config("run").data.validation == expected_path
    assert ("critic_gap" in read_evaluations(tmp_path / "run")[-1]) == bool(expected_path)
    assert ("Set data.validation again" in capsys.readouterr().err) == is_removed


def test_finished_run_suggests_a_greater_length(training_stderr, capsys):
    train_in_process("run")
    assert "`wbgan train run train.steps=4`" in capsys.readouterr().err
    assert "To extend" not in training_stderr


def test_relative_validation_path_resolves_from_another_directory(
    data_directory, training_stderr, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    assert load_config(str(data_directory / "run")).data.validation == str(data_directory / "shards/holdout")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (None, "that the run trains on"),
        ("--size=16", "images of 32 px are needed"),
        ("--size=32 --crop=pad", "has the crop `pad`"),
        ("--size=32 --background=black", "has the background #000000"),
        ("--size=32 --resample=nearest", "has the resample nearest"),
        ("--size=32", "other classes"),
    ],
)
def test_incompatible_validation_shards_are_rejected(tmp_path, options, message):
    if options:
        invoke_cli("shard", "images/a", tmp_path / "other", *options.split())
    settings = [f"data.validation={tmp_path / 'other' if options else 'shards/*.tar'}"]
    config = load_config("demo", [*settings, f"model.conditional={'classes' in message}"])
    with pytest.raises(UserError, match=message):
        open_held_out_dataset(config, open_dataset("shards", 32), SINGLE_PROCESS)


def test_changed_training_data_is_reported_before_validation_mismatch(training_stderr, tmp_path):
    invoke_cli("shard", "images", tmp_path / "other", "--size=32", "--crop=pad")
    with pytest.raises(UserError, match=r"run\.init_from="):
        train_in_process("run", f"data.path={tmp_path / 'other'}")


def test_report_includes_held_out_metrics_and_neighbours(data_directory, training_stderr, tmp_path):
    for name in ("shards", "shards/holdout"):
        arguments = "run", "--real", name, "--out", tmp_path / f"{name}.png", "--extractor=pixels", "--json"
        result = json.loads(
            invoke_cli("neighbours", *arguments, "--samples", len(name), "--step", 2 * (name == "shards"))
        )
    assert (result["copied"], result["step"], result["seeds"]) == (0, 0, [])
    invoke_cli("report", "run", "--out", tmp_path / "report")
    page, record = (tmp_path / "report/index.html").read_text(), read_evaluations(data_directory / "run")[-1]
    assert (
        f"{record['critic_gap']:.2f} at step 2" in page and f"{record['validation_fid']:.4g} (pixels" in page
    )
    assert "0.0% of 6 at step 2" in page  # the result against the run's own shards
    assert all((tmp_path / "report" / name).exists() for name in ("held-out.png", "neighbours-1.png"))


def test_resharded_training_images_are_rejected_as_validation(data_directory, tmp_path):
    invoke_cli("shard", data_directory / "images" / "a", tmp_path / "again", "--size=32")
    config = load_config("demo", [f"data.validation={tmp_path}/again"])
    with pytest.raises(UserError, match="has images that the run trains on"):
        open_held_out_dataset(config, open_dataset("shards", 32), SINGLE_PROCESS)
