"""Fine-tuning: `run.init_from` and `train.freeze`."""

from dataclasses import replace

import pytest
import torch
from cases import (
    compute_gradients,
    make_small_config,
    make_test_batch,
    make_training_step,
    train_and_get_weights,
)
from commands import RELEASED_DIRECTORY, run_wbgan, train_demo

from wbgan_dist.checkpoint.networks import find_generators, load_generator, write_generator
from wbgan_dist.checkpoint.serialization import get_checkpoint_directory, read_checkpoint
from wbgan_dist.config.schema import ModelConfig
from wbgan_dist.models import build_networks
from wbgan_dist.models.transfer import match_state_dict
from wbgan_dist.system.errors import UserError

TINY_OVERRIDES = (
    "model.arch=biggan model.width=2 train.batch_size=8 log.trackers= log.samples_every=0 eval.every=0"
)
FREEZE_OVERRIDE = "train.freeze=generator.stem,Generator.blocks.*.conv1,critic.blocks.0"


def read_parts(run, step):
    return read_checkpoint(get_checkpoint_directory(run, step)).parts


def is_frozen(part, name):
    if part == "critic":
        return name.startswith("blocks.0.") and not name.endswith(".u")
    return (name.startswith("stem.") or ".conv1." in name) and not name.endswith(".u")


def make_networks(arch, resolution, num_classes=0, seed=0):
    model = ModelConfig(arch=arch, resolution=resolution, width=8 if arch == "resnet" else 2)
    return build_networks(model, num_classes, seed)


@pytest.mark.parametrize(
    ("arch", "sizes", "network_index", "source_key", "target_key"),
    [
        ("resnet", (32, 64), 0, "blocks.2.conv1.weight", "blocks.2.conv1.weight"),  # to 32 px
        ("resnet", (32, 64), 1, "blocks.0.branch.3.weight", "blocks.1.branch.3.weight"),  # at 16 px
        ("resnet", (64, 32), 1, "blocks.1.branch.3.weight", "blocks.0.branch.3.weight"),
        ("r3gan", (32, 64), 0, "stages.3.2.expand.weight", "stages.3.2.expand.weight"),  # at 32 px
        ("r3gan", (32, 64), 1, "stages.0.0.expand.weight", "stages.1.0.expand.weight"),
        ("r3gan", (64, 32), 1, "stages.2.0.expand.weight", "stages.1.0.expand.weight"),  # at 16 px
        ("biggan", (256, 512), 1, "blocks.2.conv1.weight", "blocks.3.conv1.weight"),
        ("biggan", (64, 128), 0, "blocks.3.conv1.weight", "blocks.3.conv1.weight"),
        ("wbgan", (32, 64), 0, "blocks.2.2.weight", "blocks.3.2.weight"),
        ("wbgan", (32, 64), 1, "blocks.0.0.weight", "blocks.0.0.weight"),
        ("dcgan", (32, 64), 0, "blocks.1.0.weight", "blocks.2.0.weight"),  # the last before the image
        ("dcgan", (32, 64), 1, "blocks.0.0.weight", "blocks.0.0.weight"),
    ],
)
def test_blocks_are_matched_across_resolutions(arch, sizes, network_index, source_key, target_key):
    source, target = (make_networks(arch, size, seed=size)[network_index].state_dict() for size in sizes)
    assert torch.equal(
        match_state_dict(source, target, [], [], is_critic=network_index == 1)[target_key], source[source_key]
    )


def test_adding_or_dropping_classes_preserves_resnet_images():
    (source, _), z = make_networks("resnet", 32), torch.randn(3, 128)
    expected, labels = source(z, None), torch.tensor([0, 1, 1])
    for seed, (source_classes, target_classes) in enumerate([("", "ab"), ("ab", "")], 1):
        target, _ = make_networks("resnet", 32, len(target_classes), seed)
        matched = match_state_dict(
            source.state_dict(), target.state_dict(), source_classes, target_classes, False
        )
        target.load_state_dict(matched, strict=False)
        torch.testing.assert_close(target(z, labels), expected, atol=1e-4, rtol=0)
        source = target


