"""Complete the nodes' copies of a run directory, for clusters without a shared file system."""

from functools import partial
from pathlib import Path

from wbgan_dist.checkpoint.run_directory import RunDirectory
from wbgan_dist.checkpoint.serialization import list_current_checkpoints
from wbgan_dist.system.files import write_atomically
from wbgan_dist.system.run_layout import (
    EVALUATIONS_FILE,
    GENERATORS_DIRECTORY,
    NEIGHBOURS_DIRECTORY,
    SAMPLES_DIRECTORY,
)

OUTPUT_PATTERNS = (
    f"{GENERATORS_DIRECTORY}/step-*.safetensors",
    f"{SAMPLES_DIRECTORY}/step-*.png",
    f"{NEIGHBOURS_DIRECTORY}/[0-9]*",
    EVALUATIONS_FILE,
)


def replicate_missing_files(directory: RunDirectory) -> None:
    """A collective. Copy each checkpoint and output to the writers that lack it, one file at a time.

    Every copy must already be restored to the resumed step, so that it holds no abandoned history.
    """
    context = directory.context
    if sum(context.all_gather_object(directory.is_writer)) == 1:  # a shared file system has one copy
        return
    listings = context.all_gather_object(directory.run_on_writer_ranks(_list_files))
    paths_by_rank = {rank: paths for rank, paths in enumerate(listings) if paths is not None}
    for path in sorted(set.union(*paths_by_rank.values()) - set.intersection(*paths_by_rank.values())):
        source_rank = next(rank for rank, paths in paths_by_rank.items() if path in paths)
        content = context.run_on_rank((directory.path / path).read_bytes, source_rank)
        directory.run_on_writer_ranks(partial(_write_if_missing, path, content))


def _list_files(run: Path) -> set[Path]:
    paths = [path for pattern in OUTPUT_PATTERNS for path in run.glob(pattern)]
    paths += [path for directory in list_current_checkpoints(run).values() for path in directory.glob("*")]
    return {path.relative_to(run) for path in paths if path.is_file()}


def _write_if_missing(relative_path: Path, content: bytes, run: Path) -> None:
    if not (run / relative_path).exists():
        with write_atomically(run / relative_path) as path:
            path.write_bytes(content)
