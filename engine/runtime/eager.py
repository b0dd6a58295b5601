"""Eager execution: each op is a program of its own, run at once."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from engine.backends.protocol import Backend
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.dtypes import HostArray
from engine.graph.graph import Graph
from engine.graph.shapes import concrete
from engine.graph.tensor import Tensor
from engine.runtime.devices import open_device
from engine.runtime.program import Program


def tensor(array: ArrayLike, requires_grad: bool = False, device: str = "cpu") -> Tensor:
    """A tensor holding a copy of `array`, with its dtype."""
    values = np.asarray(array)
    if values.dtype not in dtypes.ALL:
        raise TypeError(f"a tensor cannot hold {values.dtype}")
    if requires_grad and values.dtype not in dtypes.FLOATS:
        raise TypeError(f"only floats can require a gradient, not {values.dtype}")
    result = upload(values, open_device(device))
    result.requires_grad = requires_grad
    return result


def upload(values: HostArray, backend: Backend) -> Tensor:
    data = Array.zeros(backend, values.shape, values.dtype)
    backend.write(data, values)
    return Tensor(values.shape, values.dtype, data=data)


def device_of(tensors: Sequence[Tensor]) -> Backend:
    devices = {x.data.memory.device for x in tensors if x.data is not None}
    if len(devices) != 1:
        raise RuntimeError(f"expected one device, not {sorted(device.name for device in devices)}")
    return cast(Backend, devices.pop())


def realize(tensors: Sequence[Tensor]) -> None:
    """Compute those of `tensors` that have no data, on the device of the data they come from."""
    backend = device_of(Graph([], tensors, {}).state())
    homes = {
        Tensor(*x.spec, data=Array.zeros(backend, concrete(x.shape, {}), x.dtype)): x
        for x in dict.fromkeys(tensors)
        if x.data is None
    }
    Program.alone(Graph([], [], homes), backend)()
    for home, computed in homes.items():
        computed.data = home.data
