"""An edit to a plug-in's code is detected by a resume, a sweep and a report."""

import importlib
import json
import sys
from pathlib import Path

import pytest
import torch
from commands import train_in_process

import wbgan_dist
from wbgan_dist.checkpoint.records import Status, read_starts, read_status, write_status
from wbgan_dist.config.plugin_hashes import compute_plugin_hashes
from wbgan_dist.config.presets import load_config
from wbgan_dist.reporting.runs import group_runs, read_runs
from wbgan_dist.system.errors import UserError
from wbgan_dist.workflows.sweep import expand_grid, run_sweep

SOURCE = """\
import dataclasses, functools, torch, uuid
import edited_terms

TARGET, OPTIONS, KERNEL, CACHE = 1.0, {"power": 2}, torch.ones(1), {}

@dataclasses.dataclass
class Scale:
    factor: float
    run_name: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    log_every: int = 10
    def __call__(self, scores):
        return self.factor * scores

scale = Scale(0.5)

@functools.cache
def get_offset():
    return 0.125

def loss(real, fake, weight=3):
    CACHE["kernel"] = KERNEL
    gap = scale(real - TARGET) ** OPTIONS["power"] + get_offset()
    return weight * (gap + fake**2).mean(), edited_terms.square(fake - 1).mean()

def networks(resolution, width, classes):
    from own_variants import mlp
    return mlp(resolution, width + 0, classes)
"""
TERMS_SOURCE = "def square(scores):\n    return scores.square()\n"
OVERRIDES = "loss.adversarial=edited:loss model.width=2 eval.every=0 log.trackers=[] log.samples_every=0"
ALLOW_CHANGES = "run.allow_changes=[loss.adversarial]"


