"""`wbgan fetch` with a preset, and the errors of a node without internet access."""

from pathlib import Path

import pytest
from commands import invoke_cli, train_in_process

from wbgan_dist.evaluation.extractors import HubWeights
from wbgan_dist.system.errors import UserError

CRITIC_LINE = "train.feature_critic_weights=timm/vit_small_patch14_dinov2.lvd142m"
EVALUATION_LINE = "eval.weights=timm/inception_v3.tv_in1k"
SINKHORN_SETTINGS = "model.feature_critic=none loss.bound=sinkhorn sinkhorn.features=timm:resnet18.a1_in1k"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("wbgan32", [CRITIC_LINE, EVALUATION_LINE]),
        ("wbgan32 eval.every=0", [CRITIC_LINE]),
        ("wbgan32 train.feature_critic_weights=local.safetensors", [EVALUATION_LINE]),
        (f"wbgan32 {SINKHORN_SETTINGS} eval.extractor=pixels", ["sinkhorn.weights=timm/resnet18.a1_in1k"]),
        ("inception-tv", ["timm/inception_v3.tv_in1k"]),
        ("pixels", []),
    ],
)
def test_fetch_downloads_only_required_weights(monkeypatch, arguments, expected):
    monkeypatch.setattr(HubWeights, "fetch", lambda self: Path(self.repository))
    assert invoke_cli("fetch", *arguments.split()).splitlines() == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("wbgan-32", "mean wbgan32"), ("inception_tv", "mean inception-tv"), ("pixels seed=1", "got seed=1")],
)
def test_fetch_rejects_invalid_arguments(arguments, message):
    with pytest.raises(UserError, match=message):
        invoke_cli("fetch", *arguments.split())


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ("", "train.feature_critic_weights"),
        (SINKHORN_SETTINGS, "sinkhorn.weights"),
        ("model.feature_critic=none", "eval.weights"),
    ],
)
def test_offline_training_error_names_weights_setting(monkeypatch, shards, tmp_path, settings, key):
    def raise_connection_error(self):
        raise ConnectionError("offline")

    monkeypatch.setattr(HubWeights, "fetch", raise_connection_error)
    paths = f"data.path={shards}", f"run.dir={tmp_path}"
    with pytest.raises(UserError, match=rf"wbgan fetch PRESET .* {key}\.$"):
        train_in_process("wbgan32", *paths, "train.batch_size=8", *settings.split())
