"""The pass that inserts the copies that make it safe for values to share memory.

Afterwards, without exception: a view lies in its input; the parts of a concatenation lie in the
whole; an in-place op's output lies in the input it replaces; a state's next value lies in that
state; and every operand has the layout that its op asks for.
"""

import math

from engine.graph import tape
from engine.graph.graph import Graph, InPlaceRewriter
from engine.graph.tensor import Layout, Node, Tensor
from engine.ops.elementwise import Map
from engine.ops.views import Broadcast, Concatenate, Permute, Reshape, View, base


def insert_copies(graph: Graph) -> Graph:
    aliasing, new = _AliasAnalysis(graph), InPlaceRewriter(graph)
    for node in graph.nodes:
        tape.scope.set(node.scope)
        inputs = [x if aliasing.can_use(node, i) else _copy(x) for i, x in enumerate(node.inputs)]
        new.keep(node, inputs)
    tape.scope.set(tape.OUTSIDE)
    outputs = [x if _has_layout(x, Layout.DENSE) else _copy(x) for x in graph.outputs]
    outputs = [_copy(x) if base(x).producer is None else x for x in outputs]
    updates = dict(graph.updates)
    late = [state for state in updates if not aliasing.updates_in_place(state)]
    # Old state is set aside before any is written, or swapping two would lose one.
    for state in late:
        if base(updates[state]) in updates:
            updates[state] = _copy(updates[state])
    for state in late:
        updates[state] = _copy(updates[state])
    new.move()
    return Graph(graph.inputs, outputs, updates)


def _copy(x: Tensor) -> Tensor:
    return Map.copying(x.spec)(x)[0]


def _contiguous_axis(x: Tensor) -> int | None:
    axes = list(range(x.ndim))  # what each of its axes is in the tensor that it is a view of
    while (node := x.producer) and isinstance(node.op, View) and not isinstance(node.op, Reshape):
        if isinstance(node.op, Broadcast):
            return None
        if isinstance(node.op, Permute):
            axes = [node.op.axes[axis] for axis in axes]
        (x,) = node.inputs
    return axes.index(x.ndim - 1) if axes else -1


def _has_layout(x: Tensor, layout: Layout) -> bool:
    match layout:
        case Layout.ANY:
            return True
        case Layout.MATRIX:
            return _contiguous_axis(x) in (x.ndim - 1, x.ndim - 2)
        case Layout.ROWS:
            return _contiguous_axis(x) == x.ndim - 1
        case Layout.DENSE:
            return base(x) is x or (x.producer is not None and isinstance(x.producer.op, Reshape))


class _AliasAnalysis:
    """The analysis of which values can take another's memory without a copy."""

    def __init__(self, graph: Graph):
        self.updates = graph.updates
        self.readers = graph.readers()
        self.last_read: dict[Tensor, float] = {}  # of a tensor or any view of it
        for node in graph.nodes:
            self.last_read.update((base(x), node.order) for x in node.inputs)
        self.last_read.update((base(x), math.inf) for x in graph.results)

    def can_use(self, node: Node, position: int) -> bool:
        tensor = node.inputs[position]
        if isinstance(node.op, Concatenate):
            is_whole = tensor.producer is not None and isinstance(tensor.producer.op, Concatenate)
            return (is_whole or self._movable(tensor)) and self._allows_row_stride(tensor, node)
        if position < node.op.overwrites:
            return self._can_overwrite(node, position)
        return _has_layout(tensor, node.op.layout)

    def updates_in_place(self, state: Tensor) -> bool:
        value = self.updates[state]
        node = value.producer
        if node is None or self.readers[value].count(None) > 1:
            return False
        if value in node.overwritten:
            position = next(i for i, x in enumerate(node.outputs) if x is value)
            return node.inputs[position] is state and self._can_overwrite(node, position)
        if not self._movable(value):
            return False
        # A map reads each element before it writes it, so it alone may write what it reads.
        reads_whole = all(x is state for x in node.inputs if base(x) is state)
        aligned = reads_whole and isinstance(node.op, Map)
        last_read = self.last_read.get(state, -1)
        return last_read < node.order or (last_read == node.order and aligned)

    def _movable(self, tensor: Tensor) -> bool:
        """Return whether a kernel writes all of `tensor`, so that it can be placed anywhere."""
        node = tensor.producer
        if node is None or isinstance(node.op, View | Concatenate):
            return False
        return tensor not in node.overwritten

    def _allows_row_stride(self, part: Tensor, concatenation: Node) -> bool:
        """Return whether every op that reads or writes `part` allows gaps between its rows."""
        others = list(self.readers[part])
        others.remove(concatenation)
        if part.producer and not isinstance(part.producer.op, Concatenate):
            others.append(part.producer)
        return all(
            node is not None
            and node.op.layout is not Layout.DENSE
            and not isinstance(node.op, Concatenate)
            and not any(x is part for x in node.overwritten.values())
            for node in others
        )

    def _can_overwrite(self, node: Node, position: int) -> bool:
        tensor, output = node.inputs[position], node.outputs[position]
        if self.last_read.get(tensor) != node.order or base(tensor) is not tensor:
            return False
        if sum(base(x) is tensor for x in node.inputs) > 1:
            return False
        if tensor.producer is None:
            return self.updates.get(tensor) is output and self.readers[output].count(None) == 1
        return self._owns_its_parts(tensor)

    def _owns_its_parts(self, whole: Tensor) -> bool:
        node = whole.producer
        parts = node.inputs if node and isinstance(node.op, Concatenate) else ()
        return all(len(self.readers[x]) == 1 and self._owns_its_parts(x) for x in parts)
