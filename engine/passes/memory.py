"""The memory planner, which gives every value an offset in one arena and reuses freed space."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import add

import numpy as np

from engine.graph.graph import Graph
from engine.graph.shapes import Scratch, Sizes
from engine.graph.tensor import Node, Tensor
from engine.ops.views import Concatenate, View

ALIGNMENT = 256  # bytes; what cuBLAS and cuDNN like best, and whole cache lines on a CPU
INFINITY = 1 << 62


@dataclass(frozen=True)
class MemoryPlan:
    """The offsets of a graph's values in its arena, valid for sizes up to those planned for."""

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
    owners = _owners(graph)
    state = set(graph.state())
    touched = ([*node.inputs, *node.outputs, *scratch[node]] for node in graph.nodes)
    lifetimes: dict[Tensor, tuple[int, int]] = {}
    for time, tensors in enumerate([graph.inputs, *touched, graph.outputs]):
        for tensor in tensors:
            while tensor in owners:
                tensor = owners[tensor]
            if tensor not in state:
                lifetimes[tensor] = (lifetimes.get(tensor, (time,))[0], time)
    lengths = [-(-x.spec.nbytes(sizes) // ALIGNMENT) * ALIGNMENT for x in lifetimes]
    offsets = _place(lengths, list(lifetimes.values()))
    nbytes = max(map(add, offsets, lengths), default=0)
    most = max((sum(x.spec.nbytes(sizes) for x in each) for each in scratch.values()), default=0)
    return MemoryPlan(dict(zip(lifetimes, offsets, strict=True)), scratch, nbytes, most)


def _owners(graph: Graph) -> dict[Tensor, Tensor]:
    """Map each tensor that lies in another's memory to that owner. `layout.py` has the rules."""
    owners = {value: state for state, value in graph.updates.items()}
    for node in graph.nodes:
        if isinstance(node.op, Concatenate):
            owners.update(dict.fromkeys(node.inputs, node.outputs[0]))
        elif isinstance(node.op, View):
            owners.update(dict.fromkeys(node.outputs, owners.get(node.inputs[0], node.inputs[0])))
        elif node.op.overwrites:
            owners.update((output, owners.get(x, x)) for output, x in node.overwritten.items())
    return owners


def _place(lengths: list[int], lifetimes: list[tuple[int, int]]) -> list[int]:
    """Place the blocks, largest first, each at the lowest offset that is free for its lifetime."""
    offsets = [0] * len(lengths)
    # Each placed block's start, end, birth and death, by start. The first and last are sentinels.
    placed = np.empty((4, len(lengths) + 2), np.int64)
    placed[:, :2] = [[0, INFINITY], [0, INFINITY], [0, 0], [INFINITY, INFINITY]]
    order = sorted(range(len(lengths)), key=lambda block: -lengths[block])
    for count, block in enumerate(order, start=2):
        (born, dies), (starts, ends, births, deaths) = lifetimes[block], placed[:, :count]
        (live,) = ((births <= dies) & (deaths >= born)).nonzero()
        gaps = np.maximum.accumulate(ends[live[:-1]])
        offsets[block] = start = int(gaps[(starts[live[1:]] - gaps >= lengths[block]).argmax()])
        at = starts.searchsorted(start, "right")
        placed[:, at + 1 : count + 1] = placed[:, at:count]
        placed[:, at] = start, start + lengths[block], born, dies
    return offsets
