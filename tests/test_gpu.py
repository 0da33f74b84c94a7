"""Compiled and captured training on real GPUs matches eager training on the CPU."""

import json
import os
import signal
import subprocess
import time

import pytest
from commands import make_command, run_wbgan

from wbgan_dist.checkpoint.records import read_metrics
from wbgan_dist.checkpoint.serialization import get_checkpoint_directory, list_checkpoints
from wbgan_dist.system.run_layout import MANIFEST_FILE

pytestmark = pytest.mark.gpu

BASE_ARGUMENTS = "demo model.width=8 train.critic_steps=2 log.every=1 log.trackers= eval.every=0"
PAIRS_OVERRIDES = (
    "model.arch=r3gan loss.bound=pairs loss.penalty=r1 loss.clip_target=0.2 loss.penalty_every=2 "
    "train.lr=2e-4 train.augment=color,translation,cutout schedule.images=256 schedule.beta2=0.9"
)
SHALLOW_OVERRIDES = (
    "model.arch=wbgan model.whiten=true train.optimizer=muon loss.bound=all-pairs loss.penalty=r1"
)
RECOMMENDED_OVERRIDES = (
    "model.arch=resnet model.whiten=true model.conditional=true loss.bound=soft-pairs loss.penalty=gpreal "
    "loss.penalty_weight=0.2 train.optimizer=muon train.lr=0.01 train.critic_steps=1 "
    "train.augment=scale,translation,cutout train.augment_probability=0.5"
)
FEATURE_OVERRIDES = "sinkhorn.features=timm:test_resnet.r160_in1k sinkhorn.weights={}"
NCCL_CAPTURE_SCRIPT = """
import torch, torch.distributed as dist
from wbgan_dist.distributed import collectives
from wbgan_dist.step.cuda_graphs import CudaGraphPool

dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
graphs = CudaGraphPool([])
gather, average = collectives._AllGather.apply, collectives._AllReduceMean.apply
collect = graphs.capture_function(lambda x: gather(average(2 * x)))
for value in (1.0, 3.0):
    assert collect(torch.full((4,), value, device="cuda")).tolist() == [2 * value] * 4
graphs.release()
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def gpu_count(gpu_environment):
    count = run_wbgan(
        program=["-c", "import torch; print(torch.cuda.device_count())"], env=gpu_environment
    ).stdout
    return 2 ** (int(count).bit_length() - 1)  # a power of two, which divides the batch size


@pytest.fixture
def assert_matches_cpu(shards, gpu_environment, tmp_path):
    def compare_runs(
        settings, gpu_overrides="train.precision=fp32", tolerance=0.01, processes=1, data=shards
    ):
        train_arguments = ["train", *f"{BASE_ARGUMENTS} {settings}".split(), f"data.path={data}"]
        run_wbgan(*train_arguments, f"run.dir={tmp_path}/cpu", "train.steps=4")
        for steps in (2, 4):  # the second call resumes the first
            extra_arguments = [f"run.dir={tmp_path}/gpu", f"train.steps={steps}", *gpu_overrides.split()]
            assert (
                "CUDA graph"
                in run_wbgan(
                    *train_arguments, *extra_arguments, env=gpu_environment, processes=processes
                ).stderr
            )
        for term in ("wasserstein", "bound", "penalty", "generator_loss"):
            expected, actual = (
                [record[term] or 0 for record in read_metrics(tmp_path / run)] for run in ("cpu", "gpu")
            )
            assert actual == pytest.approx(expected, abs=tolerance * max(map(abs, expected))), term

    return compare_runs


@pytest.mark.parametrize(
    "settings",
    ["", "model.arch=biggan model.conditional=true loss.penalty=gpreal", PAIRS_OVERRIDES, SHALLOW_OVERRIDES],
)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.01), ("bf16", 0.15)])
def test_captured_run_matches_cpu(assert_matches_cpu, settings, precision, tolerance):
    assert_matches_cpu(settings, f"train.precision={precision}", tolerance)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.01), ("bf16", 0.15)])
def test_recommended_recipe_matches_cpu(assert_matches_cpu, feature_critic, precision, tolerance):
    assert_matches_cpu(f"{RECOMMENDED_OVERRIDES} {feature_critic}", f"train.precision={precision}", tolerance)


def test_accumulation_with_feature_transport_matches_cpu(assert_matches_cpu, feature_weights):
    assert_matches_cpu(f"train.accumulate=2 {FEATURE_OVERRIDES.format(feature_weights)}")


def test_multi_kernel_transport_plan_matches_cpu(assert_matches_cpu, tmp_path):
    from wbgan_dist.workflows.demo import write_digits

    write_digits(tmp_path / "digits")
    run_wbgan("shard", tmp_path / "digits", tmp_path / "shards", "--size=32")
    assert_matches_cpu("train.batch_size=256", data=tmp_path / "shards")


def test_zero_on_one_gpu_matches_cpu(assert_matches_cpu):
    assert_matches_cpu("", "train.precision=fp32 train.backend=zero2")


@pytest.mark.parametrize("backend", ["ddp", "zero1", "zero2"])
def test_multi_gpu_matches_cpu(assert_matches_cpu, gpu_count, backend):
    if gpu_count == 1:
        pytest.skip("needs several GPUs")
    assert_matches_cpu("", f"train.precision=fp32 train.backend={backend}", processes=gpu_count)


def test_nccl_collectives_replay_from_cuda_graph(gpu_environment):
    run_wbgan(program=["-c", NCCL_CAPTURE_SCRIPT], env=gpu_environment)


def test_deterministic_run_resumes_bitwise_after_sigkill(shards, gpu_environment, tmp_path):
    settings = (
        f"{BASE_ARGUMENTS} {PAIRS_OVERRIDES} train.deterministic=true train.steps=400 checkpoint.every=50"
    )
    train_arguments = ["train", *settings.split(), f"data.path={shards}"]
    killed = subprocess.Popen(
        make_command(*train_arguments, f"run.dir={tmp_path}/killed"), env=os.environ | gpu_environment
    )
    while killed.poll() is None and max(list_checkpoints(tmp_path / "killed"), default=0) < 50:
        time.sleep(0.01)
    killed.kill()
    assert killed.wait() == -signal.SIGKILL
    manifests = []
    for name in ("killed", "uninterrupted"):
        run_wbgan(*train_arguments, f"run.dir={tmp_path / name}", env=gpu_environment)
        manifests.append(
            json.loads((get_checkpoint_directory(tmp_path / name, 400) / MANIFEST_FILE).read_text())
        )
    assert manifests[0]["sha256"] == manifests[1]["sha256"]


def test_gpu_fid_matches_cpu_in_fp32_and_fp16(shards, gpu_environment, tmp_path):
    run_wbgan(
        "train", *BASE_ARGUMENTS.split(), f"data.path={shards}", f"run.dir={tmp_path}", "train.steps=20"
    )
    eval_arguments = [
        "eval",
        tmp_path,
        "--real",
        shards,
        "--extractor=dinov2-small",
        "--samples=96",
        "--json",
    ]
    cpu, fp32, fp16 = (
        json.loads(run_wbgan(*eval_arguments, *extra_arguments, env=env).stdout)
        for extra_arguments, env in [([], {}), (["--fp32"], gpu_environment), ([], gpu_environment)]
    )
    assert [result["protocol"]["precision"] for result in (fp32, fp16)] == ["fp32", "fp16"]
    assert fp32["fid"] == pytest.approx(cpu["fid"], rel=1e-3)
    assert fp16["fid"] == pytest.approx(cpu["fid"], rel=0.01)
