"""Giving weights their memory on a device."""

from collections.abc import Callable, Mapping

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


def load_frozen(
    slots: Mapping[str, Slot], read: Callable[[str], HostArray], device: Device
) -> None:
    """Load weights one checkpoint tensor at a time, each straight into its final place."""
    for name, slot in slots.items():
        weight = slot.weight
        if weight.data is None:
            weight.data = Array.zeros(device, concrete(weight.shape, {}), weight.dtype)
        device.write(slot.within(weight.data), read(name))


class TrainableWeights:
    """Weights side by side in flat buffers, so that one kernel updates them all.

    `master` and `gradient` are float32. The model reads `working`, which is `master` itself
    unless the model computes in 16 bits. The flat tensors and the per-weight ones share memory
    without the planner knowing, so a program must use only one kind.
    """

    def __init__(self, slots: Mapping[str, Slot], values: Mapping[str, HostArray], device: Device):
        self.slots, self.device = slots, device
        self._first_rows: dict[Tensor, int] = {}
        rows = 0
        for weight in dict.fromkeys(slot.weight for slot in slots.values()):
            self._first_rows[weight] = rows
            rows += -(-weight.spec.nbytes({}) // (weight.dtype.itemsize * ROW))
        (dtype,) = {weight.dtype for weight in self._first_rows}
        self.master = allocate(device, (rows, ROW), dtypes.float32)
        self.gradient = self.new_buffer()
        self.working = (
            self.master if dtype == dtypes.float32 else allocate(device, (rows, ROW), dtype)
        )
        self.gradients: dict[Tensor, Tensor] = {}
        for weight in self._first_rows:
            weight.data = self._part(self.working, weight)
            part = self._part(self.gradient, weight)
            self.gradients[weight] = Tensor(weight.shape, dtypes.float32, data=part)
        for flat in {self.master, self.working}:
            for name, slot in slots.items():
                device.write(slot.within(self._part(flat, slot.weight)), values[name])

    def new_buffer(self) -> Tensor:
        """Zeros in the layout of `master`."""
        return allocate(self.device, concrete(self.master.shape, {}), dtypes.float32)

    def assign(self, values: Tensor) -> None:
        """In a trace, make `values` the new master weights."""
        self.master.assign(values)
        self.working.assign(values.to(self.working.dtype))

    def by_name(self, flat: Tensor) -> dict[str, HostArray]:
        """A flat buffer's values, under the names of the weights that they belong to."""
        return {
            name: self.device.read(slot.within(self._part(flat, slot.weight)))
            for name, slot in self.slots.items()
        }

    def _part(self, flat: Tensor, weight: Tensor) -> Array:
        assert flat.data is not None
        return flat.data.narrow(0, self._first_rows[weight], 0).reshape(concrete(weight.shape, {}))
