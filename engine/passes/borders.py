"""Join adapters' products to their frozen weight's. `ops/borders.py` has the algebra."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple, cast

from engine.graph import tape
from engine.graph.graph import Edit, Graph
from engine.graph.shapes import static
from engine.graph.tape import Phase
from engine.graph.tensor import Node, Tensor
from engine.ops.borders import LINE, PIECE, WIDEST, BorderedProduct, Corner, Gap, ScaledMatmul
from engine.ops.elementwise import Map
from engine.ops.nf4 import Nf4Linear
from engine.ops.products import AddMatmul, Matmul, Product
from engine.ops.views import Concatenate, Split, base, concatenate, zeros
from engine.passes.recompute import kept_values
from engine.passes.simplify import uniform_value

FORWARD, BACKWARD = (False, True), (False, False)  # which factors of a layer's product are turned


class _Frozen(NamedTuple):
    """A product of `x` and a weight that can have a border."""

    x: Tensor
    weight: Sequence[Tensor]
    rows: tuple[int, ...]
    columns: int
    backward: bool
    room: int = WIDEST  # for a border


class _Term(NamedTuple):
    """A thin product that is added to it."""

    low: Tensor
    factor: Tensor
    start: int  # among the output's columns


def fold_scales(graph: Graph) -> Graph:
    """A product applies the number that it is multiplied by, such as an adapter's scale."""
    found = {node: products for node in graph.nodes if (products := _scaled_products(node))}
    if not found:
        return graph
    new, readers = Edit(graph), graph.readers()
    for node in graph.nodes:
        products = found.get(node, [])
        values = (node.inputs[0], *(x.outputs[0] for x in products)) if products else ()
        if not products or any(len(readers[x]) > 1 for x in values):
            new.keep(node)
            continue
        tape.scope.set(node.scope)
        scale = cast(float, uniform_value(node.inputs[1]))
        ops = (ScaledMatmul(scale, transposed=cast(Matmul, x.op).transposed) for x in products)
        parts = [op(*new.inputs(x))[0] for op, x in zip(ops, products, strict=True)]
        new.replace(node.outputs, [concatenate(parts, 1)])
    return new.finish()


def _scaled_products(node: Node) -> list[Node]:
    """Those that lie side by side in the matrix that `node` multiplies by a number."""
    if node.kind != "multiply" or not uniform_value(node.inputs[1]):
        return []
    whole, parts = node.inputs[0], _side_by_side(node.inputs[0])
    products = [x.producer for x in parts if x.producer and type(x.producer.op) is Matmul]
    fits = whole.ndim == 2 and whole.spec == node.outputs[0].spec
    return products if fits and len(products) == len(parts) else []


def join_adapters(graph: Graph) -> Graph:
    new, readers, kept = Edit(graph), graph.readers(), set(kept_values(graph))
    fixed = set(graph.state()) - graph.updates.keys()
    borders: dict[tuple[Tensor, bool], dict[Tensor, int]] = {}
    joined: dict[tuple[Tensor, ...], Tensor] = {}

    def has_room(frozen: _Frozen, terms: Sequence[_Term]) -> bool:
        """Throughout the program, as a border may be laid just once, at its start."""
        if not 0 < sum(static(term.low.shape[1]) for term in terms) <= frozen.room:
            return False
        factors = {term.factor: term.start for term in terms}
        first = borders.setdefault((frozen.weight[0], frozen.backward), factors)
        return first == factors and fixed.issuperset(factors)

    def widened(x: Tensor, lows: Sequence[Tensor], width: int) -> Tensor:
        parts, tokens = [new[x]], x.shape[0]
        for low in _unsplit(lows):
            # Beside an x that is dropped, one that is kept would keep the memory of both.
            apart = base(low) in kept and base(x) not in kept
            parts += Map.copying(low.spec)(new[low]) if apart else [new[low]]
        if short := width - sum(static(low.shape[1]) for low in lows):
            parts.append(zeros((tokens, short), x.dtype))
        if gap := -(static(x.shape[1]) + width) % LINE:
            parts += Gap((tokens, gap))(new[x])
        return concatenate(parts, 1)

    for node in graph.nodes:
        found = node.op.in_place and (_forward(node) or _backward(node, readers))
        if not found or not has_room(*found):
            new.keep(node)
            continue
        tape.scope.set(node.scope)
        frozen, terms = found
        *offsets, rank = accumulate((static(term.low.shape[1]) for term in terms), initial=0)
        (lows, factors, starts), width = zip(*terms, strict=True), rank + -rank % PIECE
        # A product that is computed again finds its input still joined, if that was kept.
        if (key := (frozen.x, *factors)) not in joined or node.scope.phase is not Phase.RECOMPUTED:
            joined[key] = widened(frozen.x, lows, width)
        places = tuple(zip(starts, offsets, strict=True))
        op = BorderedProduct(frozen.rows, frozen.columns, width, places, frozen.backward)
        new.replace(node.outputs, op(joined[key], *(new[x] for x in (*factors, *frozen.weight))))
    return new.finish()


def _forward(node: Node) -> tuple[_Frozen, Sequence[_Term]] | None:
    """x W', added to each part's low B' or to zeros."""
    if (frozen := _frozen(node)) is None or frozen.backward:
        return None
    terms, start = [], 0
    for part in _side_by_side(node.inputs[0]):
        if (thin := part.producer) and thin.op == Matmul(transposed=FORWARD):
            terms.append(_Term(thin.inputs[0], thin.inputs[1], start))
        elif uniform_value(part) != 0:
            return None
        start += static(part.shape[1])
    return frozen, terms


def _backward(
    node: Node, readers: dict[Tensor, list[Node | None]]
) -> tuple[_Frozen, Sequence[_Term]] | None:
    """low A, added to dy W."""
    if node.op != AddMatmul(transposed=BACKWARD):
        return None
    total, low, factor = node.inputs
    if (first := total.producer) is None or len(readers[total]) > 1 or total.dtype != low.dtype:
        return None
    if first.op.in_place and uniform_value(first.inputs[0]) != 0:
        return None
    frozen = _frozen(first)
    return (frozen, [_Term(low, factor, 0)]) if frozen and frozen.backward else None


def _frozen(node: Node) -> _Frozen | None:
    if isinstance(op := node.op, Nf4Linear):
        return _Frozen(node.inputs[1], node.inputs[2:], op.rows, op.columns, op.backward)
    if isinstance(op, Product) and not isinstance(op, ScaledMatmul):
        x, weight = node.inputs[-2:]
        view = weight.producer
        if view and isinstance(corner := view.op, Corner) and op.transposed in (FORWARD, BACKWARD):
            backward = op.transposed == BACKWARD
            room = static(view.inputs[0].shape[0]) - corner.rows
            return _Frozen(x, view.inputs, (corner.rows,), corner.columns, backward, room)
    return None


def _side_by_side(x: Tensor) -> Sequence[Tensor]:
    return x.producer.inputs if x.producer and x.producer.op == Concatenate(1) else [x]


def _unsplit(parts: Sequence[Tensor]) -> Iterator[Tensor]:
    """With a whole in place of all its columns."""
    for node, group in groupby(parts, lambda part: part.producer):
        run = list(group)
        is_whole = node is not None and list(map(id, node.outputs)) == list(map(id, run))
        if node and is_whole and isinstance(node.op, Split) and node.op.axis == 1:
            yield from node.inputs
        else:
            yield from run
