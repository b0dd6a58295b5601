"""A traced computation, and the means by which passes rewrite one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter

from engine.graph import tape
from engine.graph.shapes import Spec
from engine.graph.tensor import Node, Tensor


def history(tensors: Iterable[Tensor], source: Callable[[Tensor], Node | None]) -> list[Node]:
    """The nodes that `tensors` come from, following `source`, in tape order."""
    found: set[Node] = set()
    stack = list(tensors)
    while stack:
        node = source(stack.pop())
        if node is not None and node not in found:
            found.add(node)
            stack.extend(node.inputs)
    return sorted(found, key=attrgetter("order"))


class Graph:
    """A pure function from `inputs` and state to `outputs` and the state's next values.

    State is every leaf that is not an input. A graph holds only the nodes that its results
    need, and any `recorded` ones, so building one anew eliminates dead code.
    """

    def __init__(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        updates: Mapping[Tensor, Tensor],
        recorded: Iterable[Node] = (),
    ):
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        self.updates = dict(updates)
        self.results = (*self.outputs, *self.updates.values())
        wanted = [*self.results, *(node.outputs[0] for node in recorded)]
        self.nodes = history(wanted, attrgetter("producer"))

    def state(self) -> list[Tensor]:
        read = [x for node in self.nodes for x in node.inputs]
        tensors = dict.fromkeys([*read, *self.results, *self.updates])
        inputs = set(self.inputs)
        return [x for x in tensors if x.producer is None and x not in inputs]

    def readers(self) -> dict[Tensor, list[Node | None]]:
        """Each tensor's readers in order. None stands for the caller, who reads the results."""
        readers: dict[Tensor, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for tensor in node.inputs:
                readers[tensor].append(node)
        for tensor in self.results:
            readers[tensor].append(None)
        return readers


def trace(function: Callable[..., Sequence[Tensor]], specs: Iterable[Spec]) -> Graph:
    """Record what `function` does to inputs of these shapes."""
    inputs = [Tensor(*spec) for spec in specs]
    with tape.tracing() as traced:
        return Graph(inputs, function(*inputs), traced.assignments, traced.nodes)


class Rewrite:
    """Builds a new graph from an old one, node by node. `self[old]` is a tensor's replacement."""

    def __init__(self, graph: Graph):
        self.graph = graph
        self.replaced: dict[Tensor, Tensor] = {}

    def __getitem__(self, tensor: Tensor) -> Tensor:
        return self.replaced.get(tensor, tensor)

    def inputs(self, node: Node) -> list[Tensor]:
        return list(map(self.replaced.get, node.inputs, node.inputs))

    def replace(self, old: Sequence[Tensor], new: Sequence[Tensor]) -> None:
        self.replaced.update(zip(old, new, strict=True))

    def keep(self, node: Node, inputs: Sequence[Tensor] | None = None) -> Sequence[Tensor]:
        """Put `node` on the tape again, reading its inputs' replacements or else `inputs`."""
        inputs = self.inputs(node) if inputs is None else inputs
        copy = Node(node.op, inputs, node.outputs, node.scope)
        self.replace(node.outputs, copy.outputs)
        return copy.outputs

    def finish(self) -> Graph:
        outputs = [self[tensor] for tensor in self.graph.outputs]
        updates = {state: self[value] for state, value in self.graph.updates.items()}
        return Graph(self.graph.inputs, outputs, updates)


class Edit(Rewrite):
    """A rewrite that moves nodes instead of copying them, which is far quicker.

    The old graph can be read until `finish`, and is ruined by it.
    """

    def __init__(self, graph: Graph):
        super().__init__(graph)
        self._moves: list[tuple[Node, Sequence[Tensor], int]] = []

    def keep(self, node: Node, inputs: Sequence[Tensor] | None = None) -> Sequence[Tensor]:
        self._moves.append(
            (node, self.inputs(node) if inputs is None else inputs, next(Node.clock))
        )
        return node.outputs

    def move(self) -> None:
        for node, inputs, order in self._moves:
            node.inputs, node.order = tuple(inputs), order

    def finish(self) -> Graph:
        self.move()
        return super().finish()
