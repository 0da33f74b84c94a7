"""`wbgan sweep`: expand a grid of runs, validate them, and train them locally or on Slurm."""

import hashlib
import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import version
from importlib.resources import files
from math import inf
from pathlib import Path
from signal import SIGINT, SIGTERM, Signals
from typing import Any

import torch

from wbgan_dist.checkpoint.records import (
    TRAIN_LOG_FILE,
    get_effective_starts,
    has_records,
    read_fingerprint,
    read_starts,
    read_status,
)
from wbgan_dist.checkpoint.resume import ResumePoint, check_resume_point, find_edited_plugins
from wbgan_dist.checkpoint.serialization import Manifest, list_checkpoints
from wbgan_dist.config.plugin_hashes import compute_plugin_hashes
from wbgan_dist.config.presets import (
    RUN_LENGTH_KEYS,
    ConfigConflictError,
    get_run_name,
    load_config,
    parse_override,
    read_newest_manifest,
    resolve_for_run,
)
from wbgan_dist.config.schema import Config
from wbgan_dist.data.dataset import Dataset
from wbgan_dist.distributed import launchers
from wbgan_dist.distributed.context import DistributedContext, select_device_type
from wbgan_dist.distributed.launchers import get_environment_without_compile_cache
from wbgan_dist.models import build_networks
from wbgan_dist.models.seeds import parse_seeds
from wbgan_dist.models.transfer import find_frozen_weights
from wbgan_dist.reporting.settings import (
    PATH_KEYS,
    Settings,
    find_differing_keys,
    format_value,
    get_comparable_settings,
    get_trained_settings,
    make_labels,
    read_run_config,
    shorten_key,
)
from wbgan_dist.system.console import log_info, log_warning
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.run_layout import STARTS_FILE
from wbgan_dist.system.urls import get_scheme, redact_url
from wbgan_dist.training import preflight
from wbgan_dist.training.preflight import open_held_out_dataset
from wbgan_dist.training.pretrained import load_pretrained_weights
from wbgan_dist.training.stopping import StopRequest

MAX_NAME_BYTES = 200  # file systems allow 255 bytes
MAX_SEED_COUNT = 1000
EVAL_OPTIONS = ("extractor", "samples", "metrics", "weights")  # `wbgan eval` has the same names
PER_RUN_SETTINGS_HINT = (
    "An override applies to every run of the sweep. To change only some runs, put their settings in a YAML "
    "file with `extends: {0}`, and list it too: `wbgan sweep {1},other.yaml`."
)
SINGLE_PROCESS = DistributedContext(
    rank=0, world_size=1, local_rank=0, device=torch.device("cpu"), cpu_group=None
)


@dataclass(eq=False)
class Trial:
    """One run of a sweep."""

    arguments: list[str]  # of `wbgan train`; they may hold a URL's credentials
    config: Config

    @property
    def directory(self) -> Path:
        return Path(self.config.run.dir)

    @property
    def log_path(self) -> Path:
        return self.directory / TRAIN_LOG_FILE

    @cached_property
    def plugin_hashes(self) -> dict[str, str]:
        return compute_plugin_hashes(self.config)

    def get_final_state(self) -> str | None:
        """`finished`, `diverged` or `collapsed`, if the directory holds this run with nothing left to do."""
        status = read_status(self.directory)
        if not (status and has_records(self.directory)):
            return None
        # data.path is not compared, since the data may have moved.
        recorded = read_run_config(self.directory).replace({"data.path": self.config.data.path})
        if get_comparable_settings(recorded) != get_comparable_settings(self.config):
            return None
        recorded_values, values = recorded.to_flat_dict(), self.config.to_flat_dict()
        same_length = all(recorded_values[key] == values[key] for key in RUN_LENGTH_KEYS)
        long_enough = status.step >= self.config.train.steps if self.config.train.steps else same_length
        is_done = status.has_degenerated or (status.state == "finished" and long_enough)
        return status.state if is_done else None

    def get_trained_settings(self) -> Settings:
        """Return the settings, including the values that earlier launches of this run trained with."""
        status = read_status(self.directory)
        starts = get_effective_starts(read_starts(self.directory), status.step) if status else []
        if not self.get_final_state():
            next_start = {"step": status.step if status else 0, "config": self.config.to_flat_dict()}
            starts = get_effective_starts([*starts, next_start | {"plugin_hashes": self.plugin_hashes}], inf)
        data_path = get_comparable_settings(self.config)["data.path"]
        return get_trained_settings(self.config, starts) | {"data.path": data_path}


