"""Launches of the plain CUDA kernels for routing tokens to experts, and for grouped matmuls."""

from engine.backends import geometry
from engine.backends.cuda import launches
from engine.backends.cuda.launches import Argument, KernelLaunch, Launch
from engine.backends.protocol import Call, Kernel
from engine.graph.dtypes import DType
from engine.graph.tensor import Op, op_name
from engine.ops.grouped_matmul import (
    GroupedMatmul,
    GroupedMxfp4Matmul,
    GroupedNf4Matmul,
    GroupedWeightGrad,
)
from engine.ops.routing import SortByExpert, TopKMask

THREADS, TILE = 128, 16


def _routing_launch(name: str, threads: int, *values: Argument) -> Launch:
    source = launches.kernel_source("routing.cu")
    return KernelLaunch.of(source, name, -(-threads // THREADS), THREADS, *values)


def _top_k_mask(op: TopKMask, call: Call) -> list[Launch]:
    (scores,), (mask,) = call.inputs, call.outputs
    return [_routing_launch("top_k_mask", scores.size, scores, mask, op.k)]


def _sort_by_expert(op: SortByExpert, call: Call) -> list[Launch]:
    (tokens, experts), ranked = call.inputs[0].shape, (*call.inputs, *call.scratch)
    return [
        _routing_launch("rank_tokens", experts, *ranked),
        _routing_launch("place_tokens", tokens, *ranked, *call.outputs, op.k),
    ]


def _tiles(length: int) -> int:
    return -(-length // TILE)


def _tiled_launch(op: Op, dtype: DType, tiles: int, *values: Argument) -> Launch:
    source = launches.kernel_source("grouped_matmul.cu", dtype=dtype)
    return KernelLaunch.of(source, op_name(type(op)), tiles, TILE * TILE, *values)


def _matmul(op: GroupedMatmul, call: Call) -> list[Launch]:
    (_, x, offsets, *stored), (output,) = call.inputs, call.outputs
    (rows, columns), groups = output.shape, offsets.shape[0] - 1
    tiles = min(rows // TILE + groups, rows) * _tiles(columns)
    return [_tiled_launch(op, x.dtype, tiles, x, offsets, output, op.backward, *stored)]


def _weight_grad(op: GroupedWeightGrad, call: Call) -> list[Launch]:
    (a, b, offsets), (output,) = call.inputs, call.outputs
    tiles = (offsets.shape[0] - 1) * _tiles(a.shape[1]) * _tiles(b.shape[1])
    return [_tiled_launch(op, a.dtype, tiles, a, b, offsets, output)]


KERNELS: dict[type[Op], Kernel] = {
    TopKMask: Kernel(_top_k_mask, launches.is_float),
    SortByExpert: Kernel(_sort_by_expert, launches.is_float, geometry.sort_scratch),
    GroupedMatmul: Kernel(_matmul, launches.is_float),
    GroupedNf4Matmul: Kernel(_matmul, launches.is_float),
    GroupedMxfp4Matmul: Kernel(_matmul, launches.is_float),
    GroupedWeightGrad: Kernel(_weight_grad, launches.is_float),
}
