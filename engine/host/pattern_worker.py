"""The process that runs regular expressions for `engine.patterns`, on lines of JSON.

The operating system kills it when its time runs out, and it exits when its input ends.
"""

import json
import re
import resource
import signal
import sys
from contextlib import suppress
from functools import cache

SECONDS = 1.0  # of processor time, for one request or a streak of slow ones
SECONDS_REGAINED = 0.01  # with each request
MAX_BYTES = 512 << 20

_compiled = cache(re.compile)


def _answer(method: str, patterns: list[str], text: str) -> object:
    if method == "groups":
        return _compiled(patterns[0]).groups
    for number, pattern in enumerate(patterns):
        if match := getattr(_compiled(pattern), method)(text):
            return number, match.groups()
    return None


def _serve(seconds: float) -> None:
    with suppress(ValueError):  # the limit may be lower already, and macOS may refuse it
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    left = seconds
    reply: tuple[object, str | None]
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, min(left + SECONDS_REGAINED, seconds))
        try:
            reply = _answer(*json.loads(line)), None
        except (re.error, OverflowError, RecursionError) as error:
            reply = None, str(error)
        left, _ = signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
