"""Parsing, layering and validation of settings, and the presets."""

import errno
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
import yaml
from cases import make_test_batch, make_training_step
from commands import run_wbgan

from wbgan_dist.config.presets import (
    format_preset_template,
    get_layers,
    list_presets,
    load_config,
    resolve_for_run,
    to_yaml,
)
from wbgan_dist.config.schema import REGISTRY_NAMES, Config, Role, flatten_dict
from wbgan_dist.models import ARCHITECTURES
from wbgan_dist.objective import ADVERSARIAL_LOSSES, PENALTIES
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.files import format_error, get_cache_directory

CANONICAL_YAML = "extends: celeba64\ntrain:\n  lr: 0.0001\n  steps: 100000\nloss:\n  bound: none\n"


def make_aliases(level_count, width):
    levels = (f"&a{level + 1} [{f'*a{level},' * width}]" for level in range(level_count))
    return f"seed: [&a0 x, {', '.join(levels)}]"


def load_yaml_text(directory, text, *overrides):
    (directory / "mine.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(str(directory / "mine.yaml"), overrides)


@pytest.mark.parametrize(
    "text",
    [
        CANONICAL_YAML.replace("0.0001", "1e-4").replace("100000", "1e5"),
        CANONICAL_YAML.replace("100000", "100_000").replace("none", "None"),
        CANONICAL_YAML.replace("none", "null"),
        CANONICAL_YAML.replace("train:", "Train:").replace("lr:", "LR:").replace("extends", "Extends"),
        CANONICAL_YAML.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        CANONICAL_YAML.encode("utf-16"),
        "# My run\n---\n" + CANONICAL_YAML + "eval:\n",
        "extends: celeba64\ntrain.lr: 1e-4\ntrain.steps: 100000\nloss.bound: none",
    ],
)
def test_yaml_spelling_and_encoding_variants_load_equal(tmp_path, text):
    expected = load_yaml_text(tmp_path, CANONICAL_YAML)
    assert (expected.train.lr, expected.train.steps, expected.model.arch) == (1e-4, 100_000, "dcgan")
    assert load_yaml_text(tmp_path, text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  lr: 1\ntrain:\n  steps: 5", "`train` is defined again on line 3"),
        ("train:\n  lr: 1\ntrain.lr: 2", "sets train.lr twice"),
        ("train:\n\tlr: 1", "not valid YAML"),
        ("- a\n- b", "key: value"),
        ("extends: mine.yaml", "extends itself"),
        ("extends: celeb64", "Did you mean celeba64?"),
        ("trian:\n  steps: 5", "Did you mean train.steps?"),
        ("train: 5", "train is a section"),
        ("? [a]\n: b", "the key on line 1 must be a scalar"),
        ("seed: &a [*a]", "not valid YAML"),
        pytest.param("seed: " + "[" * 600 + "]" * 600, "limit of 10 levels", id="depth"),
        pytest.param(make_aliases(20, 1), "limit of 10 levels", id="depth of aliases"),
        pytest.param(make_aliases(7, 9), "expand it beyond the limit", id="aliases"),
        pytest.param("#" * 100_001, "exceeds 100,000 bytes", id="size"),
        pytest.param(f"extends: [{'demo, ' * 100}]", "limit of 100 files", id="extends"),
    ],
)
def test_invalid_yaml_file_is_rejected(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load_yaml_text(tmp_path, text)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.batchsize=8", "Did you mean train.batch_size?"),
        ("steps=8", "Did you mean train.steps?"),
        ("train.steps", "key=value"),
        ("train.steps=many", "train.steps=many is not valid"),
        ("train.steps=1.5", "train.steps=1.5 is not valid"),
        ("train.epochs=1e308", "train.epochs=1e308 is not valid"),
        ("train.lr=nan", "train.lr=nan is not valid"),
        ("model.resolution=100", "multiples of 16"),
        ("loss.bound=sinkorn", "Did you mean sinkhorn?"),
        ("loss.bound=-1", "above 0"),
        ("loss.penalty=lipschitz", "Choose from gp, gpreal, div"),
        ("loss.adversarial=hing", "Did you mean hinge?"),
        ("loss.adversarial=hinge loss.bound=pairs", "only the wasserstein loss has a bound"),
        ("loss.clip_target=0.2", "needs a bound on pairs"),
        ("loss.bound=pairs loss.clip_target=1", "less than 1"),
        ("loss.bound=pairs loss.clip_target=0.2 loss.penalty=none", "no weight"),
        ("loss.bound=pairs loss.clip_target=0.2 schedule.images=9 schedule.penalty_weight=1", "both set"),
        ("loss.penalty=none loss.penalty_every=4", "no weight or interval"),
        ("loss.bound=none schedule.images=9 schedule.bound_scale=2", "needs a bound"),
        ("train.augment_probability=0.5", "needs augmentations"),
        ("schedule.lr=0", "needs schedule.images"),
        ("schedule.images=1e6", "need a final value"),
        ("sinkhorn.features=resnet18", "pixels|timm"),
        ("sinkhorn.features=timm:resnet18 loss.generator_weight=0", "generator's Sinkhorn term"),
        ("sinkhorn.features=timm:resnet18 train.batch_size=2048", "at most"),
        ("sinkhorn.features=timm:resnet18 sinkhorn.group_size=1", "two images or more"),
        ("loss.bound=debiased sinkhorn.group_size=1", "an even batch and group size"),
        ("loss.bound=debiased sinkhorn.cost=normalized", "needs sinkhorn.cost=euclidean"),
        ("schedule.images=9 schedule.augment_probability=0.5", "needs augmentations"),
        ("loss.bound=all-pairs train.batch_size=16384", "and for pairs"),
        ("train.batch_size=8 train.accumulate=8", "needs two images"),
        ("train.accumulate=3", "must divide"),
        ("train.batch_size=16384", "limit for a transport distance"),
    ],
)
def test_invalid_override_is_rejected(override, message):
    with pytest.raises(UserError, match=message):
        load_config("celeba64", override.split())


