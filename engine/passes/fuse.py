"""The passes that fuse ops, to make fewer trips through memory."""

import math
from dataclasses import dataclass, field

from engine.graph.dtypes import widened
from engine.graph.graph import Graph, InPlaceRewriter
from engine.graph.tape import Phase
from engine.graph.tensor import Node, Tensor
from engine.ops.constants import Arange, Constant
from engine.ops.elementwise import Elementwise, Map, Step
from engine.ops.matmul import AddMatmul, Matmul

FUSIBLE = (Elementwise, Constant, Arange)
MAX_MAP_NODES = 64  # a compiler's time grows faster than a kernel's length


def fuse_matmul_sums(graph: Graph) -> Graph:
    """Turn acc + a @ b into one accumulating matmul, at the matmul's place in the graph."""
    new, readers = InPlaceRewriter(graph), graph.readers()

    def only_reader(tensor: Tensor, kind: str) -> Node | None:
        node, *others = readers[tensor]
        return node if node and not others and node.kind == kind else None

    def accumulate(node: Node, op: Matmul) -> bool:
        (product,) = node.outputs
        cast = only_reader(product, "cast")
        if cast and cast.outputs[0].dtype == widened(product.dtype):
            (product,) = cast.outputs
        addition = only_reader(product, "add")
        if addition is None or product.ndim != 2:
            return False
        (acc,) = (x for x in addition.inputs if x is not product)
        if acc.spec != product.spec or (acc.producer and acc.producer.order > node.order):
            return False
        if node.scope.phase is Phase.BLOCK and addition.scope is not node.scope:
            return False
        fused = AddMatmul(transposed=op.transposed)
        inputs = [new[acc], *new.inputs(node)]
        new.replace(addition.outputs, Node(fused, inputs, [acc], node.scope).outputs)
        return True

    for node in graph.nodes:
        already_fused = node.outputs[0] in new.replaced
        if not already_fused and not (isinstance(node.op, Matmul) and accumulate(node, node.op)):
            new.keep(node)
    return new.finish()


@dataclass(eq=False)
class _Group:
    nodes: list[Node] = field(default_factory=list)
    open: bool = True  # nothing outside has read from it yet, so more nodes can still join


def fuse_elementwise(graph: Graph, max_operands: float = math.inf) -> Graph:
    """Turn every run of connected elementwise ops of one shape into a Map."""
    groups = _group(graph)
    new, readers = InPlaceRewriter(graph), graph.readers()

    def fuse(members: list[Node]) -> None:
        inside = set(members)
        values = [member.outputs[0] for member in members]
        results = [x for x in values if not inside.issuperset(readers[x])]
        op, inputs = _as_map(members, results)
        if len(inputs) + len(results) <= max_operands:
            scope = members[-1].scope
            new.replace(results, Node(op, [new[x] for x in inputs], results, scope).outputs)
        else:
            ordered = sorted(members, key=lambda member: member.order)
            fuse(ordered[: len(members) // 2])
            fuse(ordered[len(members) // 2 :])

    for node in graph.nodes:
        if node not in groups:
            new.keep(node)
        elif node is groups[node].nodes[-1]:
            fuse(groups[node].nodes)
    return new.finish()


def _is_constant(tensor: Tensor) -> bool:
    return tensor.producer is not None and isinstance(tensor.producer.op, Constant)


def _group(graph: Graph) -> dict[Node, _Group]:
    groups: dict[Node, _Group] = {}
    for node in graph.nodes:
        fusible = isinstance(node.op, FUSIBLE)
        joined = _Group()
        for tensor in node.inputs:
            source = groups.get(tensor.producer) if tensor.producer else None
            if source is None or source is joined or _is_constant(tensor):
                continue
            has_room = len(joined.nodes) + len(source.nodes) < MAX_MAP_NODES
            if fusible and has_room and source.open and tensor.shape == node.outputs[0].shape:
                joined.nodes += source.nodes
                groups.update(dict.fromkeys(source.nodes, joined))
            else:
                source.open = False
        if fusible:
            joined.nodes.append(node)
            groups[node] = joined
    return groups


def _as_map(members: list[Node], results: list[Tensor]) -> tuple[Map, list[Tensor]]:
    inside = {member.outputs[0] for member in members}
    outside = dict.fromkeys(x for member in members for x in member.inputs if x not in inside)
    inputs = [x for x in outside if not _is_constant(x)]
    constants = [x.producer for x in outside if x.producer and _is_constant(x)]
    numbers = {tensor: number for number, tensor in enumerate(inputs)}
    steps = []
    for node in [*constants, *sorted(members, key=lambda member: member.order)]:
        (value,) = node.outputs
        if isinstance(node.op, Elementwise):
            operands = tuple(numbers[x] for x in node.inputs)
            steps.append(Step(node.op.function, operands, value.dtype))
        elif isinstance(node.op, Constant):
            steps.append(Step("constant", (), value.dtype, node.op.literal))
        else:
            steps.append(Step("index", (), value.dtype))
        numbers[value] = len(numbers)
    return Map(tuple(steps), tuple(numbers[x] for x in results), results[0].shape), inputs
