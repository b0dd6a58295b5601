"""Attention kernels. A work item is one head of one sequence, a block of queries at a time.

Only that block's scores are materialized, in the worker's scratch, and only from the sliding
window's edge to the causal diagonal or, in bidirectional attention, to the window's other edge.
"""

import math

import numpy as np

from engine.backends.cpu.attention import QUERY_BLOCK
from engine.backends.cpu.compiler import helper, kernel
from engine.backends.cpu.intrinsics import Pointer, fmax, int32_at, row
from engine.backends.cpu.kernels.scalar import (
    INFINITY,
    ONE,
    ZERO,
    Float,
    block,
    choose,
    clear,
    dot,
    exp,
    exponentiate,
    multiply,
    noise,
    scale,
    softcap,
    softcap_grad,
)
from engine.backends.cpu.native import Matrix, Task
from engine.ops.elementwise import NOISE_RANGE
from engine.ops.packed import PANEL


@helper
def seq_range(seq_offsets: Matrix, sequence: int) -> tuple[int, int, int, int]:
    fields = int32_at(seq_offsets.address, sequence * seq_offsets.stride)
    return fields[0] + 0, fields[1] + 0, fields[2] + 0, fields[3] + 0  # + 0 widens to int64


@helper
def padded(keys: int) -> int:
    """Return the length of the loops over a row of scores, which leaves no scalar remainder."""
    return (keys + PANEL - 1) // PANEL * PANEL


@helper
def worker_scores(scratch: Matrix, worker: int, rows: int, keys: int) -> Matrix:
    stride = padded(keys) + 16  # not a power of two, at which rows would share sets of the cache
    return Matrix(scratch.address + 4 * worker * scratch.stride, stride, rows, keys)


@helper
def seen_keys(own: int, count: int, keys: int, window: int, lookahead: int) -> tuple[int, int]:
    """Return the range of keys that `count` queries see, the first of which has the key `own`."""
    return max(own + 1 - window, 0), min(own + count + lookahead, keys)


@helper
def dropout_seed(seq_offsets: Matrix, sequence: int, site: int, head: int) -> int:
    key = int32_at(seq_offsets.address, sequence * seq_offsets.stride)[seq_offsets.columns - 1]
    return int(noise(key, site, head))


@helper
def drop_out(x: Pointer, length: int, seed: int, query: int, first_key: int, below: int) -> None:
    """Apply dropout to a query's values for the keys from `first_key` on."""
    if below:
        factor, limit = np.float32(NOISE_RANGE / (NOISE_RANGE - below)), np.uint32(below)
        for i in range(length):
            is_dropped = np.uint32(noise(seed, query, first_key + i)) < limit
            x[i] = choose(is_dropped, ZERO, x[i] * factor)


@helper
def mask(scores: Pointer, length: int, first: int, stop: int, factor: Float, cap: Float) -> Float:
    """Scale and soft-cap a query's scores, set those outside its range of keys to minus infinity,
    and return the largest."""
    if cap:
        scale(scores, stop, factor)
        softcap(scores, stop, cap)
    factor, top = ONE if cap else factor, -INFINITY
    start, end = np.int32(first), np.int32(stop)
    for i in range(length):
        is_seen = (start <= np.int32(i)) & (np.int32(i) < end)
        scores[i] = score = choose(is_seen, scores[i] * factor, -INFINITY)
        top = fmax(top, score)
    return top


