"""The WebGPU launches of every op that has its own kernel, apart from elementwise ops."""

from collections.abc import Iterator
from functools import partial

from engine.backends import geometry, heads
from engine.backends.protocol import Backend, Call
from engine.backends.webgpu.work import Grid, Launch, Operand, Shader
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.shapes import Spec
from engine.graph.tensor import Node
from engine.ops import nf4
from engine.ops.attention import Attention, AttentionBackward, AttentionOp
from engine.ops.indexing import Gather, Scatter
from engine.ops.matmul import AddMatmul, Matmul
from engine.ops.reduce import Reduce

THREADS = 256
FEW_THREADS = 64  # for kernels that need many registers
ROUNDS = 16384  # of a thread's loops in one dispatch; see `Launch.limits`
GEMM_LIMITS = {"m": 2048, "n": 8192, "k": ROUNDS}
GEMV_ROWS = 4
DOTS, TILES = Grid("smn", 16), Grid("smn", FEW_THREADS, tiled="mn")
NF4_LAYOUT = {
    "block": nf4.BLOCK,
    "offset": nf4.OFFSET,
    "scale_levels": nf4.SCALE_LEVELS,
    "group_scales": nf4.GROUP_SCALES,
}
LOGIT_ROWS = 256  # rows whose logits exist at once


def _flat(x: Array) -> Array:
    return x.reshape((x.size,))


def _batched(x: Array) -> Array:
    return x.broadcast((1, *x.shape)[-3:])


def _gemm(a: Array, b: Array, output: Array, accumulate: bool) -> Iterator[Launch]:
    """Yield the launches of a matmul, which may be batched. Transposes are only strides."""
    if len(output.shape) > 3:
        for i in range(output.shape[0]):
            yield from _gemm(a.select(i), b.select(i), output.select(i), accumulate)
        return
    a, b, output = map(_batched, (a, b, output))
    operands = {"a": Operand(a, "smk"), "b": Operand(b, "skn"), "c": Operand(output, "smn", True)}
    if min(output.shape[1:]) <= GEMV_ROWS:
        shader, grid = Shader.of("dots", FEW_THREADS, lanes=DOTS.threads), DOTS
    else:
        along_k = (a.strides[2] == 1, b.strides[1] == 1)
        shader, grid = Shader.of("matmul", FEW_THREADS, along_k=along_k), TILES
    yield Launch(shader, operands, grid, {"accumulate": int(accumulate)}, limits=GEMM_LIMITS)


def matmul(op: Matmul | AddMatmul, call: Call) -> Iterator[Launch]:
    rank = len(call.outputs[0].shape)
    swapped = (*range(rank - 2), rank - 1, rank - 2)
    pairs = zip(call.inputs[-2:], op.transposed, strict=True)
    a, b = (x.permute(swapped) if is_transposed else x for x, is_transposed in pairs)
    return _gemm(a, b, call.outputs[0], op.in_place)


def reduce(op: Reduce, call: Call) -> list[Launch]:
    (x,), (output,), _ = call
    outer, length, inner = geometry.sizes_around(x, op.axis)
    # Threads share a sum where its terms are neighbours, or where there are too few sums.
    lanes = THREADS if output.size * THREADS <= length else 16 if inner == 1 and length >= 64 else 1
    x, output = x.reshape((outer, length, inner)), output.reshape((outer, inner))
    operands = {"x": Operand(x, "oki"), "y": Operand(output, "oi", True)}
    shader = Shader.of("reduce", THREADS, lanes=lanes, function=op.function)
    return [Launch(shader, operands, Grid("oi", lanes), limits={"k": lanes * ROUNDS})]


def gather(op: Gather, call: Call) -> list[Launch]:
    (table, index), (output,), _ = call
    operands = {
        "table": Operand(table, "tc"),
        "index": Operand(index, "r"),
        "rows": Operand(output, "rc", True),
    }
    return [Launch(Shader.of("gather", THREADS), operands, Grid("rc"))]


def scatter(backend: Backend, op: Scatter, call: Call) -> list[Launch]:
    table, index, rows = call.inputs
    operands = {
        "table": Operand(table, "tc", True),
        "index": Operand(index, "r"),
        "rows": Operand(rows, "rc"),
    }
    if op.add and backend.deterministic:
        shader = Shader.of("scatter_in_order", FEW_THREADS)
        return [Launch(shader, operands, Grid("c"), limits={"r": ROUNDS})]
    shader = Shader.of("scatter", THREADS, summed="table" if op.add else None)
    return [Launch(shader, operands, Grid("rc"))]


