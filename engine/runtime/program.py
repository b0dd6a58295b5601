"""A graph lowered for one back end and planned once, then bound and replayed at any size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from engine.backends.protocol import Backend, Call
from engine.graph.array import Array, Memory
from engine.graph.dtypes import HostArray, uint8
from engine.graph.graph import DerivedInput, Graph
from engine.graph.shapes import ShapeError, Sizes, concrete, factored
from engine.graph.tensor import Node, Op, Tensor
from engine.ops.constants import Literal
from engine.ops.elementwise import Map
from engine.ops.views import Concatenate, View
from engine.passes import Pipeline
from engine.passes.memory import MemoryPlan, plan_memory

Bindings = Mapping[Tensor, Array | None]
T = TypeVar("T")

ESCAPED = "has no data on this device; a tensor can leave compile or checkpoint only as a result"


class Arena:
    """Working memory for programs that never run at the same time, as large as the largest plan."""

    def __init__(self, backend: Backend, temporary: bool = False):
        self.backend, self.nbytes = backend, 0
        self._allocate = backend.borrow if temporary else backend.allocate
        self._memory: Memory | None = None

    def reserve(self, nbytes: int) -> None:
        if self._memory is not None and nbytes > self.nbytes:
            raise RuntimeError("compile every program of an arena before running one")
        self.nbytes = max(self.nbytes, nbytes)

    @property
    def memory(self) -> Memory:
        if self._memory is None:
            self._memory = self._allocate(self.nbytes)
        return self._memory

    def poison(self) -> None:
        """Fill the arena with bytes that are NaN in every float type, to expose stale reads."""
        everything = Array.dense(self.memory, 0, (self.nbytes,), uint8)
        self.backend.write(everything, np.full(self.nbytes, 0xFF, uint8))


class CompiledGraph(NamedTuple):
    """A lowered graph with its memory plan. Making one needs no data and no device memory."""

    graph: Graph
    limits: Sizes  # the largest size of each named dimension
    plan: MemoryPlan

    @staticmethod
    def planned(lowered: Graph, backend: Backend, limits: Sizes) -> CompiledGraph:
        return CompiledGraph(lowered, limits, plan_memory(lowered, limits, backend.scratch))

    @staticmethod
    def of(graph: Graph, backend: Backend, limits: Sizes | None = None) -> CompiledGraph:
        lowered = Pipeline(graph).optimize().lower(backend).graph
        return CompiledGraph.planned(lowered, backend, limits or {})


class _BoundProgram(NamedTuple):
    """A program's arrays and recorded launches, for one set of input shapes."""

    inputs: list[Array]
    outputs: list[Array]
    replay: Callable[[], None]


