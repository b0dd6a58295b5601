"""The passes that fuse LoRA's matmuls into the base matmul. `ops/fused_lora.py` has the algebra."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple, cast

from engine.graph import tape
from engine.graph.graph import Graph, InPlaceRewriter
from engine.graph.shapes import static
from engine.graph.tape import Phase
from engine.graph.tensor import Node, Tensor
from engine.ops import fused_lora
from engine.ops.elementwise import Map
from engine.ops.fused_lora import BaseView, FusedLoraMatmul, Padding, ScaledMatmul
from engine.ops.matmul import AddMatmul, Matmul, MatmulOp
from engine.ops.nf4 import Nf4Linear
from engine.ops.views import Concatenate, Split, base, concatenate, zeros
from engine.passes.recompute import kept_values
from engine.passes.simplify import uniform_value

FORWARD, BACKWARD = (False, True), (False, False)  # which operands of a matmul are transposed


class _BaseMatmul(NamedTuple):
    """A matmul of `x` and a frozen weight, into which adapters can be fused."""

    x: Tensor
    weight: Sequence[Tensor]
    rows: tuple[int, ...]
    columns: int
    backward: bool
    max_rank: int = fused_lora.MAX_FUSED_RANK  # of all its adapters together


class _LoraTerm(NamedTuple):
    """An adapter's matmul that is added to the base matmul's output."""

    lora_a_out: Tensor  # the low-rank activation: x A', or dy B
    factor: Tensor  # B, or A
    start: int  # among the output's columns


def fold_scales(graph: Graph) -> Graph:
    """Fold a multiplication by a constant, such as LoRA's scale, into the matmuls before it."""
    found = {node: matmuls for node in graph.nodes if (matmuls := _scaled_matmuls(node))}
    if not found:
        return graph
    new, readers = InPlaceRewriter(graph), graph.readers()
    for node in graph.nodes:
        matmuls = found.get(node, [])
        values = (node.inputs[0], *(x.outputs[0] for x in matmuls)) if matmuls else ()
        if not matmuls or any(len(readers[x]) > 1 for x in values):
            new.keep(node)
            continue
        tape.scope.set(node.scope)
        scale = cast(float, uniform_value(node.inputs[1]))
        ops = (ScaledMatmul(scale, transposed=cast(Matmul, x.op).transposed) for x in matmuls)
        parts = [op(*new.inputs(x))[0] for op, x in zip(ops, matmuls, strict=True)]
        new.replace(node.outputs, [concatenate(parts, 1)])
    return new.finish()


def _scaled_matmuls(node: Node) -> list[Node]:
    """Return the matmuls whose concatenated outputs `node` multiplies by a constant, if any."""
    if node.kind != "multiply" or not uniform_value(node.inputs[1]):
        return []
    whole, parts = node.inputs[0], column_parts(node.inputs[0])
    matmuls = [x.producer for x in parts if x.producer and type(x.producer.op) is Matmul]
    fits = whole.ndim == 2 and whole.spec == node.outputs[0].spec
    return matmuls if fits and len(matmuls) == len(parts) else []