@pytest.mark.parametrize(
    "overrides",
    [
        "train.augment=none",
        "loss.adversarial=hinge",
        "loss.bound=sinkhorn",
        "loss.penalty=none",
        "schedule.images=9 schedule.penalty_weight=1",
    ],
)
def test_override_disables_the_preset_settings_that_errors_name_in_a_user_file(tmp_path, overrides):
    template, suggested = format_preset_template("baselines/shallow64"), []
    for _ in range(2):
        try:
            load_yaml_text(tmp_path, template, *overrides.split(), *suggested)
        except UserError as error:
            suggested += re.findall(r"[\w.]+=\w+", str(error))
    expected = load_yaml_text(tmp_path, template, *overrides.split(), *suggested)
    config = load_config("baselines/shallow64", overrides.split())
    assert config.get_experiment_settings() == expected.get_experiment_settings()
    assert set() < get_layers(config).disabled.keys() <= {text.partition("=")[0] for text in suggested}


def test_disabling_cascades_and_spares_unrelated_and_user_settings():
    overrides = ["schedule.images=none", "train.augment=none"]
    config = load_config("baselines/r3gan64", overrides)
    assert (config.schedule, config.train.augment_probability) == (Config().schedule, 1)
    assert config.loss == load_config("baselines/r3gan64").loss
    with pytest.raises(UserError, match=r"schedule\.lr needs schedule\.images"):
        load_config("baselines/r3gan64", [*overrides, "schedule.lr=0"])


@pytest.mark.parametrize("text", ["none", "None", "null", "NULL", ""])
def test_none_unsets_a_setting(text):
    keys = "loss.clip_target", "run.minutes", "run.init_from", "data.validation", "eval.batch_size"
    settings = load_config("wbgan64", [f"{key}={text}" for key in keys]).to_flat_dict()
    assert {settings[key] for key in keys} == {None}


@pytest.mark.parametrize(
    ("initial", "override"),
    [
        ("", "loss.bound=none"),
        ("", "loss.bound=debiased"),
        ("", "sinkhorn.features=timm:x"),
        ("sinkhorn.features=timm:x", "sinkhorn.features=pixels"),
        ("sinkhorn.features=timm:x loss.generator_weight=0.5", "seed=0"),
        ("loss.generator_weight=2", "loss.bound=none"),
        ("loss.bound=exact loss.generator_distance=sinkhorn sinkhorn.features=timm:x", "seed=0"),
    ],
)
def test_override_of_run_directory_matches_override_of_preset(tmp_path, initial, override):
    (tmp_path / "config.yaml").write_text(to_yaml(load_config("celeba64", initial.split())))
    (tmp_path / "starts.jsonl").touch()
    expected = load_config("celeba64", [*initial.split(), override])
    assert (
        load_config(str(tmp_path), [override]).get_experiment_settings() == expected.get_experiment_settings()
    )


