"""Shards that are sorted by class are rejected, and sharding them again mixes them."""

import pytest
from streams import make_flat_png, make_tar

import wbgan_dist
from wbgan_dist.data.dataset import open_dataset
from wbgan_dist.data_tools.shard import write_shards
from wbgan_dist.system.errors import UserError

pytestmark = pytest.mark.usefixtures("cache")


def test_sorted_tars_are_rejected_until_they_are_sharded_again(tmp_path):
    (tars := tmp_path / "tars").mkdir()
    for label in range(20):
        files = {}
        for index in range(50):
            files[f"{label}-{index}.png"] = make_flat_png(10 * label + 5, (32 + index, 32))
            files[f"{label}-{index}.cls"] = str(label).encode()
        (tars / f"{label:02}.tar").write_bytes(make_tar(files))
    settings = {"data.path": tars, "run.dir": tmp_path / "run", "train.steps": 1}
    with pytest.raises(UserError, match=r"sorted by class.* 6 of 20 classes"):
        wbgan_dist.train("demo", settings)

    write_shards(tars, tmp_path / "mixed", 16, shard_size=50, workers=1)
    mixed = open_dataset(str(tmp_path / "mixed"), 16)
    assert mixed.class_counts == [50] * 20
    mixed.check_classes_are_mixed()
