"""The command's output. Results go to standard output, and everything else to standard error."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from typing import Any, ParamSpec, TextIO, TypeVar

import typer

from entrenar.results import Result
from entrenar.text import one_line, plain, without_secrets
from entrenar_cli.signals import handling_signals

FAILED, BAD_INPUT, GATE_FAILED = 1, 2, 3  # exit statuses
OUT_OF_TIME = 75  # sysexits.h's "try again"

P = ParamSpec("P")
T = TypeVar("T")


def with_flags(message: str) -> str:
    """Return a message with a flag, such as --max-kl, for each argument that it calls ‹max_kl›."""
    from entrenar_cli.app import app

    for name in {x for entry in app.registered_commands for x in entry.callback.__annotations__}:
        message = message.replace(f"‹{name}›", f"--{name.replace('_', '-')}")
    return message


def write(text: str, stream: TextIO, end: str = "\n") -> None:
    """Print text at once. A stream that fails is then replaced by the null device."""
    try:
        print(text, end=end, file=stream, flush=True)
    except OSError:
        # Or every later line fails too, and Python complains as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise


def log(text: str) -> None:
    """Print a line on standard error. The work goes on when nobody reads that any more."""
    with suppress(OSError):
        write(plain(without_secrets(with_flags(text))), sys.stderr)


@dataclass(frozen=True)
class Terminal:
    """The output of one command, as --quiet and --json shape it."""

    quiet: bool = False
    as_json: bool = False

    def run(self, function: Callable[P, Result], *args: P.args, **kwargs: P.kwargs) -> None:
        """Call a function of the library, and print its result."""
        self.finish(self.call(function, *args, **kwargs))

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a function, and show its events. What a user's code prints goes with them."""
        from engine.events import listening  # --help does without the engine
        from entrenar_cli.progress import Display

        with (
            handling_signals(),
            redirect_stdout(sys.stderr),
            Display(self.quiet) as display,
            listening(display),
        ):
            return function(*args, **kwargs)

    def finish(self, result: Result, failure_status: int = GATE_FAILED) -> None:
        """Print a result. If it has a failure, also report that, and exit with the status."""
        if result.failure is None:
            return self.print(result, result.text)
        if not self.as_json:
            with suppress(BrokenPipeError):
                self.print(result, result.text)
        self.fail(result.failure, result=result)
        raise typer.Exit(failure_status)

    def print(self, fields: Mapping[str, Any], text: str) -> None:
        """Print `fields` with --json, and `text` without."""
        if self.as_json:
            write(json.dumps(fields), sys.stdout)
        elif text:
            write(plain(text), sys.stdout)

    def fail(
        self,
        message: str,
        file: str | None = None,
        line: int | None = None,
        notes: Iterable[str] = (),
        result: Mapping[str, Any] | None = None,
    ) -> None:
        """Print an error, with a line for each note. `result` is what was achieved all the same."""
        message = with_flags("\n  ".join(map(one_line, [message, *notes])))
        place = one_line("".join(f"{part}:" for part in (file, line) if part is not None))
        log(" ".join(filter(None, ("error:", place, message))))
        error = {"message": without_secrets(message), "file": file and without_secrets(file)}
        with suppress(OSError):
            self.print({**(result or {}), "error": {**error, "line": line}}, "")
