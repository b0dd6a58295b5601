"""Give every value an address in one arena, reusing the space of those no longer needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from engine.graph.graph import Graph
from engine.graph.shapes import Scratch, Sizes
from engine.graph.tensor import Node, Tensor
from engine.ops.views import Concatenate, View

ALIGNMENT = 256  # bytes; what cuBLAS and cuDNN like best, and whole cache lines on a CPU
WALL = 1 << 62


@dataclass(frozen=True)
class MemoryPlan:
    """Valid for any sizes up to those it was made for, as no value grows when they shrink."""

    offsets: dict[Tensor, int]  # of the tensors that own their memory
    scratch: dict[Node, list[Tensor]]
    nbytes: int
    scratch_bytes: int  # the most that one node needs


def plan_memory(
    graph: Graph, sizes: Sizes, scratch_of: Callable[[Node], Sequence[Scratch]]
) -> MemoryPlan:
    scratch = {
        node: [Tensor(*(x(sizes) if callable(x) else x)) for x in scratch_of(node)]
        for node in graph.nodes
    }
    hosts = _hosts(graph)
    state = set(graph.state())
    moments = [
        graph.inputs,
        *([*node.inputs, *node.outputs, *scratch[node]] for node in graph.nodes),
        graph.outputs,
    ]
    lifetimes: dict[Tensor, tuple[int, int]] = {}
    for moment, tensors in enumerate(moments):
        for tensor in tensors:
            while tensor in hosts:
                tensor = hosts[tensor]
            if tensor not in state:
                lifetimes[tensor] = (lifetimes.get(tensor, (moment,))[0], moment)
    lengths = [-(-x.spec.nbytes(sizes) // ALIGNMENT) * ALIGNMENT for x in lifetimes]
    offsets = _place(lengths, list(lifetimes.values()))
    nbytes = max(
        (start + length for start, length in zip(offsets, lengths, strict=True)), default=0
    )
    most = max((sum(x.spec.nbytes(sizes) for x in room) for room in scratch.values()), default=0)
    return MemoryPlan(dict(zip(lifetimes, offsets, strict=True)), scratch, nbytes, most)


def _hosts(graph: Graph) -> dict[Tensor, Tensor]:
    """For each tensor that lies in another's memory, that other. See `layout` for the rules."""
    hosts = {value: state for state, value in graph.updates.items()}
    for node in graph.nodes:
        if isinstance(node.op, Concatenate):
            hosts.update(dict.fromkeys(node.inputs, node.outputs[0]))
        elif isinstance(node.op, View):
            hosts.update(dict.fromkeys(node.outputs, hosts.get(node.inputs[0], node.inputs[0])))
        elif node.op.overwrites:
            hosts.update((output, hosts.get(x, x)) for output, x in node.overwritten.items())
    return hosts


def _place(lengths: list[int], lifetimes: list[tuple[int, int]]) -> list[int]:
    """Largest first, each block at the lowest offset that is free throughout its life."""
    offsets = [0] * len(lengths)
    # Each placed block's start, end, birth and death, by start. The first and last are walls.
    placed = np.empty((4, len(lengths) + 2), np.int64)
    placed[:, :2] = [[0, WALL], [0, WALL], [0, 0], [WALL, WALL]]
    order = sorted(range(len(lengths)), key=lambda block: -lengths[block])
    for count, block in enumerate(order, start=2):
        (born, dies), (starts, ends, births, deaths) = lifetimes[block], placed[:, :count]
        (rivals,) = ((births <= dies) & (deaths >= born)).nonzero()
        gaps = np.maximum.accumulate(ends[rivals[:-1]])
        offsets[block] = start = int(gaps[(starts[rivals[1:]] - gaps >= lengths[block]).argmax()])
        at = starts.searchsorted(start, "right")
        placed[:, at + 1 : count + 1] = placed[:, at:count]
        placed[:, at] = start, start + lengths[block], born, dies
    return offsets
