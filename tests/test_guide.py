"""Run the commands of docs/guide.md at a tiny size."""

import io
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from commands import invoke_cli
from PIL import Image

from wbgan_dist import load_critic
from wbgan_dist.checkpoint.records import read_evaluations

GUIDE = (Path(__file__).parents[1] / "docs/guide.md").read_text()
_, FINE_TUNING_GUIDE, CLASSES_GUIDE = GUIDE.split("\n## ")
TINY_ARGUMENTS = {
    "shard": "--size=32",
    "train": "model.resolution=32 model.width=4 train.batch_size=8 train.steps=2 log.trackers= "
    "eval.every=1 eval.samples=16 eval.extractor=pixels",
    "neighbours": "--extractor=pixels --samples=16",
    "eval": "--extractor=pixels --samples=12",
}


def invoke_guide_command(line, feature_critic):
    _, *arguments = shlex.split(line)
    arguments += feature_critic.split() if arguments[0] == "train" else []
    return invoke_cli(*arguments, *TINY_ARGUMENTS.get(arguments[0], "").split())


def find_commands(guide):
    return "".join(re.findall(r"```sh\n(.*?)```", guide, re.S)).replace("\\\n", "").splitlines()


def run_python_block(guide):
    exec(re.search(r"```python\n(.*?)```", guide, re.S)[1], namespace := {})
    return namespace


def write_labelled_parquet(path, classes, row_count):
    """Write random images in the layout of CIFAR-10 on the Hugging Face Hub."""
    rows = []
    for index, pixels in enumerate(np.random.default_rng(row_count).integers(0, 256, (row_count, 32, 32, 3))):
        Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "PNG")
        rows.append({"img": {"bytes": file.getvalue(), "path": None}, "label": index % len(classes)})
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": classes}}}})}
    pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), path)


def test_guide_commands_fine_tune_and_export_a_model(shards, feature_critic, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    invoke_guide_command(f"wbgan train wbgan128 data.path={shards} run.dir=runs/faces", feature_critic)
    Path("portraits").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (550, 4, 4, 3), np.uint8)):
        Image.fromarray(pixels).resize((32, 32)).save(f"portraits/{index}.png")

    lines = find_commands(FINE_TUNING_GUIDE)
    assert re.search(
        r"runs/portraits \(step [12]\): .* are copies",
        "".join(invoke_guide_command(line, feature_critic) for line in lines),
    )

    assert run_python_block(FINE_TUNING_GUIDE)["images"].shape == (8, 3, 32, 32)
    last = read_evaluations(Path("runs/portraits"))[-1]
    assert (last["real_samples"], last["validation_samples"]) == (500, 50)
    before, after = (load_critic(f"runs/{name}").network for name in ("faces", "portraits"))
    # Loading renormalizes the filters, which changes frozen ones by rounding.
    torch.testing.assert_close(before.blocks[1].branch[1].weight, after.blocks[1].branch[1].weight)
    assert not torch.allclose(before.branch[1].weight, after.branch[1].weight, atol=1e-4)
    assert Path("neighbours.png").exists() and "Memorisation" in Path("report/index.html").read_text()
    card = Path("portrait-gan/README.md").read_text()
    assert "fine-tuned" in card and "held-out" in card
    assert "faces" not in card and "portraits" not in card


def test_guide_commands_make_and_score_a_labelled_synthetic_set(feature_critic, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    classes = ["airplane", "bird", "cat"]
    Path("cifar10").mkdir()
    write_labelled_parquet("cifar10/train-00000-of-00001.parquet", classes, 30)
    write_labelled_parquet("cifar10/test-00000-of-00001.parquet", classes, 6)

    guide = CLASSES_GUIDE.replace("train.minutes=15", "").replace("--per-class 5000", "--per-class 4")
    *_, images_output, generator_output = (
        invoke_guide_command(line, feature_critic) for line in find_commands(guide)
    )

    assert list(read_evaluations(Path("runs/cifar"))[-1]["per_class"]) == classes
    assert any(Path("runs/cifar/samples").glob("*.png")) and Path("report/index.html").exists()
    dataset = run_python_block(guide)["dataset"]
    assert dataset.classes == classes and np.bincount(dataset.targets).tolist() == [4, 4, 4]
    assert json.loads(Path("shards/synthetic/index.json").read_text())["classes"] == classes
    assert all(f"'{name}', 4 samples against 10" in images_output for name in classes)
    assert "intra-class FID" in generator_output and "truncation psi 0.7" in generator_output
