"""`wbgan sweep`, `status`, `report`, `doctor`, `launcher` and `should-requeue`."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from wbgan_dist.cli.data import reject_url
from wbgan_dist.cli.train import Overrides, Source
from wbgan_dist.system.console import log_info
from wbgan_dist.system.errors import get_registry_entry

app = typer.Typer()


@app.command()
def sweep(
    sources: Annotated[str, Argument(metavar="PRESET_OR_YAML", help="One, or a comma-separated list.")],
    overrides: Annotated[
        list[str] | None,
        Argument(metavar="KEY=A,B", help="Such as loss.bound=none,sinkhorn seed=0-2."),
    ] = None,
    out: Annotated[Path, Option(help="The sweep directory.", callback=reject_url)] = Path("runs/sweep"),
    jobs: Annotated[
        int | None, Option(min=1, help="Concurrent runs.", show_default="one per GPU; on Slurm, all")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check and list the runs, and start none.")] = False,
    slurm: Annotated[
        str | None,
        Option(metavar="OPTIONS", help="Submit a Slurm array with these options of sbatch, in quotes."),
    ] = None,
) -> None:
    """Train every combination of the given settings. Run it again to resume."""
    from wbgan_dist.workflows.sweep import run_sweep

    run_sweep(sources, overrides or [], out, jobs, dry_run, slurm)


@app.command()
def status(
    runs: Annotated[list[Path], Argument(metavar="DIR", help="Run directories, or their parents.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show each run's state, step, speed, remaining time and FID."""
    from wbgan_dist.reporting.status import print_status

    print_status(runs, as_json)


@app.command()
def report(
    runs: Annotated[list[Path], Argument(metavar="RUN", help="Run or sweep directories.")],
    out: Annotated[
        Path, Option(help="The directory for index.html, figures and tables.", callback=reject_url)
    ],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier report.")] = False,
    short_labels: Annotated[
        bool, Option("--short-labels", help="Label the groups by run directory instead of by settings.")
    ] = False,
) -> None:
    """Compare runs on one page: FID, W, losses and samples."""
    from wbgan_dist.reporting.report import write_report

    write_report(runs, out, overwrite, short_labels)


@app.command()
def doctor(
    source: Annotated[
        str | None, Argument(metavar="PRESET_OR_YAML", help="If omitted, check only devices and connections.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Check that a job would run. Launch it as you would `train`; it does not modify the run."""
    from wbgan_dist.config.presets import load_config

    config = load_config(source, overrides or []) if source else None

    from wbgan_dist.workflows.doctor import run_doctor

    run_doctor(config)


@app.command()
def launcher(name: Annotated[str | None, Argument(help="The file to print.")] = None) -> None:
    """List the files for Accelerate and Slurm, or print one."""
    paths = sorted(Path(str(files("wbgan_dist.launch"))).glob("[!_]*"))
    texts = {path.name: path.read_text(encoding="utf-8") for path in paths}
    if name is None:
        for file_name, text in texts.items():
            print(f"{file_name:<16} {next(line[2:] for line in text.splitlines() if line.startswith('# '))}")
    else:
        print(get_registry_entry(texts, name, "launch file"), end="")


@app.command()
def should_requeue(source: Source, overrides: Overrides = None) -> None:
    """After `train` in a Slurm script: exit with 0 if the job should be requeued."""
    from wbgan_dist.checkpoint.records import read_starts, read_status, record_failed_start
    from wbgan_dist.checkpoint.serialization import list_checkpoints
    from wbgan_dist.config.presets import load_config
    from wbgan_dist.distributed.launchers import get_no_requeue_reason, get_slurm_attempt

    run_directory = Path(load_config(source, overrides or []).run.dir)
    status, step = read_status(run_directory), max(list_checkpoints(run_directory), default=0)
    starts, (job_id, restart_count) = read_starts(run_directory), get_slurm_attempt()
    if starts and job_id and starts[-1]["slurm_job"] != job_id:  # this job ended during start-up
        failed_start = {"step": step, "slurm_job": job_id, "slurm_restart": restart_count}
        starts += record_failed_start(run_directory, failed_start)
    reason = get_no_requeue_reason(status.state if status else None, step, starts)
    log_info(f"Not requeued: {reason}." if reason else f"A requeued job will resume from step {step}.")
    raise typer.Exit(1 if reason else 0)
