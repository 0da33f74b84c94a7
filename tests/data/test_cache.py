"""The cache of decoded shards, when it is shared, too small, corrupted or deleted."""

import errno
import fcntl
import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pyspng
import pytest
from streams import CACHE_ENTRY_BYTES, IMAGE_COUNT, SHARD_COUNT, count_tar_fetches, read_image_ids

from wbgan_dist.data.cache import reserve_space
from wbgan_dist.data.dataset import Loader, open_dataset
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.files import get_cache_directory

pytestmark = pytest.mark.usefixtures("cache")

# These tests' ranks inherit their patches. Like the loader's workers, they use no thread of the parent.
allow_fork = pytest.mark.filterwarnings("ignore:.* is multi-threaded, use of fork:DeprecationWarning")


@allow_fork
def test_small_shared_cache_fetches_each_shard_once_per_epoch(local_shards, server, cache):
    context, limit = multiprocessing.get_context("fork"), 16 * CACHE_ENTRY_BYTES
    with context.Manager() as manager, ProcessPoolExecutor(2, context) as pool:
        barrier = manager.Barrier(2)  # stands in for each step's all-reduce
        read_rank = partial(
            read_image_ids, f"{server.url}/shards", range(36), cache_gb=limit / 1e9, barrier=barrier
        )
        ranks = [pool.submit(read_rank, rows=range(start, start + 10)) for start in (0, 10)]
        batches = np.hstack([rank.result() for rank in ranks])
    cache_bytes = sum(file.stat().st_size for file in cache.glob("*.p*"))
    assert cache_bytes <= limit + 8 * CACHE_ENTRY_BYTES  # a lagging rank may add one window
    assert 2 * SHARD_COUNT < count_tar_fetches(server) <= 3 * SHARD_COUNT + 8  # three epochs and a prefetch
    assert np.array_equal(batches, read_image_ids(local_shards, range(36)))


def test_cache_smaller_than_window_is_rejected(local_shards):
    with pytest.raises(UserError, match=r"data\.cache_gb to at least 0\.001"):
        read_image_ids(local_shards, [0], cache_gb=7 * CACHE_ENTRY_BYTES / 1e9)


def zero_first_half(entry):
    with entry.open("r+b") as file:
        file.write(bytes(CACHE_ENTRY_BYTES // 2))


def flip_bit(entry):
    """Flip one bit, and preserve the file's timestamps."""
    status, data = entry.stat(), bytearray(entry.read_bytes())
    data[0] ^= 1
    entry.write_bytes(data)
    os.utime(entry, ns=(status.st_atime_ns, status.st_mtime_ns))


def replace_with_other_entry(entry):
    shutil.copy(next(other for other in entry.parent.glob("*.pixels") if other != entry), entry)


@pytest.mark.parametrize(
    "corrupt", [zero_first_half, flip_bit, replace_with_other_entry, partial(os.truncate, length=100)]
)
def test_warm_cache_refetches_only_corrupt_entry(server, cache, corrupt):
    expected = read_image_ids(f"{server.url}/shards", range(12))
    corrupt(next(cache.glob("*.pixels")))
    assert np.array_equal(read_image_ids(f"{server.url}/shards", range(12)), expected)
    assert count_tar_fetches(server) == SHARD_COUNT + 1


def test_dataset_read_refills_corrupt_entries(local_shards, cache):
    dataset = open_dataset(str(local_shards), 8)
    images, _ = dataset.read(np.arange(IMAGE_COUNT))
    for entry in cache.glob("*.pixels"):
        zero_first_half(entry)
    assert np.array_equal(dataset.read(np.arange(IMAGE_COUNT))[0], images)


@pytest.mark.parametrize("damage", ["delete", "overwrite"])
def test_loader_refills_cache_lost_after_every_batch(local_shards, cache, damage):
    expected = read_image_ids(local_shards, range(14))
    with Loader(open_dataset(str(local_shards), 8), 0, 20, range(20)) as loader:
        for index, batch in enumerate(expected):
            assert np.array_equal(loader.read_batch(index)[0][:, 0, 0, 0], batch)
            if damage == "delete":
                shutil.rmtree(cache.parent, ignore_errors=True)
            for entry in cache.glob("*.pixels"):
                zero_first_half(entry)


def raise_no_locks(*arguments):
    raise OSError(errno.ENOLCK, "No locks available")


@pytest.mark.parametrize("lockf", [lambda *arguments: None, raise_no_locks])
@allow_fork
def test_shared_cache_works_without_cross_node_locks(local_shards, cache, monkeypatch, lockf):
    expected = read_image_ids(local_shards, range(24))
    shutil.rmtree(cache)
    monkeypatch.setattr(fcntl, "lockf", lockf)
    with ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as pool:
        nodes = [
            pool.submit(read_image_ids, local_shards, range(24), cache_gb=30 * CACHE_ENTRY_BYTES / 1e9)
            for _ in range(3)
        ]
        assert all(np.array_equal(node.result(), expected) for node in nodes)


def test_external_shards_are_indexed_without_locks(served_shards, monkeypatch):
    (served_shards / "index.json").unlink()
    monkeypatch.setattr(fcntl, "lockf", raise_no_locks)
    assert len(open_dataset(f"{served_shards}/*.tar", 8)) == IMAGE_COUNT


def test_data_larger_than_cache_is_decoded_once_across_nodes(local_shards, tmp_path, monkeypatch):
    expected, decode = read_image_ids(local_shards, range(24)), pyspng.load

    def decode_and_count(data):
        with (tmp_path / "decoded").open("ab") as log:
            log.write(b".")
        return decode(data)

    monkeypatch.setattr(pyspng, "load", decode_and_count)
    for node in range(0, 20, 5):
        monkeypatch.setenv("WBGAN_CACHE", str(tmp_path / f"node {node}"))
        dataset = open_dataset(str(local_shards), 8, cache_gb=39 * CACHE_ENTRY_BYTES / 1e9)
        for rows in range(node, node + 2), range(node + 2, node + 5):
            with Loader(dataset, 0, 20, rows, range(node, node + 5)) as loader:
                images, labels = map(np.array, zip(*map(loader.read_batch, range(24)), strict=True))
            assert np.array_equal(images[..., 0, 0, 0], expected[:, rows])
            assert np.array_equal(labels, expected[:, rows] % 3)
    assert 2 * IMAGE_COUNT <= (tmp_path / "decoded").stat().st_size <= 2.5 * IMAGE_COUNT  # with prefetching


def test_eviction_keeps_newest_files_within_limit_with_few_scans(tmp_path, monkeypatch):
    listings, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda directory: listings.append(directory) or scandir(directory))
    for index in range(1000):
        with reserve_space(tmp_path, 10, 6400):
            (entry := tmp_path / f"{index}.pixels").write_bytes(bytes(10))
        os.utime(entry, (index, index))
    assert len(listings) < 25
    remaining = sorted(int(entry.stem) for entry in tmp_path.glob("*.pixels"))
    assert 600 < len(remaining) <= 640
    assert remaining == list(range(1000 - len(remaining), 1000))


def test_unwritable_cache_raises(local_shards, cache):
    cache.parent.write_text("not a directory")
    with pytest.raises(UserError, match=r"cannot be written.*WBGAN_CACHE"):
        read_image_ids(local_shards, [0])


def test_empty_cache_variables_fall_back_to_home(monkeypatch, tmp_path):
    for name, value in {"WBGAN_CACHE": "", "XDG_CACHE_HOME": "", "HOME": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    assert get_cache_directory("shards") == tmp_path / ".cache/wbgan/shards"
