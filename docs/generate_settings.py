"""Write settings.md from the configuration classes. `make settings` runs this."""

import ast
import inspect
from itertools import pairwise
from pathlib import Path
from typing import Any

from wbgan_dist.config.presets import load_config
from wbgan_dist.config.schema import Config, Role, Section, flatten_dict

PAGE_PATH = Path(__file__).with_name("settings.md")
PRESET = "wbgan64"
RESUME_MARKS = {Role.FIXED: "†", Role.EXPERIMENT: "‡"}
INTRODUCTION = f"""\
<!-- Generated from wbgan_dist/config/schema.py by `make settings`. -->
# Settings

Give a setting as `key=value` after the preset, or [in a YAML file](training.md#presets-and-files).
The Default column applies without a preset, and the next one shows where the recommended preset `{PRESET}`
differs. [The method](method.md) explains the networks and losses. The critic is the discriminator.

A resumed run cannot change a setting marked †. It can change one marked ‡ if `run.allow_changes` names it.
"""
TABLE_HEADER = f"| Setting | Default | `{PRESET}` | Description |\n|---|---|---|---|"


def format_value(value: Any) -> str:
    """Return `value` as it is written on the command line, or nothing if it is unset."""
    if value is None:
        return ""
    if isinstance(value, list | tuple):
        value = ",".join(map(str, value)) or "none"
    return f"`{str(value).lower()}`"


def read_docstring(section: type[Section], name: str) -> str:
    """Pydantic's `use_attribute_docstrings` would parse the source at the start of every command."""
    for statement, following in pairwise(ast.parse(inspect.getsource(section)).body[0].body):
        match statement, following:
            case ast.AnnAssign(target), ast.Expr(ast.Constant(docstring)) if target.id == name:
                return " ".join(docstring.split())
    raise ValueError(f"{section.__name__}.{name} needs a docstring.")


def format_row(section: type[Section], key: str, preset_settings: dict[str, Any]) -> str:
    name = key.rpartition(".")[2]
    field = section.model_fields[name]
    default = "derived" if field.default_factory else format_value(field.default)
    preset = format_value(preset_settings.get(key))
    if key == "run.dir":  # `load_config` derives it from the preset's name
        default = preset = "derived"
    label = f"`{key}`{RESUME_MARKS.get(Config.get_roles()[key], '')}"
    cells = label, default, preset * (preset != default), read_docstring(section, name)
    return f"| {' | '.join(cells)} |"


def format_page() -> str:
    preset_settings = flatten_dict(load_config(PRESET).model_dump(exclude_unset=True))
    lines = [INTRODUCTION, TABLE_HEADER]
    for name, field in Config.model_fields.items():
        if isinstance(field.default, Section):
            section = type(field.default)
            lines += [f"\n## {name}\n", TABLE_HEADER]
            lines += [
                format_row(section, f"{name}.{child}", preset_settings) for child in section.model_fields
            ]
        else:
            lines.append(format_row(Config, name, preset_settings))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(format_page(), encoding="utf-8")
