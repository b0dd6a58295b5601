"""Running a command line as one of the ranks that a launcher started."""

from __future__ import annotations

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

from engine.backends import host
from engine.errors import EntrenarError, InputError, RunError
from engine.formats.files import write_text
from engine.ranks.team import Failure, Team
from entrenar_cli.endings import explained, reported
from entrenar_cli.ranks.launchers import INSTALL, OUTCOME, STATUS, STDOUT, Launch
from entrenar_cli.terminal import Terminal

if TYPE_CHECKING:
    from engine.ranks.mpi import MpiTeam

PATIENCE = 60  # seconds


def as_rank(launch: Launch, invoke: Callable[[Team], int], terminal: Terminal) -> int:
    """Returns the job's exit status. Blocked signals are let through once there is a team."""
    try:
        team = _joined(launch, terminal)
    except InputError as error:
        _refuse(launch, terminal, error)
        return error.status

    def work() -> int:
        with team.working():
            host.share_with(team.from_neighbours(host.cores()))
            return invoke(team)

    if not team.leads:
        return _follow(team, work)
    status, sys.stdout = 1, _standard_output()
    try:
        return (status := reported(work, terminal))
    finally:
        _tell(status)
        team.close(status)


def _follow(team: MpiTeam, work: Callable[[], int]) -> int:
    cause: Failure | KeyboardInterrupt | None = None
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        try:
            work()
        except KeyboardInterrupt as interruption:
            cause = interruption
        except Exception as error:
            message, file, line, status, _, is_bug = explained(error)
            message += f"\n{traceback.format_exc().rstrip()}" * is_bug
            cause = Failure(message, file, line, status)
    return team.leave(cause)


def _joined(launch: Launch, terminal: Terminal) -> MpiTeam:
    count = launch.size or "several"
    started = f"a launcher started {count} ranks ({launch.sign} is set), but"
    seconds = os.environ.get("ENTRENAR_RANK_TIMEOUT") or str(PATIENCE)
    if not seconds.isdecimal() or not 0 < int(seconds) < 10**9:
        raise InputError(f"ENTRENAR_RANK_TIMEOUT must be a positive whole number, not '{seconds}'")
    try:
        import mpi4py

        mpi4py.rc(initialize=False)
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{started} MPI cannot be loaded ({cause}); {INSTALL}") from None
    from engine.ranks.mpi import MpiTeam
    from engine.ranks.watch import Patience

    with _within(int(seconds), launch, terminal):
        threads = MPI.Init_thread(MPI.THREAD_MULTIPLE)
        if launch.size not in (None, size := MPI.COMM_WORLD.size):
            problem = (
                f"{started} MPI has joined {size}. Use the mpiexec of the MPI that mpi4py loads "
                f"({MPI.get_vendor()[0]}), or srun with --mpi=pmi2 or --mpi=pmix"
            )
        elif threads < MPI.THREAD_MULTIPLE:
            problem = f"{started} this MPI was built without MPI_THREAD_MULTIPLE"
        else:
            return MpiTeam(Patience(int(seconds), partial(_last_words, terminal)))
        MPI.Finalize()
    raise InputError(problem)


@contextmanager
def _within(seconds: int, launch: Launch, terminal: Terminal) -> Iterator[None]:
    """MPI would wait for ever for a rank that ended before it joined.

    It holds Python's lock meanwhile, so a process has to keep the time.
    """
    (closed, closing), waiter = os.pipe(), os.getpid()
    if not (timer := os.fork()):
        try:
            os.close(closing)
            if not select([closed], [], [], seconds + bool(launch.rank))[0]:  # the leader first
                problem = f"not every rank has joined within {seconds} s (ENTRENAR_RANK_TIMEOUT)"
                _last_words(Terminal() if launch.rank else terminal, RunError(problem))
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


def _refuse(launch: Launch, terminal: Terminal, error: EntrenarError) -> None:
    """Without a team, it is said once for each machine, before a launcher ends them all."""
    if launch.local_rank:
        time.sleep(1)
    else:
        _last_words(Terminal() if launch.rank else terminal, error)


def _last_words(terminal: Terminal, error: EntrenarError) -> None:
    sys.stdout, sys.stderr = _standard_output(), sys.__stderr__
    terminal.fail(explained(error).message, error.file, error.line)
    _tell(error.status)


def _standard_output() -> TextIO:
    if folder := os.environ.get(OUTCOME):
        return Path(folder, STDOUT).open("a", errors="backslashreplace")
    return cast(TextIO, sys.__stdout__)


def _tell(status: int) -> None:
    """To --ranks."""
    if folder := os.environ.get(OUTCOME):
        with suppress(OSError):
            write_text(Path(folder, STATUS), str(status))
