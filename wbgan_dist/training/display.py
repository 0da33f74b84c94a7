"""The start-up banner and progress output: a live bar on a terminal, or plain lines in a log file."""

import shlex
import time
from contextlib import ExitStack
from typing import TYPE_CHECKING

from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeRemainingColumn

from wbgan_dist.checkpoint.records import FEATURE_LEAKAGE_NOTE, METRIC_TITLES, Record
from wbgan_dist.config.presets import get_layers
from wbgan_dist.config.schema import PAIR_BOUND_NAMES, Config
from wbgan_dist.config.shape import Shape
from wbgan_dist.data.dataset import Dataset
from wbgan_dist.step.schedule import compute_schedule
from wbgan_dist.system.console import ProgressBar, format_duration, log_info, log_warning
from wbgan_dist.system.run_layout import SAMPLES_DIRECTORY
from wbgan_dist.training.preflight import summarize_devices

if TYPE_CHECKING:
    from wbgan_dist.training.loop import Trainer

PROGRESS_INTERVAL_SECONDS = 30  # between evaluation progress lines when there is no live bar
SLOW_CPU_RUN_SECONDS = 24 * 3600
CPU_TRIAL_SETTINGS = "model.width=16", "train.batch_size=32", "train.minutes=30", "eval.every=0"


class ProgressDisplay(ExitStack):
    def __init__(self, step: int, total_steps: int | None, images_per_step: int) -> None:
        super().__init__()
        self.total_steps, self.images_per_step = total_steps, images_per_step
        self.last_progress: tuple[int, str, float] | None = None  # step, variant, earliest next line
        columns = (
            BarColumn(None),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.description}"),
        )
        self.bar = ProgressBar(*columns, expand=True)
        self.task = self.bar.add_task("", total=total_steps, completed=step)
        self.enter_context(self.bar)

    def advance(self, step: int, total_steps: int | None) -> None:
        self.total_steps = total_steps
        self.bar.update(self.task, completed=step, total=total_steps)

    def show_training_record(self, record: Record, budget_seconds: float | None) -> None:
        """`budget_seconds` is the rest of `train.minutes`, while `total_steps` is None."""
        metrics = f"W {record['wasserstein']:.3g}"
        if record["bound"] is not None:
            metrics += f"  bound {record['bound']:.3g}  clipped {record['clipped']:.0%}"
        metrics += f"  {record['images_per_second']:,.0f} img/s"
        position, seconds = str(record["step"]), budget_seconds or 0.0
        if self.total_steps:
            position += f"/{self.total_steps}"
            seconds = (self.total_steps - record["step"]) * self.images_per_step / record["images_per_second"]
        with_eta = f"{metrics}  {format_duration(seconds)} left"
        # The bar shows its own estimate only if it has a total.
        self.bar.update(self.task, description=metrics if self.total_steps else with_eta)
        if not self.bar.is_live:
            log_info(f"step {position}  {with_eta}")

    def show_evaluation_progress(
        self, step: int, variant: str, generated_count: int, sample_count: int
    ) -> None:
        text = f"evaluating the {variant} generator: {generated_count:,} of {sample_count:,} samples"
        self.bar.update(self.task, description=text)
        is_throttled = (
            self.last_progress
            and self.last_progress[:2] == (step, variant)
            and time.monotonic() < self.last_progress[2]
        )
        if not self.bar.is_live and not is_throttled:
            log_info(f"step {step}  {text}")
            self.last_progress = step, variant, time.monotonic() + PROGRESS_INTERVAL_SECONDS

    def show_evaluation_records(self, records: list[Record]) -> None:
        first, seconds = records[0], sum(record["evaluation_seconds"] for record in records)
        metrics = "  ".join(
            f"{title} " + ", ".join(f"{record[key]:.4g} {record['generator']}" for record in records)
            for key, title in METRIC_TITLES.items()
            if key in first
        )
        details = f"{first['extractor']}, {first['samples']:,} samples, {seconds:,.1f} s"
        details += f"; {FEATURE_LEAKAGE_NOTE}" * first["related"]
        log_info(f"step {first['step']}  {metrics}  ({details})")
        if "critic_gap" in first:
            fids = ", ".join(f"{record['validation_fid']:.4g} {record['generator']}" for record in records)
            gap = "critic's gap {critic_gap:.2f}  ({validation_samples:,} held-out images)".format_map(first)
            log_info(f"step {first['step']}  held-out FID {fids}  {gap}")
        self.bar.update(self.task, description="")


