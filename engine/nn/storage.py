"""Giving weights their memory on a device."""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate
from typing import TypeAlias

import numpy as np

from engine.graph import dtypes
from engine.graph.array import Array, Device
from engine.graph.dtypes import DType, HostArray
from engine.graph.shapes import concrete
from engine.graph.tensor import Operand, Tensor
from engine.nn.component import Slot

ROW = 1024  # elements; trainable weights start on a row of the flat buffer, and so are aligned

Pieces: TypeAlias = Callable[[str], Iterable[HostArray]]  # a weight's values, by its name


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
    """Each piece is some of its rows."""
    fill(slot.weight, [], device)
    place, start = slot.within(_data(slot.weight)), 0
    for piece in pieces:
        device.write(place.narrow(0, start, len(piece)), piece)
        start += len(piece)


class TrainableWeights:
    """Weights side by side in flat buffers, so that one kernel updates them all.

    `master` and `gradient` are float32. The weights of the narrowest type lie in `working`, and any
    others come first and lie in `exact`. Where they can, those two are `master` itself.

    Of several `shards`, a rank updates one. It holds only those rows of `master` and of each
    `new_buffer`; `own_gradient` and `own_working` are its rows of the buffers that are whole.

    Such tensors and the per-weight ones share memory without the planner knowing, so a program
    must use only one name for a value. None has any memory until `load`.
    """

    def __init__(self, slots: Mapping[str, Slot], shards: int = 1):
        self.slots, self.shards, self.is_sharded = slots, shards, shards > 1
        weights = sorted(
            dict.fromkeys(slot.weight for slot in slots.values()), key=lambda x: -x.dtype.itemsize
        )
        heights = (-(-math.prod(concrete(x.shape, {})) // ROW) for x in weights)
        *first_rows, rows = accumulate(heights, initial=0)
        self._first_rows = dict(zip(weights, first_rows, strict=True))
        self._own_rows = -(-rows // shards)
        self._rows, self.shard_size = shards * self._own_rows, ROW * self._own_rows
        self._own_start = 0  # in the whole layout
        self._columns: dict[Tensor, HostArray] = {}
        self._views: dict[Tensor, Tensor] = {}
        self._shards: set[Tensor] = set()
        self.buffers: list[Tensor] = []

        dtype = weights[-1].dtype
        self.gradient, self.working = self._buffer(self._rows), self._buffer(self._rows, dtype)
        self.own_gradient, self.own_working = self._own(self.gradient), self._own(self.working)
        self.master = self.own_working if dtype == dtypes.float32 else self.new_buffer()
        exact_rows = next(row for x, row in self._first_rows.items() if x.dtype == dtype)
        self.exact = self._buffer(exact_rows) if exact_rows and self.is_sharded else self.master
        self.gradients = {x: Tensor(x.shape, dtypes.float32) for x in weights}

    def new_buffer(self) -> Tensor:
        """State in the layout of `master`, starting at zero."""
        self._shards.add(flat := self._buffer(self._own_rows))
        return flat

    def new_copy(self) -> list[Tensor]:
        """Whole buffers for another set of values, one for each type that the weights have."""
        types = dict.fromkeys(weight.dtype for weight in self._first_rows)
        return [self._buffer(self._rows, dtype) for dtype in types]

    def for_each_weight(self, value: Callable[[str], float]) -> Operand:
        """A function of a weight's name, as an operand for `master`."""
        values = {slot.weight: value(name) for name, slot in self.slots.items()}
        if len(set(values.values())) == 1:
            return next(iter(values.values()))
        column = Tensor((self._own_rows, 1), dtypes.float32)
        counts = np.diff([*self._first_rows.values(), self._rows])
        self._columns[column] = np.repeat([values[x] for x in self._first_rows], counts)
        return column

    def load(self, pieces: Pieces, device: Device, rank: int = 0) -> None:
        first_row = rank * self._own_rows if self.is_sharded else 0
        self._own_start = first_row * ROW
        for flat in self.buffers:
            fill(flat, [], device)
        for view, flat in self._views.items():
            view.data = _data(flat).narrow(0, first_row, self._own_rows)
        for column, values in self._columns.items():
            fill(column, [values[first_row : first_row + self._own_rows]], device)
        for weight, home in self.homes(self.exact, self.working).items():
            weight.data, self.gradients[weight].data = home, self._part(self.gradient, weight)
        self.write({self.master, self.exact, self.working} - self._views.keys(), pieces, device)

    def homes(self, *flats: Tensor) -> dict[Tensor, Array]:
        """Where each weight lies, in the last buffer of its type."""
        by_type = {flat.dtype: flat for flat in flats}
        return {weight: self._part(by_type[weight.dtype], weight) for weight in self._first_rows}

    def start_of(self, name: str) -> int:
        """A weight's first element, in the whole layout."""
        slot = self.slots[name]
        return self._first_rows[slot.weight] * ROW + slot.start * math.prod(slot.shape[1:])

    def write(self, flats: Iterable[Tensor], pieces: Pieces, device: Device) -> None:
        """Each buffer takes the values that it has a place for."""
        for name in self.slots:
            start = self.start_of(name)
            for piece in pieces(name):
                for flat in flats:
                    place = start - self._own_start * (flat in self._shards)
                    part = piece.ravel()[max(-place, 0) : max(_data(flat).size - place, 0)]
                    fill(flat, [part] if part.size else [], device, max(place, 0))
                start += piece.size

    def assign(self, values: Tensor) -> None:
        """In a trace, make `values` the new master weights."""
        self.master.assign(values)
        self.own_working.assign(values.to(self.working.dtype))

    def own_exact_or_zeros(self) -> Array:
        """Fills `exact` so that its sum over the shards is up to date."""
        exact, master, first_row = _data(self.exact), _data(self.master), self._own_start // ROW
        exact.device.write(exact, np.zeros(exact.shape, exact.dtype))
        if (rows := min(exact.shape[0] - first_row, self._own_rows)) > 0:
            exact.device.copy(exact.narrow(0, first_row, rows), master.narrow(0, 0, rows))
        return exact

    def _buffer(self, rows: int, dtype: DType = dtypes.float32) -> Tensor:
        self.buffers.append(Tensor((rows, ROW), dtype))
        return self.buffers[-1]

    def _own(self, flat: Tensor) -> Tensor:
        if not self.is_sharded:
            return flat
        self._views[view := Tensor((self._own_rows, ROW), flat.dtype)] = flat
        return view

    def _part(self, flat: Tensor, weight: Tensor) -> Array:
        first_row = self._first_rows[weight]
        return _data(flat).narrow(0, first_row, 0).reshape(concrete(weight.shape, {}))


def _data(flat: Tensor) -> Array:
    assert flat.data is not None
    return flat.data
