"""The losses of embedding models, as sentence-transformers defines them.

A row is an anchor, a positive and any negatives; or two texts and a score. Its texts are
consecutive, so a loss finds them among a batch's vectors by the index of each row's first.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from engine.data.examples import Example
from engine.graph import dtypes
from engine.graph.dtypes import HostArray
from engine.graph.shapes import Spec, static
from engine.graph.tensor import Tensor
from engine.ops.activations import softplus
from engine.ops.elementwise import where
from engine.ops.indexing import take_rows
from engine.ops.norm import unit_length
from engine.ops.reduce import logsumexp
from engine.ops.views import broadcast, split
from engine.train.objectives.base import INDICES, PER_SEQUENCE

SCALE = 20.0  # of the cosines, where they are logits
MASKED = -1e4  # a logit that counts for nothing; it is finite, so that padding gives no NaN
ANCHORS_AT_ONCE = 256
MASK = Spec(("seqs", "seqs"), dtypes.float32)


class TextIndex:
    """The texts of some rows, numbered so that equal texts have equal numbers."""

    def __init__(self, rows: Sequence[Example]):
        numbers: dict[bytes, int] = {}
        texts = [row.sequences for row in rows]
        keys = (text.ids.tobytes() for own in texts for text in own)
        self.numbers = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
        self.anchors = np.cumsum([0, *map(len, texts[:-1])], dtype=np.int32)
        self.candidates = np.delete(np.arange(len(self.numbers), dtype=np.int32), self.anchors)

    def are_negatives(self, anchors: HostArray, candidates: HostArray) -> HostArray:
        """Return which texts are negatives of which anchors.

        An anchor's own text is not, and neither is the positive of any row with that anchor.
        """
        count, known = len(self.numbers), self.numbers
        positives = known[self.anchors] * count + known[self.anchors + 1]
        ours, theirs = known[anchors, None], known[candidates]
        return np.asarray((ours != theirs) & ~np.isin(ours * count + theirs, positives))


@dataclass(frozen=True)
class EmbeddingLoss(ABC):
    """A loss on the vectors of a batch's texts, which is the mean of a value for each row."""

    matryoshka: tuple[int, ...] = ()  # it is summed over the vectors' first so many dimensions

    own_specs: ClassVar[tuple[Spec, ...]]  # of `row_losses`' operands, in a micro-batch
    couples_rows: ClassVar[bool] = True  # whether a row's loss depends on the batch's other rows

    @abstractmethod
    def operands(self, rows: Sequence[Example], most: int) -> Iterator[list[HostArray]]:
        """Yield the indices of the rows' first texts and their other operands.

        They come in parts of at `most` so many rows, if the loss can be cut. Zeros pad them all.
        """

    @abstractmethod
    def row_losses(self, unit: Tensor, first: Tensor, *operands: Tensor) -> Tensor:
        """Return each row's loss, from vectors of length 1."""

    def __call__(self, vectors: Tensor, first: Tensor, *operands: Tensor) -> Tensor:
        width = static(vectors.shape[1])
        prefixes = (split(vectors, [x, width - x])[0] for x in self.matryoshka if x < width)
        is_whole_used = not self.matryoshka or width in self.matryoshka
        parts = (*prefixes, *[vectors] * is_whole_used)
        losses = [self.row_losses(unit_length(x), first, *operands) for x in parts]
        return sum(losses[1:], losses[0])


def _cosines(unit: Tensor, first: Tensor) -> Tensor:
    return (take_rows(unit, first) * take_rows(unit, first + 1)).sum(1)


class RankingLoss(EmbeddingLoss):
    """MultipleNegativesRankingLoss: each anchor picks its positive from the batch's candidates."""

    own_specs = (INDICES, MASK)

    def operands(self, rows: Sequence[Example], most: int) -> Iterator[list[HostArray]]:
        index = TextIndex(rows)
        for start in range(0, len(rows), most):
            anchors, candidates = index.anchors[start : start + most], index.candidates
            counts = index.are_negatives(anchors, candidates) | (anchors[:, None] + 1 == candidates)
            yield [anchors, candidates, counts.astype(np.float32)]

    def row_losses(self, unit: Tensor, first: Tensor, *operands: Tensor) -> Tensor:
        candidates, counts = operands
        logits = SCALE * (take_rows(unit, first) @ take_rows(unit, candidates).mT)
        return logsumexp(where(counts > 0, logits, MASKED), 1) - SCALE * _cosines(unit, first)


@dataclass(frozen=True)
class CosineLoss(EmbeddingLoss):
    """CosineSimilarityLoss: the squared error between a pair's cosine and its scaled score."""

    max_score: float = 1.0

    own_specs = (PER_SEQUENCE,)
    couples_rows = False

    def operands(self, rows: Sequence[Example], most: int) -> Iterator[list[HostArray]]:
        scores = np.array([row.metadata / self.max_score for row in rows], np.float32)
        yield [2 * np.arange(len(rows), dtype=np.int32), scores]

    def row_losses(self, unit: Tensor, first: Tensor, *operands: Tensor) -> Tensor:
        errors = _cosines(unit, first) - operands[0]
        return errors * errors


class CoSentLoss(EmbeddingLoss):
    """CoSENTLoss, on the order of the pairs' cosines. Each row has the one value of its batch."""

    own_specs = (MASK,)

    def operands(self, rows: Sequence[Example], most: int) -> Iterator[list[HostArray]]:
        scores = np.array([row.metadata for row in rows])
        is_lower = (scores[:, None] < scores).astype(np.float32)
        yield [2 * np.arange(len(rows), dtype=np.int32), is_lower]

    def row_losses(self, unit: Tensor, first: Tensor, *operands: Tensor) -> Tensor:
        logits = SCALE * _cosines(unit, first)
        excess = where(operands[0] > 0, logits[:, None] - logits, MASKED)
        return broadcast(softplus(logsumexp(logsumexp(excess, 1), 0)), logits.shape)
