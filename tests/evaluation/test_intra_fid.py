"""The intra-class FID of image sets and generators. test_evaluator.py runs it on several processes."""

import numpy as np
import pytest
import scipy.linalg
import torch
from commands import evaluate_as_json, invoke_cli, train_demo
from PIL import Image

import wbgan_dist
from wbgan_dist import UserError
from wbgan_dist.checkpoint.records import read_evaluations
from wbgan_dist.evaluation.metrics import LabeledFeatures, compute_intra_class_distance

OPTIONS = {"extractor": "pixels", "metrics": "intra_fid"}
CONDITIONAL_SETTINGS = (
    "model.arch=wbgan model.conditional=true model.width=2 train.steps=1 train.batch_size=8 eval.every=1"
)


def compute_scipy_distance(real, fake):
    a, b = np.cov(real.T), np.cov(fake.T)
    cross = np.sqrt(scipy.linalg.eigvals(a @ b)).real.sum()
    return np.square(real.mean(0) - fake.mean(0)).sum() + np.trace(a + b) - 2 * cross


def write_classes(directory, levels, count=6):
    """Write `count` noisy images for each class. `levels` maps class names to mean pixel values."""
    for name, level in levels.items():
        (directory / name).mkdir(parents=True)
        for index, noise in enumerate(np.random.default_rng(level).integers(0, 40, (count, 8, 8, 3))):
            Image.fromarray((level + noise).astype(np.uint8)).save(directory / name / f"{name}{index}.png")
    return directory


def get_class_fids(result):
    return {name: entry["fid"] for name, entry in result["per_class"].items()}


def test_distances_match_scipy_for_classes_smaller_and_larger_than_feature_dim():
    random, counts = np.random.default_rng(0), {"a": (2, 3), "b": (5, 40), "c": (40, 4), "d": (30, 20)}
    real, fake = (
        {name: random.normal(size=(pair[side], 8)) * random.random(8) + side for name, pair in counts.items()}
        for side in (0, 1)
    )

    def shuffle_features(features, classes):
        labels = torch.tensor([classes.index(name) for name, rows in features.items() for _ in rows])
        order = random.permutation(len(labels))
        rows = torch.tensor(np.concatenate(list(features.values())))
        return LabeledFeatures(rows[order], labels[order], classes)

    result = compute_intra_class_distance(
        shuffle_features(real, list("abcd")), shuffle_features(fake, list("dbac"))
    )
    expected = {name: compute_scipy_distance(real[name], fake[name]) for name in counts}
    assert get_class_fids(result) == pytest.approx(expected, rel=1e-6)
    assert result["intra_fid"] == pytest.approx(np.mean(list(expected.values())), rel=1e-6)
    assert (result["per_class"]["b"]["real_samples"], result["per_class"]["b"]["samples"]) == (5, 40)


@pytest.mark.parametrize("as_shards", [False, True])
def test_exchanged_classes_have_zero_fid_and_high_intra_fid(as_shards, tmp_path):
    real = write_classes(tmp_path / "real", {"a": 20, "b": 200, "c": 100})
    fake = write_classes(tmp_path / "fake", {"a": 200, "b": 20, "c": 100})
    expected = wbgan_dist.evaluate(fake / "a", real / "a", extractor="pixels")["fid"]
    if as_shards:
        for directory in real, fake:
            invoke_cli("shard", directory, f"{directory}_shards", "--size=8", "--labels=folders")
        real, fake = f"{real}_shards", f"{fake}_shards"
    result = wbgan_dist.evaluate(fake, real, **OPTIONS)
    assert result["fid"] < 1e-4 < 50 < expected
    assert get_class_fids(result) == pytest.approx({"a": expected, "b": expected, "c": 0}, abs=1e-4)
    assert wbgan_dist.evaluate(fake, real, **OPTIONS) == result  # from the cached features
    lines = invoke_cli("eval", fake, "--real", real, "--extractor=pixels", "--metrics=intra_fid").splitlines()
    assert "intra-class FID" in lines[0] and lines[4].endswith("'c', 6 samples against 6")


