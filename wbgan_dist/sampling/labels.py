"""Record the classes of sample files, as directory names and in a Hugging Face `metadata.jsonl`."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from wbgan_dist.data.layout import is_hidden
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.files import write_atomically

METADATA_FILE = "metadata.jsonl"
MAX_NAME_BYTES = 255
ESCAPED_CHARACTERS = re.compile(r"[/\\\x00-\x1f]|%(?=[0-9a-fA-F]{2})")


def get_directory_name(class_name: str, class_index: int) -> str:
    """Percent-encode only what a file system or `wbgan shard` would not keep. `unquote` reverses it."""
    name = ESCAPED_CHARACTERS.sub(lambda match: f"%{ord(match[0]):02X}", class_name)
    if name.startswith(".") or name == METADATA_FILE or is_hidden(name):
        name = f"%{ord(name[0]):02X}{name[1:]}"
    if not 0 < len(os.fsencode(name)) <= MAX_NAME_BYTES:
        return f"{name[:50]}~{class_index}"
    return name


def create_directories(directories: Iterable[Path]) -> None:
    """Raise if the file system merges two of the distinct `directories`, as macOS does `Cat` and `cat`."""
    by_inode: dict[int, Path] = {}
    for directory in directories:
        directory.mkdir(parents=True, exist_ok=True)
        if (other := by_inode.setdefault(directory.stat().st_ino, directory)) != directory:
            raise UserError(
                f"{other} and {directory} are one directory on this file system, so their classes would be "
                "mixed. Choose a case-sensitive file system, or write an .npz file."
            )


def update_metadata(directory: Path, class_names: Mapping[str, str]) -> int:
    """`class_names` is keyed by relative path. Return how many records of other files are preserved."""
    path = directory / METADATA_FILE
    try:
        lines = path.read_bytes().splitlines() if path.exists() else []
        other_lines = [
            line for line in lines if line.strip() and json.loads(line)["file_name"] not in class_names
        ]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is not a label file of `wbgan sample`. Choose another directory.") from None
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.writelines(line + b"\n" for line in other_lines)
        for file_name, class_name in class_names.items():
            file.write(json.dumps({"file_name": file_name, "label": class_name}).encode() + b"\n")
    return len(other_lines)
