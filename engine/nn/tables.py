"""The layers that have a row for each token: the embeddings and the head."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from engine.graph import dtypes
from engine.graph.dtypes import DType, HostArray
from engine.graph.shapes import static
from engine.graph.tensor import Tensor
from engine.nn.component import Component, Slot
from engine.ops.activations import soft_cap
from engine.ops.head import label_log_probs
from engine.ops.indexing import put_rows, take_rows
from engine.ops.products import add_matmul
from engine.ops.selection import without_gradient_for
from engine.ops.views import concatenate, zeros

# From the rows' hidden states and dropout keys, more columns for those states and for the head.
Widening: TypeAlias = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]


class Table:
    """A matrix of which only some rows may be trained."""

    def __init__(self, dtype: DType, rows: int, width: int):
        self.weight = Tensor((rows, width), dtype)
        self.ids: Sequence[int] = ()

    def train_rows(self, ids: Sequence[int]) -> Tensor:
        self.ids, self.index = ids, Tensor((len(ids),), dtypes.int32)
        self.rows = Tensor((len(ids), self.weight.shape[1]), self.weight.dtype, requires_grad=True)
        return self.rows

    def __call__(self) -> Tensor:
        return put_rows(self.weight, self.index, self.rows) if self.ids else self.weight


class TableLayer(Component):
    table: Table

    def own_slots(self) -> dict[str, Slot]:
        return {"weight": Slot.whole(self.table.weight)}

    def constants(self) -> dict[Tensor, HostArray]:
        return {self.table.index: np.array(self.table.ids)} if self.table.ids else {}


class Embedding(TableLayer):
    def __init__(self, dtype: DType, rows: int, width: int, padding_id: int | None = None):
        self.table, self.padding_id = Table(dtype, rows, width), padding_id
        self.adapter: Callable[[Tensor], Tensor] | None = None  # what to add for some ids

    def __call__(self, ids: Tensor) -> Tensor:
        rows = self.look_up(self.table(), ids)
        return rows + self.adapter(ids) if self.adapter else rows

    def look_up(self, table: Tensor, ids: Tensor) -> Tensor:
        return without_gradient_for(self.padding_id, ids, take_rows(table, ids))


class Head(TableLayer):
    def __init__(self, embeddings: Table, tied: bool, cap: float):
        dtype, (rows, width) = embeddings.weight.dtype, map(static, embeddings.weight.shape)
        self.table, self.tied, self.cap = (
            embeddings if tied else Table(dtype, rows, width),
            tied,
            cap,
        )
        self.adapter: Widening | None = None

    def logits(self, hidden: Tensor) -> Tensor:
        """In float32."""
        table = self.table()
        logits = zeros((hidden.shape[0], table.shape[0]), dtypes.float32)
        for x, weight in [(hidden, table), *([self.adapter(hidden, None)] if self.adapter else [])]:
            logits = add_matmul(logits, x, weight.mT)
        return soft_cap(logits, self.cap)

    def score(
        self, hidden: Tensor, labels: Tensor, dropout_keys: Tensor | None, temperature: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Each label's log-probability, and the likeliest tokens."""
        table = self.table()
        if self.adapter:  # [x, low] @ [W, B]' is x W' + low B', in the one op that has no logits
            low, b = self.adapter(hidden, dropout_keys)
            hidden, table = concatenate([hidden, low], -1), concatenate([table, b], -1)
        if temperature != 1:
            hidden = hidden / temperature
        return label_log_probs(hidden, table, labels, self.cap / temperature)

    def own_slots(self) -> dict[str, Slot]:
        return {} if self.tied else super().own_slots()


def tables(model: Component) -> dict[str, TableLayer]:
    return {path[:-1]: layer for path, layer in model.modules() if isinstance(layer, TableLayer)}
