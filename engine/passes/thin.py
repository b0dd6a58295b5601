"""Group the thin products that read one matrix, with the map that computes it if there is one."""

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple, cast

from engine.graph import dtypes, tape
from engine.graph.graph import Edit, Graph, history
from engine.graph.tape import Phase
from engine.graph.tensor import Node, Tensor
from engine.ops.elementwise import Map
from engine.ops.products import AddMatmul, Matmul
from engine.ops.thin import Thin, ThinProducts
from engine.ops.views import Concatenate, Split, View

LARGEST_RANK, LEAST_COLUMNS, MOST_MATRICES = 32, 256, 2  # the sums must fit in registers


class _Member(NamedTuple):
    node: Node
    matrix: Tensor
    side: int

    @property
    def other(self) -> Tensor:
        return self.node.inputs[-1 - self.side]


def group_thin_products(graph: Graph) -> Graph:
    new, done = Edit(graph), set[Node]()
    groups: dict[Node | Tensor, list[_Member]] = defaultdict(list)
    for member in filter(None, map(_as_member, graph.nodes)):
        groups[_map_of(member.matrix) or member.matrix].append(member)
    firsts = {key if isinstance(key, Node) else x[0].node: x for key, x in groups.items()}

    def keep(node: Node) -> None:
        new.keep(node)
        done.add(node)

    def join(first: Node, members: Sequence[_Member]) -> None:
        """At the place of the first. What the others wait for moves ahead of it."""
        members = sorted(members, key=lambda member: not member.node.op.in_place)
        totals = [member.node.inputs[0] for member in members if member.node.op.in_place]
        operands = [*totals, *(member.other for member in members)]
        for node in history(operands, lambda x: None if x.producer in done else x.producer):
            keep(node)
        map_op = first.op if isinstance(first.op, Map) else None
        sources, results = (first.inputs, first.outputs) if map_op else ([members[0].matrix], ())
        places = {matrix: place for place, matrix in enumerate(results or sources)}
        products = (Thin(cast(Matmul, x.node.op), places[x.matrix], x.side) for x in members)
        outputs = ThinProducts(tuple(products), map_op)(*(new[x] for x in (*operands, *sources)))
        new.replace([*(member.node.outputs[0] for member in members), *results], outputs)
        done.update([first, *(member.node for member in members)])

    for node in graph.nodes:
        if node in done:
            continue
        members = _ready(node, firsts[node], done) if node in firsts else ()
        if members and len(members) + isinstance(node.op, Map) > 1:
            tape.scope.set(node.scope)
            join(node, members)
        else:
            keep(node)
    return new.finish()


def _as_member(node: Node) -> _Member | None:
    if not isinstance(op := node.op, Matmul | AddMatmul) or node.outputs[0].ndim != 2:
        return None
    (output,), factors = node.outputs, node.inputs[-2:]
    if op.in_place and (op.transposed != (True, False) or output.dtype != dtypes.float32):
        return None
    if not op.in_place and op.transposed[0]:
        return None
    for side in (0, 1) if op.in_place else (0,):
        columns, rank = factors[side].shape[1], output.shape[1 - side]
        is_static = isinstance(columns, int) and isinstance(rank, int)
        is_thin = is_static and 0 < int(rank) <= LARGEST_RANK and int(columns) >= LEAST_COLUMNS
        if is_thin and factors[side].dtype in dtypes.HALVES:
            return _Member(node, _original(factors[side]), side)
    return None


def _original(x: Tensor) -> Tensor:
    """The part of a concatenation that has been split off it again."""
    split = x.producer
    if split and isinstance(split.op, Split) and (whole := split.inputs[0].producer):
        shapes = [[part.shape for part in parts] for parts in (whole.inputs, split.outputs)]
        if whole.op == Concatenate(split.op.axis) and shapes[0] == shapes[1]:
            return dict(zip(split.outputs, whole.inputs, strict=True))[x]
    return x


def _map_of(x: Tensor) -> Node | None:
    if (node := x.producer) and isinstance(node.op, Map) and node.inputs:
        if any(step.function == "index" for step in node.op.steps):
            return None
        are_alike = all(operand.spec == x.spec for operand in (*node.inputs, *node.outputs))
        return node if are_alike and len(node.outputs) <= MOST_MATRICES else None
    return None


def _ready(first: Node, members: Sequence[_Member], done: Container[Node]) -> list[_Member]:
    """Those that can run as early as `first`: at most one of each kind for a matrix."""
    group = {first, *(member.node for member in members)}
    chosen: dict[tuple[Tensor, bool], _Member] = {}

    def can_be_had(x: Tensor) -> bool:
        if (node := x.producer) is None or node in done:
            return True
        can_move = isinstance(node.op, View) or node.scope.phase is Phase.RECOMPUTED
        return can_move and node not in group and all(map(can_be_had, node.inputs))

    for member in members:
        operands = [*member.node.inputs[:-2], member.other]
        if member.node not in done and all(map(can_be_had, operands)):
            chosen.setdefault((member.matrix, member.node.op.in_place), member)
    return list(chosen.values())
