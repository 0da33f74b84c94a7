import http.server
import json
import shutil
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
from commands import evaluate_as_json, invoke_cli, require_shared_path, run_wbgan
from digits import DIGITS
from PIL import Image

import wbgan_dist
from wbgan_dist.evaluation.extractors import warn_if_slow_on_cpu
from wbgan_dist.system.errors import UserError

REAL, FAKE = DIGITS[:203], DIGITS[900:1001]
PIXEL_EXTRACTOR = "--extractor", "pixels"


def compute_scipy_fid(real, fake):
    x, y = (digits.reshape(-1, 64).repeat(3, axis=1) / 255 for digits in (real, fake))
    a, b = np.cov(x.T), np.cov(y.T)
    cross = np.sqrt(scipy.linalg.eigvals(a @ b)).real.sum()
    return np.square(x.mean(0) - y.mean(0)).sum() + np.trace(a + b) - 2 * cross


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("images")
    for name, digits in {"real": REAL, "fake": FAKE}.items():
        (data_directory / name).mkdir()
        for index, digit in enumerate(digits):
            Image.fromarray(digit.repeat(4, axis=0).repeat(4, axis=1)).save(
                data_directory / name / f"{index:04}.png"
            )
    invoke_cli("shard", data_directory / "real", data_directory / "shards", "--size", 32)
    return data_directory


@pytest.fixture(autouse=True)
def change_to_data_directory(data_directory, monkeypatch):
    monkeypatch.chdir(data_directory)


@pytest.fixture(scope="module")
def trained_run(data_directory):
    settings = "train.steps=2", "eval.every=1", "eval.samples=64", "model.width=2"
    run_wbgan(
        "train",
        "demo",
        f"data.path={data_directory / 'shards'}",
        f"run.dir={data_directory / 'run'}",
        *settings,
    )
    return data_directory / "run"


@pytest.mark.parametrize("real", ["real", "shards"])
def test_fid_matches_scipy(real):
    (result,) = evaluate_as_json("fake", "--real", real, *PIXEL_EXTRACTOR)
    assert result["fid"] == pytest.approx(compute_scipy_fid(REAL, FAKE), rel=1e-4)
    assert (result["samples"], result["real_samples"], result["resolution"]) == (101, 203, 32)


def test_metrics_are_independent_of_file_names(tmp_path):
    results = []
    for step in (1, -1):
        (copy := tmp_path / str(step)).mkdir()
        images = [Image.new("L", (6, 6)), *map(Image.open, sorted(Path("fake").iterdir()))]
        for index, image in enumerate(images[::step]):
            image.save(copy / f"{index:03}.png")
        (result,) = evaluate_as_json(
            copy, "--real", "real", "--samples", 29, "--metrics", "kid,pr", *PIXEL_EXTRACTOR
        )
        results.append(result | {"source": None})
    assert results[0] == results[1] and (results[0]["resolution"], results[0]["samples"]) == (32, 29)


def test_arrays_are_accepted_as_samples_and_reals(tmp_path):
    np.savez(tmp_path / "real.npz", REAL, np.arange(len(REAL)))
    np.save(tmp_path / "fake.npy", FAKE / 127.5 - 1)
    (result,) = evaluate_as_json(
        tmp_path / "fake.npy", "--real", tmp_path / "real.npz", "--range=-1,1", *PIXEL_EXTRACTOR
    )
    assert result["fid"] == pytest.approx(compute_scipy_fid(REAL, FAKE), rel=1e-4)
    np.save(tmp_path / "dark.npy", FAKE.astype(np.uint16))
    with pytest.raises(UserError, match="nearly black"):
        invoke_cli("eval", tmp_path / "dark.npy", "--real", "real", *PIXEL_EXTRACTOR)


def test_mismatched_levels_log_warning(tmp_path, capsys):
    np.save(tmp_path / "fake.npy", FAKE / 255)
    wbgan_dist.evaluate(tmp_path / "fake.npy", "real", extractor="pixels", levels=(0, 255))
    assert "101 of 101 images" in capsys.readouterr().err


def test_slow_extractor_on_cpu_logs_warning(capsys):
    warn_if_slow_on_cpu.cache_clear()
    with pytest.raises(UserError, match="no weights file"):
        wbgan_dist.evaluate("fake", "real", weights="missing.safetensors")
    assert "For a quick check, pass --extractor" in capsys.readouterr().err


