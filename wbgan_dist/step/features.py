"""Frozen pretrained networks in the loss.

`FeatureMaps` computes the features for the generator's transport term. The feature critic consists of
trainable `FeatureHeads` on the patch tokens of a frozen vision transformer, `TokenExtractor`.
"""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from wbgan_dist.config.schema import Config, SinkhornConfig
from wbgan_dist.config.shape import Shape
from wbgan_dist.distributed.context import get_distributed_context
from wbgan_dist.evaluation.extractors import HubWeights, get_extractor_spec, read_weights
from wbgan_dist.models.layers import CHANNEL_MULTIPLE, BiasedReLU, Embedding, UnitNormConv, upcast_to_float32
from wbgan_dist.models.state import FunctionalModule
from wbgan_dist.models.wbgan import PixelNorm
from wbgan_dist.step.gradients import FeatureCritic
from wbgan_dist.system.errors import UserError

FEATURE_MAP_COUNT = 3  # transport uses the first stages, which are cheap and have the highest resolution
GRID_SIZE = 4  # each feature map is pooled to this many cells per side
MIN_SIDE, MAX_SIDE = 64, 224  # the input size is clamped to this range, unless the name ends in @SIDE

TOKEN_LAYER_COUNT = 4  # transformer blocks whose tokens the feature critic scores
MAX_HEAD_WIDTH = 256
CALIBRATION_IMAGE_COUNT = 16

# cuDNN attention is excluded, because it builds an execution plan for each shape at run time.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Backbone(nn.Module):
    """A frozen timm network, differentiable in its input. `extractor` names the weights of `architecture`."""

    mean: Tensor
    std: Tensor
    row_filter: Tensor
    column_filter: Tensor

    def __init__(
        self,
        extractor: str,
        architecture: str,
        weights_path: str | None,
        shape: Shape,
        side: int,
        resize_mode: str,
    ) -> None:
        import timm  # slow to import

        super().__init__()
        state, _ = get_distributed_context().run_on_rank_zero(
            lambda: read_weights(extractor, Path(weights_path) if weights_path else None)
        )
        with torch.random.fork_rng(devices=[]):  # weight initialization consumes random numbers
            self.model: Any = timm.create_model(architecture)
        try:
            self.model.load_state_dict(state)
        except RuntimeError as error:
            raise UserError(
                f"The weights do not match {extractor} ({textwrap.shorten(str(error), 200)}). "
                f"Use the file whose path `wbgan fetch {extractor}` prints."
            ) from error
        data_config = timm.data.resolve_model_data_config(self.model)
        self.register_buffer("mean", 2 * torch.tensor(data_config["mean"]).view(-1, 1, 1) - 1)
        self.register_buffer("std", 2 * torch.tensor(data_config["std"]).view(-1, 1, 1))
        antialias = resize_mode == "bicubic" or min(shape.height, shape.width) > side
        for name, length in {"row_filter": shape.height, "column_filter": shape.width}.items():
            identity = torch.eye(length, dtype=torch.float64)[None, None]
            matrix = F.interpolate(identity, (side, length), mode=resize_mode, antialias=antialias)
            self.register_buffer(name, matrix[0, 0])
        self.eval().requires_grad_(False)

    def move_to(self, device: torch.device, dtype: torch.dtype) -> None:
        """Cast the network to `dtype`, and the preprocessing buffers to at least float32."""
        self.to(device, torch.promote_types(dtype, torch.float32))
        self.model.to(dtype=dtype, memory_format=torch.channels_last)

    def resize(self, images: Tensor) -> Tensor:
        """Resize by two matrix products, because `F.interpolate`'s backward is not deterministic on a GPU."""
        if images.shape[1] == 4:  # RGBA, composited over mid-grey
            images = images[:, :3] * (images[:, 3:] + 1) / 2
        return self.row_filter.to(images.dtype) @ images @ self.column_filter.T.to(images.dtype)

    def extract_maps(self, resized: Tensor, indices: Sequence[int]) -> list[Tensor]:
        """Return the outputs [n, C, H, W] of the stages or transformer blocks at `indices`."""
        dtype = next(self.model.parameters()).dtype
        x = ((resized - self.mean) / self.std).to(dtype, memory_format=torch.channels_last)
        with sdpa_kernel(ATTENTION_BACKENDS):
            return self.model.forward_intermediates(
                x, list(indices), stop_early=True, intermediates_only=True
            )


