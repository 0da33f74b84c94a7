"""Device selection, with `torch.cuda` mocked for unsupported GPUs and drivers."""

import re
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from wbgan_dist.cli import app
from wbgan_dist.distributed.context import get_distributed_context, select_device_type
from wbgan_dist.system.errors import UserError

OLD_DRIVER_MESSAGE = (
    "The NVIDIA driver on your system is too old (found version {}). Please update your GPU driver"
)
CUDA_13_ARCH_LIST = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"
CUDA_12_ARCH_LIST = "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"
LEGACY_INSTALL = r'"torch==2\.14\.\*" torchvision --index-url \S+/cu126'  # no later release has that build


@pytest.fixture
def mock_cuda(monkeypatch):
    def install_mocks(capabilities=((9, 0),), arch_list=CUDA_13_ARCH_LIST, init_error=None, nvml_count=1):
        def init():
            raise init_error

        monkeypatch.setattr(torch.version, "cuda", "13.0")
        for name, replacement in {
            "is_available": lambda: init_error is None,
            "init": init,
            "_device_count_nvml": lambda: nvml_count,
            "device_count": lambda: len(capabilities),
            "get_device_capability": capabilities.__getitem__,
            "get_device_name": lambda _: "card",
            "get_arch_list": arch_list.split,
        }.items():
            monkeypatch.setattr(torch.cuda, name, replacement)

    return install_mocks


@pytest.mark.parametrize(
    ("hardware", "message"),
    [
        (
            {"init_error": RuntimeError(OLD_DRIVER_MESSAGE.format(12040))},
            rf"for CUDA 12\.4\. .*{LEGACY_INSTALL}",
        ),
        (
            {"init_error": RuntimeError(OLD_DRIVER_MESSAGE.format(11080)), "nvml_count": -1},
            r"11\.8\. Update it to release 580 or later\. To",
        ),
        ({"init_error": RuntimeError("Error 802: system not yet initialized")}, "Error 802"),
        ({"init_error": AssertionError("Torch not compiled with CUDA enabled")}, "without CUDA.*whl/cu132"),
        ({"capabilities": [(7, 0)]}, rf"capability 7\.0.*{LEGACY_INSTALL}"),
        ({"capabilities": [(12, 0)], "arch_list": CUDA_12_ARCH_LIST}, "whl/cu132"),
        ({"capabilities": [(3, 7)]}, "another GPU"),
    ],
)
def test_unusable_gpu_raises_unless_cpu_is_requested(mock_cuda, monkeypatch, hardware, message):
    mock_cuda(**hardware)
    with pytest.raises(UserError, match=message):
        select_device_type()
    monkeypatch.setenv("ACCELERATE_USE_CPU", "True")
    assert select_device_type() == "cpu"


@pytest.mark.parametrize(
    ("hardware", "expected"),
    [
        ({"capabilities": [(8, 9)]}, "cuda"),
        ({"capabilities": [(13, 0)]}, "cuda"),
        ({"capabilities": [(9, 0), (6, 1)]}, "cuda"),  # the old GPU only drives the display
        (
            {"init_error": RuntimeError(OLD_DRIVER_MESSAGE.format(12040)), "nvml_count": 0},
            "cpu",
        ),  # none is visible
        ({"init_error": RuntimeError("Found no NVIDIA driver on your system."), "nvml_count": -1}, "cpu"),
        ({"init_error": AssertionError("Torch not compiled with CUDA enabled"), "nvml_count": -1}, "cpu"),
    ],
)
def test_usable_gpu_selects_cuda_and_no_gpu_selects_cpu(mock_cuda, hardware, expected):
    mock_cuda(**hardware)
    assert select_device_type() == expected


def test_suggested_cuda_13_build_satisfies_torch_requirement(mock_cuda):
    mock_cuda(capabilities=[(12, 0)], arch_list=CUDA_12_ARCH_LIST)
    with pytest.raises(UserError) as raised:
        select_device_type()
    suggested_version = re.search(r"torch==([\d.]+)\.\*", str(raised.value))[1]
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    requirements = {entry.name: entry.specifier for entry in map(Requirement, project["dependencies"])}
    assert suggested_version in requirements["torch"]


@pytest.mark.parametrize("command", ["doctor", "sample run out", "bench demo"])
def test_commands_reject_unusable_gpu_at_startup(mock_cuda, command):
    mock_cuda(capabilities=[(7, 0)])
    get_distributed_context.cache_clear()
    with pytest.raises(UserError, match="cu126"):
        app(command.split(), standalone_mode=False)
