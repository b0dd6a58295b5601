"""Supervised fine-tuning: the mean negative log-probability of the trained tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine.backends.protocol import Backend
from engine.data.examples import Example
from engine.data.packing import TOKEN_SPECS, Limits, Pack, divide, limits_for, pack
from engine.graph import dtypes
from engine.graph.shapes import Spec
from engine.graph.tensor import Tensor
from engine.models.decoder import LanguageModel, Tokens
from engine.ops.head import label_log_probs
from engine.ops.indexing import take_rows

PACK_SPECS = (*TOKEN_SPECS, Spec(("rows",), dtypes.int32), Spec(("rows",), dtypes.int32))


@dataclass(frozen=True)
class Packer:
    """Packs any `group` of a data set's examples, within limits that are known beforehand."""

    backend: Backend
    micro_tokens: int
    limits: Limits

    @staticmethod
    def for_data(
        examples: Sequence[Example], group: int, micro_tokens: int, backend: Backend
    ) -> "Packer":
        lengths = sorted(map(len, examples), reverse=True)[:group]
        tokens = max(lengths[0], min(micro_tokens, sum(lengths)))
        return Packer(backend, micro_tokens, limits_for(backend, tokens, len(lengths), lengths[0]))

    def __call__(self, examples: Sequence[Example]) -> list[Pack]:
        return [pack(part, self.backend) for part in divide(examples, self.micro_tokens)]


def score_pack(
    model: LanguageModel, limits: Limits, inputs: Sequence[Tensor], dropout_keys: Tensor | None
) -> tuple[Tensor, Tensor]:
    """For each trained row of a pack: its label's log-probability, and the likeliest token."""
    ids, positions, spans, rows, labels = inputs
    hidden = model.model(Tokens(ids, positions, spans, limits.longest, dropout_keys))
    return label_log_probs(take_rows(hidden, rows), model.head, labels)
