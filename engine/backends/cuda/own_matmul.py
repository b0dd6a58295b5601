"""Launches of our own plain matmul kernel, which replaces cuBLAS when that is disabled."""

from collections.abc import Iterable
from typing import Any

from engine.backends.cuda.launches import (
    FROM_BLAS_TYPES,
    Alternatives,
    Gemm,
    KernelLaunch,
    Matrix,
    Work,
    arguments,
    kernel_file,
    program,
    words,
)

TILE = 16


def without_cublas(work: Iterable[Work]) -> list[Work]:
    def replaced(item: Work) -> Work:
        if isinstance(item, Alternatives):
            return item._replace(candidates=list(map(without_cublas, item.candidates)))
        return _launch(item) if isinstance(item, Gemm) else item

    return list(map(replaced, work))


def _launch(gemm: Gemm) -> KernelLaunch:
    transpose_a, transpose_b, m, n, k, a, b, c, *_ = gemm
    matrices = _strided(a, m, k, transpose_a), _strided(b, k, n, transpose_b), _strided(c, m, n)
    source = program(kernel_file("matmul.cu"), 1, FROM_BLAS_TYPES[a.type])
    name = "matmul" if c.type == a.type else "matmul_to_float"
    values = (*matrices, *arguments(float(gemm.scale), gemm.accumulate))
    return KernelLaunch(source, name, -(-m // TILE) * -(-n // TILE), TILE * TILE, values)


def _strided(matrix: Matrix, rows: int, columns: int, transposed: bool = False) -> Any:
    steps = (matrix.leading, 1) if transposed else (1, matrix.leading)
    return words([matrix.address, rows, columns, *steps])
