"""Training, evaluating and loading a critic from Python."""

import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from commands import RELEASED_DIRECTORY

import wbgan_dist
from wbgan_dist.checkpoint.serialization import get_checkpoint_directory, read_checkpoint
from wbgan_dist.models import build_networks
from wbgan_dist.training.callbacks import LoggingCallback

TINY_SETTINGS = {
    "model.width": 2,
    "train.batch_size": 8,
    "train.steps": 2,
    "eval.samples": 8,
    "log.samples_every": 0,
}

CALLER_SCRIPT = """
import os, random, signal, sys, threading, numpy, torch, wbgan_dist

def get_global_state():
    handlers = [signal.getsignal(signum) for signum in signal.valid_signals()]
    modes = torch.get_default_dtype(), torch.is_grad_enabled(), torch.get_float32_matmul_precision()
    modes += torch.get_num_threads(), torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32
    state = dict(os.environ, handlers=handlers, modes=modes, threads=threading.enumerate())
    state |= dict(python=random.getstate(), numpy=numpy.random.get_state()[1].tolist())
    return state | dict(torch=torch.get_rng_state().tolist())

torch.set_default_dtype(torch.float64)
torch.set_float32_matmul_precision("medium")
with torch.inference_mode(), torch.autocast("cpu"):
    before = get_global_state()
    run = wbgan_dist.train("demo", {settings})
    print(wbgan_dist.evaluate(run, {shards!r}, extractor="pixels", samples=8)["fid"])
    after = get_global_state()
assert after == before, [key for key in before | after if before.get(key) != after.get(key)]
"""


def make_settings(shards, run):
    return TINY_SETTINGS | {"data.path": str(shards), "run.dir": str(run)}


def test_calls_neither_change_nor_depend_on_global_state(shards, tmp_path):
    script = CALLER_SCRIPT.format(settings=make_settings(shards, tmp_path / "a"), shards=str(shards))
    env = {name: value for name, value in os.environ.items() if not name.startswith(("KMP_", "TORCHIND"))}
    fid = subprocess.run([sys.executable, "-c", script], env=env, stdout=subprocess.PIPE, check=True).stdout
    with ThreadPoolExecutor() as thread:
        run = thread.submit(wbgan_dist.train, "demo", make_settings(shards, tmp_path / "b")).result()
    assert (run.state, run.step, run.metrics[-1]["step"]) == ("finished", 2, 2)
    assert float(fid) == pytest.approx(run.evaluations[-1]["fid"], rel=1e-6)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGUSR1])
def test_signal_saves_checkpoint_and_next_call_resumes(shards, tmp_path, monkeypatch, signal_number):
    received, log = [], LoggingCallback.log
    before = signal.signal(signal.SIGUSR1, lambda signal_number, frame: received.append(signal_number))
    with monkeypatch.context() as patch:
        patch.setattr(
            LoggingCallback, "log", lambda *arguments: log(*arguments) or signal.raise_signal(signal_number)
        )
        run = wbgan_dist.train("demo", make_settings(shards, tmp_path))
    signal.signal(signal.SIGUSR1, before)
    assert (run.state, run.step, run.reason) == ("stopped", 1, signal_number.name)
    assert received == [signal.SIGUSR1] * (signal_number == signal.SIGUSR1)
    assert wbgan_dist.train(run).state == "finished"


def test_documented_calls_run(shards, tmp_path, monkeypatch):
    documentation = (Path(__file__).parents[2] / "docs/training.md").read_text()
    code = re.search(r"## From Python\s+```python\n(.*?)```", documentation, re.S)[1]
    code = code.replace('"wbgan64"', '"demo"').replace('"train.steps": 10_000', f"**{TINY_SETTINGS}")
    code = code.replace("step=", "extractor='pixels', samples=8, step=").replace("shards/faces", str(shards))
    monkeypatch.chdir(tmp_path)
    exec(code, namespace := {})
    best = min(record["fid"] for record in namespace["run"].evaluations if record["generator"] == "ema")
    assert namespace["scores"]["fid"] == pytest.approx(best, rel=1e-4) and "kid" in namespace["scores"]
    assert namespace["realness"].shape == (8,)


def test_invalid_arguments_raise_user_error(shards):
    with pytest.raises(wbgan_dist.UserError, match=r"Did you mean train\.steps"):
        wbgan_dist.train("demo", {"data.path": shards, "steps": 2})
    with pytest.raises(wbgan_dist.UserError, match="samples=0"):
        wbgan_dist.evaluate(shards, shards, samples=0)
    with pytest.raises(wbgan_dist.UserError, match="only a generator"):
        wbgan_dist.load_critic(RELEASED_DIRECTORY / "export")


def test_loaded_critic_matches_checkpoint_and_is_differentiable():
    critic = wbgan_dist.load_critic(RELEASED_DIRECTORY / "biggan", step=3)
    _, saved = build_networks(critic.model, len(critic.classes))
    saved.load_state_dict(
        read_checkpoint(get_checkpoint_directory(RELEASED_DIRECTORY / "biggan", 3)).parts["critic"]
    )
    pixels, labels = torch.randint(256, (3, 3, 32, 32), dtype=torch.uint8), torch.zeros(3, dtype=torch.long)
    images = (pixels / 127.5 - 1).requires_grad_()
    torch.testing.assert_close(critic(pixels, labels), saved(images, labels))
    assert torch.autograd.grad(critic(images, labels).sum(), images)[0].any()
    first, second, *_ = critic.classes
    for classes in [1, 0, 1], [second, first, second]:
        torch.testing.assert_close(critic(pixels, classes), saved(images, torch.tensor([1, 0, 1])))
    with pytest.raises(ValueError, match="batch of images"):
        critic(pixels[..., :16], labels)


def test_paths_expand_tilde_and_class_names_may_be_integers(monkeypatch):
    monkeypatch.setenv("HOME", str(RELEASED_DIRECTORY))
    assert wbgan_dist.evaluate("~/export", "~/shards", extractor="pixels", samples=4)["step"] == 3
    assert wbgan_dist.load_critic("~/biggan").classes
    generator = wbgan_dist.load_generator("~/export")
    generator.classes = {"7": 1, "3": 1}
    assert generator.inputs(range(2), 3)[1].tolist() == [1, 1]
