"""Retrieval metrics, in which each anchor searches the positives and negatives of all rows."""

import math
from collections.abc import Iterator

import numpy as np

from engine.graph.dtypes import HostArray
from engine.train.objectives.base import RowResult
from engine.train.objectives.embedding_losses import ANCHORS_AT_ONCE, TextIndex

METRICS = ("recall_at_1", "mrr", "ndcg_at_10")


def unit_length(vectors: HostArray) -> HostArray:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12))


def ranks(index: TextIndex, unit: HostArray) -> Iterator[int]:
    """Yield the rank of each row's positive among the distinct texts that are its negatives.

    It comes after those that it ties with, or a model whose vectors are all alike would be perfect.
    """
    corpus = index.candidates[np.unique(index.numbers[index.candidates], return_index=True)[1]]
    documents, places = unit[corpus], np.searchsorted(index.numbers[corpus], index.numbers)
    for start in range(0, len(index.anchors), ANCHORS_AT_ONCE):
        anchors = index.anchors[start : start + ANCHORS_AT_ONCE]
        scores = unit[anchors] @ documents.T
        own = np.take_along_axis(scores, places[anchors + 1, None], 1)
        yield from (1 + (~(scores < own) & index.are_negatives(anchors, corpus)).sum(1)).tolist()


def metrics_of_rank(rank: int) -> RowResult:
    values = float(rank == 1), 1 / rank, (rank <= 10) / math.log2(1 + rank)
    return {"rank": rank, **dict(zip(METRICS, values, strict=True))}
