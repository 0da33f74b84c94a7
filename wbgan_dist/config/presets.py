"""Build a `Config` from presets, YAML files, overrides and the settings that a run has recorded."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import PrivateAttr, ValidationError

from wbgan_dist.config.plugins import is_plugin
from wbgan_dist.config.schema import (
    REGISTRY_NAMES,
    Config,
    DependentSettingError,
    LossConfig,
    Role,
    flatten_dict,
    normalize_case,
    parse_number,
    unflatten_dict,
)
from wbgan_dist.system.errors import UserError, get_registry_entry, suggest_name
from wbgan_dist.system.run_layout import (
    CONFIG_FILE,
    STARTS_FILE,
    is_run_directory,
    list_manifest_paths,
    relocate_path,
)

Settings = dict[str, Any]  # values by dotted key

PRESET_DIRECTORY = Path(str(files("wbgan_dist.configs")))
CONFIG_KEYS = list(Config().to_flat_dict())
RUN_LENGTH_KEYS = Config().select_by_role(Role.LENGTH).keys()
TRAINING_KEYS = Config().select_by_role(Role.FIXED, Role.EXPERIMENT, Role.LENGTH).keys()
MONITORING_KEYS = {key for key in CONFIG_KEYS if key.startswith(("log.", "checkpoint.", "eval."))}
NULL_STRINGS = ("", "~", "null")
DERIVED_KEYS = {f"loss.{name}" for name, info in LossConfig.model_fields.items() if info.default_factory}
DERIVED_KEYS -= {"loss.bound"}
PER_LAUNCH_DEFAULTS: Settings = {"run.allow_changes": [], "run.resume_step": None}  # never inherited
SECTIONS = Config.model_fields.keys() - {"seed"}
MAX_EXTENDED_FILE_COUNT = 100  # that one file may extend, directly or not
MAX_FILE_BYTES = 100_000  # also after its aliases are expanded
MAX_NESTING_DEPTH = 10


class ConfigConflictError(UserError):
    """Individually valid settings form an invalid combination."""

    dependent_keys: Sequence[str] = ()  # as in `DependentSettingError`


@dataclass(frozen=True)
class ConfigLayers:
    """Merged settings before validation, and their sources. Config equality ignores these fields."""

    settings: Settings = field(default_factory=dict, compare=False)
    user_keys: frozenset[str] = field(default=frozenset(), compare=False)
    preset_names: tuple[str, ...] = field(default=(), compare=False)  # named by the command or a user's file
    disabled: Settings = field(default_factory=dict, compare=False)  # preset values that overrides invalidate

    def add(self, settings: Settings, *, from_user: bool) -> Self:
        """Return a copy that `settings` override. A length in any unit replaces the inherited length."""
        keys = settings.keys() | (RUN_LENGTH_KEYS if RUN_LENGTH_KEYS & settings.keys() else set())
        return replace(
            self,
            settings={key: value for key, value in self.settings.items() if key not in keys} | settings,
            user_keys=self.user_keys | keys if from_user else self.user_keys - keys,
        )

    def merge_recorded_settings(self, manifest: Mapping[str, Any], latest: Config | None = None) -> Self:
        """Replace preset and default values by those of the run's latest launch, if its presets match.

        Releases up to 0.2.0 did not record the presets' names, so their runs match any.
        `latest` is that launch's config on all ranks. By default it is read from the run directory.
        """
        if not self.preset_names or manifest.get("presets") not in (None, list(self.preset_names)):
            return self
        allowed = _validate({"run.allow_changes": self.settings.get("run.allow_changes")}).run.allow_changes
        # A key that the user set at the first launch and has since removed reverts to its default.
        removed = set(manifest.get("user_keys", ())) - self.settings.keys() - RUN_LENGTH_KEYS
        if "eval.extractor" in self.user_keys:
            removed.add("eval.weights")  # the recorded file may belong to another extractor
        keys = (
            (TRAINING_KEYS | MONITORING_KEYS | self.settings.keys()) - self.user_keys - {*allowed, *removed}
        )
        run_directory = Path(self.settings["run.dir"]).expanduser()
        recorded = _remove_derived((latest or _read_latest_config(run_directory, manifest)).to_flat_dict())
        settings = {key: value for key, value in self.settings.items() if key not in keys}
        return replace(self, settings=settings | {key: recorded[key] for key in keys & recorded.keys()})


class LayeredConfig(Config):
    """A config that records which keys the user set."""

    _layers: ConfigLayers = PrivateAttr(default=ConfigLayers())

    def replace(self, settings: Mapping[str, Any]) -> Self:
        config = super().replace(settings)
        config._layers = self._layers.add(dict(settings), from_user=True)
        return config


def list_presets() -> dict[str, Path]:
    """Return the path of each preset by name. Files with a leading underscore are only for `extends`."""
    paths = sorted(PRESET_DIRECTORY.rglob("[!_]*.yaml"), key=lambda path: (len(path.parts), path))
    return {_get_preset_name(path): path for path in paths}


def load_config(source: str, overrides: Sequence[str] | Mapping[str, Any] = ()) -> Config:
    """Load a preset, YAML file or run directory. `overrides` are `key=value` strings or a mapping."""
    path = _find_config_file(source, Path())
    layers = _read_layers(path)
    recorded_directory = Path(str(layers.settings.get("run.dir")))
    tree = dict(overrides if isinstance(overrides, Mapping) else map(parse_override, overrides))
    user_settings = {_normalize_key(key): _to_builtin(value) for key, value in flatten_dict(tree).items()}
    layers = layers.add(user_settings, from_user=True)
    if "run.dir" not in layers.settings:
        directory = f"runs/{get_run_name(source)}-seed{parse_number(layers.settings.get('seed', 0))}"
        layers = layers.add({"run.dir": directory}, from_user=True)
    try:
        config = _build_config(layers, layers.settings)
    except ConfigConflictError:  # the overrides may be valid with the run's recorded settings
        if not (manifest := read_newest_manifest(Path(layers.settings["run.dir"]).expanduser())):
            raise
        config = _build_config(layers, layers.merge_recorded_settings(manifest).settings)
    if path.name == CONFIG_FILE and is_run_directory(path.parent):
        paths = _resolve_run_paths(path.parent, recorded_directory, config)
        return config.replace({key: value for key, value in paths.items() if key not in user_settings})
    return config


def resolve_for_run(
    config: Config, manifest: Mapping[str, Any] | None, latest: Config | None = None
) -> Config:
    """Return the config that resumes the checkpoint of `manifest`, or starts a new run if that is None."""
    if not isinstance(config, LayeredConfig):
        return config
    layers = config._layers
    return _build_config(
        layers, (layers.merge_recorded_settings(manifest, latest) if manifest else layers).settings
    )


def get_layers(config: Config) -> ConfigLayers:
    return config._layers if isinstance(config, LayeredConfig) else ConfigLayers()


def read_newest_manifest(run_directory: Path) -> dict[str, Any] | None:
    """Return the newest readable manifest, without importing torch or verifying checksums."""
    for path in sorted(list_manifest_paths(run_directory), reverse=True):
        with suppress(OSError, ValueError):  # pruned concurrently, or corrupt
            manifest = json.loads(path.read_bytes())
            Config.model_validate(manifest.get("config"))
            return manifest
    return None


def _read_latest_start(run_directory: Path) -> dict[str, Any]:
    return json.loads((run_directory / STARTS_FILE).read_bytes().splitlines()[-1])


def get_latest_config(starts: Sequence[Mapping[str, Any]], checkpoint_config: Mapping[str, Any]) -> Config:
    """Return the config of the latest start, which may have ended before it saved a checkpoint."""
    return Config.model_validate(unflatten_dict(starts[-1]["config"]) if starts else checkpoint_config)


def _read_latest_config(run_directory: Path, manifest: Mapping[str, Any]) -> Config:
    with suppress(OSError, ValueError, LookupError, TypeError):
        return get_latest_config([_read_latest_start(run_directory)], manifest["config"])
    return get_latest_config([], manifest["config"])


def get_run_name(source: str) -> str:
    return source.replace("/", "-") if source in list_presets() else Path(source).stem


def parse_override(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        example = f"data.path={text}" if "/" in text else "train.steps=1000"
        raise UserError(f"{text!r} is not a setting. Write key=value with no spaces, as in {example}.")
    return _normalize_key(key.lstrip("-")), value


def to_yaml(config: Config) -> str:
    """Return the text of a run's config.yaml, which has every setting."""
    settings = config.to_flat_dict() | PER_LAUNCH_DEFAULTS
    text = yaml.safe_dump(unflatten_dict(settings), sort_keys=False, allow_unicode=True)
    for key in settings.keys() - _remove_derived(settings).keys():
        comment = "# derived from loss.bound: delete this line if you edit that"
        text = re.sub(rf"(?m)^  {key.removeprefix('loss.')}: .*", rf"\g<0>  {comment}", text)
    return text


