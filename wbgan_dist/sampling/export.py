"""Export a generator: safetensors for `load_generator`, a `torch.export` program, a model card, or ONNX.

The card is for the Hugging Face Hub, and must contain no path, host name or user name.
"""

import copy
import glob
import hashlib
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import version
from importlib.resources import files
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

import jinja2
import torch

from wbgan_dist.checkpoint.networks import (
    EXPORT_FILE,
    StoredGenerator,
    find_copy_check,
    find_run,
    is_collapsed,
    warn_if_collapsed,
    warn_if_memorised,
    write_generator,
    write_state_dict,
)
from wbgan_dist.checkpoint.records import (
    FEATURE_LEAKAGE_NOTE,
    METRIC_TITLES,
    Record,
    classify_data,
    get_configs_by_step,
    get_effective_starts,
    merge_evaluations,
    read_evaluations,
    read_fingerprint,
    read_saved_evaluations,
    read_starts,
)
from wbgan_dist.checkpoint.serialization import Manifest, list_checkpoints, read_checkpoint
from wbgan_dist.config.schema import Config, flatten_dict
from wbgan_dist.models.layers import SpectralNormMixin
from wbgan_dist.models.sampler import Sampler
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.files import TEMPORARY_PREFIX_GLOB, check_overwrite, write_atomically
from wbgan_dist.system.run_layout import check_output_path

PROGRAM_FORMAT = 1
SINGLE_FILE_SUFFIXES = (".safetensors", ".pt2", ".onnx")
# Any other name with a dot, such as v1.2, is treated as a directory.
UNSUPPORTED_SUFFIXES = r"\.(bin|ckpt|engine|gguf|gz|h5|jpe?g|json|np[yz]|pb|pkl|png|pth?|tar|tflite|zip)"
DEVICE_ASSERTION_OP = torch.ops.aten._assert_tensor_metadata.default  # would pin the program to the CPU
SAMPLE_GRID_FILE = "generator-samples.png"
CARD_METRIC_TITLES = METRIC_TITLES | {
    "is": "Inception Score",
    "validation_fid": "FID against held-out images",
}
CHECKSUM_FOOTER = b"<!-- wbgan export %s -->\n"  # with a checksum of the preceding text, to detect edits


def export_generator(
    stored: StoredGenerator, output_path: Path, overwrite: bool, with_critic: bool = False
) -> list[Path]:
    """`output_path` is a directory for all the files, or a single file with one of `SINGLE_FILE_SUFFIXES`."""
    paths = _resolve_output_paths(output_path)
    if with_critic and paths == [output_path]:
        raise UserError(f"--with-critic writes several files, so it needs a directory, got {output_path}.")
    critic_parts = stored.list_critic_parts() if with_critic else []
    critic_paths = [output_path / f"{part}.safetensors" for part in critic_parts]
    for path in *critic_paths, *paths:
        check_output_path(path)
        check_overwrite(path, overwrite)
        for partial_file in path.parent.glob(TEMPORARY_PREFIX_GLOB + glob.escape(path.name)):
            partial_file.unlink()  # left by a killed export
    warn_if_collapsed(stored)
    warn_if_memorised(stored)
    sampler = stored.load()
    grid_seeds = range(36 if stored.model.shape.pixel_count <= 256**2 else 4)
    checksums: dict[str, str] = {}
    exported = replace(stored, critic_checksums=checksums)
    writers: dict[str, Callable[[Path], object]] = {
        ".png": lambda path: sampler.make_grid(grid_seeds).save(path),
        ".md": lambda path: path.write_bytes(render_model_card(exported, sampler.latents)),
        ".safetensors": lambda path: write_generator(replace(exported, path=path, rollback_count=0), sampler),
        ".pt2": lambda path: _write_program(copy.deepcopy(sampler), path),
        ".onnx": lambda path: _write_onnx(sampler, path),
    }
    with ExitStack() as stack:  # replace the files only once all have been written
        for part, path in zip(critic_parts, critic_paths, strict=True):
            temporary_path = stack.enter_context(write_atomically(path))
            checksums[part] = write_state_dict(temporary_path, stored.read_state_dict(part), {})
        for path in paths:
            writers[path.suffix.lower()](stack.enter_context(write_atomically(path)))
    return critic_paths + paths


def _trace_program(sampler: Sampler) -> torch.export.ExportedProgram:
    """Trace `sampler` with a dynamic batch size. Its spectral norm is removed in place."""
    for layer in sampler.modules():
        if isinstance(layer, SpectralNormMixin) and layer.u is not None:  # divide by sigma only once
            layer.weight.copy_(layer.normalized_weight())
            layer.u = None
    inputs = sampler.inputs(range(2))[: 2 if sampler.classes else 1]
    dynamic_batch = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(sampler, inputs, dynamic_shapes=[dynamic_batch] * len(inputs))
    for assertion in program.graph.find_nodes(op="call_function", target=DEVICE_ASSERTION_OP):
        program.graph.erase_node(assertion)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it contains local paths
    program.example_inputs = None  # they would be stored as a pickle
    return program


def _format_program_metadata(sampler: Sampler) -> dict[str, str]:
    metadata = {"format": PROGRAM_FORMAT, "latents": sampler.latents, "classes": list(sampler.classes)}
    return {"wbgan.json": json.dumps(metadata)}


