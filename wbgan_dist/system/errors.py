"""Errors that are reported without a traceback, and suggestions for misspelt names."""

import difflib
import errno
import heapq
import sys
import textwrap
from collections.abc import Iterable, Mapping
from typing import Literal

from wbgan_dist.system.urls import redact_urls_in_text


class UserError(Exception):
    """An error that the user can fix. Its message gives the cause and the fix, with URLs redacted."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact_urls_in_text(value) if isinstance(value, str) else value for value in args))


class DataUnavailableError(UserError):
    """Images could not be read; a restart may succeed. Raised on every rank."""


class StopRequestedError(Exception):
    """A signal arrived or a time limit expired. Raised on every rank."""


def suggest_name(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match to `name`, or lists `choices` if none is close."""
    choices = list(choices)
    by_lowercase = {choice.lower(): choice for choice in choices}
    matcher = difflib.SequenceMatcher(b=name.lower())

    def estimate_similarity(choice: str) -> float:
        matcher.set_seq1(choice)
        return matcher.quick_ratio()

    candidates = heapq.nlargest(500, by_lowercase, estimate_similarity)  # ratio() is 10× slower
    if matches := difflib.get_close_matches(name.lower(), candidates, n=1):
        return f"Did you mean {by_lowercase[matches[0]]}?"
    placeholder = f" … ({len(choices):,} in all)"
    return f"Choose from {textwrap.shorten(', '.join(choices), 200, placeholder=placeholder)}."


def get_registry_entry[T](registry: Mapping[str, T], name: str, category: str) -> T:
    """Return `registry[name]`, or raise a `UserError` that names the `category` and suggests a key."""
    if name not in registry:
        raise UserError(f"There is no {category} named {name!r}. {suggest_name(name, registry)}")
    return registry[name]


# Allocations outside torch's allocator fail with a plain RuntimeError.
CUDA_ALLOCATION_ERRORS = "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED"


def get_exhausted_memory_type(error: BaseException) -> Literal["GPU", "host"] | None:
    """Return the memory that an out-of-memory `error` refers to, or None for any other error."""
    torch = sys.modules.get("torch")  # slow to import; if it is not loaded, it did not raise `error`
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return "host"
    if isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error):  # no dedicated class
        return "host"
    if isinstance(error, RuntimeError) and any(text in str(error) for text in CUDA_ALLOCATION_ERRORS):
        return "GPU"
    return "GPU" if torch and isinstance(error, torch.OutOfMemoryError) else None
