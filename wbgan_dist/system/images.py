"""Convert uint8 arrays to PIL images and image grids."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

NEUTRAL_GREY = 128  # the background for RGBA images: both white and black shapes stay visible on it


def to_pil_image(pixels: np.ndarray) -> Image.Image:
    """Convert uint8 `pixels` [H, W, C] to a grey, RGB or RGBA image."""
    return Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)


def remove_alpha(image: Image.Image) -> Image.Image:
    """Return an RGBA `image` composited over NEUTRAL_GREY, and any other as it is."""
    if image.mode != "RGBA":
        return image
    result = Image.new("RGB", image.size, (NEUTRAL_GREY,) * 3)
    result.paste(image, mask=image)
    return result


def make_grid(images: np.ndarray, columns: int | None = None) -> Image.Image:
    """Tile uint8 `images` [n, H, W, C] by rows, in √n `columns` by default. Empty cells are white."""
    count, height, width, channels = images.shape
    columns = columns or math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    cells = np.full((rows * columns, height, width, channels), 255, np.uint8)
    cells[:count] = images
    tiled = cells.reshape(rows, columns, height, width, channels).swapaxes(1, 2)
    return to_pil_image(tiled.reshape(rows * height, columns * width, channels))


def load_font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(_get_font_path(), size)


def format_caption(class_name: str, class_index: int) -> str:
    """Return `class_name` on one line, or `#INDEX` if the font lacks a character, as for Chinese."""
    caption = " ".join(class_name.split())
    return caption if _read_font_characters().issuperset(caption) else f"#{class_index}"


@cache
def _read_font_characters() -> frozenset[str]:
    from matplotlib.ft2font import FT2Font

    return frozenset(map(chr, FT2Font(_get_font_path()).get_charmap()))


def _get_font_path() -> str:
    from matplotlib import get_data_path  # Pillow's own font has only Latin letters

    return str(Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf"))


def make_labeled_grid(
    images: np.ndarray, labels: Sequence[int], names: Sequence[str], second_lines: Sequence[str] = ()
) -> Image.Image:
    """Caption each image with its class name. If a name is too wide, use class indices and add a legend.

    `second_lines`, one for each image, go below the captions. The cells are widened to fit them.
    """
    count, height, width, _ = images.shape
    font_size = max(9, width // 16)
    line_height = font_size * 4 // 3
    font = load_font(font_size)
    margin = max([0, *(math.ceil((font.getlength(f"{line} ") - width) / 2) for line in second_lines)])
    width, caption_height = width + 2 * margin, line_height * (2 if second_lines else 1)
    captions = {label: format_caption(names[label], label) for label in sorted(set(labels))}
    names_fit = all(font.getlength(name) <= width for name in captions.values())
    legend = [] if names_fit else [f"{label}: {name}" for label, name in captions.items()]

    grid = make_grid(
        np.pad(images, [(0, 0), (0, caption_height), (margin, margin), (0, 0)], constant_values=255)
    )
    right_padding = max([0, *(math.ceil(font.getlength(entry)) - grid.width for entry in legend)])
    canvas = ImageOps.expand(grid, (0, 0, right_padding, line_height * len(legend)), "white")
    draw = ImageDraw.Draw(canvas)
    for index in range(count):
        row, column = divmod(index, grid.width // width)
        x, y = (column + 0.5) * width, row * (height + caption_height) + height
        caption = captions[labels[index]] if names_fit else str(labels[index])
        for offset, line in enumerate([caption, *second_lines[index : index + 1]]):
            draw.text((x, y + offset * line_height), line, "black", font, anchor="ma")
    for row, entry in enumerate(legend):
        draw.text((0, grid.height + row * line_height), entry, "black", font)
    return canvas
