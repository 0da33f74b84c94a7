"""Fixtures: shards whose images encode their ids, an isolated cache, and an HTTP server."""

import shutil
import threading
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from PIL import Image
from streams import IMAGE_COUNT, SHARD_COUNT, write_files

from wbgan_dist.data import storage
from wbgan_dist.data_tools.shard import write_shards


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WBGAN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(storage, "RETRY_DELAYS", (0, 0.02))
    monkeypatch.setattr(storage, "OUTAGE_TIMEOUT_SECONDS", 20)
    return tmp_path / "cache/shards"


@pytest.fixture
def shard(tmp_path):
    """Return a function that writes `files` and shards their directory, or the file if there is only one."""

    def write_and_shard(files, size=8, **options):
        shutil.rmtree(tmp_path / "source", ignore_errors=True)
        source = write_files(tmp_path / "source", files)
        source = source / next(iter(files)) if len(files) == 1 else source
        write_shards(source, tmp_path / "out", size, workers=1, overwrite=True, **options)
        return tmp_path / "out"

    return write_and_shard


@pytest.fixture(scope="session")
def local_shards(tmp_path_factory):
    """Each image is a flat grey whose level is its id."""
    source, output_directory = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("shards")
    for image_id in range(IMAGE_COUNT):
        (source / str(image_id % 3)).mkdir(exist_ok=True)
        Image.new("L", (8, 8), image_id).save(source / f"{image_id % 3}/{image_id}.png")
    write_shards(source, output_directory, 8, shard_size=IMAGE_COUNT // SHARD_COUNT, labels="folders")
    return output_directory


@pytest.fixture
def served_shards(local_shards, tmp_path):
    return shutil.copytree(local_shards, tmp_path / "served/shards")


class FaultInjectingHandler(SimpleHTTPRequestHandler):
    """Count requests, and truncate, stall or reject the files that the test selects."""

    def do_GET(self):
        self.name = Path(self.path.partition("?")[0]).name
        self.server.fetches[self.name] += 1
        self.server.requests.append((self.path, self.headers["Authorization"]))
        if self.name in self.server.stalled:
            self.server.release.wait()
        if self.name in self.server.unavailable:
            self.send_response(503)
            self.send_header("Retry-After", self.server.retry_after)
            return self.end_headers()
        return super().do_GET()

    def copyfile(self, source, outputfile):
        data = source.read()
        outputfile.write(
            data[: len(data) // 3] if self.server.fetches[self.name] <= self.server.drops[self.name] else data
        )

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(served_shards):
    ThreadingHTTPServer.request_queue_size = 64
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(FaultInjectingHandler, directory=served_shards.parent)
    ) as server:
        server.fetches, server.drops, server.requests = Counter(), Counter(), []
        server.stalled, server.release = set(), threading.Event()
        server.unavailable, server.retry_after = set(), ""
        server.handle_error = lambda *request: None  # workers are killed during requests
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.release.set()
        server.shutdown()
