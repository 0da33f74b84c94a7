"""Suggested commands and --trust for runs with plug-ins."""

import re
import shlex
import sys

import own_variants
import pytest
from commands import invoke_cli, train_demo

import wbgan_dist
from wbgan_dist.system.run_layout import EVALUATIONS_FILE

SETTINGS = "model.width=2 train.batch_size=4 train.steps=1 eval.every=0 log.trackers= log.samples_every=0"


def test_notebook_plugins_get_python_hints(shards, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys.modules["__main__"], "mlp", own_variants.mlp, raising=False)
    for _ in range(2):
        train_demo(SETTINGS, f"data.path={shards} run.dir={tmp_path} model.arch=__main__:mlp")
    sample_call, train_call = re.findall("`(.*?)`", capsys.readouterr().err)[-2:]
    assert eval(sample_call).width > 32
    assert eval(train_call).step == 2

    monkeypatch.undo()
    with pytest.raises(wbgan_dist.UserError, match="notebook or script that defines it"):
        wbgan_dist.load_generator(tmp_path, trust=True)


def test_sweep_requires_trust_before_first_evaluation(shards, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train_demo(SETTINGS, f"data.path={shards} run.dir=sweep/a")
    train_demo(SETTINGS, f"data.path={shards} run.dir=sweep/b model.arch=own_variants:mlp")
    invoke_cli(*shlex.split(re.findall("`wbgan (sample .*?)`", capsys.readouterr().err)[-1]))

    arguments = "eval", "sweep", "--real", shards, "--extractor=pixels", "--samples=8", "--save"
    with pytest.raises(wbgan_dist.UserError, match="--trust"):
        invoke_cli(*arguments)
    assert not list(tmp_path.rglob(EVALUATIONS_FILE))
    invoke_cli(*arguments, "--trust")
    assert len(list(tmp_path.rglob(EVALUATIONS_FILE))) == 2
