"""Training an embedding model, with the loss of the whole batch however that is divided.

A batch that is one micro-batch has its loss in the graph. A larger one is embedded once without
gradients, and the loss is differentiated by those vectors. Each micro-batch then runs again, under
the same dropout, and backpropagates its own vectors' gradient. This is GradCache.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from engine.backends.protocol import round_up
from engine.data.batching.bounds import BatchBounds
from engine.data.batching.layout import padded
from engine.data.batching.packing import Pack
from engine.data.examples import Example
from engine.graph import dtypes
from engine.graph.dtypes import HostArray
from engine.graph.shapes import Spec
from engine.graph.tensor import Tensor
from engine.models.language_model import LanguageModel
from engine.ops.autograd import gradients
from engine.runtime.eager import tensor
from engine.train import retrieval
from engine.train.objectives.base import (
    INDICES,
    PER_SEQUENCE,
    Advance,
    Batch,
    InferenceContext,
    Objective,
    Requirements,
    RowResult,
    Totals,
    TrainerContext,
    column,
)
from engine.train.objectives.embedding_losses import (
    ANCHORS_AT_ONCE,
    EmbeddingLoss,
    RankingLoss,
    TextIndex,
)
from engine.train.statistics import Statistic, mean, pearson, spearman

SCALAR = Spec((), dtypes.float32)
EVAL_BATCH_SIZE = 32  # whatever the training's is, so that the losses of any two runs compare
BUCKET = 64  # texts; batches are padded to a multiple of it, so that they share a compiled program


class CachedGradient(NamedTuple):
    """A row's part of a batch's loss, and that loss's gradient by each of the row's vectors."""

    loss: float
    gradient: HostArray


class Embed(Objective):
    """A loss on the vectors of each row's texts."""

    def __init__(self, loss: EmbeddingLoss, dimensions: int, max_score: float):
        self.loss, self.dimensions = loss, dimensions
        self.max_score, self.is_online = max_score, loss.couples_rows
        cached = Spec(("rows", dimensions), dtypes.float32), SCALAR
        self.operand_specs = (*cached, PER_SEQUENCE, INDICES, *loss.own_specs)

    @property
    def metrics(self) -> tuple[str, ...]:
        """The names of its metrics besides the loss."""
        return retrieval.METRICS if isinstance(self.loss, RankingLoss) else ("spearman", "pearson")

    def outputs(
        self, model: LanguageModel, hidden: Tensor, labels: Tensor, dropout_keys: Tensor | None
    ) -> Sequence[Tensor]:
        return [model.embed(hidden)]

    def requirements(self, train: BatchBounds, val: BatchBounds | None) -> Requirements:
        return Requirements(forward=("val", "step") if self.loss.couples_rows else ("val",))

    def make_batch(self, trainer: TrainerContext, step: int, rows: Sequence[Example]) -> Batch:
        if not self.loss.couples_rows or trainer.is_one_micro_batch(rows):
            return Batch(rows)
        numbers, own = {row: number for number, row in enumerate(rows)}, dict[int, HostArray]()
        for pack, (vectors,) in trainer.step_outputs(step, rows):
            own |= zip(
                map(numbers.__getitem__, pack.examples), pack.by_example(vectors), strict=True
            )
        found = dict(chain(*trainer.group.all_gather_object(list(own.items()))))
        by_row = [found[number] for number in range(len(rows))]
        loss, gradient = self._loss_and_gradient(trainer, rows, np.concatenate(by_row))
        parts = np.split(gradient, np.cumsum(list(map(len, by_row))))
        cached = (CachedGradient(loss / len(rows), part) for part in parts)
        return Batch([replace(row, metadata=x) for row, x in zip(rows, cached, strict=False)])

    def _loss_and_gradient(
        self, trainer: TrainerContext, rows: Sequence[Example], vectors: HostArray
    ) -> tuple[float, HostArray]:
        vectors = padded(vectors, round_up(len(vectors), BUCKET))
        loss, gradient = 0.0, np.zeros_like(vectors)
        for first, *others in self.loss.operands(rows, ANCHORS_AT_ONCE):
            weights = np.full(len(first), 1 / len(rows), np.float32)
            operands = map(_in_buckets, (weights, first, *others))
            value, part = trainer.run(_differentiated, vectors, *operands, loss=self.loss)
            loss, gradient = loss + float(value), gradient + part
        return loss, gradient

    def operands(self, pack: Pack, totals: Totals) -> list[HostArray]:
        rows, size = pack.examples, pack.num_seqs
        if isinstance(rows[0].metadata, CachedGradient):
            gradient = np.concatenate([row.metadata.gradient for row in rows])
            unused = (np.zeros([size] * len(x.shape), x.dtype) for x in self.operand_specs[2:])
            share = np.array(sum(row.metadata.loss for row in rows))
            return [padded(gradient, len(pack.rows)), share, *unused]
        (operands,) = self.loss.operands(rows, len(rows))
        weights = np.full(len(rows), 1 / totals.examples)
        unused_gradient = np.zeros((len(pack.rows), self.dimensions), np.float32)
        own = (_padded_to(x, [size] * x.ndim) for x in (weights, *operands))
        return [unused_gradient, np.array(0.0), *own]

    def terms(self, outputs: Sequence[Tensor], operands: Sequence[Tensor]) -> dict[str, Tensor]:
        (vectors,), (gradient, share, weights, *others) = outputs, operands
        linear = (vectors * gradient).sum()  # which has the cached gradient, and adds no value
        direct = (self.loss(vectors, *others) * weights).sum()
        return {"loss": direct + (linear - linear.detach()) + share}

    def row_results(self, pack: Pack, outputs: Sequence[HostArray]) -> list[RowResult]:
        return [{"vectors": x} for x in pack.by_example(outputs[0])]

    def evaluate(
        self, model: InferenceContext, rows: Sequence[Example], step: int, advance: Advance
    ) -> list[RowResult]:
        """Return each row's similarity or rank, and its loss in a batch with its neighbors."""
        by_row, rows = column(super().evaluate(model, rows, step, advance), "vectors"), list(rows)
        losses: list[float] = []
        for start in range(0, len(rows), EVAL_BATCH_SIZE):
            batch = slice(start, start + EVAL_BATCH_SIZE)
            vectors = np.concatenate(by_row[batch], dtype=np.float64)
            for operands in self.loss.operands(rows[batch], ANCHORS_AT_ONCE):
                on_host = (tensor(x, device="reference") for x in (vectors, *operands))
                losses += self.loss(*on_host).numpy().tolist()
        unit = retrieval.unit_length(np.concatenate(by_row))
        if isinstance(self.loss, RankingLoss):
            results = list(map(retrieval.metrics_of_rank, retrieval.ranks(TextIndex(rows), unit)))
        else:
            scores = (self.max_score * (unit[::2] * unit[1::2]).sum(1)).tolist()
            pairs = zip(rows, scores, strict=True)
            results = [{"reference": row.metadata, "generated": x} for row, x in pairs]
        return [result | {"loss": loss} for result, loss in zip(results, losses, strict=True)]

    def statistics(self, results: Sequence[RowResult]) -> dict[str, Statistic]:
        if isinstance(self.loss, RankingLoss):
            own = {name: mean(column(results, name)) for name in self.metrics}
        else:
            columns = column(results, "reference"), column(results, "generated")
            own = {"spearman": spearman(*columns), "pearson": pearson(*columns)}
        return super().statistics(results) | own


def _differentiated(
    vectors: Tensor, weights: Tensor, *operands: Tensor, loss: EmbeddingLoss
) -> list[Tensor]:
    vectors.requires_grad = True
    total = (loss(vectors, *operands) * weights).sum()
    return [total, gradients(total)[vectors]]


def _padded_to(values: HostArray, shape: Sequence[int]) -> HostArray:
    return np.pad(values, [(0, new - old) for old, new in zip(values.shape, shape, strict=True)])


def _in_buckets(values: HostArray) -> HostArray:
    return _padded_to(values, [round_up(size, BUCKET) for size in values.shape])
