"""Running a command line as one of the ranks that a launcher started."""

import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from select import select
from typing import TYPE_CHECKING, TextIO, cast

from engine.distributed.process_group import set_default_group
from engine.errors import EntrenarError, InputError, RunError
from engine.formats.files import write_text
from engine.host import resources
from entrenar_cli.exits import as_bug, as_user_error, report_error, reporting_errors
from entrenar_cli.launcher.environment import INSTALL, OUTCOME, STATUS, STDOUT, Launch
from entrenar_cli.signals import STOP_SIGNALS
from entrenar_cli.terminal import BAD_INPUT, Terminal

if TYPE_CHECKING:
    from engine.distributed.mpi import MpiGroup

DEFAULT_TIMEOUT = 60  # seconds


def as_rank(launch: Launch, invoke: Callable[[int], int], terminal: Terminal) -> int:
    """Join the other ranks, run the command with the signals unblocked, and return its status."""
    try:
        set_default_group(group := _join(launch, terminal))
    except InputError as error:
        if launch.local_rank:  # it is said once for each machine, before a launcher ends them all
            time.sleep(1)
        else:
            _report_abort(Terminal() if launch.rank else terminal, error)
        return BAD_INPUT

    def work() -> int:
        try:
            for number in STOP_SIGNALS:  # UCX, under MPI, takes SIGHUP for its own
                signal.signal(number, signal.getsignal(number))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            resources.share_with(group.gather_from_machine(resources.cores()))
            return invoke(group.size)
        finally:
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)

    if not group.is_main:
        return group.leave(_run_silently(work))
    status, sys.stdout = 1, _standard_output()
    try:
        return (status := reporting_errors(work, terminal))
    finally:
        _write_status(status)
        group.close(status)


def _run_silently(work: Callable[[], int]) -> EntrenarError | KeyboardInterrupt | None:
    """Run the command on a rank other than 0, and return what ended it, for rank 0 to report."""
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        try:
            work()
        except KeyboardInterrupt as interrupt:
            return KeyboardInterrupt(*interrupt.args)
        except Exception as error:
            lines = traceback.format_exc().splitlines()
            return as_user_error(error) or as_bug(error).with_notes(lines)
    return None


def _join(launch: Launch, terminal: Terminal) -> "MpiGroup":
    count = launch.size or "several"
    started = f"a launcher started {count} ranks ({launch.sign} is set), but"
    seconds = os.environ.get("ENTRENAR_RANK_TIMEOUT") or str(DEFAULT_TIMEOUT)
    if not seconds.isdecimal() or not 0 < int(seconds) < 10**9:
        raise InputError(f"ENTRENAR_RANK_TIMEOUT must be a positive whole number, not '{seconds}'")
    try:
        import mpi4py

        mpi4py.rc(initialize=False)
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{started} MPI cannot be loaded ({cause}); {INSTALL}") from None
    from engine.distributed.mpi import MpiGroup

    with _join_timeout(int(seconds), launch, terminal):
        threads = MPI.Init_thread(MPI.THREAD_MULTIPLE)
        if launch.size not in (None, size := MPI.COMM_WORLD.size):
            mpiexec = f"the mpiexec of the MPI that mpi4py loads ({MPI.get_vendor()[0]})"
            advice = f"Use {mpiexec}, or srun with --mpi=pmi2 or --mpi=pmix"
            problem = f"{started} MPI has joined {size}. {advice}"
        elif threads < MPI.THREAD_MULTIPLE:
            problem = f"{started} this MPI was built without MPI_THREAD_MULTIPLE"
        else:
            return MpiGroup(int(seconds), partial(_report_abort, terminal))
        MPI.Finalize()
    raise InputError(problem)


@contextmanager
def _join_timeout(seconds: int, launch: Launch, terminal: Terminal) -> Iterator[None]:
    """MPI would wait for ever for a rank that ended before it joined.

    It holds Python's lock meanwhile, so a process has to keep the time.
    """
    (closed, closing), waiter = os.pipe(), os.getpid()
    if not (timer := os.fork()):
        try:
            os.close(closing)
            if not select([closed], [], [], seconds + bool(launch.rank))[0]:  # rank 0 first
                problem = f"not every rank has joined within {seconds} s (ENTRENAR_RANK_TIMEOUT)"
                _report_abort(Terminal() if launch.rank else terminal, RunError(problem))
                os.kill(waiter, signal.SIGKILL)
        finally:
            os._exit(0)
    try:
        yield
    finally:
        os.kill(timer, signal.SIGKILL)  # MPI may have started a helper that holds the pipe
        os.waitpid(timer, 0)
        os.close(closed)
        os.close(closing)


def _report_abort(terminal: Terminal, error: EntrenarError) -> None:
    sys.stdout, sys.stderr = _standard_output(), sys.__stderr__
    _write_status(report_error(error, terminal))


def _standard_output() -> TextIO:
    if folder := os.environ.get(OUTCOME):
        return Path(folder, STDOUT).open("a", errors="backslashreplace")
    return cast(TextIO, sys.__stdout__)


def _write_status(status: int) -> None:
    """Leave the status for the process that --ranks started the ranks from, if there is one."""
    if folder := os.environ.get(OUTCOME):
        with suppress(OSError):
            write_text(Path(folder, STATUS), str(status))
