"""Keeping sums in float32. Work that is cut leaves its totals so far in its outputs."""

from collections.abc import Iterator

from engine.backends.protocol import Call, Kernel
from engine.backends.webgpu.maps import bind_map
from engine.backends.webgpu.work import Work
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.shapes import Scratch, Spec
from engine.graph.tensor import Node, Op
from engine.ops.elementwise import Map


def copying(source: Array, target: Array) -> list[Work]:
    return bind_map(Map.copying(Spec(target.shape, target.dtype)), Call([source], [target], []))


def rounding_once(kernel: Kernel) -> Kernel:
    """`kernel`, writing float32 scratch in place of its 16-bit outputs."""

    def scratch(node: Node) -> list[Scratch]:
        halves = [x for x in node.outputs if x.dtype in dtypes.HALVES]
        return [*(Spec(x.shape, dtypes.float32) for x in halves), *kernel.scratch(node)]

    def bind(op: Op, call: Call) -> Iterator[Work]:
        room = iter(call.scratch)
        wide = [next(room) if x.dtype in dtypes.HALVES else x for x in call.outputs]
        pairs = [(x, y) for x, y in zip(call.outputs, wide, strict=True) if x is not y]
        for output, total in pairs if op.in_place else ():
            yield from copying(output, total)
        yield from kernel.bind(op, Call(call.inputs, wide, list(room)))
        for output, total in pairs:
            yield from copying(total, output)

    return Kernel(bind, kernel.accepts, scratch)
