import hashlib
import threading
from dataclasses import replace
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer, SimpleHTTPRequestHandler
from unittest import mock

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from commands import run_wbgan
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_sample_images
from torch_fidelity import FeatureExtractorInceptionV3
from torchvision import transforms

from wbgan_dist.distributed.context import DistributedContext
from wbgan_dist.evaluation.extractors import EXTRACTOR_SPECS, Extractor, UrlWeights, fetch_weights
from wbgan_dist.system.errors import UserError

SINGLE_PROCESS = DistributedContext(0, 1, 0, torch.device("cpu"), None)
PHOTOS = [Image.fromarray(photo).resize((48, 48)) for photo in load_sample_images().images]
IMAGES = torch.tensor(np.stack(PHOTOS)).permute(0, 3, 1, 2)
NORMALIZE = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


def load_pretrained_or_skip(name):
    try:
        return load_file(fetch_weights(name))
    except UserError as error:
        pytest.skip(str(error))


def preprocess_with_pillow(input_size=224):
    resize = transforms.Resize(input_size, transforms.InterpolationMode.BICUBIC)
    return torch.stack([NORMALIZE(transforms.ToTensor()(resize(photo))) for photo in PHOTOS])


def assert_close_to(actual, expected, tolerance):
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


def test_inception_tv_matches_torchvision():
    model = torchvision.models.inception_v3(aux_logits=False, init_weights=False).eval()
    state = load_pretrained_or_skip("inception-tv")
    model.load_state_dict({key: value for key, value in state.items() if "AuxLogits" not in key})
    classifier, model.fc = model.fc, torch.nn.Identity()
    expected = model(F.interpolate(NORMALIZE(IMAGES / 255), 299, mode="bilinear", align_corners=True))
    features, logits = Extractor("inception-tv", SINGLE_PROCESS)(IMAGES)
    assert_close_to(features, expected, 1e-4)
    assert_close_to(logits, classifier(expected), 1e-4)


def test_half_precision_is_recorded_and_close_to_float32():
    load_pretrained_or_skip("inception-tv")
    full, half = (
        Extractor("inception-tv", SINGLE_PROCESS),
        Extractor("inception-tv", SINGLE_PROCESS, half=True),
    )
    assert (full.protocol["precision"], half.protocol["precision"]) == ("fp32", "fp16")
    exact, rounded = full(IMAGES[:1])[0], half(IMAGES[:1])[0]
    assert rounded.dtype == torch.float32 and not rounded.equal(exact)
    assert_close_to(rounded, exact, 2e-2)


def test_inception_tf_matches_torch_fidelity(tmp_path):
    torch.manual_seed(0)
    with mock.patch("torch.load"), mock.patch.object(FeatureExtractorInceptionV3, "load_state_dict"):
        oracle = FeatureExtractorInceptionV3("oracle", ["2048", "logits_unbiased"], "no weights")
    for layer in oracle.modules():  # so that activations do not vanish, and batch norm is not an identity
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.05), layer.running_var.uniform_(0.8, 1.2)
    save_file(oracle.state_dict(), tmp_path / "random.safetensors")
    outputs = Extractor("inception-tf", SINGLE_PROCESS, tmp_path / "random.safetensors")(IMAGES)
    for actual, expected in zip(outputs, oracle(IMAGES), strict=True):
        assert (expected[0] - expected[1]).abs().max() > 1e-2 * expected.abs().max()
        assert_close_to(actual, expected, 1e-5)


def test_timm_extractor_matches_pillow_preprocessing():
    model = torchvision.models.resnet18().eval()
    model.load_state_dict(load_pretrained_or_skip("timm:resnet18.a1_in1k"))
    features, logits = Extractor("timm:resnet18.a1_in1k", SINGLE_PROCESS)(IMAGES)
    assert features.shape == (2, 512)
    assert_close_to(logits, model(preprocess_with_pillow()), 1e-3)


@pytest.mark.parametrize(
    ("name", "input_size", "min_similarity"), [("dinov2-small", 224, 0.98), ("dinov2-small@98", 98, 0.96)]
)
def test_dinov2_matches_timm_class_token(name, input_size, min_similarity):
    load_pretrained_or_skip(name)
    options = {"pretrained_cfg_overlay": {"file": str(fetch_weights(name))}, "img_size": input_size}
    model = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, **options).eval()
    features, logits = Extractor(name, SINGLE_PROCESS)(IMAGES)
    assert F.cosine_similarity(features, model(preprocess_with_pillow(input_size))).min() > min_similarity
    assert logits.shape == (2, 0)