class RunDirectoryFinder:
    """A run's name includes the basename of data.path, but renaming the shards must not restart the run."""

    def __init__(self, output_directory: Path, data_paths: Sequence[str]) -> None:
        self.output_directory = output_directory
        self.fingerprints: dict[str | None, str] = {}  # by data.path
        requested_names = {Path(redact_url(path)).name for path in data_paths}
        self.previous_paths = dict.fromkeys(
            (start["config"]["data.path"], read_fingerprint(starts_path.parent))
            for starts_path in sorted(output_directory.glob(f"*/{STARTS_FILE}"))
            for start in read_starts(starts_path.parent)[:1]
            if Path(start["config"]["data.path"]).name not in requested_names
        )

    def find_directory(self, source: str, overrides: tuple[str, ...], config: Config) -> Path:
        """Prefer an existing run with the same overrides, seed and data fingerprint to a new directory."""

        def get_directory(*extra: str) -> Path:
            return self.output_directory / f"{_make_run_name(source, overrides + extra)}_seed{config.seed}"

        if read_status(default := get_directory()):
            return default
        candidates = [default] + [
            directory
            for path, fingerprint in self.previous_paths
            if (directory := get_directory(f"data.path={path}")).exists()
            and (read_fingerprint(directory) or fingerprint) == self._get_fingerprint(config)
        ]
        return max(candidates, key=lambda directory: (bool(read_status(directory)), directory.exists()))

    def _get_fingerprint(self, config: Config) -> str:
        if (path := config.data.path) not in self.fingerprints:
            self.fingerprints[path] = preflight.open_training_dataset(config, SINGLE_PROCESS).fingerprint
        return self.fingerprints[path]


def expand_grid(sources: str, overrides: Sequence[str], output_directory: Path) -> list[Trial]:
    """Return a trial per combination. Seeds vary slowest, so every configuration gets a result early."""
    axes = _parse_axes(overrides)
    seeds = [[f"seed={seed}"] for seed in axes.pop("seed", [])] or [[]]
    choices = [[f"{key}={value}" for value in values] for key, values in axes.items()]
    combinations = list(itertools.product(split_values(sources), itertools.product(*choices)))

    finder = RunDirectoryFinder(output_directory, axes.get("data.path", []))
    trials: dict[str, Trial] = {}
    for seed, (source, combination) in itertools.product(seeds, combinations):
        try:
            config = load_config(source, [*combination, *seed])
        except ConfigConflictError as error:
            hint = PER_RUN_SETTINGS_HINT.format(source, shlex.quote(source))
            raise UserError(f"{error} {hint}" if len(combinations) > 1 else str(error)) from None
        run_directory = finder.find_directory(source, combination, config)
        name = run_directory.name
        config = config.replace({"run.dir": str(run_directory)})
        if (status := read_status(run_directory)) and status.step:  # a run at step 0 is restarted
            config = resolve_for_run(config, read_newest_manifest(run_directory))
        trial = Trial([source, *combination, *seed, f"run.dir={config.run.dir}"], config)
        if trials.setdefault(name, trial).config != config:
            raise UserError(
                f"Two different runs would be named {name}. "
                "The YAML files and the dataset directories must have different names."
            )
    return list(trials.values())


