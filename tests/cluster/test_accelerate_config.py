"""The settings of `accelerate launch` and of a DeepSpeed JSON."""

import json
import os
import sys
from pathlib import Path

import pytest
from commands import find_free_port
from jobs import LAUNCH_DIRECTORY, TIMEOUT_SECONDS, launch_process, make_tiny_arguments

from wbgan_dist.config.schema import Config, TrainConfig
from wbgan_dist.system.errors import UserError
from wbgan_dist.training import accelerate_config
from wbgan_dist.training.accelerate_config import apply_accelerate_settings

AUTO_JSON = {
    "fp16": {"enabled": "auto", "loss_scale_window": 1000, "initial_scale_power": 16},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "weight_decay": "auto"}},
    "zero_optimization": {
        "stage": "auto",
        "offload_optimizer": {"device": "auto", "pin_memory": True},
        "allgather_partitions": True,
        "allgather_bucket_size": 2e8,
        "overlap_comm": True,
        "reduce_scatter": True,
        "reduce_bucket_size": 2e8,
        "contiguous_gradients": True,
    },
    "flops_profiler": {"enabled": False, "profile_step": 1},
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "steps_per_print": 2000,
    "train_batch_size": "auto",
    "wall_clock_breakdown": False,
}


@pytest.fixture
def simulate_launch(monkeypatch, tmp_path):
    """Give this process the environment and the parent's arguments of `accelerate launch FLAGS`."""
    from accelerate.commands import launch
    from accelerate.commands.config import config_args

    def simulate(flags, deepspeed_json=None):
        argv = ["--main_process_port=0", *flags.split(), "script.py"]
        if deepspeed_json is not None:
            Path("deepspeed.json").write_text(json.dumps(deepspeed_json))
            argv = ["--use_deepspeed", "--deepspeed_config_file=deepspeed.json", *argv]
        arguments, *_ = launch._validate_launch_command(launch.launch_command_parser().parse_args(argv))
        arguments.deepspeed_fields_from_accelerate_config = ""
        if arguments.use_deepspeed:
            _, environment = launch.prepare_deepspeed_cmd_env(arguments)
        else:
            environment = launch.prepare_multi_gpu_env(arguments)
        for name in environment.keys() - os.environ.keys():
            monkeypatch.setenv(name, environment[name])
        monkeypatch.setattr(accelerate_config, "_find_launcher", lambda: (argv, str(tmp_path)))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(launch, "default_config_file", "default.yaml")
    monkeypatch.setattr(config_args, "default_yaml_config_file", "default.yaml")
    monkeypatch.setattr(config_args, "default_config_file", "default.yaml")
    return simulate


@pytest.mark.parametrize(
    ("flags", "deepspeed_json", "expected"),
    [
        ("", None, {}),
        (f"--config_file {LAUNCH_DIRECTORY / 'one-gpu.yaml'}", None, {}),
        (f"--config_file {LAUNCH_DIRECTORY / 'zero.yaml'}", None, {"backend": "zero1"}),
        ("--mixed_precision no", None, {"precision": "fp32"}),
        ("--mixed-precision=bf16 --dynamo_backend inductor", None, {"precision": "bf16", "compile": True}),
        ("--num_processes 1 --dynamo_backend no --gradient_accumulation_steps 1", None, {}),
        ("--multi_gpu --zero_stage 1", None, {"backend": "zero1"}),
        ("--use_deepspeed", None, {"backend": "zero2"}),
        ("--use_deepspeed --zero_stage 0 --offload_optimizer_device none", None, {"backend": "ddp"}),
        ("", AUTO_JSON, {"backend": "zero2"}),
        ("--zero_stage 1 --mixed_precision bf16", AUTO_JSON, {"backend": "zero1", "precision": "bf16"}),
        ("", {"bf16": {"enabled": True}}, {"backend": "zero2", "precision": "bf16"}),
        ("", {"bf16": {"enabled": False}}, {"backend": "zero2", "precision": "fp32"}),
        ("", {"zero_optimization": {"stage": 1}, "gradient_clipping": 0.0}, {"backend": "zero1"}),
    ],
)
def test_supported_settings_are_applied(simulate_launch, flags, deepspeed_json, expected):
    simulate_launch(flags, deepspeed_json)
    assert apply_accelerate_settings(Config()).train == TrainConfig(**expected)


@pytest.mark.parametrize(("flags", "expected"), [("", "auto"), ("--config_file default.yaml", "fp32")])
def test_mixed_precision_no_applies_only_from_explicit_config_file(simulate_launch, flags, expected):
    Path("default.yaml").write_text("distributed_type: 'NO'\nmixed_precision: 'no'\n")
    simulate_launch(flags)
    assert apply_accelerate_settings(Config()).train.precision == expected


@pytest.mark.parametrize(
    ("config_text", "expected"),
    [
        ("mixed_precision: 'no'\ndeepspeed_config: {zero_stage: 1}", "fp32"),
        ("deepspeed_config: {zero_stage: 1}", "auto"),
        ("mixed_precision: 'no'", "auto"),  # as `accelerate config default` writes it
    ],
)
def test_pdsh_worker_takes_its_precision_from_a_deepspeed_config(
    monkeypatch, tmp_path, config_text, expected
):
    from accelerate.commands import launch

    def export_environment(arguments):
        environment = launch.prepare_deepspeed_cmd_env(arguments)[1]
        for name in environment.keys() - os.environ.keys():
            monkeypatch.setenv(name, environment[name])

    (path := tmp_path / "config.yaml").write_text(f"distributed_type: DEEPSPEED\n{config_text}\n")
    monkeypatch.setattr(launch, "deepspeed_launcher", export_environment)
    argv = [f"--config_file={path}", "--main_process_port=0", "--num_processes=1", "script.py"]
    launch.launch_command(launch.launch_command_parser().parse_args(argv))
    assert apply_accelerate_settings(Config()).train.precision == expected


