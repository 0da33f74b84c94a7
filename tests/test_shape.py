"""Validation of image shapes, and their downsampling stages."""

import pytest

from wbgan_dist.config.shape import Shape
from wbgan_dist.system.errors import UserError


@pytest.mark.parametrize(("size", "expected"), [(16, (2, (4, 4))), (28, (2, (7, 7))), ("32x16", (2, (4, 8)))])
def test_small_images_are_downsampled_twice(size, expected):
    assert Shape.parse(size).get_pyramid() == expected


def test_short_side_below_16_is_rejected():
    with pytest.raises(UserError, match="from 16 to 1024"):
        Shape.parse(12).get_pyramid()


def test_four_channels_are_rgba_and_two_are_rejected():
    assert str(Shape.parse(16, 4)) == "16 px in RGBA"
    with pytest.raises(UserError, match="4 for RGBA"):
        Shape.parse(16, 2)
