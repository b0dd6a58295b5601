"""The task of training an embedding model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from engine.data.dataset import Dataset
from engine.data.formats.row_formats import RANKED, DatasetKind
from engine.errors import InputError
from engine.events import warn
from engine.formats.sentence_transformers import Pooling, SentenceConfig
from engine.models.config import ModelConfig
from engine.train import retrieval
from engine.train.objectives.embed import Embed
from engine.train.objectives.embedding_losses import (
    ANCHORS_AT_ONCE,
    CoSentLoss,
    CosineLoss,
    EmbeddingLoss,
    RankingLoss,
)
from entrenar.recipe.sections import Count, Positive, Section, Text
from entrenar.tasks.base import Task, TaskInputs

BATCH_SIZE = 32
MOST_MICRO_TOKENS = 2048  # up to which a batch is one micro-batch, which saves a forward pass


class Prompts(Section):
    query: Text | None = None
    document: Text | None = None


class EmbedTask(Task):
    """Training the vectors of texts: on anchors and positives, or on pairs with a score."""

    name: Literal["embed"] = "embed"
    loss: Literal["auto", "ranking", "cosine", "cosent"] = "auto"
    pooling: Literal["auto"] | Pooling = "auto"
    matryoshka: Annotated[list[Count], Field(max_length=32)] = Field(default_factory=list)
    max_score: Positive = 1.0
    prompts: Prompts = Field(default_factory=Prompts)

    dataset_kind = DatasetKind.EMBEDDING
    metrics = ("eval_loss", *retrieval.METRICS, "spearman", "pearson")
    starter_keys: ClassVar[Mapping[str, tuple[object, str]]] = {
        "matryoshka": ([], "sizes that a vector may be cut to, and its own")
    }
    batch_size = BATCH_SIZE
    enough_steps = 500
    pinned_keys = ("loss",)

    def sentence_config(self, start: ModelConfig) -> SentenceConfig:
        if start.is_multimodal:
            raise InputError("a multimodal model cannot be trained to embed")
        own = start.sentence or SentenceConfig("lasttoken" if start.is_causal else "mean")
        prompts = dict(own.prompts) | {name: text for name, text in self.prompts if text}
        pooling = own.pooling if self.pooling == "auto" else self.pooling
        if pooling == "cls" and start.is_causal:
            raise InputError("with pooling: cls, a decoder would see only a text's first token")
        own = replace(own, similarity_fn_name="cosine")  # which every loss trains
        return replace(own, pooling=pooling, prompts=tuple(prompts.items()))

    def objective(self, inputs: TaskInputs) -> Embed:
        recipe, train = inputs.recipe, inputs.datasets[0]
        size = recipe.training.batch_size
        objective = self.objective_for(inputs.config, inputs.datasets)
        if self.loss == "ranking" and self.max_score != 1:
            raise InputError("task.max_score has no effect on anchors and positives")
        if self.loss != "ranking" and any(text for _, text in self.prompts):
            raise InputError("task.prompts has no effect on scored pairs, whose texts are alike")
        named = [recipe.best_metric, *(name.rpartition(".")[2] for name in recipe.gates)]
        if absent := [x for x in named if x in self.metrics[1:] and x not in objective.metrics]:
            raise InputError(f"these rows give {', '.join(objective.metrics)}, not {absent[0]}")
        has_negatives = train.examples.rows["sequences"].max() > 2
        if objective.loss.couples_rows and min(size, len(train.examples)) < 2 and not has_negatives:
            raise InputError(f"the loss {self.loss} compares a batch's rows, so it needs two")
        if self.matryoshka and objective.dimensions not in self.matryoshka:
            warn(f"task.matryoshka leaves out {objective.dimensions}, the size of a whole vector")
        lengths = train.examples.lengths
        usual = int(size * lengths.mean() + 3 * np.sqrt(size) * lengths.std())
        if objective.loss.couples_rows and usual <= MOST_MICRO_TOKENS:
            objective.micro_tokens = usual
        objective.host_bytes = _host_bytes(objective, inputs.datasets, size)
        return objective

    def objective_for(self, config: ModelConfig, datasets: Sequence[Dataset]) -> Embed:
        """Return the objective for some rows, and fill in an `auto` loss."""
        assert config.sentence is not None
        dimensions = config.sentence.dimensions(config.hidden_size)
        if too_wide := [x for x in self.matryoshka if x > dimensions]:
            raise InputError(f"task.matryoshka has {too_wide[0]}, and a vector {dimensions} values")
        return Embed(self._loss(datasets), dimensions, self.max_score)

    def _loss(self, datasets: Sequence[Dataset]) -> EmbeddingLoss:
        formats = {name for dataset in datasets for name in dataset.total("formats")}
        if len(formats) > 1:
            raise InputError(f"the rows are both {' and '.join(sorted(formats))}; choose one")
        are_ranked, sizes = formats == {RANKED.name}, tuple(dict.fromkeys(self.matryoshka))
        if self.loss == "auto":
            self.loss = "ranking" if are_ranked else "cosine"
        if are_ranked != (self.loss == "ranking"):
            raise InputError(f"the loss {self.loss} cannot train on {formats.pop()} rows")
        if are_ranked:
            return RankingLoss(sizes)
        for row in (row for dataset in datasets for row in dataset.distinct):
            if not 0 <= row.metadata <= self.max_score:
                problem = f"the label {row.metadata:g} is not from 0 to {self.max_score:g}"
                raise InputError(f"{problem}; see task.max_score", row.file, row.line)
        return CosineLoss(sizes, self.max_score) if self.loss == "cosine" else CoSentLoss(sizes)


def _host_bytes(objective: Embed, datasets: Sequence[Dataset], size: int) -> int:
    """Return the memory for the vectors and scores of a batch of `size`, and of held-out rows."""
    texts, loss = [data.examples.rows["sequences"] for data in datasets], objective.loss
    in_batch = min(size, len(texts[0])) * int(texts[0].max())
    held_out = max((int(x.sum()) for x in texts[1:]), default=0)
    scores = ANCHORS_AT_ONCE if isinstance(loss, RankingLoss) else size * loss.couples_rows
    return 32 * (in_batch + held_out) * (objective.dimensions + scores)
