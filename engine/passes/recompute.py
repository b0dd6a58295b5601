"""Gradient checkpointing: values of the forward pass are dropped, and recomputed when needed."""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from types import MappingProxyType
from typing import NamedTuple

from engine.graph import tape
from engine.graph.graph import Graph, Rewriter
from engine.graph.shapes import Sizes
from engine.graph.tape import Phase, Scope
from engine.graph.tensor import Node, Op, Tensor
from engine.ops.constants import Constant
from engine.ops.views import base


class Choice(NamedTuple):
    """A policy's decision: which values to keep, and when to rebuild block inputs."""

    kept: Collection[Tensor]
    # Before a block's backward pass, the blocks whose inputs are to be rebuilt and held, in order.
    stops: Mapping[int, Sequence[int]] = MappingProxyType({})


class TradeOff(NamedTuple):
    """The memory that a checkpoint policy keeps and drops, and the recomputation that it costs."""

    bytes_kept: int  # of the forward pass's values, when the backward pass begins
    bytes_dropped: int  # that the backward pass reads, and so must compute again
    recompute_flops: int

    @staticmethod
    def of(graph: Graph, sizes: Sizes) -> "TradeOff":
        """Measure the trade-off of a graph that `recompute` made."""
        again = recomputed_nodes(graph)
        kept = sum(x.spec.nbytes(sizes) for x in kept_values(graph))
        dropped = (x.spec.nbytes(sizes) for x in _read_in_backward(graph) if x.producer in again)
        return TradeOff(kept, sum(dropped), flops(again, sizes))


class Activations:
    """The values that a policy decides about: those computed within the forward pass's blocks.

    A view counts as its base tensor. A graph without blocks is taken as one.
    """

    def __init__(self, graph: Graph):
        self.graph = graph
        numbers: dict[Scope, int] = {}
        layer_of = {
            node: numbers.setdefault(node.scope, len(numbers))
            for node in graph.nodes
            if node.scope.phase is Phase.BLOCK
        } or dict.fromkeys(takewhile(lambda x: x.scope is not tape.BACKWARD, graph.nodes), 0)
        self.blocks = max(len(numbers), 1)
        self.layer = {
            x: layer
            for node, layer in layer_of.items()
            for x in node.outputs
            if base(x) is x and not isinstance(node.op, Constant)
        }
        self.needed = [x for x in _read_in_backward(graph) if x in self.layer]
        # What one block passes to the next is that one's input. All else that leaves is pinned.
        self.inputs: dict[Tensor, int] = {}
        self.pinned = {base(x) for x in graph.results}
        self.pinned |= {x for node in layer_of if not node.op.is_recomputable for x in node.outputs}
        for node in graph.nodes:
            if node.scope is not tape.BACKWARD:
                self._record_inputs(node, layer_of.get(node))
        self.inputs = {x: layer for x, layer in self.inputs.items() if x not in self.pinned}
        self.layer |= self.inputs  # an input counts as its reader's, not its producer's

    def _record_inputs(self, node: Node, layer: int | None) -> None:
        external = [x for x in map(base, node.inputs) if self.layer.get(x, layer) != layer]
        # For a norm fused with a residual addition, the sum alone is the better block input.
        if external and node.op.shortcut(node):
            self.inputs |= {x: self.layer[x] for x in node.outputs[1:] if x in self.layer}
            return
        for x in external:
            if layer == self.layer[x] + 1:
                self.inputs[x] = layer
            else:
                self.pinned.add(x)

    def is_dropped(self, x: Tensor, kept: Container[Tensor]) -> bool:
        x = base(x)
        return x in self.layer and x not in kept and x not in self.pinned

    def steps_to(
        self, target: Tensor, kept: Container[Tensor], rebuilt: Container[Tensor]
    ) -> Iterator[tuple[Op, Sequence[Tensor], Sequence[Tensor]]]:
        """Yield the op, inputs and outputs of each node that must run again to rebuild `target`."""
        made: set[Tensor] = set()

        def absent(x: Tensor) -> bool:
            return x not in made and x not in rebuilt and self.is_dropped(x, kept)

        stack = [target]
        while stack:
            if not absent(stack[-1]):
                stack.pop()
                continue
            node = stack[-1].producer
            assert node is not None
            op, inputs, outputs = node.op, node.inputs, node.outputs
            if (shortcut := op.shortcut(node)) and not any(map(absent, outputs[1:])):
                (op, inputs), outputs = shortcut, outputs[:1]
            if missing := [x for x in inputs if absent(x)]:
                stack += reversed(missing)
            else:
                made.update(outputs)
                yield op, inputs, outputs


def _read_in_backward(graph: Graph) -> dict[Tensor, None]:
    backward = (node for node in graph.nodes if node.scope is tape.BACKWARD)
    return dict.fromkeys(base(x) for node in backward for x in node.inputs)


def recomputed_nodes(graph: Graph) -> set[Node]:
    return {node for node in graph.nodes if node.scope.phase is Phase.RECOMPUTED}


def flops(nodes: Iterable[Node], sizes: Sizes) -> int:
    return sum(node.op.flops(node.inputs, node.outputs, sizes) for node in nodes)


def kept_values(graph: Graph) -> list[Tensor]:
    """Return what the forward pass holds for the backward pass and its recomputation."""
    later = (Phase.BACKWARD, Phase.RECOMPUTED)
    read = (base(x) for node in graph.nodes if node.scope.phase in later for x in node.inputs)
    computed = ((x, x.producer) for x in dict.fromkeys(read) if x.producer)
    return [x for x, node in computed if node.scope.phase not in later and node.inputs]


def recompute(activations: Activations, choice: Choice) -> Graph:
    """Return a graph that drops what `choice` does not keep, and recomputes it before its use."""
    new, stops = Rewriter(activations.graph), dict(choice.stops)
    rebuilt: dict[Tensor, Tensor] = {}

    def rebuild(targets: Sequence[Tensor], copies: dict[Tensor, Tensor]) -> None:
        with tape.in_scope(Scope(Phase.RECOMPUTED)):
            for tensor in targets:
                for op, inputs, outputs in activations.steps_to(tensor, choice.kept, copies):
                    operands = [copies.get(x, new[x]) for x in inputs]
                    results = Node(op, operands, outputs).outputs
                    for old, result in zip(outputs, results, strict=True):
                        if activations.is_dropped(old, choice.kept):
                            copies.setdefault(old, result)

    def advance_to(layer: int) -> None:
        """Rebuild and hold a block's inputs, but none of the values on the way to them."""
        inputs = [x for x, block in activations.inputs.items() if block == layer]
        transient = dict(rebuilt)
        rebuild(inputs, transient)
        rebuilt.update((x, transient[x]) for x in inputs if x in transient)

    for node in activations.graph.nodes:
        if node.scope is not tape.BACKWARD:
            new.keep(node)
            continue
        if dropped := [x for x in node.inputs if activations.is_dropped(x, choice.kept)]:
            for x in dropped:
                for layer in stops.pop(activations.layer[base(x)], ()):
                    advance_to(layer)
            rebuild(dropped, rebuilt)
        new.keep(node, [rebuilt.get(x, new[x]) for x in node.inputs])
    return new.finish()
