"""Matrix products by cuBLAS's own choice of kernel, or by one of those that cuBLASLt proposes."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from nvmath.bindings import cublas, cublasLt

from engine.backends.cuda.launches import ALIGNED, BLAS_WORKSPACE, Gemm

COMPUTE_32F, FLOAT_32, DEFAULT_ALGORITHM, SUCCESS = 68, 0, -1, 0  # cuBLAS's constants
PROPOSALS = 8


class _Proposals(NamedTuple):
    description: int
    layouts: tuple[int, ...]  # of a, b and c
    found: Any  # each entry starts with its algorithm, so it has that one's address


@cache
def _number(value: float) -> Any:
    """Kept for good, as calls point at it."""
    return np.array([value], np.float32)


def _set(setter: Callable[..., None], target: int, attribute: int, value: Any) -> None:
    stored = np.array([value])
    setter(target, attribute, stored.ctypes.data, stored.nbytes)


class Blas:
    """CuPy refuses its own cuBLAS calls during capture. These, with a fixed workspace, capture."""

    def __init__(self, stream: int, workspace: int):
        self._stream, self._workspace = stream, workspace
        self._handle, self._light_handle = cublas.create(), cublasLt.create()
        cublas.set_stream(self._handle, stream)
        cublas.set_workspace(self._handle, workspace, BLAS_WORKSPACE)
        cublas.set_math_mode(self._handle, cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION)
        self._proposals = cache(self._ask)
        self.version = int(cublasLt.get_version())

    def algorithms(self, gemm: Gemm) -> int:
        return 1 + len(self._proposals(gemm.form).found)

    def prepare(self, gemm: Gemm) -> Callable[[], None]:
        transpose_a, transpose_b, m, n, k, a, b, c, accumulate, scale, algorithm = gemm
        alpha, beta = (_number(float(x)).ctypes.data for x in (scale, accumulate))
        if not algorithm or algorithm >= self.algorithms(gemm):
            product = (int(transpose_a), int(transpose_b), m, n, k, alpha, *a, *b, beta, *c)
            return partial(cublas.gemm_ex, self._handle, *product, COMPUTE_32F, DEFAULT_ALGORITHM)
        description, layouts, found = self._proposals(gemm.form)
        left, right, total = ((x.address, y) for x, y in zip((a, b, c), layouts, strict=True))
        operands = (description, alpha, *left, *right, beta, *total, *total)
        means = (found[algorithm - 1 :].ctypes.data, self._workspace, BLAS_WORKSPACE, self._stream)
        return partial(cublasLt.matmul, self._light_handle, *operands, *means)

    def _ask(self, form: Gemm) -> _Proposals:
        description = cublasLt.matmul_desc_create(COMPUTE_32F, FLOAT_32)
        describe = partial(_set, cublasLt.matmul_desc_set_attribute, description)
        describe(cublasLt.MatmulDescAttribute.TRANSA, np.int32(form.transpose_a))
        describe(cublasLt.MatmulDescAttribute.TRANSB, np.int32(form.transpose_b))
        shapes = (
            (form.k, form.m) if form.transpose_a else (form.m, form.k),
            (form.n, form.k) if form.transpose_b else (form.k, form.n),
            (form.m, form.n),
        )
        layouts = tuple(
            cublasLt.matrix_layout_create(x.type, *shape, x.leading)
            for x, shape in zip((form.a, form.b, form.c), shapes, strict=True)
        )
        wishes, keys = cublasLt.matmul_preference_create(), cublasLt.MatmulPreferenceAttribute
        wish = partial(_set, cublasLt.matmul_preference_set_attribute, wishes)
        wish(keys.MAX_WORKSPACE_BYTES, np.uint64(BLAS_WORKSPACE))
        # Any other scheme would round partial sums to 16 bits.
        wish(keys.REDUCTION_SCHEME_MASK, np.uint32(cublasLt.ReductionScheme.COMPUTE_TYPE))
        for letter, x in zip("ABCD", (form.a, form.b, form.c, form.c), strict=True):
            wish(keys[f"MIN_ALIGNMENT_{letter}_BYTES"], np.uint32(np.gcd(x.address, ALIGNED)))
        found = np.zeros(PROPOSALS, cublasLt.matmul_heuristic_result_dtype)
        count = np.zeros(1, np.int32)
        question = (description, *layouts, layouts[2], wishes, PROPOSALS)
        try:
            cublasLt.matmul_algo_get_heuristic(
                self._light_handle, *question, found.ctypes.data, count.ctypes.data
            )
        except cublasLt.cuBLASLtError:  # it has none for such operands
            count[0] = 0
        cublasLt.matmul_preference_destroy(wishes)
        proposed = found[: count[0]]  # an entry's other fields hold only if its state is success
        return _Proposals(description, layouts, proposed[proposed["state"] == SUCCESS])
