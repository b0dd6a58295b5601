"""Eager execution: each op is a program of its own, run at once."""

from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike

from engine.backends.protocol import Backend
from engine.graph import dtypes, tape
from engine.graph.array import Array
from engine.graph.graph import Graph, ancestors
from engine.graph.shapes import Spec, fixed
from engine.graph.tensor import Node, Op, Tensor
from engine.runtime.devices import Device, open_device
from engine.runtime.program import Arena, CompiledGraph, Program

_Step: TypeAlias = tuple[Op, tuple[int, ...], bool]  # op, operands, is in the backward pass


def tensor(array: ArrayLike, requires_grad: bool = False, device: Device = "cpu") -> Tensor:
    """Make a tensor from a copy of `array`, with the same dtype."""
    values = np.asarray(array)
    dtypes.supported(values.dtype)
    result = Tensor.of(Array.holding(open_device(device), values))
    result.requires_grad = requires_grad
    if trace := tape.trace.get():
        trace.created.add(result)
    return result


def device_of(tensors: Sequence[Tensor]) -> Backend:
    devices = {x.data.device for x in tensors if x.data is not None}
    if len(devices) != 1:
        raise RuntimeError(f"expected one device, not {sorted(device.name for device in devices)}")
    return cast(Backend, devices.pop())


@lru_cache(maxsize=512)
def _compile(
    backend: Backend, sources: Sequence[Spec], steps: Sequence[_Step], results: Sequence[int]
) -> tuple[CompiledGraph, list[Tensor]]:
    """Compile a computation. Also return the placeholders of its sources and then its results.

    Values are numbered: the sources, then each op's outputs.
    """
    values = [Tensor(*spec) for spec in sources]
    for op, numbers, is_backward in steps:
        inputs, scope = [values[n] for n in numbers], tape.BACKWARD if is_backward else tape.OUTSIDE
        values += Node(op, inputs, op.infer(*inputs), scope).outputs
    updates = {Tensor(*values[n].spec): values[n] for n in results}
    state = [*values[: len(sources)], *updates]
    return CompiledGraph.of(Graph([], [], updates), backend), state


def realize(tensors: Sequence[Tensor]) -> None:
    """Compute those of `tensors` that have no data, on the device of the data they come from."""
    nodes = ancestors(tensors, attrgetter("producer"))
    pending = [x for x in dict.fromkeys(tensors) if x.data is None]
    if not pending:
        return
    read = dict.fromkeys(x for node in nodes for x in node.inputs)
    sources = [x for x in read if x.producer is None]
    backend = device_of([*tensors, *sources])
    values = [*sources, *(x for node in nodes for x in node.outputs)]
    number = {x: n for n, x in enumerate(values)}.__getitem__
    specs = tuple([x.spec for x in sources])
    steps = tuple([(x.op, tuple(map(number, x.inputs)), x.scope is tape.BACKWARD) for x in nodes])
    compiled, state = _compile(backend, specs, steps, tuple(map(number, pending)))
    buffers = [Array.unwritten(backend, fixed(x.shape), x.dtype) for x in pending]
    arrays = [*(x.data for x in sources), *buffers]
    Program(compiled, Arena(backend, temporary=True), dict(zip(state, arrays, strict=True)))()
    for x, buffer in zip(pending, buffers, strict=True):
        x.data, x.node = buffer, x.node if x.requires_grad else None
