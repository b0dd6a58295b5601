"""Launches of the CPU's kernels for the causal convolution and the gated delta rule."""

from typing import cast

from engine.backends.cpu import gemm
from engine.backends.cpu.gemm_variants import Variant
from engine.backends.cpu.native import KernelModule, Launch
from engine.backends.protocol import Call, round_up
from engine.graph import dtypes
from engine.graph.shapes import Spec
from engine.graph.tensor import Node
from engine.host.resources import worker_count
from engine.ops.causal_conv import CausalConv, CausalConvOp
from engine.ops.delta_rule import DeltaRule, DeltaRuleBackward, DeltaRuleOp
from engine.ops.recurrence import CHUNK_SIZE

conv_kernels, delta_kernels = KernelModule("causal_conv"), KernelModule("delta_rule")

CHANNELS = 512  # in a work item of the convolution
TEMPORARIES = 11  # matrices of a chunk's height that the delta rule needs at once


def causal_conv(op: CausalConvOp, call: Call) -> list[Launch]:
    (_, chunks, _, x), (_, output) = call.inputs, call.outputs
    kernel = conv_kernels.forward if isinstance(op, CausalConv) else conv_kernels.backward
    return [kernel.launch(chunks.shape[0] * -(-x.shape[1] // CHANNELS), 1, *call.inputs, output)]


def delta_rule_scratch(node: Node) -> list[Spec]:
    """Return each worker's temporaries and, for the backward op, its states of one head."""
    op, workers = cast(DeltaRuleOp, node.op), worker_count()
    # Not a power of two, at which rows would share sets of the cache.
    stride = round_up(max(op.key_dim, op.value_dim, CHUNK_SIZE), 32) + 16
    temporaries = Spec((workers * TEMPORARIES * CHUNK_SIZE, stride), dtypes.float32)
    states = Spec((node.inputs[0].shape[0], workers * op.key_dim * op.value_dim), dtypes.float32)
    return [temporaries] if isinstance(op, DeltaRule) else [temporaries, states]


def delta_rule(op: DeltaRuleOp, call: Call) -> list[Launch]:
    is_backward = isinstance(op, DeltaRuleBackward)
    kernel = delta_kernels.backward if is_backward else delta_kernels.forward
    variants = Variant(), Variant(b_transposed=True), Variant(a_transposed=True)
    arrays = (*call.inputs, *call.outputs[1:], *call.scratch)
    items = call.inputs[1].shape[0] * op.num_key_heads
    return [kernel.launch(items, 1, *map(gemm.function_address, variants), *arrays, op.key_dim)]
