"""Encode batches of uint8 images [n, C, H, W] as a video, an animated image or a NumPy archive."""

import math
import zipfile
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np
from numpy.lib import format as npy
from PIL import Image
from torch import Tensor

from wbgan_dist.config.shape import Shape
from wbgan_dist.system.console import log_info
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.files import write_atomically
from wbgan_dist.system.images import remove_alpha, to_pil_image
from wbgan_dist.system.pixels import to_numpy

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".pdf")
ALPHA_SUFFIXES = (".png", ".webp", ".tif", ".tiff")  # the formats that store partial transparency
MAX_SIDES = {".webp": 16_383, ".gif": 65_535} | dict.fromkeys([".jpg", ".jpeg", ".pdf"], 65_500)
ANIMATION_SUFFIXES = (".gif", ".webp")
VIDEO_CODECS = {".mp4": "libx264", ".mov": "libx264", ".webm": "libvpx-vp9"}
BT601_COLORSPACE = 6  # FFmpeg converts RGB with this matrix, and players assume another unless it is tagged
MAX_GIF_FPS = 50  # browsers slow down frames of less than 20 ms


def write_image(image: Image.Image, path: Path) -> None:
    if max(image.size) > (max_side := MAX_SIDES.get(path.suffix.lower(), math.inf)):
        raise UserError(
            f"{path} would be {image.width:,}×{image.height:,} px, and the format's limit is {max_side:,} px "
            "per side. Select fewer images, or write a .png file."
        )
    if image.mode == "RGBA" and path.suffix.lower() not in ALPHA_SUFFIXES:
        log_info(f"{path.suffix} files have no alpha, so transparency is grey. Use a .png file to keep it.")
        image = remove_alpha(image)
    with write_atomically(path) as temporary_path:
        image.save(temporary_path)


def write_animation(batches: Iterable[Tensor], path: Path, fps: float) -> None:
    """Write a GIF or a WebP file."""
    if fps > MAX_GIF_FPS:
        raise UserError(
            f"--fps must be at most {MAX_GIF_FPS} for {path.name}, got {fps:g}. Write an .mp4 file."
        )
    first, *frames = _iterate_frames(batches, path)
    # A GIF counts in units of 10 ms. Rounding the timestamps, not the durations, preserves the mean rate.
    durations = (10 * np.diff(np.round(np.arange(len(frames) + 2) * 100 / fps))).astype(int).tolist()
    with write_atomically(path) as temporary_path:
        first.save(
            temporary_path, save_all=True, append_images=frames, duration=durations, loop=0, lossless=True
        )


def write_video(batches: Iterable[Tensor], path: Path, shape: Shape, fps: float) -> None:
    try:
        import av
    except ImportError:
        raise UserError(
            f"Writing {path.name} needs PyAV. Run `pip install 'wbgan-dist[video]'`, or write a .gif file."
        ) from None
    # A file object, because FFmpeg would parse a path with a colon as a protocol.
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        suffix, rate = path.suffix.lower(), Fraction(fps).limit_denominator(1001)
        with av.open(file, "w", format=suffix[1:]) as container:
            stream = container.add_stream(VIDEO_CODECS[suffix], rate, {"crf": "14"})
            assert isinstance(stream, av.VideoStream)
            # yuv420p needs even sides, which a custom architecture may lack. PyAV rescales the frames.
            stream.cctx.width, stream.cctx.height = (side + side % 2 for side in (shape.width, shape.height))
            stream.cctx.pix_fmt, stream.cctx.colorspace = "yuv420p", BT601_COLORSPACE
            for frame in _iterate_frames(batches, path):
                container.mux(stream.encode(av.VideoFrame.from_image(frame)))
            container.mux(stream.encode())


def write_npz(batches: Iterable[Tensor], path: Path, count: int, shape: Shape, **arrays: np.ndarray) -> None:
    """Write `images` [count, H, W, C] and `arrays`. `np.savez` would need all the images in memory."""
    header = {
        "descr": "|u1",
        "fortran_order": False,
        "shape": (count, shape.height, shape.width, shape.channels),
    }
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        with archive.open("images.npy", "w", force_zip64=True) as file:
            npy.write_array_header_1_0(file, header)
            for images in batches:
                file.write(to_numpy(images).tobytes())
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array)


def _iterate_frames(batches: Iterable[Tensor], path: Path) -> Iterator[Image.Image]:
    """Yield the frames, without alpha unless the format of `path` stores it."""
    keeps_alpha = path.suffix.lower() in ALPHA_SUFFIXES
    for index, images in enumerate(batches):
        if index == 0 and images.shape[1] == 4 and not keeps_alpha:
            log_info(f"Transparency is grey in {path.name}. Use a .webp file with --interpolate to keep it.")
        frames = map(to_pil_image, to_numpy(images))
        yield from frames if keeps_alpha else map(remove_alpha, frames)