class FeatureMaps(Backbone):
    """Maps images in [-1, 1] to [n, problems, features], where each problem is transported separately.

    A feature map yields one problem per pooled cell, one for its mean and one for its standard deviation. The
    pixels count as one more map. Maps with fewer channels are zero-padded, which preserves distances.
    """

    def __init__(
        self, settings: SinkhornConfig, shape: Shape, device: torch.device, dtype: torch.dtype
    ) -> None:
        architecture, _, suffix = settings.features.removeprefix("timm:").partition("@")
        side = int(suffix) if suffix.isdecimal() else min(max(shape.height, shape.width, MIN_SIDE), MAX_SIDE)
        super().__init__(settings.features, architecture, settings.weights, shape, side, "bilinear")
        try:
            self(torch.zeros(1, shape.channels, shape.height, shape.width))
        except (AssertionError, AttributeError, RuntimeError) as error:
            raise UserError(
                f"sinkhorn.features={settings.features} gives no feature maps at {side} px "
                f"({textwrap.shorten(str(error), 200)}). Choose a convolutional network such as "
                "timm:resnet18.a1_in1k, or end the name in @SIDE."
            ) from error
        self.move_to(device, dtype)

    def forward(self, images: Tensor) -> Tensor:
        images = self.resize(images)
        maps = self.extract_maps(images, range(FEATURE_MAP_COUNT))
        pixels = F.pixel_unshuffle(_pool_to_grid(images, GRID_SIZE * GRID_SIZE), GRID_SIZE)
        summaries = [_summarize_map(features.to(images.dtype)) for features in (pixels, *maps)]
        width = max(features.shape[2] for features in summaries)
        return torch.cat([F.pad(features, (0, width - features.shape[2])) for features in summaries], 1)


def _pool_to_grid(x: Tensor, size: int) -> Tensor:
    """`F.adaptive_avg_pool2d` as matrix products. Its own backward pass is not deterministic on a GPU."""
    rows, columns = (
        F.adaptive_avg_pool1d(torch.eye(side, dtype=x.dtype, device=x.device), size) for side in x.shape[2:]
    )
    return rows.T @ x @ columns


def _summarize_map(feature_map: Tensor) -> Tensor:
    cells = _pool_to_grid(feature_map, GRID_SIZE).flatten(2).mT
    variance, mean = torch.var_mean(feature_map, (2, 3), correction=0)
    return torch.cat([cells, mean[:, None], (variance[:, None] + 1e-6).sqrt()], 1)


class FeatureHeads(nn.Module):
    """The trainable part of the feature critic: a small convolutional critic per feature map."""

    def __init__(self, map_channels: Sequence[int], width: int, num_classes: int) -> None:
        super().__init__()
        self.heads = nn.ModuleList(
            nn.Sequential(
                UnitNormConv(channels, width, 1, gain=1),
                BiasedReLU(width),
                UnitNormConv(width, width, 3),
                BiasedReLU(width),
            )
            for channels in map_channels
        )
        self.projection = nn.Parameter(torch.randn(len(map_channels) * width))
        self.embedding = Embedding(num_classes, len(self.projection)) if num_classes > 1 else None

    def forward(self, feature_maps: Sequence[Tensor], labels: Tensor) -> Tensor:
        """Return a score for each position of each map: [n, tokens]."""
        projection = self.projection[None]
        if self.embedding is not None:
            projection = projection + self.embedding(labels)
        weights = projection[:, :, None, None].chunk(len(self.heads), 1)
        scores = [
            (upcast_to_float32(head(x)) * weight).sum(1).flatten(1) / weight.shape[1] ** 0.5
            for head, x, weight in zip(self.heads, feature_maps, weights, strict=True)
        ]
        return torch.cat(scores, 1)


