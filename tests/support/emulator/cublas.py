"""cuBLAS's general matrix product, played by NumPy, with the constraints of its manual."""

import numpy as np

from engine.graph.dtypes import bfloat16, float16, float32
from tests.support.emulator.memory import at

TYPES = {0: float32, 2: float16, 14: bfloat16}


def run_gemm(card, gemm):
    def matrix(operand, rows, columns, transposed=False):
        address, dtype, leading = operand
        assert max(1, columns if transposed else rows) <= leading < 2**31
        strides = (leading, 1) if transposed else (1, leading)
        return at(address, TYPES[dtype], (rows, columns), strides)

    assert all(0 <= size < 2**31 for size in (gemm.m, gemm.n, gemm.k))
    a = matrix(gemm.a, gemm.m, gemm.k, gemm.transpose_a)
    b = matrix(gemm.b, gemm.k, gemm.n, gemm.transpose_b)
    c = matrix(gemm.c, gemm.m, gemm.n)
    assert a.dtype == b.dtype
    assert c.dtype in (a.dtype, float32)
    assert card.capability >= 80 or a.dtype != bfloat16
    assert not any(np.shares_memory(c, x) for x in (a, b)), "the output may not overlap a factor"
    product = np.float32(gemm.scale) * (a.astype(float32) @ b.astype(float32))
    c[...] = product + c.astype(float32) if gemm.accumulate else product
