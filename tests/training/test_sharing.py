"""Exports with a critic, traced programs, and hf://USER/NAME against a mock of the Hub on loopback."""

import json
import shutil
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
import torch
from commands import evaluate_as_json, invoke_cli
from huggingface_hub import constants, hf_hub_url

import wbgan_dist
from wbgan_dist import UserError, load_critic, load_generator
from wbgan_dist.checkpoint.networks import StoredGenerator, find_generators, write_generator
from wbgan_dist.checkpoint.serialization import get_checkpoint_directory, read_checkpoint
from wbgan_dist.config.presets import load_config
from wbgan_dist.config.schema import REGISTRY_NAMES, ModelConfig
from wbgan_dist.models import build_networks
from wbgan_dist.models.sampler import Sampler
from wbgan_dist.training.pretrained import load_pretrained_weights

URL = "hf://me/pets"
TINY_SETTINGS = {
    "model": {"arch": "resnet", "width": 4},
    "train": {"batch_size": 8, "steps": 2},
    "eval": {"every": 1, "samples": 8},
    "log.trackers": [],
}


@pytest.fixture(scope="module")
def settings(shards, feature_critic):
    return TINY_SETTINGS | {"data.path": shards} | dict(pair.split("=") for pair in feature_critic.split())


@pytest.fixture(scope="module")
def trained_run(settings, tmp_path_factory):
    return wbgan_dist.train("demo", settings | {"run.dir": tmp_path_factory.mktemp("run")}).dir


@pytest.fixture(scope="module")
def exports(trained_run, tmp_path_factory):
    """A directory with a subdirectory for each revision: step 1 without the critic, and step 2 with it."""
    directory = tmp_path_factory.mktemp("exports")
    invoke_cli("export", trained_run, directory / "old/generator.safetensors", "--step=1")
    invoke_cli("export", trained_run, directory / "main", "--step=2", "--with-critic")
    return directory


