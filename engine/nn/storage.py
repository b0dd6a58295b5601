"""Giving weights their memory on a device."""

import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from engine.graph import dtypes
from engine.graph.array import Array, Device
from engine.graph.dtypes import DType, HostArray
from engine.graph.shapes import concrete
from engine.graph.tensor import Operand, Tensor
from engine.nn.component import Slot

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

    `master` and `gradient` are float32. A 16-bit weight lies in `working`, and any
    other in `master` itself. The flat tensors and the per-weight ones share memory
    without the planner knowing, so a program must use only one kind. None has any until `load`.
    """

    def __init__(self, slots: Mapping[str, Slot]):
        self.slots = slots
        self._first_rows: dict[Tensor, int] = {}
        self._rows = 0
        for weight in dict.fromkeys(slot.weight for slot in slots.values()):
            self._first_rows[weight] = self._rows
            self._rows += -(-weight.spec.nbytes({}) // (weight.dtype.itemsize * ROW))
        dtype = min((weight.dtype for weight in self._first_rows), key=lambda x: x.itemsize)
        self._columns: dict[Tensor, HostArray] = {}
        self.buffers: list[Tensor] = []
        self.master, self.gradient = self.new_buffer(), self.new_buffer()
        self.working = self.master if dtype == dtypes.float32 else self.new_buffer(dtype)
        self.gradients = {x: Tensor(x.shape, dtypes.float32) for x in self._first_rows}

    def new_buffer(self, dtype: DType = dtypes.float32) -> Tensor:
        """State in the layout of `master`, starting at zero."""
        self.buffers.append(Tensor((self._rows, ROW), dtype))
        return self.buffers[-1]

    def for_each_weight(self, value: Callable[[str], float]) -> Operand:
        """A function of a weight's name, as an operand for the flat buffers."""
        values = {slot.weight: value(name) for name, slot in self.slots.items()}
        if len(set(values.values())) == 1:
            return next(iter(values.values()))
        column = Tensor((self._rows, 1), dtypes.float32)
        counts = np.diff([*self._first_rows.values(), self._rows])
        self._columns[column] = np.repeat(list(values.values()), counts)
        return column

    def load(self, pieces: Callable[[str], Iterable[HostArray]], device: Device) -> None:
        """`pieces` gives each weight's values by its name."""
        for flat in self.buffers:
            fill(flat, [], device)
        for column, values in self._columns.items():
            fill(column, [values], device)
        for weight, home in self.homes(self.master, self.working).items():
            weight.data, self.gradients[weight].data = home, self._part(self.gradient, weight)
        self.write({self.master, self.working}, pieces, device)

    def new_copy(self) -> list[Tensor]:
        """Buffers for another set of values, one for each type that the weights have."""
        return [self.new_buffer(x) for x in dict.fromkeys(x.dtype for x in self._first_rows)]

    def homes(self, *flats: Tensor) -> dict[Tensor, Array]:
        """Where each weight lies, in the buffer of its type."""
        by_type = {flat.dtype: flat for flat in flats}
        return {weight: self._part(by_type[weight.dtype], weight) for weight in self._first_rows}

    def write(
        self, flats: Iterable[Tensor], pieces: Callable[[str], Iterable[HostArray]], device: Device
    ) -> None:
        for name, slot in self.slots.items():
            start = self._first_rows[slot.weight] * ROW + slot.start * math.prod(slot.shape[1:])
            for piece in pieces(name):
                for flat in flats:
                    fill(flat, [piece], device, start)
                start += piece.size

    def assign(self, values: Tensor) -> None:
        """In a trace, make `values` the new master weights."""
        self.master.assign(values)
        self.working.assign(values.to(self.working.dtype))

    def array(self, flat: Tensor, name: str) -> Array:
        """The part of a flat buffer that belongs to a weight."""
        return self.slots[name].within(self._part(flat, self.slots[name].weight))

    def _part(self, flat: Tensor, weight: Tensor) -> Array:
        assert flat.data is not None
        return flat.data.narrow(0, self._first_rows[weight], 0).reshape(concrete(weight.shape, {}))