def fuse_adapters(graph: Graph) -> Graph:
    new, readers, kept = InPlaceRewriter(graph), graph.readers(), set(kept_values(graph))
    read_only = set(graph.state()) - graph.updates.keys()
    layouts: dict[tuple[Tensor, bool], dict[Tensor, int]] = {}
    padded: dict[tuple[Tensor, ...], Tensor] = {}

    def has_room(frozen: _BaseMatmul, terms: Sequence[_LoraTerm]) -> bool:
        """Check that the adapters fit, and are the same throughout: they may be copied in once."""
        if not 0 < sum(static(term.lora_a_out.shape[1]) for term in terms) <= frozen.max_rank:
            return False
        factors = {term.factor: term.start for term in terms}
        first = layouts.setdefault((frozen.weight[0], frozen.backward), factors)
        return first == factors and read_only.issuperset(factors)

    def padded_input(x: Tensor, lora_a_outs: Sequence[Tensor], width: int) -> Tensor:
        parts, tokens = [new[x]], x.shape[0]
        for a_out in _unsplit(lora_a_outs):
            # A kept value in one buffer with a dropped x would keep the memory of both alive.
            must_copy = base(a_out) in kept and base(x) not in kept
            parts += Map.copying(a_out.spec)(new[a_out]) if must_copy else [new[a_out]]
        if missing := width - sum(static(lora_a_out.shape[1]) for lora_a_out in lora_a_outs):
            parts.append(zeros((tokens, missing), x.dtype))
        if padding := -(static(x.shape[1]) + width) % fused_lora.ROW_ALIGN:
            parts += Padding((tokens, padding))(new[x])
        return concatenate(parts, 1)

    for node in graph.nodes:
        found = node.op.in_place and (_match_forward(node) or _match_backward(node, readers))
        if not found or not has_room(*found):
            new.keep(node)
            continue
        tape.scope.set(node.scope)
        frozen, terms = found
        *offsets, rank = accumulate((static(term.lora_a_out.shape[1]) for term in terms), initial=0)
        lora_a_outs, factors, starts = zip(*terms, strict=True)
        width = rank + -rank % fused_lora.K_ALIGN
        # A recomputed matmul reuses the padded input of the forward pass, if that was kept.
        if (key := (frozen.x, *factors)) not in padded or node.scope.phase is not Phase.RECOMPUTED:
            padded[key] = padded_input(frozen.x, lora_a_outs, width)
        places = tuple(zip(starts, offsets, strict=True))
        op = FusedLoraMatmul(frozen.rows, frozen.columns, width, places, frozen.backward)
        new.replace(node.outputs, op(padded[key], *(new[x] for x in (*factors, *frozen.weight))))
    return new.finish()


def _match_forward(node: Node) -> tuple[_BaseMatmul, Sequence[_LoraTerm]] | None:
    """Match the forward pattern: x W', added to each part's (x A') B' or to zeros."""
    if (frozen := _match_base(node)) is None or frozen.backward:
        return None
    terms, start = [], 0
    for part in column_parts(node.inputs[0]):
        if (lora := part.producer) and lora.op == Matmul(transposed=FORWARD):
            terms.append(_LoraTerm(lora.inputs[0], lora.inputs[1], start))
        elif uniform_value(part) != 0:
            return None
        start += static(part.shape[1])
    return frozen, terms


def _match_backward(
    node: Node, readers: dict[Tensor, list[Node | None]]
) -> tuple[_BaseMatmul, Sequence[_LoraTerm]] | None:
    """Match the backward pattern: (dy B) A, added to dy W."""
    if node.op != AddMatmul(transposed=BACKWARD):
        return None
    acc, lora_a_out, factor = node.inputs
    if (first := acc.producer) is None or len(readers[acc]) > 1 or acc.dtype != lora_a_out.dtype:
        return None
    if first.op.in_place and uniform_value(first.inputs[0]) != 0:
        return None
    frozen = _match_base(first)
    return (frozen, [_LoraTerm(lora_a_out, factor, 0)]) if frozen and frozen.backward else None


def _match_base(node: Node) -> _BaseMatmul | None:
    if isinstance(op := node.op, Nf4Linear):
        return _BaseMatmul(node.inputs[1], node.inputs[2:], op.rows, op.columns, op.backward)
    if isinstance(op, MatmulOp) and not isinstance(op, ScaledMatmul):
        x, weight = node.inputs[-2:]
        view = weight.producer
        if view and isinstance(part := view.op, BaseView) and op.transposed in (FORWARD, BACKWARD):
            backward = op.transposed == BACKWARD
            max_rank = static(view.inputs[0].shape[0]) - part.rows
            return _BaseMatmul(x, view.inputs, (part.rows,), part.columns, backward, max_rank)
    return None


def column_parts(x: Tensor) -> Sequence[Tensor]:
    return x.producer.inputs if x.producer and x.producer.op == Concatenate(1) else [x]


def _unsplit(parts: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yield the parts, replacing all the outputs of one column split by its input."""
    for node, group in groupby(parts, lambda part: part.producer):
        run = list(group)
        is_whole = node is not None and list(map(id, node.outputs)) == list(map(id, run))
        if node and is_whole and isinstance(node.op, Split) and node.op.axis == 1:
            yield from node.inputs
        else:
            yield from run