def _parse_axes(overrides: Sequence[str]) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for key, text in map(parse_override, overrides):
        values, may_vary = split_values(text), key in ("seed", *get_comparable_settings(Config()))
        if key == "seed" and re.search(r"\d-\d", text):
            values = _expand_seed_ranges(text)
        if key == "run.dir":
            raise UserError("run.dir cannot be set in a sweep. Set the runs' parent directory with --out.")
        if len(values) > 1 and not may_vary:
            raise UserError(
                f"{key} does not affect the trained model, so a sweep takes one value for it, "
                f"got {len(values)}. If that value is a list, put it in brackets: {key}=[a,b]."
            )
        if may_vary and axes.get(key, values) != values:
            raise UserError(f"{key} is set twice. List all its values at once, with commas: {key}=a,b,c.")
        axes[key] = values
    return axes


def _expand_seed_ranges(text: str) -> list[str]:
    with suppress(UserError):
        if len(seeds := parse_seeds(text)) <= MAX_SEED_COUNT:
            return list(map(str, seeds))
    raise UserError(f"seed must list at most {MAX_SEED_COUNT:,} seeds, as in 1,5,10-12, got {text!r}.")


def split_values(text: str) -> list[str]:
    """Split at commas outside [...] and {...}. URLs may contain commas, so they split only before a URL."""
    return re.split(r",(?=\w+://)" if get_scheme(text) else r",(?![^\[{]*[\]}])", text)


@cache
def _make_run_name(source: str, overrides: tuple[str, ...]) -> str:
    """Name a run by its preset and effective overrides, independently of the rest of the grid."""
    parts = [get_run_name(source)]
    overrides_by_key = {parse_override(override)[0]: override for override in overrides}
    for key, value in get_comparable_settings(load_config(source, overrides)).items():
        others = [override for other, override in overrides_by_key.items() if other != key]
        if key in overrides_by_key and _changes_value(source, others, key, value):
            is_path = key in PATH_KEYS and value
            text = Path(value).name if is_path else format_value(value).strip("[]") or "none"
            parts.append(text if key == "data.path" else f"{shorten_key(key)}={text}")
    name = re.sub(r"[^\w.=+-]+", "-", "_".join(parts)).lstrip(".-")
    if len(encoded := name.encode()) > MAX_NAME_BYTES:
        return f"{encoded[:MAX_NAME_BYTES].decode(errors='ignore')}-{hashlib.sha256(encoded).hexdigest()[:8]}"
    return name


def _changes_value(source: str, overrides: list[str], key: str, value: Any) -> bool:
    try:
        return get_comparable_settings(load_config(source, overrides))[key] != value
    except UserError:  # the other overrides are invalid without this one
        return True


def validate_trials(trials: list[Trial], pending: list[Trial]) -> None:
    """Run the startup checks of the `pending` trials now, since a trial may start days later."""
    datasets: dict[str, Dataset] = {}

    def get_dataset(config: Config) -> Dataset:
        key = repr((config.data, config.model, config.train.batch_size))
        if key not in datasets:
            datasets[key] = preflight.open_training_dataset(config, SINGLE_PROCESS)
        return datasets[key]

    # A trial whose only checkpoint is step 0 counts as new, since training recreates that one.
    new_trials = [trial for trial in pending if not any(list_checkpoints(trial.directory))]
    for trial in filter(lambda trial: trial not in new_trials, trials):
        expected = read_fingerprint(trial.directory)
        if expected and expected != (actual := get_dataset(trial.config).fingerprint):
            raise UserError(
                f"{trial.directory} was trained on other data ({expected}) than "
                f"{redact_url(trial.config.data.require_path())} now holds ({actual}). "
                "Choose another --out, or restore the original shards."
            )
        _check_same_plugins(trial)
    for source, architecture, output_directory in dict.fromkeys(
        (trial.arguments[0], trial.config.model.arch, trial.directory.parent)
        for trial in new_trials
        if "arch=" not in trial.directory.name
    ):
        _check_preset_is_unchanged(source, architecture, output_directory)
    for trial in pending:
        config = preflight.resolve_config(trial.config, SINGLE_PROCESS)
        preflight.get_class_counts(config, get_dataset(trial.config))
        plugin_hashes = trial.plugin_hashes  # imports the plug-ins
        # With run.resume_step, training compares the settings with another checkpoint than the newest.
        is_resumed = trial not in new_trials and config.run.resume_step is None
        if is_resumed and (content := read_newest_manifest(trial.directory)):
            manifest = Manifest.model_validate(content)
            point = ResumePoint(manifest, 0, None, read_starts(trial.directory), [], [], manifest.step)
            try:
                check_resume_point(point, config, manifest.fingerprint, plugin_hashes, SINGLE_PROCESS)
            except UserError as error:
                raise UserError(f"{error} In a sweep, --out sets run.dir.") from None
    for config in _deduplicate_configs(
        new_trials, lambda config: (config.run.init_from, config.train.freeze, config.model, config.data)
    ):
        class_counts = preflight.get_class_counts(config, get_dataset(config))
        generator, critic = build_networks(config.model, len(class_counts))
        find_frozen_weights(generator, critic, config.train.freeze)
        load_pretrained_weights(
            config, class_counts, {"generator": generator.state_dict(), "critic": critic.state_dict()}
        )
    for config in _deduplicate_configs(pending, lambda config: (config.model, config.data)):
        open_held_out_dataset(config, get_dataset(config), SINGLE_PROCESS)
    for config in _deduplicate_configs(
        pending, lambda config: (config.sinkhorn.features, config.sinkhorn.weights, config.model.shape)
    ):
        if config.sinkhorn.features != "pixels":
            from wbgan_dist.step.features import FeatureMaps  # timm takes a second to import

            FeatureMaps(config.sinkhorn, config.model.shape, SINGLE_PROCESS.device, torch.float32)
    for config in _deduplicate_configs(pending, lambda config: config.model.feature_critic):
        preflight.compute_feature_checksums(config)
    for config in _deduplicate_configs(pending, lambda config: config.eval):
        preflight.make_evaluator(config, get_dataset(config), SINGLE_PROCESS)


