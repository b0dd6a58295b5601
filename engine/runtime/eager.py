"""Eager execution: each op is a program of its own, run at once."""

from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from engine.backends.protocol import Backend
from engine.graph import dtypes, tape
from engine.graph.array import Array
from engine.graph.graph import Graph, history
from engine.graph.shapes import Spec, fixed
from engine.graph.tensor import Node, Op, Tensor
from engine.runtime.devices import Device, open_device
from engine.runtime.program import Arena, Blueprint, Program


def tensor(array: ArrayLike, requires_grad: bool = False, device: Device = "cpu") -> Tensor:
    """A tensor holding a copy of `array`, with its dtype."""
    values = np.asarray(array)
    dtypes.supported(values.dtype)
    result = Tensor.of(Array.holding(open_device(device), values))
    result.requires_grad = requires_grad
    if trace := tape.trace.get():
        trace.made.add(result)
    return result


def device_of(tensors: Sequence[Tensor]) -> Backend:
    devices = {x.data.device for x in tensors if x.data is not None}
    if len(devices) != 1:
        raise RuntimeError(f"expected one device, not {sorted(device.name for device in devices)}")
    return cast(Backend, devices.pop())


class _Form(NamedTuple):
    """A computation apart from its data. Values are numbered: the sources, then each op's."""

    sources: tuple[Spec, ...]
    steps: tuple[tuple[Op, tuple[int, ...], bool], ...]  # with whether it is of a backward pass
    results: tuple[int, ...]


@lru_cache(maxsize=512)
def _compiled(form: _Form, backend: Backend) -> tuple[Blueprint, list[Tensor]]:
    """With its state: what stands for each source, and then for each result."""
    values = [Tensor(*spec) for spec in form.sources]
    for op, numbers, is_backward in form.steps:
        inputs, scope = [values[n] for n in numbers], tape.BACKWARD if is_backward else tape.OUTSIDE
        values += Node(op, inputs, op.infer(*inputs), scope).outputs
    homes = {Tensor(*values[n].spec): values[n] for n in form.results}
    return Blueprint.of(Graph([], [], homes), backend), [*values[: len(form.sources)], *homes]


def realize(tensors: Sequence[Tensor]) -> None:
    """Compute those of `tensors` that have no data, on the device of the data they come from."""
    nodes = history(tensors, attrgetter("producer"))
    wanted = [x for x in dict.fromkeys(tensors) if x.data is None]
    if not wanted:
        return
    read = dict.fromkeys(x for node in nodes for x in node.inputs)
    sources = [x for x in read if x.producer is None]
    backend = device_of([*tensors, *sources])
    values = [*sources, *(x for node in nodes for x in node.outputs)]
    number = {x: n for n, x in enumerate(values)}.__getitem__
    form = _Form(
        tuple([x.spec for x in sources]),
        tuple([(x.op, tuple(map(number, x.inputs)), x.scope is tape.BACKWARD) for x in nodes]),
        tuple(map(number, wanted)),
    )
    blueprint, state = _compiled(form, backend)
    homes = [Array.unwritten(backend, fixed(x.shape), x.dtype) for x in wanted]
    arrays = [*(x.data for x in sources), *homes]
    Program(blueprint, Arena(backend, brief=True), dict(zip(state, arrays, strict=True)))()
    for x, home in zip(wanted, homes, strict=True):
        x.data, x.node = home, x.node if x.requires_grad else None
