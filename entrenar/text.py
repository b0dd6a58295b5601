"""Formatting numbers for people, and making text from files and models safe to show."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202d\u202e]")
_SECRET_NAME = re.compile(r"(HF|HUGGING|WANDB|MLFLOW|DATABRICKS).*_(TOKEN|KEY|PASSWORD)")
_SECRET = re.compile(r"(?<=://)[^/@\s]+(?=@)|\bhf_[A-Za-z0-9]{30,}")  # in a URL, or the Hub's


def plain(text: str) -> str:
    """Return text from a file or a model, with its control characters escaped."""
    return _CONTROL.sub(lambda match: _escape(ord(match[0])), text)


def _escape(code: int) -> str:
    return f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}"


def one_line(text: str) -> str:
    """Escape line breaks, so that no quoted text passes for a line of our own."""
    return text.replace("\n", "\\n")


def without_secrets(text: str) -> str:
    """Mask tokens and passwords, which another library's error may quote."""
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


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the lines of a table, with each column as wide as its longest cell."""
    cells = [list(map(one_line, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def as_json(value: Any) -> Any:
    """Return a value with None for NaN and infinity, which JSON does not have."""
    if isinstance(value, Mapping):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
