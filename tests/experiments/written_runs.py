"""Write synthetic run directories with chosen metrics, in the format that training writes."""

from wbgan_dist.checkpoint.records import Status, append_records, write_metrics, write_status
from wbgan_dist.config.presets import load_config, to_yaml
from wbgan_dist.system.run_layout import STARTS_FILE


def write_run(
    directory,
    *overrides,
    fids=None,
    wasserstein=(1.0,) * 10,
    clipped=0.3,
    log_every=100,
    state="finished",
    **metadata,
):
    """`wasserstein` has a value per log record. `fids` is by step, for the non-EMA; the EMA gets half."""
    config = load_config("demo", ["data.path=shards", *overrides])
    bounded, weight = config.loss.bound != "none", config.loss.generator_weight
    records = [
        {"step": log_every * index, "wasserstein": value, "clipped": clipped * bounded}
        | {"bound": 30.0 if bounded else None, "sinkhorn": 30.0 if weight else None}
        | {
            "generator_loss": 2 * value + 30 * weight,
            "images": 32 * log_every * index,
            "images_per_second": 64,
        }
        for index, value in enumerate(wasserstein, 1)
    ]
    protocol = {"weights": None, "preprocessing": "areas", "precision": "fp32"}
    metadata = {
        "extractor": "pixels",
        "protocol": protocol,
        "data_fingerprint": "abc",
        "samples": 500,
    } | metadata
    records += [
        {"step": step, "images": 32 * step, "generator": generator, "fid": fid * factor}
        | {"real_samples": 900, "resolution": 32, **metadata}
        for step, fid in (fids or {}).items()
        for generator, factor in (("plain", 1), ("ema", 0.5))
    ]
    write_metrics(directory, sorted(records, key=lambda record: record["step"]))
    write_status(directory, Status(state=state, step=log_every * len(wasserstein) + (state == "diverged")))
    (directory / "config.yaml").write_text(to_yaml(config))
    return directory


def write_starts(directory, *starts):
    """Each of `starts` is a tuple of the launch's step and its overrides."""
    records = [
        {
            "step": step,
            "versions": {"wbgan-dist": "0.2.0"},
            "devices": ["CPU"],
            "config": load_config("demo", ["data.path=shards", *overrides]).to_flat_dict(),
        }
        for step, *overrides in starts
    ]
    append_records(directory / STARTS_FILE, records)
    return directory
