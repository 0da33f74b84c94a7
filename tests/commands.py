"""Run the product as users do."""

import io
import json
import os
import runpy
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest
from PIL import Image
from processes import TIMEOUT_SECONDS, Ranks, find_free_port
from typer.testing import CliRunner

from wbgan_dist.cli import app, main
from wbgan_dist.config.presets import load_config
from wbgan_dist.training.stopping import StopRequest

BIN = Path(sys.executable).parent
SHARED = Path(__file__).resolve().parents[2] / "shared"
RELEASED_DIRECTORY = Path(__file__).with_name("released")


def require_shared_path(name):
    if not (SHARED / name).exists():
        pytest.skip(f"{name} is external data, stored in ../shared and not in the repository")
    return SHARED / name


def read_image(path):
    """`Image.open(path)` keeps the file open until the last frame is decoded."""
    return Image.open(io.BytesIO(Path(path).read_bytes()))


def make_command(*arguments, processes=1, program=("-m", "wbgan_dist")):
    launcher = [sys.executable]
    if processes > 1:
        launcher = [BIN / "accelerate", "launch", "--multi_gpu", "--num_processes", processes]
        launcher += ["--main_process_port", find_free_port()]
    return [str(argument) for argument in (*launcher, *program, *arguments)]


def run_wbgan(*arguments, processes=1, program=None, fails=False, env=None, cwd=None, new_interpreter=False):
    """Run a command in other processes, and assert that its exit code matches `fails`.

    `program` is `[SCRIPT]` or `["-c", CODE]`. The processes are forked, with the libraries already imported.
    `new_interpreter` starts Python, or `accelerate launch`, instead. It is implied by `-c`, and by `env`
    since libraries read variables on import.
    """
    if new_interpreter or env or (program and program[0] == "-c"):
        argv = make_command(*arguments, processes=processes, program=program or ("-m", "wbgan_dist"))
        env = os.environ | (env or {})
        result = subprocess.run(argv, capture_output=True, text=True, timeout=900, env=env, cwd=cwd)
    else:
        result = _run_forked(arguments, processes, program, cwd)
    assert (result.returncode != 0) == fails, result.stdout + result.stderr
    return result


def _run_forked(arguments, processes, program, cwd):
    with (
        tempfile.NamedTemporaryFile("r") as stdout,
        Ranks(
            *arguments,
            program=partial(runpy.run_path, str(*program), run_name="__main__") if program else main,
            processes=processes,
            prepare=cwd and partial(os.chdir, cwd),
            stdout_path=stdout.name,
        ) as ranks,
    ):
        exit_codes = ranks.wait_for_exit_codes()
        assert None not in exit_codes, f"Timed out after {TIMEOUT_SECONDS} s: {ranks.output}"
        return subprocess.CompletedProcess(arguments, max(exit_codes, key=abs), stdout.read(), ranks.output)


def invoke_cli(*arguments):
    """Run a command in this process, check that it succeeded, and return its standard output."""
    with StopRequest():  # restores the signal handlers, which `wbgan train` leaves installed
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def evaluate_as_json(*arguments):
    """Return the records that `wbgan eval --json` prints."""
    return [json.loads(line) for line in invoke_cli("eval", *arguments, "--json").splitlines()]


def train_in_process(source, *overrides):
    """Train in this process, and return the final status."""
    from wbgan_dist.training.loop import train  # imports torch

    with StopRequest() as request:
        return train(load_config(str(source), overrides), request)


def train_demo(*settings):
    """Train the `demo` preset in this process. Each of `settings` holds space-separated overrides."""
    return train_in_process("demo", *" ".join(settings).split())
