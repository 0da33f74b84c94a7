"""The `wbgan` command. Its modules parse arguments, and import heavy libraries only when run."""

import gc
import os
import sys
from collections import Counter
from importlib.metadata import version
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup, TyperOption

from wbgan_dist.cli import data, evaluation, export, jobs, sampling, train
from wbgan_dist.distributed import launchers
from wbgan_dist.system.console import console
from wbgan_dist.system.errors import UserError, get_exhausted_memory_type
from wbgan_dist.system.files import format_error
from wbgan_dist.system.urls import redact_urls_in_text

MEMORY_HINTS = {
    "GPU": "In training, raise train.accumulate or use more GPUs; in evaluation, lower eval.batch_size or "
    "--batch-size.",
    "host": "Request more memory (on Slurm, with --mem), or use a smaller batch or fewer processes per node.",
}
SETTINGS_HINT = "Settings are written as key=value, as in data.path=shards/cats train.images=5e6. "
SINGLE_USE_OPTIONS = {"--seeds", "--latents", "--metrics", "--real"}  # a repeat looks cumulative


class StrictGroup(TyperGroup):
    """Rejects a repeat of `SINGLE_USE_OPTIONS`. Other options keep their last value."""

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        assert command is not None
        context = command.context_class(command, ctx, name, resilient_parsing=True)
        *_, parameters = command.make_parser(context).parse_args(list(arguments))
        for option, count in Counter(parameters).items():
            if count > 1 and isinstance(option, TyperOption) and option.opts[0] in SINGLE_USE_OPTIONS:
                ctx.fail(f"Give {option.opts[0]} once, not {count} times. {option.help or ''}".strip())
        return name, command, arguments


app = typer.Typer(
    cls=StrictGroup,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for module in (data, train, evaluation, sampling, export, jobs):
    app.add_typer(module.app)


@app.callback(invoke_without_command=True)
def handle_global_options(
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Train Wasserstein-Bounded GANs on one GPU or a cluster."""
    if show_version:
        print(version("wbgan-dist"))


def main() -> None:
    # Make full collections rare: each would scan the many long-lived objects that importing torch creates.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    launchers.export_srun_variables()
    console.quiet = os.environ.get("RANK", "0") != "0"
    launchers.configure_compile_cache()
    try:
        sys.exit(
            app(launchers.get_command_arguments() or ["--help"], prog_name="wbgan", standalone_mode=False)
        )
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        has_settings = context and any(parameter.name == "overrides" for parameter in context.command.params)
        hint = SETTINGS_HINT if has_settings else ""
        _exit_with_error(f"{error.format_message()}\n{hint}Add --help to see the arguments.", 2)
    except Exception as error:
        if memory_type := get_exhausted_memory_type(error):
            details = str(error).partition("\n")[0].partition(" If reserved")[0]
            _exit_with_error(
                f"The {memory_type} ran out of memory. {MEMORY_HINTS[memory_type]} {details}".strip()
            )
        if isinstance(error, UserError | OSError):
            _exit_with_error(format_error(error))
        raise


def _exit_with_error(message: str, exit_code: int = 1) -> NoReturn:
    launchers.report_error(redact_urls_in_text(message))
    sys.exit(exit_code)
