"""The sampler's arguments, caching and truncation, and sample grids."""

from functools import cache

import numpy as np
import pytest
import torch
from commands import RELEASED_DIRECTORY, invoke_cli
from PIL import Image

from wbgan_dist import UserError, load_generator, project
from wbgan_dist.config.schema import ModelConfig
from wbgan_dist.models import build_networks
from wbgan_dist.models.sampler import Sampler
from wbgan_dist.system.images import make_labeled_grid

EXPORT = RELEASED_DIRECTORY / "0.2.0/export"  # conditional, with the classes `dark` and `light`


class PluginGenerator(torch.nn.Linear):
    latents = 8

    def forward(self, z, labels):
        return (super().forward(z) + labels[:, None]).tanh().unflatten(1, (3, 32, 32))


@cache
def make_sampler(arch):
    classes = {} if arch == "dcgan" else {"a": 1, "b": 1}
    if arch == "plugin":
        torch.manual_seed(0)
        return Sampler(PluginGenerator(8, 3 * 32 * 32), ModelConfig(resolution=32), classes)
    model = ModelConfig(arch=arch, resolution=32, width=4)
    return Sampler(build_networks(model, len(classes))[0], model, classes).calibrate(is_ema=False)


@pytest.mark.parametrize(("arch", "expected_count"), [("resnet", 1), ("biggan", 0)])
def test_truncating_z_warns_once_and_only_for_resnet(arch, expected_count, capsys):
    make_sampler(arch).images([0, 1000], truncation=0.625)
    assert capsys.readouterr().err.count("use --truncation-psi") == expected_count


@pytest.mark.parametrize("arch", ["resnet", "wbgan", "dcgan", "biggan", "r3gan", "plugin"])
def test_truncation_psi_reduces_variety_down_to_one_image_per_class(arch):
    sampler = make_sampler(arch)
    label = next(iter(sampler.classes), None)
    images = {
        psi: sampler.images(range(32), label, truncation_psi=psi).float() for psi in (1, 0.9999, 0.7, 0)
    }
    assert (images[0.9999] - images[1]).abs().max() <= 1  # the split forward pass equals the whole one
    assert images[0.7].std(0).mean() < 0.92 * images[1].std(0).mean()
    assert (images[0] - images[0][0]).abs().max() <= 1
    if label:
        assert (sampler.images(0, "b", truncation_psi=0) - images[0][0]).abs().max() > 1


@pytest.mark.parametrize("arch", ["resnet", "dcgan", "biggan", "r3gan", "plugin"])
def test_projection_reduces_error_in_every_architecture(arch, monkeypatch):
    monkeypatch.setattr("wbgan_dist.workflows.project.CANDIDATE_COUNT", 4)
    sampler = make_sampler(arch)
    label = next(iter(sampler.classes), None)
    target = sampler.images(0, label)
    results = (project(sampler, target, label=label, steps=steps, extractor="pixels") for steps in (1, 30))
    before, after = ((sampler.images(latents).float() - target).abs().mean() for latents in results)
    assert after < before / 2


def test_truncated_seed_gives_same_image_in_command_and_api(tmp_path):
    invoke_cli("sample", EXPORT, tmp_path, "--seeds=2-5", "--truncation-psi=0.5")
    actual = torch.from_numpy(np.array(Image.open(tmp_path / "seed-000005.png").convert("RGB")))
    generator = load_generator(EXPORT)
    assert torch.equal(actual, generator.images([900, 5], truncation_psi=0.5)[1].permute(1, 2, 0))
    assert not torch.equal(actual, generator.images([5])[0].permute(1, 2, 0))


@pytest.mark.parametrize("seeds", [[300, 3, 4], "300,3-4", np.array([300, 3, 4]), torch.tensor([300, 3, 4])])
def test_seeds_may_be_list_text_or_array(seeds):
    generator = load_generator(EXPORT)
    for actual, expected in zip(generator.inputs(seeds), generator.inputs(range(301)), strict=True):
        assert torch.equal(actual, expected[[300, 3, 4]])
    assert torch.equal(generator.images(seeds)[1:2], generator.images(3))
    assert generator.make_grid(seeds) == generator.make_grid(iter([300, 3, 4]))


def test_forward_accepts_arrays_and_class_names():
    generator = load_generator(EXPORT)
    z, labels = generator.inputs([0, 1], "light")
    for arguments in (z.double().numpy(), [1, 1]), (z.tolist(), "light"), (z, labels.int()):
        assert torch.equal(generator(*arguments), generator(z, labels))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda generator: generator.images([1.5]), "non-negative integers"),
        (lambda generator: generator.images([]), "one or more"),
        (lambda generator: generator.inputs(-1), "non-negative integers"),
        (lambda generator: generator.images(0, ["dark", "light"]), "one class name"),
        (lambda generator: generator.images(0, truncation="1"), "non-negative number"),
        (lambda generator: generator.images(0, truncation_psi=float("nan")), "finite number"),
        (lambda generator: generator([3, 8], "dark"), r"shape \[n, 64\]"),
        (lambda generator: generator(torch.zeros(2, 64), [0, 2]), "from 0 to 1"),
    ],
)
def test_invalid_argument_names_expected_type(call, message):
    with pytest.raises(UserError, match=message):
        call(load_generator(EXPORT))


@pytest.mark.parametrize(("name", "magic_bytes"), [("grid.webp", b"RIFF"), ("grid.pdf", b"%PDF")])
def test_sample_output_with_image_suffix_is_a_grid_file(tmp_path, name, magic_bytes):
    invoke_cli("sample", EXPORT, tmp_path / name, "--seeds=0-1")
    assert (tmp_path / name).read_bytes().startswith(magic_bytes)


def test_labeled_grid_has_captions_or_legend_for_long_names():
    images = np.zeros((4, 32, 32, 3), np.uint8)
    short, long = (
        np.array(make_labeled_grid(images, [0, 1, 1, 0], names))
        for names in (["ox", "cat"], ["ox", "cat" * 9])
    )
    captions = short.reshape(2, -1, 2, 32, 3)[:, 32:].swapaxes(1, 2).reshape(4, -1)
    assert (captions[0] == captions[3]).all() and (captions[0] != captions[1]).any()
    assert long[len(short) :, 64:].min() < 128


def test_classes_that_the_font_cannot_render_have_distinct_captions():
    image = np.zeros((1, 32, 32, 3), np.uint8)
    grids = [make_labeled_grid(image, [label], ["猫", "犬", "кот"]) for label in range(3)]
    expected = [make_labeled_grid(image, [0], [caption]) for caption in ("#0", "#1", "#2")]
    assert [a == b for a, b in zip(grids, expected, strict=True)] == [True, True, False]


def test_images_reflect_weight_edits_and_device_moves():
    generator = load_generator(EXPORT)
    before = generator.images([0])
    for weight in generator.parameters():
        weight.data.neg_()
    assert not torch.equal(generator.images([0]), before)
    assert generator.to("meta").images([0]).is_meta


def test_small_batches_share_one_forward_pass():
    generator, passes = load_generator(EXPORT), []
    expected, image_source = generator.images(range(6)), generator.make_image_source()
    generator.register_forward_hook(lambda *call: passes.append(call))
    assert torch.equal(torch.cat([image_source(range(first, first + 2)) for first in (0, 2, 4)]), expected)
    assert len(passes) == 1
