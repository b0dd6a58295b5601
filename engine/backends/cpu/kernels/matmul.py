"""Matrix products."""

from engine.backends.cpu.intrinsics import call_sgemm, row
from engine.backends.cpu.kernels.scalar import ONE, ZERO, Float, dot
from engine.backends.cpu.native import Matrix, NativeKernel, Task, helper

ROW_MAJOR, AS_STORED, TRANSPOSED = 101, 111, 112  # CBLAS's constants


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


@NativeKernel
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
    across = (c.columns + width - 1) // width
    top, left = task.start // across * height, task.start % across * width
    rows, columns = min(height, c.rows - top), min(width, c.columns - left)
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


@NativeKernel
def few_rows_matmul(task: Task, a: Matrix, weight: Matrix, c: Matrix, accumulate: int) -> None:
    """c = a weight'. BLAS would repack the whole weight first, which a few rows do not repay."""
    for column in range(task.start, task.stop):
        for r in range(a.rows):
            value = dot(row(a, r), row(weight, column), a.columns)
            row(c, r)[column] = row(c, r)[column] + value if accumulate else value
