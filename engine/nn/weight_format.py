"""The interface of the formats in which a linear layer stores its weight, and the dense format."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import ClassVar, Protocol

from engine.graph.array import Device
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.nn.layer import ParamSlice
from engine.nn.storage import fill_slot
from engine.ops.fused_lora import BaseView
from engine.ops.grouped_matmul import GroupedMatmul
from engine.ops.matmul import add_matmul
from engine.ops.views import split


class Loader(Protocol):
    """The device that weights are loaded onto, which can also compute their stored form."""

    @property
    def backend(self) -> Device: ...

    def __call__(
        self, function: Callable[..., Sequence[Tensor]], *arrays: HostArray, **settings: Hashable
    ) -> list[HostArray]: ...


class WeightFormat(ABC):
    """The stored form of some matrices that multiply one input, such as Q, K and V."""

    micro_tokens = math.inf  # that run it at full speed, if fewer do than a device otherwise needs
    grouped_matmul: ClassVar[type[GroupedMatmul]]  # its op for a stack of experts, if it has one

    def __init__(self, parts: Mapping[str, int], columns: int):
        self.parts, self.columns = parts, columns  # each matrix's rows, by its name

    @abstractmethod
    def tensors(self, parts: Iterable[str]) -> list[Tensor]:
        """Return the tensors that hold these matrices."""

    def add_matmul(self, acc: Tensor, x: Tensor, parts: Sequence[str]) -> Tensor:
        """Return acc + x @ W', which has a gradient for x. W is all the matrices, or one."""
        raise NotImplementedError("this format is only for experts")

    @abstractmethod
    def load(self, part: str, chunks: Iterable[HostArray], loader: Loader) -> None:
        """Store a matrix, given its rows in chunks."""

    def values(self, part: str, chunks: Iterable[HostArray]) -> Iterable[HostArray]:
        """Return the rows that an adapter on a loaded matrix is for, given the checkpoint's."""
        return chunks

    @property
    def nbytes(self) -> int:
        return sum(x.spec.nbytes({}) for x in self.tensors(self.parts))


class Dense(WeightFormat):
    """Matrices that are the rows of one tensor, which may be trained, or padded for LoRA."""

    grouped_matmul = GroupedMatmul

    def __init__(self, parts: Mapping[str, int], columns: int, weight: Tensor):
        super().__init__(parts, columns)
        self.weight = weight

    def slot(self, part: str) -> ParamSlice:
        starts = dict(zip(self.parts, accumulate(self.parts.values(), initial=0), strict=False))
        return ParamSlice(self.weight, starts[part], (self.parts[part], self.columns))

    def tensors(self, parts: Iterable[str]) -> list[Tensor]:
        return [self.weight]

    def add_matmul(self, acc: Tensor, x: Tensor, parts: Sequence[str]) -> Tensor:
        weight, shape = self.weight, (sum(self.parts.values()), self.columns)
        if weight.shape != shape:
            (weight,) = BaseView(*shape)(weight)
        if len(parts) < len(self.parts):
            weights = split(weight, list(self.parts.values()), axis=0)
            weight = weights[list(self.parts).index(parts[0])]
        return add_matmul(acc, x, weight.mT)

    def load(self, part: str, chunks: Iterable[HostArray], loader: Loader) -> None:
        fill_slot(self.slot(part), chunks, loader.backend)