class Program:
    """A compiled graph bound to memory. Call it with a host array for each graph input."""

    def __init__(self, compiled: CompiledGraph, arena: Arena, bindings: Bindings | None = None):
        """Reserve the arena. `bindings` gives state tensors' arrays, in place of their data."""
        self.arena, self.backend = arena, arena.backend
        self.graph, self.limits, self.plan = compiled
        self._state, self._bindings = self.graph.state(), bindings or {}
        self._derived = [x for x in self.graph.inputs if isinstance(x, DerivedInput)]
        self._given = self.graph.inputs[: len(self.graph.inputs) - len(self._derived)]
        self._literals: dict[Literal, Array] = {}
        self._bound: dict[Hashable, _BoundProgram] = {}
        self._launches: dict[Node, dict[Hashable, list[Any]]] = defaultdict(dict)
        arena.reserve(self.plan.nbytes)

    @staticmethod
    def standalone(graph: Graph, backend: Backend, limits: Sizes | None = None) -> Program:
        """Compile a graph into a program with an arena of its own."""
        return Program(CompiledGraph.of(graph, backend, limits), Arena(backend))

    def __call__(self, *inputs: HostArray) -> list[HostArray]:
        return [self.backend.read(array) for array in self.run(inputs)]

    def run(self, inputs: Sequence[HostArray | Array]) -> list[Array]:
        """Run the program and return its outputs, which are valid until the arena's next use."""
        bound = self.bound_for(inputs)
        if self._derived:
            given: dict[Tensor, Any] = dict(zip(self._given, inputs, strict=True))
            inputs = [*inputs, *(x.compute(given[x.source]) for x in self._derived)]
        for array, values in zip(bound.inputs, inputs, strict=True):
            if isinstance(values, Array):
                self.backend.copy(array, values)
            else:
                self.backend.write(array, values)
        bound.replay()
        return bound.outputs

    def bound_for(self, inputs: Sequence[HostArray | Array]) -> _BoundProgram:
        """Bind the program for these inputs' shapes, which can be done while the device is busy."""
        shapes = tuple(values.shape for values in inputs)
        build, kept = partial(self._build, shapes), self.backend.bindings_kept
        return _least_recently_used(self._bound, shapes, build, kept)

    def _sizes(self, shapes: Sequence[tuple[int, ...]]) -> Sizes:
        sizes: dict[str, int] = {}
        for tensor, shape in zip(self._given, shapes, strict=True):
            for dim, size in zip(tensor.shape, shape, strict=False):
                if isinstance(dim, str):
                    sizes.setdefault(dim, min(size, self.limits[dim]))
            if len(shape) != tensor.ndim or concrete(tensor.shape, sizes) != shape:
                raise ShapeError(f"got {shape} for {tensor}, with the limits {self.limits}")
        return sizes

    def _build(self, shapes: Sequence[tuple[int, ...]]) -> _BoundProgram:
        """Bind every node. One whose own sizes occurred in another binding reuses its launches."""
        sizes = self._sizes(shapes)
        arrays, kept = self._locate(sizes), self.backend.launches_kept
        launches: list[Any] = []
        for node, dims in self._named_dims.items():
            if isinstance(op := node.op, View):
                arrays.update(
                    zip(node.outputs, op.view(arrays[node.inputs[0]], sizes), strict=True)
                )
            elif not isinstance(op, Concatenate):
                if op.overwrites:
                    arrays.update({output: arrays[x] for output, x in node.overwritten.items()})
                key, bind = tuple(map(sizes.get, dims)), partial(self._bind, node, arrays)
                launches += _least_recently_used(self._launches[node], key, bind, kept)
        inputs = [arrays[x] for x in self.graph.inputs]
        outputs = [arrays[x] for x in self.graph.outputs]
        return _BoundProgram(inputs, outputs, self.backend.record(launches))

    @cached_property
    def _named_dims(self) -> dict[Node, tuple[str, ...]]:
        """The named dimensions that each node's launches depend on, in the order of the nodes."""

        def named(node: Node) -> tuple[str, ...]:
            tensors = (*node.inputs, *node.outputs, *self.plan.scratch[node])
            return tuple({factored(n)[1] for x in tensors for n in x.shape if isinstance(n, str)})

        return {node: named(node) for node in self.graph.nodes}

    def _bind(self, node: Node, arrays: Mapping[Tensor, Array]) -> list[Any]:
        op: Op = node.op
        call = Call(
            *(
                [arrays[x] for x in xs]
                for xs in (node.inputs, node.outputs, self.plan.scratch[node])
            )
        )
        if isinstance(op, Literal):
            if op not in self._literals:
                self._literals[op] = Array.holding(self.backend, op.values)
            call = call._replace(inputs=[self._literals[op]])
            op = Map.copying(node.outputs[0].spec)
        return self.backend.bind(op, call) if any(x.size for x in call.outputs) else []

    def _locate(self, sizes: Sizes) -> dict[Tensor, Array]:
        """Return the arrays of the state, and of every tensor that is not a view or in-place."""
        memory, shapes = self.arena.memory, {x.shape for x in self.plan.offsets}
        layouts = {x: Array.dense(memory, 0, concrete(x, sizes), uint8)[2:4] for x in shapes}
        arrays = {
            tensor: Array(memory, offset, *layouts[tensor.shape], tensor.dtype)
            for tensor, offset in self.plan.offsets.items()
        }
        for tensor in self._state:
            array = self._bindings.get(tensor, tensor.data)
            if array is None or array.device is not self.backend:
                raise RuntimeError(f"{tensor.spec} {ESCAPED}")
            arrays[tensor] = array
        arrays.update((value, arrays[state]) for state, value in self.graph.updates.items())
        for node in reversed(self.graph.nodes):  # as a part may itself have parts
            if isinstance(node.op, Concatenate):
                parts = arrays[node.outputs[0]].split(node.op.axis, node.op.lengths(node.inputs))
                arrays.update(zip(node.inputs, parts, strict=True))
        return arrays


def _least_recently_used(
    cache: dict[Hashable, T], key: Hashable, make: Callable[[], T], kept: int
) -> T:
    """Return a key's value from a cache of `kept` entries, ordered by their last use."""
    value = cache[key] = cache.pop(key) if key in cache else make()
    if len(cache) > kept:
        del cache[next(iter(cache))]
    return value
