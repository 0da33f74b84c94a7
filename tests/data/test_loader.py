"""Batch order, batch shape, and external WebDataset shards."""

import io
import json
import multiprocessing
import pickle
import tarfile
from pathlib import Path

import numpy as np
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from streams import CACHE_ENTRY_BYTES, IMAGE_COUNT, read_image_ids

from wbgan_dist.config.shape import Shape
from wbgan_dist.data.dataset import Loader, open_dataset
from wbgan_dist.data.order import get_window
from wbgan_dist.data_tools.shard import write_shards
from wbgan_dist.system.errors import UserError

pytestmark = pytest.mark.usefixtures("cache")


def write_external_shard(path, samples):
    path.parent.mkdir(exist_ok=True)
    with webdataset.TarWriter(str(path)) as writer:
        for key, members in samples.items():
            writer.write({"__key__": str(key), **members})
    return path


def make_grey_image(level, size=(8, 8)):
    return Image.new("RGB", size, (level,) * 3)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=30), st.integers(-1, 2**64), st.integers(0, 10**6))
def test_every_epoch_uses_every_image_once(sizes, seed, epoch):
    shard_offsets, indices = np.cumsum([0, *sizes]), []
    while len(indices) < sum(sizes):
        indices += get_window(epoch * sum(sizes) + len(indices), shard_offsets, seed).indices.tolist()
    assert sorted(indices) == list(range(sum(sizes)))


def test_epochs_are_reshuffled_and_keep_labels(local_shards):
    with Loader(open_dataset(str(local_shards), 8), 0, 32, range(32)) as loader:
        images, labels = map(np.concatenate, zip(*map(loader.read_batch, range(15)), strict=True))
    first, second = images[:, 0, 0, 0].reshape(2, IMAGE_COUNT).tolist()
    assert sorted(first) == sorted(second) == list(range(IMAGE_COUNT))
    assert first != second
    assert first != read_image_ids(local_shards, range(12), seed=1).ravel().tolist()
    assert np.array_equal(labels, images[:, 0, 0, 0] % 3)


def test_order_is_independent_of_ranks_cache_and_resume_step(local_shards):
    expected = read_image_ids(local_shards, range(30))
    cache_gb = 9 * CACHE_ENTRY_BYTES / 1e9
    parts = [
        read_image_ids(local_shards, range(7, 30), rows=range(start, start + 5), cache_gb=cache_gb)
        for start in range(0, 20, 5)
    ]
    assert np.array_equal(np.hstack(parts), expected[7:])


def test_shard_smaller_than_batch_serves_eight_ranks(tmp_path):
    tar = write_external_shard(
        tmp_path / "one.tar", {image_id: {"png": make_grey_image(image_id)} for image_id in range(3)}
    )
    batches = np.hstack(
        [read_image_ids(tar, range(3), batch_size=8, rows=range(rank, rank + 1)) for rank in range(8)]
    )
    assert np.sort(batches.reshape(8, 3)).tolist() == [[0, 1, 2]] * 8


def test_killed_worker_raises(local_shards):
    with Loader(open_dataset(str(local_shards), 8), 0, 20, range(20)) as loader:
        for worker in multiprocessing.active_children():
            worker.kill()
        with pytest.raises(UserError, match="was killed"):
            loader.read_batch(0)


def test_indexed_shards_downscale_but_reject_upscaling_and_newer_version(served_shards):
    assert open_dataset(str(served_shards), 4).read(np.arange(9))[0].shape == (9, 4, 4, 3)
    with pytest.raises(UserError, match="--size 16"):
        open_dataset(str(served_shards), 16)
    (index := served_shards / "index.json").write_text(
        json.dumps(json.loads(index.read_text()) | {"version": 4})
    )
    with pytest.raises(UserError, match="format version 4"):
        open_dataset(str(served_shards), 8)


