"""Launches of matmuls on CUDA: dense, with NF4 weights, and with LoRA; see `ops.fused_lora`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from typing import NamedTuple, cast

from engine.backends import geometry
from engine.backends.cuda import launches
from engine.backends.cuda.launches import Alternatives, KernelLaunch, Operand, Work, gemm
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
# nf4.cu, and for nf4_gemm.cu on the tensor cores, which decodes the weight once per TILE_TOKENS.
GEMV_TOKENS, GEMM_TOKENS = 4, 512
MAX_COPIES, MAX_COPY_BLOCKS = 22, 1024  # in a launch of copy_lora
PLAIN_TILE = 16  # the side of the plain kernel's tile


class LoraCopy(NamedTuple):
    """A pending copy of LoRA factors into the padding of one weight, with zeros around them."""

    target: Array
    factors: Sequence[Array]
    origins: Sequence[tuple[int, int]]  # each factor's first row and column

    @property
    def vec_width(self) -> int:
        return launches.aligned_width([self.target, *self.factors])

    @property
    def source(self) -> str:
        return launches.kernel_source("copy_lora.cu", self.vec_width, self.target.dtype)

    @property
    def fields(self) -> list[int]:
        pairs = zip(self.factors, self.origins, strict=True)
        factors = chain(*((*geometry.as_rows(x), *origin) for x, origin in pairs))
        absent = [0] * 6 * (launches.MAX_PARTS - len(self.factors))
        return [*geometry.as_rows(self.target), *factors, *absent]


def _copy_launch(*copies: LoraCopy) -> KernelLaunch:
    """Return one launch for all these copies, which must have the same kernel source."""
    fields = [copy.fields for copy in copies]
    fields += fields[:1] * (MAX_COPIES - len(copies))
    vectors = max(x.target.size // x.vec_width for x in copies)
    blocks = min(-(-vectors // THREADS), MAX_COPY_BLOCKS // len(copies))
    values = [*chain(*fields)], blocks
    return KernelLaunch.of(copies[0].source, "copy_lora", blocks * len(copies), THREADS, *values)


def lora_copies_first(work: Sequence[Work | LoraCopy]) -> list[Work]:
    """Batch the LoRA copies into a few launches at the start. Each is valid throughout `work`."""
    by_source: dict[str, dict[int, LoraCopy]] = defaultdict(dict)
    for copy in (item for item in work if isinstance(item, LoraCopy)):
        by_source[copy.source][copy.target.address] = copy
    groups = [list(copies.values()) for copies in by_source.values()]
    parts = (x[i : i + MAX_COPIES] for x in groups for i in range(0, len(x), MAX_COPIES))
    first = [_copy_launch(*part) for part in parts]
    return [*first, *(item for item in work if not isinstance(item, LoraCopy))]


def scale_of(op: Matmul | AddMatmul) -> float:
    return op.scale if isinstance(op, ScaledMatmul) else 1.0


def matmul(op: Matmul | AddMatmul, call: Call) -> Iterator[Work]:
    return (gemm(args, scale_of(op)) for args in geometry.gemms(op, call))


def without_cublas(work: Iterable[Work]) -> list[Work]:
    """Replace each cuBLAS call by our own plain kernel, for when cuBLAS is disabled."""

    def replaced(item: Work) -> Work:
        if isinstance(item, Alternatives):
            return item._replace(candidates=list(map(without_cublas, item.candidates)))
        return _plain_matmul(item) if isinstance(item, launches.Gemm) else item

    return list(map(replaced, work))


def _plain_matmul(call: launches.Gemm) -> KernelLaunch:
    transpose_a, transpose_b, m, n, k, a, b, c, *_ = call
    factors = _strided(a, m, k, transpose_a), _strided(b, k, n, transpose_b)
    source = launches.kernel_source("matmul.cu", dtype=launches.FROM_BLAS_TYPES[a.type])
    name = "matmul" if c.type == a.type else "matmul_to_float"
    blocks = -(-m // PLAIN_TILE) * -(-n // PLAIN_TILE)
    values = (*factors, _strided(c, m, n, False), float(call.scale), call.accumulate)
    return KernelLaunch.of(source, name, blocks, PLAIN_TILE**2, *values)


def _strided(matrix: launches.Matrix, rows: int, columns: int, transposed: bool) -> list[int]:
    steps = (matrix.leading, 1) if transposed else (1, matrix.leading)
    return [matrix.address, rows, columns, *steps]


def nf4_linear(has_mma: bool, op: nf4.Nf4Linear, call: Call) -> Sequence[Work]:
    (_, x, *stored), (output,), (weight,) = call
    parts = _Nf4Weight(stored, op.rows, has_mma)
    dense = GemmArgs(x, weight if op.backward else weight.permute((1, 0)), output, accumulate=True)
    dequantized: list[Work] = [parts.dequantize(weight), gemm(dense)]
    kernels = [] if op.backward else parts.direct_launches(x, output)
    direct: list[list[Work]] = [[launch] for launch in kernels]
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
    return [_copy_launch(copy), *_autotuned(op, x, direct, dequantized, Operand.of(output))]


def _autotuned(
    op: object, x: Array, direct: list[list[Work]], dequantized: list[Work], output: Operand
) -> list[Work]:
    if not direct:
        return dequantized
    key = f"{op} of {x.shape[0]} in {x.dtype}, {len(direct)} direct"
    candidates, tolerance = [dequantized, *direct], launches.TOLERANCES[x.dtype]
    timed = Alternatives(op_name(nf4.Nf4Linear), key, candidates, [output], tolerance)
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
        fields += fields[-1:] * (launches.MAX_PARTS - len(fields))
        self.argument = launches.words([*chain(*fields)])
        self.has_mma = has_mma and all(count % TILE_ROWS == 0 for count in rows)

    def dequantize(self, target: Array) -> KernelLaunch:
        return self._with_weight(launches.per_row("nf4.cu", "dequantize", target))

    def direct_launches(self, x: Array, output: Array) -> Iterator[KernelLaunch]:
        """Yield the candidate launches that add x W' to `output` without dequantizing W."""
        tokens, columns = x.shape
        if tokens <= GEMV_TOKENS and columns % nf4.BLOCK == 0:
            launch = launches.per_row("nf4.cu", "multiply", x, unaligned=[output])
            yield self._with_weight(launch)._replace(blocks=self.height)
        fits = x.dtype in dtypes.HALVES and launches.aligned_width([x]) == launches.WIDE
        if tokens <= GEMM_TOKENS and self.has_mma and fits:
            launch = launches.per_row("nf4_gemm.cu", "multiply_tiles", x, unaligned=[output])
            blocks = self.height // TILE_ROWS * -(-tokens // TILE_TOKENS)
            yield self._with_weight(launch)._replace(blocks=blocks, threads=THREADS)

    def _with_weight(self, launch: KernelLaunch) -> KernelLaunch:
        return launch._replace(arguments=(*launch.arguments, self.argument))
