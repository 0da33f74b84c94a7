"""Fine-tuning: match pretrained layers to another network, and resolve the patterns of `train.freeze`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import nn

from wbgan_dist.models.state import StateDict
from wbgan_dist.system.errors import UserError, suggest_name

BLOCK_PATTERN = re.compile(r"^(blocks|stages)\.(\d+)")  # a network has one block per resolution
# The generator's layers that take the latents, followed by the class embedding if there is one.
LATENT_INPUT_PATTERN = re.compile(r"(stem|mapping\.0|blocks\.\d+\.norm\d\.(gain|bias))\.weight")


def match_state_dict(
    source: StateDict,
    target: StateDict,
    source_classes: Sequence[str],
    target_classes: Sequence[str],
    is_critic: bool,
) -> StateDict:
    """Return tensors of `source` under the keys of `target`, for each layer whose tensors all match in shape.

    Networks of different resolutions have different block counts. Blocks are aligned by feature map size or,
    if more layers match that way, by their distance from the image, which determines DCGAN's widths.
    """
    block_difference = _count_blocks(source) - _count_blocks(target)
    source = source | _remap_class_embedding(source, target, source_classes, target_classes)

    def match_with_offset(offset: int) -> StateDict:
        matches = {}
        for name, target_tensor in target.items():
            tensor = source.get(BLOCK_PATTERN.sub(lambda block: f"{block[1]}.{int(block[2]) + offset}", name))
            if tensor is None:
                continue
            if not is_critic and LATENT_INPUT_PATTERN.fullmatch(name) and target_tensor.ndim == 2:
                # The input size depends on BigGAN's depth or on the classes. New inputs get zero weights.
                tensor = F.pad(tensor, (0, target_tensor.shape[1] - tensor.shape[-1]))
            if tensor.shape == target_tensor.shape:
                matches[name] = tensor
        complete_layers = [names for names in group_keys_by_layer(target) if names <= matches.keys()]
        return {name: matches[name] for names in complete_layers for name in names}

    return max(map(match_with_offset, (block_difference, 0) if is_critic else (0, block_difference)), key=len)


def group_keys_by_layer(state: Iterable[str]) -> list[set[str]]:
    """Return the set of state dict keys of each layer."""
    groups = defaultdict(set)
    for name in state:
        groups[name.rpartition(".")[0] or name].add(name)
    return list(groups.values())


def summarize_keys(keys: Iterable[str], all_keys: Iterable[str]) -> list[str]:
    """Return the fewest module prefixes that cover `keys` and no other key of `all_keys`."""
    keys = dict.fromkeys(keys)
    excluded = {prefix for name in all_keys if name not in keys for prefix in _list_prefixes(name)}
    shortest = (next(prefix for prefix in _list_prefixes(name) if prefix not in excluded) for name in keys)
    return list(dict.fromkeys(shortest))


def find_frozen_weights(generator: nn.Module, critic: nn.Module, patterns: Sequence[str]) -> list[set[str]]:
    """Return each network's parameter names in the modules that match `patterns`, e.g. `critic.blocks.0`."""
    networks = {"generator": generator, "critic": critic}
    prefixes = {
        (role, name): _list_prefixes(f"{role}.{name}".lower())
        for role, network in networks.items()
        for name, weight in network.named_parameters()
        if weight.requires_grad
    }
    frozen: dict[str, set[str]] = {role: set() for role in networks}
    for pattern in patterns:
        matches = [key for key, names in prefixes.items() if any(fnmatchcase(x, pattern) for x in names)]
        if not matches:
            layer_names = sorted({name for names in prefixes.values() for name in names[1:]})
            layer_names.sort(key=lambda name: name.count("."))
            raise UserError(
                f"train.freeze: there is no layer named {pattern}. {suggest_name(pattern, layer_names)}"
            )
        for role, name in matches:
            frozen[role].add(name)
    # Raise if a network has no trainable parameter left.
    for role in networks.keys() - {role for role, name in prefixes if name not in frozen[role]}:
        raise UserError(
            f"train.freeze={','.join(patterns)} matches the whole {role}. Leave at least one layer trainable."
        )
    return list(frozen.values())


def _list_prefixes(name: str) -> list[str]:
    """Return ["a", "a.b", "a.b.c"] for "a.b.c"."""
    return list(accumulate(name.split("."), "{}.{}".format))


def _count_blocks(state: StateDict) -> int:
    return len({block[2] for name in state if (block := BLOCK_PATTERN.match(name))})


def _remap_class_embedding(
    source: StateDict, target: StateDict, source_classes: Sequence[str], target_classes: Sequence[str]
) -> StateDict:
    """Give each target class the source embedding of the same name, or else the mean source embedding."""
    table = source.get("embedding.weight")
    same_classes = list(source_classes) == list(target_classes)
    if same_classes or table is None or len(table) != max(len(source_classes), 1):
        return {}
    rows, mean = dict(zip(source_classes, table, strict=False)), table.mean(0)
    remapped = {"embedding.weight": torch.stack([rows.get(name, mean) for name in target_classes or [""]])}
    return remapped | {name: target[name] for name in target.keys() & {"embedding.u"}}
