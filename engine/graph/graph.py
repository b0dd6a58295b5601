"""The graph of a traced computation, and the rewriters with which passes transform one."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter

from engine.graph import tape
from engine.graph.dtypes import HostArray
from engine.graph.shapes import Spec
from engine.graph.tensor import Node, Tensor


def ancestors(tensors: Iterable[Tensor], source: Callable[[Tensor], Node | None]) -> list[Node]:
    """Return the nodes that `tensors` depend on, in tape order. `source` gives a tensor's node."""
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
        roots = [*self.results, *(node.outputs[0] for node in recorded)]
        self.nodes = ancestors(roots, attrgetter("producer"))

    def state(self) -> list[Tensor]:
        read = [x for node in self.nodes for x in node.inputs]
        tensors = dict.fromkeys([*read, *self.results, *self.updates])
        inputs = set(self.inputs)
        return [x for x in tensors if x.producer is None and x not in inputs]

    def readers(self) -> dict[Tensor, list[Node | None]]:
        """Map each tensor to the nodes that read it, in order. None stands for the caller."""
        readers: dict[Tensor, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for tensor in node.inputs:
                readers[tensor].append(node)
        for tensor in self.results:
            readers[tensor].append(None)
        return readers


class DerivedInput(Tensor):
    """An input of a graph that its program computes on the host, from the input `source`."""

    __slots__ = ("compute", "source")

    def __init__(self, source: Tensor, compute: Callable[[HostArray], HostArray], spec: Spec):
        super().__init__(*spec)
        self.source, self.compute = source, compute


def derived_input(source: Tensor, compute: Callable[[HostArray], HostArray], spec: Spec) -> Tensor:
    """Add a `DerivedInput` to the graph that is being traced, after its other inputs."""
    traced = tape.trace.get()
    assert traced is not None
    traced.derived_inputs.append(tensor := DerivedInput(source, compute, spec))
    return tensor


def trace(function: Callable[..., Sequence[Tensor]], specs: Iterable[Spec]) -> Graph:
    """Record `function` as a graph, on inputs with these shapes and dtypes."""
    inputs = [Tensor(*spec) for spec in specs]
    with tape.tracing() as traced:
        outputs = function(*inputs)
        return Graph([*inputs, *traced.derived_inputs], outputs, traced.assignments, traced.nodes)


class Rewriter:
    """A builder of a new graph from an old one. `self[old]` is a tensor's replacement."""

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
        """Copy `node` into the new graph, reading `inputs` or else its inputs' replacements."""
        inputs = self.inputs(node) if inputs is None else inputs
        copy = Node(node.op, inputs, node.outputs, node.scope)
        self.replace(node.outputs, copy.outputs)
        return copy.outputs

    def finish(self) -> Graph:
        outputs = [self[tensor] for tensor in self.graph.outputs]
        updates = {state: self[value] for state, value in self.graph.updates.items()}
        return Graph(self.graph.inputs, outputs, updates)


class InPlaceRewriter(Rewriter):
    """A rewriter that moves nodes instead of copying them, which is far quicker.

    The old graph can be read until `finish`, which invalidates it.
    """

    def __init__(self, graph: Graph):
        super().__init__(graph)
        self._moves: list[tuple[Node, Sequence[Tensor], int]] = []

    def keep(self, node: Node, inputs: Sequence[Tensor] | None = None) -> Sequence[Tensor]:
        inputs = self.inputs(node) if inputs is None else inputs
        self._moves.append((node, inputs, next(Node.clock)))
        return node.outputs

    def move(self) -> None:
        for node, inputs, order in self._moves:
            node.inputs, node.order = tuple(inputs), order

    def finish(self) -> Graph:
        self.move()
        return super().finish()
