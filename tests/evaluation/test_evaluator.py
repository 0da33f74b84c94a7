"""The evaluator as the trainer uses it. Run as a script, this file is one process of a job."""

import itertools
import json
import os
import random
import sys
from functools import partial
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from sklearn.datasets import load_digits

from wbgan_dist.config.shape import Shape
from wbgan_dist.distributed.context import DistributedContext, get_distributed_context
from wbgan_dist.evaluation.evaluator import Evaluator, resolve_extractor_name
from wbgan_dist.evaluation.extractors import HubWeights
from wbgan_dist.evaluation.features import make_image_source, make_label_source
from wbgan_dist.system.errors import StopRequestedError, UserError

SINGLE_PROCESS = DistributedContext(0, 1, 0, torch.device("cpu"), None)
TINY_MODEL = "test_resnet.r160_in1k"
METRIC_KEYS = ("fid", "intra_fid", "kid", "kid_std", "is", "is_std", "precision", "recall")


class DigitImages:
    shape, classes = Shape(8, 8), ("even", "odd")

    def __init__(self, start, stop):
        self.pixels = (15 * load_digits().images[start:stop, :, :, None]).astype(np.uint8).repeat(3, axis=3)
        self.labels = load_digits().target[start:stop] % 2
        self.fingerprint, self.reads = f"{start}-{stop}", []

    def __len__(self):
        return len(self.pixels)

    def read(self, indices):
        self.reads += indices.tolist()
        return self.pixels[indices], None

    def read_labels(self, indices):
        return self.labels[indices]


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("WBGAN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def save_random_weights(path, seed=0):
    torch.manual_seed(seed)
    save_file(timm.create_model(TINY_MODEL).state_dict(), path)
    return path


def evaluate_digits(real, count=50, **options):
    fake = DigitImages(900, 1200)
    return Evaluator(real, SINGLE_PROCESS, **{"extractor": "pixels"} | options).compute_metrics(
        make_image_source(fake), count, label_source=make_label_source(fake)
    )


def test_result_has_metadata_and_small_sample_note():
    result = evaluate_digits(DigitImages(0, 300), 193)
    assert json.loads(json.dumps(result)) == result
    expected = {"extractor": "pixels", "samples": 193, "real_samples": 300, "data_fingerprint": "0-300"}
    assert result.items() >= expected.items() and "note" not in result
    assert "192 images are too few for 192 features" in evaluate_digits(DigitImages(0, 300), 192)["note"]
    assert "60 images are too few" in evaluate_digits(DigitImages(0, 60), 300)["note"]


def test_cached_statistics_give_same_metrics_without_reading_reals():
    first, second = DigitImages(0, 100), DigitImages(0, 100)
    assert evaluate_digits(first, metrics=["kid", "pr"]) == evaluate_digits(second, metrics=["kid", "pr"])
    assert (first.reads, second.reads) == (list(range(100)), [])


def test_cache_misses_for_other_images_weights_or_metrics(tmp_path):
    def reads_real_images(real, **options):
        evaluate_digits(real, 4, **options)
        return bool(real.reads)

    timm_options = {"extractor": f"timm:{TINY_MODEL}", "weights": tmp_path / "tiny.safetensors"}
    save_random_weights(timm_options["weights"])
    assert reads_real_images(DigitImages(0, 10), **timm_options) and not reads_real_images(
        DigitImages(0, 10), **timm_options
    )
    assert reads_real_images(DigitImages(1, 11), **timm_options)
    assert reads_real_images(DigitImages(0, 10))
    assert reads_real_images(DigitImages(0, 10), metrics=["kid"], **timm_options)
    save_random_weights(timm_options["weights"], seed=1)
    assert reads_real_images(DigitImages(0, 10), **timm_options)


def test_corrupt_or_unwritable_cache_does_not_change_result(cache_directory, monkeypatch):
    expected = evaluate_digits(DigitImages(0, 100))
    (file,) = cache_directory.rglob("*.npz")
    file.write_bytes(file.read_bytes()[:1000])
    assert evaluate_digits(DigitImages(0, 100)) == expected
    monkeypatch.setenv("WBGAN_CACHE", str(file))
    assert evaluate_digits(DigitImages(0, 100)) == expected


def test_statistics_with_corrupt_byte_are_recomputed(cache_directory):
    expected = evaluate_digits(DigitImages(0, 100))
    (file,) = cache_directory.rglob("*.npz")
    content = file.read_bytes()
    for offset in [*range(0, 200, 7), len(content) // 2, *range(-200, 0, 7)]:
        corrupted = bytearray(content)
        corrupted[offset] ^= 0x41
        file.write_bytes(corrupted)
        assert evaluate_digits(DigitImages(0, 100)) == expected


def test_statistics_cached_by_release_0_1_are_ignored(cache_directory):
    """Release 0.1.0 keyed the cache by the metadata alone, and did not verify decoded shards."""
    black = DigitImages(0, 100)
    black.pixels[:] = 0
    metadata = Evaluator(black, SINGLE_PROCESS, extractor="pixels").metadata
    evaluate_digits(black)
    (file,) = cache_directory.rglob("*.npz")
    file.rename(file.with_stem(sha256(json.dumps(metadata, sort_keys=True).encode()).hexdigest()))
    evaluate_digits(real := DigitImages(0, 100))
    assert real.reads


def test_greyscale_matches_rgb_and_statistics_are_cached_per_shape(tmp_path):
    def make_wide_images(start, stop, channels):
        images = DigitImages(start, stop)
        images.pixels, images.shape = images.pixels[:, :4, :, :channels], Shape(4, 8, channels)
        return images

    timm_options = {
        "extractor": f"timm:{TINY_MODEL}",
        "weights": save_random_weights(tmp_path / "tiny.safetensors"),
    }
    evaluate_digits(DigitImages(0, 8), 4, **timm_options)
    results = []
    for channels in 3, 1:
        evaluator = Evaluator(real := make_wide_images(0, 8, channels), SINGLE_PROCESS, **timm_options)
        results.append(evaluator.compute_metrics(make_image_source(make_wide_images(8, 16, channels)), 8))
        assert real.reads
    assert results[0] | {"channels": 1} == results[1]
    assert results[1]["resolution"] == "8x4"
    evaluator.save_statistics(saved := tmp_path / "real.npz")
    assert resolve_extractor_name(saved, None, Shape(4, 8, 1)) == timm_options["extractor"]
    for other in Shape(8, 4, 1), Shape(4, 8, 3):
        with pytest.raises(UserError, match="has statistics for 8x4 px in grey"):
            resolve_extractor_name(saved, None, other)


def test_errors_contain_no_url_credentials(monkeypatch):
    url = "https://me:hush@127.0.0.1/file.npz?token=hush"

    def raise_forbidden(self):
        raise OSError(f"403 Forbidden for url: {url}")

    monkeypatch.setattr(HubWeights, "fetch", raise_forbidden)
    timm_options = f"timm:{TINY_MODEL}"
    for real, options in [
        (Path(url), {}),
        (DigitImages(0, 9), {"weights": Path(url)}),
        (DigitImages(0, 9), {"weights": Path(url), "extractor": timm_options}),
        (DigitImages(0, 9), {"extractor": timm_options}),
    ]:
        with pytest.raises(UserError, match=r"127\.0\.0\.1/file\.npz") as caught:
            evaluate_digits(real, **options)
        assert "hush" not in str(caught.value)


def test_evaluation_preserves_global_random_state(tmp_path):
    def get_random_states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    weights, real = save_random_weights(tmp_path / "tiny.safetensors"), DigitImages(0, 10)
    before = get_random_states()
    evaluate_digits(real, 10, extractor=f"timm:{TINY_MODEL}", weights=weights, metrics=["kid", "is", "pr"])
    assert get_random_states() == before and torch.is_grad_enabled()


@pytest.mark.parametrize(("count", "upper_bound"), [(5, 1), (25, 3)])
def test_note_states_inception_score_upper_bound(count, upper_bound, tmp_path):
    timm_options = {
        "extractor": f"timm:{TINY_MODEL}",
        "weights": save_random_weights(tmp_path / "tiny.safetensors"),
    }
    assert (
        f"cannot exceed {upper_bound},"
        in evaluate_digits(DigitImages(0, 10), count, metrics=["is"], **timm_options)["note"]
    )
    assert "Inception" not in evaluate_digits(DigitImages(0, 10), count, **timm_options)["note"]


def test_pass_aborted_by_unexpected_error_caches_nothing():
    evaluator = Evaluator(DigitImages(0, 100), SINGLE_PROCESS, extractor="pixels")
    checks = iter(range(2))
    with pytest.raises(StopIteration):
        evaluator.compute_metrics(
            make_image_source(DigitImages(900, 1200)), 50, check=lambda wait_seconds: next(checks)
        )
    real = DigitImages(0, 100)
    assert evaluate_digits(real) == evaluator.compute_metrics(make_image_source(DigitImages(900, 1200)), 50)
    assert len(real.reads) == 100


def stop_at_check(check_index):
    indices = itertools.count()

    def check(wait_seconds):
        if next(indices) == check_index:
            raise StopRequestedError

    return check


def score_with_interruptions(context, cache_directory):
    """The scores, and the indices of the real images that this process has read."""
    os.environ["WBGAN_CACHE"], real = str(cache_directory), DigitImages(0, 100)
    evaluate = partial(
        Evaluator, real, context, extractor="pixels", metrics=["kid", "intra_fid"], batch_size=8
    )
    images, labels = make_image_source(fake := DigitImages(900, 1200)), make_label_source(fake)
    for _ in range(2):
        with pytest.raises(StopRequestedError):
            evaluate().compute_metrics(images, 50, stop_at_check(1), labels)
    return evaluate().compute_metrics(images, 50, label_source=labels), real.reads


def assert_equals_uninterrupted_score(results):
    expected = evaluate_digits(DigitImages(0, 100), metrics=["kid", "intra_fid"], batch_size=8)
    assert sorted(index for _, indices in results for index in indices) == list(range(100))
    for key in "fid", "kid", "intra_fid":
        assert results[0][0][key] == pytest.approx(expected[key])


def test_interrupted_pass_keeps_its_real_statistics(tmp_path):
    results = [score_with_interruptions(SINGLE_PROCESS, tmp_path / "interrupted")]
    os.environ["WBGAN_CACHE"] = str(tmp_path / "uninterrupted")
    assert_equals_uninterrupted_score(results)
    assert not list(tmp_path.rglob("*.partial.npz"))


def test_statistics_files_interoperate_with_other_tools(tmp_path):
    real = DigitImages(0, 300)
    points = real.pixels.transpose(0, 3, 1, 2).reshape(300, -1) / 255
    Evaluator(real, SINGLE_PROCESS, extractor="pixels").save_statistics(tmp_path / "saved.npz")
    with np.load(tmp_path / "saved.npz") as saved:
        np.testing.assert_allclose(saved["mu"], points.mean(0), atol=1e-7)
        np.testing.assert_allclose(saved["sigma"], np.cov(points.T), atol=1e-7)
    assert evaluate_digits(tmp_path / "saved.npz").items() >= evaluate_digits(real).items()

    np.savez_compressed(tmp_path / "external.npz", mu=points.mean(0), sigma=np.cov(points.T))
    result = evaluate_digits(tmp_path / "external.npz")
    assert (
        result["fid"] == pytest.approx(evaluate_digits(real)["fid"], rel=1e-5)
        and result["real_samples"] is None
    )


@pytest.mark.parametrize(
    ("arrays", "metric", "message"),
    [
        ({"mu": np.zeros(5), "sigma": np.eye(5)}, "fid", "has 5 features, but pixels outputs 192"),
        ({"mu": np.zeros(192)}, "fid", "does not contain mu and sigma"),
        ({"mu": np.zeros(192), "sigma": np.ones(192)}, "fid", "square matrix"),
        ({"mu": np.full(192, np.nan), "sigma": np.eye(192)}, "fid", "finite"),
        ({"mu": np.array([{}]), "sigma": np.eye(192)}, "fid", "allow_pickle=False"),
        ({"mu": np.zeros(192), "sigma": np.eye(192)}, "kid", "has no features.*real images as --real.$"),
    ],
)
def test_invalid_statistics_file_raises(arrays, metric, message, tmp_path):
    np.savez(tmp_path / "real.npz", **arrays)
    with pytest.raises(UserError, match=message):
        evaluate_digits(tmp_path / "real.npz", metrics=[metric])


def test_statistics_from_other_weights_raise(tmp_path):
    timm_options = {
        "extractor": f"timm:{TINY_MODEL}",
        "weights": save_random_weights(tmp_path / "tiny.safetensors"),
    }
    Evaluator(DigitImages(0, 10), SINGLE_PROCESS, **timm_options).save_statistics(tmp_path / "real.npz")
    save_random_weights(timm_options["weights"], seed=1)
    with pytest.raises(UserError, match="was computed with"):
        evaluate_digits(tmp_path / "real.npz", **timm_options)


@pytest.mark.parametrize(
    ("metric", "real", "count", "message"),
    [
        ("fdi", 10, 10, "no metric named 'fdi'"),
        ("is", 10, 10, "needs a classifier"),
        ("fid", 1, 10, "at least 2 real images"),
        ("pr", 10, 3, "at least 4 samples"),
    ],
)
def test_invalid_metric_request_raises(metric, real, count, message):
    with pytest.raises(UserError, match=message):
        evaluate_digits(DigitImages(0, real), count, metrics=[metric])


def evaluate_on_all_ranks(context, directory):
    """Evaluate without a shared file system: only rank 0 has the weights, and caches are per rank."""
    os.environ["WBGAN_CACHE"] = str(directory / f"cache-{context.world_size}-{context.rank}")
    weights = directory / ("tiny.safetensors" if context.is_main else "absent")
    options = {
        "extractor": f"timm:{TINY_MODEL}",
        "weights": weights,
        "metrics": ["kid", "is", "pr", "intra_fid"],
        "batch_size": 4,
    }
    observations = {}
    for count in 37, 5:  # with 5, only rank 0 has cached statistics, and one rank gets no batch
        real, fake, checks = DigitImages(0, 41), DigitImages(900, 900 + count), []
        evaluator = Evaluator(real, context, **options)
        result = evaluator.compute_metrics(
            make_image_source(fake), count, checks.append, make_label_source(fake)
        )
        observations[str(count)] = {
            "result": result,
            "real": real.reads,
            "fake": fake.reads,
            "checks": len(checks),
        }

    def read_or_fail(indices):
        if 36 in indices:
            raise UserError("image 36 is corrupt")
        return make_image_source(real)(indices)

    with pytest.raises(UserError, match="image 36 is corrupt"):
        evaluator.compute_metrics(read_or_fail, 37, label_source=make_label_source(real))
    return context.all_gather_object(observations)


def test_three_processes_read_each_image_once_and_match_one_process(tmp_path):
    from commands import run_wbgan

    save_random_weights(tmp_path / "tiny.safetensors")
    (single_process,) = evaluate_on_all_ranks(SINGLE_PROCESS, tmp_path)
    output = run_wbgan(tmp_path, processes=3, program=[__file__]).stdout
    ranks, interrupted = json.loads(output.splitlines()[-1])
    assert_equals_uninterrupted_score(interrupted)
    for count, expected in single_process.items():
        observations = [rank[count] for rank in ranks]
        assert [index for observed in observations for index in observed["fake"]] == list(range(int(count)))
        assert [index for observed in observations for index in observed["real"]] == expected["real"]
        assert all(
            (observed["result"], observed["checks"]) == (observations[0]["result"], observations[0]["checks"])
            for observed in observations
        )
        for key in METRIC_KEYS:
            assert observations[0]["result"][key] == pytest.approx(expected["result"][key], rel=1e-5)
    assert any(not rank["5"]["fake"] for rank in ranks)


if __name__ == "__main__":
    observations = evaluate_on_all_ranks(get_distributed_context(), Path(sys.argv[1]))
    interrupted = get_distributed_context().all_gather_object(
        score_with_interruptions(get_distributed_context(), Path(sys.argv[1], "interrupted"))
    )
    if get_distributed_context().is_main:
        print(json.dumps([observations, interrupted]))
