"""The interface that every back end implements."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple, cast

from engine.backends.allocator import CachingAllocator
from engine.distributed.process_group import HOST_COLLECTIVES_BYTES, Collectives, ProcessGroup
from engine.errors import InputError
from engine.graph.array import Array, Memory
from engine.graph.dtypes import BY_NAME, DType, HostArray, float16
from engine.graph.graph import Graph
from engine.graph.shapes import Scratch, Sizes
from engine.graph.tensor import Node, Op, op_name

FUSED_LORA = "fused_lora"


class Call(NamedTuple):
    """The arrays that one node reads and writes. An in-place op's output is its first input."""

    inputs: Sequence[Array]
    outputs: Sequence[Array]
    scratch: Sequence[Array]

    def operands(self, inputs: int, outputs: int) -> list[Array | None]:
        """Return that many inputs and then outputs, with None for absent optional ones."""
        absent = [None] * max(inputs, outputs)
        return [*self.inputs, *absent][:inputs] + [*self.outputs, *absent][:outputs]


class Kernel(NamedTuple):
    """A back end's implementation of one kind of op."""

    bind: Callable[[Any, Call], Iterable[Any]]  # to launches, in the form that `record` takes
    accepts: Callable[[Node], bool] = lambda node: True
    scratch: Callable[[Node], Sequence[Scratch]] = lambda node: ()
    plain: Kernel | None = None  # replaces it when it is disabled; by default, the op's expansion


class Backend(ABC):
    """A device, with its memory and the kernels that run ops on it.

    It must have a kernel for each op that the reference back end has one for. Any other op that it
    has no kernel for, or does not accept, is expanded into those. A kernel is named after its op,
    and is "tuned" if a plain kernel or the op's expansion can replace it.
    """

    name: str
    hardware = ""  # a description of the device, if the name does not identify it
    has_own_memory = False  # apart from the host's
    reads_host_memory = False  # kernels can read it, if slowly; see `allocate_on_host`
    kernels: Mapping[type[Op], Kernel]
    precisions: Sequence[DType]  # that models can compute in, the best first
    micro_tokens: int  # in a micro-batch: enough to run at full speed
    min_micro_tokens: int  # with fewer, recomputing is the cheaper way to save memory
    bindings_kept: int  # cached by each program, one for each size of its inputs
    launches_kept = 0  # the same for each node, where binding does not overlap the device's work
    max_operands: float = math.inf  # of a kernel
    allows_empty_seqs = True  # in attention; if not, each unused slot gets a padding token
    packs_weights = False  # frozen ones, in the checkpoint's dtype; see `ops.packed`
    int8_levels = 0  # the largest magnitude of an int8 weight's code, or 0 if it cannot run int8
    needs_self_check = False  # its results depend on hardware and drivers that no test has met
    optimizations: Sequence[str] = ()  # what can be disabled besides the tuned kernels
    disabled: frozenset[str] = frozenset()  # see `disable`
    deterministic = False  # set before planning, for bitwise reproducible runs, even if slower
    collectives_bytes = HOST_COLLECTIVES_BYTES  # device memory that `collectives` takes

    @property
    def title(self) -> str:
        return f"{self.name} ({self.hardware})" if self.hardware else self.name

    @property
    def fuses_lora(self) -> bool:
        """Whether LoRA is fused into the base GEMMs; see `ops.fused_lora`, `ops.skinny_gemm`."""
        return FUSED_LORA in self.optimizations and FUSED_LORA not in self.disabled

    @cached_property
    def fallbacks(self) -> dict[str, str]:
        """The reason for each tuned kernel that a plain one replaces, always or for some shapes."""
        return {}

    @cached_property
    def kernel_choices(self) -> dict[str, str]:
        """The kernel that timing chose for each shape. A resumed run puts its own in first."""
        return {}

    def tuned(self) -> list[str]:
        """Return the names of the kernels and optimizations that can be disabled."""
        ops = (op for op, x in self.kernels.items() if x.plain or op.expand is not Op.expand)
        return [*self.optimizations, *map(op_name, ops)]

    def disable(self, name: str, reason: str) -> None:
        """From the next plan on, use the plain kernel in place of a tuned one."""
        self.disabled |= {name}
        self.fallbacks[name] = reason

    def versions(self) -> dict[str, str]:
        """Return the hardware, driver and library versions that the device's results depend on."""
        return {}

    def checking(self) -> AbstractContextManager[None]:
        """Return a context for the self-check, in which nothing is timed or counted in the peak."""
        return nullcontext()

    def kernel(self, op: Op) -> Kernel | None:
        kernel = self.kernels.get(type(op))
        return kernel.plain if kernel and op_name(type(op)) in self.disabled else kernel

    def bind(self, op: Op, call: Call) -> list[Any]:
        """Return the launches of an op that has a kernel, in the form that `record` takes."""
        return list(cast(Kernel, self.kernel(op)).bind(op, call))

    def has_kernel(self, node: Node) -> bool:
        kernel = self.kernel(node.op)
        return kernel is not None and kernel.accepts(node)

    def precision(self, name: str, overflows_fp16: bool) -> DType:
        """Return the dtype to compute a model in, given "auto", "fp32", "bf16" or "fp16"."""
        safe = (x for x in self.precisions if not (overflows_fp16 and x == float16))
        dtype = next(safe) if name == "auto" else BY_NAME[name]
        if dtype not in self.precisions:
            raise InputError(f"{name} is not supported on {self.name}")
        return dtype

    def scratch(self, node: Node) -> Sequence[Scratch]:
        kernel = self.kernel(node.op)
        return kernel.scratch(node) if kernel else ()

    def collectives(self, group: ProcessGroup) -> Collectives:
        return group.host_collectives

    def allocate_on_host(self, nbytes: int) -> Memory:
        """Allocate uninitialized host memory that the device's kernels can read."""
        raise NotImplementedError(f"{self.name} cannot read the host's memory")

    def borrow(self, nbytes: int) -> Memory:
        return self._allocator(nbytes)

    @cached_property
    def _allocator(self) -> CachingAllocator:
        return CachingAllocator(self)

    @abstractmethod
    def bucket(self, size: int) -> int:
        """Return the size to pad a batch to, so that bindings are reused. It is monotonic."""

    @abstractmethod
    def record(self, launches: Sequence[Any]) -> Callable[[], None]:
        """Return a function that runs `launches` in order each time that it is called."""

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
        """Return the most memory that this process has held on the device."""

    @abstractmethod
    def available_bytes(self) -> int | None:
        """Return the most memory that this process could hold on the device now, if known."""

    def cached_launches_bytes(self, program: Graph, calls: int) -> int:
        """Return the device memory that `launches_kept` takes after that many calls."""
        return 0

    @abstractmethod
    def overhead(self, programs: Sequence[Graph], sizes: Sizes, host_bytes: int) -> int:
        """Return an upper bound on the device memory held besides the programs' state and arena.

        `host_bytes` is what the programs' caller keeps in host memory.
        """


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
