"""Timing whole processes side by side."""

import os
import subprocess
import sys
from typing import NamedTuple

import numpy as np

from engine.formats.staging import remove

# A child's peak starts from its parent's, so a small process in between does the measuring.
MEASURER = """
import os, subprocess, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=sys.stderr).pid, 0)
print(time.perf_counter() - started, usage.ru_maxrss / 1024)
sys.exit(status != 0)
"""


class Timing(NamedTuple):
    seconds: float
    peak_mib: float


def measured(command):
    result = subprocess.run(
        [sys.executable, "-S", "-c", MEASURER, *map(str, command)],
        capture_output=True,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""},  # an installed package has bytecode
    )
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
    return Timing(*map(float, result.stdout.split()))


def race(commands, repeats):
    """Medians, for commands by their outputs. They take turns, after a round to fill caches."""
    rounds = []
    for _ in range(1 + repeats):
        rounds.append([])
        for output, command in commands.items():
            remove(output)
            os.sync()
            rounds[-1].append(measured(command))
    return [Timing(*np.median(runs, axis=0)) for runs in zip(*rounds[1:], strict=True)]
