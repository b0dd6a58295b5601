"""The layers whose weight has a row for each token: the embeddings and the LM head."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from engine.graph import dtypes
from engine.graph.dtypes import DType, HostArray
from engine.graph.graph import derived_input
from engine.graph.shapes import Spec, static
from engine.graph.tensor import Tensor
from engine.nn.layer import Layer, ParamSlice
from engine.ops.activations import soft_cap
from engine.ops.indexing import put_rows, take_rows
from engine.ops.linear_cross_entropy import HeadInputs, label_log_probs
from engine.ops.matmul import add_matmul
from engine.ops.selection import without_gradient_for
from engine.ops.views import concatenate, zeros

# Maps hidden states and dropout keys to extra columns for those states and for the head's weight.
HeadAdapter: TypeAlias = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]


class EmbeddingTable:
    """An embedding matrix, in which the rows of some tokens can be trained on their own."""

    def __init__(self, dtype: DType, vocab_size: int, dim: int):
        self.weight, self.dtype = Tensor((vocab_size, dim), dtype), dtype
        self.ids: Sequence[int] = ()

    def store_as(self, dtype: DType) -> None:
        """Keep a frozen table in a dtype that may be narrower than the one it is computed in."""
        self.weight = Tensor(self.weight.shape, dtype)

    def train_tokens(self, ids: Sequence[int]) -> Tensor:
        self.ids, self.index = ids, Tensor((len(ids),), dtypes.int32)
        self.rows = Tensor((len(ids), self.weight.shape[1]), self.dtype, requires_grad=True)
        return self.rows

    def __call__(self) -> Tensor:
        return put_rows(self.weight, self.index, self.rows) if self.ids else self.weight


class TableLayer(Layer):
    """The base class of layers whose weight is an EmbeddingTable."""

    table: EmbeddingTable
    adapter: Callable[..., Any] | None

    def own_slots(self) -> dict[str, ParamSlice]:
        return {"weight": ParamSlice.whole(self.table.weight)}

    def constants(self) -> dict[Tensor, HostArray]:
        return {self.table.index: np.array(self.table.ids)} if self.table.ids else {}


class Embedding(TableLayer):
    """An embedding lookup. As in PyTorch, it gives the row `padding_idx` no gradient."""

    def __init__(self, dtype: DType, vocab_size: int, dim: int, padding_idx: int | None = None):
        self.table, self.padding_idx = EmbeddingTable(dtype, vocab_size, dim), padding_idx
        self.adapter: Callable[[Tensor], Tensor] | None = None  # maps ids to their deltas

    def __call__(self, ids: Tensor) -> Tensor:
        rows = self.lookup(self.table(), ids).to(self.table.dtype)
        return rows + self.adapter(ids) if self.adapter else rows

    def lookup(self, table: Tensor, ids: Tensor) -> Tensor:
        return without_gradient_for(self.padding_idx, ids, take_rows(table, ids))


class OnDiskEmbedding(Embedding):
    """An embedding whose table, unless it is trained, is never loaded.

    The host reads each batch's rows from the checkpoint, and they are an input of the program.
    """

    read_rows: Callable[[int, int], HostArray]  # from a start to a stop; set on loading

    def __call__(self, ids: Tensor) -> Tensor:
        if self.table.weight.requires_grad:
            return super().__call__(ids)
        spec = Spec((ids.shape[0], self.table.weight.shape[1]), self.table.dtype)
        rows = derived_input(ids, self._rows_of, spec)
        return rows + self.adapter(ids) if self.adapter else rows

    def _rows_of(self, ids: HostArray) -> HostArray:
        distinct, places = np.unique(ids, return_inverse=True)
        return np.concatenate([self.read_rows(x, x + 1) for x in distinct.tolist()])[places]


class LMHead(TableLayer):
    """The projection from hidden states to logits, which may be tied to the embeddings."""

    def __init__(self, embeddings: EmbeddingTable, tied: bool, scale: float, softcap: float):
        dtype, shape = embeddings.dtype, map(static, embeddings.weight.shape)
        self.table = embeddings if tied else EmbeddingTable(dtype, *shape)
        self.tied, self.scale, self.softcap = tied, scale, softcap
        self.adapter: HeadAdapter | None = None

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits, in float32."""
        table = self.table()
        logits = zeros((hidden.shape[0], table.shape[0]), dtypes.float32)
        for x, weight in [(hidden, table), *([self.adapter(hidden, None)] if self.adapter else [])]:
            logits = add_matmul(logits, x, weight.mT)
        return soft_cap(logits * self.scale, self.softcap)

    def score(
        self, hidden: Tensor, labels: Tensor, dropout_keys: Tensor | None, temperature: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Return each label's log-probability, and the argmax token at each position."""
        hidden, table, softcap = self.inputs(hidden, dropout_keys, temperature)
        return label_log_probs(hidden, table, labels, softcap)

    def inputs(self, hidden: Tensor, dropout_keys: Tensor | None, temperature: float) -> HeadInputs:
        """Return the logits at a temperature as one product, for an op that fuses it."""
        table = self.table()
        if self.adapter:  # [x, a_out] @ [W, B]' is x W' + a_out B', so the logits are never stored
            a_out, b = self.adapter(hidden, dropout_keys)
            hidden, table = concatenate([hidden, a_out], -1), concatenate([table, b], -1)
        if temperature != self.scale:
            hidden = hidden / (temperature / self.scale)
        return HeadInputs(hidden, table, self.softcap / temperature)

    def own_slots(self) -> dict[str, ParamSlice]:
        return {} if self.tied else super().own_slots()


def table_layers(model: Layer) -> dict[str, TableLayer]:
    return {path[:-1]: x for path, x in model.modules() if isinstance(x, TableLayer)}
