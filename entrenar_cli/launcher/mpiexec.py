"""--ranks: starting this machine's ranks with mpiexec, and standing in for them."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import psutil

from engine.errors import InputError
from engine.host.processes import signal_on_parent_exit
from entrenar_cli.launcher.environment import ASKED, INSTALL, OUTCOME, STATUS, STDOUT
from entrenar_cli.signals import STOP_SIGNALS
from entrenar_cli.terminal import Terminal

KILLED = 128 + signal.SIGKILL


def start(ranks: int, arguments: Sequence[str], terminal: Terminal) -> int:
    """Run the ranks and return their status. It comes in a file, as mpiexec changes its own."""
    with tempfile.TemporaryDirectory(prefix="entrenar-") as name:
        launcher = _Launcher(ranks, arguments, Path(name))
        code, status_file = launcher.wait(), Path(name, STATUS)
        if status_file.exists():
            status = int(status_file.read_text())
            with suppress(*[OSError] * bool(status)):
                sys.stdout.buffer.write(Path(name, STDOUT).read_bytes())
                sys.stdout.flush()
            return status
    if launcher.signals:
        raise KeyboardInterrupt(launcher.signals[0])
    terminal.fail(f"a rank was killed, or could not start (mpiexec ended with status {code})")
    return KILLED if code in (signal.SIGKILL, KILLED) else 1


class _Launcher:
    def __init__(self, ranks: int, arguments: Sequence[str], outcome: Path):
        self._command = [sys.executable, "-P", "-m", "entrenar_cli", *arguments]
        self.signals: list[int] = []
        # The ranks divide the cores themselves. In a Slurm job, MPICH would use its other machines.
        options = ["-n", str(ranks), "-host", f"localhost:{ranks}", "--bind-to", "none"]
        environment = {ASKED: str(ranks), OUTCOME: str(outcome), "HYDRA_LAUNCHER": "fork"}
        if sys.stderr.isatty():  # for Rich, as the ranks write to a pipe
            columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            environment |= {"TTY_COMPATIBLE": "1", "COLUMNS": str(columns)}
        self._process = subprocess.Popen(
            [_mpiexec(), *options, *self._command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | environment,
            start_new_session=True,  # out of the terminal's reach
            preexec_fn=partial(signal_on_parent_exit, signal.SIGKILL),
        )
        for number in (*STOP_SIGNALS, signal.SIGTSTP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._pass_on if number in STOP_SIGNALS else self._pause)

    def wait(self) -> int:
        """Relay mpiexec's output until it ends. It would kill the ranks if it could not write."""
        assert self._process.stdout is not None
        while text := os.read(self._process.stdout.fileno(), 1 << 16):
            with suppress(OSError):
                while text:
                    text = text[os.write(sys.stderr.fileno(), text) :]
        return self._process.wait()

    def _pass_on(self, number: int, frame: object) -> None:
        """Signal the ranks directly, since Open MPI's mpiexec would kill them a second later."""
        self.signals.append(number)
        if not self._signal_ranks(number):
            self._process.send_signal(number)

    def _pause(self, number: int, frame: object) -> None:
        self._signal_ranks(signal.SIGSTOP)
        signal.raise_signal(signal.SIGSTOP)
        self._signal_ranks(signal.SIGCONT)

    def _signal_ranks(self, number: int) -> int:
        """Send a signal to the ranks, and return how many there were."""
        count = 0
        with suppress(psutil.Error):
            for process in psutil.Process(self._process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    if process.cmdline()[1:] == self._command[1:]:
                        process.send_signal(number)
                        count += 1
        return count


def _mpiexec() -> str:
    """Find mpiexec, in this Python environment first, as mpi4py prefers that one's library."""
    folders = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    if not find_spec("mpi4py") or not (found := shutil.which("mpiexec", path=folders)):
        raise InputError(f"--ranks needs mpi4py and mpiexec; {INSTALL}")
    return found
