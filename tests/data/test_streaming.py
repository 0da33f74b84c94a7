"""Streaming from real HTTP and S3 servers that drop connections, stall and return errors."""

import os
import shutil
import socket
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from pathlib import Path

import numpy as np
import pytest
from streams import IMAGE_COUNT, SHARD_COUNT, count_tar_fetches, read_image_ids

from wbgan_dist.data import storage
from wbgan_dist.data.dataset import Loader, open_dataset
from wbgan_dist.data.order import get_window
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.urls import redact_url

pytestmark = pytest.mark.usefixtures("cache")


def test_first_batch_needs_only_its_window(local_shards, server):
    window = get_window(100, np.arange(SHARD_COUNT + 1) * 6, 0)
    server.stalled = {f"shard-{index:06}.tar" for index in range(SHARD_COUNT) if index not in window.shards}
    assert np.array_equal(read_image_ids(f"{server.url}/shards", [5]), read_image_ids(local_shards, [5]))


@pytest.mark.parametrize("pattern", ["", "/", "/index.json", "/*.tar", "/shard-{000000..000039}.tar"])
def test_dropped_connection_is_retried(local_shards, server, pattern, monkeypatch, tmp_path):
    server.drops.update({"shard-000003.tar": 2, "index.json": 1})
    streamed = read_image_ids(f"{server.url}/shards{pattern}", range(12))
    assert server.fetches["shard-000003.tar"] == 3
    monkeypatch.setenv("WBGAN_CACHE", str(tmp_path / "other cache"))
    assert np.array_equal(streamed, read_image_ids(f"{local_shards}{pattern}", range(12)))


def test_retries_time_out_without_leaking_credentials(server, cache, monkeypatch):
    monkeypatch.setattr(storage, "OUTAGE_TIMEOUT_SECONDS", 0.5)
    server.drops["shard-000003.tar"] = 10**6
    url = server.url.replace("//", "//me:hush%2Fhush@") + "/shards?sig=hush%2B"
    with pytest.raises(UserError, match=r"shard-000003\.tar could not be fetched") as caught:
        open_dataset(url, 8).read(np.arange(IMAGE_COUNT))
    assert server.requests[-1] == ("/shards/shard-000003.tar?sig=hush%2B", "Basic bWU6aHVzaC9odXNo")
    assert "hush" not in "".join(traceback.format_exception(caught.value) + list(map(str, cache.rglob("*"))))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://me:secret@host:8443/a?X-Amz-Signature=secret", "https://host:8443/a"),
        ("https://secret@host/a@b/{0..9}.tar?mail=x@y&sig=secret", "https://host/a@b/{0..9}.tar"),
        ("https://me:se@cr/et@host/a", "https://host/a"),
        ("https://me:sec?ret@host/a", "https://host/a"),
        ("s3://KEY:sec/ret+@bucket/a", "s3://bucket/a"),
        ("http://host:80/a@b", "http://host:80/a@b"),
        ("me:x@disk/a#1?", "me:x@disk/a#1?"),
    ],
)
def test_redact_url_removes_secrets(url, expected):
    assert redact_url(url) == expected


@pytest.fixture
def s3(monkeypatch):
    """A moto S3 server that drops the connection during its first two responses for one shard."""
    from moto.server import DomainDispatcherApplication, create_backend_app
    from s3fs import S3FileSystem
    from werkzeug.serving import make_server

    moto, drops = DomainDispatcherApplication(create_backend_app), [1000, 3000]

    def application(request, start):
        body = b"".join(moto(request, start))
        if drops and request["REQUEST_METHOD"] == "GET" and request["PATH_INFO"].endswith("000003.tar"):
            yield body[: drops.pop()]
            request["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        else:
            yield body

    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.port}")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    yield S3FileSystem(skip_instance_cache=True), drops
    server.shutdown()


def test_s3_gives_same_batches_and_fingerprint_as_local(local_shards, s3, monkeypatch, tmp_path):
    client, drops = s3
    client.mkdir("bucket")
    client.put(f"{local_shards}/", "bucket/shards/", recursive=True)
    streamed = read_image_ids("s3://bucket/shards", range(12))
    assert not drops
    client.rm("bucket/shards/index.json")
    fingerprint = open_dataset("s3://key:sec/ret@bucket/shards/*.tar", 8).fingerprint
    monkeypatch.setenv("WBGAN_CACHE", str(tmp_path / "other cache"))
    assert np.array_equal(streamed, read_image_ids(local_shards, range(12)))
    assert fingerprint == open_dataset(str(local_shards), 8).fingerprint


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(
    ("fault", "corrupt"),
    [
        ("missing", Path.unlink),
        ("truncated", lambda path: os.truncate(path, 3072)),
        ("modified", lambda path: path.write_bytes(path.read_bytes().replace(b"IDAT", b"IDAX", 1))),
    ],
)
def test_corrupt_shard_is_named_in_error(served_shards, server, remote, fault, corrupt):
    corrupt(served_shards / "shard-000007.tar")
    with pytest.raises(UserError, match=rf"shard-000007\.tar is {fault}"):
        read_image_ids(f"{server.url if remote else served_shards.parent}/shards/*.tar", range(12))


