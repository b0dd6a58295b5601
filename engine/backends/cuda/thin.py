"""Thin products: a launch for each, or all of them in the kernel that computes their matrix."""

from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple, cast

import numpy as np

from engine.backends import geometry
from engine.backends.cuda import maps, products
from engine.backends.cuda.launches import (
    LEAST_TIMED,
    TOLERANCES,
    WIDE,
    Alternatives,
    KernelLaunch,
    Operand,
    Work,
    aligned_width,
    arguments,
    kernel_file,
    program,
    words,
)
from engine.backends.printer import hoist_constants
from engine.backends.protocol import FUSED_LORA, Call, round_up
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.shapes import Spec, static
from engine.graph.tensor import Node
from engine.ops.elementwise import Map
from engine.ops.thin import Thin, ThinProducts

THREADS, STRIP, TILE = 256, 256, 16  # of a block; its columns; rows or ranks at once
# What is tried: blocks in all, and on a multiprocessor at once. Fewer leave less to add up and have
# more registers, and more keep more loads under way.
GRIDS = ((256, 1), (256, 2), (512, 2))
ABSENT = (0,) * 5


class Form(NamedTuple):
    """What the kernel is compiled for, besides its map."""

    inputs: int
    matrices: int
    ranks: int
    along: bool  # whether any product sums along rows
    down: bool  # or down columns
    resident: int


class _Product(NamedTuple):
    """Both arrays are (length, rank)."""

    thin: Thin
    other: Array
    output: Array

    @staticmethod
    def of(thin: Thin, other: Array, output: Array) -> "_Product":
        is_turned = not thin.op.in_place and thin.op.transposed[1]
        other, output = (
            x.permute((1, 0)) if turn else x
            for x, turn in ((other, is_turned), (output, thin.side))
        )
        return _Product(thin, other, output)


def scratch(node: Node) -> list[Spec]:
    """For the partial sums: along rows in each strip, and down columns in each band."""
    op = cast(ThinProducts, node.op)
    rows, columns = node.inputs[-1].shape
    pairs = zip(op.products, node.outputs, strict=False)
    rank = max(static(output.shape[1 - thin.side]) for thin, output in pairs)
    sums = (len(op.map.results) if op.map else 1) * round_up(rank, TILE)
    strips = -(-static(columns) // STRIP)
    along = strips * (op.overwrites < len(op.products)), sums, rows
    down = max(GRIDS[-1][0] // strips, 1) * bool(op.overwrites), sums, columns
    return [Spec(shape, dtypes.float32) for shape in (along, down)]


def bind(has_tiles: bool, op: ThinProducts, call: Call) -> Sequence[Work]:
    _, others, sources = op.operands(call.inputs)
    outputs, results = call.outputs[: len(others)], call.outputs[len(others) :]
    matrices, triples = results or sources, list(zip(op.products, others, outputs, strict=True))
    apart: list[Work] = []
    if op.map and results[0].size:
        apart += maps.bind_map(op.map, Call(sources, results, []))
    for thin, other, output in triples:
        apart += products.matmul(thin.op, Call(thin.factors(matrices, other), [output], []))
    is_large = sources[0].size >= LEAST_TIMED
    if not (has_tiles and is_large and aligned_width([*sources, *results]) == WIDE):
        return apart
    each = [_Product.of(*triple) for triple in triples]
    together = [_together(op, each, sources, matrices, call.scratch, *x) for x in GRIDS]
    forms = [(x.shape, x.strides) for x in (*sources, *others)]
    key = f"{op} of {forms} in {sources[0].dtype}"
    written = [Operand.of(x, number < op.overwrites) for number, x in enumerate(call.outputs)]
    return [
        Alternatives(FUSED_LORA, key, [apart, *together], written, TOLERANCES[sources[0].dtype])
    ]


def _together(
    op: ThinProducts,
    each: Sequence[_Product],
    sources: Sequence[Array],
    matrices: Sequence[Array],
    room: Sequence[Array],
    blocks: int,
    resident: int,
) -> list[Work]:
    (rows, columns), (along, down) = sources[0].shape, room
    strips, ranks = -(-columns // STRIP), along.shape[1] // len(matrices)
    band = round_up(-(-rows // max(blocks // strips, 1)), TILE)
    bands = -(-rows // band)

    steps, constants = hoist_constants(op.map.steps) if op.map else ((), [])
    thins = {(x.thin.op.in_place, x.thin.matrix): _fields(x.other) for x in each}
    operands = [
        *map(geometry.as_rows, [*sources, *matrices]),
        *(
            thins.get((is_down, m), ABSENT)
            for is_down in (False, True)
            for m in range(len(matrices))
        ),
        (along.address, down.address, band, *constants, 0),
    ]
    totals = []
    for thin, _, output in each:
        parts, count = (down, bands) if thin.op.in_place else (along, strips)
        scale = int(np.float32(products.scale_of(thin.op)).view(np.int32))
        own = parts.narrow(1, thin.matrix * ranks, ranks).address
        totals.append((*_fields(output), own, count, thin.op.in_place, scale))
    totals += [(*ABSENT, 0, 0, 0, 0)] * (2 * len(matrices) - len(totals))

    form = Form(len(sources), len(matrices), ranks, bool(along.size), bool(down.size), resident)
    text = program(source(form, op.map and Map(steps, op.map.results, ())), WIDE, sources[0].dtype)
    most = max(x.output.size for x in each)
    sweeping, adding = (words([*chain(*operands)]),), (words([*chain(*totals)]), *arguments(most))
    return [
        KernelLaunch(text, "thin_products", strips * bands, THREADS, sweeping),
        KernelLaunch(text, "add_parts", -(-most * len(each) // THREADS), THREADS, adding),
    ]


def _fields(thin: Array) -> tuple[int, ...]:
    return thin.address, *thin.shape, *thin.strides


@cache
def source(form: Form, op: Map | None) -> str:
    steps, results = (op.steps, op.results) if op else ((), (0,))
    constants = sum(step.function == "constant" for step in steps)
    settings = form._asdict() | {"constants": constants, "stores": bool(op)}
    lines = [
        *(f"i64 c{i} = constants[{i}];" for i in range(constants)),
        "EACH {",
        *(f"  float v{i} = x[{i}][e];" for i in range(form.inputs)),
        *(f"  {line}" for line in maps.statements(steps, form.inputs)),
        *(f"  y[{i}][e] = v{value};" for i, value in enumerate(results)),
        "}",
    ]
    return "\n".join(
        [
            *(f"constexpr int {name.upper()} = {int(value)};" for name, value in settings.items()),
            "\n__device__ void compute(const i64* constants, Piece<T>* x, Piece<T>* y) {",
            *(f"  {line}" for line in lines),
            "}\n",
            kernel_file("thin.cu"),
        ]
    )
