"""LoRA's skinny GEMMs on CUDA: a cuBLAS call each, or fused into the kernel that feeds them."""

from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple, cast

import numpy as np

from engine.backends import geometry
from engine.backends.cuda import launches, maps
from engine.backends.cuda.launches import LEAST_TIMED, WIDE, KernelLaunch, Operand, Work
from engine.backends.cuda.matmul import matmul, scale_of
from engine.backends.printer import hoist_constants
from engine.backends.protocol import FUSED_LORA, Call, round_up
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.shapes import Spec, static
from engine.graph.tensor import Node
from engine.ops.elementwise import Map
from engine.ops.skinny_gemm import SkinnyGemmGroup

THREADS, STRIP, TILE = 256, 256, 16  # in a block; a block's columns; rows or ranks at once
# The autotuner's candidates: blocks in all, and resident blocks per SM. Fewer leave fewer partial
# sums and have more registers; more keep more loads in flight.
GRIDS = ((256, 1), (256, 2), (512, 2))
ABSENT = (0,) * 5


class KernelConfig(NamedTuple):
    """The compile-time constants of the fused kernel, apart from its elementwise op."""

    inputs: int
    matrices: int
    ranks: int
    along: bool  # whether any GEMM sums along rows
    down: bool  # or down columns
    resident: int  # blocks per SM


def scratch(node: Node) -> list[Spec]:
    """Return scratch for partial sums: along rows in each strip, and down columns in each band."""
    op = cast(SkinnyGemmGroup, node.op)
    rows, columns = node.inputs[-1].shape
    pairs = zip(op.gemms, node.outputs, strict=False)
    rank = max(static(output.shape[1 - gemm.side]) for gemm, output in pairs)
    sums = (len(op.map.results) if op.map else 1) * round_up(rank, TILE)
    strips = -(-static(columns) // STRIP)
    row_sums = strips * (op.overwrites < len(op.gemms)), sums, rows
    col_sums = max(GRIDS[-1][0] // strips, 1) * bool(op.overwrites), sums, columns
    return [Spec(shape, dtypes.float32) for shape in (row_sums, col_sums)]


def bind(has_mma: bool, op: SkinnyGemmGroup, call: Call) -> Sequence[Work]:
    _, others, sources = op.operands(call.inputs)
    outputs, results = call.outputs[: len(others)], call.outputs[len(others) :]
    separate: list[Work] = []
    if op.map and results[0].size:
        separate += maps.bind_map(op.map, Call(sources, results, []))
    for gemm, other, output in zip(op.gemms, others, outputs, strict=True):
        separate += matmul(gemm.op, Call(gemm.factors(results or sources, other), [output], []))
    is_large = sources[0].size >= LEAST_TIMED
    if not (has_mma and is_large and launches.aligned_width([*sources, *results]) == WIDE):
        return separate
    fused = [_fused(op, call, *grid) for grid in GRIDS]
    layouts = [(x.shape, x.strides) for x in (*sources, *others)]
    key = f"{op} of {layouts} in {sources[0].dtype}"
    written = [Operand.of(x, number < op.overwrites) for number, x in enumerate(call.outputs)]
    tolerance = launches.TOLERANCES[sources[0].dtype]
    return [launches.Alternatives(FUSED_LORA, key, [separate, *fused], written, tolerance)]


def _fused(op: SkinnyGemmGroup, call: Call, blocks: int, resident: int) -> list[Work]:
    _, others, sources = op.operands(call.inputs)
    outputs, matrices = call.outputs[: len(others)], call.outputs[len(others) :] or sources
    (rows, columns), (row_sums, col_sums) = sources[0].shape, call.scratch
    strips, ranks = -(-columns // STRIP), row_sums.shape[1] // len(matrices)
    band = round_up(-(-rows // max(blocks // strips, 1)), TILE)
    bands = -(-rows // band)

    factors, totals = {}, []
    for gemm, other, output in zip(op.gemms, others, outputs, strict=True):
        is_down = gemm.op.in_place
        factors[int(is_down), gemm.matrix] = _fields(other, not is_down and gemm.op.transposed[1])
        parts, count = (col_sums, bands) if is_down else (row_sums, strips)
        scale = int(np.float32(scale_of(gemm.op)).view(np.int32))
        own = parts.narrow(1, gemm.matrix * ranks, ranks).address
        totals.append((*_fields(output, gemm.side == 1), own, count, is_down, scale))
    totals += [(*ABSENT, 0, 0, 0, 0)] * (2 * len(matrices) - len(totals))
    steps, constants = hoist_constants(op.map.steps) if op.map else ((), [])
    operands = [
        *map(geometry.as_rows, [*sources, *matrices]),
        *(factors.get((down, m), ABSENT) for down in (0, 1) for m in range(len(matrices))),
        (row_sums.address, col_sums.address, band, *constants, 0),
    ]

    sums = bool(row_sums.size), bool(col_sums.size)
    config = KernelConfig(len(sources), len(matrices), ranks, *sums, resident)
    body = source(config, op.map and Map(steps, op.map.results, ()))
    text, size = launches.program(body, WIDE, sources[0].dtype), max(x.size for x in outputs)
    reduce_blocks = -(-size * len(outputs) // THREADS)
    return [
        KernelLaunch.of(text, "skinny_gemm", strips * bands, THREADS, [*chain(*operands)]),
        KernelLaunch.of(text, "reduce_partials", reduce_blocks, THREADS, [*chain(*totals)], size),
    ]


def _fields(x: Array, is_transposed: bool) -> tuple[int, ...]:
    """Return the kernel's Skinny struct for a factor or an output, viewed as (length, rank)."""
    x = x.permute((1, 0)) if is_transposed else x
    return x.address, *x.shape, *x.strides


@cache
def source(config: KernelConfig, op: Map | None) -> str:
    steps, results = (op.steps, op.results) if op else ((), (0,))
    constants = sum(step.function == "constant" for step in steps)
    settings = config._asdict() | {"constants": constants, "stores": bool(op)}
    lines = [
        *(f"i64 c{i} = constants[{i}];" for i in range(constants)),
        "EACH {",
        *(f"  float v{i} = x[{i}][e];" for i in range(config.inputs)),
        *(f"  {line}" for line in maps.statements(steps, config.inputs)),
        *(f"  y[{i}][e] = v{value};" for i, value in enumerate(results)),
        "}",
    ]
    header = [
        *(f"constexpr int {name.upper()} = {int(value)};" for name, value in settings.items()),
        "\n__device__ void compute(const i64* constants, Vec<T>* x, Vec<T>* y) {",
    ]
    body = (f"  {line}" for line in lines)
    return "\n".join([*header, *body, "}\n", launches.kernel_file("skinny_gemm.cu")])
