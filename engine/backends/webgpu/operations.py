"""The work of each op that has a kernel of its own, maps aside."""

from collections.abc import Iterator

from engine.backends import geometry
from engine.backends.protocol import Backend, Call
from engine.backends.webgpu.work import Grid, Operand, Shader, Work
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.shapes import Spec
from engine.graph.tensor import Node
from engine.ops import nf4
from engine.ops.attention import Attention, AttentionBackward, AttentionOp
from engine.ops.head import HeadOp
from engine.ops.indexing import Gather, Scatter
from engine.ops.products import AddMatmul, Matmul
from engine.ops.reduce import Reduce

THREADS = 256
FEW_THREADS = 64  # for kernels whose threads hold much
ROUNDS = 16384  # of a thread's loops in one dispatch; see `Work.most`
LARGEST_PRODUCT = {"m": 2048, "n": 8192, "k": ROUNDS}
FEW_ROWS = 4
DOTS, TILES = Grid("smn", 16), Grid("smn", FEW_THREADS, tiled="mn")
NF4_PLACES = {
    "block": nf4.BLOCK,
    "offset": nf4.OFFSET,
    "scale_levels": nf4.SCALE_LEVELS,
    "group_scales": nf4.GROUP_SCALES,
}
HEAD_ROWS = 256  # whose logits exist at once


def _flat(x: Array) -> Array:
    return x.reshape((x.size,))


def _stack(x: Array) -> Array:
    return x.broadcast((1, *x.shape)[-3:])


def _product(a: Array, b: Array, output: Array, accumulate: bool) -> Iterator[Work]:
    """Of matrices, or of stacks of them. Transposes are only strides."""
    if len(output.shape) > 3:
        for i in range(output.shape[0]):
            yield from _product(a.select(i), b.select(i), output.select(i), accumulate)
        return
    a, b, output = map(_stack, (a, b, output))
    operands = {"a": Operand(a, "smk"), "b": Operand(b, "skn"), "c": Operand(output, "smn", True)}
    if min(output.shape[1:]) <= FEW_ROWS:
        shader, grid = Shader.of("dots", FEW_THREADS, lanes=DOTS.threads), DOTS
    else:
        along_k = (a.strides[2] == 1, b.strides[1] == 1)
        shader, grid = Shader.of("matmul", FEW_THREADS, along_k=along_k), TILES
    yield Work(shader, operands, grid, {"accumulate": int(accumulate)}, most=LARGEST_PRODUCT)


def matmul(op: Matmul | AddMatmul, call: Call) -> Iterator[Work]:
    rank = len(call.outputs[0].shape)
    swapped = (*range(rank - 2), rank - 1, rank - 2)
    pairs = zip(call.inputs[-2:], op.transposed, strict=True)
    a, b = (x.permute(swapped) if is_turned else x for x, is_turned in pairs)
    return _product(a, b, call.outputs[0], op.in_place)


def reduce(op: Reduce, call: Call) -> list[Work]:
    (x,), (output,), _ = call
    outer, length, inner = geometry.around_axis(x, op.axis)
    # Threads share a sum where its terms are neighbours, or where there are too few sums.
    lanes = THREADS if output.size * THREADS <= length else 16 if inner == 1 and length >= 64 else 1
    operands = {
        "x": Operand(x.reshape((outer, length, inner)), "oki"),
        "y": Operand(output.reshape((outer, inner)), "oi", True),
    }
    shader = Shader.of("reduce", THREADS, lanes=lanes, function=op.function)
    return [Work(shader, operands, Grid("oi", lanes), most={"k": lanes * ROUNDS})]


def gather(op: Gather, call: Call) -> list[Work]:
    (table, index), (output,), _ = call
    operands = {
        "table": Operand(table, "tc"),
        "index": Operand(index, "r"),
        "rows": Operand(output, "rc", True),
    }
    return [Work(Shader.of("gather", THREADS), operands, Grid("rc"))]


def scatter(backend: Backend, op: Scatter, call: Call) -> list[Work]:
    table, index, rows = call.inputs
    operands = {
        "table": Operand(table, "tc", True),
        "index": Operand(index, "r"),
        "rows": Operand(rows, "rc"),
    }
    if op.add and backend.deterministic:
        shader = Shader.of("scatter_in_order", FEW_THREADS)
        return [Work(shader, operands, Grid("c"), most={"r": ROUNDS})]
    shader = Shader.of("scatter", THREADS, summed="table" if op.add else None)
    return [Work(shader, operands, Grid("rc"))]


