"""Showing events: a live progress bar on a terminal, and plain lines anywhere else."""

import os
import sys
from contextlib import ExitStack, suppress
from typing import Any, TextIO, cast

from entrenar.events import Event, EventLog, ProgressEvent, WarningEvent, describe_progress
from entrenar_cli.terminal import log, write


class Display(ExitStack):
    """The listener of a command. As a context manager, it takes its bar down at the end."""

    def __init__(self, quiet: bool):
        super().__init__()
        self._quiet, self._log = quiet, EventLog(log)
        self._is_live = sys.stderr.isatty() or os.environ.get("TTY_COMPATIBLE") == "1"  # Rich's

    def __call__(self, event: Event) -> None:
        if self._quiet and not isinstance(event, WarningEvent):
            return
        if not (self._is_live and isinstance(event, ProgressEvent)):
            return self._log(event)
        if event.seconds_left is None:
            self.close()
            self._bar = self.enter_context(_new_bar())
            self._task = self._bar.add_task("", total=event.total)
        self._bar.update(self._task, completed=event.done, description=describe_progress(event))
        if event.done >= event.total:
            self.close()


def _new_bar() -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = BarColumn(bar_width=12), TextColumn("{task.description}", markup=False)
    console = Console(file=cast(TextIO, _SafeStderr()), markup=False, highlight=False)
    return Progress(*columns, console=console, refresh_per_second=2)


class _SafeStderr:
    """Standard error for Rich, which would fail once the terminal has hung up."""

    def __init__(self) -> None:
        self._stream = sys.stderr

    def write(self, text: str) -> None:
        with suppress(OSError):
            write(text, self._stream, end="")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
