"""Running the command on several ranks. As a module, it is one rank with a change made to it."""

import json
import os
import subprocess
import sys
import sysconfig
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.signals import hear_signals

MPIEXEC = str(Path(sysconfig.get_path("scripts"), "mpiexec"))
ROOT = str(Path(__file__).parents[2])
HANG = 180  # seconds


@contextmanager
def launched(ranks, *arguments, change="", launcher=(MPIEXEC,), **environment):
    """Each rank first runs the code `change`, which has the names `rank` and `on_call`."""
    command = [*launcher, "-n", ranks, sys.executable, "-m", __name__, change, *arguments]
    with subprocess.Popen(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=hear_signals,
        env=os.environ | {"PYTHONPATH": ROOT} | environment,
    ) as process:
        try:
            yield process
        finally:
            with suppress(psutil.Error):
                for member in [*psutil.Process(process.pid).children(True), process]:
                    member.kill()


def ended(process):
    """Its status, its one JSON object if it printed one, and its standard error."""
    out, err = process.communicate(timeout=HANG)
    objects = [json.loads(line) for line in out.splitlines() if line.startswith("{")]
    assert len(objects) <= 1, out
    return process.returncode, objects[0] if objects else None, err


def outcome(ranks, *arguments, **options):
    with launched(ranks, *arguments, "--json", **options) as process:
        return ended(process)


def trained(ranks, *arguments, **options):
    status, result, err = outcome(ranks, "train", *arguments, **options)
    assert status == 0, err
    return result


def on_call(target, number, action):
    """Does `action` before that call, from 1, of "module:Class.method". None: before each."""
    from pkgutil import resolve_name

    owner, _, name = target.rpartition("." if "." in target.partition(":")[2] else ":")
    owner, calls = resolve_name(owner), iter(range(1, 10**9))
    original = getattr(owner, name)

    def changed(*arguments, **keywords):
        if number in (None, next(calls)):
            action(*arguments)
        return original(*arguments, **keywords)

    setattr(owner, name, changed)


if __name__ == "__main__":
    import mpi4py

    from entrenar_cli.main import main

    mpi4py.rc(initialize=False)  # for a change that imports MPI

    rank = int(os.environ.get("PMI_RANK") or os.environ["PMIX_RANK"])
    exec(sys.argv.pop(1), {"rank": rank, "on_call": on_call, "os": os})
    main()
