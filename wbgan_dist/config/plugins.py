"""Resolve and inspect components: registry entries, or plug-ins named as `module:name`."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from wbgan_dist.system.errors import UserError, get_registry_entry


def is_plugin(name: object) -> bool:
    return isinstance(name, str) and ":" in name


def is_defined_in_main(name: str) -> bool:
    """Whether the plug-in belongs to a notebook or a script, which no other process can import by `name`."""
    return name.startswith("__main__:")


def resolve_component[T](registry: Mapping[str, T], name: str, category: str) -> T:
    if not is_plugin(name):
        return get_registry_entry(registry, name, category)
    if str(Path.cwd()) not in sys.path:  # as under `python -m wbgan_dist`
        sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        hint = (
            "Use wbgan_dist's Python functions in the notebook or script that defines it."
            if is_defined_in_main(name)
            else "Write it as module:name, with the module in the working directory or on PYTHONPATH."
        )
        raise UserError(f"The {category} {name} cannot be imported: {error}. {hint}") from error


def check_signature(function: Callable[..., object], name: str, parameters: str) -> None:
    try:
        inspect.signature(function).bind(*parameters.split())
    except TypeError as error:
        raise UserError(f"{name} must be a function of ({parameters}): {error}.") from None


def capture_python_state(component: object, name: str) -> dict[str, str]:
    """Return the repr of each variable of `component`, its class and its module. Tracing freezes them."""
    module = inspect.getmodule(component)
    owners = {name: component, type(component).__name__: type(component)}
    owners[getattr(module, "__name__", "")] = module
    scopes = {label: getattr(scope, "__dict__", {}) for label, scope in owners.items()}
    if inspect.isfunction(component):
        defaults = {key: value.default for key, value in inspect.signature(component).parameters.items()}
        scopes[name] = scopes[name] | defaults | dict(inspect.getclosurevars(component).nonlocals)
    return {
        f"{label}.{key}": repr(value)
        for label, scope in scopes.items()
        for key, value in scope.items()
        if not key.startswith("__") and not callable(value)
    }
