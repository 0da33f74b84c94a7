"""The registry of feature extractors: their weights, networks and evaluation protocols.

Each network maps uint8 images [n, 3, H, W] to features [n, d] and class logits [n, num_classes].
timm and torch-fidelity are imported on use: they import torchvision and Dynamo, which doubles start-up time.
"""

import io
import logging
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wbgan_dist.distributed.context import DistributedContext
from wbgan_dist.models.state import StateDict
from wbgan_dist.system.console import log_info, log_warning
from wbgan_dist.system.errors import UserError, get_registry_entry
from wbgan_dist.system.files import FILESYSTEM_ERRNOS, compute_sha256
from wbgan_dist.system.gpu import configure_cudnn
from wbgan_dist.system.pixels import convert_to_rgb
from wbgan_dist.system.urls import redact_url, redact_urls_in_text

EVALUATION_WEIGHTS_SETTING = "--weights or eval.weights"
SLOW_EXTRACTORS = "inception-tv", "inception-tf", "dinov2", "dinov2-small"


@dataclass(frozen=True)
class HubWeights:
    repository: str

    def fetch(self) -> Path:
        # Check the cache first, so that an offline node does not wait for a connection timeout.
        cached = huggingface_hub.try_to_load_from_cache(self.repository, "model.safetensors")
        if isinstance(cached, str):
            return Path(cached)
        log_info(f"Downloading {self.repository} from Hugging Face.")
        for handler in huggingface_hub.logging.get_logger().handlers:  # retry warnings contain HF_ENDPOINT
            handler.addFilter(_redact_log_record)
        return Path(huggingface_hub.hf_hub_download(self.repository, "model.safetensors"))

    def read(self, path: Path) -> StateDict:
        return _read_safetensors(path)


@dataclass(frozen=True)
class UrlWeights:
    """Weights that are published only in PyTorch's pickle format, and are verified by `sha256`."""

    url: str
    sha256: str

    def fetch(self) -> Path:
        path = Path(torch.hub.get_dir(), "checkpoints", Path(self.url).name)  # shared with torch-fidelity
        if not path.exists():
            log_info(f"Downloading {self.url}.")
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(self.url, str(path), hash_prefix=self.sha256, progress=False)
        return path

    def read(self, path: Path) -> StateDict:
        if compute_sha256(path) == self.sha256:
            return torch.load(path, map_location="cpu", weights_only=True)
        return _read_safetensors(path)


def _redact_credentials(text: str) -> str:
    """The HTTP client quotes a malformed HF_TOKEN in its error about the Authorization header."""
    return re.sub(r"Bearer .*", "Bearer <redacted>", redact_urls_in_text(text))


def _redact_log_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = _redact_credentials(record.getMessage()), ()
    return True


def _read_safetensors(path: Path) -> StateDict:
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise UserError(
            f"{path} is not a valid safetensors file ({error}), and pickled weights are not loaded. "
            "Pass the path that `wbgan fetch` prints, or convert the weights to safetensors."
        ) from error


IMAGENET_MEAN_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class PixelFeatures(nn.Module):
    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = F.adaptive_avg_pool2d(images / 255, 8).flatten(1)
        return features, features[:, :0]


