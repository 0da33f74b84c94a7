"""`wbgan demo`: shard scikit-learn's digits, train a generator on them and evaluate it."""

import shlex
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from wbgan_dist.checkpoint.records import read_evaluations
from wbgan_dist.config.presets import load_config
from wbgan_dist.data import index
from wbgan_dist.data_tools.shard import write_shards
from wbgan_dist.system.console import log_info
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.run_layout import CONFIG_FILE, is_run_directory
from wbgan_dist.training.loop import train
from wbgan_dist.training.stopping import StopRequest


def write_digits(directory: Path) -> None:
    """Write the 1,797 digits of E. Alpaydin and C. Kaynak (UCI, CC BY 4.0) at 32 px, in class directories."""
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise UserError(
            "`wbgan demo` needs the extra `demo` for its digits. Run `pip install scikit-learn`."
        ) from None

    digits = load_digits()
    for image_index, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        (directory / str(label)).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray((pixels * 255 / 16).astype(np.uint8))
        image = ImageOps.expand(image.resize((24, 24), Image.Resampling.BICUBIC), border=4)
        image.save(directory / str(label) / f"{image_index:04d}.png")


def run_demo(run_directory: Path) -> None:
    shard_directory = run_directory / "shards"
    config = load_config("digits", {"data.path": shard_directory, "run.dir": run_directory})
    recorded = load_config(str(run_directory / CONFIG_FILE)) if is_run_directory(run_directory) else config
    if recorded.get_experiment_settings() != config.get_experiment_settings():
        command = shlex.join(["wbgan", "train", str(run_directory)])
        raise UserError(f"{run_directory} holds another run. Choose another --out, or run `{command}`.")
    if not (shard_directory / index.INDEX_FILE).exists():
        with tempfile.TemporaryDirectory() as image_directory:
            write_digits(Path(image_directory))
            write_shards(Path(image_directory), shard_directory, 32, labels="folders")
    with StopRequest() as request:
        status = train(config, request)
    if status.state == "finished":
        first, *_, last = read_evaluations(run_directory)
        log_info(
            f"The Fréchet distance on {last['extractor']} fell from {first['fid']:.4g} to {last['fid']:.4g}."
        )
        log_info(f"The generated digits are in {max((run_directory / 'samples').glob('step-*.png'))}.")
