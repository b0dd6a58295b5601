"""The BLAS that NumPy ships, called directly: NumPy's matmul cannot add to its output."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any, cast

import numpy as np
from threadpoolctl import ThreadpoolController

from engine.errors import InputError

ROW_MAJOR, NO_TRANS, TRANS = 101, 111, 112  # CBLAS's constants

# In NumPy's wheels, in Apple's Accelerate, then in system libraries. The last takes 32-bit
# integers, which on Linux and macOS travel in the same registers and stack slots as ours.
SGEMM_NAMES = (
    "scipy_cblas_sgemm64_",
    "cblas_sgemm$NEWLAPACK$ILP64",
    "cblas_sgemm64_",
    "cblas_sgemm",
)


@cache
def sgemm_address() -> int:
    numpy_library = ctypes.CDLL(import_module("numpy._core._multiarray_umath").__file__)
    for name in SGEMM_NAMES:
        if function := getattr(numpy_library, name, None):
            return cast(int, ctypes.cast(function, ctypes.c_void_p).value)
    raise InputError("this NumPy was built without a BLAS; install NumPy from its wheel")


@cache
def _libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def title() -> str:
    """Return NumPy's version and any name that its BLAS has for this CPU's kernels."""
    kernels = (getattr(library, "architecture", None) for library in _libraries())
    return "-".join([np.__version__, *sorted(set(filter(None, kernels)))])


@contextmanager
def single_threaded() -> Iterator[None]:
    """Limit the BLAS to one thread, so that its threads do not compete with our pool.

    threadpoolctl's `limit` would do, but takes a tenth of a small network's step. It does not know
    Apple's Accelerate, which only VECLIB_MAXIMUM_THREADS limits.
    """
    saved = [(library, library.get_num_threads()) for library in _libraries()]
    for library, _ in saved:
        library.set_num_threads(1)
    try:
        yield
    finally:
        for library, threads in saved:
            library.set_num_threads(threads)