def test_pixels_are_block_averages():
    expected = np.stack([photo.reduce(6) for photo in PHOTOS]).transpose(0, 3, 1, 2).reshape(2, -1)
    np.testing.assert_allclose(255 * Extractor("pixels", SINGLE_PROCESS)(IMAGES)[0], expected, atol=1)


@pytest.fixture
def url_weights(tmp_path, monkeypatch):
    """A local server in place of the one that hosts the weights of `inception-tf`."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    torch.save({"weight": torch.ones(3)}, tmp_path / "weights.pth")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        digest = hashlib.sha256((tmp_path / "weights.pth").read_bytes()).hexdigest()
        source = UrlWeights(f"http://127.0.0.1:{server.server_port}/weights.pth", digest)
        monkeypatch.setitem(
            EXTRACTOR_SPECS, "inception-tf", replace(EXTRACTOR_SPECS["inception-tf"], source=source)
        )
        yield source
        server.shutdown()


def test_url_weights_are_downloaded_once(url_weights, tmp_path):
    fetch_weights("inception-tf")
    (tmp_path / "weights.pth").unlink()
    assert url_weights.read(fetch_weights("inception-tf"))["weight"].equal(torch.ones(3))


def test_unwritable_weights_cache_is_reported_as_such(url_weights, monkeypatch):
    def raise_permission_error(*_, **__):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("torch.hub.download_url_to_file", raise_permission_error)
    with pytest.raises(UserError, match=r"Permission denied.*Set TORCH_HOME"):
        fetch_weights("inception-tf")


def test_url_weights_with_wrong_checksum_are_not_saved_or_loaded(url_weights, tmp_path):
    torch.save({"weight": torch.zeros(3)}, tmp_path / "weights.pth")
    with pytest.raises(UserError, match="wbgan fetch inception-tf"):
        fetch_weights("inception-tf")
    assert not list(tmp_path.glob("torch/**/*.pth"))
    with pytest.raises(UserError, match="pickled weights are not loaded"):
        Extractor("inception-tf", SINGLE_PROCESS, tmp_path / "weights.pth")


@pytest.mark.parametrize(
    ("name", "file", "message"),
    [
        ("inception_tv", None, "Did you mean inception-tv"),
        ("timm:resnet18@big", None, "must be from 32"),
        ("timm:resnet1", None, "no pretrained model named 'resnet1'"),
        ("timm:resnet18", "absent.safetensors", "no weights file at"),
        ("timm:resnet18", "other.safetensors", "do not match the architecture of timm:resnet18"),
        ("dinov2-small", "other.safetensors", "do not match the architecture of dinov2-small"),
        ("pixels", "other.safetensors", "has no weights"),
    ],
)
def test_invalid_extractor_name_or_weights_file_raises(name, file, message, tmp_path):
    save_file({"weight": torch.ones(3)}, tmp_path / "other.safetensors")
    with pytest.raises(UserError, match=message):
        Extractor(name, SINGLE_PROCESS, file and tmp_path / file)


class UnavailableHubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_error(503)

    do_GET = do_HEAD


@pytest.mark.parametrize(
    ("userinfo", "token", "expected"),
    [("me:SECRET@", "", "Retrying"), ("", "hf_SECRET\x0b SECRET", "Illegal header value")],
)
def test_failed_hub_download_prints_no_credentials(tmp_path, userinfo, token, expected):
    without_backoff = "import time; time.sleep = lambda _: None; from wbgan_dist.cli import main; main()"
    with HTTPServer(("127.0.0.1", 0), UnavailableHubHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://{userinfo}127.0.0.1:{server.server_port}", "HF_TOKEN": token}
        env |= {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        env |= {"HF_HUB_ETAG_TIMEOUT": "10"}
        result = run_wbgan("fetch", "dinov2-small", program=("-c", without_backoff), fails=True, env=env)
        server.shutdown()
    assert expected in result.stderr and "SECRET" not in result.stderr
