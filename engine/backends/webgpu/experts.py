"""The WebGPU launches for routing tokens to experts, and for grouped matmuls."""

from typing import cast

from engine.backends import geometry
from engine.backends.protocol import Call, Kernel
from engine.backends.webgpu.operations import GEMM_LIMITS, NF4_LAYOUT, ROUNDS, THREADS
from engine.backends.webgpu.work import Grid, Launch, Operand, Shader
from engine.graph.array import Array
from engine.graph.tensor import Node, Op
from engine.ops import nf4
from engine.ops.grouped_matmul import (
    GroupedMatmul,
    GroupedMxfp4Matmul,
    GroupedNf4Matmul,
    GroupedWeightGrad,
)
from engine.ops.routing import SortByExpert, TopKMask


def _routing(stage: str, mask: Array, k: int) -> Shader:
    return Shader.of("routing", THREADS, stage=stage, experts=mask.shape[1], k=k)


def _top_k_mask(op: TopKMask, call: Call) -> list[Launch]:
    (scores,), (mask,) = call.inputs, call.outputs
    operands = {"scores": Operand(scores, "t."), "mask": Operand(mask, "t.", True)}
    return [Launch(_routing("top_k", mask, op.k), operands, Grid("t", mask.shape[1]))]


def _sort_by_expert(op: SortByExpert, call: Call) -> list[Launch]:
    (mask,), outputs, (ranks, counts) = call
    ranked = {"mask": Operand(mask, "t."), "ranks": Operand(ranks, "t.", True)}
    ranked["counts"] = Operand(counts, ".", True)
    names = ("tokens", "cells", "positions", "offsets")
    placed = {name: Operand(x, ".", True) for name, x in zip(names, outputs, strict=True)}
    return [
        Launch(_routing("rank", mask, op.k), ranked, Grid("", mask.shape[1]), limits={"t": ROUNDS}),
        Launch(_routing("place", mask, op.k), ranked | placed, Grid("t")),
    ]


def _bounds(offsets: Array) -> dict[str, Operand]:
    starts, stops = (offsets.narrow(0, first, offsets.shape[0] - 1) for first in (0, 1))
    return {"starts": Operand(starts, "g"), "stops": Operand(stops, "g")}


def _by_group(stacked: Array, groups: int) -> Array:
    (height, width), (stride, _) = stacked.shape, stacked.strides
    rows = height // groups
    return stacked._replace(shape=(groups, rows, width), strides=(rows * stride, stride, 1))


def _matmul(op: GroupedMatmul, call: Call) -> list[Launch]:
    (_, x, offsets, *stored), (output,) = call.inputs, call.outputs
    operands = _bounds(offsets) | {"a": Operand(x, "mk"), "c": Operand(output, "mn", True)}
    groups, scalars = offsets.shape[0] - 1, {}
    if isinstance(op, GroupedNf4Matmul):
        form, (codes, scale_codes, tables), size = "nf4", stored, op.rows * op.columns // 2
        operands["codes"] = Operand(codes.narrow(0, 0, groups * size).reshape((groups, size)), "g.")
        operands["scale_codes"] = Operand(scale_codes.reshape((scale_codes.size,)), ".")
        operands["tables"] = Operand(tables, ".")
        scalars = {"blocks_in_group": scale_codes.shape[1]}
    else:
        is_dense = len(stored) == 1
        form, names = ("dense", ["weight"]) if is_dense else ("mxfp4", ["codes", "scales"])
        for name, array in zip(names, stored, strict=True):
            operands[name] = Operand(_by_group(array, groups), "g..")
    shader = Shader.of("grouped_matmul", THREADS, format=form, **op.attributes, **NF4_LAYOUT)
    return [Launch(shader, operands, Grid("mn"), scalars, GEMM_LIMITS)]


def _weight_grad(op: GroupedWeightGrad, call: Call) -> list[Launch]:
    (a, b, offsets), (output,) = call.inputs, call.outputs
    operands = _bounds(offsets) | {"a": Operand(a, "km"), "b": Operand(b, "kn")}
    operands["c"] = Operand(_by_group(output, offsets.shape[0] - 1), "gmn", True)
    shader = Shader.of("grouped_weight_grad", THREADS)
    return [Launch(shader, operands, Grid("gmn"), limits=GEMM_LIMITS)]


def _has_whole_blocks(node: Node) -> bool:
    op = cast(GroupedMatmul, node.op)
    return op.rows * op.columns % nf4.BLOCK == 0


ROUTING_KERNELS: dict[type[Op], Kernel] = {
    TopKMask: Kernel(_top_k_mask),
    SortByExpert: Kernel(_sort_by_expert, scratch=geometry.sort_scratch),
}
MATMUL_KERNELS: dict[type[Op], Kernel] = {
    GroupedMatmul: Kernel(_matmul),
    GroupedNf4Matmul: Kernel(_matmul, _has_whole_blocks),
    GroupedMxfp4Matmul: Kernel(_matmul),
    GroupedWeightGrad: Kernel(_weight_grad),
}
