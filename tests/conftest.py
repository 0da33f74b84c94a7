import gc
import os
from pathlib import Path

import numpy as np
import pytest
from commands import invoke_cli
from hypothesis import settings
from PIL import Image

ALL_GPU_INDICES = ",".join(map(str, range(16)))  # CUDA ignores the list from the first absent index
# Kept in a variable for xdist's workers, which start with the GPUs already hidden.
GPUS = os.environ.setdefault("TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", ALL_GPU_INDICES))
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
gc.set_threshold(*gc.get_threshold()[:2], 100)  # make full collections rare, as the command does

LONGEST_FILES = {"test_step.py", "test_reference.py", "test_release.py", "test_process_counts.py"}

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """Start with the longest files, so that xdist's workers finish at about the same time."""
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    os.environ["WBGAN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def gpu_environment():
    """The environment in which a command sees the GPUs that all other tests hide."""
    return {"CUDA_VISIBLE_DEVICES": GPUS}


@pytest.fixture
def fast_cpp_build(monkeypatch):
    """Make Inductor build each graph as one C++ file at -Og, in this process and in its workers.

    The kernels are those of a default build, which instantiates the headers' templates for each kernel.
    """
    import torch._inductor.config

    compiler = str(Path(__file__).with_name("g++-fast-build"))
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("TORCHINDUCTOR_CPP_WRAPPER", "1")
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")  # skips a trial build for each instruction set
    # This process has already read the variables.
    options = {"cpp.cxx": (None, compiler), "cpp_wrapper": True, "cpp.vec_isa_ok": True}
    with torch._inductor.config.patch(options):
        yield


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    """96 noisy images of 32 px: 64 of the class `dark` and 32 of the class `light`."""
    directory, random = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for index in range(96):
        label, level = ("dark", 20) if index % 3 else ("light", 170)
        pixels = level + random.integers(0, 64, (4, 4, 3), dtype=np.uint8)
        (directory / "images" / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize((32, 32)).save(directory / "images" / label / f"{index}.png")
    invoke_cli(
        "shard",
        directory / "images",
        directory / "shards",
        "--size=32",
        "--labels=folders",
        "--shard-size=40",
    )
    return directory / "shards"


@pytest.fixture(scope="session")
def feature_weights(tmp_path_factory):
    """Untrained weights for timm's smallest network, `timm:test_resnet.r160_in1k`."""
    return save_random_weights(tmp_path_factory.mktemp("weights"), "test_resnet", zero_init_last=False)


@pytest.fixture(scope="session")
def feature_critic(tmp_path_factory):
    """The settings for a feature critic on timm's smallest transformer, untrained."""
    path = save_random_weights(tmp_path_factory.mktemp("weights"), "test_vit")
    return f"model.feature_critic=timm:test_vit.r160_in1k@32 train.feature_critic_weights={path}"


def save_random_weights(directory, architecture, **options):
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    path = directory / f"{architecture}.safetensors"
    save_file(timm.create_model(architecture, **options).state_dict(), path)
    return path
