"""Read and write a run's status.json, starts.jsonl and metrics.jsonl, and find run directories."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from wbgan_dist.config.schema import Config, unflatten_dict
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.files import lock_file, write_atomically
from wbgan_dist.system.run_layout import (
    CONFIG_FILE,
    EVALUATIONS_FILE,
    FAILED_STARTS_FILE,
    LOCK_FILE,
    METRICS_FILE,
    NEIGHBOURS_DIRECTORY,
    STARTS_FILE,
    STATUS_FILE,
    list_manifest_paths,
)

TRAIN_LOG_FILE = "train.log"  # the console output of a sweep's run
LOG_CHUNK_BYTES = 2**22

METRIC_TITLES = {
    "fid": "FID",
    "intra_fid": "intra-class FID",
    "kid": "KID",
    "is": "IS",
    "precision": "precision",
    "recall": "recall",
}
FEATURE_LEAKAGE_NOTE = "biased: trained on related features"  # for metrics whose record has `related`

Record = dict[str, Any]


class Status(BaseModel):
    """A killed job leaves `running` and a stale `updated`. Release 0.1.0 wrote the first three fields."""

    state: Literal["running", "stopped", "finished", "diverged", "collapsed", "failed"]
    step: int  # the last completed step or, for a diverged run, the first non-finite one
    reason: str | None = None  # why it ended or, for a running run, why it makes no progress
    steps: int | None = None  # None until train.minutes has been converted to a step count
    budget_seconds: float | None = None  # the rest of train.minutes, while `steps` is None
    steps_per_second: float | None = None
    host: str | None = None
    pid: int | None = None
    updated: float | None = None  # Unix time
    warning: str | None = None  # the collapse symptoms, if any

    @property
    def has_degenerated(self) -> bool:
        """Whether the run diverged or collapsed, as it would again with the same settings."""
        return self.state in ("diverged", "collapsed")


def read_status(run: Path) -> Status | None:
    path = run / STATUS_FILE
    try:
        return Status.model_validate_json(path.read_bytes()) if path.exists() else None
    except ValidationError:
        raise UserError(f"{path} is corrupt, or was written by another program. Move it elsewhere.") from None


def write_status(run: Path, status: Status) -> None:
    with write_atomically(run / STATUS_FILE) as path:
        path.write_text(status.model_dump_json() + "\n", encoding="utf-8")


def read_starts(run: Path) -> list[Record]:
    """Return a record per start: each launch of training, whether it began or resumed the run."""
    return [record for _, record in _read_json_lines(run / STARTS_FILE)]


def record_failed_start(run: Path, start: Record) -> list[Record]:
    """Record a job that ended during start-up, and return all such records, or [] if the run is locked."""
    with suppress(BlockingIOError), lock_file(run / LOCK_FILE, wait=False):
        append_records(run / FAILED_STARTS_FILE, [start])
        return [record for _, record in _read_json_lines(run / FAILED_STARTS_FILE)]
    return []


def get_rollback_steps(starts: Iterable[Record]) -> list[int]:
    """Return the target step of each rollback, in order."""
    return [start["step"] for start in starts if start.get("rollback")]


def get_effective_starts(starts: Sequence[Record], last_step: float) -> list[Record]:
    """Return the starts that contributed steps which no later start rolled back."""
    effective: list[Record] = []
    for start in starts:
        effective = [earlier for earlier in effective if earlier["step"] < start["step"]] + [start]
    return [start for start in effective if start["step"] < last_step] or effective


def get_configs_by_step(starts: Iterable[Record]) -> dict[int, Config]:
    """Return each start's config by step. Settings that an earlier release lacked take their defaults."""
    return {start["step"]: Config.model_validate(unflatten_dict(start["config"])) for start in starts}


def parse_step_from_name(file: Path) -> int:
    """Return the step of a sample grid or a generator snapshot, or -1 for any other file."""
    match = re.fullmatch(r"step-(\d{8,})(\.png|-\w+\.safetensors)", file.name)
    return int(match[1]) if match else -1


def is_evaluation(record: Record) -> bool:
    return "extractor" in record