def test_relabelled_real_images_miss_the_cache(tmp_path):
    real, fake = (write_classes(tmp_path / name, {"a": 20, "b": 200}) for name in ("real", "fake"))
    assert wbgan_dist.evaluate(fake, real, **OPTIONS)["intra_fid"] < 1e-4
    for source, target in ("ax", "ba", "xb"):
        (real / source).rename(real / target)
    assert wbgan_dist.evaluate(fake, real, **OPTIONS)["intra_fid"] > 50
    (real / "b").rename(real / "c")
    assert wbgan_dist.evaluate(fake, real, **OPTIONS)["per_class"]["c"]["real_samples"] == 6


def test_missing_and_single_image_classes_are_reported_and_omitted_from_mean(tmp_path):
    real = write_classes(tmp_path / "real", {"missing": 1, "shared": 20, "single": 100})
    fake = write_classes(tmp_path / "fake", {"shared": 200, "unknown": 2})
    write_classes(fake, {"single": 100}, count=1)
    result = wbgan_dist.evaluate(fake, real, **OPTIONS)
    expected = {"shared": result["intra_fid"], "missing": None, "single": None, "unknown": None}
    assert get_class_fids(result) == expected
    assert "omits 3 of 4 classes" in result["note"] and "'missing', 'single', 'unknown'" in result["note"]


def test_label_file_takes_precedence_over_directories(tmp_path):
    real = write_classes(tmp_path / "real", {"a": 20, "b": 200})
    fake = write_classes(tmp_path / "fake", {"x": 20, "y": 200})
    rows = [f"{path.relative_to(fake)},{'ab'[path.parent.name == 'y']}" for path in fake.rglob("*.png")]
    (fake / "metadata.csv").write_text("\n".join(["file_name,label", *rows]))
    assert get_class_fids(wbgan_dist.evaluate(fake, real, **OPTIONS)) == pytest.approx(
        {"a": 0, "b": 0}, abs=1e-4
    )


def test_invalid_requests_raise(tmp_path):
    real = write_classes(tmp_path / "real", {"a": 20, "b": 200})
    other = write_classes(tmp_path / "other", {"0": 20, "1": 200})
    invoke_cli("stats", real, tmp_path / "real.npz", "--extractor=pixels")
    invoke_cli("shard", real, unlabelled := tmp_path / "unlabelled", "--size=8")
    for source, reference, options, message in [
        (real / "a", real, {}, "a label for every image of .*real/a"),
        (real, tmp_path / "real.npz", {}, "needs real images with labels"),
        (real, unlabelled, {}, "needs real images with labels"),
        (unlabelled, real, {}, "needs samples with labels"),
        (other, real, {}, "samples have '0', '1' and the real images have 'a', 'b'"),
        (real, real, {"samples": 3}, "at least 4 samples for 2 classes"),
    ]:
        with pytest.raises(UserError, match=message):
            wbgan_dist.evaluate(source, reference, **OPTIONS, **options)


def test_training_and_eval_score_the_generator_like_its_saved_samples(shards, tmp_path):
    run = tmp_path / "run"
    train_demo(
        CONDITIONAL_SETTINGS, f"data.path={shards} run.dir={run} eval.samples=40 eval.metrics=intra_fid"
    )
    generator = wbgan_dist.load_generator(run)
    labels = generator.inputs(range(40))[1].tolist()
    for seed, (image, label) in enumerate(zip(generator.images(range(40)), labels, strict=True)):
        (directory := tmp_path / "samples" / list(generator.classes)[label]).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(directory / f"{seed}.png")
    expected = wbgan_dist.evaluate(tmp_path / "samples", shards, **OPTIONS)
    (result,) = evaluate_as_json(
        run, "--real", shards, "--extractor=pixels", "--metrics=intra_fid", "--samples=40"
    )
    for actual in result, read_evaluations(run)[-1]:
        assert get_class_fids(actual) == pytest.approx(get_class_fids(expected), rel=1e-5)
        assert actual["per_class"]["light"]["samples"] == sum(labels)
    invoke_cli("report", run, "--out", tmp_path / "report")
    invoke_cli("export", run, tmp_path / "export")
    assert "Intra-class FID" in (tmp_path / "export/README.md").read_text()


def test_unconditional_training_is_refused_before_its_first_step(shards, tmp_path):
    with pytest.raises(UserError, match=r"model\.conditional=true"):
        train_demo(f"data.path={shards} run.dir={tmp_path} model.width=2 eval.every=1 eval.metrics=intra_fid")
    assert not (tmp_path / "metrics.jsonl").exists()
