"""TensorBoard, Weights & Biases and Accelerate's other trackers. They mirror `metrics.jsonl`."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from PIL import Image, ImageOps

from wbgan_dist.checkpoint.records import METRIC_TITLES, Record, is_evaluation
from wbgan_dist.checkpoint.run_directory import RunDirectory
from wbgan_dist.config.schema import Config
from wbgan_dist.system.console import log_warning
from wbgan_dist.system.errors import UserError, get_registry_entry
from wbgan_dist.system.urls import redact_url, redact_urls_in_text

GRID_TAG, MAX_GRID_SIDE = "samples/ema", 2048
# W&B drops a record whose `step=` is below its latest, as after a resume. The step is a metric instead.
WANDB_STEP_METRIC = "step"


def get_tracker_classes(names: list[str]) -> dict[str, Any]:
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

    classes = {name: get_registry_entry(LOGGER_TYPE_TO_CLASS, name, "tracker") for name in names}
    if missing := classes.keys() - set(map(str, get_available_trackers())):
        raise UserError(f"The tracker {min(missing)} is not installed. Install it, or change log.trackers.")
    return classes


class Trackers(ExitStack):
    """All ranks must construct it and call its methods."""

    def __init__(self, directory: RunDirectory, config: Config, run_id: str, step: int) -> None:
        super().__init__()
        self.directory, self.event_file = directory, None
        self.trackers: list[Any] = []
        if "tensorboard" in config.log.trackers:
            from wbgan_dist.training.tensorboard import EventFile

            self.event_file = directory.run_on_writer_ranks(lambda run: EventFile(run, step))
        names = [name for name in config.log.trackers if name != "tensorboard"]
        with directory.context.propagate_errors():
            for name, tracker_class in (
                get_tracker_classes(names).items() if directory.context.is_main else ()
            ):
                self._start_tracker(name, tracker_class, config, run_id)

    def log(self, record: Record) -> None:
        if is_evaluation(record):
            extractor = record["extractor"] + "-flattered" * bool(record.get("related"))
            tagged = {f"{key}-{extractor}/{record['generator']}": record.get(key) for key in METRIC_TITLES}
            tagged[f"validation/fid-{extractor}/{record['generator']}"] = record.get("validation_fid")
            tagged["validation/critic_gap"] = (
                record.get("critic_gap") if record["generator"] == "ema" else None
            )
        else:
            tagged = {f"train/{key}": value for key, value in record.items() if key != "step"}
        values = {key: value for key, value in tagged.items() if value is not None}
        self.directory.run_on_writer_ranks(
            lambda run: self.event_file.log(run, values, record["step"]) if self.event_file else None
        )
        for tracker in self.trackers:
            with _warn_on_failure(tracker, record["step"]):
                _log_values(tracker, values, record["step"])

    def log_grid(self, grid: Image.Image | None, step: int) -> None:
        """`grid` is None on the ranks that wrote none."""
        if grid and max(grid.size) > MAX_GRID_SIDE:
            grid = ImageOps.contain(grid, (MAX_GRID_SIDE, MAX_GRID_SIDE))
        self.directory.run_on_writer_ranks(
            lambda run: (
                self.event_file.log_image(run, GRID_TAG, grid, step) if self.event_file and grid else None
            )
        )
        for tracker in self.trackers:
            if grid and tracker.name == "wandb":  # each tracker takes images in another form
                import wandb

                with _warn_on_failure(tracker, step):
                    _log_values(tracker, {GRID_TAG: [wandb.Image(grid, caption=f"Step {step:,}")]}, step)

    def _start_tracker(self, name: str, tracker_class: Any, config: Config, run_id: str) -> None:
        run = self.directory.path
        options = {"logging_dir": str(run)} if tracker_class.requires_logging_directory else {}
        if name == "wandb":
            options |= {"id": run_id, "resume": "allow", "name": run.absolute().name, "dir": str(run)}
        # The first parameter is the project's name, which MLflow's tracker calls `experiment_name`.
        tracker, original_argv = tracker_class("wbgan", **options), sys.argv
        # Trackers record the command line. `redact_url` also covers a password that contains a space.
        sys.argv = [redact_urls_in_text(redact_url(argument)) for argument in original_argv]
        try:
            tracker.start()
        finally:
            sys.argv = original_argv
        self.callback(tracker.finish)
        tracker.store_init_configuration({key: str(value) for key, value in config.to_flat_dict().items()})
        if name == "wandb":
            tracker.tracker.define_metric("*", step_metric=WANDB_STEP_METRIC)
        self.trackers.append(tracker)


def _log_values(tracker: Any, values: dict[str, Any], step: int) -> None:
    if tracker.name == "wandb":
        tracker.log(values | {WANDB_STEP_METRIC: step})
    elif tracker.name == "mlflow":  # it rejects the @ of an extractor's name
        tracker.log({key.replace("@", "-"): value for key, value in values.items()}, step=step)
    else:
        tracker.log(values, step=step)


@contextmanager
def _warn_on_failure(tracker: Any, step: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        log_warning(f"{tracker.name} failed to log step {step}: {error.strerror}.")
