"""Supervised fine-tuning: the mean negative log-probability of the trained tokens."""

from collections.abc import Sequence

from engine.data.packing import Limits
from engine.graph.tensor import Tensor
from engine.models.decoder import LanguageModel, Tokens
from engine.ops.indexing import take_rows


def score_pack(
    model: LanguageModel, limits: Limits, inputs: Sequence[Tensor], dropout_keys: Tensor | None
) -> tuple[Tensor, Tensor]:
    """For each trained row of a pack: its label's log-probability, and the likeliest token."""
    ids, positions, spans, rows, labels = inputs
    hidden = model.model(Tokens(ids, positions, spans, limits.longest, dropout_keys))
    if dropout_keys is not None:
        dropout_keys = take_rows(dropout_keys.reshape(ids.shape[0], 1), rows).reshape(*rows.shape)
    return model.lm_head.score(take_rows(hidden, rows), labels, dropout_keys)