class TimmFeatures(nn.Module):
    """The features before a timm model's classifier."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        model: nn.Module,
        resize: Callable[[Tensor], Tensor],
        mean: tuple[float, ...],
        std: tuple[float, ...],
    ) -> None:
        super().__init__()
        self.model, self.resize = model, resize
        self.register_buffer("mean", 255 * torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        model: Any = self.model
        feature_maps = model.forward_features((self.resize(images.float()) - self.mean) / self.std)
        return model.forward_head(feature_maps, pre_logits=True), model.forward_head(feature_maps)[
            :, : model.num_classes
        ]


def build_inception_tv(state: StateDict) -> nn.Module:
    import timm

    model = timm.create_model("inception_v3")
    model.load_state_dict({key: value for key, value in state.items() if not key.startswith("AuxLogits.")})
    resize = partial(F.interpolate, size=299, mode="bilinear", align_corners=True)
    return TimmFeatures(_fold_batch_norms(model), resize, *IMAGENET_MEAN_STD)


def build_inception_tf(state: StateDict) -> nn.Module:
    from torch_fidelity import FeatureExtractorInceptionV3

    # torch-fidelity's constructor either downloads its weights or unpickles a file, so pass it a buffer.
    torch.save(state, weights := io.BytesIO())
    weights.seek(0)
    model = FeatureExtractorInceptionV3("inception-tf", ["2048", "logits_unbiased"], weights)
    return _fold_batch_norms(model)


def build_dinov2(name: str, input_size: int, state: StateDict) -> nn.Module:
    import timm

    # Resample the 37×37 position embeddings as DINOv2 does. timm would add antialiasing.
    token, grid = state["pos_embed"].tensor_split([1], dim=1)
    grid = F.interpolate(
        grid.mT.unflatten(2, (37, 37)), scale_factor=(input_size // 14 + 0.1) / 37, mode="bicubic"
    )
    model = timm.create_model(name, img_size=input_size)
    model.load_state_dict(state | {"pos_embed": torch.cat([token, grid.flatten(2).mT], dim=1)})
    return TimmFeatures(model, partial(_resize_bicubic, size=(input_size, input_size)), *IMAGENET_MEAN_STD)


def build_timm_model(name: str, input_size: int | None, state: StateDict) -> nn.Module:
    import timm

    model = timm.create_model(name)
    model.load_state_dict(state)
    data_config = timm.data.resolve_model_data_config(model)
    size = (input_size, input_size) if input_size else data_config["input_size"][1:]
    return TimmFeatures(model, partial(_resize_bicubic, size=size), data_config["mean"], data_config["std"])


def _resize_bicubic(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Pillow's bicubic resize, which rounds to uint8 after both the horizontal and the vertical pass."""
    for pass_size in (images.shape[2], size[1]), size:
        images = (
            (F.interpolate(images, pass_size, mode="bicubic", antialias=True) + 0.5).floor().clamp(0, 255)
        )
    return images


def _fold_batch_norms(inception: nn.Module) -> nn.Module:
    """Fold each batch norm into the convolution before it, which saves a pass over every activation."""
    for block in list(inception.eval().modules()):
        conv, norm = getattr(block, "conv", None), getattr(block, "bn", None)
        if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
            block.conv = nn.utils.fuse_conv_bn_eval(conv, norm)
            block.bn = getattr(norm, "act", nn.Identity())  # timm's BatchNormAct2d includes the ReLU
    return inception


@dataclass(frozen=True)
class ExtractorSpec:
    build: Callable[[StateDict], nn.Module]
    source: HubWeights | UrlWeights | None
    # Logged in `protocol` and part of the cache key: change it only if the features change.
    preprocessing: str
    half: bool = False  # whether its activations are known to fit float16


def _make_dinov2_spec(name: str, input_size: int = 224) -> ExtractorSpec:
    preprocessing = f"Pillow's bicubic to {input_size}, ImageNet mean and deviation"
    return ExtractorSpec(
        partial(build_dinov2, name, input_size), HubWeights(f"timm/{name}"), preprocessing, half=True
    )


EXTRACTOR_SPECS = {
    "inception-tv": ExtractorSpec(
        build_inception_tv,
        HubWeights("timm/inception_v3.tv_in1k"),
        "bilinear to 299 with aligned corners, ImageNet mean and deviation",
        half=True,
    ),
    "inception-tf": ExtractorSpec(
        build_inception_tf,
        UrlWeights(
            "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/"
            "weights-inception-2015-12-05-6726825d.pth",
            sha256="6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2",
        ),
        "TensorFlow 1's bilinear to 299, (x - 128) / 128",
        half=True,
    ),
    "dinov2": _make_dinov2_spec("vit_large_patch14_dinov2.lvd142m"),
    "dinov2-small": _make_dinov2_spec("vit_small_patch14_dinov2.lvd142m"),
    "dinov2-small@98": _make_dinov2_spec("vit_small_patch14_dinov2.lvd142m", 98),
    "pixels": ExtractorSpec(lambda state: PixelFeatures(), None, "area averages on an 8x8 grid, from 0 to 1"),
}


def get_extractor_spec(name: str) -> ExtractorSpec:
    if not name.startswith("timm:"):
        return get_registry_entry(EXTRACTOR_SPECS, name, "extractor")
    import timm

    model, separator, input_size = name.removeprefix("timm:").partition("@")
    if separator and not (input_size.isdecimal() and 32 <= int(input_size) <= 1024):
        raise UserError(f"The size after @ in {name} must be from 32 to 1024 px, got {input_size!r}.")
    pretrained_names = {
        variant for tagged in timm.list_pretrained() for variant in (tagged, tagged.partition(".")[0])
    }
    pretrained_config = timm.models.get_pretrained_cfg(model) if model in pretrained_names else None
    if not (pretrained_config and pretrained_config.hf_hub_id):
        raise UserError(
            f"timm has no pretrained model named {model!r}. "
            "Choose from timm.list_pretrained(), such as timm:resnet18.a1_in1k."
        )
    return ExtractorSpec(
        partial(build_timm_model, model, int(input_size) if separator else None),
        HubWeights(pretrained_config.hf_hub_id),
        f"Pillow's bicubic to {input_size or 'its input size'}, the model's mean and deviation",
    )


