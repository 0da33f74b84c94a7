"""The argument types of `wbgan_dist.train` and `wbgan_dist.evaluate`."""

import numpy as np
import pytest
import torch
from commands import invoke_cli

import wbgan_dist
from wbgan_dist import UserError


@pytest.fixture(scope="module")
def run(shards, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "a run"
    settings = f"data.path={shards} 'run.dir={directory}' model.width=2 train.steps=1 eval.every=0"
    return wbgan_dist.train("demo", settings)


def test_train_takes_settings_as_a_string_or_a_sequence(run):
    assert (run.dir.name, run.step) == ("a run", 1)
    assert wbgan_dist.train(run, ("train.steps=2",)).step == 2


def test_evaluate_converts_equivalent_arguments(tmp_path):
    values = np.random.default_rng(0).random((2, 9, 8, 8, 4))
    for name, array in zip(("fake.npy", "real.npy"), values, strict=True):
        np.save(tmp_path / name, array)
    paths = tmp_path / "fake.npy", tmp_path / "real.npy"
    options = {"metrics": "fid,kid", "samples": 8, "channels": 3, "levels": "0,1", "background": "#010203"}
    expected = wbgan_dist.evaluate(*map(str, paths), extractor="pixels", **options)
    options = {"metrics": {"kid"}, "samples": np.int64(8), "channels": "3", "levels": [0, 1]}
    assert wbgan_dist.evaluate(*paths, extractor="pixels", background=[1, 2, 3], **options) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": ["a.png", "b.png"]}, r"source must be str \| os.PathLike\[str\], got list"),
        ({"real": torch.zeros(2, 3, 8, 8)}, "real must be str .* got Tensor"),
        ({"extractor": torch.nn.Identity()}, "extractor must be str.* got Identity"),
        ({"samples": 2.5}, "samples must be int"),
        ({"size": (32, 32)}, r"size must be int \| str"),
        ({"generator": "both"}, "'ema', 'plain'"),
        ({"levels": (1, 0)}, "LOW < HIGH"),
        ({"truncation_psi": 0.5}, "requires a generator"),
        ({"truncation_psi": float("nan")}, "truncation.psi"),
    ],
)
def test_evaluate_names_the_invalid_argument(arguments, message, shards):
    with pytest.raises(UserError, match=message):
        wbgan_dist.evaluate(**{"source": shards, "real": shards} | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([{"train.steps": 1}], "preset must be str"),
        (["demo", 5], "settings must be Mapping"),
        (["demo", "run.dir='a"], "No closing quotation"),
    ],
)
def test_train_names_the_invalid_argument(arguments, message):
    with pytest.raises(UserError, match=message):
        wbgan_dist.train(*arguments)


def test_truncation_psi_scores_the_truncated_samples_and_enters_the_protocol(run, shards, tmp_path):
    images = wbgan_dist.load_generator(run).images(range(16), truncation_psi=0.5)
    np.save(tmp_path / "samples.npy", images.permute(0, 2, 3, 1).numpy())
    expected = wbgan_dist.evaluate(tmp_path / "samples.npy", shards, extractor="pixels")
    plain, truncated = (
        wbgan_dist.evaluate(run, shards, extractor="pixels", samples=16, truncation_psi=psi)
        for psi in (1, 0.5)
    )
    assert truncated["fid"] == pytest.approx(expected["fid"], rel=1e-7) != plain["fid"]
    assert truncated["protocol"] == expected["protocol"] | {"truncation_psi": 0.5}
    assert plain["protocol"] == expected["protocol"]
    options = "--extractor=pixels", "--samples=16", "--truncation-psi=0"
    assert "16 samples at truncation psi 0 " in invoke_cli("eval", run.dir, "--real", shards, *options)
