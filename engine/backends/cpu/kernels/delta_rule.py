"""Kernels of the gated delta rule, in matmuls. A work item is one key head of one tree of chunks.

A chunk starts from the state S. Let D[i, j] be the decay from token j to token i, for j <= i; a[i]
the decay from S to token i; and e = D[-1]. With products by a vector taken row by row:

    errors[i] = v[i] - a[i] S' k[i] - sum over j < i of (D * K K')[i, j] updates[j]
    updates = beta * errors
    output = a * (Q S) + (D * Q K') updates
    next state = a[-1] S + K' (e * updates)

Only the errors are found a token at a time, by forward substitution.
"""

from typing import NamedTuple

import numpy as np

from engine.backends.cpu.compiler import helper, kernel, subroutine
from engine.backends.cpu.intrinsics import Pointer, row
from engine.backends.cpu.kernels.scalar import (
    ONE,
    ZERO,
    Float,
    block,
    choose,
    chunk_at,
    clear,
    dot,
    exp,
    multiply,
)
from engine.backends.cpu.native import Matrix, Task
from engine.backends.cpu.recurrences import TEMPORARIES
from engine.ops.recurrence import CHUNK_SIZE

NEGLIGIBLE = np.float32(1e-15)  # a smaller decay is taken as 0, since denormal products are slow
# A worker's temporaries. VECTORS has the rows a, beta, and two sums for the gradient of g.
VECTORS, DECAYS, KK, QK, ERRORS, UPDATES, SCALED, DERRORS, DKK, DQK, BY_KEY = range(TEMPORARIES)


class Gemms(NamedTuple):
    """The addresses of the functions for a b, for a b' and for a' b."""

    nn: int
    nt: int
    tn: int


class Head(NamedTuple):
    """One value head's part of one chunk. A state that is zero or is not kept has the address 0."""

    gates: Matrix  # g is its first column, and beta is `columns` further on
    q: Matrix
    k: Matrix
    v: Matrix
    before: Matrix
    after: Matrix


@helper
def state_at(states: Matrix, number: int, column: int, key_dim: int, value_dim: int) -> Matrix:
    """Return the state that is the `column`-th of a row of states."""
    address = block(states, number, 1, column * key_dim * value_dim, 0).address
    return Matrix(address if number >= 0 else 0, value_dim, key_dim, value_dim)


@helper
def head_of(
    whole: Head, chunks: Matrix, number: int, head: int, key_dim: int, state_column: int
) -> Head:
    """Return a head's part of a chunk, given the whole operands."""
    first, tokens, source, target, _ = chunk_at(chunks, number)
    heads = whole.gates.columns // 2
    value_dim, left = whole.v.columns // heads, head * whole.k.columns // key_dim // heads * key_dim
    return Head(
        block(whole.gates, first, tokens, head, heads),
        block(whole.q, first, tokens, left, key_dim),
        block(whole.k, first, tokens, left, key_dim),
        block(whole.v, first, tokens, head * value_dim, value_dim),
        state_at(whole.before, source, state_column, key_dim, value_dim),
        state_at(whole.after, target, state_column, key_dim, value_dim),
    )


@helper
def temporary(scratch: Matrix, number: int, like: Matrix) -> Matrix:
    return block(scratch, number * CHUNK_SIZE, like.rows, 0, like.columns)


@helper
def square(scratch: Matrix, number: int, tokens: int) -> Matrix:
    return block(scratch, number * CHUNK_SIZE, tokens, 0, tokens)


@helper
def flushed(decay: Float) -> Float:
    return choose(decay < NEGLIGIBLE, ZERO, decay)


@subroutine
def assign(target: Pointer, factor: Float, x: Pointer, length: int) -> None:
    for i in range(length):
        target[i] = factor * x[i]


@subroutine
def add(total: Pointer, factor: Float, x: Pointer, length: int) -> None:
    for i in range(length):
        total[i] += factor * x[i]


@subroutine
def scale_rows(target: Matrix, factors: Pointer, sign: Float, x: Matrix) -> None:
    for i in range(x.rows):
        assign(row(target, i), sign * factors[i], row(x, i), x.columns)


@subroutine
def decayed_products(nt: int, a: Matrix, b: Matrix, decays: Matrix, products: Matrix) -> None:
    """Compute D * (a b'), which is lower triangular."""
    multiply(nt, a, b, products, False)
    for i in range(a.rows):
        values, factors = row(products, i), row(decays, i)
        for j in range(i + 1):
            values[j] *= factors[j]
        clear(values, i + 1, a.rows)


