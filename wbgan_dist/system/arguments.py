"""Convert the arguments of a public Python call to their annotated types."""

import inspect
import reprlib
from collections.abc import Callable
from functools import wraps

from pydantic import TypeAdapter, ValidationError

from wbgan_dist.system.errors import UserError


def convert_arguments[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Accept what pydantic converts without loss, such as "64" or a NumPy integer for an `int`."""
    signature = inspect.signature(function)

    @wraps(function)
    def call_function(*arguments: P.args, **keywords: P.kwargs) -> R:
        bound = signature.bind(*arguments, **keywords)
        for name, value in bound.arguments.items():
            if (annotation := signature.parameters[name].annotation) is inspect.Parameter.empty:
                continue
            try:
                bound.arguments[name] = TypeAdapter(annotation).validate_python(value)
            except ValidationError:
                # A string's repr is not abbreviated, which could prevent the redaction of a URL.
                text = reprlib.Repr(maxstring=2**16).repr(value)
                expected = inspect.formatannotation(annotation).replace("collections.abc.", "")
                raise UserError(f"{name} must be {expected}, got {type(value).__name__} {text}.") from None
        return function(*bound.args, **bound.kwargs)

    return call_function
