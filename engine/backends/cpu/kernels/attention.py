"""Attention kernels. A work item is one head of one sequence, a block of queries at a time.

Only that block's scores are materialized, in the worker's scratch, and only from the sliding
window's edge to the causal diagonal.
"""

import math

from engine.backends.cpu.blas import NO_TRANS, TRANS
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
    softcap,
    softcap_grad,
)
from engine.backends.cpu.matmul import QUERY_BLOCK
from engine.backends.cpu.native import Matrix, Task


@helper
def seq_range(seq_offsets: Matrix, sequence: int) -> tuple[int, int, int, int]:
    fields = int32_at(seq_offsets.address, sequence * seq_offsets.stride)
    return fields[0] + 0, fields[1] + 0, fields[2] + 0, fields[3] + 0  # + 0 widens to int64


@helper
def worker_scores(scratch: Matrix, worker: int, rows: int, columns: int) -> Matrix:
    return Matrix(scratch.address + 4 * worker * scratch.stride, columns, rows, columns)


@helper
def mask_row(scores: Matrix, r: int, window: int, cap: Float) -> tuple[Pointer, int, int]:
    """Zero the masked scores of query `r` and soft-cap the rest; return their pointer and range."""
    stop = scores.columns - scores.rows + r + 1
    start = max(stop - window, 0)
    clear(row(scores, r), 0, start)
    clear(row(scores, r), stop, scores.columns)
    values = float32_at(scores.address, r * scores.stride + start)
    softcap(values, stop - start, cap)
    return values, start, stop - start


@kernel
def forward(
    task: Task,
    sgemm: int,
    q: Matrix,
    k: Matrix,
    v: Matrix,
    seq_offsets: Matrix,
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
    first_query, queries, first_key, keys = seq_range(seq_offsets, task.start // heads)
    for done in range(0, queries, QUERY_BLOCK):
        top, rows = first_query + done, min(QUERY_BLOCK, queries - done)
        skipped = max(keys - queries + done + 1 - window, 0)  # outside the block's window
        attended = keys - queries + done + rows - skipped
        scores = worker_scores(scratch, task.worker, rows, attended)
        q_part, o_part = block(q, top, rows, left, size), block(output, top, rows, left, size)
        k_part = block(k, first_key + skipped, attended, kv_left, size)
        v_part = block(v, first_key + skipped, attended, kv_left, size)
        gemm(sgemm, factor, q_part, NO_TRANS, k_part, TRANS, ZERO, scores)
        for r in range(rows):
            values, _, visible = mask_row(scores, r, window, cap)
            row_max = maximum(values, visible)
            total = exponentiate(values, visible, row_max)
            scale(values, visible, ONE / total)
            row(logsumexp, top + r)[head] = row_max + math.log(total)
        gemm(sgemm, ONE, scores, NO_TRANS, v_part, NO_TRANS, ZERO, o_part)


@kernel
def backward(
    task: Task,
    sgemm: int,
    q: Matrix,
    k: Matrix,
    v: Matrix,
    seq_offsets: Matrix,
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
    """Compute dq, dk and dv. The last two are per query head, so a group's heads never race."""
    heads = logsumexp.columns
    size, head = q.columns // heads, task.start % heads
    left, kv_left = head * size, head // (q.columns // k.columns) * size
    first_query, queries, first_key, keys = seq_range(seq_offsets, task.start // heads)
    for r in range(first_key, first_key + keys):
        clear(row(dk, r), left, left + size)
        clear(row(dv, r), left, left + size)
    for done in range(0, queries, QUERY_BLOCK):
        top, rows = first_query + done, min(QUERY_BLOCK, queries - done)
        skipped = max(keys - queries + done + 1 - window, 0)
        attended = keys - queries + done + rows - skipped
        weights = worker_scores(weights_scratch, task.worker, rows, attended)
        dscores = worker_scores(dscores_scratch, task.worker, rows, attended)
        q_part, grad_part = block(q, top, rows, left, size), block(grad, top, rows, left, size)
        k_part = block(k, first_key + skipped, attended, kv_left, size)
        v_part = block(v, first_key + skipped, attended, kv_left, size)
        gemm(sgemm, factor, q_part, NO_TRANS, k_part, TRANS, ZERO, weights)
        gemm(sgemm, ONE, grad_part, NO_TRANS, v_part, TRANS, ZERO, dscores)
        for r in range(rows):
            scores, start, visible = mask_row(weights, r, window, cap)
            weight, dscore = row(weights, r), row(dscores, r)
            delta = dot(row(grad_part, r), row(block(output, top, rows, left, size), r), size)
            for i in range(start, start + visible):
                dscore[i] = softcap_grad(dscore[i] - delta, weight[i], cap)
            exponentiate(scores, visible, row(logsumexp, top + r)[head])
            for i in range(attended):
                dscore[i] *= weight[i]
        dq_part = block(dq, top, rows, left, size)
        dk_part = block(dk, first_key + skipped, attended, left, size)
        dv_part = block(dv, first_key + skipped, attended, left, size)
        gemm(sgemm, factor, dscores, NO_TRANS, k_part, NO_TRANS, ZERO, dq_part)
        gemm(sgemm, factor, dscores, TRANS, q_part, NO_TRANS, ONE, dk_part)
        gemm(sgemm, ONE, weights, TRANS, grad_part, NO_TRANS, ONE, dv_part)


@kernel
def sum_groups(task: Task, by_head: Matrix, output: Matrix, size: int) -> None:
    """Sum the gradients of the query heads that share a KV head. A work item is a row."""
    group = by_head.columns // output.columns
    for r in range(task.start, task.stop):
        source, target = row(by_head, r), row(output, r)
        clear(target, 0, output.columns)
        for head in range(by_head.columns // size):
            left, kv_left = head * size, head // group * size
            for i in range(size):
                target[kv_left + i] += source[left + i]