def format_preset_template(preset: str) -> str:
    """Return `preset` as YAML to edit, with one length key and without derived defaults."""
    preset_keys = set(_read_layers(list_presets()[preset]).settings)
    if not preset_keys & RUN_LENGTH_KEYS:
        preset_keys.add("train.epochs")
    omitted = {"run.dir", *DERIVED_KEYS, *RUN_LENGTH_KEYS} - preset_keys
    omitted.add("checkpoint.keep")  # it would override a resumed run's value, and so delete checkpoints
    settings = load_config(preset).to_flat_dict()
    return yaml.safe_dump(
        unflatten_dict({key: settings[key] for key in CONFIG_KEYS if key not in omitted}), sort_keys=False
    )


def _build_config(layers: ConfigLayers, settings: Settings) -> Config:
    for key in REGISTRY_NAMES.keys() & settings.keys():  # before validation reports a typo as a conflict
        name = normalize_case(parse_number(settings[key]))
        if isinstance(name, str) and name not in NULL_STRINGS and not is_plugin(name):
            get_registry_entry(dict.fromkeys(REGISTRY_NAMES[key]), name, key)
    disabled = _find_inapplicable_rates(layers) if settings is layers.settings else {}
    while True:
        try:
            config = _validate({key: value for key, value in settings.items() if key not in disabled})
        except ConfigConflictError as error:
            inherited_keys = settings.keys() - layers.user_keys - disabled.keys()
            if not (keys := [key for key in error.dependent_keys if key in inherited_keys]):
                raise
            disabled |= {key: settings[key] for key in keys}
        else:
            config._layers = replace(layers, disabled=disabled)
            return config


