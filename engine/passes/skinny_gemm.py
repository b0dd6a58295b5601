"""The pass that groups the skinny GEMMs that read one matrix, with any map that computes it."""

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple, cast

from engine.graph import dtypes, tape
from engine.graph.graph import Graph, InPlaceRewriter, ancestors
from engine.graph.tape import Phase
from engine.graph.tensor import Node, Tensor
from engine.ops.elementwise import Map
from engine.ops.matmul import AddMatmul, Matmul
from engine.ops.skinny_gemm import SkinnyGemm, SkinnyGemmGroup
from engine.ops.views import Concatenate, Split, View

MAX_RANK, MIN_COLUMNS, MAX_MATRICES = 32, 256, 2  # the sums must fit in registers


class _Member(NamedTuple):
    node: Node
    matrix: Tensor
    side: int

    @property
    def other(self) -> Tensor:
        return self.node.inputs[-1 - self.side]


def group_skinny_gemms(graph: Graph) -> Graph:
    new, done = InPlaceRewriter(graph), set[Node]()
    groups: dict[Node | Tensor, list[_Member]] = defaultdict(list)
    for member in filter(None, map(_as_member, graph.nodes)):
        groups[_map_of(member.matrix) or member.matrix].append(member)
    firsts = {key if isinstance(key, Node) else x[0].node: x for key, x in groups.items()}

    def keep(node: Node) -> None:
        new.keep(node)
        done.add(node)

    def join(first: Node, members: Sequence[_Member]) -> None:
        """Emit the group in the place of `first`, after the nodes that its operands need."""
        members = sorted(members, key=lambda member: not member.node.op.in_place)
        accumulators = [member.node.inputs[0] for member in members if member.node.op.in_place]
        operands = [*accumulators, *(member.other for member in members)]
        for node in ancestors(operands, lambda x: None if x.producer in done else x.producer):
            keep(node)
        map_op = first.op if isinstance(first.op, Map) else None
        sources, results = (first.inputs, first.outputs) if map_op else ([members[0].matrix], ())
        places = {matrix: place for place, matrix in enumerate(results or sources)}
        gemms = (SkinnyGemm(cast(Matmul, x.node.op), places[x.matrix], x.side) for x in members)
        outputs = SkinnyGemmGroup(tuple(gemms), map_op)(*(new[x] for x in (*operands, *sources)))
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
    (output,), operands = node.outputs, node.inputs[-2:]
    if op.in_place and (op.transposed != (True, False) or output.dtype != dtypes.float32):
        return None
    if not op.in_place and op.transposed[0]:
        return None
    for side in (0, 1) if op.in_place else (0,):
        columns, rank = operands[side].shape[1], output.shape[1 - side]
        is_static = isinstance(columns, int) and isinstance(rank, int)
        is_skinny = is_static and 0 < int(rank) <= MAX_RANK and int(columns) >= MIN_COLUMNS
        if is_skinny and operands[side].dtype in dtypes.HALVES:
            return _Member(node, _original(operands[side]), side)
    return None


def _original(x: Tensor) -> Tensor:
    """Return the part of a concatenation if `x` is that part split off again, and otherwise `x`."""
    split = x.producer
    if split and isinstance(split.op, Split) and (whole := split.inputs[0].producer):
        shapes = [[part.shape for part in parts] for parts in (whole.inputs, split.outputs)]
        if whole.op == Concatenate(split.op.axis) and shapes[0] == shapes[1]:
            return dict(zip(split.outputs, whole.inputs, strict=True))[x]
    return x


def _map_of(x: Tensor) -> Node | None:
    if not (node := x.producer) or not isinstance(node.op, Map) or not node.inputs:
        return None
    uses_index = any(step.function == "index" for step in node.op.steps)
    are_alike = all(operand.spec == x.spec for operand in (*node.inputs, *node.outputs))
    return node if are_alike and not uses_index and len(node.outputs) <= MAX_MATRICES else None


def _ready(first: Node, members: Sequence[_Member], done: Container[Node]) -> list[_Member]:
    """Return the members that can run as early as `first`: at most one of each kind per matrix."""
    group = {first, *(member.node for member in members)}
    chosen: dict[tuple[Tensor, bool], _Member] = {}

    def is_available(x: Tensor) -> bool:
        if (node := x.producer) is None or node in done:
            return True
        can_move = isinstance(node.op, View) or node.scope.phase is Phase.RECOMPUTED
        return can_move and node not in group and all(map(is_available, node.inputs))

    for member in members:
        operands = [*member.node.inputs[:-2], member.other]
        if member.node not in done and all(map(is_available, operands)):
            chosen.setdefault((member.matrix, member.node.op.in_place), member)
    return list(chosen.values())