@pytest.fixture(scope="module")
def celeba_directory(data_directory):
    (data_directory / "celeba").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (64, 6, 6, 3), np.uint8)):
        Image.fromarray(pixels).resize((178, 218)).save(data_directory / f"celeba/{index}.jpg")
    return data_directory / "celeba"


@pytest.mark.parametrize("options", ["--size 32 --crop celeba", "--size 32x16 --channels 1 --crop pad"])
def test_shards_have_zero_fid_to_their_source(celeba_directory, tmp_path, options):
    invoke_cli("shard", celeba_directory, shards := tmp_path / "shards", *options.split())
    invoke_cli(
        "stats", celeba_directory, statistics := tmp_path / "real.npz", *options.split(), *PIXEL_EXTRACTOR
    )
    for source, real in (shards, celeba_directory), (celeba_directory, shards), (shards, statistics):
        (result,) = evaluate_as_json(source, "--real", real, *options.split()[:2], *PIXEL_EXTRACTOR)
        assert result["fid"] < 1e-6 and result["crop"] == options.split()[-1]


def test_reals_are_preprocessed_like_training_data(celeba_directory, tmp_path):
    invoke_cli(
        "shard",
        celeba_directory,
        shards := tmp_path / "shards",
        "--size=48",
        "--crop=celeba",
        "--encoding=jpeg",
    )
    settings = "train.steps=1", "train.batch_size=8", "eval.every=0", "model.width=2", "log.trackers="
    run_wbgan("train", "demo", f"data.path={shards}", f"run.dir={tmp_path / 'run'}", *settings)

    def compute_fid(source, real, *options):
        return evaluate_as_json(
            tmp_path / source, "--real", real, "--samples", 8, *PIXEL_EXTRACTOR, *options
        )[0]["fid"]

    expected = compute_fid("run", shards)
    shutil.rmtree(shards)
    invoke_cli("export", tmp_path / "run", tmp_path / "export.safetensors")
    for source in "run", "export.safetensors":
        assert compute_fid(source, celeba_directory) == pytest.approx(expected, rel=1e-6)
    assert compute_fid("run", celeba_directory, "--crop=center") != pytest.approx(expected, rel=1e-3)
    invoke_cli("stats", celeba_directory, tmp_path / "center.npz", "--size=32", *PIXEL_EXTRACTOR)
    for real in "shards", tmp_path / "center.npz":
        with pytest.raises(UserError, match="has the crop `center`, not `celeba`"):
            compute_fid("run", real)
    assert compute_fid("run", "shards", "--crop=center") > 0
    invoke_cli(
        "stats",
        celeba_directory,
        tmp_path / "black.npz",
        "--size=32",
        "--crop=celeba",
        "--background=black",
        *PIXEL_EXTRACTOR,
    )
    with pytest.raises(UserError, match="was made with --background '#000000'"):
        compute_fid("run", tmp_path / "black.npz")


def test_output_contains_no_url_credentials(data_directory):
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=data_directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        make_url = f"http://me:hunter2@127.0.0.1:{server.server_port}/{{}}?token=hunter2".format
        outputs = [
            invoke_cli("eval", make_url("shards"), "--real", make_url("shards"), *PIXEL_EXTRACTOR, *options)
            for options in ([], ["--json"])
        ]
        for arguments in (
            [make_url("shards"), "--real", "real", "--samples", 999],
            [make_url("shards"), "--real", make_url("shards"), "--crop", "pad"],
            [make_url("generator.safetensors"), "--real", "real"],
            [make_url("missing.tar"), "--real", "real"],
            ["fake", "--real", make_url("real.npz")],
            ["fake", "--real", make_url("generator.pt2")],
        ):
            with pytest.raises(UserError) as raised:
                invoke_cli("eval", *arguments, *PIXEL_EXTRACTOR)
            outputs.append(str(raised.value))
        server.shutdown()
    assert all("127.0.0.1" in text and "hunter2" not in text for text in outputs)