def _attention(
    is_software: bool, name: str, op: AttentionOp, offsets: Array, grid: Grid, **operands: Operand
) -> Launch:
    """Return an attention launch. A thread has a query (i) or key (j), and loops over the other."""
    group = op.num_heads // op.num_kv_heads
    sizes = {"size": op.head_dim, "heads": op.num_heads, "kv_group": group}
    flags = {"capped": bool(op.softcap), "drops_out": bool(op.dropout)}
    shader = Shader.of(name, FEW_THREADS, by=grid.axes, **flags, **sizes)
    scalars = {"num_seqs": offsets.shape[0], "window": op.window, "lookahead": op.lookahead}
    scalars |= {"dropped_below": op.dropped_below, "site": op.site}
    floats = {"scale": float(op.scale), "cap": float(op.softcap)}
    steps = ROUNDS // (op.head_dim // 4 + 1 if is_software else 1)  # inner loops count
    other, steps = ("j", steps) if grid.axes == "i" else ("i", max(steps // group, 1))
    limits = {other: steps} if op.window + op.lookahead > steps else {}
    operands["seq_offsets"] = Operand(offsets, "..")
    return Launch(shader, operands, grid, scalars | floats, limits)


def attention(is_software: bool, op: Attention, call: Call) -> list[Launch]:
    (q, k, v, offsets), (output, lse), _ = call
    reads = {"q": Operand(q, "i."), "k": Operand(k, "j."), "v": Operand(v, "j.")}
    writes = {"output": Operand(output, "i.", True), "lse": Operand(lse, "i.", True)}
    grid = Grid("i", op.num_heads)
    return [_attention(is_software, "attention", op, offsets, grid, **reads, **writes)]


def attention_scratch(node: Node) -> list[Spec]:
    """Return scratch for the log-sum-exp and dot(output, grad) of each query and head."""
    return [Spec((*node.inputs[5].shape, 2), dtypes.float32)]


def attention_backward(is_software: bool, op: AttentionBackward, call: Call) -> list[Launch]:
    (q, k, v, offsets, output, lse, grad), (dq, dk, dv), (stats,) = call
    rows = {"output": Operand(output, "i."), "lse": Operand(lse, "i.")}
    rows |= {"grad": Operand(grad, "i."), "stats": Operand(stats, "i..", True)}
    preprocess = Shader.of("attention_preprocess", THREADS, size=op.head_dim, heads=op.num_heads)
    reads = {"q": Operand(q, "i."), "k": Operand(k, "j."), "v": Operand(v, "j.")}
    reads |= {"grad": rows["grad"], "stats": Operand(stats, "i..")}
    by_key = {"dk": Operand(dk, "j.", True), "dv": Operand(dv, "j.", True)}
    backward = partial(_attention, is_software, "attention_backward", op, offsets)
    return [
        Launch(preprocess, rows, Grid("i", op.num_heads)),
        backward(Grid("i", op.num_heads), **reads, dq=Operand(dq, "i.", True)),
        backward(Grid("j", op.num_kv_heads), **reads, **by_key),
    ]


def head_scratch(node: Node) -> list[Spec]:
    return heads.scratch(node, LOGIT_ROWS, dtypes.float32)


def head(op: heads.HeadOp, call: Call) -> Iterator[Launch]:
    for part in heads.steps(op, call):
        if isinstance(part, geometry.GemmArgs):
            yield from _gemm(*part)
        elif isinstance(part, heads.DivergenceArgs):
            yield _divergence(part)
        else:
            yield _cross_entropy(part)


def _cross_entropy(args: heads.CrossEntropyArgs) -> Launch:
    logits, labels, log_probs, argmax, with_grad, softcap = args
    rows, vocab_size = logits.shape
    operands = {
        "logits": Operand(logits, "r.", True),
        "labels": Operand(labels, "r"),
        "log_probs": Operand(log_probs.narrow(0, 0, rows), "r", True),
        "argmax": Operand(argmax.narrow(0, 0, rows), "r", True),
    }
    shader = Shader.of("cross_entropy", FEW_THREADS, capped=bool(softcap))
    scalars = {"vocab": vocab_size, "with_grad": int(with_grad), "cap": float(softcap)}
    return Launch(shader, operands, Grid("r", FEW_THREADS), scalars)


def _divergence(args: heads.DivergenceArgs) -> Launch:
    logits, theirs, losses, with_grad, beta, cap, teacher_cap = args
    operands = {
        "logits": Operand(logits, "r.", True),
        "teacher_logits": Operand(theirs, "r."),
        "losses": Operand(losses, "r", True),
    }
    sizes = {"vocab": min(logits.shape[1], theirs.shape[1]), "columns": logits.shape[1]}
    numbers = {"beta": float(beta), "cap": float(cap), "teacher_cap": float(teacher_cap)}
    scalars = {**sizes, **numbers, "with_grad": int(with_grad)}
    return Launch(Shader.of("divergence", FEW_THREADS), operands, Grid("r", FEW_THREADS), scalars)


def nf4_linear(op: nf4.Nf4Linear, call: Call) -> Iterator[Launch]:
    for part in geometry.nf4_work(op, call, GEMV_ROWS):
        if isinstance(part, geometry.GemmArgs):
            yield from _gemm(*part)
            continue
        arrays = zip(("codes", "scale_codes", "tables"), part.matrix, strict=True)
        stored = {name: Operand(_flat(x), ".") for name, x in arrays}
        scalars = {"blocks_in_group": part.matrix.scale_codes.shape[1]}
        if isinstance(part, geometry.Dequantize):
            operands = stored | {"values": Operand(_flat(part.target), "e", True)}
            shader = Shader.of("nf4", THREADS, **NF4_LAYOUT)
            yield Launch(shader, operands, Grid("e"), scalars)
        else:
            x, output = _batched(part.x), _batched(part.output)
            operands = stored | {"a": Operand(x, "smk"), "c": Operand(output, "smn", True)}
            shader = Shader.of("nf4", FEW_THREADS, lanes=DOTS.threads, **NF4_LAYOUT)
            yield Launch(shader, operands, DOTS, scalars | {"accumulate": 1, "columns": op.columns})
