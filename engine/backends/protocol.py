"""What a back end supplies."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from engine.backends.lending import Lender
from engine.errors import InputError
from engine.graph.array import Array, Memory
from engine.graph.dtypes import BY_NAME, DType, HostArray, float16
from engine.graph.graph import Graph
from engine.graph.shapes import Scratch, Sizes
from engine.graph.tensor import Node, Op
from engine.ranks.collectives import THROUGH_HOST_BYTES, Collectives, ThroughHost
from engine.ranks.team import Team


class Call(NamedTuple):
    """Where one node's operands lie. An in-place op's output is its first input."""

    inputs: Sequence[Array]
    outputs: Sequence[Array]
    scratch: Sequence[Array]

    def operands(self, inputs: int, outputs: int) -> list[Array | None]:
        """That many inputs and then outputs, with None for optional ones that are absent."""
        absent = [None] * max(inputs, outputs)
        return [*self.inputs, *absent][:inputs] + [*self.outputs, *absent][:outputs]


class Kernel(NamedTuple):
    """How a back end runs one kind of op."""

    bind: Callable[[Any, Call], Iterable[Any]]  # to launches, in the form that `record` takes
    accepts: Callable[[Node], bool] = lambda node: True
    scratch: Callable[[Node], Sequence[Scratch]] = lambda node: ()


class Backend(ABC):
    """It must have kernels for Map, Reduce, Matmul, AddMatmul, Gather and Scatter.

    Any other op that it has no kernel for, or does not accept, is expanded into those.
    """

    name: str
    hardware = ""  # what that is, where the name does not tell
    has_own_memory = False  # apart from the host's
    reads_host_memory = False  # its kernels can, if slowly; see `allocate_on_host`
    kernels: Mapping[type[Op], Kernel]
    precisions: Sequence[DType]  # that models can compute in, the best first
    micro_tokens: int  # at once: enough to run at full speed
    least_micro_tokens: int  # with fewer, recomputing is the cheaper way to save memory
    bindings_kept: int  # by each program: one for each size of its inputs
    most_operands: float = math.inf  # of a kernel
    joins_adapters = False  # it has kernels for `ops.borders` and `ops.thin`
    deterministic = False  # set before planning, for the same bits in every run even at a cost
    collectives_bytes = THROUGH_HOST_BYTES  # of its memory that `collectives` takes

    @property
    def title(self) -> str:
        return f"{self.name} ({self.hardware})" if self.hardware else self.name

    def has_kernel(self, node: Node) -> bool:
        kernel = self.kernels.get(type(node.op))
        return kernel is not None and kernel.accepts(node)

    def precision(self, name: str, overflows_fp16: bool) -> DType:
        """The type to compute a model in, for auto, fp32, bf16 or fp16."""
        safe = (x for x in self.precisions if not (overflows_fp16 and x == float16))
        dtype = next(safe) if name == "auto" else BY_NAME[name]
        if dtype not in self.precisions:
            raise InputError(f"{name} is not supported on {self.name}")
        return dtype

    def scratch(self, node: Node) -> Sequence[Scratch]:
        kernel = self.kernels.get(type(node.op))
        return kernel.scratch(node) if kernel else ()

    def collectives(self, team: Team) -> Collectives:
        assert team.network is not None
        return ThroughHost(team.network, team.rank)

    def allocate_on_host(self, nbytes: int) -> Memory:
        """A block that may hold anything, and takes none of the device's own memory."""
        raise NotImplementedError(f"{self.name} cannot read the host's memory")

    def borrow(self, nbytes: int) -> Memory:
        return self._lender(nbytes)

    @cached_property
    def _lender(self) -> Lender:
        return Lender(self)

    @abstractmethod
    def bucket(self, size: int) -> int:
        """The size to pad a batch to, so that bindings are reused. Larger sizes never get less."""

    @abstractmethod
    def record(self, launches: Sequence[Any]) -> Callable[[], None]:
        """A function that runs `launches` in order, as often as it is called."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Memory: ...

    @abstractmethod
    def write(self, array: Array, values: HostArray) -> None: ...

    @abstractmethod
    def read(self, array: Array) -> HostArray: ...

    @abstractmethod
    def copy(self, array: Array, source: Array) -> None: ...

    @abstractmethod
    def peak_bytes(self) -> int:
        """The most memory that this process has held on the device."""

    @abstractmethod
    def available_bytes(self) -> int | None:
        """The most that it could hold there now, if that can be known."""

    @abstractmethod
    def overhead(self, programs: Sequence[Graph], sizes: Sizes, host_bytes: int) -> int:
        """What it holds there besides these programs' state and arena, at most.

        `host_bytes` is what their caller keeps in the host's memory.
        """


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
