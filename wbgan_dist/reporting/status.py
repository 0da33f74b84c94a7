"""`wbgan status`: each run's state and progress, from status.json and metrics.jsonl."""

import json
import os
import re
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from wbgan_dist.checkpoint.records import (
    FEATURE_LEAKAGE_NOTE,
    TRAIN_LOG_FILE,
    Record,
    Status,
    find_best_evaluations,
    find_runs,
    get_protocol_key,
    has_records,
    read_ranking_evaluations,
    read_starts,
    read_status,
)
from wbgan_dist.system.console import format_duration
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.files import format_error
from wbgan_dist.system.run_layout import METRICS_FILE, STATUS_FILE, is_run_directory

TAIL_BYTES = 2**16  # read from the end of a log to find its last training record or error
HEARTBEAT_TIMEOUT_SECONDS = 120  # eight heartbeats
LOG_TIMEOUT_SECONDS = 3600  # for release 0.1.0, which has no heartbeat


@dataclass
class Progress:
    run: str
    state: str
    reason: str | None = None
    warning: str | None = None
    host: str | None = None
    updated: float | None = None
    step: int | None = None
    steps: int | None = None
    steps_per_second: float | None = None
    seconds_left: float | None = None
    last_fid: Record | None = None  # the EMA generator's full evaluation record
    best_fid: Record | None = None  # among evaluations with the protocol of last_fid


def print_status(paths: Sequence[Path], as_json: bool) -> None:
    runs = list(map(_try_read_progress, find_runs(paths, _has_progress)))
    print(json.dumps(list(map(asdict, runs)), indent=2) if as_json else "\n".join(_format_table(runs)))


def _has_progress(directory: Path) -> bool:
    has_status = (directory / STATUS_FILE).exists() and is_run_directory(directory)
    return has_status or has_records(directory) or (directory / TRAIN_LOG_FILE).exists()


def _try_read_progress(run: Path) -> Progress:
    try:
        if status := read_status(run):
            return _read_progress(run, status)
        lines = reversed(_read_last_lines(run / TRAIN_LOG_FILE))
        errors = (line.decode(errors="replace") for line in lines if re.match(rb"[\w.]*Error: ", line))
        return Progress(str(run), "not started", next(errors, None))
    except (UserError, OSError) as error:  # one unreadable run must not hide the others
        return Progress(str(run), "unreadable", format_error(error))


def _read_progress(run: Path, status: Status) -> Progress:
    record = _read_last_training_record(run / METRICS_FILE)
    updated = status.updated or max(
        path.stat().st_mtime for path in (run / STATUS_FILE, run / METRICS_FILE) if path.exists()
    )
    state = "dead" if status.state == "running" and not _is_alive(status, updated) else status.state
    # Release 0.1.0 updates status.step only when a launch starts or ends.
    step = max(status.step, record.get("step", 0)) if status.state == "running" else status.step
    steps = status.steps or next((start["config"]["train.steps"] for start in read_starts(run)[-1:]), None)
    speed = status.steps_per_second
    if not speed and record.get("images_per_second"):
        speed = record["images_per_second"] * record["step"] / record["images"]
    time_left = None
    if state == "running" and not status.reason:
        time_left = (steps - step) / speed if steps and speed else status.budget_seconds
    evaluations = [
        evaluation for evaluation in read_ranking_evaluations(run) if evaluation["generator"] == "ema"
    ]
    last = evaluations[-1] if evaluations else None
    best = last and find_best_evaluations(evaluations)[get_protocol_key(last)]
    return Progress(
        str(run),
        state,
        status.reason,
        status.warning,
        status.host,
        updated,
        step,
        steps and max(steps, step),
        speed,
        time_left,
        last,
        best,
    )


def _is_alive(status: Status, updated: float) -> bool:
    if status.pid and status.host == socket.gethostname():
        try:
            os.getpgid(status.pid)
        except ProcessLookupError:
            return False
    return time.time() - updated < (HEARTBEAT_TIMEOUT_SECONDS if status.updated else LOG_TIMEOUT_SECONDS)


def _read_last_lines(path: Path) -> list[bytes]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        start = file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
        return file.read().split(b"\n")[start > 0 : -1]  # the first and last lines may be partial
    return []


def _read_last_training_record(path: Path) -> Record:
    lines = _read_last_lines(path)
    training_lines = (line for line in reversed(lines) if line.strip() and b'"extractor"' not in line)
    try:
        return json.loads(next(training_lines, b"{}"))
    except ValueError:
        raise UserError(f"A line near the end of {path} is not valid JSON. Fix or delete it.") from None


def _format_table(runs: list[Progress]) -> Iterator[str]:
    rows = [["Run", "State", "Step", "Steps/s", "Left", "Last FID", "Best FID", "EMA FID protocol"]]
    rows += map(_format_cells, runs)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, "<<>>>>><", widths, strict=True)
        yield "  ".join(f"{cell:{alignment}{width}}" for cell, alignment, width in cells).rstrip()
    for run in runs:
        if run.warning and run.state != "collapsed":  # a collapsed run's reason includes the warning
            yield f"{run.run}: {run.warning}"
        if run.state in ("running", "diverged", "collapsed", "failed", "unreadable") and run.reason:
            yield f"{run.run}: {run.reason}"
        elif run.state == "not started" and run.reason:
            yield f"{run.run}: an earlier launch failed. {run.reason}"
        elif run.state == "dead" and run.updated:
            elapsed = format_duration(time.time() - run.updated)
            yield f"{run.run}: last updated {elapsed} ago. Run its command again to resume."


def _format_cells(run: Progress) -> list[str]:
    step = "-" if run.step is None else f"{run.step:,}" + (f"/{run.steps:,}" if run.steps else "")
    speed = f"{run.steps_per_second:.3g}" if run.steps_per_second else "-"
    time_left = "-" if run.seconds_left is None else format_duration(run.seconds_left)
    cells = [run.run, run.state, step, speed, time_left]
    if not (run.last_fid and run.best_fid):
        return [*cells, "-", "-", "-"]
    last, best = (f"{record['fid']:.4g} @{record['step']:,}" for record in (run.last_fid, run.best_fid))
    protocol = "{extractor}, {samples:,} samples".format_map(run.last_fid)
    if run.last_fid.get("related") or run.best_fid.get("related"):
        protocol += f" ({FEATURE_LEAKAGE_NOTE})"
    return [*cells, last, best, protocol]
