"""Prediction with a classifier or a regressor."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from engine.backends.protocol import Backend
from engine.data.batching.packing import inference_groups
from engine.data.examples import Example
from engine.data.labels import Labels, Problem
from engine.errors import RunError
from engine.graph.dtypes import HostArray
from engine.models.decoder import LanguageModel
from engine.train.forward import ForwardPass
from engine.train.objectives.classify import Classify


def predict(
    model: LanguageModel, backend: Backend, texts: Sequence[Example]
) -> Iterator[dict[str, Any]]:
    """Yield each text's label and, from a classifier, every class's probability."""
    labels = model.config.labels
    assert labels is not None
    objective = Classify(labels)  # a regressor's outputs are the same
    forward = ForwardPass.standalone(objective, model, texts, backend)
    for group in inference_groups(texts):
        outputs: dict[Example, HostArray] = {}
        for pack, (rows,) in forward(group):
            outputs |= zip(pack.examples, rows, strict=False)
        yield from (_prediction(outputs[text], labels) for text in group)


def _prediction(outputs: HostArray, labels: Labels) -> dict[str, Any]:
    if not np.isfinite(outputs).all():
        causes = "its weights are damaged, or overflow fp16"
        raise RunError(f"the model's output is not finite; {causes}")
    logits = outputs.astype(np.float64)
    if labels.problem is Problem.VALUE:
        return {"label": labels.predicted(logits)}
    probabilities = dict(zip(labels.names, labels.probabilities(logits).tolist(), strict=True))
    return {"label": labels.predicted(logits), "probabilities": probabilities}
