"""Suggestions for misspelt names, and the errors that the CLI reports without a traceback."""

import os
import sys

import numpy as np
import pytest
import torch
from commands import invoke_cli, run_wbgan

from wbgan_dist import cli
from wbgan_dist.system.errors import UserError, suggest_name

CLASS_NAMES = [f"Species_{index:05d}" for index in range(20_000)]


def test_suggest_name_returns_closest_match_or_truncated_list():
    assert suggest_name("specis_17352", CLASS_NAMES) == "Did you mean Species_17352?"
    assert suggest_name("cat", ["CAT", "bat"]) == "Did you mean CAT?"
    assert suggest_name("zebra", ["cat", "dog"]) == "Choose from cat, dog."
    message = suggest_name("zebra", CLASS_NAMES)
    assert len(message) < 250 and "Species_00000, " in message and "20,000 in all" in message


def raise_gpu_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB. If reserved but unallocated")


@pytest.fixture
def run_main(monkeypatch):
    """Run `cli.main` with `command` in place of the Typer app."""

    def run(command):
        monkeypatch.setattr(os, "environ", dict(os.environ))
        monkeypatch.setattr(cli, "app", lambda *_, **__: command())
        cli.main()

    return run


@pytest.mark.parametrize(
    ("command", "memory_type"),
    [
        (lambda: bytearray(2**60), "host"),
        (lambda: np.empty(2**60, np.uint8), "host"),
        (lambda: torch.empty(2**60, dtype=torch.uint8), "host"),
        (raise_gpu_out_of_memory, "GPU"),
    ],
)
def test_out_of_memory_is_reported_in_one_line(run_main, capsys, command, memory_type):
    with pytest.raises(SystemExit, match="1"):
        run_main(command)
    [message] = capsys.readouterr().err.splitlines()
    assert message.startswith(f"Error: The {memory_type} ran out of memory.")


def test_internal_error_keeps_its_traceback(run_main):
    with pytest.raises(RuntimeError, match="size"):
        run_main(lambda: torch.ones(2) + torch.ones(3))


@pytest.mark.parametrize(
    "command_line",
    [
        "sample URL out.png",
        "status URL",
        "sample run URL",
        "export run URL",
        "demo --out URL",
        "report run --out URL",
        "sweep demo --out URL",
        "train URL.yaml",
    ],
)
def test_url_as_local_path_is_rejected_and_redacted(monkeypatch, capsys, command_line):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(
        "sys.argv", ["wbgan", *command_line.replace("URL", "https://me:hunter2@host/x").split()]
    )
    with pytest.raises(SystemExit):
        cli.main()
    stderr = capsys.readouterr().err
    assert (
        "hunter2" not in stderr
        and ("There is no" if "URL" in command_line.split()[1] else "not a URL") in stderr
    )


def test_demo_without_scikit_learn_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    with pytest.raises(UserError, match=r"extra `demo`.*pip install scikit-learn"):
        invoke_cli("demo", "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_unknown_train_option_shows_the_settings_syntax():
    assert "data.path=" in run_wbgan("train", "wbgan32", "--data", "cats", fails=True).stderr
    assert "data.path=" not in run_wbgan("sample", "--data", "cats", fails=True).stderr
