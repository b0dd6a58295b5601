"""Running a classifier, a regressor or an embedding model on texts."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from engine.backends.protocol import Backend
from engine.data.batching.packing import inference_groups
from engine.data.examples import Example
from engine.data.labels import Labels, Problem
from engine.errors import RunError
from engine.graph.dtypes import HostArray
from engine.models.language_model import LanguageModel
from engine.train.forward import ForwardPass
from engine.train.objectives.base import Objective
from engine.train.objectives.classify import Classify
from engine.train.objectives.embed import Embed
from engine.train.objectives.embedding_losses import CosineLoss

GROUP = 255  # texts that are packed at a time; they are often too short for fewer to fill a pack


def predict(
    model: LanguageModel, backend: Backend, texts: Sequence[Example]
) -> Iterator[dict[str, Any]]:
    """Yield each text's label and, from a classifier, every class's probability."""
    labels = model.config.labels
    assert labels is not None
    for outputs in _outputs(Classify(labels), model, backend, texts):  # a regressor's are the same
        yield _prediction(outputs, labels)


def embed(model: LanguageModel, backend: Backend, texts: Sequence[Example]) -> Iterator[HostArray]:
    """Yield each text's vector."""
    return _outputs(Embed(CosineLoss(), 0, 1), model, backend, texts)


def _outputs(
    objective: Objective, model: LanguageModel, backend: Backend, texts: Sequence[Example]
) -> Iterator[HostArray]:
    forward = ForwardPass.standalone(objective, model, texts, backend, GROUP)
    for group in inference_groups(texts, GROUP):
        outputs: dict[Example, HostArray] = {}
        for pack, (rows,) in forward(group):
            if not np.isfinite(rows[: pack.scored]).all():
                causes = "its weights are damaged, or overflow fp16"
                raise RunError(f"the model's output is not finite; {causes}")
            outputs |= zip(pack.examples, rows, strict=False)
        yield from map(outputs.__getitem__, group)


def _prediction(outputs: HostArray, labels: Labels) -> dict[str, Any]:
    logits = outputs.astype(np.float64)
    if labels.problem is Problem.VALUE:
        return {"label": labels.predicted(logits)}
    probabilities = dict(zip(labels.names, labels.probabilities(logits).tolist(), strict=True))
    return {"label": labels.predicted(logits), "probabilities": probabilities}
