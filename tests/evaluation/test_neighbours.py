import io
import json

import numpy as np
import pytest
import torch
from commands import invoke_cli, run_wbgan, train_demo
from PIL import Image, ImageFilter
from scipy.spatial.distance import cdist

from wbgan_dist.checkpoint.networks import find_generators, load_generator
from wbgan_dist.evaluation.neighbours import SPACES, THUMBNAIL_SIZE, NeighbourSearch
from wbgan_dist.sampling.export import export_generator
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.pixels import to_numpy

COARSE = np.random.default_rng(0).integers(0, 256, (680, 4, 4, 1)) * 0.7
COARSE = COARSE + np.random.default_rng(1).integers(0, 76, (680, 4, 4, 3))
IMAGES = np.stack([Image.fromarray(pixels.astype(np.uint8)).resize((32, 32)) for pixels in COARSE])
TRAINING, NOVEL = IMAGES[:600], IMAGES[600:]


def recompress_images(images, quality=75):
    def recompress(pixels):
        Image.fromarray(pixels).save(file := io.BytesIO(), "jpeg", quality=quality)
        return Image.open(file)

    return np.stack(list(map(recompress, images)))


@pytest.fixture
def run_neighbours(tmp_path):
    def run_neighbours(samples, real=TRAINING, *options):
        np.save(tmp_path / "samples.npy", samples)
        np.save(tmp_path / "real.npy", real)
        arguments = tmp_path / "samples.npy", "--real", tmp_path / "real.npy", "--out", tmp_path / "out.png"
        return json.loads(invoke_cli("neighbours", *arguments, "--extractor=pixels", "--json", *options))

    return run_neighbours


def test_known_copies_are_counted_and_framed(run_neighbours, tmp_path):
    copies = [TRAINING[:2], TRAINING[300:302, :, ::-1], recompress_images(TRAINING[-2:, :, ::-1], 30)]
    result = run_neighbours(np.concatenate([*copies, NOVEL[:54]]))
    assert (result["copied"], result["samples"], result["real_samples"]) == (0.1, 60, 600)
    red = (np.asarray(Image.open(tmp_path / "out.png"))[60::100, 2] == (255, 0, 0)).all(axis=1)
    assert red.tolist() == [True] * 6 + [False] * 2


def test_novel_blurred_and_blank_images_are_not_flagged(run_neighbours):
    blurry = [Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(5)) for pixels in NOVEL]
    means = TRAINING[:80].reshape(20, 4, 32, 32, 3).mean(axis=1).astype(np.uint8)
    result = run_neighbours(np.concatenate([NOVEL, np.stack(blurry), means, np.full_like(NOVEL[:1], 128)]))
    assert result["copied"] == result["close"] == result["real_close"] == 0


def test_copies_are_detected_despite_training_duplicates(run_neighbours):
    originals = TRAINING[:100]
    real = np.concatenate(
        [originals, originals[:, :, ::-1], recompress_images(originals), originals[:1].repeat(300, axis=0)]
    )
    result = run_neighbours(np.concatenate([recompress_images(originals[:10], 30), NOVEL[:30]]), real)
    assert result["copied"] == 0.25 and result["real_close"] > 0.9


def test_similar_image_is_close_but_not_copied(run_neighbours):
    blends = (0.75 * TRAINING[:60] + 0.25 * NOVEL[:60]).astype(np.uint8)
    result = run_neighbours(
        np.concatenate([blends[40:], TRAINING[-5:]]), np.concatenate([TRAINING, blends[:40]])
    )
    assert result["copied"] == 0.2 and result["close"] > 0.5


def test_novel_images_in_tight_clusters_are_not_flagged(run_neighbours):
    images = (0.95 * TRAINING[np.arange(240) % 8] + 0.05 * IMAGES[-240:]).astype(np.uint8)
    assert run_neighbours(np.concatenate([images[200:], images[:10]]), images[:200])["copied"] == 0.2


def test_novel_images_in_dense_dataset_are_not_flagged(run_neighbours):
    """In three dimensions, one new image in eight is twice as near to one neighbour as to any other."""
    colours = np.random.default_rng(0).integers(0, 256, (500, 1, 1, 3), np.uint8).repeat(8, 1).repeat(8, 2)
    assert run_neighbours(colours[:300], colours[300:])["copied"] < 0.03


def test_chunked_search_matches_scipy():
    rows = torch.randn(90, 3 * THUMBNAIL_SIZE**2 + 5, generator=torch.Generator().manual_seed(0))
    queries, real = rows[:20].view(10, 2, -1), rows[20:]
    search = NeighbourSearch(queries, torch.tensor([-1] * 7 + [0, 1, 2]))
    for chunk in real.split(23):
        search.add(chunk)
    matches = search.compute_matches()
    for space, columns in enumerate(SPACES.values()):
        distances = np.minimum(
            *(cdist(queries[:7, orientation, columns], real[:, columns]) for orientation in (0, 1))
        )
        assert matches.neighbours[:, space].tolist() == distances.argsort()[:, :2].tolist()
        assert search.distances[space, :7].numpy() == pytest.approx(np.sort(distances)[:, :2], abs=1e-3)


