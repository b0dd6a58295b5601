"""--ranks: starting this machine's ranks with mpiexec, and standing in for them."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec

import psutil

from engine.errors import InputError, RunError
from entrenar_cli.ranks.launchers import ASKED, INSTALL
from entrenar_cli.stopping import FROM_OUTSIDE, OUT_OF_TIME
from entrenar_cli.terminal import Terminal

OURS = (0, 1, 2, 3, OUT_OF_TIME, *(128 + x for x in FROM_OUTSIDE))  # exit statuses
SET_DEATH_SIGNAL = 1  # for Linux's prctl


def start(ranks: int, arguments: Sequence[str], terminal: Terminal) -> int:
    """Returns their exit status."""
    command, came = [sys.executable, "-P", "-m", "entrenar_cli", *arguments], list[int]()
    # The ranks divide the cores themselves. In a Slurm job, MPICH would use its other machines.
    options = ["-n", str(ranks), "-host", f"localhost:{ranks}", "--bind-to", "none"]
    environment = {ASKED: str(ranks), "HYDRA_LAUNCHER": "fork"}
    if sys.stderr.isatty():  # for Rich, as the ranks write to a pipe
        environment |= {"TTY_COMPATIBLE": "1", "COLUMNS": str(_columns())}
    launcher = subprocess.Popen(
        [_mpiexec(), *options, *command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        env=environment | dict(os.environ),
        start_new_session=True,  # out of Ctrl-C's reach
        preexec_fn=_end_with_parent if sys.platform == "linux" else None,
    )

    def pass_on(number: int, frame: object) -> None:
        """Not through mpiexec, as Open MPI's would kill the ranks a second later."""
        came.append(number)
        with suppress(psutil.Error):
            parent = psutil.Process(launcher.pid)
            for process in [x for x in parent.children(True) if _runs(x, command)] or [parent]:
                process.send_signal(number)

    for number in FROM_OUTSIDE:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, pass_on)
    lines = launcher.communicate()[0].decode(errors="replace").splitlines()
    results = [x for x in lines if not terminal.as_json or x.startswith('{"')]
    if launcher.returncode in OURS and (results or not terminal.as_json):
        sys.stdout.writelines(f"{line}\n" for line in results)
        return launcher.returncode
    if came:
        raise KeyboardInterrupt(came[0])
    terminal.say("\n".join(filter(None, lines)))
    status = f"mpiexec ended with status {launcher.returncode}"
    raise RunError(f"a rank was killed, or could not start ({status})")


def _mpiexec() -> str:
    """That of the environment first, as mpi4py prefers its library."""
    folders = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    if not find_spec("mpi4py") or not (found := shutil.which("mpiexec", path=folders)):
        raise InputError(f"--ranks needs mpi4py and mpiexec; {INSTALL}")
    return found


def _columns() -> int:
    return os.get_terminal_size(sys.stderr.fileno()).columns or 80


def _runs(process: psutil.Process, command: list[str]) -> bool:
    with suppress(psutil.Error):
        return process.cmdline()[1:] == command[1:]
    return False


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(SET_DEATH_SIGNAL, signal.SIGKILL)
