"""All that the user sees. Results go to standard output, and everything else to standard error."""

import json
import math
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    """Text from a file or a model, with its control characters spelled out instead of obeyed."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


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


@dataclass(frozen=True)
class Terminal:
    quiet: bool = False
    as_json: bool = False

    def say(self, text: str) -> None:
        if not self.quiet:
            print(plain(text), file=sys.stderr, flush=True)

    def warn(self, text: str) -> None:
        print(plain(f"warning: {text}"), file=sys.stderr, flush=True)

    def result(self, fields: Mapping[str, Any], text: str) -> None:
        """A command's outcome: `fields` with --json, and `text` without."""
        if self.as_json:
            print(json.dumps(as_json(fields)), flush=True)
        elif text:
            print(plain(text), flush=True)

    def fail(
        self, message: str, file: str | None = None, line: int | None = None, **result: Any
    ) -> None:
        """`result` is what was achieved all the same."""
        place = "".join(f"{part}:" for part in (file, line) if part is not None)
        print(
            plain(" ".join(filter(None, ("error:", place, message)))), file=sys.stderr, flush=True
        )
        self.result({**result, "error": {"message": message, "file": file, "line": line}}, "")