class HubHandler(BaseHTTPRequestHandler):
    """Serve each directory in `server.revisions` as a revision of me/pets."""

    def do_GET(self):
        repository, _, location = unquote(self.path).partition("/resolve/")
        revision, _, name = location.rpartition("/")
        commits = {sha1(str(path).encode()).hexdigest(): path for path in self.server.revisions.values()}
        directory, data, headers = (self.server.revisions | commits).get(revision), b"", {}
        if status := {"/me/unauthorized": 401, "/me/forbidden": 403}.get(repository):
            data = b"{}"
        elif repository != "/me/pets":
            headers["X-Error-Code"] = "RepoNotFound"
        elif not directory:
            headers["X-Error-Code"] = "RevisionNotFound"
        elif not (directory / name).exists():
            headers["X-Error-Code"] = "EntryNotFound"
        else:
            data = (directory / name).read_bytes()
            commit = sha1(str(directory).encode()).hexdigest()
            headers = {"X-Repo-Commit": commit, "ETag": sha1(data).hexdigest()}
        self.server.requested_names.add(name)
        self.send_response(status or (200 if data else 404))
        for header in (headers | {"Content-Length": len(data)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(exports, monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.revisions = {"main": exports / "main", "refs/pr/1": exports / "old", "empty": exports}
        server.requested_names, endpoint = set(), f"http://127.0.0.1:{server.server_port}"
        overrides = {
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "ENDPOINT": endpoint,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_ETAG_TIMEOUT": 30,  # the environment's may be large enough to overflow
            "HF_HUB_DOWNLOAD_TIMEOUT": 30,
        }
        for name, value in overrides.items():
            monkeypatch.setattr(constants, name, value)
        assert hf_hub_url("me/pets", "a").startswith(endpoint)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def read_parts(run, step):
    return read_checkpoint(get_checkpoint_directory(run, step)).parts


def test_hub_revisions_load_online_and_from_cache(hub, trained_run, monkeypatch):
    for is_offline in False, True:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        for url, step in (URL, 2), (f"{URL}@refs/pr/1", 1):
            expected = load_generator(trained_run, step=step).images(range(2))
            assert torch.equal(load_generator(url).images(range(2)), expected)
    with pytest.raises(UserError, match="unreachable, and the file is not cached"):
        load_critic(URL)


def test_commands_download_only_the_generator(hub, exports, shards, tmp_path):
    options = "--real", shards, "--extractor=pixels", "--samples=8"
    (expected,), (actual,) = (evaluate_as_json(source, *options) for source in (exports / "main", URL))
    assert actual == expected | {"source": URL}
    invoke_cli("neighbours", URL, *options, "--out", tmp_path / "neighbours.png")
    invoke_cli("sample", URL, tmp_path / "grid.png", "--seeds=0-1")
    invoke_cli("export", f"{URL}@refs/pr/1", copy := tmp_path / "copy.safetensors")
    assert copy.read_bytes() == (exports / "old/generator.safetensors").read_bytes()
    assert hub.requested_names == {"generator.safetensors"}


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("hf://me/absent", "repository was not found.*HF_TOKEN"),
        ("hf://me/unauthorized", "HTTP 401.*HF_TOKEN"),
        ("hf://me/forbidden", "HTTP 403.*HF_TOKEN"),
        (f"{URL}@absent", "revision was not found"),
        (f"{URL}@empty", "generator.safetensors .* no such file"),
        (f"{URL}/generator.pt2", "must be given as hf://USER/NAME"),
        (f"{URL}@refs/pr/1", "holds only a generator.*--with-critic"),
    ],
)
def test_invalid_hub_source_is_rejected(hub, url, message):
    with pytest.raises(UserError, match=message):
        load_critic(url)


def test_hub_critic_comes_from_the_commit_of_its_generator(hub, exports, trained_run):
    (stored,), images = find_generators(URL), load_generator(URL).images(range(2))
    hub.revisions |= {"previous": exports / "main", "main": exports / "old"}
    torch.testing.assert_close(stored.read_state_dict("critic"), read_parts(trained_run, 2)["critic"])
    assert torch.equal(load_critic(f"{URL}@previous")(images), load_critic(trained_run)(images))


def test_fetch_downloads_init_from_weights(hub):
    key, _, directory = invoke_cli("fetch", "demo", f"run.init_from={URL}").strip().partition("=")
    assert key == "run.init_from"
    assert find_generators(directory)[0].list_critic_parts() == ["critic", "feature_critic"]


def test_init_from_hub_copies_all_networks_and_resumes_without_hub(hub, settings, trained_run, tmp_path):
    settings = settings | {"run.dir": tmp_path / "run", "run.init_from": f"{URL}@main"}
    run = wbgan_dist.train("demo", settings).dir
    actual, expected = read_parts(run, 0), read_parts(trained_run, 2)
    for part, source in {
        "generator": "average",
        "critic": "critic",
        "feature_critic": "feature_critic",
    }.items():
        torch.testing.assert_close(actual[part], expected[source])  # loading renormalizes the filters
    assert hub.requested_names == {
        f"{part}.safetensors" for part in ("generator", "critic", "feature_critic")
    }
    hub.requested_names.clear()
    shutil.rmtree(tmp_path / "hub")
    assert wbgan_dist.train("demo", settings | {"train.steps": 3}).step == 3
    assert wbgan_dist.train(run, {"train.steps": 4}).step == 4
    assert not hub.requested_names


def test_heads_of_another_feature_network_are_not_copied(settings, exports):
    config = load_config("demo", settings | {"run.init_from": exports / "main"})
    stored_heads = find_generators(exports / "main")[0].read_state_dict("feature_critic")
    for name, is_copied in {"timm:test_vit.r160_in1k@64": True, "dinov2-small": False}.items():
        heads = {key: torch.zeros_like(tensor) for key, tensor in stored_heads.items()}
        states = {"generator": build_networks(config.model, 0)[0].state_dict(), "feature_critic": heads}
        load_pretrained_weights(config.replace({"model.feature_critic": name}), {}, states)
        assert bool(heads["projection"].any()) == is_copied


def test_critic_of_another_export_is_never_used(exports, trained_run, tmp_path):
    invoke_cli("export", trained_run, tmp_path, "--step=1", "--with-critic")
    shutil.copy(exports / "main/critic.safetensors", tmp_path)
    with pytest.raises(UserError, match="belongs to another export"):
        load_critic(tmp_path)
    invoke_cli("export", exports / "main", tmp_path / "generator.safetensors", "--overwrite")
    with pytest.raises(UserError, match="holds only a generator"):
        load_critic(tmp_path)
    with pytest.raises(UserError, match=r"Give a generator\.safetensors"):
        load_generator(tmp_path / "critic.safetensors")


def test_with_critic_needs_a_directory_and_overwrites_nothing(trained_run, tmp_path):
    with pytest.raises(UserError, match="needs a directory"):
        invoke_cli("export", trained_run, tmp_path / "generator.safetensors", "--with-critic")
    (existing := tmp_path / "critic.safetensors").touch()
    with pytest.raises(UserError, match=r"critic\.safetensors exists"):
        invoke_cli("export", trained_run, tmp_path, "--with-critic")
    assert list(tmp_path.iterdir()) == [existing]


@pytest.mark.parametrize("arch", REGISTRY_NAMES["model.arch"])
def test_onnx_matches_generator_at_any_batch_size(arch, tmp_path):
    import onnxruntime

    model, classes = (
        ModelConfig(arch=arch, resolution=32, width=4),
        {} if "dcgan" in arch else {"a": 1, "b": 1},
    )
    sampler = Sampler(build_networks(model, len(classes))[0], model, classes).calibrate(is_ema=True)
    stored = StoredGenerator(tmp_path / "generator.safetensors", 0, "ema", model, classes, None, [])
    write_generator(stored, sampler)
    invoke_cli("export", stored.path, path := tmp_path / "generator.onnx")
    session = onnxruntime.InferenceSession(path)
    assert {node.shape[0] for node in (*session.get_inputs(), *session.get_outputs())} == {"batch"}
    assert json.loads(session.get_modelmeta().custom_metadata_map["wbgan.json"])["classes"] == list(classes)
    assert wbgan_dist.__path__[0].encode() not in path.read_bytes()  # as in a node's stack trace
    for batch_size in 1, 5:
        z, labels = sampler.inputs(range(batch_size))
        (images,) = session.run(
            ["images"], {"z": z.numpy()} | ({"labels": labels.numpy()} if classes else {})
        )
        torch.testing.assert_close(torch.from_numpy(images), sampler(z, labels), atol=1e-4, rtol=0)


def test_program_matches_generator_with_equalized_head(exports):
    generator, program = load_generator(exports / "main"), torch.export.load(exports / "main/generator.pt2")
    z, _ = generator.inputs(range(3))
    torch.testing.assert_close(program.module()(z), generator(z))


def test_snapshots_abandoned_by_rollback_are_not_selected(trained_run, tmp_path):
    run, backup = (shutil.copytree(trained_run, tmp_path / name) for name in ("run", "backup"))
    wbgan_dist.train(run, {"run.resume_step": 0, "train.steps": 1})
    shutil.copytree(run, backup, dirs_exist_ok=True)
    snapshot_paths = sorted(backup.glob("generators/*-ema.safetensors"))
    assert [stored.path for stored in find_generators(backup, all_steps=True)] == snapshot_paths[:2]
    assert len(snapshot_paths) == 3
    with pytest.raises(UserError, match="no saved step 2"):
        load_generator(backup, step=2)


@pytest.mark.parametrize(
    "command",
    [
        "report {run} --out {checkpoint}",
        "stats {shards} {checkpoint}/nested/stats.npz --extractor=pixels",
        "neighbours {run} --real {shards} --out {checkpoint}/nested/neighbours.png --extractor=pixels",
    ],
)
def test_analysis_output_inside_checkpoint_is_rejected(trained_run, shards, command):
    checkpoint = get_checkpoint_directory(trained_run, 2)
    expected = set(checkpoint.iterdir())
    with pytest.raises(UserError, match=r"must be outside .*step-00000002"):
        invoke_cli(*command.format(run=trained_run, shards=shards, checkpoint=checkpoint).split())
    assert set(checkpoint.iterdir()) == expected
