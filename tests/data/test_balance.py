"""`data.balance_classes` draws every class equally often, in an order that only the seed determines."""

from collections import Counter

import numpy as np
import pytest
from streams import CACHE_ENTRY_BYTES

from wbgan_dist.data.dataset import Loader, open_dataset
from wbgan_dist.system.errors import UserError

pytestmark = pytest.mark.usefixtures("cache")

CLASS_NAMES = ["common"] * 200 + ["few"] * 38 + ["rare"] * 2  # by image id


@pytest.fixture
def skewed_shards(shard):
    """40 shards in 5 windows of 48 images, so most windows have no shard with the rare class."""
    files = {f"{name}/{image_id}.png": image_id for image_id, name in enumerate(CLASS_NAMES)}
    return shard(files, labels="folders", shard_size=6)


def read_balanced_ids(path, batch_indices, rows=range(12), seed=0, **options):
    dataset = open_dataset(str(path), 8, **options)
    with Loader(dataset, seed, 12, rows, rows, balance_classes=True) as loader:
        images, labels = map(np.array, zip(*map(loader.read_batch, batch_indices), strict=True))
    image_ids = images[..., 0, 0, 0]
    assert np.array_equal(np.array(dataset.classes)[labels], np.array(CLASS_NAMES)[image_ids])
    return image_ids


def test_every_window_is_balanced_and_every_image_is_drawn(skewed_shards):
    windows = read_balanced_ids(skewed_shards, range(600)).reshape(-1, 48)
    for image_ids in windows:
        assert Counter(CLASS_NAMES[index] for index in image_ids) == {"common": 16, "few": 16, "rare": 16}
        assert len({index for index in image_ids if index < 200}) == 16
    counts = np.bincount(windows.ravel())
    assert len(counts) == 240 and counts.min() > 0
    assert counts[:200].max() <= 30  # once per epoch, even in the shards that supply the rare class


def test_order_is_independent_of_ranks_cache_and_resume_step(skewed_shards):
    expected = read_balanced_ids(skewed_shards, range(30))
    parts = [
        read_balanced_ids(skewed_shards, range(7, 30), rows, cache_gb=10 * CACHE_ENTRY_BYTES / 1e9)
        for rows in (range(5), range(5, 12))
    ]
    assert np.array_equal(np.hstack(parts), expected[7:])
    assert not np.array_equal(read_balanced_ids(skewed_shards, range(30), seed=1), expected)


def test_cache_must_hold_the_shards_of_all_classes(shard):
    shards = shard({f"{index}/{index}.png": index for index in range(72)}, labels="folders", shard_size=6)
    with pytest.raises(UserError, match="too small for one shuffle window"):
        read_balanced_ids(shards, range(1), cache_gb=10 * CACHE_ENTRY_BYTES / 1e9)