def test_copied_config_recomputes_derived_settings_and_drops_allow_changes(tmp_path):
    text = to_yaml(load_config("celeba64")).replace("allow_changes: []", "allow_changes: [train.lr]")
    config = load_yaml_text(tmp_path, text, "loss.bound=none")
    assert "[train.lr]" in text and (config.loss.generator_weight, config.run.allow_changes) == (0, [])
    explicit = "extends: celeba64\nloss: {generator_weight: 0.5}"
    assert load_yaml_text(tmp_path, explicit, "loss.bound=none").loss.generator_weight == 0.5


@pytest.mark.parametrize("preset", ["celeba64", "demo", "wbgan64"])
def test_template_has_one_length(tmp_path, preset):
    template = format_preset_template(preset)
    assert (
        len(Config().select_by_role(Role.LENGTH).keys() & flatten_dict(yaml.safe_load(template)).keys()) == 1
    )
    assert load_yaml_text(tmp_path, template).train == load_config(preset).train


def test_yaml_syntax_error_gives_the_position_without_quoting_the_line(tmp_path):
    with pytest.raises(UserError, match=r"line 2, column 48: .*quote URLs") as raised:
        load_yaml_text(tmp_path, "extends: demo\ndata: {path: http://me:SECRET@127.0.0.1:18801/s?sig=SECRET}")
    assert "SECRET" not in str(raised.value)


def test_aliases_are_expanded(tmp_path):
    config = load_yaml_text(tmp_path, "log: {every: &interval 7}\ncheckpoint: {every: *interval}")
    assert config.checkpoint.every == 7


def test_overrides_accept_numpy_arrays():
    assert load_config("demo", {"train.betas": np.array([0, 0.9])}).train.betas == (0, 0.9)


def test_data_path_is_not_parsed_as_yaml():
    for path in ("010", "shards #2/{00..09}.tar", "https://host/a?b=c: d"):
        assert load_config("demo", [f"data.path={path}"]).data.path == path


@pytest.mark.parametrize(("bound", "weight"), [("sinkhorn", 0.5), ("debiased", 0.5), ("none", 0), ("3", 0)])
def test_default_generator_weight_depends_on_bound(tmp_path, bound, weight):
    assert (
        load_yaml_text(
            tmp_path, format_preset_template("celeba64"), f"loss.bound={bound}"
        ).loss.generator_weight
        == weight
    )
    assert (
        load_config("celeba64", [f"loss.bound={bound}", "loss.generator_weight=2"]).loss.generator_weight == 2
    )


def test_hinge_and_pair_losses_default_to_zero_generator_weight():
    for setting in ("loss.adversarial=hinge", "loss.bound=pairs"):
        loss = load_config("celeba64", [setting]).loss
        assert (loss.bound, loss.generator_weight) == ("pairs" if "pairs" in setting else "none", 0)
    assert (
        load_config("celeba64", ["loss.bound=pairs", "sinkhorn.features=timm:x"]).loss.generator_weight == 1
    )


def test_config_is_frozen_and_replace_returns_a_copy():
    config = load_config("celeba64")
    with pytest.raises(ValueError, match="frozen"):
        config.loss.bound = "none"
    assert config.replace({"loss.bound": "none"}) == load_config("celeba64", ["loss.bound=none"])


def test_length_override_replaces_preset_length():
    assert load_config("celeba64").train.compute_total_steps(202_599) == 316_561
    assert load_config("paper/biggan64-wgan-gp", ["train.images=6400"]).train.compute_total_steps(10**6) == 10
    assert load_config("demo", ["train.epochs=2"]).train.compute_total_steps(320) == 20


def test_config_round_trips_through_yaml(tmp_path):
    config = load_config("paper/biggan128-wbgan-gp", ["seed=3", "train.augment=color"])
    assert config.run.dir == "runs/paper-biggan128-wbgan-gp-seed3"
    assert load_yaml_text(tmp_path, to_yaml(config)) == config


