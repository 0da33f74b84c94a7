"""The height, width and channels of an image."""

import re
from dataclasses import dataclass
from typing import Self

from wbgan_dist.system.errors import UserError

CHANNEL_SUFFIXES = {1: " in grey", 3: "", 4: " in RGBA"}  # by channel count, for messages
MIN_SHORT_SIDE, MAX_SHORT_SIDE, MAX_LONG_SIDE = 16, 1024, 2048  # of the images that a network can generate


@dataclass(frozen=True)
class Shape:
    height: int
    width: int
    channels: int = 3

    def __post_init__(self) -> None:
        if self.channels not in CHANNEL_SUFFIXES:
            raise UserError(f"channels must be 1 for grey, 3 for colour or 4 for RGBA, got {self.channels}.")

    @classmethod
    def parse(cls, size: int | str, channels: int = 3) -> Self:
        """Parse `size`: the side of a square, such as 64, or a width and a height, such as `64x32`."""
        if not (sides := re.fullmatch(r"([1-9]\d{0,8})(?: *[xX×] *([1-9]\d{0,8}))?", str(size).strip())):
            raise UserError(f"{size!r} is not a size. Write 64 for a square, or 64x32 for width by height.")
        return cls(int(sides[2] or sides[1]), int(sides[1]), channels)

    @property
    def size(self) -> int | str:
        """The width and height in the format of `parse`."""
        return self.width if self.width == self.height else f"{self.width}x{self.height}"

    @property
    def pixel_count(self) -> int:
        return self.height * self.width

    @property
    def is_square_rgb(self) -> bool:
        return self.width == self.height and self.channels == 3

    def can_downscale_to(self, target: Self) -> bool:
        """Return whether `target` needs no cropping, upscaling, added colour or dropped alpha."""
        same_aspect = self.width * target.height == self.height * target.width
        has_channels = self.channels == target.channels or (self.channels, target.channels) == (3, 1)
        return same_aspect and self.width >= target.width and has_channels

    def serialize(self) -> str:
        """Return the text that data fingerprints hash. It must not change."""
        return f"Shape(height={self.height!r}, width={self.width!r}, channels={self.channels!r})"

    def __str__(self) -> str:
        return f"{self.size} px{CHANNEL_SUFFIXES[self.channels]}"

    def get_architecture_error(self) -> str | None:
        """Return the reason why no built-in network generates this size, or None if they do."""
        try:
            self.get_pyramid()
        except UserError as error:
            return str(error)
        return None

    def get_pyramid(self) -> tuple[int, tuple[int, int]]:
        """Return the number of 2× downsampling stages, and the (height, width) after the last.

        Downsampling stops when the shorter side is 4 to 7.
        """
        short_side, long_side = sorted((self.height, self.width))
        if not MIN_SHORT_SIDE <= short_side <= MAX_SHORT_SIDE or long_side > MAX_LONG_SIDE:
            raise UserError(
                f"The networks cannot generate images of {self.size} px. Choose a shorter side from "
                f"{MIN_SHORT_SIDE} to {MAX_SHORT_SIDE}, and a longer one up to {MAX_LONG_SIDE}."
            )
        stage_count = (short_side // 4).bit_length() - 1
        stride = 2**stage_count
        if self.height % stride or self.width % stride:
            valid_shape = Shape(self.height // stride * stride, self.width // stride * stride)
            raise UserError(
                f"The networks cannot generate images of {self.size} px: they downsample {stage_count} "
                f"times. Choose sides that are multiples of {stride}, such as {valid_shape.size}."
            )
        return stage_count, (self.height // stride, self.width // stride)
