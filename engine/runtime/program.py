"""A graph lowered for one back end and planned once, then bound and replayed at any size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from engine.backends.protocol import Backend, Call
from engine.graph.array import Array, Memory
from engine.graph.dtypes import HostArray
from engine.graph.graph import Graph
from engine.graph.shapes import ShapeError, Sizes, concrete
from engine.graph.tensor import Tensor
from engine.ops.views import Concatenate, View
from engine.passes import OPTIMISING, lowering, transform
from engine.passes.memory import MemoryPlan, plan_memory


class Arena:
    """Working memory for programs that never run at the same time, as large as the largest plan."""

    def __init__(self, backend: Backend):
        self.backend = backend
        self.nbytes = 0
        self._memory: Memory | None = None

    def reserve(self, nbytes: int) -> None:
        if self._memory is not None and nbytes > self.nbytes:
            raise RuntimeError("compile every program of an arena before running one")
        self.nbytes = max(self.nbytes, nbytes)

    @property
    def memory(self) -> Memory:
        if self._memory is None:
            self._memory = self.backend.allocate(self.nbytes)
        return self._memory


class Blueprint(NamedTuple):
    """A lowered graph with its memory plan. Making one needs no data, and no device's memory."""

    graph: Graph
    limits: Sizes  # the largest size of each named dimension
    plan: MemoryPlan

    @staticmethod
    def planned(lowered: Graph, backend: Backend, limits: Sizes) -> Blueprint:
        return Blueprint(lowered, limits, plan_memory(lowered, limits, backend.scratch))

    @staticmethod
    def of(graph: Graph, backend: Backend, limits: Sizes | None = None) -> Blueprint:
        lowered = transform(graph, {**OPTIMISING, **lowering(backend.has_kernel)})
        return Blueprint.planned(lowered, backend, limits or {})


class _Binding(NamedTuple):
    inputs: list[Array]
    outputs: list[Array]
    replay: Callable[[], None]


class Program:
    """Call it with a host array for each of the graph's inputs."""

    def __init__(self, blueprint: Blueprint, arena: Arena):
        self.arena, self.backend = arena, arena.backend
        self.graph, self.limits, self.plan = blueprint
        self._state = self.graph.state()
        self._bindings: dict[tuple[tuple[int, ...], ...], _Binding] = {}
        arena.reserve(self.plan.nbytes)

    @staticmethod
    def alone(graph: Graph, backend: Backend, limits: Sizes | None = None) -> Program:
        """Compiled, with an arena of its own."""
        return Program(Blueprint.of(graph, backend, limits), Arena(backend))

    def __call__(self, *inputs: HostArray) -> list[HostArray]:
        shapes = tuple(values.shape for values in inputs)
        binding = self._bindings.pop(shapes, None) or self._bind(self._sizes(shapes))
        self._bindings[shapes] = binding  # the dictionary is in order of last use
        if len(self._bindings) > self.backend.bindings_kept:
            del self._bindings[next(iter(self._bindings))]
        for array, values in zip(binding.inputs, inputs, strict=True):
            self.backend.write(array, values)
        binding.replay()
        return [self.backend.read(array) for array in binding.outputs]

    def _sizes(self, shapes: Sequence[tuple[int, ...]]) -> Sizes:
        sizes: dict[str, int] = {}
        for tensor, shape in zip(self.graph.inputs, shapes, strict=True):
            for dim, size in zip(tensor.shape, shape, strict=False):
                if isinstance(dim, str):
                    sizes.setdefault(dim, min(size, self.limits[dim]))
            if len(shape) != tensor.ndim or concrete(tensor.shape, sizes) != shape:
                raise ShapeError(f"got {shape} for {tensor}, with the limits {self.limits}")
        return sizes

    def _bind(self, sizes: Sizes) -> _Binding:
        arrays = self._locate(sizes)
        launches: list[Any] = []
        for node in self.graph.nodes:
            inputs = [arrays[x] for x in node.inputs]
            if isinstance(node.op, View):
                arrays.update(zip(node.outputs, node.op.view(inputs[0], sizes), strict=True))
            elif not isinstance(node.op, Concatenate):
                if node.op.in_place:
                    arrays[node.outputs[0]] = inputs[0]
                outputs = [arrays[x] for x in node.outputs]
                scratch = [arrays[x] for x in self.plan.scratch[node]]
                if any(output.size for output in outputs):
                    kernel = self.backend.kernels[type(node.op)]
                    launches += kernel.bind(node.op, Call(inputs, outputs, scratch))
        return _Binding(
            [arrays[x] for x in self.graph.inputs],
            [arrays[x] for x in self.graph.outputs],
            self.backend.record(launches),
        )

    def _locate(self, sizes: Sizes) -> dict[Tensor, Array]:
        """The arrays of the state and of every tensor that a kernel writes from scratch."""
        memory = self.arena.memory
        arrays = {
            tensor: Array.dense(memory, offset, concrete(tensor.shape, sizes), tensor.dtype)
            for tensor, offset in self.plan.offsets.items()
        }
        for tensor in self._state:
            if tensor.data is None or tensor.data.memory.device is not self.backend:
                raise RuntimeError(
                    f"{tensor} has no data on {self.backend.name}; did it escape a trace?"
                )
            arrays[tensor] = tensor.data
        arrays.update((value, arrays[state]) for state, value in self.graph.updates.items())
        for node in self.graph.nodes:
            if isinstance(node.op, Concatenate):
                parts = arrays[node.outputs[0]].split(node.op.axis, node.op.lengths(node.inputs))
                arrays.update(zip(node.inputs, parts, strict=True))
        return arrays