def _find_inapplicable_rates(layers: ConfigLayers) -> Settings:
    """Return the recommended presets' rate settings, unless Muon trains `resnet`'s unit-norm filters."""
    preset = {key: value for key, value in layers.settings.items() if key not in layers.user_keys}
    recipe = [normalize_case(layers.settings.get(key)) for key in ("model.arch", "train.optimizer")]
    if recipe == ["resnet", "muon"] or not preset.keys() >= {"train.lr", "train.adam_lr_ratio"}:
        return {}
    return {
        key: preset[key] for key in ("train.lr", "train.lr_decay", "train.adam_lr_ratio") if key in preset
    }


def _validate(settings: Settings) -> LayeredConfig:
    try:
        return LayeredConfig.model_validate(
            unflatten_dict({key: None if value in NULL_STRINGS else value for key, value in settings.items()})
        )
    except ValidationError as error:
        raise _translate_validation_error(error, settings) from None


def _remove_derived(resolved: Settings) -> Settings:
    """Drop the keys that equal their derived default, so that an override recomputes them."""
    for derived_key in DERIVED_KEYS:
        others = {key: value for key, value in resolved.items() if key != derived_key}
        with suppress(UserError):
            if _validate(others) == _validate(resolved):
                resolved = others
    return resolved


def _get_preset_name(path: Path) -> str:
    return path.relative_to(PRESET_DIRECTORY).with_suffix("").as_posix()


def _normalize_key(key: str) -> str:
    if key.lower() in CONFIG_KEYS:
        return key.lower()
    if key.lower() in SECTIONS:
        section_keys = ", ".join(other for other in CONFIG_KEYS if other.startswith(f"{key.lower()}."))
        raise UserError(f"{key} is a section, not a setting. Its settings are {section_keys}.")
    matches = [other for other in CONFIG_KEYS if other.endswith("." + key.rpartition(".")[2].lower())]
    hint = f"Did you mean {' or '.join(matches)}?" if matches else suggest_name(key, CONFIG_KEYS)
    raise UserError(f"There is no setting {key}. {hint}")


