"""Detecting, from environment variables and without MPI, that a launcher started this process."""

import os
from importlib.util import find_spec
from typing import NamedTuple

ASKED = "_ENTRENAR_RANKS"  # by --ranks, which must not start them again
OUTCOME, STDOUT, STATUS = "_ENTRENAR_OUTCOME", "stdout", "status"  # its folder, and the files there
INSTALL = 'in a clone, pip install ".[mpi]", and also mpich if the machine has no MPI'

# The innermost launcher first, as mpiexec may use srun.
RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "SLURM_PROCID")
SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", ASKED, "SLURM_STEP_NUM_TASKS")
MPIEXEC_LOCAL_RANKS = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")
LOCAL_RANKS = (*MPIEXEC_LOCAL_RANKS, "PALS_LOCAL_RANKID", "SLURM_LOCALID")


class Launch(NamedTuple):
    """This process's place among the ranks that a launcher started."""

    rank: int
    local_rank: int
    size: int | None  # None: only MPI can tell
    sign: str  # the variable that shows it


def launch() -> Launch | None:
    rank, local_rank = (_number(_first_set(*names)) or 0 for names in (RANKS, LOCAL_RANKS))
    if "TORCHELASTIC_RUN_ID" in os.environ:  # MPI cannot join those, so they will be refused
        rank, local_rank, sign = _number("RANK") or 0, _number("LOCAL_RANK") or 0, "WORLD_SIZE"
    else:
        sign = _first_set(*SIZES, "PMIX_RANK", "PALS_RANKID")
    size = None if sign in RANKS else _number(sign)
    by_mpiexec = _first_set(*MPIEXEC_LOCAL_RANKS)
    is_shell = "SLURM_PTY_PORT" in os.environ and not by_mpiexec  # of srun --pty
    if not sign or is_shell or (size == 1 and not (by_mpiexec and find_spec("mpi4py"))):
        return None
    return Launch(rank, local_rank, size, sign)


def _first_set(*names: str) -> str:
    return next((name for name in names if _number(name) is not None), "")


def _number(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None
