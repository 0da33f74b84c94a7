"""Apply the settings of `accelerate launch` (environment, flags and DeepSpeed JSON) to the config."""

import json
import os
from fnmatch import fnmatchcase
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import psutil

from wbgan_dist.config.schema import Config, TrainConfig, flatten_dict, parse_number
from wbgan_dist.distributed.collectives import get_world_size
from wbgan_dist.system.errors import UserError

# The environment variable in which Accelerate exports each flag. It exports most only under DeepSpeed.
FLAG_VARIABLES = {
    "mixed_precision": "ACCELERATE_MIXED_PRECISION",
    "dynamo_backend": "ACCELERATE_DYNAMO_BACKEND",
    "use_deepspeed": "ACCELERATE_USE_DEEPSPEED",
    "use_fsdp": "ACCELERATE_USE_FSDP",
    "use_megatron_lm": "ACCELERATE_USE_MEGATRON_LM",
    "deepspeed_config_file": "ACCELERATE_DEEPSPEED_CONFIG_FILE",
    "zero_stage": "ACCELERATE_DEEPSPEED_ZERO_STAGE",
    "offload_optimizer_device": "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE",
    "offload_param_device": "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE",
    "deepspeed_moe_layer_cls_names": "ACCELERATE_DEEPSPEED_MOE_LAYER_CLS_NAMES",
    "gradient_accumulation_steps": "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
    "gradient_clipping": "ACCELERATE_GRADIENT_CLIPPING",
}
TRAINING_FLAG_PREFIXES = (
    *FLAG_VARIABLES,
    "num_processes",
    "fsdp_",
    "megatron_lm_",
    "fp8_",
    "parallelism_config_",
)

# The last components of the script or module that runs the launcher, with any subcommand.
ENTRY_POINTS = (
    ["accelerate", "launch"],
    ["accelerate-launch"],
    ["accelerate.commands.launch"],
    ["accelerate.commands.accelerate_cli", "launch"],
)


class LauncherSetting(NamedTuple):
    key: str  # a flag's name, or a dotted key of the DeepSpeed JSON
    value: Any
    source: str


def _read_settings() -> list[LauncherSetting]:
    """Return the settings that the user chose, without `auto` values and Accelerate's default precision."""
    flags: dict[str, Any] = {
        flag: os.environ[name] for flag, name in FLAG_VARIABLES.items() if name in os.environ
    }
    if "mixed_precision" in flags:  # every launcher of Accelerate exports it
        # Accelerate lists the keys of a config file's `deepspeed_config`, and then its `mixed_precision`.
        is_from_deepspeed_config = ",mixed_precision" in os.environ.get("ACCELERATE_CONFIG_DS_FIELDS", "")
        if flags["mixed_precision"] == "no" and not is_from_deepspeed_config:  # `no` is also the default
            del flags["mixed_precision"]
        flags |= _read_launcher_flags()
    json_path = flags.pop("deepspeed_config_file", "none")
    settings = [LauncherSetting(flag, value, "accelerate launch") for flag, value in flags.items()]
    if json_path != "none":
        settings += [LauncherSetting(key, value, json_path) for key, value in _read_json(json_path).items()]
    return [setting for setting in settings if setting.value != "auto"]


def _read_launcher_flags() -> dict[str, Any]:
    """Return the launcher's training flags, and the precision in its `--config_file`."""
    if (launcher := _find_launcher()) is None:  # as on the remote nodes of DeepSpeed's pdsh launcher
        return {}
    from accelerate.commands.config.config_args import load_config_from_file
    from accelerate.commands.launch import launch_command_parser

    argv, working_directory = launcher
    arguments = launch_command_parser().parse_args(argv)
    names = sorted(name for name in arguments.nondefault if name.startswith(TRAINING_FLAG_PREFIXES))
    flags = {name: getattr(arguments, name) for name in names}
    # The default config file is not read: `accelerate config default` writes `no` there by itself.
    if arguments.config_file:
        launcher_config = load_config_from_file(str(Path(working_directory, arguments.config_file)))
        if launcher_config.mixed_precision:
            flags.setdefault("mixed_precision", launcher_config.mixed_precision)
    return flags


