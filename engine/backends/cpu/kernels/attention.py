"""Attention. An item is one head of one sequence, taken a block of queries at a time.

Only that block's scores exist, in the worker's scratch, and only from the window's edge to the
causal diagonal.
"""

import math

from engine.backends.cpu.blas import AS_STORED, TRANSPOSED
from engine.backends.cpu.compiler import helper, kernel
from engine.backends.cpu.intrinsics import Pointer, float32_at, int32_at, row
from engine.backends.cpu.kernels.matmul import block, gemm
from engine.backends.cpu.kernels.scalar import (
    ONE,
    ZERO,
    Float,
    clear,
    dot,
    exponentiate,
    maximum,
    scale,
    soft_cap,
    through_cap,
)
from engine.backends.cpu.native import Matrix, Task
from engine.backends.cpu.products import QUERY_BLOCK


@helper
def span(spans: Matrix, sequence: int) -> tuple[int, int, int, int]:
    fields = int32_at(spans.address, sequence * spans.stride)
    return fields[0] + 0, fields[1] + 0, fields[2] + 0, fields[3] + 0  # + 0 widens to int64


@helper
def scores_in(scratch: Matrix, worker: int, rows: int, columns: int) -> Matrix:
    return Matrix(scratch.address + 4 * worker * scratch.stride, columns, rows, columns)


@helper
def visible_part(scores: Matrix, r: int, window: int, cap: Float) -> tuple[Pointer, int, int]:
    """Caps the scores that query `r` sees, and clears the rest. Also gives start and count."""
    stop = scores.columns - scores.rows + r + 1
    start = max(stop - window, 0)
    clear(row(scores, r), 0, start)
    clear(row(scores, r), stop, scores.columns)
    values = float32_at(scores.address, r * scores.stride + start)
    soft_cap(values, stop - start, cap)
    return values, start, stop - start


@kernel
def forward(
    task: Task,
    sgemm: int,
    q: Matrix,
    k: Matrix,
    v: Matrix,
    spans: Matrix,
    output: Matrix,
    logsumexp: Matrix,
    scratch: Matrix,
    factor: float,
    window: int,
    cap: float,
) -> None:
    heads = logsumexp.columns
    size, head = q.columns // heads, task.start % heads
    left, kv_left = head * size, head // (q.columns // k.columns) * size
    first_query, queries, first_key, keys = span(spans, task.start // heads)
    for done in range(0, queries, QUERY_BLOCK):
        top, rows = first_query + done, min(QUERY_BLOCK, queries - done)
        passed = max(keys - queries + done + 1 - window, 0)  # by the block's first query
        seen = keys - queries + done + rows - passed
        scores = scores_in(scratch, task.worker, rows, seen)
        q_part, o_part = block(q, top, rows, left, size), block(output, top, rows, left, size)
        k_part = block(k, first_key + passed, seen, kv_left, size)
        v_part = block(v, first_key + passed, seen, kv_left, size)
        gemm(sgemm, factor, q_part, AS_STORED, k_part, TRANSPOSED, ZERO, scores)
        for r in range(rows):
            values, _, visible = visible_part(scores, r, window, cap)
            highest = maximum(values, visible)
            total = exponentiate(values, visible, highest)
            scale(values, visible, ONE / total)
            row(logsumexp, top + r)[head] = highest + math.log(total)
        gemm(sgemm, ONE, scores, AS_STORED, v_part, AS_STORED, ZERO, o_part)


@kernel
def backward(
    task: Task,
    sgemm: int,
    q: Matrix,
    k: Matrix,
    v: Matrix,
    spans: Matrix,
    output: Matrix,
    logsumexp: Matrix,
    grad: Matrix,
    dq: Matrix,
    dk: Matrix,
    dv: Matrix,
    weights_scratch: Matrix,
    dscores_scratch: Matrix,
    factor: float,
    window: int,
    cap: float,
) -> None:
    """`dk` and `dv` have columns for every query head, so that a group's heads never race."""
    heads = logsumexp.columns
    size, head = q.columns // heads, task.start % heads
    left, kv_left = head * size, head // (q.columns // k.columns) * size
    first_query, queries, first_key, keys = span(spans, task.start // heads)
    for r in range(first_key, first_key + keys):
        clear(row(dk, r), left, left + size)
        clear(row(dv, r), left, left + size)
    for done in range(0, queries, QUERY_BLOCK):
        top, rows = first_query + done, min(QUERY_BLOCK, queries - done)
        passed = max(keys - queries + done + 1 - window, 0)
        seen = keys - queries + done + rows - passed
        weights = scores_in(weights_scratch, task.worker, rows, seen)
        dscores = scores_in(dscores_scratch, task.worker, rows, seen)
        q_part, grad_part = block(q, top, rows, left, size), block(grad, top, rows, left, size)
        k_part = block(k, first_key + passed, seen, kv_left, size)
        v_part = block(v, first_key + passed, seen, kv_left, size)
        gemm(sgemm, factor, q_part, AS_STORED, k_part, TRANSPOSED, ZERO, weights)
        gemm(sgemm, ONE, grad_part, AS_STORED, v_part, TRANSPOSED, ZERO, dscores)
        for r in range(rows):
            scores, start, visible = visible_part(weights, r, window, cap)
            weight, dscore = row(weights, r), row(dscores, r)
            mean = dot(row(grad_part, r), row(block(output, top, rows, left, size), r), size)
            for i in range(start, start + visible):
                dscore[i] = through_cap(dscore[i] - mean, weight[i], cap)
            exponentiate(scores, visible, row(logsumexp, top + r)[head])
            for i in range(seen):
                dscore[i] *= weight[i]
        dq_part = block(dq, top, rows, left, size)
        dk_part = block(dk, first_key + passed, seen, left, size)
        dv_part = block(dv, first_key + passed, seen, left, size)
        gemm(sgemm, factor, dscores, AS_STORED, k_part, AS_STORED, ZERO, dq_part)
        gemm(sgemm, factor, dscores, TRANSPOSED, q_part, AS_STORED, ONE, dk_part)
        gemm(sgemm, ONE, weights, TRANSPOSED, grad_part, AS_STORED, ONE, dv_part)


@kernel
def sum_groups(task: Task, by_head: Matrix, output: Matrix, size: int) -> None:
    """Adds up the heads that share a key head. An item is a row."""
    group = by_head.columns // output.columns
    for r in range(task.start, task.stop):
        source, target = row(by_head, r), row(output, r)
        clear(target, 0, output.columns)
        for head in range(by_head.columns // size):
            left, kv_left = head * size, head // group * size
            for i in range(size):
                target[kv_left + i] += source[left + i]
