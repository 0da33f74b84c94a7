"""Stop requests: a signal sets a flag, and the loop saves. It imports no torch, so handlers are set early."""

import os
import signal
import threading
import time
from contextlib import ExitStack, suppress

from wbgan_dist.distributed.launchers import get_launcher_pid

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
IGNORABLE_SIGNALS = (signal.SIGHUP, signal.SIGUSR1)  # by nohup, and by slurm.sbatch in a short job
DIRECTORY_MOVED = "a move of run.dir"
STOP_REASONS = (
    None,
    "the time limit",
    "the launcher's exit",
    DIRECTORY_MOVED,
    *(stop_signal.name for stop_signal in SIGNALS),
)


class StopRequest(ExitStack):
    """Handles signals from construction until it is closed, if constructed on the main thread."""

    def __init__(self, minutes: float | None = None) -> None:
        super().__init__()
        self.deadline = time.monotonic() + 60 * minutes if minutes else float("inf")
        self.signal: str | None = None
        self.launcher_pid = get_launcher_pid()
        for signal_number in SIGNALS if threading.current_thread() is threading.main_thread() else ():
            previous_handler = signal.getsignal(signal_number)
            is_ignored = signal_number in IGNORABLE_SIGNALS and previous_handler == signal.SIG_IGN
            if previous_handler is not None and not is_ignored:
                signal.signal(signal_number, self._handle_signal)
                self.callback(signal.signal, signal_number, previous_handler)

    def _handle_signal(self, signal_number: int, frame: object) -> None:
        self.signal = signal.Signals(signal_number).name
        if signal_number == signal.SIGINT and self.launcher_pid is None:  # a launcher may repeat one SIGINT
            signal.signal(signal_number, signal.default_int_handler)
            with suppress(OSError):
                os.write(2, b"\nSaving after this step. Press Ctrl-C again to exit without saving.\n")

    @property
    def reason(self) -> str | None:
        if self.launcher_pid not in (None, os.getppid()):  # SIGUSR1 kills a launcher but not its workers
            return "the launcher's exit"
        return self.signal or ("the time limit" if time.monotonic() > self.deadline else None)