def get_window_shard_names(position):
    return {
        f"shard-{index:06}.tar" for index in get_window(position, np.arange(SHARD_COUNT + 1) * 6, 0).shards
    }


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def loader(server):
    """Each batch is one window."""
    with Loader(open_dataset(f"{server.url}/shards", 8), 0, 48, range(48)) as loader:
        yield loader


def test_outage_longer_than_retry_delays_is_survived(local_shards, server, loader):
    server.unavailable = get_window_shard_names(0)
    with ThreadPoolExecutor(1) as thread:
        batch = thread.submit(loader.read_batch, 0)
        wait_until(lambda: count_tar_fetches(server) > 8 * 6)
        server.unavailable = set()
        actual, _ = batch.result()
    indices = get_window(0, loader.dataset.shard_offsets, 0).indices
    expected, _ = open_dataset(str(local_shards), 8).read(indices)
    assert sorted(actual[:, 0, 0, 0]) == sorted(expected[:, 0, 0, 0])


def test_failed_prefetch_is_retried(server, loader, monkeypatch):
    monkeypatch.setattr(storage, "OUTAGE_TIMEOUT_SECONDS", 0)
    server.unavailable = get_window_shard_names(48)
    loader.read_batch(0)
    wait_until(lambda: count_tar_fetches(server) == 16)
    time.sleep(0.2)
    server.unavailable = set()
    assert len(loader.read_batch(1)[0]) == 48
    assert {server.fetches[name] for name in get_window_shard_names(48)} == {2}


@pytest.mark.parametrize("fault", ["stalled", "unavailable"])
def test_loader_exit_unblocks_waiting_thread(server, fault):
    setattr(server, fault, get_window_shard_names(0))
    with ThreadPoolExecutor(1) as thread:
        with Loader(open_dataset(f"{server.url}/shards", 8), 0, 48, range(48)) as loader:
            batch = thread.submit(loader.read_batch, 0)
            wait_until(lambda: count_tar_fetches(server) >= 8)
        assert isinstance(batch.exception(timeout=5), UserError)


def test_non_blocking_batch_needs_no_server_or_cache(server, cache):
    with Loader(open_dataset(f"{server.url}/shards", 8), 0, 12, range(12)) as loader:
        assert loader.may_block(range(1, 2))  # a run that resumes within a window
        loader.read_batch(1)
        server.stalled = {f"shard-{index:06}.tar" for index in range(SHARD_COUNT)}
        shutil.rmtree(cache, ignore_errors=True)
        for index in 2, 3:
            assert not loader.may_block(range(index, index + 1))
            assert len(loader.read_batch(index)[0]) == 12
        assert loader.may_block(range(4, 5))


@pytest.mark.parametrize("header", [lambda: "90", lambda: formatdate(time.time() + 90, usegmt=True)])
def test_retry_after_sets_delay(server, monkeypatch, capsys, header):
    delays, server.unavailable, server.retry_after = [], {"index.json"}, header()
    monkeypatch.setattr(storage, "OUTAGE_TIMEOUT_SECONDS", 600)
    monkeypatch.setattr(
        storage.time, "sleep", lambda seconds: (delays.append(seconds), server.unavailable.clear())
    )
    assert storage.read_bytes(f"{server.url}/shards/index.json")
    assert delays == [pytest.approx(90, abs=10)]
    assert "HTTP 503, retry after" in capsys.readouterr().err


def test_retry_after_above_timeout_raises(server):
    server.unavailable, server.retry_after = {"index.json"}, "86400"
    with pytest.raises(UserError, match="retry after 86400 s"):
        storage.read_bytes(f"{server.url}/shards/index.json")
    assert server.fetches["index.json"] == 1


def test_s3fs_adds_no_retries(server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(server.RequestHandlerClass.func, "do_HEAD", server.RequestHandlerClass.func.do_GET)
    server.unavailable, server.retry_after = {"index.json"}, "1"
    url = "s3://key:hush@shards/index.json"
    with pytest.raises(UserError, match="HTTP 503, retry after 1 s") as caught:
        storage.read_bytes(url)
    assert len(server.requests) == 1 + len(storage.RETRY_DELAYS)
    assert "hush" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "path",
    [
        "absent",
        "shards/absent.tar",
        "shards/{0..3.tar",
        "shards/x*.tar",
        "shards/notes.tar",
        "shards/*/*.tar",
    ],
)
@pytest.mark.parametrize("scheme", ["http", "HTTP", "ftp", " http", "pipe:curl -s http"])
def test_errors_contain_no_secrets(served_shards, server, capsys, scheme, path):
    (served_shards / "notes.tar").write_text("no tar")
    url = server.url.replace("http://", f"{scheme}://me:hush@") + f"/{path}?token=hush"
    with pytest.raises(UserError) as caught:
        open_dataset(url, 8)
    assert "hush" not in "".join([*traceback.format_exception(caught.value), *capsys.readouterr()])