def _to_builtin(value: Any) -> Any:
    """Convert a path to a string, and a NumPy value to a list or a number."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _find_config_file(source: str, base_directory: Path) -> Path:
    path = base_directory / Path(source).expanduser()
    if path.suffix.lower() in (".yaml", ".yml") or (path.is_file() and source not in list_presets()):
        if not path.is_file():
            raise UserError(f"There is no file {path}. Check the path, or see `wbgan presets`.")
        return path
    if "=" in source and not path.is_dir():  # a sweep's run directories have = in their names
        raise UserError(f"A preset or YAML file must come before {source}. See `wbgan presets`.")
    if source not in list_presets() and path.is_dir():
        if not is_run_directory(path):
            raise UserError(f"{path} is not a run directory. Give a run, a preset or a YAML file.")
        return path / CONFIG_FILE
    return get_registry_entry(list_presets(), source, "preset")


def _resolve_run_paths(run_directory: Path, recorded_directory: Path, config: Config) -> dict[str, str]:
    """Return overrides for `run.dir` and for the input paths, since the run may have been moved."""
    bases: list[Path] = []
    previous_directories = []
    with suppress(OSError, ValueError, LookupError, TypeError):  # release 0.1.0 did not record working_folder
        for start in map(json.loads, reversed((run_directory / STARTS_FILE).read_bytes().splitlines())):
            bases = bases or [Path(start["working_folder"])]
            previous_directories.append(Path(start["working_folder"], start["config"]["run.dir"]))
    with suppress(IndexError):  # the working directory, if the run and its inputs were moved together
        bases.append((run_directory.resolve() / CONFIG_FILE).parents[len(recorded_directory.parts)])
    overrides = {"run.dir": str(run_directory)}
    for key, path in config.select_by_role(Role.PATH).items():
        if isinstance(path, str) and not key.startswith("run."):  # a resume does not read run.init_from
            prefix = re.sub(r"[^/]*[*?[{].*", "", path)  # up to the first glob or brace pattern
            moved = [
                relocate_path(bases[0] / prefix, previous, current)
                for previous in dict.fromkeys(previous_directories)
                for current in (run_directory.absolute(), run_directory.resolve())
            ]
            if found := next(filter(os.path.exists, [*(base / prefix for base in bases), *moved]), None):
                found = next((other for other in moved if _is_copy_of_shards(other, found)), found)
                if found != Path.cwd() / prefix:
                    overrides[key] = str(found / path.removeprefix(prefix))
    return overrides


def _is_copy_of_shards(directory: Path, original: Path) -> bool:
    """Whether `directory` is another directory with the same JSON index, file names and file sizes."""

    def describe_files(parent: Path) -> dict[str, bytes | int]:
        paths = filter(Path.is_file, parent.iterdir())
        return {
            path.name: path.read_bytes() if path.suffix == ".json" else path.stat().st_size for path in paths
        }

    with suppress(OSError):  # either path is missing or is not a directory
        return (
            not directory.samefile(original) and describe_files(directory) == describe_files(original) != {}
        )
    return False


def _read_layers(path: Path) -> ConfigLayers:
    """Merge the settings of `path` and of the files that it `extends`."""
    sources = list(islice(_read_files(path, ()), MAX_EXTENDED_FILE_COUNT + 1))
    if len(sources) > MAX_EXTENDED_FILE_COUNT:
        raise UserError(f"{path} extends more than the limit of {MAX_EXTENDED_FILE_COUNT} files. Merge some.")
    layers, names = ConfigLayers(), []
    for (*children, source), settings in sources:
        is_preset = source.is_relative_to(PRESET_DIRECTORY)
        layers = layers.add(settings, from_user=not is_preset)
        if is_preset and not any(child.is_relative_to(PRESET_DIRECTORY) for child in children):
            names.append(_get_preset_name(source))
    return replace(layers, preset_names=tuple(names))


def _read_files(path: Path, children: tuple[Path, ...]) -> Iterator[tuple[tuple[Path, ...], Settings]]:
    """Yield each file's `extends` chain and settings, parents first. `children` extend `path`."""
    if path.resolve() in map(Path.resolve, children):
        raise UserError(f"{path} extends itself. Remove one `extends` from the cycle.")
    if len(children) > MAX_EXTENDED_FILE_COUNT:
        raise UserError(
            f"{children[0]} extends more than the limit of {MAX_EXTENDED_FILE_COUNT} files. Merge some."
        )
    tree = _parse_config_file(path) if path.exists() else _recover_config_tree(path.parent)
    parents = tree.pop("extends", [])
    for parent in parents if isinstance(parents, list) else [parents]:
        yield from _read_files(_find_config_file(str(parent), path.parent), (*children, path))
    settings: Settings = {}
    for name, branch in tree.items():
        leaves = {} if branch == "" and name in SECTIONS else flatten_dict({name: branch})
        if duplicates := settings.keys() & leaves.keys():
            raise UserError(f"{path} sets {min(duplicates)} twice. Remove one.")
        settings |= {_normalize_key(key): value for key, value in leaves.items()}
    # Only a run's config.yaml, or a copy of it, has all of these keys.
    if not parents and settings.keys() >= {"run.dir", "run.allow_changes", "run.init_from", *DERIVED_KEYS}:
        settings = _remove_derived(settings | PER_LAUNCH_DEFAULTS)
    yield (*children, path), settings


