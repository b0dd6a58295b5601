"""Regular expressions that users and files supply, with a limit on their time and memory.

Python's `re` can backtrack for ever, and only a signal in the main thread interrupts it. So these
run in a worker process, which any thread may call.
"""

import atexit
import json
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

from engine.errors import InputError
from engine.host import pattern_worker

_lock = threading.Lock()


def group_count(pattern: str) -> int:
    """Return the number of groups in a pattern, or raise InputError if it is invalid."""
    return int(_request("groups", [pattern], ""))


def search(pattern: str, text: str) -> list[str | None] | None:
    """Return the groups of a pattern's first match anywhere in the text, or None."""
    found = _request("search", [pattern], text)
    return None if found is None else list(found[1])


@lru_cache(1 << 14)
def first_full_match(patterns: tuple[str, ...], name: str) -> int | None:
    """Return the index of the first pattern that matches the whole name, or None."""
    found = _request("fullmatch", patterns, name) if patterns else None
    return None if found is None else int(found[0])


def _request(method: str, patterns: Sequence[str], text: str) -> Any:
    with _lock:
        worker, line = _worker(), b""
        assert worker.stdin
        assert worker.stdout
        try:
            with suppress(BrokenPipeError):
                worker.stdin.write(f"{json.dumps([method, patterns, text])}\n".encode())
                worker.stdin.flush()
                line = worker.stdout.readline()
        finally:
            if not line:  # it has ended, or its answer would go to the next request
                _stop()
    answer, problem = json.loads(line) if line else (None, None)
    if line and not problem:
        return answer
    quoted = " or ".join(f"'{pattern}'" for pattern in patterns)[:200]
    if problem:
        raise InputError(f"{quoted} is not a regular expression: {problem}")
    limit = f"{pattern_worker.SECONDS:g} s or {pattern_worker.MAX_BYTES >> 20} MiB"
    problem = f"the pattern {quoted} takes more than {limit}{f' on {text!r:.60}' * bool(text)}"
    raise InputError(f"{problem}; avoid a repetition within a repetition, as in (a+)+")


@cache
def _worker() -> Popen[bytes]:
    """Start the worker once, in a session of its own so that Ctrl-C does not reach it."""
    command = [sys.executable, "-I", "-S", pattern_worker.__file__, str(pattern_worker.SECONDS)]
    return Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, start_new_session=True)


@atexit.register
def _stop() -> None:
    if _worker.cache_info().currsize:
        _worker().kill()
        _worker().communicate()
        _worker.cache_clear()
