"""The reference kernels of the sort by expert and of the grouped matmuls."""

from itertools import pairwise

import numpy as np

from engine.graph.dtypes import HostArray
from engine.ops.grouped_matmul import GroupedMatmul, GroupedWeightGrad
from engine.ops.routing import SortByExpert


def sort_by_expert(op: SortByExpert, mask: HostArray, *outputs: HostArray) -> None:
    tokens, cells, positions, offsets = outputs
    experts, tokens[...] = np.nonzero(mask.T)
    cells[...] = tokens * mask.shape[1] + experts
    positions[...] = np.argsort(cells)
    offsets[...] = np.searchsorted(experts, np.arange(len(offsets)))


def grouped_matmul(op: GroupedMatmul, *arrays: HostArray) -> None:
    _, x, offsets, weight, output = arrays
    matrices = weight.reshape(-1, op.rows, op.columns)
    for matrix, (start, stop) in zip(matrices, pairwise(offsets), strict=True):
        factor = (matrix if op.backward else matrix.T).astype(np.float64)
        product = x[start:stop].astype(np.float64) @ factor
        output[start:stop] = output[start:stop].astype(np.float64) + product


def grouped_weight_grad(op: GroupedWeightGrad, *arrays: HostArray) -> None:
    a, b, offsets, output = arrays
    for matrix, (start, stop) in zip(
        np.split(output, len(offsets) - 1), pairwise(offsets), strict=True
    ):
        matrix[...] = a[start:stop].T.astype(np.float64) @ b[start:stop].astype(np.float64)