def make_feature_critic(
    config: Config, num_classes: int, device: torch.device, dtype: torch.dtype, amp_dtype: torch.dtype | None
) -> FeatureCritic:
    """`amp_dtype`, if given, is the precision of the frozen network and of the heads' convolutions."""
    extractor = TokenExtractor(config, device, amp_dtype or dtype)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed + 2**31)  # independent of the other networks' weights
        heads = FeatureHeads(extractor.map_channels, min(2 * config.model.width, MAX_HEAD_WIDTH), num_classes)
    return FeatureCritic(extractor, FunctionalModule(heads.to(device, dtype), amp_dtype))


class TokenExtractor(Backbone):
    """Maps images in [-1, 1] to normalized patch tokens [n, C, H, W] for each selected transformer block."""

    token_mean: Tensor
    token_std: Tensor

    def __init__(self, config: Config, device: torch.device, dtype: torch.dtype) -> None:
        name, shape = config.model.feature_critic, config.model.shape
        source, suffix = get_extractor_spec(name).source, name.partition("@")[2]
        unsupported_error = UserError(
            f"model.feature_critic={name} is not a vision transformer. Use dinov2-small, or none."
        )
        if not isinstance(source, HubWeights):
            raise unsupported_error
        side = int(suffix) if suffix else 112 if max(shape.height, shape.width) <= 128 else 224
        architecture = source.repository.removeprefix("timm/")
        super().__init__(name, architecture, config.train.feature_critic_weights, shape, side, "bicubic")
        from timm.models import VisionTransformer

        if not isinstance(self.model, VisionTransformer):
            raise unsupported_error
        self.model.set_input_size(img_size=(side, side))
        self.model.patch_embed.proj = PatchProjection(self.model.patch_embed.proj)
        self.requires_grad_(False)
        last_index = len(self.model.blocks) - 1
        self.indices = sorted({(i + 1) * last_index // TOKEN_LAYER_COUNT for i in range(TOKEN_LAYER_COUNT)})
        self.map_channels = [self.model.embed_dim] * len(self.indices)
        self.norm = PixelNorm()

        # A few channels have outlier values for every image. Standardizing with the statistics of fixed
        # synthetic images removes them, identically on every rank and after every resume.
        maps = torch.stack(self.extract_maps(self.resize(_make_noise_images(shape)), self.indices))
        std, mean = torch.std_mean(maps, (1, 3, 4), keepdim=True)
        self.register_buffer("token_mean", mean)
        self.register_buffer("token_std", std)
        self.move_to(device, dtype)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.extract_maps(self.resize(images), self.indices)
        return [
            self.norm((upcast_to_float32(x) - mean) / std).to(x.dtype)
            for x, mean, std in zip(maps, self.token_mean, self.token_std, strict=True)
        ]


class PatchProjection(nn.Module):
    """`conv`, whose stride is its kernel size, as a matrix product. cuDNN is slow at three input channels."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.patch_size, self.bias = conv.kernel_size[0], conv.bias
        weight = conv.weight.flatten(1)
        self.weight = nn.Parameter(F.pad(weight, (0, -weight.shape[1] % CHANNEL_MULTIPLE)))

    def forward(self, images: Tensor) -> Tensor:
        rows, columns = (side // self.patch_size for side in images.shape[2:])
        images = images[:, :, : rows * self.patch_size, : columns * self.patch_size]
        patches = F.pixel_unshuffle(images, self.patch_size).movedim(1, 3)
        patches = F.pad(patches, (0, self.weight.shape[1] - patches.shape[3]))
        return F.linear(patches, self.weight, self.bias).movedim(3, 1)


def _make_noise_images(shape: Shape) -> Tensor:
    """Return seeded noise with equal energy per octave and correlated colours, like photographs."""
    generator, images = torch.Generator().manual_seed(0), torch.zeros(())
    for cells in (1, 2, 4, 8, 16, 32):
        noise = torch.randn(CALIBRATION_IMAGE_COUNT, 4, cells, cells, generator=generator)
        octave = noise[:, :1] + noise[:, 1:] / 2
        images = images + F.interpolate(octave, (shape.height, shape.width), mode="bilinear") / 4
    return images.clamp(-1, 1)