def get_protocol_key(evaluation: Record) -> str:
    """Return a key that is equal for evaluations whose metrics are comparable."""
    keys = ("extractor", "protocol", "samples", "real_samples", "resolution", "data_fingerprint")
    channels = evaluation.get("channels", 3)  # release 0.1.0 had only colour
    return json.dumps({key: evaluation.get(key) for key in keys} | {"channels": channels}, sort_keys=True)


def _get_evaluation_key(evaluation: Record) -> tuple[int, str, str]:
    return evaluation["step"], evaluation["generator"], get_protocol_key(evaluation)


def merge_evaluations(evaluations: Iterable[Record]) -> list[Record]:
    """Combine the metrics of records with the same step, generator and protocol. Later values prevail."""
    merged: dict[tuple[int, str, str], Record] = {}
    for record in sorted(evaluations, key=lambda record: record["step"]):
        merged.setdefault(_get_evaluation_key(record), {}).update(record)
    return list(merged.values())


def classify_data(fingerprint: str, training_fingerprint: str | None, records: Iterable[Record]) -> str:
    """Return `training`, `held-out` or `other`. `records` are the run's starts and evaluations."""
    if fingerprint == training_fingerprint:
        return "training"
    is_held_out = any(record.get("validation_fingerprint") == fingerprint for record in records)
    return "held-out" if is_held_out else "other"


def find_best_evaluations(evaluations: Iterable[Record]) -> dict[str, Record]:
    """Return the evaluation with the lowest FID for each protocol key."""
    worst_first = sorted(evaluations, key=lambda record: (record["fid"], record["step"]), reverse=True)
    return {get_protocol_key(record): record for record in worst_first}


def stream_metrics(run: Path) -> Iterator[Record]:
    return (record for _, record in _read_json_lines(run / METRICS_FILE))


def read_metrics(run: Path) -> list[Record]:
    return list(stream_metrics(run))


def read_evaluations(run: Path) -> list[Record]:
    """Return the evaluation records, without parsing the possibly millions of training records."""
    return [record for _, record in _read_json_lines(run / METRICS_FILE, containing=b'"extractor"')]


def read_copy_checks(run: Path) -> list[tuple[Record, Path]]:
    """Return each saved result of `wbgan neighbours` with the path of its image, newest first."""
    results = []
    for path in sorted(run.glob(f"{NEIGHBOURS_DIRECTORY}/[0-9]*.json"), reverse=True):
        try:
            results.append((json.loads(path.read_bytes()), path.with_suffix(".png")))
        except ValueError:
            raise UserError(f"{path} is not valid JSON. Delete it, and rerun `wbgan neighbours`.") from None
    return results


def read_saved_evaluations(run: Path) -> list[Record]:
    """Return the results of `wbgan eval --save`, except those of steps that a rollback abandoned."""
    rollback_steps = get_rollback_steps(read_starts(run))
    return [
        record
        for _, record in _read_json_lines(run / EVALUATIONS_FILE)
        if all(record["step"] <= step for step in rollback_steps[record["rollback_count"] :])
    ]


def save_evaluation(run: Path, evaluation: Record) -> None:
    """Write `evaluation` last in evaluations.jsonl, merged with any record of its weights and protocol."""
    with lock_file(run / f".{EVALUATIONS_FILE}.lock"), write_atomically(run / EVALUATIONS_FILE) as path:
        records: dict[tuple[Any, ...], Record] = {}
        for record in [*(saved for _, saved in _read_json_lines(run / EVALUATIONS_FILE)), evaluation]:
            key = _get_evaluation_key(record), record["rollback_count"]
            records[key] = records.pop(key, {}) | record
        append_records(path, list(records.values()))


