import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_fidelity.metric_prc import calculate_precision_recall_full
from torchmetrics.image import InceptionScore, KernelInceptionDistance

from wbgan_dist.evaluation import metrics


def make_features(count, feature_dim, seed):
    generator = torch.Generator().manual_seed(seed)
    return (
        torch.randn(count, feature_dim, generator=generator)
        @ torch.rand(feature_dim, feature_dim, generator=generator)
    ).relu()


def fit_gaussian(points):
    return metrics.Gaussian(points.double().mean(0), points.double().T.cov())


@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
@pytest.mark.parametrize("counts", [(500, 400), (20, 400), (400, 20), (20, 30)])
def test_frechet_distance_matches_scipy_including_singular_covariance(counts):
    real, fake = (
        make_features(counts[0], 64, 0).double().numpy(),
        make_features(counts[1], 64, 1).double().numpy(),
    )
    a, b = np.cov(real.T), np.cov(fake.T)
    expected = np.square(real.mean(0) - fake.mean(0)).sum() + np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b))
    actual = metrics.compute_frechet_distance(
        fit_gaussian(torch.tensor(real)), fit_gaussian(torch.tensor(fake))
    )
    assert actual == pytest.approx(expected.real, rel=1e-5)


@given(st.integers(2, 80), st.integers(2, 40), st.sampled_from([0, 1e-3, 1, 100]), st.integers(0, 99))
def test_frechet_distance_to_itself_is_zero(count, feature_dim, scale, seed):
    gaussian = fit_gaussian(scale * make_features(count, feature_dim, seed) + 1)
    assert 0 <= metrics.compute_frechet_distance(gaussian, gaussian) <= 1e-6 * gaussian.covariance.trace()


@pytest.mark.filterwarnings("ignore:Metric")
@pytest.mark.parametrize("counts", [(150, 120), (40, 70)])
def test_kid_matches_torchmetrics(counts, monkeypatch):
    monkeypatch.setattr(metrics, "KID_SUBSET_SIZE", 100)
    real, fake = make_features(counts[0], 16, 0), make_features(counts[1], 16, 1)
    oracle = KernelInceptionDistance(torch.nn.Identity(), subset_size=min(100, *counts))
    oracle.update(real.double(), real=True)
    oracle.update(fake.double(), real=False)
    torch.manual_seed(0)
    mean, std = map(float, oracle.compute())
    assert metrics.compute_kernel_distance(real, fake) == pytest.approx(
        {"kid": mean, "kid_std": std}, rel=1e-9
    )


@pytest.mark.filterwarnings("ignore:Metric")
@pytest.mark.parametrize("count", [25, 203])
def test_inception_score_matches_torchmetrics(count):
    logits = make_features(count, 30, 0)
    oracle = InceptionScore(torch.nn.Identity())
    oracle.update(logits.double())
    torch.manual_seed(0)
    mean, std = map(float, oracle.compute())
    assert metrics.compute_inception_score(logits) == pytest.approx({"is": mean, "is_std": std}, abs=1e-9)


@pytest.mark.parametrize("tile_size", [3, 64, 2048])
def test_precision_recall_match_torch_fidelity_for_any_tile_size(tile_size, monkeypatch):
    monkeypatch.setattr(metrics, "TILE_SIZE", tile_size)
    real, fake = make_features(130, 6, 0), make_features(101, 6, 1)
    precision, recall = calculate_precision_recall_full(fake, real)
    assert 0 < precision < 1 and 0 < recall < 1 and precision != recall
    assert metrics.compute_precision_recall(real, fake) == pytest.approx(
        {"precision": precision, "recall": recall}
    )
