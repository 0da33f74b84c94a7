"""What Weights & Biases and MLflow receive."""

import re
import sys
from unittest.mock import MagicMock

from accelerate import tracking

from wbgan_dist.checkpoint.run_directory import RunDirectory
from wbgan_dist.config.presets import load_config
from wbgan_dist.distributed.context import get_distributed_context
from wbgan_dist.training.trackers import Trackers


def open_trackers(name, path):
    config = load_config("demo", [f"log.trackers={name}"])
    return Trackers(RunDirectory(path, get_distributed_context()), config, "run-id", 0)


def test_wandb_keeps_records_after_a_rollback(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    try:
        with open_trackers("wandb", tmp_path) as trackers:
            for step, penalty in (200, 1.5), (100, 2.5):
                trackers.log({"step": step, "penalty": penalty})
            summary = dict(wandb.run.summary)
    finally:
        wandb.teardown()
    assert (summary["train/penalty"], summary["step"]) == (2.5, 100)


def test_mlflow_receives_valid_experiment_and_metric_names(tmp_path, monkeypatch):
    """MLflow is not a dependency, so Accelerate's tracker calls a mock."""
    monkeypatch.setitem(sys.modules, "mlflow", mlflow := MagicMock())
    monkeypatch.setattr(tracking, "_available_trackers", ["mlflow"])
    mlflow.utils.validation.MAX_PARAM_VAL_LENGTH = mlflow.utils.validation.MAX_PARAMS_TAGS_PER_BATCH = 100
    with open_trackers("mlflow", tmp_path) as trackers:
        trackers.log({"step": 3, "extractor": "timm:resnet18.a1_in1k@64", "generator": "ema", "fid": 7.0})
    assert mlflow.create_experiment.call_args.kwargs["name"] == "wbgan"
    ((name, value),) = mlflow.log_metrics.call_args.args[0].items()
    assert re.fullmatch(r"[\w./: -]+", name) and value == 7  # the characters that MLflow accepts
