"""The launches of matrix products: plain, with a border of adapters, and by weights in NF4."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import cast

from engine.backends import geometry
from engine.backends.cuda.borders import Border, lay
from engine.backends.cuda.launches import (
    MOST_PARTS,
    TOLERANCES,
    WIDE,
    Alternatives,
    KernelLaunch,
    Operand,
    Work,
    aligned_width,
    gemm,
    per_row,
    words,
)
from engine.backends.geometry import Product
from engine.backends.protocol import Call
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.shapes import Spec
from engine.graph.tensor import Node, op_name
from engine.ops import nf4
from engine.ops.borders import BorderedProduct, ScaledMatmul, frame_shape
from engine.ops.products import AddMatmul, Matmul

THREADS = 256
TILE_ROWS, TILE_TOKENS = 16, 32  # of a block of multiply_tiles
# The most tokens for which multiplying straight from the codes may beat dequantising: a value at
# a time, and on the tensor cores, where each TILE_TOKENS decode the whole weight anew.
FEW_TOKENS, SOME_TOKENS = 4, 512


def scale_of(op: Matmul | AddMatmul) -> float:
    return op.scale if isinstance(op, ScaledMatmul) else 1.0


def matmul(op: Matmul | AddMatmul, call: Call) -> Iterator[Work]:
    return (gemm(product, scale_of(op)) for product in geometry.products(op, call))


def nf4_linear(has_tiles: bool, op: nf4.Nf4Linear, call: Call) -> Sequence[Work]:
    (_, x, *stored), (output,), (weight,) = call
    stack = _Stack(stored, op.rows, has_tiles)
    whole = Product(x, weight if op.backward else weight.permute((1, 0)), output, accumulate=True)
    dequantised: list[Work] = [stack.dequantise(weight), gemm(whole)]
    direct = [] if op.backward else [[launch] for launch in stack.multiplications(x, output)]
    return _any_of(op, x, direct, dequantised, Operand.of(output, is_added_to=True))


def bordered_scratch(node: Node) -> list[Spec]:
    """A weight in NF4 is dequantised into a frame."""
    op = cast(BorderedProduct, node.op)
    joined, _, weight = op.operands(node.inputs)
    frame = Spec(frame_shape(sum(op.rows), op.columns, op.width), joined.dtype)
    return [frame] if len(weight) > 1 else []


def bordered(has_tiles: bool, op: BorderedProduct, call: Call) -> Sequence[Work | Border]:
    (joined, factors, weight), (output,) = op.operands(call.inputs), call.outputs
    (frame,), height = call.scratch or weight, sum(op.rows)
    corner = frame.narrow(0, 0, height).narrow(1, 0, op.columns)
    axis = 0 if op.backward else 1  # along which the border continues the weight
    inner = corner.shape[axis]
    extended, inputs = (
        corner.narrow(axis, 0, inner + op.width),
        joined.narrow(1, 0, inner + op.width),
    )
    border = Border(extended.narrow(axis, inner, op.width), factors, op.places)
    whole = gemm(Product(inputs, extended if op.backward else extended.permute((1, 0)), output))
    if not call.scratch:
        return [border, whole]
    stack, (x, lows) = _Stack(weight, op.rows, has_tiles), inputs.split(1, [inner, op.width])
    direct: list[list[Work]] = [
        [gemm(Product(lows, border.place.permute((1, 0)), output)), launch]
        for launch in ([] if op.backward else stack.multiplications(x, output))
    ]
    return [
        lay(border),
        *_any_of(op, x, direct, [stack.dequantise(corner), whole], Operand.of(output)),
    ]


def _any_of(
    op: object,
    x: Array,
    direct: Sequence[Sequence[Work]],
    dequantised: Sequence[Work],
    output: Operand,
) -> Sequence[Work]:
    if not direct:
        return dequantised
    key = f"{op} of {x.shape[0]} in {x.dtype}, {len(direct)} direct"
    candidates = [dequantised, *direct]
    timed = Alternatives(op_name(nf4.Nf4Linear), key, candidates, [output], TOLERANCES[x.dtype])
    if x.shape[0] > TILE_TOKENS:
        return [timed]
    # Dequantising for so few tokens is too slow to go on with until there is time for timing.
    untimed = timed._replace(key=f"{key}, untimed", candidates=candidates[:2], is_timed=False)
    return [timed._replace(candidates=[[untimed], *direct[1:], dequantised])]


class _Stack:
    """The parts of a weight in NF4, which one launch serves."""

    def __init__(self, stored: Sequence[Array], rows: Sequence[int], has_tiles: bool):
        self.height, starts = sum(rows), accumulate(rows, initial=0)
        fields = [
            (*(x.address for x in matrix), matrix.scale_codes.shape[1], start)
            for matrix, start in zip(nf4.matrices(stored), starts, strict=False)
        ]
        self.argument = words([*chain(*fields, *fields[-1:] * (MOST_PARTS - len(fields)))])
        self.has_tiles = has_tiles and all(count % TILE_ROWS == 0 for count in rows)

    def dequantise(self, target: Array) -> KernelLaunch:
        return self._given_to(per_row("nf4.cu", "dequantise", target))

    def multiplications(self, x: Array, output: Array) -> Iterator[KernelLaunch]:
        """Each is a way to add x W' to the output without dequantising."""
        tokens, columns = x.shape
        if tokens <= FEW_TOKENS and columns % nf4.BLOCK == 0:
            launch = per_row("nf4.cu", "multiply", x, unaligned=[output])
            yield self._given_to(launch)._replace(blocks=self.height)
        fits = x.dtype in dtypes.HALVES and aligned_width([x]) == WIDE
        if tokens <= SOME_TOKENS and self.has_tiles and fits:
            launch = per_row("nf4_tiles.cu", "multiply_tiles", x, unaligned=[output])
            blocks = self.height // TILE_ROWS * -(-tokens // TILE_TOKENS)
            yield self._given_to(launch)._replace(blocks=blocks, threads=THREADS)

    def _given_to(self, launch: KernelLaunch) -> KernelLaunch:
        return launch._replace(arguments=(*launch.arguments, self.argument))
