"""`wbgan_dist.FrechetDistance`. Run as a script, this file is one process of a user's job."""

import json
import pickle
import sys

import numpy as np
import pytest
import torch
from torchmetrics import MetricCollection
from torchmetrics.image import FrechetInceptionDistance

import wbgan_dist
from wbgan_dist import FrechetDistance, UserError
from wbgan_dist.data.dataset import Dataset

FAKE, REAL = (
    torch.randint(0, high, (41, 3, 32, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(high))
    for high in (256, 200)
)


def compute_distance(images, real=None, **options):
    metric = FrechetDistance(real, **{"extractor": "pixels"} | options)
    if real is None:
        metric.update(REAL, real=True)
    for batch in images.split(20):
        metric.update(batch)
    return metric.compute().item()


def test_update_follows_reset_in_inference_mode():
    metric = FrechetDistance(extractor="pixels")
    with torch.inference_mode():  # as in Lightning's validation loop
        metric.reset()
    metric.update(REAL, real=True)
    metric.update(FAKE)
    assert metric.compute().item() == pytest.approx(compute_distance(FAKE))


@pytest.mark.parametrize(("has_real_path", "batch"), [(False, FAKE), (True, FAKE[:1]), (True, FAKE / 255)])
def test_rejected_call_keeps_the_accumulated_images(shards, has_real_path, batch):
    real = shards if has_real_path else None
    metric = FrechetDistance(real, extractor="pixels")
    if not has_real_path:
        metric.update(REAL, real=True)
    metric.update(FAKE)
    with pytest.raises(UserError):
        metric(batch)
    assert metric.compute().item() == pytest.approx(compute_distance(FAKE, real))


def test_equals_evaluate_and_shares_its_cache(shards, feature_weights, tmp_path, monkeypatch):
    from commands import invoke_cli

    options = {"extractor": "timm:test_resnet.r160_in1k@32", "weights": feature_weights}
    np.save(tmp_path / "fake.npy", FAKE.permute(0, 2, 3, 1).numpy())
    expected = pytest.approx(wbgan_dist.evaluate(tmp_path / "fake.npy", shards, **options)["fid"], rel=1e-5)
    assert compute_distance(FAKE, shards.with_name("images"), **options) == expected
    monkeypatch.delattr(Dataset, "read")
    assert compute_distance(FAKE, shards, **options) == expected
    invoke_cli(
        "stats", shards, tmp_path / "real.npz", *(f"--{name}={value}" for name, value in options.items())
    )
    assert compute_distance(FAKE, tmp_path / "real.npz", extractor=None, weights=feature_weights) == expected


def test_equals_torchmetrics_on_the_same_features():
    class Thumbnails(torch.nn.Module):
        num_features = 192

        def forward(self, images):
            return torch.nn.functional.avg_pool2d(images.double() / 255, 4).flatten(1)

    reference = FrechetInceptionDistance(Thumbnails())
    reference.update(REAL, real=True)
    reference.update(FAKE, real=False)
    assert compute_distance(FAKE) == pytest.approx(reference.compute().item(), rel=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("low", "high"), [(-1, 1), (0, 1), (0, 255)])
def test_floating_point_images_equal_uint8(low, high):
    images = (low + FAKE / 255 * (high - low)).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        assert compute_distance(images, value_range=[low, high]) == compute_distance(FAKE)


@pytest.mark.parametrize(
    ("images", "value_range", "message"),
    [
        (FAKE / 127.5 - 1, (0, 1), "4.% of their values are outside it"),
        (FAKE / 255, (-1, 1), "none of their values is in its lower half"),
        (FAKE / 255, (0, 255), "all black"),
        ((FAKE / 255).round().byte(), None, "uint8 range.*all black"),
    ],
)
def test_wrong_value_range_warns(images, value_range, message):
    with pytest.warns(UserWarning, match=message):
        compute_distance(images, value_range=value_range)


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (FAKE / 255, {}, r"value_range=\(-1, 1\)"),
        (FAKE.long(), {"value_range": (0, 255)}, "must be torch.uint8, got torch.int64"),
        (FAKE.permute(0, 2, 3, 1), {}, r"got \[20, 32, 32, 3\].*permute"),
        (FAKE[0], {}, r"got \[3, 32, 32\]"),
        (FAKE[:, :, :16], {}, "32x16 px, but the real or earlier images are 32 px"),
        (FAKE.to("meta"), {}, "Move the metric"),
        (FAKE[:1], {}, "at least 2 fake images"),
        (FAKE / 0, {"value_range": (0, 1)}, "NaN or infinite"),
        (FAKE, {"value_range": (1, 0)}, "LOW < HIGH"),
        (FAKE, {"size": 16}, "only if `real` is a path"),
        (FAKE, {"real": REAL}, "real must be str .* got Tensor"),
    ],
)
def test_invalid_input_raises(images, options, message):
    with pytest.raises(UserError, match=message):
        compute_distance(images, **options)


def test_real_path_fixes_the_shape_and_excludes_real_updates(shards):
    with pytest.raises(UserError, match="size=16"):
        compute_distance(FAKE[..., :16, :16], shards)
    assert compute_distance(FAKE[..., :16, :16], shards, size=16) > 0
    with pytest.raises(UserError, match="Omit that path, or real=True"):
        FrechetDistance(shards, extractor="pixels").update(REAL, real=True)


def test_survives_casts_copies_and_resets_inside_a_module(shards):
    images = shards.with_name("images")
    collection = MetricCollection({"fid": FrechetDistance(images, extractor="pixels")}).to(torch.bfloat16)
    collection.update(REAL)
    collection.reset()
    collection.update(FAKE[:16])
    collection = pickle.loads(pickle.dumps(collection.clone()))
    collection.update(FAKE[16:])
    assert collection.compute()["fid"].item() == pytest.approx(compute_distance(FAKE, images), rel=1e-6)
    assert not collection.state_dict() and not list(collection.parameters())


def test_two_processes_with_unequal_batches_match_one_process(shards):
    from commands import run_wbgan

    output = run_wbgan(shards, processes=2, program=[__file__]).stdout
    expected = pytest.approx([compute_distance(FAKE, shards), compute_distance(FAKE)], rel=1e-6)
    assert json.loads(output.splitlines()[-1]) == [expected, expected]


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    rank, results = torch.distributed.get_rank(), [None, None]
    with_path, with_updates = (FrechetDistance(real, extractor="pixels") for real in (sys.argv[1], None))
    for metric in with_path, with_updates:
        metric.update(FAKE.tensor_split([7])[rank])
    if rank == 1:
        with_updates.update(REAL, real=True)
    torch.distributed.all_gather_object(results, [with_path.compute().item(), with_updates.compute().item()])
    if rank == 0:
        print(json.dumps(results))
    torch.distributed.destroy_process_group()