def test_two_processes_match_one(run_neighbours, tmp_path):
    expected = run_neighbours(np.concatenate([recompress_images(TRAINING[::2][:250]), NOVEL]))
    arguments = (
        expected["source"],
        "--real",
        expected["real"],
        "--out",
        tmp_path / "two.png",
        "--extractor=pixels",
    )
    assert json.loads(run_wbgan("neighbours", *arguments, "--json", processes=2).stdout) == expected
    assert (tmp_path / "two.png").read_bytes() == (tmp_path / "out.png").read_bytes()


def test_larger_colour_samples_are_compared_with_grey_rectangular_shards(tmp_path):
    np.save(tmp_path / "real.npy", TRAINING[:50])
    np.save(tmp_path / "samples.npy", np.concatenate([TRAINING[:2, :, ::-1], NOVEL[:6]]))
    invoke_cli("shard", tmp_path / "real.npy", tmp_path / "shards", "--size=24x16", "--channels=1")
    arguments = tmp_path / "samples.npy", "--real", tmp_path / "shards", "--out", tmp_path / "out.jpg"
    assert "25.0% of 8 samples are copies" in invoke_cli("neighbours", *arguments, "--extractor=pixels")


def test_export_and_card_report_the_copies_of_their_step(shards, tmp_path, capsys):
    def export_step(step):
        capsys.readouterr()
        export_generator(find_generators(run, step=step)[0], tmp_path / "export", overwrite=True)
        return capsys.readouterr().err, (tmp_path / "export/README.md").read_text()

    run = tmp_path / "run"
    settings = "model.width=2 train.batch_size=4 log.trackers= log.samples_every=0 eval.every=0"
    settings += f" train.steps=2 checkpoint.every=1 data.path={shards} run.dir={run}"
    train_demo(settings)
    np.save(tmp_path / "real.npy", [*TRAINING[:50], *to_numpy(load_generator(run).images(range(2)))])
    for step, real in {1: shards, 2: tmp_path / "real.npy"}.items():
        options = f"--step={step} --samples=8 --extractor=pixels --out={tmp_path}/{step}.png"
        invoke_cli("neighbours", run, "--real", real, *options.split())

    stderr, card = export_step(1)
    assert "neighbours" not in stderr and "no copies of 96 real images among 8" in card
    stderr, card = export_step(2)
    assert "of the samples of step 2 copy" in stderr and "of 8 samples were copies" in card
    assert str(tmp_path) not in card
    load_generator(run)
    assert "of the samples of step 2 copy" in capsys.readouterr().err

    np.save(tmp_path / "other.npy", TRAINING[:50])
    invoke_cli("shard", tmp_path / "other.npy", tmp_path / "other", "--size=32")
    options = f"--step=1 --samples=8 --extractor=pixels --out={tmp_path}/other.png"
    assert (
        "not trained on"
        in run_wbgan("neighbours", run, "--real", tmp_path / "other", *options.split()).stderr
    )
    assert "no copies of 96 real images" in export_step(1)[1]

    train_demo(settings, "run.resume_step=1 train.lr=0.01 run.allow_changes=train.lr")
    stderr, card = export_step(2)
    assert "neighbours" not in stderr and "has not been checked" in card


def test_existing_output_requires_overwrite(run_neighbours, tmp_path):
    (tmp_path / "out.png").write_text("user content")
    with pytest.raises(UserError, match="--overwrite"):
        run_neighbours(NOVEL)
    assert (tmp_path / "out.png").read_text() == "user content"
    assert run_neighbours(TRAINING[:1], TRAINING[:9], "--overwrite")["copied"] == 1


@pytest.mark.parametrize("count", [1, 5])
def test_reals_without_distinct_images_raise(run_neighbours, count):
    with pytest.raises(UserError, match="at least two distinct images"):
        run_neighbours(NOVEL, TRAINING[:1].repeat(count, axis=0))


def test_shards_with_different_crop_are_rejected(tmp_path):
    np.save(tmp_path / "wide.npy", TRAINING[:50, 8:24])
    for crop in "pad", "center":
        invoke_cli("shard", tmp_path / "wide.npy", tmp_path / crop, "--size=16", "--crop", crop)
    arguments = "neighbours", tmp_path / "pad", "--extractor=pixels", "--out", tmp_path / "out.png", "--real"
    with pytest.raises(UserError, match="has the crop `center`, not `pad`"):
        invoke_cli(*arguments, tmp_path / "center")
    assert "100.0% of 50 samples are copies" in invoke_cli(*arguments, tmp_path / "wide.npy")
    assert "of 50 samples" in invoke_cli(*arguments, tmp_path / "center", "--crop=center", "--overwrite")