def has_feature_leakage(extractor: str, trained_on: list[str]) -> bool:
    """Whether training on the features of the `trained_on` networks biases `extractor`'s metrics."""
    # There are two families: DINOv2, and the rest, nearly all of which were trained on ImageNet.
    return extractor != "pixels" and any(("dinov2" in name) == ("dinov2" in extractor) for name in trained_on)


@cache  # once for all the runs of a sweep
def warn_if_slow_on_cpu(extractor: str, device: torch.device) -> None:
    if device.type == "cpu" and extractor in SLOW_EXTRACTORS:
        log_warning(
            f"On a CPU core, {extractor} takes minutes for each 1,000 images. "
            "For a quick check, pass --extractor timm:resnet18.a1_in1k@64."
        )


def fetch_weights(name: str, setting: str = EVALUATION_WEIGHTS_SETTING) -> Path | None:
    """Return the path of the extractor's cached or downloaded weights. An error suggests `setting`."""
    source = get_extractor_spec(name).source
    try:
        return source.fetch() if source else None
    except Exception as error:  # huggingface_hub and torch.hub share no base exception
        reason = textwrap.shorten(_redact_credentials(str(error)), 200)
        cache_variable = "TORCH_HOME" if isinstance(source, UrlWeights) else "HF_HOME"
        if isinstance(error, OSError) and error.errno in FILESYSTEM_ERRNOS:
            raise UserError(
                f"Cannot save the weights of {name} ({reason}). Set {cache_variable} to a writable directory."
            ) from None
        raise UserError(
            f"The weights of {name} are not cached, and downloading them failed ({reason}). "
            f"On a machine with internet access and the same {cache_variable} directory, "
            "`wbgan fetch PRESET [KEY=VALUE ...]` downloads all the weights that a run needs. "
            f"Alternatively, pass the file that `wbgan fetch {name}` prints as {setting}."
        ) from None


class Extractor:
    """A feature network on every rank's device. Only rank 0 needs the weights file."""

    def __init__(
        self, name: str, context: DistributedContext, weights: Path | None = None, half: bool = False
    ):
        spec = get_extractor_spec(name)
        state, digest = context.run_on_rank_zero(lambda: read_weights(name, weights))
        self.name, self.device, self.half = name, context.device, half and spec.half
        self.protocol = {
            "weights": digest,
            "preprocessing": spec.preprocessing,
            "precision": "fp16" if self.half else "fp32",
        }
        try:
            with torch.random.fork_rng(devices=[]):  # weight initialization consumes random numbers
                network = spec.build(state)
        except (RuntimeError, KeyError) as error:
            raise UserError(
                f"The weights do not match the architecture of {name} ({textwrap.shorten(str(error), 200)}). "
                f"Pass the path that `wbgan fetch {name}` prints."
            ) from error
        self.network = network.eval().to(self.device).to(memory_format=torch.channels_last)
        try:
            features, logits = self(torch.zeros(1, 3, 8, 8, dtype=torch.uint8))
        except AssertionError as error:  # timm's transformers assert their input size
            raise UserError(
                f"{name} does not support that input size ({error}). Remove the @ suffix."
            ) from error
        self.feature_dim, self.num_classes = features.shape[1], logits.shape[1]

    @torch.no_grad()
    @configure_cudnn()
    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Float32 features and logits of uint8 images [n, C, H, W] in grey, RGB or RGBA."""
        if images.is_cpu and self.device.type == "cuda":
            images = images.pin_memory()  # an asynchronous copy lets the host read the next batch
        images = convert_to_rgb(images.to(self.device, non_blocking=True))
        images = images.contiguous(memory_format=torch.channels_last)
        with torch.autocast(self.device.type, torch.float16, enabled=self.half):
            features, logits = self.network(images)
        return features.float(), logits.float()


def read_weights(
    name: str, path: Path | None, setting: str = EVALUATION_WEIGHTS_SETTING
) -> tuple[StateDict, str | None]:
    source = get_extractor_spec(name).source
    redacted_path = redact_url(str(path))
    if path and not source:
        raise UserError(f"The {name} extractor has no weights, but got the weights file {redacted_path}.")
    path = path or fetch_weights(name, setting)
    if not (source and path):
        return {}, None
    if not path.is_file():
        raise UserError(f"There is no weights file at {redacted_path}. `wbgan fetch {name}` downloads one.")
    return source.read(path), compute_sha256(path)[:16]