def _write_program(sampler: Sampler, path: Path) -> None:
    program = _trace_program(sampler)
    # Serialized in memory: torch's zip writer turns a write error such as ENOSPC into an internal assertion.
    torch.export.save(program, buffer := io.BytesIO(), extra_files=_format_program_metadata(sampler))
    path.write_bytes(buffer.getvalue())


def _write_onnx(sampler: Sampler, path: Path) -> None:
    if not find_spec("onnxscript"):
        raise UserError("An .onnx export needs onnxscript. Run `pip install 'wbgan-dist[onnx]'`.")
    names = ["z", "labels"][: 2 if sampler.classes else 1]
    program = torch.onnx.export(
        _trace_program(sampler),
        input_names=names,
        output_names=["images"],
        dynamic_shapes=[{0: "batch"}, None][: len(names)],  # names the axis, which `labels` shares
        verbose=False,
    )
    assert program
    program.model.metadata_props.update(_format_program_metadata(sampler))
    path.write_bytes(program.model_proto.SerializeToString())


def _resolve_output_paths(output_path: Path) -> list[Path]:
    suffix = "" if output_path.is_dir() else output_path.suffix.lower()
    if re.fullmatch(UNSUPPORTED_SUFFIXES, suffix):
        raise UserError(f"An export cannot be a {suffix} file. Use .safetensors, .pt2, .onnx or a directory.")
    return [output_path] if suffix in SINGLE_FILE_SUFFIXES else _list_export_files(output_path)


def _list_export_files(directory: Path) -> list[Path]:
    card = directory / "README.md"
    if card.exists() and not is_unedited_card(card):  # a user's text is kept even with --overwrite
        card = directory / "MODEL_CARD.md"
    return [directory / EXPORT_FILE, directory / "generator.pt2", directory / SAMPLE_GRID_FILE, card]


def render_model_card(stored: StoredGenerator, latent_dim: int) -> bytes:
    run = find_run(stored)
    manifest = _read_manifest(stored, run)
    settings = flatten_dict({"model": stored.model.model_dump()})
    if manifest:
        settings = Config.model_validate(manifest.config).get_experiment_settings()

    environment = jinja2.Environment(
        trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
    )
    # User-supplied text is JSON-encoded, so that a newline in it cannot end a fenced block.
    environment.filters["to_json"] = lambda value: json.dumps(value, ensure_ascii=False)
    text = environment.from_string((files(__package__) / "card.md").read_text(encoding="utf-8")).render(
        stored=stored,
        manifest=manifest,
        latent_dim=latent_dim,
        is_collapsed=is_collapsed(stored),
        copy_check=find_copy_check(stored),
        settings={key: value for key, value in settings.items() if value is not None},
        changes=list(_find_setting_changes(run, manifest.step)) if run and manifest else [],
        evaluations=_read_scores(stored, run) if run else [],
        metric_titles=CARD_METRIC_TITLES,
        leakage_note=FEATURE_LEAKAGE_NOTE,
        sample_grid_file=SAMPLE_GRID_FILE,
        version=version("wbgan-dist"),
    )
    return _append_checksum(text.encode(errors="backslashreplace"))


def _read_scores(stored: StoredGenerator, run: Path) -> list[Record]:
    """Return the generator's evaluations, each with its `data_role`. Those of truncated samples come last."""
    records, starts = read_evaluations(run) + read_saved_evaluations(run), read_starts(run)
    fingerprint = read_fingerprint(run)
    scores = (
        record | {"data_role": classify_data(record["data_fingerprint"], fingerprint, starts + records)}
        for record in merge_evaluations(records)
        if (record["step"], record["generator"]) == (stored.step, stored.variant)
    )
    return sorted(scores, key=lambda record: "truncation_psi" in record["protocol"])


def is_unedited_card(path: Path) -> bool:
    content = path.read_bytes() if path.is_file() else b""
    return content == _append_checksum(content.rpartition(CHECKSUM_FOOTER.partition(b"%")[0])[0])


def _append_checksum(content: bytes) -> bytes:
    return content + CHECKSUM_FOOTER % hashlib.sha256(content).hexdigest()[:16].encode()


def _find_setting_changes(run: Path, last_step: int) -> Iterator[tuple[int, str, Any]]:
    """Yield (step, key, previous value) for each setting that changed at a resume before `last_step`."""
    configs = get_configs_by_step(get_effective_starts(read_starts(run), last_step))
    settings = [(step, config.get_experiment_settings()) for step, config in configs.items()]
    for (_, previous), (step, current) in pairwise(settings):
        yield from ((step, key, value) for key, value in previous.items() if value != current[key])


def _read_manifest(stored: StoredGenerator, run: Path | None) -> Manifest | None:
    """Read the manifest of the generator's checkpoint or, if that was pruned, of the run's next one."""
    checkpoints = list_checkpoints(run) if run else {}
    later_directories = (directory for step, directory in checkpoints.items() if step >= stored.step)
    directory = stored.path if stored.path.is_dir() else next(later_directories, None)
    return read_checkpoint(directory, []).manifest if directory else None
