"""Download pretrained weights in advance, for nodes without internet access."""

from collections.abc import Iterator
from pathlib import Path

from wbgan_dist.checkpoint.hub import is_hub_model
from wbgan_dist.checkpoint.networks import find_generators
from wbgan_dist.config.presets import list_presets, load_config, read_newest_manifest, resolve_for_run
from wbgan_dist.evaluation.extractors import EXTRACTOR_SPECS, fetch_weights
from wbgan_dist.system.errors import UserError, get_registry_entry


def fetch_all_weights(source: str, overrides: list[str]) -> Iterator[str]:
    """Yield the path of an extractor's weights, or `SETTING=PATH` for each download of a training run."""
    if source in EXTRACTOR_SPECS or source.startswith("timm:"):
        if overrides:
            raise UserError(f"The extractor {source} takes no further arguments, got {overrides[0]}.")
        if path := fetch_weights(source):
            yield str(path)
        return
    if not Path(source).expanduser().exists():
        get_registry_entry(EXTRACTOR_SPECS | list_presets(), source, "extractor, preset or file")
    config = load_config(source, overrides)
    manifest = read_newest_manifest(Path(config.run.dir))
    config = resolve_for_run(config, manifest)
    networks = [*config.feature_networks.items()]
    if config.eval.every:
        networks.append((config.eval.extractor, "eval.weights"))
    for name, key in networks:
        if not config.to_flat_dict()[key] and (path := fetch_weights(name, key)):
            yield f"{key}={path}"
    if not manifest and config.run.init_from and is_hub_model(config.run.init_from):
        (stored,) = find_generators(config.run.init_from, trust=True)  # its architecture is not built
        for part in stored.list_critic_parts():
            stored.read_state_dict(part)  # downloads the part's file
        yield f"run.init_from={stored.path.parent}"
