"""Launches of matmuls on CUDA: dense, with fused LoRA, and with NF4 weights."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import cast

from engine.backends import geometry
from engine.backends.cuda.launches import (
    MAX_PARTS,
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
from engine.backends.cuda.lora_copy import LoraCopy, copy_launch
from engine.backends.geometry import GemmArgs
from engine.backends.protocol import Call
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.shapes import Spec
from engine.graph.tensor import Node, op_name
from engine.ops import nf4
from engine.ops.fused_lora import FusedLoraMatmul, ScaledMatmul, padded_shape
from engine.ops.matmul import AddMatmul, Matmul

THREADS = 256
TILE_ROWS, TILE_TOKENS = 16, 32  # of a block of nf4_gemm
# The most tokens for which multiplying straight from the codes may beat dequantizing first: for
# nf4_gemv, and for nf4_gemm on the tensor cores, which decodes the weight once per TILE_TOKENS.
GEMV_TOKENS, GEMM_TOKENS = 4, 512


def scale_of(op: Matmul | AddMatmul) -> float:
    return op.scale if isinstance(op, ScaledMatmul) else 1.0


def matmul(op: Matmul | AddMatmul, call: Call) -> Iterator[Work]:
    return (gemm(args, scale_of(op)) for args in geometry.gemms(op, call))


def nf4_linear(has_mma: bool, op: nf4.Nf4Linear, call: Call) -> Sequence[Work]:
    (_, x, *stored), (output,), (weight,) = call
    parts = _Nf4Weight(stored, op.rows, has_mma)
    dense = GemmArgs(x, weight if op.backward else weight.permute((1, 0)), output, accumulate=True)
    dequantized: list[Work] = [parts.dequantize(weight), gemm(dense)]
    direct = [] if op.backward else [[launch] for launch in parts.direct_launches(x, output)]
    return _autotuned(op, x, direct, dequantized, Operand.of(output, accumulate=True))


def lora_scratch(node: Node) -> list[Spec]:
    """Return scratch for a padded weight, if the base is in NF4 and must be dequantized."""
    op = cast(FusedLoraMatmul, node.op)
    concat, _, weight = op.operands(node.inputs)
    padded = Spec(padded_shape(sum(op.rows), op.columns, op.width), concat.dtype)
    return [padded] if len(weight) > 1 else []


def fused_lora(has_mma: bool, op: FusedLoraMatmul, call: Call) -> Sequence[Work | LoraCopy]:
    (concat, factors, weight), (output,) = op.operands(call.inputs), call.outputs
    (padded,), height = call.scratch or weight, sum(op.rows)
    base = padded.narrow(0, 0, height).narrow(1, 0, op.columns)
    axis = 0 if op.backward else 1  # along which the LoRA factors extend the weight
    inner = base.shape[axis]
    extended = base.narrow(axis, 0, inner + op.width)
    inputs = concat.narrow(1, 0, inner + op.width)
    copy = LoraCopy(extended.narrow(axis, inner, op.width), factors, op.places)
    dense = gemm(GemmArgs(inputs, extended if op.backward else extended.permute((1, 0)), output))
    if not call.scratch:
        return [copy, dense]
    parts = _Nf4Weight(weight, op.rows, has_mma)
    x, lora_a_out = inputs.split(1, [inner, op.width])
    direct: list[list[Work]] = [
        [gemm(GemmArgs(lora_a_out, copy.target.permute((1, 0)), output)), launch]
        for launch in ([] if op.backward else parts.direct_launches(x, output))
    ]
    dequantized: list[Work] = [parts.dequantize(base), dense]
    return [copy_launch(copy), *_autotuned(op, x, direct, dequantized, Operand.of(output))]


def _autotuned(
    op: object,
    x: Array,
    direct: Sequence[Sequence[Work]],
    dequantized: Sequence[Work],
    output: Operand,
) -> Sequence[Work]:
    if not direct:
        return dequantized
    key = f"{op} of {x.shape[0]} in {x.dtype}, {len(direct)} direct"
    candidates = [dequantized, *direct]
    timed = Alternatives(op_name(nf4.Nf4Linear), key, candidates, [output], TOLERANCES[x.dtype])
    if x.shape[0] > TILE_TOKENS:
        return [timed]
    # Dequantizing for so few tokens is too slow to use even until the autotuner has timed it.
    untimed = timed._replace(key=f"{key}, untimed", candidates=candidates[:2], is_timed=False)
    return [timed._replace(candidates=[[untimed], *direct[1:], dequantized])]


class _Nf4Weight:
    """The parts of a fused NF4 weight, such as Q, K and V, as the argument of one launch."""

    def __init__(self, stored: Sequence[Array], rows: Sequence[int], has_mma: bool):
        self.height, starts = sum(rows), accumulate(rows, initial=0)
        fields = [
            (*(x.address for x in matrix), matrix.scale_codes.shape[1], start)
            for matrix, start in zip(nf4.matrices(stored), starts, strict=False)
        ]
        self.argument = words([*chain(*fields, *fields[-1:] * (MAX_PARTS - len(fields)))])
        self.has_mma = has_mma and all(count % TILE_ROWS == 0 for count in rows)

    def dequantize(self, target: Array) -> KernelLaunch:
        return self._with_weight(per_row("nf4.cu", "dequantize", target))

    def direct_launches(self, x: Array, output: Array) -> Iterator[KernelLaunch]:
        """Yield the candidate launches that add x W' to `output` without dequantizing W."""
        tokens, columns = x.shape
        if tokens <= GEMV_TOKENS and columns % nf4.BLOCK == 0:
            launch = per_row("nf4.cu", "multiply", x, unaligned=[output])
            yield self._with_weight(launch)._replace(blocks=self.height)
        fits = x.dtype in dtypes.HALVES and aligned_width([x]) == WIDE
        if tokens <= GEMM_TOKENS and self.has_mma and fits:
            launch = per_row("nf4_gemm.cu", "multiply_tiles", x, unaligned=[output])
            blocks = self.height // TILE_ROWS * -(-tokens // TILE_TOKENS)
            yield self._with_weight(launch)._replace(blocks=blocks, threads=THREADS)

    def _with_weight(self, launch: KernelLaunch) -> KernelLaunch:
        return launch._replace(arguments=(*launch.arguments, self.argument))
