"""Hash the code of plug-ins, so that a resume, a sweep and a report can distinguish their versions.

A hash covers the imported objects that the plug-in refers to. Functions are hashed by their syntax trees,
because bytecode depends on the formatting and on the Python version.
"""

import ast
import dis
import hashlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from wbgan_dist.config.plugins import is_plugin, resolve_component
from wbgan_dist.config.schema import REGISTRY_NAMES, Config
from wbgan_dist.system.console import log_warning

HASHED_SPECIAL_METHODS = ("__init__", "__post_init__", "__call__")
MAX_ARRAY_ELEMENTS = 1000


class SourceUnavailableError(Exception):
    """The source of an imported function is missing, or no longer compiles to its bytecode."""


def get_plugin_names(config: Config) -> dict[str, str]:
    """Return the `module:name` of each plug-in by its config key."""
    return {
        key: name for key, name in config.to_flat_dict().items() if key in REGISTRY_NAMES and is_plugin(name)
    }


def compute_plugin_hashes(config: Config) -> dict[str, str]:
    """Import the plug-ins, and return their hashes by `module:name`. One without a source is omitted."""
    hashes = {name: compute_plugin_hash(key, name) for key, name in get_plugin_names(config).items()}
    return {name: digest for name, digest in hashes.items() if digest}


def compute_plugin_hash(key: str, name: str) -> str | None:
    """`name` is the plug-in's `module:name`, and `key` is its config key."""
    serializer = CodeSerializer(package=name.partition(":")[0].partition(".")[0])
    digest = None
    try:
        content = serializer.serialize_plugin(resolve_component({}, name, key))
        digest = hashlib.sha256(repr(content).encode()).hexdigest()[:8]
    except SourceUnavailableError:
        log_warning(f"The source of the imported {name} is unavailable, so its hash is not recorded.")
    for module in sorted(serializer.edited_modules):
        log_warning(
            f"The module {module} was edited after its import, so {name} runs the earlier code. "
            "To run the new code, restart Python or call importlib.reload."
        )
    return digest


class CodeSerializer:
    """Converts an object to nested lists of text. Libraries other than `package` contribute only names."""

    def __init__(self, package: str) -> None:
        self.package = package
        self.edited_modules: set[str] = set()
        self._visited: dict[int, object] = {}
        self._read_attributes: set[str] = set()  # those that the functions visited so far mention

    def serialize_plugin(self, plugin: object) -> object:
        """Omit data attributes that no function reads, such as a timestamp in a config object."""
        while True:
            self._visited, attribute_count = {}, len(self._read_attributes)
            content = self.serialize(plugin)
            if len(self._read_attributes) == attribute_count:
                return content

    def serialize(self, value: Any) -> object:
        if isinstance(value, str | bytes | int | float | None):
            return repr(value)
        if isinstance(value, list | tuple):
            return list(map(self.serialize, value))
        if isinstance(value, set | frozenset):
            return self.serialize(sorted(value, key=repr))
        if isinstance(value, dict):
            return self.serialize(list(value.items()))
        if isinstance(value, partial):
            return self.serialize([value.func, value.args, value.keywords])
        if isinstance(value, property):
            return self.serialize(value.fget)
        if inspect.ismethod(value):
            return self.serialize([value.__func__, value.__self__])
        if inspect.ismodule(value):
            return value.__name__
        if hasattr(type(value), "flatten") and hasattr(type(value), "tolist"):
            # Rounded, since the last bits of a computed tensor depend on the hardware.
            elements = value.flatten()[:MAX_ARRAY_ELEMENTS].tolist()
            return [f"{element:.4g}" if isinstance(element, float) else element for element in elements]
        definition = value if inspect.isclass(value) else type(value)
        if not self._is_user_module(
            _get_module_name(value) if inspect.isfunction(value) else definition.__module__
        ):
            wrapped = getattr(value, "__wrapped__", getattr(value, "__func__", None))
            return self.serialize(wrapped) if wrapped else getattr(value, "__name__", definition.__name__)
        if id(value) in self._visited:
            return definition.__name__
        self._visited[id(value)] = value
        if inspect.isfunction(value):
            return self._serialize_function(value)
        parents = value.__bases__ if value is definition else definition
        attributes = {
            name: item
            for name, item in _get_attributes(value).items()
            if callable(item) or inspect.isroutine(item) or name in self._read_attributes
        }
        return self.serialize([parents, attributes])

    def _serialize_function(self, function: FunctionType) -> object:
        source, tree = _parse_function(function, function.__code__)
        if tree is None or source != _read_source(function):
            if Path(function.__code__.co_filename).is_file():
                self.edited_modules.add(_get_module_name(function))
            if tree is None:
                raise SourceUnavailableError
        variables = _get_input_variables(function, tree)
        self._read_attributes |= {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}

        def resolve_reference(node: ast.AST) -> object:
            if isinstance(node, ast.Attribute) and inspect.ismodule(module := resolve_reference(node.value)):
                return getattr(module, node.attr, None) if self._is_user_module(module.__name__) else None
            return variables.get(node.id) if isinstance(node, ast.Name) else None

        references = [value for value in map(resolve_reference, ast.walk(tree)) if value is not None]
        return self.serialize([ast.unparse(tree), function.__defaults__, function.__kwdefaults__, references])

    def _is_user_module(self, name: str) -> bool:
        package = name.partition(".")[0]
        path = Path(getattr(sys.modules.get(package), "__file__", None) or "")
        is_library = package in sys.stdlib_module_names or {"site-packages", "dist-packages"} & {*path.parts}
        return package != "wbgan_dist" and (package == self.package or not is_library)


