"""Python names and strings that are part of a stored format. Renaming one would break users' files."""

import inspect
import json
import re
from dataclasses import fields

import pytest
from commands import RELEASED_DIRECTORY, invoke_cli
from safetensors import safe_open

from wbgan_dist import load_generator
from wbgan_dist.checkpoint.records import Status
from wbgan_dist.checkpoint.serialization import Health, Manifest
from wbgan_dist.config.schema import ModelConfig
from wbgan_dist.data.index import Index, Shard
from wbgan_dist.evaluation.extractors import get_extractor_spec
from wbgan_dist.models import build_networks
from wbgan_dist.objective import CriticTerms, GeneratorTerms
from wbgan_dist.reporting.status import Progress
from wbgan_dist.step.features import FeatureHeads

NAMES = json.loads((RELEASED_DIRECTORY / "names.json").read_text())
FIELDS = {
    "manifest": Manifest.model_fields,
    "health": Health.model_fields,
    "status": Status.model_fields,
    "index": Index.model_fields,
    "shard": Shard.model_fields,
    "progress": [field.name for field in fields(Progress)],
    "critic_terms": CriticTerms._fields,
    "generator_terms": GeneratorTerms._fields,
}


def format_state_keys(network):
    """Return the sorted keys of the state dict, with N for each block index."""
    keys = {re.sub(r"^(blocks|stages|heads)\.\d+", r"\1.N", key) for key in network.state_dict()}
    return " ".join(sorted(keys))


def read_export_metadata(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["wbgan_generator"])


@pytest.mark.parametrize("name", NAMES["fields"])
def test_json_keys_are_kept(name):
    assert set(NAMES["fields"][name].split()) <= set(FIELDS[name])


@pytest.mark.parametrize("extractor", NAMES["preprocessing"])
def test_protocol_strings_are_unchanged(extractor):
    assert get_extractor_spec(extractor).preprocessing == NAMES["preprocessing"][extractor]


@pytest.mark.parametrize("arch", NAMES["state_dict"])
def test_state_dict_keys_are_unchanged(arch):
    networks = build_networks(ModelConfig(arch=arch, resolution=32, width=8), 1 if "dcgan" in arch else 2)
    assert list(map(format_state_keys, networks)) == NAMES["state_dict"][arch]


def test_feature_head_keys_are_unchanged():
    assert format_state_keys(FeatureHeads([8], 8, 2)) == NAMES["feature_heads"]


def test_export_metadata_matches_release_0_2(tmp_path):
    invoke_cli("export", RELEASED_DIRECTORY / "0.2.0/wbgan", tmp_path / "generator.safetensors")
    actual = read_export_metadata(tmp_path / "generator.safetensors")
    expected = read_export_metadata(RELEASED_DIRECTORY / "0.2.0/export/generator.safetensors")
    assert expected.pop("model").items() <= actual.pop("model").items()
    assert actual == expected


def test_onnx_input_names_are_unchanged():
    assert list(inspect.signature(load_generator(RELEASED_DIRECTORY / "export").forward).parameters) == [
        "z",
        "labels",
    ]
