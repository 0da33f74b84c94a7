"""Values computed by the R3GAN authors' code, under this project's keys. See tests/reference/README.md."""

import re
from pathlib import Path

from safetensors.torch import load_file

from wbgan_dist.models.r3gan import Critic, Generator

REFERENCE = load_file(Path(__file__).parents[1] / "reference" / "r3gan32.safetensors")
WIDTHS, NUM_CLASSES = [16, 16, 8, 8], 3

BLOCK_RENAMES = {r"(expand|grouped|project)$": r"\1.weight", "bias1": "expand.bias", "bias2": "grouped.bias"}
RENAMES = {
    "generator": {
        "4.basis": "basis",
        "4.linear": "stem.weight",
        "to_rgb": "head.weight",
        "width": "0.weight",
        r"^4\.block": "4.",
        r"block(\d)": lambda match: str(int(match[1]) + 2),  # after the projection and upsampling layers
        r"^\d+": lambda match: f"stages.{['4', '8', '16', '32'].index(match[0])}",
    },
    "critic": {
        "4.depthwise": "depthwise",
        "4.linear": "head.weight",
        "from_rgb": "stem.weight",
        "width": "3.weight",
        "block": "",
        r"^\d+": lambda match: f"stages.{['32', '16', '8', '4'].index(match[0])}",
    },
}


def get_reference_tensors(group, network):
    """Return the `group` ("weights" or "gradients") of `network` ("generator" or "critic"), by parameter."""
    tensors = {}
    for key, tensor in REFERENCE.items():
        if (name := key.removeprefix(f"{group}.{network}.")) != key:
            for pattern, replacement in (RENAMES[network] | BLOCK_RENAMES).items():
                name = re.sub(pattern, replacement, name)
            tensors[name] = tensor.squeeze(1) if name == "depthwise" else tensor
    tensors["embedding.weight"] = tensors.pop("classes").T
    return tensors


def build_reference_networks(resolution=32, width=None, classes=NUM_CLASSES):
    """Return the networks with the reference weights. It has the signature of an architecture plug-in."""
    generator, critic = (
        Generator(WIDTHS, (4, 4), 3, NUM_CLASSES),
        Critic(WIDTHS[::-1], (4, 4), 3, NUM_CLASSES),
    )
    generator.load_state_dict(get_reference_tensors("weights", "generator"))
    critic.load_state_dict(get_reference_tensors("weights", "critic"))
    return generator, critic
