"""The files of earlier releases still load, and their runs resume with the recorded metrics."""

import json
import shutil

import numpy as np
import pytest
from commands import RELEASED_DIRECTORY, invoke_cli, run_wbgan
from PIL import Image

from wbgan_dist import load_generator
from wbgan_dist.checkpoint.records import read_metrics
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.images import make_grid
from wbgan_dist.workflows.demo import run_demo


def test_0_1_shards_verify():
    result = run_wbgan("verify", RELEASED_DIRECTORY / "shards")
    assert "(2, with 24 images) match" in result.stderr


@pytest.mark.parametrize("name", ["dcgan", "biggan"])
def test_0_1_run_resumes_with_the_recorded_metrics(tmp_path, name):
    shutil.copytree(RELEASED_DIRECTORY, tmp_path, dirs_exist_ok=True)
    run_wbgan("train", f"{name}/config.yaml", "train.steps=5", cwd=tmp_path)
    expected_records = map(json.loads, (RELEASED_DIRECTORY / f"{name}-next.jsonl").read_text().splitlines())
    for actual, expected in zip(read_metrics(tmp_path / name)[3:], expected_records, strict=True):
        del expected["images_per_second"]
        assert {key: actual[key] for key in expected} == pytest.approx(expected, rel=1e-4, abs=1e-4)


def test_demo_rejects_existing_run_and_names_out_option(tmp_path):
    run = shutil.copytree(RELEASED_DIRECTORY / "dcgan", tmp_path / "run")
    with pytest.raises(UserError, match="Choose another --out"):
        run_demo(run)
    assert not (run / "shards").exists()


def test_0_1_export_generates_the_recorded_images():
    actual = make_grid(
        load_generator(RELEASED_DIRECTORY / "export").images(range(4)).permute(0, 2, 3, 1).numpy()
    )
    assert (
        np.abs(np.array(actual, int) - np.array(Image.open(RELEASED_DIRECTORY / "export-seeds.png"))).max()
        <= 1
    )


@pytest.fixture
def release_0_2(tmp_path, monkeypatch):
    """A copy of the files of release 0.2.0, as the working directory."""
    monkeypatch.chdir(shutil.copytree(RELEASED_DIRECTORY / "0.2.0", tmp_path / "release"))
    return tmp_path / "release"


def test_0_2_shards_verify(release_0_2):
    assert "(2, with 24 images) match" in run_wbgan("verify", "shards").stderr


def test_0_2_run_resumes_with_the_recorded_metrics(release_0_2):
    invoke_cli("train", "wbgan", "train.steps=10", "eval.every=0")
    resumed = [record for record in read_metrics(release_0_2 / "wbgan") if record["step"] > 6]
    expected_records = map(json.loads, (release_0_2 / "wbgan-next.jsonl").read_text().splitlines())
    for actual, expected in zip(resumed, expected_records, strict=True):
        del expected["seconds"], expected["images_per_second"]
        for key, value in expected.items():
            assert actual[key] == (None if value is None else pytest.approx(value, rel=1e-3, abs=1e-3)), key


def test_0_2_best_step_has_the_lowest_fid(release_0_2):
    evaluations = [
        record for record in read_metrics(release_0_2 / "wbgan") if record.get("generator") == "ema"
    ]
    best_step = min(evaluations, key=lambda record: record["fid"])["step"]
    output = invoke_cli("eval", "wbgan", "--real=shards", "--extractor=pixels", "--samples=4", "--step=best")
    assert f"(step {best_step}, ema)" in output


def test_0_2_export_generates_the_recorded_images(release_0_2):
    invoke_cli("sample", "export", "actual", "--seeds", "0-3")
    for seed in range(4):
        actual, expected = (
            np.array(Image.open(f"{directory}/seed-{seed:06d}.png"), int) for directory in ("actual", "seeds")
        )
        assert np.abs(actual - expected).max() <= 1


def test_0_2_evaluation_has_the_recorded_fid_protocol_and_fingerprints(release_0_2):
    actual = json.loads(invoke_cli("eval", "seeds", "--real", "images", "--extractor", "pixels", "--json"))
    expected = json.loads((release_0_2 / "eval.json").read_text())
    assert actual["fid"] == pytest.approx(expected.pop("fid"), rel=1e-6)
    del expected["note"]  # a message
    assert {key: actual[key] for key in expected} == expected
