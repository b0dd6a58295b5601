"""What a model and its layers are given for a forward pass."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, Self

from engine.graph.tensor import Tensor
from engine.models.config import AttentionConfig, RopeConfig
from engine.nn.layer import Layer


class RouterOutput(NamedTuple):
    """What the router of one layer made of the tokens. Both are (tokens, experts)."""

    probabilities: Tensor
    mask: Tensor  # 1 for the experts that were chosen


class ModelInputs(NamedTuple):
    """The inputs of a forward pass: sequences packed end to end, and where each one lies."""

    ids: Tensor
    positions: Tensor
    seq_offsets: Tensor  # see `engine.ops.attention`
    chunks: Tensor  # see `engine.ops.recurrence`
    max_seqlen: int
    key_rows: Tensor | None = None  # with shared prefixes: the tokens that each sequence attends to
    dropout_keys: Tensor | None = None  # a random key for each token, when training
    token_types: Tensor | None = None  # 1 in the second text of a pair; by default all 0
    router_outputs: list[RouterOutput] | None = None  # to which each mixture of experts appends
    # When decoding:
    cache: Mapping[Layer, Sequence[Tensor]] = MappingProxyType({})  # as each token mixer asks
    cache_rows: Tensor | None = None  # where each token's key and value belong
    seq_lens: Tensor | None = None  # (sequences, 1): their full lengths, in chunked prefill

    @classmethod
    def of(cls, tokens: Sequence[Tensor], max_seqlen: int) -> Self:
        """Return the inputs for the tensors of `Pack.tokens`."""
        ids, positions, seq_offsets, chunks, *key_rows = tokens
        return cls(ids, positions, seq_offsets, chunks, max_seqlen, next(iter(key_rows), None))


class Context(NamedTuple):
    """A forward pass's inputs, with what is computed once for several of its layers."""

    inputs: ModelInputs
    cos_sin: Mapping[RopeConfig, tuple[Tensor, Tensor]]
    kv: dict[AttentionConfig, tuple[Tensor, Tensor]]  # of the latest layer with these settings
