"""Matmul kernels: tiles for the BLAS, and direct loops for inputs with few rows."""

from engine.backends.cpu.blas import ROW_MAJOR, TRANS
from engine.backends.cpu.compiler import helper, kernel
from engine.backends.cpu.intrinsics import call_sgemm, row
from engine.backends.cpu.kernels.scalar import ONE, ZERO, Float, dot
from engine.backends.cpu.matmul import PANEL
from engine.backends.cpu.native import Matrix, Task

Pair = tuple[int, int]


@helper
def block(matrix: Matrix, top: int, rows: int, left: int, columns: int) -> Matrix:
    return Matrix(matrix.address + 4 * (top * matrix.stride + left), matrix.stride, rows, columns)


@helper
def gemm(
    sgemm: int, alpha: Float, a: Matrix, a_op: int, b: Matrix, b_op: int, beta: Float, c: Matrix
) -> None:
    """Compute c = alpha a b + beta c. Operands are given as stored, with CBLAS transpose flags."""
    inner = a.rows if a_op == TRANS else a.columns
    call_sgemm(
        sgemm, ROW_MAJOR, a_op, b_op, c.rows, c.columns, inner,
        alpha, a.address, a.stride, b.address, b.stride, beta, c.address, c.stride,
    )  # fmt: skip


@helper
def tile(c: Matrix, number: int, height: int, width: int) -> tuple[int, int, int, int]:
    """Return the top, left, rows and columns of a tile of `c`. Edge tiles may be smaller."""
    across = (c.columns + width - 1) // width
    top, left = number // across * height, number % across * width
    return top, left, min(height, c.rows - top), min(width, c.columns - left)


@kernel
def tiled_matmul(
    task: Task,
    sgemm: int,
    a: Matrix,
    a_op: int,
    b: Matrix,
    b_op: int,
    c: Matrix,
    accumulate: int,
    height: int,
    width: int,
) -> None:
    """Compute one tile of c = a b, or of c += a b, with the BLAS."""
    top, left, rows, columns = tile(c, task.start, height, width)
    a_part = block(a, 0, a.rows, top, rows) if a_op == TRANS else block(a, top, rows, 0, a.columns)
    if b_op == TRANS:
        b_part = block(b, left, columns, 0, b.columns)
    else:
        b_part = block(b, 0, b.rows, left, columns)
    beta = ONE if accumulate else ZERO
    gemm(sgemm, ONE, a_part, a_op, b_part, b_op, beta, block(c, top, rows, left, columns))


@helper
def upcast_block(matrix: Matrix, op: int, origin: Pair, shape: Pair, address: int) -> Matrix:
    """Copy a block of a matrix to `address` as float32. It keeps its transpose flag, `op`."""
    top, left = (origin[1], origin[0]) if op == TRANS else origin
    rows, columns = (shape[1], shape[0]) if op == TRANS else shape
    copy = Matrix(address, columns, rows, columns)
    for r in range(rows):
        source, target = row(matrix, top + r), row(copy, r)
        for i in range(columns):
            target[i] = source[left + i]
    return copy


@kernel
def upcast_matmul(
    task: Task,
    sgemm: int,
    a: Matrix,
    a_op: int,
    b: Matrix,
    b_op: int,
    c: Matrix,
    accumulate: int,
    height: int,
    width: int,
    scratch: Matrix,
) -> None:
    """Compute one tile of c for operands of any dtype, summing in float32 and rounding once."""
    top, left, rows, columns = tile(c, task.start, height, width)
    inner = a.rows if a_op == TRANS else a.columns
    buffer, panel = scratch.address + 4 * task.worker * scratch.stride, 4 * PANEL * PANEL
    total, passes = Matrix(buffer, columns, rows, columns), max(1, (inner + PANEL - 1) // PANEL)
    for n in range(passes):
        start = inner * n // passes
        depth = inner * (n + 1) // passes - start
        strip_a = upcast_block(a, a_op, (top, start), (rows, depth), buffer + panel)
        strip_b = upcast_block(b, b_op, (start, left), (depth, columns), buffer + 2 * panel)
        gemm(sgemm, ONE, strip_a, a_op, strip_b, b_op, ONE if n else ZERO, total)
    for r in range(rows):
        sums, target = row(total, r), row(c, top + r)
        for i in range(columns):
            target[left + i] = target[left + i] + sums[i] if accumulate else sums[i]


@kernel
def gemv(task: Task, a: Matrix, weight: Matrix, c: Matrix, accumulate: int) -> None:
    """Compute c = a weight' by dot products. For a few rows, the BLAS's repacking would not pay."""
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
