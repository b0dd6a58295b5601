"""Matmul kernels for a few rows, which read a dense weight's rows in place."""

from engine.backends.cpu.compiler import helper, kernel
from engine.backends.cpu.intrinsics import row
from engine.backends.cpu.kernels.scalar import ZERO, Float, dot
from engine.backends.cpu.native import Matrix, Task


@kernel
def gemv(task: Task, a: Matrix, weight: Matrix, c: Matrix, accumulate: int) -> None:
    """Compute c = a weight' by dot products. A work item is a column."""
    for column in range(task.start, task.stop):
        for r in range(a.rows):
            value = dot(row(a, r), row(weight, column), a.columns)
            row(c, r)[column] = row(c, r)[column] + value if accumulate else value


@helper
def store(
    c: Matrix, r: int, column: int, values: tuple[Float, Float, Float], accumulate: int
) -> None:
    for i in range(min(3, c.columns - column) if r < c.rows else 0):
        target, value = row(c, r), values[0] if i == 0 else values[1] if i == 1 else values[2]
        target[column + i] = target[column + i] + value if accumulate else value


@kernel
def small_matmul(task: Task, a: Matrix, weight: Matrix, c: Matrix, accumulate: int) -> None:
    """Compute c = a weight' in 4 x 3 tiles: twelve sums and four operands fill AVX2's registers.

    A work item is three columns. Past an edge, the last row is read again and not stored.
    """
    for column in range(3 * task.start, 3 * task.stop, 3):
        u, v = row(weight, column), row(weight, min(column + 1, c.columns - 1))
        w = row(weight, min(column + 2, c.columns - 1))
        for r in range(0, a.rows, 4):
            p, q = row(a, r), row(a, min(r + 1, a.rows - 1))
            s, t = row(a, min(r + 2, a.rows - 1)), row(a, min(r + 3, a.rows - 1))
            pu = pv = pw = qu = qv = qw = su = sv = sw = tu = tv = tw = ZERO
            for i in range(a.columns):
                pu, pv, pw = pu + p[i] * u[i], pv + p[i] * v[i], pw + p[i] * w[i]
                qu, qv, qw = qu + q[i] * u[i], qv + q[i] * v[i], qw + q[i] * w[i]
                su, sv, sw = su + s[i] * u[i], sv + s[i] * v[i], sw + s[i] * w[i]
                tu, tv, tw = tu + t[i] * u[i], tv + t[i] * v[i], tw + t[i] * w[i]
            store(c, r, column, (pu, pv, pw), accumulate)
            store(c, r + 1, column, (qu, qv, qw), accumulate)
            store(c, r + 2, column, (su, sv, sw), accumulate)
            store(c, r + 3, column, (tu, tv, tw), accumulate)