def _find_launcher() -> tuple[list[str], str] | None:
    """Return the arguments and working directory of the nearest `accelerate launch` ancestor process."""
    for ancestor in psutil.Process().parents():
        argv = ancestor.as_dict(["cmdline"])["cmdline"] or []  # None if access is denied
        names = [PurePath(argument).name for argument in argv]
        for index in range(len(argv)):
            for entry_point in ENTRY_POINTS:
                if names[index : index + len(entry_point)] == entry_point:
                    return argv[index + len(entry_point) :], ancestor.cwd()
    return None


def _read_json(path: str) -> dict[str, Any]:
    try:
        document = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"The DeepSpeed configuration {path} is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise UserError(f"The DeepSpeed configuration {path} must be a JSON object.")
    # A section with an `enabled` key is represented by that key: its other keys only tune the feature.
    return flatten_dict(
        {
            name: {"enabled": section["enabled"]}
            if isinstance(section, dict) and "enabled" in section
            else section
            for name, section in document.items()
        }
    )


DISABLED_VALUES = ("", "none", "no", "false", "0", "[]")

# For each key: the field of `train` that it selects, and that field's value for each supported value.
ZERO_STAGE_SELECTOR = ("backend", {"0": "ddp", "1": "zero1", "2": "zero2"})
BF16_SELECTOR = ("precision", {"true": "bf16", "false": "fp32"})
SELECTORS: dict[str, tuple[str, dict[str, Any]]] = {
    "zero_stage": ZERO_STAGE_SELECTOR,
    "zero_optimization.stage": ZERO_STAGE_SELECTOR,
    "mixed_precision": ("precision", {"bf16": "bf16", "no": "fp32"}),
    "bf16.enabled": BF16_SELECTOR,
    "bfloat16.enabled": BF16_SELECTOR,
    "dynamo_backend": ("compile", {"inductor": True}),
}

# Keys that cannot change the result: DeepSpeed's logging and buffers, and options of a feature whose
# enabling key is validated.
IGNORED_KEYS = (
    "use_deepspeed",
    "steps_per_print",
    "wall_clock_breakdown",
    "memory_breakdown",
    "dump_state",
    "prescale_gradients",
    "gradient_predivide_factor",
    "sparse_gradients",
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
    "activation_checkpointing.*",  # read only by models that call DeepSpeed's checkpoint function
    "aio.*",
    "scheduler.params.*",
    "optimizer.params.torch_adam",
    "optimizer.params.adam_w_mode",
    "zero_optimization.overlap_comm",
    "zero_optimization.contiguous_gradients",
    "zero_optimization.reduce_scatter",
    "zero_optimization.allgather_partitions",
    "zero_optimization.*_bucket_size",
    "zero_optimization.use_multi_rank_bucket_allreduce",
    "zero_optimization.round_robin_gradients",
    "zero_optimization.ignore_unused_parameters",
    "zero_optimization.sub_group_size",
    "zero_optimization.stage3_*",
    *(
        f"zero_optimization.offload_*.{option}"
        for option in ("pin_memory", "nvme_path", "buffer_*", "fast_init", "ratio", "max_in_cpu")
    ),
)

# Why a key is unsupported. The first pattern that matches applies.
UNSUPPORTED_REASONS = {
    "*stage": "the gradient penalty differentiates twice, which only stages 1 and 2 allow",
    "mixed_precision": "the gradient penalty cannot be loss-scaled, so use bf16 or no",
    "fp16.enabled": "the gradient penalty cannot be loss-scaled, so use bf16 or fp32",
    "gradient_clipping": "gradient clipping would change the method",
    "dynamo_backend": "the step is compiled with Inductor only",
    "*offload*": "the weights and the optimizer state stay on the device",
    "scheduler.*": "the learning rate follows the schedule.* settings",
    "optimizer.*": "the optimizer is set by train.optimizer, train.lr, train.betas and train.eps",
    "tensorboard.*": "log.trackers selects the trackers",
    "wandb.*": "log.trackers selects the trackers",
    "*": "this option is not supported",
}