@pytest.fixture(autouse=True)
def edit_plugin(tmp_path, monkeypatch):
    """Return a function that writes the modules with `old` replaced by `new`, and by default unloads them."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_modules(old="", new="", unload=True):
        assert old in SOURCE + TERMS_SOURCE
        for name, source in {"edited": SOURCE, "edited_terms": TERMS_SOURCE}.items():
            (tmp_path / f"{name}.py").write_text(source.replace(old, new))
            if unload:
                sys.modules.pop(name, None)
        importlib.invalidate_caches()

    write_modules()
    return write_modules


@pytest.fixture
def overrides(shards):
    return [f"data.path={shards}", *OVERRIDES.split()]


def compute_hash():
    return compute_plugin_hashes(load_config("demo", ["loss.adversarial=edited:loss"])).get("edited:loss")


def count_runs_by_label(directory):
    return {group.label: len(group.runs) for group in group_runs(read_runs([directory]))}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("gap + fake", "gap - fake"),
        ("= 1.0", "= 0.25"),
        ('"power": 2', '"power": 4'),
        ("torch.ones", "torch.zeros"),
        ("Scale(0.5)", "Scale(2)"),
        ("factor * scores", "factor + scores"),
        ("0.125", "0.5"),
        ("weight=3", "weight=4"),
        ("scores.square()", "scores.abs()"),
    ],
)
def test_hash_changes_with_code_that_plugin_refers_to(edit_plugin, old, new):
    original = compute_hash()
    edit_plugin(old, new)
    assert compute_hash() not in (original, None)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("def loss", "# A comment.\n\ndef loss"),
        ("weight=3):", 'weight = 3,\n):\n    """A docstring."""'),
        ('CACHE["kernel"] = KERNEL', "CACHE['kernel'] = (\n KERNEL)"),
        ("def loss", "def mean(): ...\ndef gap(): ...\nUNUSED = 1\ndef loss"),
        ("log_every: int = 10", "log_every: int = 20"),
        ("def square", "def mean(): ...\ndef square"),
        ("    factor: float", '    "A docstring."\n    factor: float'),
    ],
)
def test_hash_ignores_comments_formatting_and_unrelated_code(edit_plugin, old, new):
    original = compute_hash()
    edit_plugin(old, new)
    assert original and compute_hash() == original


def test_session_hashes_imported_code_until_reload(edit_plugin, capsys):
    original = compute_hash()
    sys.modules["edited"].loss(torch.ones(2), torch.ones(2))  # fills CACHE
    assert not capsys.readouterr().err
    edit_plugin("gap + fake", "gap - 2 * fake", unload=False)
    assert compute_hash() == original and "importlib.reload" in capsys.readouterr().err
    importlib.reload(sys.modules["edited"])
    assert compute_hash() not in (original, None) and not capsys.readouterr().err


def test_source_edited_before_first_hash_is_not_recorded(edit_plugin, capsys):
    importlib.import_module("edited")
    edit_plugin("gap + fake", "gap - 2 * fake", unload=False)
    assert compute_hash() is None and "importlib.reload" in capsys.readouterr().err


def test_resume_with_edited_code_requires_allow_changes_once(edit_plugin, overrides, tmp_path):
    run, original = tmp_path / "run", compute_hash()
    train_in_process("demo", *overrides, f"run.dir={run}", "train.steps=1")
    edit_plugin("def loss", "# A comment.\ndef loss")
    train_in_process(run, "train.steps=2")
    edit_plugin("= 1.0", "= 0.25")
    write_status(run, Status(state="diverged", step=3))  # which the same code would repeat
    with pytest.raises(UserError, match=f"edited:loss was {original} and is now {compute_hash()}"):
        train_in_process(run, "train.steps=3")
    train_in_process(run, "train.steps=3", ALLOW_CHANGES)
    assert train_in_process(run, "train.steps=4").step == 4
    assert list(count_runs_by_label(run)) == [
        f"adversarial=edited:loss#{original}→edited:loss#{compute_hash()}@2"
    ]


def test_run_without_recorded_hash_resumes_and_is_not_labelled_as_changed(overrides, tmp_path):
    run = tmp_path / "run"
    train_in_process("demo", *overrides, f"run.dir={run}", "train.steps=1")
    (start,) = read_starts(run)
    del start["plugin_hashes"]
    (run / "starts.jsonl").write_text(json.dumps(start) + "\n")
    assert train_in_process(run, "train.steps=2").step == 2
    assert group_runs(read_runs([run]))[0].settings["loss.adversarial"] == "edited:loss"


def test_sweep_and_report_separate_versions(edit_plugin, overrides, tmp_path, capsys):
    grid, sweep, original = [*overrides, "train.steps=1", "seed=0-1"], tmp_path / "sweep", compute_hash()
    first, second = expand_grid("demo", grid, sweep)
    train_in_process(*first.arguments)
    train_in_process(*first.arguments, "loss.adversarial=hinge", f"run.dir={tmp_path}/hinge")
    assert count_runs_by_label(tmp_path) == {"adversarial=edited:loss": 1, "adversarial=hinge": 1}

    edit_plugin("= 1.0", "= 0.25")
    with pytest.raises(UserError, match=r"trained with other code.*another --out"):
        run_sweep("demo", grid, sweep, None, False, None)
    run_sweep("demo", [*grid, ALLOW_CHANGES], sweep, None, True, None)
    assert "It is not trained again" in capsys.readouterr().err
    train_in_process(*second.arguments)
    assert count_runs_by_label(sweep) == {
        f"adversarial=edited:loss#{digest}": 1 for digest in (original, compute_hash())
    }


def test_dry_run_rejects_runs_that_training_would_reject(edit_plugin, overrides, tmp_path):
    preset, sweep = tmp_path / "mine.yaml", tmp_path / "sweep"
    preset.write_text("extends: demo")
    (trial,) = expand_grid(str(preset), [*overrides, "train.steps=1"], sweep)
    train_in_process(*trial.arguments)
    arguments = str(preset), [*overrides, "train.steps=2"], sweep, None, True, None
    run_sweep(*arguments)
    edit_plugin("= 1.0", "= 0.25")
    with pytest.raises(UserError, match="trained with other code"):
        run_sweep(*arguments)
    preset.write_text("extends: demo\ntrain: {lr: 0.5}")
    with pytest.raises(UserError, match=r"holds another experiment: train\.lr"):
        run_sweep(*arguments)
    assert read_status(trial.directory).step == 1


def test_edited_architecture_warns_on_loading_and_is_not_saved_as_a_score(
    edit_plugin, overrides, shards, tmp_path, capsys, monkeypatch
):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "training")
    run = tmp_path / "run"
    train_in_process("demo", *overrides, "model.arch=edited:networks", f"run.dir={run}", "train.steps=1")
    options = {"extractor": "pixels", "samples": 8, "trust": True, "save": True}
    wbgan_dist.evaluate(run, shards, **options)
    assert "other code" not in capsys.readouterr().err
    edit_plugin("width + 0", "width - 0")
    wbgan_dist.load_generator(run, trust=True)
    assert "other code for edited:networks" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"other code.*omit --save"):
        wbgan_dist.evaluate(run, shards, **options)


def test_detached_generator_loss_is_rejected(edit_plugin, overrides, tmp_path):
    edit_plugin("fake - 1", "fake.detach() - 1")
    with pytest.raises(UserError, match="no gradient with respect to `fake`"):
        train_in_process("demo", *overrides, f"run.dir={tmp_path}/run")


def test_function_as_setting_suggests_its_name():
    with pytest.raises(UserError, match='Pass "edited:loss"'):
        wbgan_dist.train("demo", {"loss.adversarial": importlib.import_module("edited").loss})