@subroutine
def find_updates(gemms: Gemms, x: Head, scratch: Matrix) -> None:
    """Fill the temporaries a, beta, DECAYS, KK, ERRORS and UPDATES."""
    tokens, width = x.v.rows, x.v.columns
    from_start, beta = row(scratch, 0), row(scratch, 1)
    decays, kk = square(scratch, DECAYS, tokens), square(scratch, KK, tokens)
    for i in range(tokens):
        gates, factors = row(x.gates, i), row(decays, i)
        decay, beta[i] = flushed(exp(gates[0])), gates[x.gates.columns]
        from_start[i], factors[i] = flushed(decay * from_start[i - 1]) if i else decay, ONE
        for j in range(i):
            factors[j] = flushed(decay * row(decays, i - 1)[j])
    decayed_products(gemms.nt, x.k, x.k, decays, kk)
    errors, updates = temporary(scratch, ERRORS, x.v), temporary(scratch, UPDATES, x.v)
    if x.before.address:
        multiply(gemms.nn, x.k, x.before, updates, False)
    for i in range(tokens):
        assign(row(errors, i), ONE, row(x.v, i), width)
        if x.before.address:
            add(row(errors, i), -from_start[i], row(updates, i), width)
        for j in range(i):
            add(row(errors, i), -row(kk, i)[j], row(updates, j), width)
        assign(row(updates, i), beta[i], row(errors, i), width)


@subroutine
def advance_state(gemms: Gemms, x: Head, scratch: Matrix) -> None:
    """Write the state after the chunk, which may be in the place of the one before it."""
    tokens, scaled = x.v.rows, temporary(scratch, SCALED, x.v)
    to_end = row(square(scratch, DECAYS, tokens), tokens - 1)
    scale_rows(scaled, to_end, ONE, temporary(scratch, UPDATES, x.v))
    if x.before.address:
        size = x.before.rows * x.before.columns
        assign(row(x.after, 0), row(scratch, 0)[tokens - 1], row(x.before, 0), size)
    multiply(gemms.tn, x.k, scaled, x.after, x.before.address != 0)


@subroutine
def write_output(gemms: Gemms, x: Head, scratch: Matrix, output: Matrix) -> None:
    qk = square(scratch, QK, x.v.rows)
    decayed_products(gemms.nt, x.q, x.k, square(scratch, DECAYS, x.v.rows), qk)
    if x.before.address:
        multiply(gemms.nn, x.q, x.before, output, False)
        scale_rows(output, row(scratch, 0), ONE, output)
    multiply(gemms.nn, qk, temporary(scratch, UPDATES, x.v), output, x.before.address != 0)


@kernel
def forward(
    task: Task,
    nn: int,
    nt: int,
    tn: int,
    states: Matrix,
    chunks: Matrix,
    gates: Matrix,
    q: Matrix,
    k: Matrix,
    v: Matrix,
    output: Matrix,
    temporaries: Matrix,
    key_dim: int,
) -> None:
    gemms, key_heads = Gemms(nn, nt, tn), k.columns // key_dim
    root, group = task.start // key_heads, gates.columns // 2 // key_heads
    scratch = block(temporaries, task.worker * TEMPORARIES * CHUNK_SIZE, 0, 0, 0)
    inputs, outputs = Head(gates, q, k, v, states, states), Head(gates, q, k, output, q, q)
    for head in range(task.start % key_heads * group, (task.start % key_heads + 1) * group):
        for number in range(root, root + chunk_at(chunks, root).tree_size):
            x = head_of(inputs, chunks, number, head, key_dim, head)
            find_updates(gemms, x, scratch)
            write_output(gemms, x, scratch, head_of(outputs, chunks, number, head, key_dim, 0).v)
            if x.after.address:
                advance_state(gemms, x, scratch)


@subroutine
def value_gradients(gemms: Gemms, x: Head, d: Head, grad: Matrix, scratch: Matrix) -> None:
    """Write the gradients of v, which is that of the errors, and of beta. Fill QK too."""
    tokens, width = x.v.rows, x.v.columns
    decays, qk = square(scratch, DECAYS, tokens), square(scratch, QK, tokens)
    errors, dupdates = temporary(scratch, ERRORS, x.v), temporary(scratch, DERRORS, x.v)
    decayed_products(gemms.nt, x.q, x.k, decays, qk)
    if d.after.address:
        multiply(gemms.nn, x.k, d.after, dupdates, False)
        scale_rows(dupdates, row(decays, tokens - 1), ONE, dupdates)
    multiply(gemms.tn, qk, grad, dupdates, d.after.address != 0)
    for j in range(tokens - 1, -1, -1):
        total = row(dupdates, j)
        for i in range(j + 1, tokens):
            add(total, -row(square(scratch, KK, tokens), i)[j], row(dupdates, i), width)
        row(d.gates, j)[d.gates.columns] = dot(total, row(errors, j), width)
        assign(total, row(scratch, 1)[j], total, width)
        assign(row(d.v, j), ONE, total, width)


@subroutine
def add_through_state(
    nt: int, scaled: Matrix, state: Matrix, x: Matrix, dx: Matrix, scratch: Matrix, sums: Pointer
) -> None:
    """Add scaled state' to the gradient of the queries or keys `x`, and its dots with x to sums."""
    part = temporary(scratch, BY_KEY, x)
    multiply(nt, scaled, state, part, False)
    for i in range(x.rows):
        add(row(dx, i), ONE, row(part, i), x.columns)
        sums[i] += dot(row(part, i), row(x, i), x.columns)


