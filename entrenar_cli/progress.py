"""Progress: a live bar on a terminal, and plain lines anywhere else."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO, cast

from entrenar_cli.terminal import Expendable, Terminal, duration

SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress(
    terminal: Terminal, unit: str | None, total: int, before: int = 0
) -> Iterator[Callable[..., None]]:
    """Yields `advance(count, details="")`. Without a unit, it shows the share that is done."""
    started, done = time.perf_counter(), before
    is_live = sys.stderr.isatty() or os.environ.get("TTY_COMPATIBLE") == "1"  # Rich's variable
    with (_bar if is_live and not terminal.quiet else _lines)(terminal, total) as show:

        def advance(count: int, details: str = "") -> None:
            nonlocal done
            done += count
            left = (time.perf_counter() - started) / max(done - before, 1) * (total - done)
            place = f"{unit} {done}/{total}" if unit else f"{done / total:.0%}"
            show(done, "  ".join(filter(None, (place, details, f"{duration(left)} left"))))

        yield advance


def row_counter(terminal: Terminal) -> Callable[[str, int], None]:
    """For rows whose number is not known. It is silent unless they take long."""
    shown = time.perf_counter()

    def report(source: str, rows: int) -> None:
        nonlocal shown
        if time.perf_counter() - shown >= SECONDS_BETWEEN_LINES:
            shown = time.perf_counter()
            terminal.say(f"tokenised {rows:,} rows of {source}")

    return report


@contextmanager
def _lines(terminal: Terminal, total: int) -> Iterator[Callable[[int, str], None]]:
    shown = -math.inf

    def show(done: int, text: str) -> None:
        nonlocal shown
        if done == total or time.perf_counter() - shown >= SECONDS_BETWEEN_LINES:
            shown = time.perf_counter()
            terminal.say(text)

    yield show


@contextmanager
def _bar(terminal: Terminal, total: int) -> Iterator[Callable[[int, str], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = BarColumn(bar_width=12), TextColumn("{task.description}", markup=False)
    console = Console(file=cast(TextIO, Expendable(sys.stderr)), markup=False, highlight=False)
    with Progress(*columns, console=console, refresh_per_second=2) as display:
        task = display.add_task("starting", total=total)
        yield lambda done, text: display.update(task, completed=done, description=text)