def test_shallower_biggan_preserves_features_of_shared_latents():
    (source, _), (target, _) = make_networks("biggan", 128), make_networks("biggan", 64, seed=1)
    target.load_state_dict(
        match_state_dict(source.state_dict(), target.state_dict(), [], [], False), strict=False
    )
    z, labels, activations = torch.randn(4, 6, 20), torch.zeros(4, dtype=torch.long), []
    for generator, latents in (source, z), (target, torch.cat([z[:, :5], torch.randn(4, 5, 4)], 2)):
        generator.blocks[3].register_forward_hook(lambda block, inputs, output: activations.append(output))
        generator(latents.flatten(1), labels)
    torch.testing.assert_close(*activations, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("network_index", [0, 1])
def test_classes_match_by_name_and_new_ones_use_mean_embedding(network_index):
    source, target = (
        make_networks("biggan", 32, count, count)[network_index].state_dict() for count in (2, 3)
    )
    actual, rows = (
        match_state_dict(source, target, ["cat", "dog"], ["ant", "dog", "cat"], network_index),
        source["embedding.weight"],
    )
    assert actual.keys() == target.keys()
    assert torch.equal(actual["embedding.weight"], torch.stack([rows.mean(0), rows[1], rows[0]]))


def test_init_from_export_loads_generator_and_feature_list(shards, tmp_path, capfd):
    (stored,) = find_generators(RELEASED_DIRECTORY / "export")
    export = replace(stored, path=tmp_path / "g.safetensors", feature_networks=["timm:resnet18.a1_in1k"])
    write_generator(export, stored.load())
    model = f"model.arch={stored.model.arch} model.width={stored.model.width} model.conditional=true"
    model += " train.freeze=generator.stem,critic.head"
    train_demo(
        TINY_OVERRIDES,
        f"{model} data.path={shards} run.dir={tmp_path}/run run.init_from={export.path} train.steps=1",
    )
    stderr, initial_state = " ".join(capfd.readouterr().err.split()), read_parts(tmp_path / "run", 0)
    assert f"Weights from {export.path}, step 3 Not copied critic " in stderr
    assert "stay random: critic.head Run" in stderr
    for part in "generator", "average":
        assert torch.equal(initial_state[part]["stem.weight"], export.read_state_dict(part)["stem.weight"])
    assert find_generators(tmp_path / "run")[0].feature_networks == export.feature_networks


def test_dropping_classes_names_model_conditional(shards, tmp_path, capfd):
    train_demo(
        TINY_OVERRIDES, f"data.path={shards} run.dir={tmp_path}/a model.conditional=true train.steps=1"
    )
    train_demo(
        TINY_OVERRIDES, f"data.path={shards} run.dir={tmp_path}/b run.init_from={tmp_path}/a train.steps=1"
    )
    assert "dropped without model.conditional=true" in " ".join(capfd.readouterr().err.split())


@pytest.mark.parametrize("override", ["model.width=16", "model.arch=r3gan"])
def test_init_from_with_few_matching_layers_is_rejected(shards, tmp_path, override):
    with pytest.raises(UserError, match=f"layers match .* {override.partition('=')[0]}="):
        train_demo(
            TINY_OVERRIDES,
            f"data.path={shards} run.dir={tmp_path}/run",
            f"run.init_from={RELEASED_DIRECTORY}/biggan {override} train.steps=1",
        )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("init_from", "whiten", "expect_warning"),
    [("biggan", True, True), ("biggan", False, False), ("export", True, False)],
)
def test_changed_critic_whitening_warns(shards, tmp_path, capfd, init_from, whiten, expect_warning):
    model = find_generators(RELEASED_DIRECTORY / init_from)[0].model
    settings = f"model.arch={model.arch} model.width={model.width} model.whiten={whiten} train.steps=1"
    train_demo(
        TINY_OVERRIDES,
        f"{settings} data.path={shards} run.dir={tmp_path} run.init_from={RELEASED_DIRECTORY / init_from}",
    )
    assert ("model.whiten=false" in capfd.readouterr().err) == expect_warning


@pytest.mark.parametrize("settings", ["", "train.accumulate=2 train.betas=0.5,0.9"])
def test_freeze_fixes_named_layers_and_preserves_other_gradients(settings):
    unfrozen, frozen = (
        make_training_step(make_small_config(f"model.arch=biggan {settings} {extra}"))
        for extra in ("", FREEZE_OVERRIDE)
    )
    batch = make_test_batch(frozen.config, frozen.latent_dim)
    for part, *results in zip(
        ("critic", "generator"),
        *(compute_gradients(training_step, batch) for training_step in (unfrozen, frozen)),
        strict=True,
    ):
        expected, actual = (getattr(frozen, part).weight_layout.split(result.gradient) for result in results)
        torch.testing.assert_close(
            actual, {key: gradient * (not is_frozen(part, key)) for key, gradient in expected.items()}
        )
    train_and_get_weights(frozen, steps=2)
    for part in "generator", "average", "critic":
        initial, trained = unfrozen.state_dict()[part], frozen.state_dict()[part]
        assert all(torch.equal(trained[name], initial[name]) for name in trained if is_frozen(part, name))
        assert not torch.equal(trained["blocks.1.conv2.weight"], initial["blocks.1.conv2.weight"])


def test_freeze_in_traced_step_matches_eager():
    config = make_small_config("train.freeze=critic.stem,generator.blocks.0")
    torch.testing.assert_close(
        *(train_and_get_weights(make_training_step(config, traced), steps=1) for traced in (True, False))
    )


@pytest.mark.parametrize(
    ("names", "message"),
    [("critic.block.0", r"Did you mean critic\.blocks\.0\?"), ("critic", "whole critic")],
)
def test_invalid_freeze_pattern_is_rejected(names, message):
    with pytest.raises(UserError, match=message):
        make_training_step(make_small_config(f"train.freeze={names}"))


def test_frozen_layers_are_unchanged_after_zero_resume_and_loading(shards, tmp_path):
    width = find_generators(RELEASED_DIRECTORY / "biggan")[0].model.width
    settings = (
        f"data.path={shards} run.dir={tmp_path} run.init_from={RELEASED_DIRECTORY}/biggan model.width={width}"
    )
    run_wbgan(
        "train",
        "demo",
        *f"{TINY_OVERRIDES} {settings} {FREEZE_OVERRIDE} train.steps=1 train.backend=zero2".split(),
        processes=2,
    )
    train_demo(TINY_OVERRIDES, f"{settings} {FREEZE_OVERRIDE} train.steps=3")
    source_state, final_state = read_parts(RELEASED_DIRECTORY / "biggan", 3), read_parts(tmp_path, 3)
    final_state["average"] = load_generator(tmp_path).generator.state_dict()
    for part, source in {"generator": "generator", "average": "generator", "critic": "critic"}.items():
        for name in ("blocks.0.conv1.weight", "blocks.1.conv2.weight"):
            assert torch.allclose(final_state[part][name], source_state[source][name], 0, 1e-7) == is_frozen(
                part, name
            )
    with pytest.raises(UserError, match=r"train\.freeze was"):
        train_demo(TINY_OVERRIDES, f"{settings} train.steps=4")
