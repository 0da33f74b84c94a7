"""Test the built wheel in a clean virtual environment."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from wbgan_dist.checkpoint.records import is_evaluation, read_metrics
from wbgan_dist.config.presets import list_presets

ROOT = Path(__file__).parents[1]
DEMO_STEP_COUNT = 300


@pytest.fixture(scope="module")
def run_installed(tmp_path_factory):
    """Run commands in a virtualenv with the wheel and this one's dependencies, but not the checkout."""
    directory = tmp_path_factory.mktemp("release")
    shutil.copytree(
        ROOT,
        directory / "source",
        ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "runs", "shards"),
    )
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory / "env"], check=True)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", directory, directory / "source"], check=True)
    subprocess.run(
        [*pip, "--python", directory / "env", "install", "--no-deps", *directory.glob("*.whl")], check=True
    )
    shutil.rmtree(directory / "source")
    (packages,) = directory.glob("env/lib/*/site-packages")
    assert {path.name.partition("-")[0] for path in packages.iterdir()} == {"wbgan_dist"}
    (preset_path,) = packages.rglob("digits.yaml")  # `wbgan demo` has no option for its length
    preset_path.write_text(re.sub(r"steps: \d+", f"steps: {DEMO_STEP_COUNT}", preset_path.read_text()))
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))

    def run_command(*arguments, program="wbgan", cwd=directory):
        command = [directory / "env/bin" / program, *arguments]
        return subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, text=True, check=True).stdout

    return run_command


def test_wheel_includes_presets_and_launch_files(run_installed):
    assert [line.split()[0] for line in run_installed("presets").splitlines()] == list(list_presets())
    for file in (ROOT / "launch").glob("[!_]*.*"):
        assert run_installed("launcher", file.name) == file.read_text()


def test_commands_work_when_run_from_the_clone(run_installed):
    for arguments in (["presets"], ["launcher"]):
        assert run_installed("-m", "wbgan_dist", *arguments, program="python", cwd=ROOT) == run_installed(
            *arguments
        )


def test_installed_demo_reduces_fid_and_produces_report(run_installed, tmp_path):
    run_installed("demo", "--out", tmp_path / "run")
    first, *_, last = (line for line in read_metrics(tmp_path / "run") if is_evaluation(line))
    assert last["step"] == DEMO_STEP_COUNT
    assert last["fid"] < first["fid"] / 20
    run_installed("report", tmp_path / "run", "--out", tmp_path / "report")
    assert "pixels" in (tmp_path / "report/index.html").read_text()