def read_ranking_evaluations(run: Path) -> list[Record]:
    """Return the evaluations that define the `best` step: training's, or else saved, untruncated ones.

    Those are of the protocol that covers the most steps. The training data wins a tie, and then the latest.
    """
    if evaluations := read_evaluations(run):
        return evaluations
    records_by_protocol, training_fingerprint = defaultdict(list), read_fingerprint(run)
    for record in reversed(read_saved_evaluations(run)):
        if "truncation_psi" not in record["protocol"]:
            records_by_protocol[get_protocol_key(record)].append(record)

    def get_priority(records: list[Record]) -> tuple[int, bool]:
        return len({x["step"] for x in records}), records[0]["data_fingerprint"] == training_fingerprint

    selected = max(records_by_protocol.values(), key=get_priority, default=[])
    return sorted(selected, key=lambda record: record["step"])


def sum_logged_seconds(run: Path, last_step: int) -> float:
    """Return the training time up to `last_step`, computed from the logged throughput."""
    seconds = images = 0
    for record in stream_metrics(run):
        if record["step"] <= last_step and not is_evaluation(record):
            seconds += (record["images"] - images) / record["images_per_second"]
            images = record["images"]
    return seconds


def read_log_chunks(run: Path, last_step: int) -> Iterator[bytes]:
    """Yield the text of metrics.jsonl up to `last_step`, in chunks of about `LOG_CHUNK_BYTES`."""
    chunk = bytearray()
    for text, record in _read_json_lines(run / METRICS_FILE):
        if record["step"] <= last_step:
            chunk += text
        if len(chunk) > LOG_CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)


def write_metrics(run: Path, records: list[Record]) -> None:
    with write_atomically(run / METRICS_FILE) as path:
        append_records(path, records)


def append_records(path: Path, records: list[Record]) -> None:
    append_bytes(path, "".join(json.dumps(record) + "\n" for record in records).encode())


def append_bytes(path: Path, data: bytes) -> None:
    """Append all of `data` or none of it, so that the call can be retried after a full disk."""
    with path.open("ab", buffering=0) as file:
        end = file.seek(0, os.SEEK_END)
        try:
            while data:
                data = data[file.write(data) :]
            os.close(os.dup(file.fileno()))  # NFS reports a full disk on closing
        except OSError as error:
            file.truncate(end)
            error.filename = str(path)
            raise


def _read_json_lines(path: Path, containing: bytes = b"") -> Iterator[tuple[bytes, Record]]:
    """Yield each complete line and its parsed record. A kill may have truncated the last line."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for line_number, text in enumerate(file, 1):
            if containing in text and text.endswith(b"\n") and not text.isspace():
                try:
                    record = json.loads(text)
                    record["step"] = int(record["step"])
                except (ValueError, KeyError, TypeError):
                    raise UserError(
                        f"Line {line_number} of {path} is not JSON with a step. Fix or delete that line."
                    ) from None
                yield text, record


def has_records(directory: Path) -> bool:
    """Whether `directory` has the files that a report needs, which do not include checkpoints."""
    return (directory / CONFIG_FILE).is_file() and any(
        (directory / name).is_file() for name in (STATUS_FILE, METRICS_FILE)
    )


def find_runs(paths: Sequence[Path], predicate: Callable[[Path], bool] = has_records) -> list[Path]:
    """Return the run directories among `paths` and up to two levels below them."""

    def search_directory(directory: Path, depth: int) -> Iterator[Path]:
        if predicate(directory):
            yield directory
        elif depth:
            for child in sorted(directory.glob("*/")):
                yield from search_directory(child, depth - 1)

    runs: dict[Path, Path] = {}
    for path in paths:
        if not (matches := {run.resolve(): run for run in search_directory(path, 2)}):
            raise UserError(
                f"There is no run in {path}. Give directories that `wbgan train` or `wbgan sweep` wrote."
            )
        runs |= matches
    return list(runs.values())


def read_fingerprint(run: Path) -> str | None:
    """Return the fingerprint of the run's training data."""
    for manifest in list_manifest_paths(run):  # `read_checkpoint` would import torch
        with suppress(OSError, ValueError, KeyError):  # pruned concurrently, or corrupt
            return json.loads(manifest.read_bytes())["fingerprint"]
    records = read_starts(run) + read_evaluations(run)  # starts of releases up to 0.2.0 lack it
    return next((record["data_fingerprint"] for record in records if "data_fingerprint" in record), None)
