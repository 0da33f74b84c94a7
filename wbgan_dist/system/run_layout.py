"""The names of the files in a run directory."""

import os
from pathlib import Path

from wbgan_dist.system.errors import UserError

CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.jsonl"
EVALUATIONS_FILE = "evaluations.jsonl"  # from `wbgan eval --save`; a resume rewrites metrics.jsonl
STARTS_FILE = "starts.jsonl"
FAILED_STARTS_FILE = "failed-starts.jsonl"  # from `wbgan should-requeue`
LOCK_FILE = ".lock"
STATUS_FILE = "status.json"
CHECKPOINTS_DIRECTORY = "checkpoints"
MANIFEST_FILE = "manifest.json"  # in each checkpoint
SAMPLES_DIRECTORY = "samples"
GENERATORS_DIRECTORY = "generators"
NEIGHBOURS_DIRECTORY = "neighbours"


def is_run_directory(directory: Path) -> bool:
    """Return whether `directory` holds a run. Other programs also write a config.yaml and checkpoints/."""
    snapshots = directory.glob(f"{GENERATORS_DIRECTORY}/step-*.safetensors")  # enough for evaluation
    return (directory / STARTS_FILE).exists() or any(list_manifest_paths(directory)) or any(snapshots)


def check_output_path(path: Path) -> None:
    """Reject a path below a file, or inside a checkpoint or a run's `generators/`, which training prunes."""
    for directory in path.resolve().parents:
        if directory.is_file():
            raise UserError(
                f"{directory} is a file, so it cannot be the output directory. Choose another path."
            )
        is_checkpoint = all((directory / name).exists() for name in (MANIFEST_FILE, "critic.safetensors"))
        if is_checkpoint or (directory.name == GENERATORS_DIRECTORY and is_run_directory(directory.parent)):
            raise UserError(
                f"The output path must be outside {directory}, which holds a run's saved weights "
                f"and may be pruned by training, got {path}."
            )


def list_manifest_paths(run_directory: Path) -> list[Path]:
    return list(run_directory.glob(f"{CHECKPOINTS_DIRECTORY}/step-*/{MANIFEST_FILE}"))


def relocate_path(path: Path, previous_run_directory: Path, run_directory: Path) -> Path:
    """Return the new location of `path`, assuming that it moved together with the run directory."""
    return Path(os.path.normpath(run_directory / os.path.relpath(path, previous_run_directory)))