def _recover_config_tree(run_directory: Path) -> dict[str, Any]:
    """Return the settings of a run whose config.yaml was deleted, such as by a purge of old files."""
    if not (manifest := read_newest_manifest(run_directory)):
        raise UserError(f"{run_directory} has neither {CONFIG_FILE} nor a checkpoint, so it cannot resume.")
    return _read_latest_config(run_directory, manifest).model_dump(mode="json")


def _translate_validation_error(error: ValidationError, settings: dict[str, Any]) -> UserError:
    details = error.errors()[0]
    message = details["msg"].removeprefix("Value error, ")
    key = ".".join(map(str, details["loc"][:2]))
    if key in REGISTRY_NAMES and callable(function := settings.get(key)):
        hint = 'Assign it to a variable, and pass "MODULE:VARIABLE"'
        if getattr(function, "__name__", "").isidentifier():  # not a lambda or a partial
            hint = f'Pass "{function.__module__}:{function.__name__}"'
        return UserError(f"{key} takes the name of a plug-in, got the object itself. {hint}.")
    if key in settings:
        value = str(settings[key])
        shortened = f"{value[:200]}…" if isinstance(settings[key], list) and len(value) > 200 else value
        return UserError(f"{key}={shortened} is not valid: {message}.")
    conflict = ConfigConflictError(f"{message}.")
    if isinstance(cause := details.get("ctx", {}).get("error"), DependentSettingError):
        conflict.dependent_keys = cause.keys
    return conflict


def _parse_config_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as stream:
        content = stream.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise UserError(f"{path} exceeds {MAX_FILE_BYTES:,} bytes, the limit for a config file.")
    try:
        _check_yaml_limits(path, content)
        tree = yaml.load(content, _TextLoader) or {}
    except yaml.MarkedYAMLError as error:  # its own message quotes the line, which may contain a password
        mark = error.problem_mark
        position = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise UserError(
            f"{path} is not valid YAML{position}: {error.problem}. Indent with spaces, and quote URLs."
        ) from None
    except yaml.YAMLError as error:
        message = str(error).replace("<byte string>", path.name)
        raise UserError(f"{path} is not valid YAML: {message}") from None
    if not isinstance(tree, dict):
        raise UserError(
            f"{path} must be a mapping of `key: value` lines. `wbgan presets celeba64` prints an example."
        )
    return tree


def _check_yaml_limits(path: Path, content: bytes) -> None:
    """Limit depth and expanded size using parser events, which avoids recursion and alias expansion."""
    size = 0
    anchors: dict[str | None, tuple[int, int]] = {}  # the expanded size and the height of each node
    open_nodes: list[tuple[str | None, int]] = []  # the anchor, and `size` at the node's start
    heights = [0]  # the maximum child height of the document and of each open node
    for event in yaml.parse(content, yaml.BaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, size))
            heights.append(0)
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, start), height = open_nodes.pop(), heights.pop() + 1
            anchors[anchor], heights[-1] = (size - start, height), max(heights[-1], height)
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = len(event.value) + 1, 0
            size += len(event.value) + 1
        elif isinstance(event, yaml.AliasEvent):
            alias_size, height = anchors.get(event.anchor, (0, 0))  # the loader reports an undefined alias
            size, heights[-1] = size + alias_size, max(heights[-1], height)
        if len(open_nodes) + heights[-1] > MAX_NESTING_DEPTH:
            raise UserError(
                f"{path} nests deeper than the limit of {MAX_NESTING_DEPTH} levels. Check its brackets."
            )
        if size > MAX_FILE_BYTES:
            raise UserError(f"The aliases in {path} expand it beyond the limit of {MAX_FILE_BYTES:,} bytes.")


class _TextLoader(yaml.BaseLoader):
    """Keeps scalars as strings (YAML 1.1 does not read 1e-4 as a float). Keys are lowercased and unique."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.YAMLError(f"the key on line {line} must be a scalar.")
            key.value = key.value.lower()
            if key.value in seen:
                raise yaml.YAMLError(f"`{key.value}` is defined again on line {line}.")
            seen.add(key.value)
        return super().construct_mapping(node, deep)
