"""The base class of layers, whose weights have Hugging Face names and no data until loaded."""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from engine.graph.array import Array
from engine.graph.dtypes import HostArray
from engine.graph.shapes import concrete
from engine.graph.tensor import Tensor


class ParamSlice(NamedTuple):
    """The rows of a weight, perhaps fused or padded, that hold one tensor of a checkpoint."""

    weight: Tensor
    start: int
    shape: tuple[int, ...]
    transposed: bool = False  # in the checkpoint

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.transposed else self.shape

    @staticmethod
    def whole(weight: Tensor) -> ParamSlice:
        return ParamSlice(weight, 0, concrete(weight.shape, {}))

    def within(self, array: Array) -> Array:
        """Return this slice of an array that is shaped like the weight."""
        return array.narrow(0, self.start, self.shape[0])._replace(shape=self.shape)


class Layer:
    """A module of a model: tensor attributes are its weights, and layers or lists its children."""

    own_buffers: ClassVar[tuple[str, ...]] = ()

    def modules(self, path: str = "") -> Iterator[tuple[str, Layer]]:
        """Yield this layer and all below it, each with the prefix of its weights' names."""
        yield path, self
        for name, value in vars(self).items():
            if isinstance(value, Layer):
                yield from value.modules(path + value.prefix(name))
            elif isinstance(value, list):
                for index, item in enumerate(value):
                    yield from item.modules(f"{path}{name}.{index}.")

    def prefix(self, attribute: str) -> str:
        """Return what this layer adds to its parent's name prefix."""
        return f"{attribute}."

    def own_slots(self) -> dict[str, ParamSlice]:
        tensors = ((name, x) for name, x in vars(self).items() if isinstance(x, Tensor))
        return {name: ParamSlice.whole(x) for name, x in tensors if x not in self.constants()}

    def constants(self) -> dict[Tensor, HostArray]:
        """Return this layer's tensors that are not weights, with their values."""
        return {}

    def buffers(self) -> set[str]:
        """Return the names of the weights that a checkpoint stores and nothing trains."""
        own = ((path, vars(x).keys() & x.own_buffers) for path, x in self.modules())
        return {path + name for path, names in own for name in names}

    def slots(self) -> dict[str, ParamSlice]:
        """Return the base model's weights, by their names in a checkpoint."""
        own = ((path, module.own_slots()) for path, module in self.modules())
        return {path + name: param for path, params in own for name, param in params.items()}
