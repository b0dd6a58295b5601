"""Device memory for weights, and the flat buffers that hold the trainable ones."""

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
from engine.nn.layer import ParamSlice

ROW_SIZE = 1024  # elements in a row of a flat buffer; each weight starts a row, for alignment

ReadChunks: TypeAlias = Callable[[str], Iterable[HostArray]]  # reads a weight's values by name


def allocate(device: Device, shape: tuple[int, ...], dtype: DType) -> Tensor:
    """Allocate a tensor of zeros on a device."""
    return Tensor(shape, dtype, data=Array.zeros(device, shape, dtype))


def fill(tensor: Tensor, chunks: Iterable[HostArray], device: Device, start: int = 0) -> None:
    """Write consecutive values from element `start` on, allocating the tensor if necessary."""
    if tensor.data is None:
        tensor.data = Array.zeros(device, concrete(tensor.shape, {}), tensor.dtype)
    flat = tensor.data.reshape((tensor.data.size,))
    for chunk in chunks:
        device.write(flat.narrow(0, start, chunk.size), chunk.ravel())
        start += chunk.size


def fill_slot(param: ParamSlice, chunks: Iterable[HostArray], device: Device) -> None:
    """Write consecutive chunks of rows into a parameter's slice, allocating it if necessary."""
    fill(param.weight, [], device)
    target, start = param.within(_data(param.weight)), 0
    for chunk in chunks:
        device.write(target.narrow(0, start, len(chunk)), chunk)
        start += len(chunk)


