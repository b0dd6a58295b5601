"""Copying a block of a GEMM's right operand into a float32 buffer that stays in the cache."""

from typing import NamedTuple

from engine.backends.cpu.microkernels.builder import FLOAT, INTEGER, SHORT, Matrix, Value, vector
from engine.graph import dtypes
from engine.graph.dtypes import DType
from engine.ops.packed import PANEL


class Source(NamedTuple):
    """A right operand as it is stored: in panels of PANEL columns, `panel_stride` elements apart.

    A dense matrix is the case in which that stride is PANEL.
    """

    matrix: Matrix
    panel_stride: Value
    dtype: DType
    transposed: bool

    def address(self, row: Value, column: Value) -> Value:
        offset = row * self.matrix.stride + column // PANEL * self.panel_stride + column % PANEL
        return self.matrix.address + offset * self.dtype.itemsize


class Block(NamedTuple):
    """A part of a right operand: `depth` rows from `start`, and at most one panel's columns."""

    start: Value
    depth: Value
    left: Value
    columns: Value


def pack(source: Source, block: Block, buffer: Value, width: int, lanes: int) -> None:
    """Write a block to `buffer` in rows of `width` floats. All of them are written."""
    (_transpose if source.transposed else _copy)(source, block, buffer, width, lanes)


def _copy(source: Source, block: Block, buffer: Value, width: int, lanes: int) -> None:
    code, size = buffer.code, source.dtype.itemsize
    first = source.address(block.start, block.left)
    for is_whole in code.branches(block.columns >= width):
        for k in code.range(0, block.depth):
            row, target = first + k * source.matrix.stride * size, buffer + k * (4 * width)
            if is_whole:
                for i in range(0, width, lanes):
                    (target + 4 * i).store((row + size * i).load_floats(source.dtype, lanes))
                continue
            target.store(code.value(0, vector(FLOAT, width)))
            in_vectors = block.columns // lanes * lanes
            for start, stop, step in ((0, in_vectors, lanes), (in_vectors, block.columns, 1)):
                for n in code.range(start, stop, step):
                    (target + n * 4).store((row + n * size).load_floats(source.dtype, step))


def _transpose(source: Source, block: Block, buffer: Value, width: int, lanes: int) -> None:
    """Transpose squares of 32-bit words in registers. Past the last column, it is read again."""
    code, per_word = buffer.code, 4 // source.dtype.itemsize
    in_squares = block.depth // (lanes * per_word) * (lanes * per_word)

    def address(n: Value, k: Value) -> Value:
        return source.address(block.left + n.min(block.columns - 1), block.start + k)

    for n in code.range(0, width, lanes):
        for k in code.range(0, in_squares, lanes * per_word):
            square = _transposed([address(n + i, k).load(INTEGER, lanes) for i in range(lanes)])
            for i, floats in enumerate(x for words in square for x in _floats(words, source.dtype)):
                (buffer + ((k + i) * width + n) * 4).store(floats)
    for k in code.range(in_squares, block.depth):
        for n in code.range(0, width):
            (buffer + (k * width + n) * 4).store(address(n, k).load_floats(source.dtype))


def _transposed(rows: list[Value]) -> list[Value]:
    """Transpose a square by swapping its blocks across the diagonal, at each size of block."""
    lanes, size = len(rows), 1
    while size < lanes:
        upper = [lanes + j - size if j & size else j for j in range(lanes)]
        lower = [lanes + j if j & size else j + size for j in range(lanes)]
        rows = [
            rows[i - size].shuffle(lower, row) if i & size else row.shuffle(upper, rows[i + size])
            for i, row in enumerate(rows)
        ]
        size *= 2
    return rows


def _floats(words: Value, dtype: DType) -> list[Value]:
    """Return the one float, or the first and the second 16-bit float, of each 32-bit word."""
    if dtype == dtypes.float32:
        return [words.convert("bitcast", FLOAT)]
    return [half.convert("trunc", SHORT).upcast(dtype) for half in (words, words >> 16)]
