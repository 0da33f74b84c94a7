"""Step selection, sampling, and the contents of an export and its model card."""

import errno
import getpass
import json
import re
import shutil
import socket
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from commands import RELEASED_DIRECTORY, invoke_cli, read_image
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from PIL import Image

import wbgan_dist
from wbgan_dist import UserError, load_generator
from wbgan_dist.checkpoint.networks import find_generators
from wbgan_dist.checkpoint.records import FEATURE_LEAKAGE_NOTE, read_evaluations, write_metrics
from wbgan_dist.models.sampler import Sampler
from wbgan_dist.sampling.export import render_model_card

SHARING_DOCS = Path(__file__).parents[2] / "docs/sharing.md"


def extract_python_blocks(text):
    return re.findall(r"```python\n(.*?)```", text, re.S)


@pytest.fixture(scope="module")
def trained_run(shards, tmp_path_factory):
    """A run evaluated at steps 0 to 4. Step 1 has the best FID, and its checkpoint is deleted."""
    settings = {
        "data.path": shards,
        "run.dir": tmp_path_factory.mktemp("private-directory"),
        "model": {"arch": "biggan", "width": 2, "conditional": True},
        "train": {"batch_size": 8, "steps": 4},
        "eval": {"every": 1, "samples": 8},
        "log.trackers": [],
    }
    run = wbgan_dist.train("demo", settings).dir
    records = read_evaluations(run)
    records[1] |= {"fid": 0.0, "samples": 9}  # a different protocol
    records[3] |= {"fid": 0.125, "related": True}
    write_metrics(run, records)
    shutil.rmtree(run / "checkpoints/step-00000001", ignore_errors=True)
    return run


@pytest.fixture(scope="module")
def export_directory(trained_run, tmp_path_factory):
    invoke_cli("export", trained_run, directory := tmp_path_factory.mktemp("export"), "--step=Best")
    return directory


def test_commands_accept_step_number_or_best(trained_run, export_directory, shards, tmp_path):
    assert find_generators(export_directory)[0].step == 1
    scores = invoke_cli(
        "eval", trained_run, "--real", shards, "--extractor=pixels", "--samples=8", "--step=2", "--json"
    )
    assert json.loads(scores)["fid"] == pytest.approx(read_evaluations(trained_run)[5]["fid"], rel=1e-4)
    invoke_cli("sample", trained_run, tmp_path, "--seeds=5", "--step=1")
    actual = torch.from_numpy(np.array(Image.open(tmp_path / "seed-000005.png"))).permute(2, 0, 1)
    assert torch.equal(actual, load_generator(export_directory).images([5])[0])
    assert not torch.equal(actual, load_generator(trained_run).images([5])[0])


def test_missing_step_raises(trained_run, export_directory):
    for step in (7, "newest"):
        with pytest.raises(UserError, match="one of 4, 3, 2, 1, 0"):
            load_generator(trained_run, step=step)
    with pytest.raises(UserError, match="holds only step 1"):
        load_generator(export_directory, step=4)


def test_export_of_pruned_critic_raises(trained_run, tmp_path):
    with pytest.raises(UserError, match=r"keeps only the generator of step 1.*one of 4"):
        invoke_cli("export", trained_run, tmp_path, "--step=1", "--with-critic")


def test_card_is_valid_and_has_metrics_but_no_private_names(trained_run, export_directory, shards):
    card, record = ModelCard.load(export_directory / "README.md"), read_evaluations(trained_run)[3]
    assert card.data.library_name == "wbgan-dist"
    for expected in (
        f"0.125 ({FEATURE_LEAKAGE_NOTE})",
        f'fingerprint: "{record["data_fingerprint"]}"',
        "train.lr: 0.001",
    ):
        assert expected in card.text
    assert read_image(export_directory / re.search(r"!\[.*]\((.*)\)", card.text)[1]).width == 6 * 32
    for private_name in (trained_run.name, shards.parent.name, socket.gethostname(), getpass.getuser()):
        assert not re.search(rf"\b{re.escape(private_name)}\b", card.content)


