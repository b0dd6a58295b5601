"""The pass that lets the kernel of a packed or int8 weight add LoRA's matmul to each of its tiles.

Unfused, the adapter writes the whole output, and the frozen weight's matmul reads it again.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from engine.graph import tape
from engine.graph.graph import Graph, InPlaceRewriter
from engine.graph.shapes import static
from engine.graph.tensor import Node, Tensor
from engine.ops.frozen_linear import MAX_LORA_RANK, FrozenLinearWithLora
from engine.ops.int8 import Int8Linear
from engine.ops.matmul import AddMatmul, Matmul
from engine.ops.packed import PackedLinear
from engine.passes.fused_lora import BACKWARD, FORWARD, column_parts
from engine.passes.simplify import uniform_value


class _Match(NamedTuple):
    """A frozen linear op, and the operands of the LoRA matmul that is added to each matrix's."""

    op: PackedLinear | Int8Linear
    x: Tensor
    stored: Sequence[Tensor]
    adapters: Mapping[int, Sequence[Tensor]]


def fuse_lora_into_tiles(graph: Graph) -> Graph:
    new, readers = InPlaceRewriter(graph), graph.readers()
    for node in graph.nodes:
        found = node.op.in_place and (_match_accumulator(node) or _match_backward(node, readers))
        if not found or any(static(x.shape[1]) > MAX_LORA_RANK for x, _ in found.adapters.values()):
            new.keep(node)
            continue
        tape.scope.set(node.scope)
        inputs = [found.x, *chain(*found.adapters.values()), *found.stored]
        op = FrozenLinearWithLora(found.op, tuple(found.adapters))
        new.replace(node.outputs, op(*(new[x] for x in inputs)))
    return new.finish()


def _match_accumulator(node: Node) -> _Match | None:
    """Match a frozen linear op that adds to zeros, or in the forward pass to each (x A') B'."""
    if not isinstance(op := node.op, PackedLinear | Int8Linear):
        return None
    acc, x, *stored = node.inputs
    parts = column_parts(acc)
    adapted = {i: part.producer for i, part in enumerate(parts) if uniform_value(part) != 0}
    adapters = {i: x.inputs for i, x in adapted.items() if x and x.op == Matmul(transposed=FORWARD)}
    fits = not op.backward and tuple(part.shape[1] for part in parts) == op.rows
    if adapted and not (fits and len(adapters) == len(adapted)):
        return None
    return _Match(op, x, stored, adapters)


def _match_backward(node: Node, readers: Mapping[Tensor, Sequence[Node | None]]) -> _Match | None:
    """Match (dy B) A, added to dy W."""
    if node.op != AddMatmul(transposed=BACKWARD):
        return None
    acc, *adapter = node.inputs
    found = acc.producer and len(readers[acc]) == 1 and _match_accumulator(acc.producer)
    if not found or not found.op.backward or acc.dtype != adapter[0].dtype:
        return None
    return found._replace(adapters={0: adapter})
