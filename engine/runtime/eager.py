"""Eager execution: each op is a program of its own, run at once."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from engine.backends.protocol import Backend
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.graph import Graph
from engine.graph.shapes import concrete
from engine.graph.tensor import Tensor
from engine.runtime.devices import open_device
from engine.runtime.program import Arena, Program


def tensor(array: ArrayLike, requires_grad: bool = False, device: str = "cpu") -> Tensor:
    """A tensor holding a copy of `array`, with its dtype."""
    values = np.asarray(array)
    if values.dtype not in dtypes.ALL:
        raise TypeError(f"a tensor cannot hold {values.dtype}")
    if requires_grad and values.dtype not in dtypes.FLOATS:
        raise TypeError(f"only floats can require a gradient, not {values.dtype}")
    backend = open_device(device)
    data = Array.zeros(backend, values.shape, values.dtype)
    backend.write(data, values)
    return Tensor(values.shape, values.dtype, data=data, requires_grad=requires_grad)


def realize(tensors: Sequence[Tensor]) -> None:
    """Compute those of `tensors` that have no data, on the device of the data they come from."""
    devices = {x.data.memory.device for x in Graph([], tensors, {}).state() if x.data is not None}
    if len(devices) != 1:
        raise RuntimeError(f"expected one device, not {sorted(device.name for device in devices)}")
    backend = cast(Backend, devices.pop())
    homes = {
        Tensor(*x.spec, data=Array.zeros(backend, concrete(x.shape, {}), x.dtype)): x
        for x in dict.fromkeys(tensors)
        if x.data is None
    }
    Program(Graph([], [], homes), Arena(backend))()
    for home, computed in homes.items():
        computed.data = home.data
