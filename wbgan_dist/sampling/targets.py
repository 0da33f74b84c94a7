"""Read the target images of a projection from files, PIL images and arrays."""

import io
import os
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from wbgan_dist.data import layout
from wbgan_dist.data.decoding import CELEBA_IMAGE_SIZE, ImageTransform, InvalidImageError, inspect_image
from wbgan_dist.models.sampler import Sampler
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.images import to_pil_image

MAX_IMAGES = 10_000  # their pixels and latents are held in memory


def list_images(sources: Any) -> list[Any]:
    """Flatten paths, directories, PIL images and uint8 arrays [C, H, W] or [H, W, C] into single images."""
    images = list(islice(_iterate_images(sources), MAX_IMAGES + 1))
    if not 1 <= len(images) <= MAX_IMAGES:
        raise UserError(
            f"Projection needs from 1 to {MAX_IMAGES:,} images, got {'more' if images else 'none'}."
        )
    return images


def read_targets(images: Sequence[Path | Image.Image], sampler: Sampler) -> Tensor:
    """Return uint8 [n, C, H, W], cropped and resized like the generator's training images."""
    shape, recipe = sampler.model.shape, sampler.preprocessing
    transform = replace(ImageTransform.from_dict(recipe), shape=shape) if recipe else ImageTransform(shape)
    targets = np.empty((len(images), shape.height, shape.width, shape.channels), np.uint8)
    for row, image in enumerate(images):
        data = image.read_bytes() if isinstance(image, Path) else _encode_image(image)
        try:
            # The CelebA crop fits only that data set's size. Other images are assumed to be aligned already.
            is_other_size = transform.crop == "celeba" and inspect_image(data)[0] != CELEBA_IMAGE_SIZE
            decoded, _ = (replace(transform, crop="center") if is_other_size else transform).decode(data)
        except InvalidImageError as error:
            raise UserError(f"Cannot project {image}: {error}. {error.hint}.") from None
        targets[row] = np.atleast_3d(np.asarray(decoded))
    return torch.from_numpy(targets).permute(0, 3, 1, 2)


def _encode_image(image: Image.Image) -> bytes:
    """Return a lossless file, so that `image` is decoded like one."""
    image = ImageOps.exif_transpose(image)
    image = image.convert("RGB") if image.mode in ("HSV", "YCbCr") else image
    image.save(buffer := io.BytesIO(), "tiff" if image.mode in ("CMYK", "F", "I", "LAB") else "png")
    return buffer.getvalue()


def _iterate_images(source: Any) -> Iterator[Path | Image.Image]:
    if isinstance(source, Image.Image):
        yield source
    elif isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if not path.exists():
            raise UserError(f"There is no {path}. Give image files, or a directory of them.")
        names = (name for name, _ in layout.walk_files(path, Counter()) if layout.has_image_extension(name))
        yield from [path / name for name in sorted(names)] if path.is_dir() else [path]
    elif isinstance(source, Tensor | np.ndarray) and source.ndim < 4:
        array = np.atleast_3d(source.detach().cpu() if isinstance(source, Tensor) else source)
        array = array if array.shape[2] in (1, 3, 4) else array.transpose(1, 2, 0)
        if array.dtype != np.uint8 or array.shape[2] not in (1, 3, 4):
            raise UserError(
                "An image array must be uint8, of shape [C, H, W] or [H, W, C], "
                f"got {source.dtype} of shape {list(source.shape)}."
            )
        yield to_pil_image(array)
    elif isinstance(source, Iterable) and not isinstance(source, bytes):
        for item in source:
            yield from _iterate_images(item)
    else:
        raise UserError(f"images must be paths, PIL images or uint8 arrays, got {reprlib.repr(source)}.")
