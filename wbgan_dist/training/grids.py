"""The sample grids of a run: their schedule and their layout."""

import math
from dataclasses import astuple, dataclass
from typing import Self

import numpy as np
import torch
from PIL import Image, ImageDraw

from wbgan_dist.config.shape import Shape
from wbgan_dist.models.sampler import Sampler
from wbgan_dist.system.images import format_caption, load_font, make_grid, to_pil_image
from wbgan_dist.system.pixels import to_numpy, to_uint8

MAX_CLASS_ROWS = 1024
TARGET_IMAGE_COUNT = 512  # of a grid with many classes, whose rows are shortened down to one image
MAX_IMAGE_PIXELS = 2**22  # in total, above which the images of class rows are downscaled
MAX_NAME_LENGTH = 20


def is_early_grid_step(step: int, interval: int) -> bool:
    """Whether `step` is 0 or a power of two, and precedes the first multiple of `interval`."""
    return step < interval and step.bit_count() <= 1


@dataclass(frozen=True)
class GridLayout:
    """A square of consecutive seeds or, for a conditional generator, a row of the same seeds per class."""

    row_count: int
    column_count: int
    cell: Shape  # of one image in the grid

    @classmethod
    def from_shape(cls, shape: Shape, class_count: int) -> Self:
        side = max(2, min(8, 2048 // max(shape.height, shape.width)))
        if not class_count:
            return cls(side, side, shape)
        row_count = min(class_count, MAX_CLASS_ROWS)
        column_count = max(1, min(side, TARGET_IMAGE_COUNT // row_count))
        factor = math.ceil(math.sqrt(row_count * column_count * shape.pixel_count / MAX_IMAGE_PIXELS))
        height, width = (math.ceil(length / factor) for length in (shape.height, shape.width))
        return cls(row_count, column_count, Shape(height, width, shape.channels))

    @property
    def uncompressed_bytes(self) -> int:
        return self.row_count * self.column_count * math.prod(astuple(self.cell))

    def render(self, sampler: Sampler) -> Image.Image:
        if not sampler.classes:
            return sampler.make_grid(range(self.row_count * self.column_count))
        # Above MAX_CLASS_ROWS, the rows span the classes from the rarest to the most frequent.
        labels_by_count = np.argsort(list(sampler.classes.values()), kind="stable")
        labels = np.sort(
            labels_by_count[np.linspace(0, len(labels_by_count) - 1, self.row_count).round().astype(int)]
        )
        names = list(sampler.classes)
        captions = [format_caption(names[label], label) for label in labels]
        return self._arrange_rows(self._generate_cells(sampler, labels), captions)

    def _generate_cells(self, sampler: Sampler, labels: np.ndarray) -> np.ndarray:
        """Return uint8 [row, column, H, W, C]. `Sampler.images` would generate a whole block per class."""
        latents = sampler.inputs(range(self.column_count))[0].repeat(len(labels), 1)
        cell_labels = torch.from_numpy(labels.repeat(self.column_count)).to(latents.device)
        blocks = []
        for inputs in zip(
            latents.split(sampler.block_size), cell_labels.split(sampler.block_size), strict=True
        ):
            images = torch.nn.functional.adaptive_avg_pool2d(sampler(*inputs), astuple(self.cell)[:2])
            blocks.append(to_numpy(to_uint8(images)))
        return np.concatenate(blocks).reshape(len(labels), -1, *astuple(self.cell))

    def _arrange_rows(self, cells: np.ndarray, names: list[str]) -> Image.Image:
        """Put each name left of its row. Many rows wrap into several columns, to give a near-square image."""
        font = load_font(max(10, self.cell.height // 8))
        names = [
            name if len(name) <= MAX_NAME_LENGTH else f"{name[: MAX_NAME_LENGTH - 1]}…" for name in names
        ]
        padding = int(font.size) // 2
        name_width = math.ceil(max(map(font.getlength, names))) + 2 * padding
        row_width, row_height = name_width + self.column_count * self.cell.width, self.cell.height
        wrap_count = max(1, round(math.sqrt(len(names) * row_height / row_width)))
        rows_per_column = math.ceil(len(names) / wrap_count)
        size = row_width * math.ceil(len(names) / rows_per_column), row_height * rows_per_column
        canvas = Image.new(to_pil_image(cells[0, 0]).mode, size, "white")
        draw = ImageDraw.Draw(canvas)
        for index, name in enumerate(names):
            column, row = divmod(index, rows_per_column)
            x, y = column * row_width + name_width, row * row_height
            canvas.paste(make_grid(cells[index], self.column_count), (x, y))
            draw.text((x - padding, y + row_height / 2), name, "black", font, anchor="rm")
        return canvas