def test_paper_presets_match_published_settings():
    configs = {name: load_config(name) for name in list_presets() if name.startswith("paper/")}
    assert len({str(config.get_experiment_settings()) for config in configs.values()}) == 20
    for penalty, constant in {"gp": 10, "div": 5, "gpreal": 3}.items():
        for recipe, batch_size, critic_steps, bound, weight in [
            ("dcgan64", 128, 1, "sinkhorn", 0.5),
            ("biggan64", 128, 5, "sinkhorn", 0.5),
            ("biggan128", 64, 1, constant, 0),
        ]:
            bounded, baseline = (
                configs[f"paper/{recipe}-{method}-{penalty}"] for method in ("wbgan", "wgan")
            )
            assert (bounded.train.batch_size, bounded.train.critic_steps) == (batch_size, critic_steps)
            assert (bounded.loss.penalty, bounded.loss.bound, bounded.loss.generator_weight) == (
                penalty,
                bound,
                weight,
            )
            assert (baseline.loss.bound, baseline.loss.generator_weight, baseline.train) == (
                "none",
                0,
                bounded.train,
            )
            assert bounded.sinkhorn.cost == "normalized"


@pytest.mark.parametrize("preset", list_presets())
def test_every_preset_trains_a_step(preset, feature_critic):
    batch_size = load_config(preset).sinkhorn.group_size or 2
    overrides = ["model.width=1", f"train.batch_size={batch_size}", "train.accumulate=1"]
    overrides += ["train.backend=ddp", "train.compile=false"]
    if load_config(preset).model.feature_critic != "none":
        overrides += feature_critic.split()  # which needs no download
    training_step = make_training_step(load_config(preset, overrides))
    initial_weights = training_step.generator.flat_state.weights.clone()
    training_step.step(make_test_batch(training_step.config, training_step.latent_dim))
    assert all(meter.isfinite().all() for meter in training_step.meters.state_dict().values())
    assert not torch.equal(initial_weights, training_step.generator.flat_state.weights)


def test_help_and_config_errors_do_not_import_torch():
    for arguments in (["--help"], ["presets"], ["train", "demo", "sede=1"]):
        command = [sys.executable, "-X", "importtime", "-m", "wbgan_dist", *arguments]
        imports = subprocess.run(command, capture_output=True, text=True).stderr
        assert " typer\n" in imports
        assert " torch\n" not in imports


def test_config_error_is_printed_in_one_line():
    assert (
        run_wbgan("train", "demo", "sede=1", fails=True).stderr
        == "Error: There is no setting sede. Did you mean seed?\n"
    )


def test_url_in_wrong_argument_is_redacted():
    url = "https://me:SECRET@example.invalid/shards?token=SECRET"
    for arguments in (["verify", "shards", url], ["train", "demo", f"train.steps={url}"]):
        message = run_wbgan(*arguments, fails=True).stderr
        assert "example.invalid/shards" in message
        assert "SECRET" not in message


def test_settings_page_matches_schema(request):
    script = runpy.run_path(str(request.config.rootpath / "docs/generate_settings.py"))
    page = script["PAGE_PATH"].read_text(encoding="utf-8")
    assert page == script["format_page"](), "Run `make settings`."
    assert [key for key in Config().to_flat_dict() if f"| `{key}`" not in page] == []
    for key, names in REGISTRY_NAMES.items():
        row = next(line for line in page.splitlines() if line.startswith(f"| `{key}`"))
        assert [name for name in names if f"`{name}`" not in row] == []


def test_registry_names_match_registries():
    assert (REGISTRY_NAMES["model.arch"], REGISTRY_NAMES["loss.penalty"]) == (
        tuple(ARCHITECTURES),
        tuple(PENALTIES),
    )
    assert REGISTRY_NAMES["loss.adversarial"] == tuple(ADVERSARIAL_LOSSES)


def test_read_only_cache_error_names_wbgan_cache():
    error = OSError(errno.EROFS, "Read-only file system", str(get_cache_directory("shards") / ".0123abcd.x"))
    assert re.search(r"/shards/x\. .* set WBGAN_CACHE to another directory\.$", format_error(error))


def test_none_parses_as_empty_list():
    config = load_config("demo", ["train.augment=none", "log.trackers=None"])
    assert config.train.augment == config.log.trackers == []


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("model.width=8", (0.1, "inverse-sqrt")),
        ("train.optimizer=Adam", (1e-4, "none")),
        ("model.arch=dcgan", (1e-4, "none")),
        ("train.optimizer=adam train.lr=0.01", (0.01, "inverse-sqrt")),
    ],
)
def test_recommended_rate_applies_only_to_muon_on_resnet(overrides, expected):
    config = resolve_for_run(load_config("wbgan64", overrides.split()), None)
    assert (config.train.lr, config.train.lr_decay) == expected


@pytest.mark.parametrize("resolution", [32, 64, 128, 256, 512, 1024])
def test_recommended_presets_do_not_mirror_images(resolution):
    assert not load_config(f"wbgan{resolution}").data.flip
