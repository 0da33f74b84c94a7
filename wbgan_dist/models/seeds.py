"""Parse the seeds that select a generator's samples."""

import operator
import re
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from wbgan_dist.system.errors import UserError

MAX_SEEDS = 10_000_000

Seeds = int | str | Iterable[int]  # the iterables include arrays and tensors


def parse_seeds(seeds: Seeds) -> Sequence[int]:
    """Accept one integer, an iterable of them, or text such as `0-63` or `1,5,10-12`."""
    if isinstance(seeds, str):
        return _parse_text(seeds)
    values: Any = seeds.tolist() if hasattr(seeds, "tolist") else seeds
    with suppress(TypeError):
        parsed = list(map(operator.index, values if isinstance(values, Iterable) else [values]))
        if parsed and min(parsed) >= 0:
            return parsed
    raise UserError(
        f"seeds must be one or more non-negative integers, as in [3, 8] or '0-9', got {reprlib.repr(seeds)}."
    )


def split_into_ranges(seeds: Sequence[int]) -> Iterator[range]:
    """Yield the runs of consecutive seeds, in order."""
    for _, group in groupby(enumerate(seeds), lambda pair: pair[1] - pair[0]):
        run = [seed for _, seed in group]
        yield range(run[0], run[-1] + 1)


def _parse_text(text: str) -> list[int]:
    seeds: list[int] = []
    for part in re.sub(r"\s*[-–]\s*", "-", text).replace(",", " ").split() or [""]:
        match = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", part)
        seed_range = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not seed_range:
            raise UserError(
                f"--seeds must list integers and ascending ranges, as in 1,5,10-12, got {text!r}."
            )
        if len(seeds) + len(seed_range) > MAX_SEEDS:
            raise UserError(f"--seeds must list at most {MAX_SEEDS:,} seeds, got {text!r}.")
        seeds += seed_range
    return seeds
