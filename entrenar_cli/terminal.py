"""All that the user sees. Results go to standard output, and everything else to standard error."""

import json
import math
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TextIO

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202d\u202e]")
_SECRET_NAME = re.compile(r"(HF|HUGGING|WANDB|MLFLOW|DATABRICKS).*_(TOKEN|KEY|PASSWORD)")
_SECRET = re.compile(r"(?<=://)[^/@\s]+(?=@)|\bhf_[A-Za-z0-9]{30,}")  # in a URL, or the Hub's


def plain(text: str) -> str:
    """Text from a file or a model, with its control characters spelled out instead of obeyed."""
    return _CONTROL.sub(lambda match: _escape(ord(match[0])), text)


def _escape(code: int) -> str:
    return f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}"


def one_line(text: str) -> str:
    """Text with its line breaks spelled out, so that no quotation passes for our own line."""
    return text.replace("\n", "\\n")


def without_secrets(text: str) -> str:
    """Another library's error may quote a header or an address."""
    for name, value in os.environ.items():
        if _SECRET_NAME.fullmatch(name):
            for word in (word for word in value.split() if len(word) >= 6):
                text = text.replace(word, "***")
    return _SECRET.sub("***", text)


def figure(number: float) -> str:
    return f"{number:,.4g}" if abs(number) < 1000 else f"{number:,.0f}"


def size(nbytes: float) -> str:
    return f"{nbytes / 2**30:.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.1f} MiB"


def duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def as_json(value: Any) -> Any:
    """With null for NaN and infinity, which JSON does not have."""
    if isinstance(value, Mapping):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(as_json, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _print(text: str, stream: TextIO, end: str = "\n") -> None:
    try:
        print(text, end=end, file=stream, flush=True)
    except OSError:
        # Or every later line fails too, and Python complains as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise


def _note(text: str) -> None:
    with suppress(OSError):  # the work goes on when nobody reads its log any more
        _print(plain(without_secrets(text)), sys.stderr)


class Expendable:
    """Standard error, for a library that would fail once the terminal has hung up."""

    def __init__(self, stream: TextIO):
        self._stream = stream

    def write(self, text: str) -> None:
        with suppress(OSError):
            _print(text, self._stream, end="")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@dataclass(frozen=True)
class Terminal:
    quiet: bool = False
    as_json: bool = False

    def say(self, *lines: str) -> None:
        if not self.quiet:
            _note("\n".join(map(one_line, lines)))

    def warn(self, text: str) -> None:
        _note(f"warning: {one_line(text)}")

    def result(self, fields: Mapping[str, Any], text: str) -> None:
        """A command's outcome: `fields` with --json, and `text` without."""
        if self.as_json:
            _print(json.dumps(as_json(fields)), sys.stdout)
        elif text:
            _print(plain(text), sys.stdout)

    def fail(
        self, message: str, file: str | None = None, line: int | None = None, **result: Any
    ) -> None:
        """`result` is what was achieved all the same."""
        place = one_line("".join(f"{part}:" for part in (file, line) if part is not None))
        _note(" ".join(filter(None, ("error:", place, message))))
        file = file and without_secrets(file)
        file = file and without_secrets(file)
        error = {"message": without_secrets(message), "file": file, "line": line}
        with suppress(OSError):
            self.result({**result, "error": error}, "")