@kernel
def forward(
    task: Task,
    by_transposed: int,
    plain: int,
    q: Matrix,
    k: Matrix,
    v: Matrix,
    seq_offsets: Matrix,
    output: Matrix,
    logsumexp: Matrix,
    scratch: Matrix,
    factor: float,
    window: int,
    lookahead: int,
    cap: float,
    dropped_below: int,
    site: int,
) -> None:
    heads = logsumexp.columns
    size, head, group = q.columns // heads, task.start % heads, q.columns // k.columns
    left, kv_left = head * size, head // group * size
    first_query, queries, first_key, keys = seq_range(seq_offsets, task.start // heads)
    seed = dropout_seed(seq_offsets, task.start // heads, site, head)
    # In decoding, the heads that share keys are the rows of one block, which the first computes.
    is_decoding = queries == 1 and group <= QUERY_BLOCK and not dropped_below
    for done in range(0, 0 if is_decoding and head % group else queries, QUERY_BLOCK):
        top, count = first_query + done, min(QUERY_BLOCK, queries - done)
        own = keys - queries + done
        skipped, end = seen_keys(own, count, keys, window, lookahead)
        attended = end - skipped
        q_part, o_part = block(q, top, count, left, size), block(output, top, count, left, size)
        if is_decoding:
            q_part, o_part = (
                Matrix(q_part.address, size, group, size),
                Matrix(o_part.address, size, group, size),
            )
        scores, length = (
            worker_scores(scratch, task.worker, q_part.rows, attended),
            padded(attended),
        )
        k_part = block(k, first_key + skipped, attended, kv_left, size)
        v_part = block(v, first_key + skipped, attended, kv_left, size)
        multiply(by_transposed, q_part, k_part, scores, False)
        for r in range(scores.rows):
            values, (query, member) = row(scores, r), (0, r) if is_decoding else (r, 0)
            start, stop = seen_keys(own + query, 1, keys, window, lookahead)
            row_max = mask(values, length, start - skipped, stop - skipped, factor, cap)
            total = exponentiate(values, length, row_max)
            scale(values, length, ONE / total)
            drop_out(values, length, seed, own + query, skipped, dropped_below)
            row(logsumexp, top + query)[head + member] = row_max + math.log(total)
        multiply(plain, scores, v_part, o_part, False)


@kernel
def backward(
    task: Task,
    by_transposed: int,
    plain: int,
    of_transposed: int,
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
    lookahead: int,
    cap: float,
    dropped_below: int,
    site: int,
) -> None:
    """Compute dq, dk and dv. The last two are per query head, so a group's heads never race."""
    heads = logsumexp.columns
    size, head, group = q.columns // heads, task.start % heads, q.columns // k.columns
    left, kv_left = head * size, head // group * size
    first_query, queries, first_key, keys = seq_range(seq_offsets, task.start // heads)
    seed = dropout_seed(seq_offsets, task.start // heads, site, head)
    for r in range(first_key, first_key + keys):
        clear(row(dk, r), left, left + size)
        clear(row(dv, r), left, left + size)
    for done in range(0, queries, QUERY_BLOCK):
        top, rows = first_query + done, min(QUERY_BLOCK, queries - done)
        own = keys - queries + done
        skipped, end = seen_keys(own, rows, keys, window, lookahead)
        attended = end - skipped
        weights, length = (
            worker_scores(weights_scratch, task.worker, rows, attended),
            padded(attended),
        )
        dscores = worker_scores(dscores_scratch, task.worker, rows, attended)
        q_part, grad_part = block(q, top, rows, left, size), block(grad, top, rows, left, size)
        k_part = block(k, first_key + skipped, attended, kv_left, size)
        v_part = block(v, first_key + skipped, attended, kv_left, size)
        multiply(by_transposed, q_part, k_part, weights, False)
        multiply(by_transposed, grad_part, v_part, dscores, False)
        for r in range(rows):
            weight, dscore = row(weights, r), row(dscores, r)
            start, stop = seen_keys(own + r, 1, keys, window, lookahead)
            mask(weight, length, start - skipped, stop - skipped, factor, cap)
            drop_out(dscore, length, seed, own + r, skipped, dropped_below)
            delta = dot(row(grad_part, r), row(block(output, top, rows, left, size), r), size)
            shift = row(logsumexp, top + r)[head]
            for i in range(length):
                score = weight[i]
                weight[i] = probability = exp(score - shift)
                slope = softcap_grad(dscore[i] - delta, score, cap) * probability * factor
                dscore[i] = choose(score == -INFINITY, ZERO, slope)
            drop_out(weight, length, seed, own + r, skipped, dropped_below)
        multiply(plain, dscores, k_part, block(dq, top, rows, left, size), False)
        multiply(
            of_transposed,
            dscores,
            q_part,
            block(dk, first_key + skipped, attended, left, size),
            True,
        )
        multiply(
            of_transposed,
            weights,
            grad_part,
            block(dv, first_key + skipped, attended, left, size),
            True,
        )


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