def _check_preset_is_unchanged(source: str, architecture: str, output_directory: Path) -> None:
    """Reject a new run beside those for which an earlier release gave the same preset other networks."""
    name, current_release = _make_run_name(source, ()), version("wbgan-dist")
    for path in output_directory.glob(f"{name}_*/{STARTS_FILE}"):
        for start in read_starts(path.parent)[:1]:
            release, recorded = start["versions"]["wbgan-dist"], start["config"]["model.arch"]
            if release != current_release and recorded != architecture and "arch=" not in path.parent.name:
                raise UserError(
                    f"Release {release} began {path.parent} with model.arch={recorded}, but {source} now has "
                    f"{architecture}. For the new recipe, choose another --out. To finish the sweep, replace "
                    f"{source} with a file {name}.yaml that has the earlier recipe (see CHANGELOG.md)."
                )


def _check_same_plugins(trial: Trial) -> None:
    """Reject an ended run whose plug-ins have changed. `check_resume_point` covers the other runs."""
    if not (trial.get_final_state() and (starts := read_starts(trial.directory))):
        return
    if edited := find_edited_plugins(trial.config, trial.plugin_hashes, starts[-1:]):
        message = f"{trial.directory} was trained with other code: {'; '.join(edited.values())}."
        if not edited.keys() <= set(trial.config.run.allow_changes):
            raise UserError(
                f"{message} To train the new code, move that directory away or choose another --out. Or add "
                f"'run.allow_changes=[{','.join(edited)}]' to keep the existing runs and train the others."
            )
        log_warning(f"{message} It is not trained again.")


def _warn_of_changed_evaluation(ended: list[Trial], output_directory: Path) -> None:
    """Training does not evaluate a run again once it has ended."""
    commands: Counter[str] = Counter()
    for trial in ended:
        settings = trial.config.eval
        if settings.every and settings != read_run_config(trial.directory).eval:
            values = settings.model_dump() | {"metrics": ",".join(settings.metrics)}
            options = [f"--{name}={values[name]}" for name in EVAL_OPTIONS if values[name]]
            real = f"--real={redact_url(trial.config.data.require_path())}"
            commands[shlex.join(["wbgan", "eval", str(output_directory), real, *options, "--save"])] += 1
    for command, run_count in commands.items():
        log_warning(
            f"The changed eval settings do not apply to the runs that have ended ({run_count}). "
            f"`{command}` adds such scores to the report."
        )


