"""The GEMM kernel: c = a b or c += a b, in float32 or on int8 codes, plus a LoRA's product.

It takes b a panel of columns at a time, and sums a tile of c in registers. Each step of a tile
loads a few vectors from one row of b, and broadcasts one value from each of a few rows of a. So a
is never copied, and every sum runs in the same order however the work is split.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from llvmlite import ir

from engine.backends.cpu.gemm_variants import Variant
from engine.backends.cpu.instruction_sets import InstructionSet
from engine.backends.cpu.microkernels import int8
from engine.backends.cpu.microkernels.builder import (
    CACHE_LINE,
    FLOAT,
    INTEGER,
    Builder,
    Matrix,
    Type,
    Value,
    Variable,
    vector,
)
from engine.backends.cpu.microkernels.packing import Block, Source, pack
from engine.graph import dtypes
from engine.graph.dtypes import DType
from engine.ops.frozen_linear import MAX_LORA_RANK
from engine.ops.packed import PANEL

Sums = list[list[Variable]]  # of a tile: the vectors of each row


class Factors(NamedTuple):
    """The addresses and strides, in bytes, of two factors as a tile reads them."""

    a: Value
    a_row: Value | int
    a_step: Value | int
    b: Value
    b_step: Value | int
    b_dtype: DType
    steps: Value


class Tile(NamedTuple):
    """The part of c that is summed in registers. `left` counts from the start of the panel."""

    top: Value
    left: Value
    height: int
    vectors: int


class Gemm:
    """The generator of one variant's code, given the words of its arguments."""

    def __init__(
        self, code: Builder, isa: InstructionSet, variant: Variant, words: Iterator[Value]
    ):
        self.code, self.isa, self.variant, self.lanes = code, isa, variant, isa.lanes
        self.a, b, self.c = (Matrix.taken_from(words) for _ in range(3))
        self.b = Source(b, next(words), variant.b_dtype, variant.b_transposed)
        self.accumulate = next(words) > 0
        self._prefetch: Callable[[], None] = lambda: None
        if variant.is_int8:
            self.row_scales, self.column_scales = (Matrix.taken_from(words) for _ in range(2))
        if variant.lora_transposed is not None:
            self.lora_a_out, factor = (Matrix.taken_from(words) for _ in range(2))
            self.factor = Source(factor, code.value(PANEL), dtypes.float32, variant.lora_transposed)

    def multiply(self, top: Value, bottom: Value, left: Value, right: Value) -> None:
        """Compute these rows and columns of c. `left` is the start of a panel."""
        code, depth = self.code, self.a.rows if self.variant.a_transposed else self.a.columns
        most = self.variant.max_depth
        blocks = ((depth + (most - 1)) // most).max(1)
        block_depth = ((depth + blocks * PANEL - 1) // (blocks * PANEL)).max(1) * PANEL
        for first in code.range(left, right, PANEL):
            columns = (right - first).min(PANEL)
            has_lora = self.variant.lora_transposed is not None
            lora = self._lora_factors(first, columns) if has_lora else None
            for start in code.range(0, depth.max(1), block_depth):
                block = Block(start, (depth - start).min(block_depth), first, columns)
                factors = self._factors(block)
                for tile in self._tiles(top, bottom, columns):
                    self._tile(tile, block, factors, lora)

    def prefetch_panel(self, left: Value, rows: Value) -> None:
        """Let the tiles of the next `multiply`, which has this many rows, fetch a later panel.

        Each of their steps moves on by so little that they reach its end as they finish.
        """
        b, variant, (height, vectors) = self.b, self.variant, self.variant.tile_shapes(self.isa)[0]
        zero, step_bytes = self.code.value(0), PANEL * (4 if variant.is_int8 else b.dtype.itemsize)
        address = Variable(b.address(left, zero) if b.transposed else b.address(zero, left))
        tiles = (rows + (height - 1)) // height * (variant.width // (vectors * self.lanes))
        advance = ((tiles + (step_bytes - 1)) // tiles).min(2 * CACHE_LINE)

        def prefetch() -> None:
            for offset in (0, CACHE_LINE):
                (address.value + offset).prefetch(level=2)
            address.value += advance

        self._prefetch = prefetch

    def _factors(self, block: Block) -> Factors:
        a, variant = self.a, self.variant
        if variant.is_int8:  # a step is four codes
            b = self.b.matrix.address + block.left // PANEL * self.b.panel_stride
            return Factors(a.address, a.stride, 4, b, 4 * PANEL, dtypes.int32, block.depth // 4)
        a_row, a_step = (4, a.stride * 4) if variant.a_transposed else (a.stride * 4, 4)
        first = a.address + block.start * a_step
        if variant.reads_in_place:
            b, b_step = self.b.address(block.start, block.left), PANEL * variant.b_dtype.itemsize
            return Factors(first, a_row, a_step, b, b_step, variant.b_dtype, block.depth)
        b = self._packed(self.b, block, variant.max_depth)
        return Factors(first, a_row, a_step, b, 4 * variant.width, dtypes.float32, block.depth)

    def _lora_factors(self, left: Value, columns: Value) -> Factors:
        a, rank, width = self.lora_a_out, self.lora_a_out.columns, self.variant.width
        b = self._packed(self.factor, Block(self.code.value(0), rank, left, columns), MAX_LORA_RANK)
        return Factors(a.address, a.stride * 4, 4, b, 4 * width, dtypes.float32, rank)

    def _packed(self, source: Source, block: Block, max_depth: int) -> Value:
        buffer = self.code.allocate(FLOAT, max_depth * self.variant.width)
        pack(source, block, buffer, self.variant.width, self.lanes)
        return buffer

    def _tiles(self, top: Value, bottom: Value, columns: Value) -> Iterator[Tile]:
        """Yield a tile of each shape, within loops that cover a panel. The lower ones come last."""
        for height, vectors in self.variant.tile_shapes(self.isa):
            stop = bottom - (bottom - top) % height
            for row in self.code.range(top, stop, height):
                for left in self.code.range(0, columns, vectors * self.lanes):
                    yield Tile(row, left, height, vectors)
            top = stop

    def _tile(self, tile: Tile, block: Block, factors: Factors, lora: Factors | None) -> None:
        for r in range(tile.height):
            for offset in range(0, 4 * tile.vectors * self.lanes, CACHE_LINE):
                (self._output(tile, block, r) + offset).prefetch()
        if self.variant.is_int8:
            sums = self._int8_sums(tile, block, factors)
        else:
            sums = self._zeros(tile, FLOAT)
            self._add_products(sums, tile, factors, self.code.multiply_add)
        if lora:
            rank = self.code.select(block.start <= 0, lora.steps, 0)
            self._add_products(sums, tile, lora._replace(steps=rank), self.code.multiply_add)
        self._store(sums, tile, block)

    def _zeros(self, tile: Tile, element: Type) -> Sums:
        zero = self.code.value(0, vector(element, self.lanes))
        return [[Variable(zero) for _ in range(tile.vectors)] for _ in range(tile.height)]

    def _add_products(
        self, sums: Sums, tile: Tile, factors: Factors, multiply_add: Callable[..., Value]
    ) -> None:
        kind, size = sums[0][0].value.type, factors.b_dtype.itemsize
        rows = [factors.a + (tile.top + r) * factors.a_row for r in range(tile.height)]
        for k in self.code.range(0, factors.steps):
            first = factors.b + tile.left * size + k * factors.b_step
            addresses = [first + i * self.lanes * size for i in range(tile.vectors)]
            if kind.element == FLOAT:
                bs = [x.load_floats(factors.b_dtype, self.lanes) for x in addresses]
            else:
                bs = [x.load(INTEGER, self.lanes) for x in addresses]
            self._prefetch()
            for row, totals in zip(rows, sums, strict=True):
                a = self.code.value((row + k * factors.a_step).load(kind.element), kind)
                for b, total in zip(bs, totals, strict=True):
                    total.value = multiply_add(a, b, total.value)

    def _int8_sums(self, tile: Tile, block: Block, factors: Factors) -> Sums:
        integers, sums = self._zeros(tile, INTEGER), []
        self._add_products(integers, tile, factors, int8.multiply_add(self.isa))
        first = self.column_scales.address + (block.left + tile.left) * 4
        scales = [(first + 4 * i * self.lanes).load(FLOAT, self.lanes) for i in range(tile.vectors)]
        for r, totals in enumerate(integers):
            statistics = self.row_scales.address + (tile.top + r) * self.row_scales.stride * 4
            scale, excess = statistics.load(FLOAT), (statistics + 4).load(INTEGER)
            floats = ((total.value - excess).convert("sitofp", FLOAT) for total in totals)
            sums.append([Variable(x * scale * y) for x, y in zip(floats, scales, strict=True)])
        return sums

    def _output(self, tile: Tile, block: Block, r: int) -> Value:
        return self.c.address + ((tile.top + r) * self.c.stride + block.left + tile.left) * 4

    def _store(self, sums: Sums, tile: Tile, block: Block) -> None:
        code, lanes, room = self.code, self.lanes, block.columns - tile.left
        kind, alignment = vector(FLOAT, lanes), code.value(4, INTEGER)
        adds = code.select(block.start > 0, block.start > 0, self.accumulate)
        numbers = code.value(list(range(lanes)), vector(INTEGER, lanes))
        cells = [
            (self._output(tile, block, r) + 4 * i * lanes, i * lanes, total)
            for r, totals in enumerate(sums)
            for i, total in enumerate(totals)
        ]
        for is_whole in code.branches(room >= tile.vectors * lanes):
            masks = {i: numbers < (room - i).convert("trunc", INTEGER) for _, i, _ in cells}
            with code.when(adds):
                for address, i, total in cells:
                    if is_whole:
                        total.value += address.load(FLOAT, lanes)
                    else:
                        name = f"llvm.masked.load.v{lanes}f32.p0"
                        total.value += code.call(
                            name, kind, address, alignment, masks[i], total.value
                        )
            for address, i, total in cells:
                if is_whole:
                    address.store(total.value)
                else:
                    name = f"llvm.masked.store.v{lanes}f32.p0"
                    code.call(name, ir.VoidType(), total.value, address, alignment, masks[i])


def function(name: str, isa: InstructionSet, variant: Variant) -> str:
    """Return a function of a, b, c, b's panel stride and `accumulate`, which computes all of c."""
    code = Builder(name, 3 * len(Matrix._fields) + 2)
    gemm, zero = Gemm(code, isa, variant, iter(code.arguments)), code.value(0)
    gemm.multiply(zero, gemm.c.rows, zero, gemm.c.columns)
    return code.finish()


def kernel(name: str, isa: InstructionSet, variant: Variant) -> str:
    """Return a kernel for `count` panels from `first` on. A work item is `height` rows of one.

    A worker's next panel is likely to be `ahead` panels later.
    """
    code = Builder(name, 4)
    arguments, start, stop, _ = code.arguments
    words = code.words_at(arguments)
    first, count, height, ahead = (next(words) for _ in range(4))
    gemm = Gemm(code, isa, variant, words)
    for item in code.range(start, stop):
        top, left = item // count * height, (first + item % count) * PANEL
        bottom, right = (top + height).min(gemm.c.rows), (left + PANEL).min(gemm.c.columns)
        if variant.prefetches:
            gemm.prefetch_panel(left + ahead * PANEL, bottom - top)
        gemm.multiply(top, bottom, left, right)
    return code.finish()