def test_card_lists_settings_changed_at_resume(trained_run, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    changed = {"train.lr": 0.5, "run.allow_changes": "train.lr", "eval.every": 0, "log.samples_every": 0}
    wbgan_dist.train(run, changed | {"train.steps": 5})
    before, after = (render_model_card(find_generators(run, step=step)[0], 120).decode() for step in (4, 5))
    assert "train.lr: 0.5\n" in after and "Up to step 4, train.lr was 0.001\n" in after
    assert "train.lr: 0.001\n" in before and "Up to step" not in before


def test_card_code_loads_the_export(export_directory, monkeypatch):
    monkeypatch.chdir(export_directory)
    exec("\n".join(extract_python_blocks(Path("README.md").read_text())), namespace := {})
    assert namespace["pixels"].shape == namespace["images"].shape == (8, 3, 32, 32)


def test_class_names_are_escaped_in_card(trained_run):
    names = ["<script>x</script>", "a\n```\n# [b](c)", "{{ 7 * 7 }} | é"]
    stored = replace(find_generators(trained_run)[0], classes=dict.fromkeys(names, 1))
    blocks = MarkdownIt().parse(render_model_card(stored, 120).decode())
    (data,) = (block for block in blocks if "script" in block.content)
    assert data.type == "fence"
    assert list(yaml.safe_load(data.content)["classes"].values()) == names


def test_edited_readme_is_never_overwritten(trained_run, export_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("wbgan_dist.sampling.export._write_program", lambda sampler, path: path.touch())
    readme = Path(shutil.copy(export_directory / "README.md", tmp_path))
    with pytest.raises(UserError, match=r"README\.md exists"):
        invoke_cli("export", trained_run, tmp_path)
    invoke_cli("export", trained_run, tmp_path, "--overwrite")
    assert "generator of step 4" in readme.read_text()
    readme.write_text(edited := readme.read_text().replace("tags:", "license: mit\ntags:"))
    invoke_cli("export", trained_run, tmp_path, "--overwrite", "--step=2")
    assert readme.read_text() == edited
    assert "generator of step 2" in (tmp_path / "MODEL_CARD.md").read_text()


def test_documented_onnx_code_matches_generator(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    invoke_cli("export", run := RELEASED_DIRECTORY / "dcgan", "digits.onnx")
    (code,) = (block for block in extract_python_blocks(SHARING_DOCS.read_text()) if "onnx" in block)
    exec(code, namespace := {})
    z, images = (torch.from_numpy(namespace[name]) for name in ("z", "images"))
    torch.testing.assert_close(images, load_generator(run)(z), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:# The axis name. batch will not be used")  # both inputs share that axis
def test_torch_onnx_export_accepts_generator(tmp_path):
    """Release 0.2.0 documented this call."""
    import onnxruntime

    generator, path = load_generator(RELEASED_DIRECTORY / "0.2.0/export"), tmp_path / "digits.onnx"
    z, labels = inputs = generator.inputs(range(2))
    torch.onnx.export(generator, inputs, path, dynamic_shapes=[{0: "batch"}] * 2, external_data=False)
    (images,) = onnxruntime.InferenceSession(path).run(None, {"z": z.numpy(), "labels": labels.numpy()})
    torch.testing.assert_close(torch.from_numpy(images), generator(z, labels), atol=1e-4, rtol=0)


def test_standing_statistics_are_cached_per_weights(trained_run, tmp_path, monkeypatch):
    monkeypatch.setenv("WBGAN_CACHE", str(tmp_path))
    calls, calibrate = [], Sampler.calibrate
    monkeypatch.setattr(
        Sampler, "calibrate", lambda *arguments: calls.append(arguments) or calibrate(*arguments)
    )
    first, second = (load_generator(trained_run).state_dict() for _ in range(2))
    (cached,) = tmp_path.glob("calibration/*")
    cached.write_bytes(cached.read_bytes()[:-4] + b"junk")
    for actual in second, load_generator(trained_run).state_dict():
        torch.testing.assert_close(actual, first, rtol=0, atol=0)
    load_generator(trained_run / "checkpoints/step-00000003")
    assert len(calls) == 3  # the first load, the corrupt cache entry, and the other weights


@pytest.mark.parametrize("command", ["export", "sample"])
def test_output_inside_checkpoint_is_rejected(trained_run, command):
    output_directory = trained_run / "checkpoints/step-00000004/nested"
    with pytest.raises(UserError, match=r"must be outside .*step-00000004"):
        invoke_cli(command, trained_run, output_directory / "output")
    assert not output_directory.exists()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_export_to_full_disk_raises_os_error(export_directory, tmp_path, monkeypatch):
    """The command line prints an OSError without a traceback."""
    (full_file := tmp_path / "full").symlink_to("/dev/full")
    monkeypatch.setattr("wbgan_dist.sampling.export.write_atomically", lambda _: nullcontext(full_file))
    with pytest.raises(OSError) as raised:
        invoke_cli("export", export_directory, tmp_path / "generator.pt2")
    assert raised.value.errno == errno.ENOSPC