def _deduplicate_configs(trials: list[Trial], key: Callable[[Config], Any]) -> Iterable[Config]:
    return {repr(key(trial.config)): trial.config for trial in trials}.values()


def train_locally(trials: list[Trial], jobs: int | None) -> None:
    """Run each trial as a `wbgan train` subprocess, at most `jobs` at a time."""
    select_device_type()  # raises for an unusable GPU, which CUDA_VISIBLE_DEVICES would hide from the runs
    stop_request, stopping = StopRequest(), False
    waiting, free_slots = deque(trials), deque(_make_job_slots(jobs, len(trials)))
    running: dict[subprocess.Popen[bytes], tuple[Trial, dict[str, str]]] = {}
    outcomes: Counter[str] = Counter()
    for trial in trials:  # so that `wbgan status` lists the queued ones
        trial.directory.mkdir(parents=True, exist_ok=True)
        trial.log_path.touch()
    while running or waiting:
        if stop_request.reason and not stopping:
            stopping, outcomes["not started"] = True, len(waiting)
            waiting.clear()
            for process in running:
                process.terminate()
        while waiting and free_slots:
            trial, slot = waiting.popleft(), free_slots.popleft()
            running[_start_trial(trial, slot)] = trial, slot
            log_info(f"{'started':<9} {trial.directory.name}")
        time.sleep(0.2)
        for process in [process for process in running if process.poll() is not None]:
            trial, slot = running.pop(process)
            free_slots.append(slot)
            outcome = _get_outcome(trial, process.returncode, bool(stop_request.reason))
            outcomes[outcome] += 1
            log_info(f"{outcome:<9} {trial.directory.name}")
            if outcome == "failed":
                last_log_line = trial.log_path.read_text(errors="replace").strip().rpartition("\n")[2]
                log_info(f"{'':<9} exit code {process.returncode}: {last_log_line}")

    summary = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items() if count)
    if outcomes["failed"]:
        raise UserError(f"{summary}. See train.log in each failed run, then run the same command again.")
    unfinished = outcomes["stopped"] or outcomes["not started"]
    log_info(f"{summary}. Run the same command to resume." if unfinished else f"{summary}.")
    if unfinished and stop_request.signal:
        sys.exit(128 + Signals[stop_request.signal])  # the shell's convention for an interrupted command