class TrainableWeights:
    """The trainable weights, side by side in flat buffers so that one kernel updates them all.

    `master` and `gradient` are float32. The weights of the narrowest dtype lie in `working`; any
    others come first and lie in `exact`. Where they can, those two alias `master`.

    With several `shards` (ZeRO-1), a rank updates one, and holds only its rows of `master` and of
    each `new_buffer`. `own_gradient` and `own_working` are its rows of the unsharded buffers.

    The buffers and the per-weight tensors share memory without the planner knowing, so a program
    must use only one name for a value. Nothing is allocated until `load`.
    """

    def __init__(self, params: Mapping[str, ParamSlice], shards: int = 1):
        self.slots, self.shards, self.is_sharded = params, shards, shards > 1
        weights = list(dict.fromkeys(param.weight for param in params.values()))
        weights.sort(key=lambda x: -x.dtype.itemsize)
        row_counts = (-(-math.prod(concrete(x.shape, {})) // ROW_SIZE) for x in weights)
        *first_rows, rows = accumulate(row_counts, initial=0)
        self._first_rows = dict(zip(weights, first_rows, strict=True))
        self._own_rows = -(-rows // shards)
        self._rows, self.shard_size = shards * self._own_rows, ROW_SIZE * self._own_rows
        self._own_start = 0  # the first element of this rank's shard
        self._columns: dict[Tensor, HostArray] = {}
        self._views: dict[Tensor, Tensor] = {}
        self._shards: set[Tensor] = set()
        self.buffers: list[Tensor] = []

        dtype = weights[-1].dtype
        self.gradient, self.working = self._buffer(self._rows), self._buffer(self._rows, dtype)
        self.own_gradient = self._shard_of(self.gradient)
        self.own_working = self._shard_of(self.working)
        self.master = self.own_working if dtype == dtypes.float32 else self.new_buffer()
        fp32_rows = next(row for x, row in self._first_rows.items() if x.dtype == dtype)
        self.exact = self._buffer(fp32_rows) if fp32_rows and self.is_sharded else self.master
        self.gradients = {x: Tensor(x.shape, dtypes.float32) for x in weights}

    def new_buffer(self) -> Tensor:
        """Return a buffer for optimizer state, laid out like `master` and starting at zero."""
        self._shards.add(flat := self._buffer(self._own_rows))
        return flat

    def new_copy(self) -> list[Tensor]:
        """Return unsharded buffers for another copy of the weights, one for each dtype."""
        types = dict.fromkeys(weight.dtype for weight in self._first_rows)
        return [self._buffer(self._rows, dtype) for dtype in types]

    def for_each_weight(self, value: Callable[[str], float]) -> Operand:
        """Return an operand that broadcasts `value(name)` over each weight's rows of `master`."""
        values = {param.weight: value(name) for name, param in self.slots.items()}
        if len(set(values.values())) == 1:
            return next(iter(values.values()))
        column = Tensor((self._own_rows, 1), dtypes.float32)
        counts = np.diff([*self._first_rows.values(), self._rows])
        self._columns[column] = np.repeat([values[x] for x in self._first_rows], counts)
        return column

    def load(self, read: ReadChunks, device: Device, rank: int = 0) -> None:
        first_row = rank * self._own_rows if self.is_sharded else 0
        self._own_start = first_row * ROW_SIZE
        for flat in self.buffers:
            fill(flat, [], device)
        for view, flat in self._views.items():
            view.data = _data(flat).narrow(0, first_row, self._own_rows)
        for column, values in self._columns.items():
            fill(column, [values[first_row : first_row + self._own_rows]], device)
        for weight, array in self.bindings(self.exact, self.working).items():
            weight.data, self.gradients[weight].data = array, self._view_of(self.gradient, weight)
        self.write({self.master, self.exact, self.working} - self._views.keys(), read, device)

    def bindings(self, *buffers: Tensor) -> dict[Tensor, Array]:
        """Return each weight's view into the last of the buffers that has its dtype."""
        by_type = {flat.dtype: flat for flat in buffers}
        return {weight: self._view_of(by_type[weight.dtype], weight) for weight in self._first_rows}

    def start_of(self, name: str) -> int:
        """Return the offset of a weight's first element in an unsharded buffer."""
        param = self.slots[name]
        return self._first_rows[param.weight] * ROW_SIZE + param.start * math.prod(param.shape[1:])

    def write(self, buffers: Iterable[Tensor], read: ReadChunks, device: Device) -> None:
        """Write the weights' values into each buffer, skipping those that it does not hold."""
        for name in self.slots:
            start = self.start_of(name)
            for chunk in read(name):
                for flat in buffers:
                    at = start - self._own_start * (flat in self._shards)
                    part = chunk.ravel()[max(-at, 0) : max(_data(flat).size - at, 0)]
                    fill(flat, [part] if part.size else [], device, max(at, 0))
                start += chunk.size

    def assign(self, values: Tensor) -> None:
        """In a trace, make `values` the new master weights."""
        self.master.assign(values)
        self.own_working.assign(values.to(self.working.dtype))

    def own_exact_or_zeros(self) -> Array:
        """Copy this shard into `exact` and zero the rest, ready for an all-reduce."""
        fp32, master = _data(self.exact), _data(self.master)
        first_row = self._own_start // ROW_SIZE
        fp32.device.write(fp32, np.zeros(fp32.shape, fp32.dtype))
        if (rows := min(fp32.shape[0] - first_row, self._own_rows)) > 0:
            fp32.device.copy(fp32.narrow(0, first_row, rows), master.narrow(0, 0, rows))
        return fp32

    def _buffer(self, rows: int, dtype: DType = dtypes.float32) -> Tensor:
        self.buffers.append(Tensor((rows, ROW_SIZE), dtype))
        return self.buffers[-1]

    def _shard_of(self, flat: Tensor) -> Tensor:
        if not self.is_sharded:
            return flat
        self._views[view := Tensor((self._own_rows, ROW_SIZE), flat.dtype)] = flat
        return view

    def _view_of(self, flat: Tensor, weight: Tensor) -> Array:
        first_row = self._first_rows[weight]
        return _data(flat).narrow(0, first_row, 0).reshape(concrete(weight.shape, {}))


def _data(flat: Tensor) -> Array:
    assert flat.data is not None
    return flat.data
