"""Initialize a new run's networks from the pretrained weights that `run.init_from` names."""

import textwrap
from collections.abc import Collection
from dataclasses import dataclass

from wbgan_dist.checkpoint.networks import CRITIC_PARTS, find_generators, warn_if_collapsed
from wbgan_dist.checkpoint.save import StateParts
from wbgan_dist.config.schema import Config
from wbgan_dist.models.state import copy_state_dict
from wbgan_dist.models.transfer import group_keys_by_layer, match_state_dict, summarize_keys
from wbgan_dist.system.console import log_warning
from wbgan_dist.system.errors import UserError

PRETRAINED_PARTS = ("generator", "average", *CRITIC_PARTS)  # the optimizer state is not loaded
MIN_MATCHED_FRACTION = 0.25  # of the layers; fewer match only by coincidence


@dataclass(frozen=True)
class PretrainedInit:
    features: list[str]  # the feature networks that the weights were trained with
    summary: dict[str, str]  # rows for the banner


def load_pretrained_weights(
    config: Config, classes: dict[str, int], target_states: StateParts, frozen_keys: Collection[str] = ()
) -> PretrainedInit | None:
    """Copy the matching tensors of `run.init_from` into `target_states`, in place."""
    if config.run.init_from is None:
        return None
    try:
        (stored,) = find_generators(config.run.init_from, trust=True)  # its architecture is not built
    except UserError as error:
        raise UserError(f"run.init_from: {error}") from None
    warn_if_collapsed(stored)
    stored_parts = {"generator", "average", *stored.list_critic_parts()}
    if stored.model.feature_critic.partition("@")[0] != config.model.feature_critic.partition("@")[0]:
        stored_parts.discard("feature_critic")  # the heads were trained on another network's tokens
    parts = [part for part in target_states if part in stored_parts]
    copied_keys = set()
    for part in parts:
        target_state = target_states[part]
        matched = match_state_dict(
            stored.read_state_dict(part),
            target_state,
            list(stored.classes),
            list(classes),
            part in CRITIC_PARTS,
        )
        copy_state_dict({key: target_state[key] for key in matched}, matched)
        copied_keys |= {f"{part}.{key}" for key in matched if part != "average"}

    all_keys = [
        f"{part}.{key}" for part, state in target_states.items() if part != "average" for key in state
    ]
    matched_count = len(group_keys_by_layer(copied_keys))
    layer_count = len(group_keys_by_layer(key for key in all_keys if key.partition(".")[0] in parts))
    if matched_count < MIN_MATCHED_FRACTION * layer_count:
        source, target = stored.model.model_dump(), config.model.model_dump()
        settings = " ".join(f"model.{key}={value}" for key, value in source.items() if value != target[key])
        raise UserError(
            f"Only {matched_count} of {layer_count} layers match in {stored.source}, and run.init_from needs "
            f"{MIN_MATCHED_FRACTION:.0%}. It was trained with "
            f"{settings or 'another version of its architecture'}. Use that, or omit run.init_from."
        )
    if random_layers := [key.rpartition(".")[0] for key in frozen_keys if key not in copied_keys]:
        names = textwrap.shorten(", ".join(dict.fromkeys(random_layers)), 200, placeholder=" …")
        log_warning(f"train.freeze names layers that were not copied, and so stay random: {names}")
    if "critic" in parts and stored.model.whiten != config.model.whiten:
        log_warning(
            f"The critic was trained with model.whiten={str(stored.model.whiten).lower()}, so its input "
            "distribution has changed. Use that setting to benefit from its pretrained weights."
        )
    summary = {"Weights": f"from {stored.source}, step {stored.step:,}"}
    if missing := summarize_keys((key for key in all_keys if key not in copied_keys), all_keys):
        summary["Not copied"] = ", ".join(missing)
    if stored.classes and not classes:
        summary["Classes"] = f"none. Its {len(stored.classes):,} are dropped without model.conditional=true"
    elif list(classes) != list(stored.classes):
        common_count = len(classes.keys() & stored.classes.keys())
        summary["Classes"] = (
            f"{len(classes):,} replace {len(stored.classes):,}; {common_count:,} match by name"
        )
    return PretrainedInit(stored.feature_networks, summary)