def log_banner(trainer: "Trainer", devices: list[str]) -> None:
    config, training_step = trainer.config, trainer.training_step
    networks = training_step.generator, training_step.critic
    sizes = " + ".join(f"{len(network.flat_state.weights):,}" for network in networks)
    execution = [
        training_step.precision,
        "compiled" if training_step.compiled else "eager",
        *["CUDA graph"] * training_step.captured,
    ]
    start = f"resuming at step {trainer.start_step:,}" if trainer.resume_point else "new"
    images = describe_images(config, trainer.dataset)
    length = (
        f"{trainer.total_steps:,} steps"
        if trainer.length.is_step_count_fixed
        else f"{config.train.minutes:g} minutes"
    )
    if config.run.minutes:
        length += f"; this start stops after {config.run.minutes:g} minutes (run.minutes)"
    rows = {
        "Run": f"{config.run.dir}, {start}, {length}",
        "Data": f"{config.data.path}, {images}, batch {config.train.batch_size}",
        "Labels": describe_labels(config, trainer.dataset),
        "Networks": f"{config.model.arch} at {config.model.shape}, {sizes} parameters",
        "Weights": config.run.init_from and f"initialized from {config.run.init_from}",
        **(trainer.pretrained.summary if trainer.pretrained else {}),
        "Frozen": ", ".join(config.train.freeze),
        "Critic": describe_critic_loss(config),
        "Features": describe_feature_critic(config),
        "Generator": describe_generator_loss(config),
        "Optimizer": describe_optimizer(config),
        "Augment": describe_augmentation(config),
        "Disabled": describe_disabled_settings(config),
        "Samples": config.log.samples_every and f"grids in {trainer.directory.path / SAMPLES_DIRECTORY}",
        "Devices": ", ".join([summarize_devices(devices), *execution, config.train.backend or "ddp"]),
    }
    log_info("\n".join(f"{title:<10} {text}" for title, text in rows.items() if text))


def warn_of_slow_cpu_run(trainer: "Trainer", remaining_seconds: float) -> None:
    if trainer.context.device.type != "cpu" or remaining_seconds < SLOW_CPU_RUN_SECONDS:
        return
    config, shape = trainer.config, trainer.config.model.shape
    while max(shape.height, shape.width) > 64:
        half = Shape(shape.height // 2, shape.width // 2)
        if half.get_architecture_error():
            break
        shape = half
    command = ["wbgan", "train", "baselines/shallow64", f"data.path={config.data.path}"]
    command += [f"model.resolution={shape.size}"] * (shape.size != 64)
    command += [f"model.channels={config.model.channels}"] * (config.model.channels != 3)
    command += ["model.conditional=true"] * config.model.conditional
    log_warning(
        f"On this CPU the remaining steps take about {remaining_seconds / 86400:,.1f} days. Use a GPU, or "
        f"stop with Ctrl-C and train smaller networks: `{shlex.join([*command, *CPU_TRIAL_SETTINGS])}`."
    )


def describe_images(config: Config, dataset: Dataset) -> str:
    stored, shape = dataset.stored_shape, dataset.shape
    parts = [f"{len(dataset):,} images"]
    parts += [f"downscaled from {stored.size} px"] * (
        stored.height > shape.height and stored.width >= shape.width
    )
    parts += ["converted to grey"] * (shape.channels == 1 != stored.channels)
    return ", ".join(parts + ["mirrored at random (data.flip)"] * config.data.flip)


def describe_labels(config: Config, dataset: Dataset) -> str | None:
    if not (counts := dataset.class_counts):
        return None
    sizes = " to ".join(dict.fromkeys(f"{count:,}" for count in (min(counts), max(counts))))
    text = f"{len(counts):,} class{'es' * (len(counts) > 1)} of {sizes} images"
    text += ", drawn equally often (data.balance_classes)" * config.data.balance_classes
    return text + "; the networks ignore them without model.conditional=true" * (not config.model.conditional)


def describe_disabled_settings(config: Config) -> str:
    values = get_layers(config).disabled
    text = ", ".join(f"{key}={value}" for key, value in values.items() if value is not None)
    return text and f"the preset's {text}, which your settings rule out"


def describe_critic_loss(config: Config) -> str:
    loss = config.loss
    formula = "-W" if loss.adversarial == "wasserstein" else loss.adversarial
    if loss.bound in PAIR_BOUND_NAMES:
        formula = f"-W bounded on {loss.bound} (margin {loss.bound_scale:g})"
    elif loss.bound != "none":
        formula += f" + relu(W - {f'{loss.bound_scale:g} × ' * (loss.bound_scale != 1)}{loss.bound})"
    formula += " in whitened images" * config.model.whiten
    if loss.penalty != "none":
        formula += f" + {compute_schedule(config, 0).penalty_weight:g} × {loss.penalty}"
    if loss.penalty_every > 1:
        formula += f" every {loss.penalty_every} steps"
    return formula + (f", its weight adapted to clip {loss.clip_target:.0%}" if loss.clip_target else "")


def describe_generator_loss(config: Config) -> str:
    loss, features = config.loss, config.sinkhorn.features
    formula = "-D(G(z))" if loss.adversarial in ("wasserstein", "hinge") else loss.adversarial
    if loss.bound == "soft-pairs":
        formula = "softplus(D(x) - D(G(z))) on all pairs"
    if loss.generator_weight:
        formula += f" + {loss.generator_weight:g} × {loss.generator_distance}"
    return formula + ("" if features == "pixels" else f" on the features of {features}")


def describe_feature_critic(config: Config) -> str | None:
    name = config.model.feature_critic
    return None if name == "none" else f"a second critic on the tokens of {name}"


def describe_optimizer(config: Config) -> str:
    train = config.train
    rates = dict.fromkeys(f"{rate or train.lr:g}" for rate in (train.critic_lr, train.generator_lr))
    decay = "" if train.lr_decay == "none" else f", {train.lr_decay} decay"
    return f"{train.optimizer}, learning rate {' and '.join(rates)}{decay}"


def describe_augmentation(config: Config) -> str | None:
    train = config.train
    return f"{', '.join(train.augment)}, probability {train.augment_probability}" if train.augment else None