def test_two_processes_match_one_and_print_once(tmp_path, monkeypatch):
    arguments = "fake", "--real", "shards", *PIXEL_EXTRACTOR, "--metrics", "fid,kid,pr"
    with monkeypatch.context() as patch:
        patch.setenv("WBGAN_CACHE", str(tmp_path))
        two_process_result = run_wbgan("eval", *arguments, "--json", processes=2)
    (actual,), (expected,) = (
        map(json.loads, two_process_result.stdout.splitlines()),
        evaluate_as_json(*arguments),
    )
    for key in "fid", "kid", "kid_std", "precision", "recall":
        assert actual.pop(key) == pytest.approx(expected.pop(key), rel=1e-6)
    assert actual == expected


def test_dataset_has_zero_fid_to_itself():
    cats = require_shared_path("data/afhq_cats_128.zip")
    (result,) = evaluate_as_json(cats, "--real", cats, "--size", 32, *PIXEL_EXTRACTOR)
    assert 0 <= result["fid"] < 1e-6 and result["samples"] == 5153


def test_text_output_includes_protocol():
    text = invoke_cli("eval", "fake", "--real", "shards", *PIXEL_EXTRACTOR)
    assert f"FID {compute_scipy_fid(REAL, FAKE):.5g}" in text
    assert "pixels in fp32, 101 samples against 203 real images of 32 px" in text and "too few" in text


def test_statistics_file_records_protocol_and_is_not_overwritten(tmp_path):
    invoke_cli("stats", "shards", tmp_path / "real.npz", *PIXEL_EXTRACTOR)
    (result,) = evaluate_as_json("fake", "--real", tmp_path / "real.npz")
    assert (
        result["fid"] == pytest.approx(compute_scipy_fid(REAL, FAKE), rel=1e-4)
        and result["extractor"] == "pixels"
    )
    with pytest.raises(UserError, match="has statistics for 32 px"):
        invoke_cli("eval", "fake", "--real", tmp_path / "real.npz", "--size", 16)
    with pytest.raises(UserError, match="already exists"):
        invoke_cli("stats", "fake", tmp_path / "real.npz", *PIXEL_EXTRACTOR)


def test_external_statistics_require_extractor_option(tmp_path):
    np.savez(tmp_path / "external.npz", mu=np.zeros(192), sigma=np.eye(192))
    with pytest.raises(UserError, match="--extractor is required"):
        invoke_cli("eval", "fake", "--real", tmp_path / "external.npz")
    assert "statistics from another tool" in invoke_cli(
        "eval", "fake", "--real", tmp_path / "external.npz", *PIXEL_EXTRACTOR
    )


def test_sample_count_above_image_count_raises():
    with pytest.raises(UserError, match="only 101 images"):
        invoke_cli("eval", "fake", "--real", "shards", "--samples", 102, *PIXEL_EXTRACTOR)


def test_missing_weights_fail_without_fallback_or_traceback(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    result = run_wbgan("eval", "fake", "--real", "shards", fails=True, env=offline)
    assert "wbgan fetch inception-tv" in result.stderr and "Traceback" not in result.stderr
    assert not result.stdout


def test_all_steps_match_evaluations_logged_in_training(trained_run):
    records = map(json.loads, (trained_run / "metrics.jsonl").read_text().splitlines())
    logged = {(record["step"], record["generator"]): record["fid"] for record in records if "fid" in record}
    actual = evaluate_as_json(
        trained_run, "--real", "shards", *PIXEL_EXTRACTOR, "--samples", 64, "--all", "--generator", "both"
    )
    assert {(record["step"], record["generator"]): record["fid"] for record in actual} == pytest.approx(
        logged
    )
    assert {(1, "plain"), (2, "ema")} <= logged.keys()


def test_generator_fid_matches_fid_of_saved_samples(trained_run, tmp_path):
    invoke_cli("sample", trained_run, tmp_path / "samples", "--seeds", "0-39")
    (files,) = evaluate_as_json(tmp_path / "samples", "--real", "shards", *PIXEL_EXTRACTOR)
    (generator,) = evaluate_as_json(trained_run, "--real", "shards", *PIXEL_EXTRACTOR, "--samples", 40)
    assert generator["fid"] == pytest.approx(files["fid"], rel=1e-5)
    assert (generator["step"], generator["generator"]) == (2, "ema")


def test_image_directory_with_checkpoints_subdirectory_is_not_a_run(tmp_path):
    (shutil.copytree("fake", tmp_path / "external") / "checkpoints").mkdir()
    assert evaluate_as_json(tmp_path / "external", "--real", "shards", *PIXEL_EXTRACTOR)[0]["samples"] == 101
