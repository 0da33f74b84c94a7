"""Write test images and archives, and read shards back. A flat image's grey level is its id."""

import io
import json
import tarfile
import zipfile

import numpy as np
from PIL import Image

from wbgan_dist.config.shape import Shape
from wbgan_dist.data.dataset import Loader, open_dataset
from wbgan_dist.data.decoding import ImageTransform

IMAGE_COUNT, SHARD_COUNT = 240, 40
CACHE_ENTRY_BYTES = 6 * (8 + 8 * 8 * 3) + 8


def read_image_ids(path, batch_indices, *, seed=0, batch_size=20, rows=None, barrier=None, **options):
    """Return the id of each image, as [batch, row]."""
    image_ids = []
    with Loader(open_dataset(str(path), 8, **options), seed, batch_size, rows or range(batch_size)) as loader:
        for batch_index in batch_indices:
            image_ids.append(loader.read_batch(batch_index)[0][:, 0, 0, 0])
            if barrier:
                barrier.wait(60)
    return np.array(image_ids)


def count_tar_fetches(server):
    return sum(count for name, count in server.fetches.items() if name.endswith(".tar"))


def make_flat_png(level, size=(8, 8)):
    file = io.BytesIO()
    Image.new("L", size, level).save(file, "PNG")
    return file.getvalue()


def write_files(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(make_flat_png(data) if isinstance(data, int) else data)
    return root


NOISE_PIXELS = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)


def encode_image(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def decode_pixels(data, size, crop="center", channels=3, value_range=None):
    return np.asarray(ImageTransform(Shape.parse(size, channels), crop, value_range).decode(data)[0]).astype(
        int
    )


def make_quadrants(side=32):
    colours = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [220, 220, 40]]], np.uint8)
    return colours.repeat(side // 2, 0).repeat(side // 2, 1)


def read_classes_by_image_id(shards):
    dataset = open_dataset(str(shards), None)
    images, labels = dataset.read(np.arange(len(dataset)))
    names = dataset.classes or [None]
    classes = {int(image[0, 0, 0]): names[label] for image, label in zip(images, labels, strict=True)}
    assert len(classes) == len(dataset)
    return classes


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def make_tar(files, mode="w"):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode) as archive:
        for name, data in files.items():
            data = make_flat_png(data) if isinstance(data, int) else data
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def make_zip(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, make_flat_png(data) if isinstance(data, int) else data)
    return file.getvalue()


def encode_pixels(pixels, format="PNG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), format)
    return file.getvalue()


def make_photo(seed, side, format="PNG"):
    coarse = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8))
    return encode_pixels(np.asarray(coarse.resize((side, side))), format)


def read_shard_pixels(shards):
    pixels = {}
    for path in shards.glob("*.tar"):
        with tarfile.open(path) as archive:
            for member in archive:
                if member.name.endswith(".png"):
                    metadata = json.load(archive.extractfile(member.name.replace(".png", ".json")))
                    pixels[metadata["name"]] = np.asarray(
                        Image.open(io.BytesIO(archive.extractfile(member).read()))
                    )
    return np.stack([pixels[name] for name in sorted(pixels)])