@subroutine
def state_gradients(gemms: Gemms, x: Head, d: Head, grad: Matrix, scratch: Matrix) -> Float:
    """Add what flows through the two states to the gradients of q, of k and of the first state.

    The gradients of log a and of log e are left in VECTORS. Return that of the log of the decay
    from one state to the other.
    """
    tokens, scaled, across = x.v.rows, temporary(scratch, SCALED, x.v), ZERO
    from_start, dstart, dend = row(scratch, 0), row(scratch, 2), row(scratch, 3)
    clear(dstart, 0, tokens)
    clear(dend, 0, tokens)
    if x.before.address:
        scale_rows(scaled, from_start, ONE, grad)
        add_through_state(gemms.nt, scaled, x.before, x.q, d.q, scratch, dstart)
        multiply(gemms.tn, x.q, scaled, d.before, True)
        scale_rows(scaled, from_start, -ONE, temporary(scratch, DERRORS, x.v))
        add_through_state(gemms.nt, scaled, x.before, x.k, d.k, scratch, dstart)
        multiply(gemms.tn, x.k, scaled, d.before, True)
    if d.after.address:
        to_end = row(square(scratch, DECAYS, tokens), tokens - 1)
        scale_rows(scaled, to_end, ONE, temporary(scratch, UPDATES, x.v))
        add_through_state(gemms.nt, scaled, d.after, x.k, d.k, scratch, dend)
    if x.before.address and d.after.address:
        size, decay = x.before.rows * x.before.columns, from_start[tokens - 1]
        add(row(d.before, 0), decay, row(d.after, 0), size)
        across = decay * dot(row(x.before, 0), row(d.after, 0), size)
    return across


@subroutine
def chunk_gradients(gemms: Gemms, x: Head, d: Head, grad: Matrix, scratch: Matrix) -> None:
    """Write a chunk's gradients of v and the gates, and add to those of q, k and its first state.

    Token t's g is in every decay that spans t. Summing just those terms, rather than taking a
    difference of running sums, keeps its gradient exact where the decay is strong.
    """
    find_updates(gemms, x, scratch)
    value_gradients(gemms, x, d, grad, scratch)
    later = state_gradients(gemms, x, d, grad, scratch)
    tokens, updates, earlier = x.v.rows, temporary(scratch, UPDATES, x.v), row(scratch, 3)
    dqk, dkk = square(scratch, DQK, tokens), square(scratch, DKK, tokens)
    multiply(gemms.nt, grad, updates, dqk, False)
    multiply(gemms.nt, temporary(scratch, DERRORS, x.v), updates, dkk, False)
    for t in range(tokens - 1, -1, -1):
        qk, kk = row(square(scratch, QK, tokens), t), row(square(scratch, KK, tokens), t)
        decays, by_query, by_key = row(square(scratch, DECAYS, tokens), t), row(dqk, t), row(dkk, t)
        total = later = later + row(scratch, 2)[t]
        for j in range(t):
            earlier[j] += by_query[j] * qk[j] - by_key[j] * kk[j]
            total += earlier[j]
            by_query[j], by_key[j] = by_query[j] * decays[j], -by_key[j] * decays[j]
        row(d.gates, t)[0], by_key[t] = total, ZERO
        for i in range(t + 1, tokens):  # K K' is symmetric, and so its gradient is made so
            by_query[i], by_key[i] = ZERO, row(dkk, i)[t]
    multiply(gemms.nn, dqk, x.k, d.q, True)
    multiply(gemms.tn, dqk, x.q, d.k, True)
    multiply(gemms.nn, dkk, x.k, d.k, True)


@kernel
def backward(
    task: Task,
    nn: int,
    nt: int,
    tn: int,
    dstates: Matrix,
    chunks: Matrix,
    gates: Matrix,
    q: Matrix,
    k: Matrix,
    v: Matrix,
    grad: Matrix,
    dgates: Matrix,
    dq: Matrix,
    dk: Matrix,
    dv: Matrix,
    temporaries: Matrix,
    states: Matrix,
    key_dim: int,
) -> None:
    gemms, key_heads = Gemms(nn, nt, tn), k.columns // key_dim
    root, group = task.start // key_heads, gates.columns // 2 // key_heads
    scratch = block(temporaries, task.worker * TEMPORARIES * CHUNK_SIZE, 0, 0, 0)
    inputs, grads = Head(gates, q, k, v, states, states), Head(gates, q, k, grad, q, q)
    results = Head(dgates, dq, dk, dv, dstates, dstates)
    end = root + chunk_at(chunks, root).tree_size
    for head in range(task.start % key_heads * group, (task.start % key_heads + 1) * group):
        for number in range(root, end):
            x = head_of(inputs, chunks, number, head, key_dim, task.worker)
            if x.after.address:
                find_updates(gemms, x, scratch)
                advance_state(gemms, x, scratch)
        for number in range(end - 1, root - 1, -1):
            x = head_of(inputs, chunks, number, head, key_dim, task.worker)
            d = head_of(results, chunks, number, head, key_dim, head)
            for t in range(0 if head % group else d.q.rows):
                clear(row(d.q, t), 0, key_dim)
                clear(row(d.k, t), 0, key_dim)
            doutput = head_of(grads, chunks, number, head, key_dim, 0).v
            chunk_gradients(gemms, x, d, doutput, scratch)
