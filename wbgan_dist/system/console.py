"""Messages and progress bars. They go to standard error, from rank 0 only."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from operator import length_hint
from pathlib import Path
from typing import IO, Any, cast

from rich.console import Console
from rich.progress import Progress, ProgressColumn

REFRESH_SECONDS = 0.5  # of progress bars
LOG_SECONDS = 60  # between the lines that replace a progress bar in a log file


class _TolerantStderr:
    """Standard error that ignores write errors, such as a full disk or a closed pipe."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)

    def write(self, text: str) -> None:
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except OSError:  # discard the buffer, or the flush at interpreter exit would raise again
            with os.fdopen(os.dup(2), "wb") as original, Path(os.devnull).open("wb") as null:
                os.dup2(null.fileno(), 2)
                sys.stderr.flush()
                os.dup2(original.fileno(), 2)


console = Console(
    file=cast(IO[str], _TolerantStderr()),
    stderr=True,
    markup=False,  # file names may contain [brackets]
    highlight=False,
    emoji=False,  # file names may contain :emoji: codes
    quiet=os.environ.get("RANK", "0") != "0",
)


def log_info(message: str) -> None:
    console.print(message, soft_wrap=True)  # an inserted line break would split a path or a command


def log_warning(message: str) -> None:
    console.print(f"Warning: {message}", style="yellow", soft_wrap=True)


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))) if seconds < 1e10 else "centuries"


class ProgressBar(Progress):
    """Hidden in a log file. In a notebook it updates a display handle, since rich would need ipywidgets."""

    def __init__(self, *columns: ProgressColumn, **options: Any) -> None:
        self.is_live = console.is_interactive or (console.is_jupyter and not console.quiet)
        self.display_handle: Any = None
        self.refresh_time = 0.0
        is_hidden = not console.is_interactive
        super().__init__(
            *columns, console=console, disable=is_hidden, refresh_per_second=1 / REFRESH_SECONDS, **options
        )

    def start(self) -> None:
        super().start()
        if self.is_live and console.is_jupyter:
            from IPython.display import display

            self.display_handle = display(self, display_id=True)

    def update(self, *args: Any, **kwargs: Any) -> None:
        super().update(*args, **kwargs)
        if self.display_handle and time.monotonic() > self.refresh_time + REFRESH_SECONDS:
            self.display_handle.update(self)
            self.refresh_time = time.monotonic()

    def stop(self) -> None:
        if self.display_handle:
            self.display_handle.update(self)
        if not self.disable:  # rich prints an empty line when a disabled bar stops
            super().stop()


def track_progress[T](items: Iterable[T], title: str | None, total: int | None = None) -> Iterator[T]:
    """Yield `items`, with a progress bar, or periodic lines in a log file, unless `title` is None."""
    if title is None:
        yield from items
        return
    with ProgressBar(transient=True) as bar:
        task = bar.add_task(title, total=total or length_hint(items))
        log_time = time.monotonic()
        for item in items:
            yield item
            bar.update(task, advance=1)
            if not bar.is_live and time.monotonic() >= log_time + LOG_SECONDS:
                log_info(f"{title}: {bar.tasks[0].percentage:.0f}%")
                log_time = time.monotonic()