def _make_job_slots(jobs: int | None, run_count: int) -> list[dict[str, str]]:
    """Return the environment variables of each concurrent job: its GPU and its thread count."""
    gpu_count, visible_devices = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible_devices.split(",")[:gpu_count] if visible_devices else list(map(str, range(gpu_count)))
    jobs = min(jobs or gpu_count or 1, run_count)
    threads = str(max(1, torch.get_num_threads() // jobs))
    return [
        {"OMP_NUM_THREADS": threads, "CUDA_VISIBLE_DEVICES": gpus[job % gpu_count] if gpus else ""}
        for job in range(jobs)
    ]


def _start_trial(trial: Trial, slot: dict[str, str]) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "wbgan_dist", "train", *trial.arguments]
    with trial.log_path.open("ab") as log:
        return subprocess.Popen(
            command, env=os.environ | slot, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )


def _get_outcome(trial: Trial, exit_code: int, stopping: bool) -> str:
    if exit_code == 0 and (status := read_status(trial.directory)):
        return status.state
    killed_early = stopping and exit_code in (-SIGTERM, -SIGINT, 130)  # before it had signal handlers
    return trial.get_final_state() or ("stopped" if killed_early else "failed")


def submit_slurm_array(trials: list[Trial], output_directory: Path, jobs: int | None, options: str) -> None:
    """Submit one Slurm job array. Each task runs `slurm.sbatch` with one trial's arguments."""
    job_name = f"wbgan-sweep-{hashlib.sha256(bytes(output_directory.resolve())).hexdigest()[:8]}"
    queued = _run_slurm_command("squeue", "--me", "--noheader", f"--name={job_name}", "--format=%F").split()
    if queued:
        raise UserError(f"This sweep is still Slurm job {queued[0]}. Wait for it, or `scancel {queued[0]}`.")
    try:
        user_options = shlex.split(options)
    except ValueError as error:
        raise UserError(f"--slurm must be valid shell syntax, got {options!r}: {error}.") from None
    (output_directory / "slurm").mkdir(parents=True, exist_ok=True)
    for trial in trials:
        trial.directory.mkdir(exist_ok=True)
        trial.log_path.touch()  # so that `wbgan status` lists it
    log_directory = str(output_directory.resolve() / "slurm").replace("%", "%%")
    defaults = ["--ntasks-per-node=1", "--gpus-per-node=1", f"--output={log_directory}/%A_%a.log"]
    array_option = f"--array=0-{len(trials) - 1}" + (f"%{jobs}" if jobs else "")
    arguments = [argument for trial in trials for argument in trial.arguments]
    secrets = {redacted: full for full in arguments if (redacted := _redact_argument(full)) != full}
    command = ["sbatch", *defaults, *user_options, array_option, f"--job-name={job_name}", "--parsable"]
    variables = {launchers.PRIVATE_ARGUMENTS: json.dumps(secrets)}
    job_id = _run_slurm_command(*command, stdin=_make_array_script(trials), **variables).strip()
    log_info(
        f"Submitted {len(trials)} run(s) in {output_directory} as job {job_id}. Each logs to its train.log."
    )


def _make_array_script(trials: list[Trial]) -> str:
    cases = "".join(
        f"  {task}) set -- {shlex.join(map(_redact_argument, trial.arguments))}; "
        f"exec >>{shlex.quote(str(trial.log_path))} 2>&1 ;;\n"
        for task, trial in enumerate(trials)
    )
    script = files("wbgan_dist.launch").joinpath("slurm.sbatch").read_text(encoding="utf-8")
    directives, commands = re.split(r"^(?=[^#\n])", script, maxsplit=1, flags=re.MULTILINE)
    return f"{directives}case $SLURM_ARRAY_TASK_ID in\n{cases}esac\n{commands}"


def _redact_argument(argument: str) -> str:
    """Remove URL credentials. Slurm stores job scripts and srun command lines, and other users see them."""
    key, equals, value = argument.partition("=")
    return key + equals + redact_url(value)


def _run_slurm_command(*command: str, stdin: str = "", **variables: str) -> str:
    if not shutil.which(command[0]):
        raise UserError(f"{command[0]} is not on PATH. Submit from a login node, or omit --slurm.")
    # The job inherits this PATH, so it finds this installation even if the virtualenv is not activated.
    env = get_environment_without_compile_cache() | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    }
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, env=env | variables)
    if result.returncode:
        raise UserError(f"{result.stderr.strip()}\nCheck the options in --slurm, and that Slurm is up.")
    return result.stdout


def run_sweep(
    sources: str,
    overrides: Sequence[str],
    output_directory: Path,
    jobs: int | None,
    dry_run: bool,
    slurm: str | None,
) -> None:
    trials = expand_grid(sources, overrides, output_directory)
    pending = [trial for trial in trials if not trial.get_final_state()]
    validate_trials(trials, pending)
    _warn_of_changed_evaluation([trial for trial in trials if trial not in pending], output_directory)
    settings = [trial.get_trained_settings() for trial in trials]
    if keys := find_differing_keys(settings):
        log_info(f"The runs differ in {', '.join(keys)}.")
    if dry_run:
        width = max(len(str(trial.directory)) for trial in trials)
        for trial, label in zip(trials, make_labels(settings), strict=True):
            state = trial.get_final_state() or "to do"
            print(f"{state:<9} {trial.directory!s:<{width}}  {label if keys else ''}".rstrip())
    elif not pending:
        command = shlex.join(["wbgan", "report", str(output_directory), "--out", "DIR"])
        log_info(f"Nothing is left to train. `{command}` compares the runs.")
    elif slurm is not None:
        submit_slurm_array(pending, output_directory, jobs, slurm)
    else:
        log_info(f"Training {len(pending)} of {len(trials)} runs in {output_directory}. See each train.log.")
        train_locally(pending, jobs)
