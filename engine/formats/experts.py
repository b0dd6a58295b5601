"""The layouts in which checkpoints store experts, as views of one stacked matrix for each layer.

A stack is named as in model.layers.0.mlp.experts.down_proj.weight, and has the rows of each
expert's (out_features, in_features) in turn. It is read and written an expert at a time.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from engine.backends.cpu import mxfp4
from engine.errors import InputError
from engine.formats.safetensors import TensorWriter
from engine.formats.weights import TensorInfo, Weights, check_shapes, regrouped
from engine.graph import dtypes
from engine.graph.dtypes import DType, HostArray
from engine.graph.shapes import fixed
from engine.ops.mxfp4 import BLOCK, Stored, specs

GATE_UP = "gate_up_proj"
MXFP4_PARTS = Stored(".codes", ".scales")  # after a stack's name, for its bytes as they are stored


class Stack(NamedTuple):
    """The name and the sizes of one stacked matrix."""

    name: str
    experts: int
    rows: int  # of each expert
    columns: int

    @property
    def module(self) -> str:
        """The path of the mixture, whose child `experts` is."""
        return self.name.rpartition(".experts.")[0]

    @property
    def part(self) -> str:
        return self.name.split(".")[-2]

    def take(self, start: int, stop: int, matrix_of: Callable[[int], HostArray]) -> HostArray:
        """Return some of the stack's rows, given a function from an expert to its matrix."""
        tops = range(start - start % self.rows, stop, self.rows)
        parts = (matrix_of(top // self.rows)[max(start - top, 0) : stop - top] for top in tops)
        return np.concatenate(list(parts))


class Layout(ABC):
    """One way to store a stack."""

    @abstractmethod
    def tensors(self, stack: Stack, dtype: DType) -> dict[str, TensorInfo]:
        """Describe the tensors that hold a stack."""

    def dtype_of(self, found: Mapping[str, TensorInfo], path: Path) -> DType:
        """Return the dtype in which a stack is read, given the tensors that hold it."""
        first, *others = {info.dtype for info in found.values()}
        return dtypes.float32 if others else first

    def raw_tensors(self, stack: Stack) -> dict[str, TensorInfo]:
        """Describe any matrices through which each of its `places` is also read as it is stored."""
        return {}

    def places(self, stack: Stack, expert: int) -> list[tuple[str, int, int]]:
        """Return the tensors that hold an expert, each with the range of its first axis."""
        return [(name, expert, expert + 1) for name in self.tensors(stack, dtypes.float32)]

    @abstractmethod
    def join(self, arrays: Sequence[HostArray], dtype: DType) -> HostArray:
        """Return an expert's matrix, given what its `places` hold."""

    @abstractmethod
    def split(self, stack: Stack, matrix: HostArray) -> Sequence[HostArray]:
        """Return what an expert's `places` hold, given its matrix."""

    def write(self, stack: Stack, chunks: Iterable[HostArray], writer: TensorWriter) -> None:
        runs = regrouped(chunks, stack.rows)
        matrices = chain.from_iterable(x.reshape(-1, stack.rows, stack.columns) for x in runs)
        for expert, matrix in enumerate(matrices):
            places = zip(self.places(stack, expert), self.split(stack, matrix), strict=True)
            for (name, start, stop), values in places:
                writer.write(name, [values], start, stop)


@dataclass(frozen=True)
class Fused(Layout):
    """One tensor of three axes for all the experts, as transformers holds them."""

    gate_up: str = f"experts.{GATE_UP}"
    down: str = "experts.down_proj"
    transposed: bool = False  # each expert's is (in_features, out_features)

    def tensors(self, stack: Stack, dtype: DType) -> dict[str, TensorInfo]:
        name = self.gate_up if stack.part == GATE_UP else self.down
        matrix = (stack.columns, stack.rows) if self.transposed else (stack.rows, stack.columns)
        return {f"{stack.module}.{name}": TensorInfo((stack.experts, *matrix), dtype)}

    def join(self, arrays: Sequence[HostArray], dtype: DType) -> HostArray:
        return np.ascontiguousarray(arrays[0][0].T if self.transposed else arrays[0][0])

    def split(self, stack: Stack, matrix: HostArray) -> Sequence[HostArray]:
        return [matrix.T if self.transposed else matrix]


@dataclass(frozen=True)
class Separate(Layout):
    """A module for each expert, with three linear layers of these names."""

    gate: str
    up: str
    down: str

    def _parts(self, stack: Stack) -> tuple[str, ...]:
        return (self.gate, self.up) if stack.part == GATE_UP else (self.down,)

    def tensors(self, stack: Stack, dtype: DType) -> dict[str, TensorInfo]:
        places = (x for expert in range(stack.experts) for x in self.places(stack, expert))
        return {name: TensorInfo((rows, stack.columns), dtype) for name, _, rows in places}

    def places(self, stack: Stack, expert: int) -> list[tuple[str, int, int]]:
        rows = stack.rows // len(parts := self._parts(stack))
        return [(f"{stack.module}.experts.{expert}.{part}.weight", 0, rows) for part in parts]

    def join(self, arrays: Sequence[HostArray], dtype: DType) -> HostArray:
        return np.concatenate([x.astype(dtype, copy=False) for x in arrays])

    def split(self, stack: Stack, matrix: HostArray) -> Sequence[HostArray]:
        return np.split(matrix, len(self._parts(stack)))


class InMxfp4(Layout):
    """The codes and the scales of all the experts in MXFP4, as gpt-oss is published."""

    def tensors(self, stack: Stack, dtype: DType) -> dict[str, TensorInfo]:
        name = stack.name.removesuffix(".weight")
        blocks = stack.experts, stack.rows, stack.columns // BLOCK
        return {
            f"{name}_blocks": TensorInfo((*blocks, BLOCK // 2), dtypes.uint8),
            f"{name}_scales": TensorInfo(blocks, dtypes.uint8),
        }

    def dtype_of(self, found: Mapping[str, TensorInfo], path: Path) -> DType:
        if wrong := [name for name, info in found.items() if info.dtype != dtypes.uint8]:
            raise InputError(f"{wrong[0]} is in {found[wrong[0]].dtype}, and not in bytes", path)
        return mxfp4.DTYPE

    def raw_tensors(self, stack: Stack) -> dict[str, TensorInfo]:
        parts = zip(MXFP4_PARTS, specs(stack.experts * stack.rows, stack.columns), strict=True)
        return {stack.name + name: TensorInfo(fixed(x.shape), x.dtype) for name, x in parts}

    def join(self, arrays: Sequence[HostArray], dtype: DType) -> HostArray:
        return mxfp4.dequantize(Stored(arrays[0][0], arrays[1][0]))

    def split(self, stack: Stack, matrix: HostArray) -> Sequence[HostArray]:
        return mxfp4.quantize(matrix)


FLOAT_LAYOUTS = (
    Fused(),
    Separate("gate_proj", "up_proj", "down_proj"),
    Separate("w1", "w3", "w2"),
    Fused("input_linear.weight", "output_linear.weight"),
)


def find_layout(stored: Weights, stack: Stack) -> Layout:
    """Return the layout, among those without quantization, in which a checkpoint has a stack."""
    found = (x for x in FLOAT_LAYOUTS if x.tensors(stack, dtypes.float32).keys() & stored.infos)
    return next(found, FLOAT_LAYOUTS[0])


class Stacked(Weights):
    """A checkpoint's tensors, with stacks in place of its experts' own."""

    def __init__(self, stored: Weights, layout: Layout, stacks: Iterable[Stack], path: Path):
        self.stored, self.layout, self.infos = stored, layout, dict(stored.infos)
        self._sources: dict[str, tuple[Stack, int | None]] = {}  # with the place, if it is read raw
        self._expert = lru_cache(1)(self._read_expert)
        for stack in stacks:
            expected = layout.tensors(stack, dtypes.float32)
            found = {name: self.infos.pop(name) for name in expected if name in self.infos}
            check_shapes(_shapes(found), _shapes(expected), path)
            dtype, height = layout.dtype_of(found, path), stack.experts * stack.rows
            self.infos[stack.name] = TensorInfo((height, stack.columns), dtype)
            self._sources[stack.name] = stack, None
            for place, (name, info) in enumerate(layout.raw_tensors(stack).items()):
                self.infos[name], self._sources[name] = info, (stack, place)

    def rows(self, name: str, start: int, stop: int) -> HostArray:
        if name not in self._sources:
            return self.stored.rows(name, start, stop)
        return self._sources[name][0].take(start, stop, partial(self._expert, name))

    def _read_expert(self, name: str, expert: int) -> HostArray:
        stack, raw = self._sources[name]
        places = self.layout.places(stack, expert)
        if raw is None:
            return self.layout.join([self.stored.rows(*x) for x in places], self.infos[name].dtype)
        return self.stored.rows(*places[raw]).reshape(stack.rows, -1)


def _shapes(infos: Mapping[str, TensorInfo]) -> dict[str, tuple[int, ...]]:
    return {name: info.shape for name, info in infos.items()}
