"""`hf://datasets/…` as a source and as `data.path`, against a mock of the Hub's API on loopback."""

import json
import threading
from collections import Counter
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import unquote

import numpy as np
import pytest
from commands import run_wbgan
from huggingface_hub import constants, hf_hub_url
from streams import make_flat_png, make_zip, read_classes_by_image_id, read_image_ids

from wbgan_dist.data import storage
from wbgan_dist.data.dataset import open_dataset
from wbgan_dist.data_tools.shard import write_shards
from wbgan_dist.system.errors import UserError

pytestmark = pytest.mark.usefixtures("cache")

URL = "hf://datasets/me/pets"
API_PATH = "/api/datasets/me/pets"


class HubHandler(BaseHTTPRequestHandler):
    """Serve `server.files` as a private repository, at any revision."""

    def do_GET(self):
        path, _, query = unquote(self.path).partition("?")
        if self.headers["Authorization"] != "Bearer hush" or "/me/pets" not in path:
            self.send_body(401, {}, "RepoNotFound")
        elif path.startswith(f"{API_PATH}/tree/"):
            directory = path.removeprefix(f"{API_PATH}/tree/").partition("/")[2]
            tree = self.list_tree(PurePosixPath(directory), "recursive=true" in query.lower())
            self.send_body(200, tree) if tree else self.send_body(404, {}, "EntryNotFound")
        elif path.startswith(API_PATH):
            self.send_body(200, {"id": "me/pets"})
        elif (name := path.partition("/resolve/")[2].partition("/")[2]) in self.server.files:
            self.server.downloads[name] += 1
            self.send_body(200, self.server.files[name])
        else:
            self.send_body(404, {}, "EntryNotFound")

    def list_tree(self, directory, is_recursive):
        tree = {}
        for name, data in self.server.files.items():
            tree[name] = {"type": "file", "size": len(data), "oid": sha1(data).hexdigest()}
            tree |= {str(parent): {"type": "directory", "oid": "0"} for parent in PurePosixPath(name).parents}
        depth = None if is_recursive else 1
        return [
            {"path": name, **node}
            for name, node in tree.items()
            if directory in PurePosixPath(name).parents[:depth]
        ]

    def send_body(self, status, body, error_code=""):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("X-Error-Code", error_code)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.downloads, endpoint = Counter(), f"http://127.0.0.1:{server.server_port}"
        server.files = {
            "data/cat/a b.png": make_flat_png(1),
            "data/dog/b.png": make_flat_png(2),
            "more.zip": make_zip({"c.png": 3}),
        }
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        assert hf_hub_url("me/pets", "a.png", endpoint=endpoint).startswith(endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        variables = {"HF_ENDPOINT": endpoint, "HF_TOKEN": "hush", "HF_HOME": tmp_path, "HF_HUB_OFFLINE": 0}
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 30)
        variables["HF_HUB_ETAG_TIMEOUT"] = 30  # the environment's may be large enough to overflow
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        storage._get_file_system.cache_clear()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [("", [1, 2, 3]), ("@v1/data/", [1, 2]), ("/more.zip", [3]), ("/data/*/b*", [2])],
)
def test_repository_directory_file_or_glob_is_sharded(hub, tmp_path, suffix, expected):
    write_shards(URL + suffix, tmp_path / "out", 8, workers=1)
    assert sorted(read_classes_by_image_id(tmp_path / "out")) == expected
    assert len(hub.downloads) == len(expected) and not (tmp_path / "out/.unfinished").exists()


def test_second_command_downloads_only_what_changed(hub, tmp_path):
    arguments = "shard", f"{URL}/data", tmp_path / "out", "--size=8", "--labels=folders", "--workers=1"
    hub.files |= {"data/dog/c.png": b"broken", "data/dog/removed.png": make_flat_png(9)}
    assert "Cannot use dog/c.png" in run_wbgan(*arguments, fails=True, new_interpreter=True).stderr
    hub.files["data/dog/c.png"] = make_flat_png(4)
    del hub.files["data/dog/removed.png"]
    run_wbgan(*arguments, new_interpreter=True)
    assert read_classes_by_image_id(tmp_path / "out") == {1: "cat", 2: "dog", 4: "dog"}
    assert (hub.downloads["data/dog/b.png"], hub.downloads["data/dog/c.png"]) == (1, 2)


def test_signature_of_bucket_file_follows_its_content(monkeypatch):
    details = iter({"size": 3, "type": "file", "xet_hash": digest} for digest in "aab")
    monkeypatch.setattr(storage, "_query_file_system", lambda *arguments: next(details))
    first, unchanged, changed = (storage.get_file_signature("hf://buckets/me/pets/0.tar") for _ in range(3))
    assert first == unchanged != changed


@pytest.mark.parametrize("has_index", [True, False])
def test_hub_shards_give_same_batches_as_local(hub, local_shards, tmp_path, monkeypatch, has_index):
    hub.files = {
        f"shards/{path.name}": path.read_bytes() for path in local_shards.glob("*" if has_index else "*.tar")
    }
    streamed = read_image_ids(f"{URL}@v1/shards", range(2))
    monkeypatch.setenv("WBGAN_CACHE", str(tmp_path / "other cache"))
    assert np.array_equal(streamed, read_image_ids(local_shards, range(2)))


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (URL, f"wbgan shard {URL} SHARDS"),
        ("hf://datasets/me/private", "missing.*HF_TOKEN"),
        ("hf://datasets/pets", "not valid|not a valid"),
    ],
)
def test_unusable_path_error_has_hint(hub, url, message):
    with pytest.raises(UserError, match=message):
        open_dataset(url, 8)