def apply_accelerate_settings(config: Config) -> Config:
    """Return `config` with the selected backend, precision and compilation. One error lists all conflicts."""
    settings, train = _read_settings(), config.train
    selections: dict[str, tuple[Any, LauncherSetting]] = {}
    errors = []
    for setting in settings:
        field, choices = SELECTORS.get(setting.key, ("", {}))
        if (choice := choices.get(_normalize_value(setting.value))) is None:
            error = _validate_setting(setting, train)
        elif (field, choice, train.precision) == ("precision", "fp32", "fp64"):
            continue  # fp64 is not mixed precision either
        else:
            first_choice, first_setting = selections.setdefault(field, (choice, setting))
            error = _validate_choice(field, choice, train)
            if choice != first_choice:
                error = f"it contradicts {_format_setting(first_setting)}"
        if error:
            errors.append(f"  {_format_setting(setting)}: {error}.")
    if errors:
        raise UserError("\n".join(["Change or remove these Accelerate and DeepSpeed settings:", *errors]))

    overrides = {f"train.{field}": choice for field, (choice, _) in selections.items()}
    if train.backend is None and any(
        (key, _normalize_value(value)) == ("use_deepspeed", "true") for key, value, _ in settings
    ):
        overrides.setdefault("train.backend", "zero2")  # Accelerate's default stage
    return config.replace(overrides)


def _validate_choice(field: str, choice: Any, train: TrainConfig) -> str | None:
    if (configured := getattr(train, field)) in (None, "auto", choice):
        return None
    selected, configured = _normalize_value(choice), _normalize_value(configured)
    return f"it selects train.{field}={selected}, but train.{field} is {configured}"


def _validate_setting(setting: LauncherSetting, train: TrainConfig) -> str | None:
    """Return the error for a key or value that `SELECTORS` lacks, or None if `train` complies with it."""
    key, value = setting.key, _normalize_value(setting.value)
    if value in DISABLED_VALUES or any(fnmatchcase(key, pattern) for pattern in IGNORED_KEYS):
        return None
    if key in (constraints := _get_constraints(train)):
        expected_values, error = constraints[key]
        return None if value in map(_normalize_value, expected_values) else error
    return next(reason for pattern, reason in UNSUPPORTED_REASONS.items() if fnmatchcase(key, pattern))


def _get_constraints(train: TrainConfig) -> dict[str, tuple[list[Any], str]]:
    """Return the accepted values and the error message of each key that duplicates a field of `train`."""
    micro_batch_size = train.batch_size // (get_world_size() * train.accumulate)
    critic_lr, generator_lr = train.critic_lr or train.lr, train.generator_lr or train.lr
    fp32_gradients = (["fp32"], "gradients are accumulated and reduced in fp32")
    return {
        "num_processes": (
            [get_world_size()],
            f"the world size is {get_world_size()}; "
            "Accelerate starts several processes only with --multi_gpu or --use_deepspeed",
        ),
        "gradient_accumulation_steps": (
            [1, train.accumulate],
            f"the loss needs the global batch, which train.accumulate (now {train.accumulate}) splits "
            "without changing train.batch_size",
        ),
        "train_batch_size": ([train.batch_size], f"train.batch_size is {train.batch_size}"),
        "train_micro_batch_size_per_gpu": (
            [micro_batch_size],
            f"train.batch_size / (processes × train.accumulate) is {micro_batch_size}",
        ),
        "optimizer.type": (
            ["adam", "adamw"] if train.optimizer == "adam" else [train.optimizer],
            f"train.optimizer is {train.optimizer}",
        ),
        "optimizer.params.lr": (
            [critic_lr] if critic_lr == generator_lr else [],
            f"train.critic_lr is {critic_lr:g} and train.generator_lr is {generator_lr:g}",
        ),
        "optimizer.params.betas": ([list(train.betas)], f"train.betas is {list(train.betas)}"),
        "optimizer.params.eps": ([train.eps], f"train.eps is {train.eps:g}"),
        "communication_data_type": fp32_gradients,
        "data_types.grad_accum_dtype": fp32_gradients,
    }


def _normalize_value(value: Any) -> str:
    """Return the canonical string for a value from the environment, a flag or JSON."""
    if isinstance(value, list):
        return f"[{', '.join(map(_normalize_value, value))}]"
    return str(parse_number(str(value))).lower()


def _format_setting(setting: LauncherSetting) -> str:
    return f"{setting.key}={setting.value} ({setting.source})"
