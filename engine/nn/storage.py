"""Giving weights their memory on a device."""

import math
from collections.abc import Iterable, Mapping

from engine.graph import dtypes
from engine.graph.array import Array, Device
from engine.graph.dtypes import DType, HostArray
from engine.graph.shapes import concrete
from engine.graph.tensor import Tensor
from engine.nn.module import Slot

ROW = 1024  # elements; trainable weights start on a row of the flat buffer, and so are aligned


def allocate(device: Device, shape: tuple[int, ...], dtype: DType) -> Tensor:
    """State, starting at zero."""
    return Tensor(shape, dtype, data=Array.zeros(device, shape, dtype))


def fill(tensor: Tensor, pieces: Iterable[HostArray], device: Device, start: int = 0) -> None:
    """Write consecutive values from element `start` on, giving the tensor memory if it has none."""
    if tensor.data is None:
        tensor.data = Array.zeros(device, concrete(tensor.shape, {}), tensor.dtype)
    flat = tensor.data.reshape((tensor.data.size,))
    for piece in pieces:
        device.write(flat.narrow(0, start, piece.size), piece.ravel())
        start += piece.size


def fill_slot(slot: Slot, pieces: Iterable[HostArray], device: Device) -> None:
    fill(slot.weight, pieces, device, slot.start * math.prod(slot.shape[1:]))


class TrainableWeights:
    """Weights side by side in flat buffers, so that one kernel updates them all.

    `master` and `gradient` are float32. The model reads `working`, which is `master` itself
    unless the model computes in 16 bits. The flat tensors and the per-weight ones share memory
    without the planner knowing, so a program must use only one kind. None has any until `load`.
    """

    def __init__(self, slots: Mapping[str, Slot]):
        self.slots = slots
        self._first_rows: dict[Tensor, int] = {}
        self._rows = 0
        for weight in dict.fromkeys(slot.weight for slot in slots.values()):
            self._first_rows[weight] = self._rows
            self._rows += -(-weight.spec.nbytes({}) // (weight.dtype.itemsize * ROW))
        (dtype,) = {weight.dtype for weight in self._first_rows}
        self.buffers: list[Tensor] = []
        self.master, self.gradient = self.new_buffer(), self.new_buffer()
        self.working = self.master if dtype == dtypes.float32 else self.new_buffer(dtype)
        self.gradients = {x: Tensor(x.shape, dtypes.float32) for x in self._first_rows}

    def new_buffer(self, dtype: DType = dtypes.float32) -> Tensor:
        """State in the layout of `master`, starting at zero."""
        self.buffers.append(Tensor((self._rows, ROW), dtype))
        return self.buffers[-1]

    def load(self, values: Mapping[str, HostArray], device: Device) -> None:
        for flat in self.buffers:
            fill(flat, [], device)
        for weight, gradient in self.gradients.items():
            weight.data = self._part(self.working, weight)
            gradient.data = self._part(self.gradient, weight)
        for flat in {self.master, self.working}:
            for name, slot in self.slots.items():
                device.write(slot.within(self._part(flat, slot.weight)), values[name])

    def assign(self, values: Tensor) -> None:
        """In a trace, make `values` the new master weights."""
        self.master.assign(values)
        self.working.assign(values.to(self.working.dtype))

    def by_name(self, flat: Tensor) -> dict[str, HostArray]:
        """A flat buffer's values, under the names of the weights that they belong to."""
        parts = {name: x.within(self._part(flat, x.weight)) for name, x in self.slots.items()}
        return {name: part.memory.device.read(part) for name, part in parts.items()}

    def _part(self, flat: Tensor, weight: Tensor) -> Array:
        assert flat.data is not None
        return flat.data.narrow(0, self._first_rows[weight], 0).reshape(concrete(weight.shape, {}))