def _attending(
    is_software: bool, name: str, op: AttentionOp, spans: Array, grid: Grid, **operands: Operand
) -> Work:
    """Queries have the letter i, and keys j. A thread has one of them, and loops over the other."""
    sharing, capped = op.heads // op.kv_heads, bool(op.cap)
    shader = Shader.of(
        name,
        FEW_THREADS,
        size=op.head_size,
        heads=op.heads,
        sharing=sharing,
        by=grid.letters,
        capped=capped,
    )
    numbers = {
        "spans": spans.shape[0],
        "window": op.window,
        "scale": float(op.scale),
        "cap": float(op.cap),
    }
    rounds = ROUNDS // (op.head_size // 4 + 1 if is_software else 1)  # which counts inner loops too
    other, rounds = ("j", rounds) if grid.letters == "i" else ("i", max(rounds // sharing, 1))
    most = {other: rounds} if op.window > rounds else {}
    return Work(shader, operands | {"spans": Operand(spans, "..")}, grid, numbers, most)


def attention(is_software: bool, op: Attention, call: Call) -> list[Work]:
    (q, k, v, spans), (output, totals), _ = call
    reads = {"q": Operand(q, "i."), "k": Operand(k, "j."), "v": Operand(v, "j.")}
    writes = {"output": Operand(output, "i.", True), "totals": Operand(totals, "i.", True)}
    return [_attending(is_software, "attention", op, spans, Grid("i", op.heads), **reads, **writes)]


def attention_scratch(node: Node) -> list[Spec]:
    """For each query and head: its log-sum-exp, and its output's product with its gradient."""
    return [Spec((*node.inputs[5].shape, 2), dtypes.float32)]


def attention_backward(is_software: bool, op: AttentionBackward, call: Call) -> list[Work]:
    (q, k, v, spans, output, totals, grad), (dq, dk, dv), (notes,) = call
    rows = {
        name: Operand(x, "i.")
        for name, x in (("output", output), ("totals", totals), ("grad", grad))
    }
    noting = Work(
        Shader.of("attention_notes", THREADS, size=op.head_size, heads=op.heads),
        rows | {"notes": Operand(notes, "i..", True)},
        Grid("i", op.heads),
    )
    reads = {"q": Operand(q, "i."), "k": Operand(k, "j."), "v": Operand(v, "j.")}
    reads |= {"grad": rows["grad"], "notes": Operand(notes, "i..")}
    by_key = {"dk": Operand(dk, "j.", True), "dv": Operand(dv, "j.", True)}
    return [
        noting,
        _attending(
            is_software,
            "attention_backward",
            op,
            spans,
            Grid("i", op.heads),
            **reads,
            dq=Operand(dq, "i.", True),
        ),
        _attending(
            is_software, "attention_backward", op, spans, Grid("j", op.kv_heads), **reads, **by_key
        ),
    ]


def head_scratch(node: Node) -> list[Spec]:
    return geometry.head_scratch(node, HEAD_ROWS, dtypes.float32)


def head(op: HeadOp, call: Call) -> Iterator[Work]:
    for part in geometry.head_chunks(op, call):
        if isinstance(part, geometry.Product):
            yield from _product(*part)
            continue
        rows, vocabulary = part.logits.shape
        operands = {
            "logits": Operand(part.logits, "r.", True),
            "labels": Operand(part.labels, "r"),
            "log_probs": Operand(part.log_probs.narrow(0, 0, rows), "r", True),
            "likeliest": Operand(part.likeliest.narrow(0, 0, rows), "r", True),
        }
        shader = Shader.of("softmax", FEW_THREADS, capped=bool(part.cap))
        numbers = {"vocabulary": vocabulary, "slope": int(part.slope), "cap": float(part.cap)}
        yield Work(shader, operands, Grid("r", FEW_THREADS), numbers)


def nf4_linear(op: nf4.Nf4Linear, call: Call) -> Iterator[Work]:
    for part in geometry.nf4_work(op, call, FEW_ROWS):
        if isinstance(part, geometry.Product):
            yield from _product(*part)
            continue
        stored = {name: Operand(_flat(x), ".") for name, x in part.matrix._asdict().items()}
        numbers = {"blocks_in_group": part.matrix.scale_codes.shape[1]}
        if isinstance(part, geometry.Dequantise):
            operands = stored | {"values": Operand(_flat(part.target), "e", True)}
            shader = Shader.of("nf4", THREADS, **NF4_PLACES)
            yield Work(shader, operands, Grid("e"), numbers)
        else:
            x, output = _stack(part.x), _stack(part.output)
            operands = stored | {"a": Operand(x, "smk"), "c": Operand(output, "smn", True)}
            shader = Shader.of("nf4", FEW_THREADS, lanes=DOTS.threads, **NF4_PLACES)
            yield Work(shader, operands, DOTS, numbers | {"accumulate": 1, "columns": op.columns})