def _get_module_name(function: FunctionType) -> str:
    return function.__globals__.get("__name__", "")  # `functools.wraps` overwrites `__module__`


def _get_attributes(value: object) -> Mapping[str, object]:
    """Return the attributes of a class or an instance, except those that Python and torch generate."""
    attributes = sorted(getattr(value, "__dict__", {}).items())
    if not inspect.isclass(value):
        return {name: item for name, item in attributes if not name.startswith("_")}
    methods = set(HASHED_SPECIAL_METHODS) - ({"__init__"} if is_dataclass(value) else set())
    return {name: item for name, item in attributes if not name.startswith("__") or name in methods}


def _get_input_variables(function: FunctionType, tree: ast.AST) -> dict[str, object]:
    """Return the global and closure variables of `function`, except caches: those that it assigns to."""
    instructions = [item for code in _walk_code(function.__code__) for item in dis.get_instructions(code)]
    names = {item.argval for item in instructions if item.opname == "LOAD_GLOBAL"}
    variables = {name: function.__globals__.get(name) for name in names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is empty
            variables[name] = cell.cell_contents
    for node in ast.walk(tree):
        if isinstance(node, ast.Name | ast.Subscript) and isinstance(node.ctx, ast.Store):
            variables.pop(ast.unparse(node).partition("[")[0], None)
    return variables


@cache
def _parse_function(function: FunctionType, code: CodeType) -> tuple[str, ast.Module | None]:
    """Return the source of its file at the first call, and its syntax tree without docstrings.

    `code` is part of the cache key, because IPython's autoreload replaces `function.__code__`.
    """
    source = _read_source(function)
    try:
        module = ast.parse(source)
        path = code.co_filename  # a file may have changed since the import, unlike a notebook's cell
        if Path(path).is_file() and code not in _walk_code(compile(module, path, "exec", dont_inherit=True)):
            return source, None
    except SyntaxError:
        return source, None
    definitions: list[Any] = []
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
            del node.body[0]
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first_line = min(item.lineno for item in (node, *getattr(node, "decorator_list", ())))
            if (getattr(node, "name", "<lambda>"), first_line) == (code.co_name, code.co_firstlineno):
                definitions.append(node)
    return source, ast.Module(definitions, []) if definitions else None


def _read_source(function: FunctionType) -> str:
    with suppress(OSError):
        return "".join(inspect.findsource(function.__code__)[0])
    return ""


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)
