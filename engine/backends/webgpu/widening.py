"""Float32 accumulation for 16-bit outputs, in which a split launch would round its partial sums."""

from collections.abc import Iterator

from engine.backends.protocol import Call, Kernel
from engine.backends.webgpu.maps import bind_map
from engine.backends.webgpu.work import Launch
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.shapes import Scratch, Spec
from engine.graph.tensor import Node, Op
from engine.ops.elementwise import Map


def copy_launches(source: Array, target: Array) -> list[Launch]:
    return bind_map(Map.copying(Spec(target.shape, target.dtype)), Call([source], [target], []))


def with_float32_outputs(kernel: Kernel) -> Kernel:
    """Wrap `kernel` to write float32 scratch, which is then rounded once to its 16-bit outputs."""

    def scratch(node: Node) -> list[Scratch]:
        halves = [x for x in node.outputs if x.dtype in dtypes.HALVES]
        return [*(Spec(x.shape, dtypes.float32) for x in halves), *kernel.scratch(node)]

    def bind(op: Op, call: Call) -> Iterator[Launch]:
        buffers = iter(call.scratch)
        wide = [next(buffers) if x.dtype in dtypes.HALVES else x for x in call.outputs]
        pairs = [(x, y) for x, y in zip(call.outputs, wide, strict=True) if x is not y]
        for output, total in pairs if op.in_place else ():
            yield from copy_launches(output, total)
        yield from kernel.bind(op, Call(call.inputs, wide, list(buffers)))
        for output, total in pairs:
            yield from copy_launches(total, output)

    return Kernel(bind, kernel.accepts, scratch)
