"""The settings that distinguish runs, including changes at resumes, and the labels made from them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wbgan_dist.checkpoint.records import Record, get_configs_by_step
from wbgan_dist.config.plugin_hashes import get_plugin_names
from wbgan_dist.config.presets import load_config
from wbgan_dist.config.schema import REGISTRY_NAMES, Config, Role
from wbgan_dist.system.run_layout import CONFIG_FILE
from wbgan_dist.system.urls import redact_url

Settings = dict[str, Any]

PATH_KEYS = ("data.path", "run.init_from")


@dataclass(frozen=True)
class ChangedValue:
    """A setting whose value changed during a run."""

    values: dict[int, Any]  # keyed by the step after which the value applied


def read_run_config(run_directory: Path) -> Config:
    """Read the config of the run's latest launch."""
    return load_config(str(run_directory / CONFIG_FILE))


def get_comparable_settings(config: Config) -> Settings:
    """Return the settings that a comparison may vary. The seed and the run length are excluded."""
    flat = config.to_flat_dict()
    paths = {key: flat[key] and redact_url(flat[key]) for key in PATH_KEYS}
    experiment_settings = {
        key: value for key, value in config.get_experiment_settings().items() if key != "seed"
    }
    return paths | experiment_settings | config.select_by_role(Role.ARITHMETIC)


def get_length_settings(config: Config) -> Settings:
    """Return the length keys, of which all but the one that takes precedence are None."""
    lengths = config.select_by_role(Role.LENGTH)
    return dict.fromkeys(lengths) | next({key: value} for key, value in lengths.items() if value)


def get_trained_settings(config: Config, starts: Sequence[Record]) -> Settings:
    """Return the settings over all effective `starts`, with a `ChangedValue` for each key that changed."""
    hashes_by_step = _get_plugin_hashes_by_step(starts)
    settings_by_step = {
        step: get_comparable_settings(start_config)
        | {
            key: f"{name}#{hashes_by_step[step][name]}"
            for key, name in get_plugin_names(start_config).items()
            if name in hashes_by_step.get(step, ())
        }
        for step, start_config in (get_configs_by_step(starts) or {0: config}).items()
    }
    trained = {}
    for key, first in settings_by_step[min(settings_by_step)].items():
        values = {0: first}
        for step, start_settings in settings_by_step.items():
            # Data may move but not change, and run.init_from applies only to the first launch.
            if key not in PATH_KEYS and start_settings[key] != values[max(values)]:
                values[step] = start_settings[key]
        trained[key] = ChangedValue(values) if len(values) > 1 else first
    return trained


def _get_plugin_hashes_by_step(starts: Sequence[Record]) -> dict[int, dict[str, str]]:
    """Omit the first hashes of a run from an earlier release, so that the upgrade is not a change."""
    hashes = {start["step"]: start["plugin_hashes"] for start in starts if "plugin_hashes" in start}
    omitted = hashes[min(hashes)] if hashes and "plugin_hashes" not in starts[0] else {}
    return {step: dict(values.items() - omitted.items()) for step, values in hashes.items()}


def find_differing_keys(settings: Sequence[Settings]) -> list[str]:
    """The keys that differ between the settings, or changed within one."""
    return [
        key
        for key, first in settings[0].items()
        if isinstance(first, ChangedValue) or any(run_settings[key] != first for run_settings in settings)
    ]


def make_labels(settings: Sequence[Settings]) -> list[str]:
    """Label each of `settings` with all the keys that differ, so that labels are unique."""
    keys = find_differing_keys(settings) or ["model.arch", "loss.penalty", "loss.bound"]
    names = _disambiguate_names({key: shorten_key(key) for key in keys})
    return [
        " ".join(f"{names[key]}={format_value(run_settings[key])}" for key in keys)
        for run_settings in _remove_redundant_hashes(shorten_path_settings(settings))
    ]


def _remove_redundant_hashes(settings: Sequence[Settings]) -> Sequence[Settings]:
    """Shorten `module:name#hash` to `module:name` if that plug-in has only one version."""
    for key in REGISTRY_NAMES.keys() & settings[0].keys():
        values = {run_settings[key] for run_settings in settings if isinstance(run_settings[key], str)}
        names = _disambiguate_names({value: value.partition("#")[0] for value in values})
        settings = [
            run_settings | {key: names[value]}
            if isinstance(value := run_settings[key], str)
            else run_settings
            for run_settings in settings
        ]
    return settings


def shorten_path_settings(settings: Sequence[Settings]) -> list[Settings]:
    short_names = find_unique_suffixes(
        run_settings[key] for run_settings in settings for key in PATH_KEYS if run_settings[key]
    )
    return [
        run_settings | {key: short_names.get(run_settings[key]) for key in PATH_KEYS}
        for run_settings in settings
    ]


def find_unique_suffixes(paths: Iterable[str]) -> dict[str, str]:
    """Map each path to its shortest unique suffix. Reports are shared, and full paths reveal user names."""
    parts = {path: Path(path).parts for path in paths}
    suffixes: dict[str, str] = {}
    for length in range(max(map(len, parts.values()), default=0), 0, -1):
        candidates = {path: str(Path(*components[-length:])) for path, components in parts.items()}
        counts = Counter(candidates.values())
        suffixes |= {path: suffix for path, suffix in candidates.items() if counts[suffix] == 1}
    return {path: suffixes.get(path, path) for path in parts}


def shorten_key(key: str) -> str:
    """Drop the section name, except for `schedule.*`, where `lr` would be mistaken for `train.lr`."""
    return key if key.startswith("schedule.") else key.replace("data.path", "data").rpartition(".")[2]


def _disambiguate_names(short_names: dict[str, str]) -> dict[str, str]:
    """Map each name to its short form, or to itself if the short form is ambiguous."""
    counts = Counter(short_names.values())
    return {name: form if form and counts[form] == 1 else name for name, form in short_names.items()}


def format_value(value: Any) -> str:
    """Format a value as on the command line. One that changed after step 18 is 0.1→0.2@18."""
    if isinstance(value, ChangedValue):
        return "→".join(
            format_value(item) + (f"@{step}" if step else "") for step, item in value.values.items()
        )
    if isinstance(value, list):
        return f"[{','.join(map(format_value, value))}]"
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return value if isinstance(value, str) else str(value).lower()