def test_settings_that_match_the_config_are_accepted(simulate_launch):
    train = TrainConfig(
        batch_size=32, accumulate=4, lr=2e-4, betas=(0, 0.9), precision="fp64", backend="zero1"
    )
    deepspeed_json = {
        "train_batch_size": 32,
        "train_micro_batch_size_per_gpu": 8,
        "gradient_accumulation_steps": 4,
        "optimizer": {"type": "Adam", "params": {"lr": 2e-4, "betas": [0, 0.9], "weight_decay": 0}},
    }
    simulate_launch("--mixed_precision no", deepspeed_json)
    assert apply_accelerate_settings(Config(train=train)).train == train


@pytest.mark.parametrize(
    ("flags", "deepspeed_json", "expected"),
    [
        ("--use_deepspeed --zero_stage 3", None, "stage=3.*differentiates twice"),
        ("--use_deepspeed --zero_stage 2", None, "selects train.backend=zero2, but train.backend is zero1"),
        ("--mixed_precision fp16", None, "fp16.*loss-scaled"),
        ("--multi_gpu --gradient_accumulation_steps 4", None, "steps=4.*train.accumulate"),
        ("--multi_gpu --gradient_clipping 0.5", None, "gradient_clipping=0.5"),
        ("--multi_gpu --fsdp_offload_params true", None, "fsdp_offload_params=true"),
        ("--cpu --num_processes 2", None, "num_processes=2.*the world size is 1"),
        ("--use_fsdp", None, "use_fsdp=True"),
        ("--dynamo_backend eager", None, "Inductor only"),
        ("--gradient_accumulation_steps 4", AUTO_JSON, "steps=4.*train.accumulate"),
        ("--gradient_clipping 0.5", AUTO_JSON, "gradient_clipping=0.5"),
        ("--offload_optimizer_device cpu", AUTO_JSON, "offload_optimizer_device=cpu"),
        ("--mixed_precision bf16", {"bf16": {"enabled": False}}, "contradicts mixed_precision=bf16"),
        ("", {"optimizer": {"params": {"lr": 0.5}}}, "lr=0.5.*train.critic_lr is 0.0001"),
        ("", {"train_batch_size": 8}, "train.batch_size is 64"),
        ("", [], "must be a JSON object"),
    ],
)
def test_unsupported_settings_are_rejected(simulate_launch, flags, deepspeed_json, expected):
    simulate_launch(flags, deepspeed_json)
    with pytest.raises(UserError, match=expected):
        apply_accelerate_settings(Config(train=TrainConfig(backend="zero1")))


def test_one_error_lists_every_unsupported_setting_and_no_other(simulate_launch):
    unsupported = {
        "fp16": {"enabled": True, "loss_scale_window": 1000},
        "optimizer": {"type": "Lamb"},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 100}},
        "zero_optimization": {"stage": 3, "offload_param": {"device": "cpu", "pin_memory": True}},
    }
    simulate_launch("--gradient_clipping 1", AUTO_JSON | unsupported)
    with pytest.raises(UserError) as raised:
        apply_accelerate_settings(Config())
    assert [line.strip().partition("=")[0] for line in str(raised.value).splitlines()[1:]] == [
        "gradient_clipping",
        "fp16.enabled",
        "optimizer.type",
        "zero_optimization.stage",
        "zero_optimization.offload_param.device",
        "scheduler.type",
    ]


def test_real_workers_read_the_flags_that_accelerate_does_not_export(shards, tmp_path):
    log_path = tmp_path / "log"
    launcher = ["accelerate", "launch", "--quiet", "--multi_gpu", "--num_processes=2"]
    flags = [
        f"--main_process_port={find_free_port()}",
        "--gradient_accumulation_steps=4",
        "--mixed_precision=no",
    ]
    command = [
        "-m",
        "wbgan_dist",
        "train",
        *make_tiny_arguments(shards, tmp_path / "run", "train.precision=bf16"),
    ]
    with launch_process([*launcher, *flags, *command], log_path) as process:
        assert process.wait(TIMEOUT_SECONDS) == 1, log_path.read_text()
    output = log_path.read_text()
    assert output.count("gradient_accumulation_steps=4 (") == output.count("train.precision is bf16") == 1
    assert "num_processes=2 (" not in output


@pytest.mark.parametrize(("flags", "expected"), [([], "auto"), (["--config_file=fp32.yaml"], "fp32")])
def test_real_launcher_changes_the_precision_only_on_request(tmp_path, flags, expected):
    """A shell between the launcher and Python changes directory, as a site's wrapper script may."""
    (tmp_path / "fp32.yaml").write_text("distributed_type: 'NO'\nmixed_precision: 'no'\n")
    (tmp_path / "worker.py").write_text(
        "from wbgan_dist.config.schema import Config\n"
        "from wbgan_dist.training.accelerate_config import apply_accelerate_settings\n"
        "print('precision:', apply_accelerate_settings(Config()).train.precision)\n"
    )
    launcher = [sys.executable, "-m", "accelerate.commands.launch", *flags]
    command = [*launcher, "--no_python", "sh", "-c", f"cd / && python {tmp_path}/worker.py; exit"]
    with launch_process(command, log_path := tmp_path / "log", {"HF_HOME": str(tmp_path)}) as process:
        assert process.wait(TIMEOUT_SECONDS) == 0, log_path.read_text()
    assert f"precision: {expected}" in log_path.read_text()