@pytest.mark.parametrize("pattern", ["", "/*.tar", "/{0..2}.tar"])
def test_uneven_external_shards_are_indexed_once(served_shards, server, pattern):
    for name, image_ids in enumerate([range(1), range(1, 4), range(4, 20)]):
        samples = {
            image_id: {
                "png": make_grey_image(image_id, (9 + image_id, 30 - image_id)),
                "cls": image_id % 2,
                "json": {},
            }
            for image_id in image_ids
        }
        write_external_shard(served_shards.parent / f"external/{name}.tar", samples)
    url = f"{server.url}/external{pattern}"
    dataset = open_dataset(url, None)
    assert (len(dataset), dataset.shape, dataset.classes) == (20, Shape(15, 15), ["0", "1"])
    assert dataset.fingerprint == open_dataset(f"{served_shards.parent}/external{pattern}", None).fingerprint
    assert sorted(read_image_ids(url, [0])[0]) == list(range(20))
    assert server.fetches["2.tar"] == 2


def test_changed_external_shard_is_indexed_again(tmp_path):
    for count in (2, 30):
        tar = write_external_shard(
            tmp_path / "a.tar", {image_id: {"jpg": make_grey_image(image_id)} for image_id in range(count)}
        )
        assert len(open_dataset(str(tar), 8)) == count


@pytest.mark.parametrize("tail", [b"", b"x" * 512 + bytes(10240)])
def test_external_shard_corrupt_at_header_is_rejected(tmp_path, tail):
    tar = write_external_shard(
        tmp_path / "a.tar", {image_id: {"png": make_grey_image(image_id)} for image_id in range(4)}
    )
    with tarfile.open(fileobj=io.BytesIO(data := tar.read_bytes())) as archive:
        tar.write_bytes(data[: archive.getmembers()[2].offset] + tail)
    with pytest.raises(UserError, match=r"a\.tar is damaged"):
        open_dataset(str(tar), 8)


def test_external_shard_reports_ignored_images_and_loads_no_pickle(tmp_path, capsys):
    class UnpicklingDetector:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    samples = {
        0: {
            "png": make_grey_image(1),
            "mask.png": make_grey_image(2),
            "pkl": pickle.dumps(UnpicklingDetector()),
        },
        1: {"txt": "no image"},
    }
    assert read_image_ids(write_external_shard(tmp_path / "a.tar", samples), [0], batch_size=2).tolist() == [
        [1, 1]
    ]
    assert "Ignoring 2 " in capsys.readouterr().err
    assert not (tmp_path / "unpickled").exists()
    with pytest.raises(UserError, match=r"a\.1\.png and a\.2\.png"):
        open_dataset(
            str(
                write_external_shard(
                    tmp_path / "b.tar", {"a": {"1.png": make_grey_image(1), "2.png": make_grey_image(2)}}
                )
            ),
            8,
        )
    with pytest.raises(UserError, match=r"0\.jpg in \S+c\.tar cannot be decoded"):
        open_dataset(str(write_external_shard(tmp_path / "c.tar", {0: {"jpg": b"<html>"}})), 8)


def test_grey_rectangles_downscale_but_reject_other_aspect_or_channels(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 4, 8), np.uint8)
    (source := tmp_path / "source").mkdir()
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(source / f"{index}.png")
    write_shards(source, output_directory := tmp_path / "out", "8x4", channels=1)
    with Loader(open_dataset(str(output_directory), None), 0, 6, range(6)) as loader:
        assert sorted(loader.read_batch(0)[0].tolist()) == sorted(pixels[..., None].tolist())
    assert open_dataset(str(output_directory), Shape(2, 4, 1)).read(np.arange(6))[0].shape == (6, 2, 4, 1)
    for shape, hint in [
        (Shape(4, 4, 1), r"--size 4\.$"),
        (Shape(4, 8, 3), "--size 8x4 --channels 3"),
    ]:
        with pytest.raises(UserError, match=f"are 8x4 px in grey.*{hint}"):
            open_dataset(str(output_directory), shape)


def test_shapes_of_equal_area_use_separate_cache_entries(tmp_path):
    halves = Image.fromarray(np.repeat([[0] * 6 + [255] * 6], 12, 0).astype(np.uint8))
    tar = str(write_external_shard(tmp_path / "a.tar", {0: {"png": halves}}))
    for shape in Shape(12, 2, 1), Shape(2, 12, 1):
        image = open_dataset(tar, shape).read([0])[0][0, ..., 0]
        assert image.tolist() == [[0] * (shape.width // 2) + [255] * (shape.width // 2)] * shape.height
