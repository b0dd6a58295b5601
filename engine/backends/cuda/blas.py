"""GEMMs by cuBLAS's default kernel, or by an algorithm from cuBLASLt's heuristic."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from nvmath.bindings import cublas, cublasLt

from engine.backends.cuda.launches import ALIGNED, BLAS_WORKSPACE, Gemm

COMPUTE_32F, FLOAT_32, DEFAULT_ALGORITHM, SUCCESS = 68, 0, -1, 0  # cuBLAS's constants
MAX_ALGORITHMS = 8


class _Heuristics(NamedTuple):
    descriptor: int
    layouts: tuple[int, ...]  # of a, b and c
    found: Any  # each entry starts with its algorithm, so the two have the same address


@cache
def _scalar(value: float) -> Any:
    """Return a scalar in host memory that is never freed, since prepared calls point at it."""
    return np.array([value], np.float32)


def _set(setter: Callable[..., None], target: int, attribute: int, value: Any) -> None:
    stored = np.array([value])
    setter(target, attribute, stored.ctypes.data, stored.nbytes)


class Blas:
    """Our own cuBLAS handles, with a fixed workspace. CuPy's cannot be used in graph capture."""

    def __init__(self, stream: int, workspace: int):
        self._stream, self._workspace = stream, workspace
        self._handle, self._lt_handle = cublas.create(), cublasLt.create()
        cublas.set_stream(self._handle, stream)
        cublas.set_workspace(self._handle, workspace, BLAS_WORKSPACE)
        cublas.set_math_mode(self._handle, cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION)
        self._heuristics = cache(self._query_heuristics)
        self.version = int(cublasLt.get_version())

    def algorithms(self, gemm: Gemm) -> int:
        return 1 + len(self._heuristics(gemm.canonical).found)

    def prepare(self, gemm: Gemm) -> Callable[[], None]:
        transpose_a, transpose_b, m, n, k, a, b, c, accumulate, scale, algorithm = gemm
        alpha, beta = (_scalar(float(x)).ctypes.data for x in (scale, accumulate))
        if not algorithm or algorithm >= self.algorithms(gemm):
            arguments = (int(transpose_a), int(transpose_b), m, n, k, alpha, *a, *b, beta, *c)
            return partial(cublas.gemm_ex, self._handle, *arguments, COMPUTE_32F, DEFAULT_ALGORITHM)
        descriptor, layouts, found = self._heuristics(gemm.canonical)
        left, right, total = ((x.address, y) for x, y in zip((a, b, c), layouts, strict=True))
        operands = (descriptor, alpha, *left, *right, beta, *total, *total)
        extra = (found[algorithm - 1 :].ctypes.data, self._workspace, BLAS_WORKSPACE, self._stream)
        return partial(cublasLt.matmul, self._lt_handle, *operands, *extra)

    def _query_heuristics(self, gemm: Gemm) -> _Heuristics:
        descriptor = cublasLt.matmul_desc_create(COMPUTE_32F, FLOAT_32)
        describe = partial(_set, cublasLt.matmul_desc_set_attribute, descriptor)
        describe(cublasLt.MatmulDescAttribute.TRANSA, np.int32(gemm.transpose_a))
        describe(cublasLt.MatmulDescAttribute.TRANSB, np.int32(gemm.transpose_b))
        shapes = (
            (gemm.k, gemm.m) if gemm.transpose_a else (gemm.m, gemm.k),
            (gemm.n, gemm.k) if gemm.transpose_b else (gemm.k, gemm.n),
            (gemm.m, gemm.n),
        )
        layouts = tuple(
            cublasLt.matrix_layout_create(x.type, *shape, x.leading)
            for x, shape in zip((gemm.a, gemm.b, gemm.c), shapes, strict=True)
        )
        preference, keys = cublasLt.matmul_preference_create(), cublasLt.MatmulPreferenceAttribute
        prefer = partial(_set, cublasLt.matmul_preference_set_attribute, preference)
        prefer(keys.MAX_WORKSPACE_BYTES, np.uint64(BLAS_WORKSPACE))
        # Any other scheme would round partial sums to 16 bits.
        prefer(keys.REDUCTION_SCHEME_MASK, np.uint32(cublasLt.ReductionScheme.COMPUTE_TYPE))
        for letter, x in zip("ABCD", (gemm.a, gemm.b, gemm.c, gemm.c), strict=True):
            prefer(keys[f"MIN_ALIGNMENT_{letter}_BYTES"], np.uint32(np.gcd(x.address, ALIGNED)))
        found = np.zeros(MAX_ALGORITHMS, cublasLt.matmul_heuristic_result_dtype)
        count = np.zeros(1, np.int32)
        query = (descriptor, *layouts, layouts[2], preference, MAX_ALGORITHMS)
        try:
            cublasLt.matmul_algo_get_heuristic(
                self._lt_handle, *query, found.ctypes.data, count.ctypes.data
            )
        except cublasLt.cuBLASLtError:  # no algorithm supports these operands
            count[0] = 0
        cublasLt.matmul_preference_destroy(preference)
        results = found[: count[0]]  # an entry's other fields hold only if its state is success
        return _Heuristics(descriptor, layouts, results[results["state"] == SUCCESS])
