"""Running entrenar's commands in a stage, with all that they print in its log."""

import json
import shlex
import subprocess
import sys
import time


class StageError(Exception):
    pass


def attempt(*arguments):
    """The command's exit status, and its JSON result if it lived to print one."""
    arguments, started = [*map(str, arguments), "--json"], time.monotonic()
    print(f"$ entrenar {shlex.join(arguments)}")
    command = [sys.executable, "-m", "entrenar_cli", *arguments]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    print(f"{result.stdout}Status {result.returncode} after {time.monotonic() - started:.1f} s\n")
    return result.returncode, json.loads(result.stdout or "{}")


def entrenar(*arguments, status=0):
    """The JSON result of a command that must end with `status`."""
    found, result = attempt(*arguments)
    if found != status:
        raise StageError(f"entrenar {arguments[0]} ended with status {found}, not {status}")
    return result
