"""The work of each op that has a kernel of its own, maps aside."""

from collections.abc import Iterator, Mapping

from engine.backends import geometry
from engine.backends.protocol import Backend, Call
from engine.backends.webgpu.work import Operand, Shader, Work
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
TILE = 64  # the rows and columns of a product that a workgroup computes
FEW_ROWS, DOT_LANES = 4, 16
NF4_PLACES = {
    "block": nf4.BLOCK,
    "offset": nf4.OFFSET,
    "scale_levels": nf4.SCALE_LEVELS,
    "group_scales": nf4.GROUP_SCALES,
}
HEAD_ROWS = 256  # whose logits exist at once


def _enough(items: int, each: int) -> int:
    return -(-items // each)


def _flat(x: Array) -> Array:
    return x.reshape((x.size,))


def _stack(x: Array) -> Array:
    return x.broadcast((1, *x.shape)[-3:])


def _dot_groups(lengths: Mapping[str, int]) -> int:
    return _enough(lengths["s"] * lengths["m"] * lengths["n"] * DOT_LANES, FEW_THREADS)


def _product(a: Array, b: Array, output: Array, accumulate: bool) -> Iterator[Work]:
    """Of matrices, or of stacks of them. Transposes are only strides."""
    if len(output.shape) > 3:
        for i in range(output.shape[0]):
            yield from _product(a.select(i), b.select(i), output.select(i), accumulate)
        return
    a, b, output = map(_stack, (a, b, output))
    operands = {"a": Operand(a, "smk"), "b": Operand(b, "skn"), "c": Operand(output, "smn", True)}
    numbers, most = {"accumulate": int(accumulate)}, {"k": ROUNDS}
    if min(output.shape[1:]) <= FEW_ROWS:
        shader = Shader.of("dots", threads=FEW_THREADS, lanes=DOT_LANES)
        yield Work(shader, operands, _dot_groups, numbers, most)
        return
    along_k = (a.strides[2] == 1, b.strides[1] == 1)
    shader = Shader.of("matmul", threads=FEW_THREADS, along_k=along_k)
    yield Work(
        shader,
        operands,
        lambda n: n["s"] * _enough(n["m"], TILE) * _enough(n["n"], TILE),
        numbers,
        most,
    )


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
    shader = Shader.of("reduce", threads=THREADS, lanes=lanes, function=op.function)
    return [
        Work(
            shader,
            operands,
            lambda n: _enough(n["o"] * n["i"] * lanes, THREADS),
            most={"k": lanes * ROUNDS},
        )
    ]


def gather(op: Gather, call: Call) -> list[Work]:
    (table, index), (output,), _ = call
    operands = {
        "table": Operand(table, "tc"),
        "index": Operand(index, "r"),
        "rows": Operand(output, "rc", True),
    }
    return [
        Work(
            Shader.of("gather", threads=THREADS),
            operands,
            lambda n: _enough(n["r"] * n["c"], THREADS),
        )
    ]


def scatter(backend: Backend, op: Scatter, call: Call) -> list[Work]:
    table, index, rows = call.inputs
    operands = {
        "table": Operand(table, "tc", True),
        "index": Operand(index, "r"),
        "rows": Operand(rows, "rc"),
    }
    if op.add and backend.deterministic:
        shader = Shader.of("scatter_in_order", threads=FEW_THREADS)
        return [Work(shader, operands, lambda n: _enough(n["c"], FEW_THREADS), most={"r": ROUNDS})]
    shader = Shader.of("scatter", threads=THREADS, summed="table" if op.add else None)
    return [Work(shader, operands, lambda n: _enough(n["r"] * n["c"], THREADS))]


def _attending(
    name: str, op: AttentionOp, spans: Array, threads: tuple[str, int], **operands: Operand
) -> Work:
    """Queries have the letter i, and keys j. There are so many `threads` for each of one."""
    (letter, heads), group = threads, op.heads // op.kv_heads
    shader = Shader.of(
        name,
        threads=FEW_THREADS,
        size=op.head_size,
        heads=op.heads,
        sharing=group,
        capped=bool(op.cap),
    )
    numbers = {
        "spans": spans.shape[0],
        "window": op.window,
        "scale": float(op.scale),
        "cap": float(op.cap),
    }
    other, rounds = ("j", ROUNDS) if letter == "i" else ("i", ROUNDS // group)
    return Work(
        shader,
        operands | {"spans": Operand(spans, "..")},
        lambda n: _enough(n[letter] * heads, FEW_THREADS),
        numbers,
        {other: rounds} if op.window > rounds else {},
    )


def attention(op: Attention, call: Call) -> list[Work]:
    (q, k, v, spans), (output, totals), _ = call
    reads = {"q": Operand(q, "i."), "k": Operand(k, "j."), "v": Operand(v, "j.")}
    writes = {"output": Operand(output, "i.", True), "totals": Operand(totals, "i.", True)}
    return [_attending("attention", op, spans, ("i", op.heads), **reads, **writes)]


def attention_scratch(node: Node) -> list[Spec]:
    """For each query and head: its log-sum-exp, and its output's product with its gradient."""
    return [Spec((*node.inputs[5].shape, 2), dtypes.float32)]


def attention_backward(op: AttentionBackward, call: Call) -> list[Work]:
    (q, k, v, spans, output, totals, grad), (dq, dk, dv), (notes,) = call
    rows = {
        name: Operand(x, "i.")
        for name, x in (("output", output), ("totals", totals), ("grad", grad))
    }
    noting = Work(
        Shader.of("attention_notes", threads=THREADS, size=op.head_size, heads=op.heads),
        rows | {"notes": Operand(notes, "i..", True)},
        lambda n: _enough(n["i"] * op.heads, THREADS),
    )
    reads = {"q": Operand(q, "i."), "k": Operand(k, "j."), "v": Operand(v, "j.")}
    reads |= {"grad": rows["grad"], "notes": Operand(notes, "i..")}
    by_key = {"dk": Operand(dk, "j.", True), "dv": Operand(dv, "j.", True)}
    return [
        noting,
        _attending("attention_dq", op, spans, ("i", op.heads), **reads, dq=Operand(dq, "i.", True)),
        _attending("attention_dkv", op, spans, ("j", op.kv_heads), **reads, **by_key),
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
        shader = Shader.of("softmax", threads=FEW_THREADS, capped=bool(part.cap))
        numbers = {"vocabulary": vocabulary, "slope": int(part.slope), "cap": float(part.cap)}
        yield Work(shader, operands, lambda n: n["r"], numbers)


def nf4_linear(op: nf4.Nf4Linear, call: Call) -> Iterator[Work]:
    for part in geometry.nf4_work(op, call, FEW_ROWS):
        if isinstance(part, geometry.Product):
            yield from _product(*part)
            continue
        stored = {name: Operand(_flat(x), ".") for name, x in part.matrix._asdict().items()}
        numbers = {"blocks_in_group": part.matrix.scale_codes.shape[1]}
        if isinstance(part, geometry.Dequantise):
            operands = stored | {"values": Operand(_flat(part.target), "e", True)}
            shader = Shader.of("nf4", threads=THREADS, **NF4_PLACES)
            yield Work(shader, operands, lambda n: _enough(n["e"], THREADS), numbers)
        else:
            x, output = _stack(part.x), _stack(part.output)
            operands = stored | {"a": Operand(x, "smk"), "c": Operand(output, "smn", True)}
            shader = Shader.of("nf4", threads=FEW_THREADS, lanes=DOT_LANES, **NF4_PLACES)
            yield Work(
                shader, operands, _dot_groups, numbers | {"accumulate": 1, "columns": op.columns}
            )
