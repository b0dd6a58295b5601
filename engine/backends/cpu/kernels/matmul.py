"""Matrix products."""

from engine.backends.cpu.blas import ROW_MAJOR, TRANSPOSED
from engine.backends.cpu.compiler import helper, kernel
from engine.backends.cpu.intrinsics import call_sgemm, row
from engine.backends.cpu.kernels.scalar import ONE, ZERO, Float, dot
from engine.backends.cpu.native import Matrix, Task
from engine.backends.cpu.products import PANEL

Pair = tuple[int, int]


@helper
def block(matrix: Matrix, top: int, rows: int, left: int, columns: int) -> Matrix:
    return Matrix(matrix.address + 4 * (top * matrix.stride + left), matrix.stride, rows, columns)


@helper
def gemm(
    sgemm: int, alpha: Float, a: Matrix, a_form: int, b: Matrix, b_form: int, beta: Float, c: Matrix
) -> None:
    """c = alpha a b + beta c. Matrices are given as stored; their forms say how to read them."""
    inner = a.rows if a_form == TRANSPOSED else a.columns
    call_sgemm(
        sgemm, ROW_MAJOR, a_form, b_form, c.rows, c.columns, inner,
        alpha, a.address, a.stride, b.address, b.stride, beta, c.address, c.stride,
    )  # fmt: skip


@helper
def tile(c: Matrix, number: int, height: int, width: int) -> tuple[int, int, int, int]:
    """Its top, left, rows and columns. Those at the edges may be smaller."""
    across = (c.columns + width - 1) // width
    top, left = number // across * height, number % across * width
    return top, left, min(height, c.rows - top), min(width, c.columns - left)


@kernel
def tiled_matmul(
    task: Task,
    sgemm: int,
    a: Matrix,
    a_form: int,
    b: Matrix,
    b_form: int,
    c: Matrix,
    accumulate: int,
    height: int,
    width: int,
) -> None:
    """A task is one tile of c."""
    top, left, rows, columns = tile(c, task.start, height, width)
    if a_form == TRANSPOSED:
        strip_a = block(a, 0, a.rows, top, rows)
    else:
        strip_a = block(a, top, rows, 0, a.columns)
    if b_form == TRANSPOSED:
        strip_b = block(b, left, columns, 0, b.columns)
    else:
        strip_b = block(b, 0, b.rows, left, columns)
    beta = ONE if accumulate else ZERO
    gemm(sgemm, ONE, strip_a, a_form, strip_b, b_form, beta, block(c, top, rows, left, columns))


@helper
def widened(matrix: Matrix, form: int, corner: Pair, shape: Pair, address: int) -> Matrix:
    """A float32 copy, at `address`, of part of the matrix that `form` reads. It keeps that form."""
    top, left = (corner[1], corner[0]) if form == TRANSPOSED else corner
    rows, columns = (shape[1], shape[0]) if form == TRANSPOSED else shape
    copy = Matrix(address, columns, rows, columns)
    for r in range(rows):
        source, target = row(matrix, top + r), row(copy, r)
        for i in range(columns):
            target[i] = source[left + i]
    return copy


@kernel
def widening_matmul(
    task: Task,
    sgemm: int,
    a: Matrix,
    a_form: int,
    b: Matrix,
    b_form: int,
    c: Matrix,
    accumulate: int,
    height: int,
    width: int,
    scratch: Matrix,
) -> None:
    """As `tiled_matmul`, for matrices of any type. A tile is summed in float32 and rounded once."""
    top, left, rows, columns = tile(c, task.start, height, width)
    inner = a.rows if a_form == TRANSPOSED else a.columns
    room, panel = scratch.address + 4 * task.worker * scratch.stride, 4 * PANEL * PANEL
    total, passes = Matrix(room, columns, rows, columns), max(1, (inner + PANEL - 1) // PANEL)
    for n in range(passes):
        start = inner * n // passes
        depth = inner * (n + 1) // passes - start
        strip_a = widened(a, a_form, (top, start), (rows, depth), room + panel)
        strip_b = widened(b, b_form, (start, left), (depth, columns), room + 2 * panel)
        gemm(sgemm, ONE, strip_a, a_form, strip_b, b_form, ONE if n else ZERO, total)
    for r in range(rows):
        sums, target = row(total, r), row(c, top + r)
        for i in range(columns):
            target[left + i] = target[left + i] + sums[i] if accumulate else sums[i]


@kernel
def few_rows_matmul(task: Task, a: Matrix, weight: Matrix, c: Matrix, accumulate: int) -> None:
    """c = a weight'. BLAS would repack the whole weight first, which a few rows do not repay."""
    for column in range(task.start, task.stop):
        for r in range(a.rows):
            value = dot(row(a, r), row(weight, column), a.columns)
            row(c, r)[column] = row(c, r)[column] + value if accumulate else value


@helper
def put(
    c: Matrix, r: int, column: int, values: tuple[Float, Float, Float], accumulate: int
) -> None:
    for i in range(min(3, c.columns - column) if r < c.rows else 0):
        target, value = row(c, r), values[0] if i == 0 else values[1] if i == 1 else values[2]
        target[column + i] = target[column + i] + value if accumulate else value


@kernel
def some_rows_matmul(task: Task, a: Matrix, weight: Matrix, c: Matrix, accumulate: int) -> None:
    """The same, four rows by three columns at a time: twelve sums and four operands fill AVX2's
    registers. An item is three columns. Past an edge, the last row is read again and not stored.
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
            put(c, r, column, (pu, pv, pw), accumulate)
            put(c, r + 1, column, (qu, qv, qw), accumulate)
            put(c, r + 2, column, (su, sv, sw), accumulate)
            put(c, r + 3, column, (tu, tv, tw), accumulate)
