"""One step of a model over a KV cache. Planning it needs no weights and no device's memory."""

from collections.abc import Sequence

import numpy as np

from engine.backends.protocol import Backend, round_up
from engine.data.layout import TOKEN_SPECS, Run, lay_out, limits_for, padded, padding_lengths
from engine.graph import dtypes, tape
from engine.graph.array import Array
from engine.graph.dtypes import HostArray
from engine.graph.graph import trace
from engine.graph.shapes import Spec, fixed
from engine.graph.tensor import Tensor
from engine.models.decoder import LanguageModel, Tokens
from engine.ops.indexing import put_rows, take_rows
from engine.passes.memory import ALIGNMENT
from engine.runtime.program import Arena, Blueprint, Program

MOST_AT_ONCE = 32  # prompts
CACHE_BYTES = 1 << 30  # fewer prompts run at once if theirs would be larger
STEP_TOKENS = 512  # a longer prompt is read over several steps


class Decoding:
    """A running sequence has a slot of `capacity` rows in the cache. Padding lies past them all."""

    def __init__(
        self,
        model: LanguageModel,
        backend: Backend,
        prompts: int,
        capacity: int,
        room: int = CACHE_BYTES,
    ):
        config = model.config
        self.model, self.backend, self.capacity = model, backend, capacity
        width = config.kv_heads * config.head_size
        slot_bytes = 2 * config.layers * capacity * width * model.dtype.itemsize
        self.slots = max(1, min(prompts, MOST_AT_ONCE, room // slot_bytes))
        self.step_tokens = min(STEP_TOKENS, self.slots * capacity)
        limits = limits_for(backend, self.step_tokens, self.slots, capacity)
        self._longest = limits.longest
        table = Spec((self.slots * capacity + limits.padding, width), model.dtype)
        self.tables = [Tensor(*table) for _ in range(2 * config.layers)]  # keys and values in turn
        self.table_bytes = round_up(table.nbytes({}), ALIGNMENT)
        specs = [*TOKEN_SPECS, Spec(("tokens",), dtypes.int32), Spec(("rows",), dtypes.int32)]
        specs.append(Spec(("spans", 1), dtypes.float32))
        sizes = {**limits.sizes, "rows": backend.bucket(self.slots)}
        self.blueprint = Blueprint.of(trace(self._logits, specs), backend, sizes)
        self.nbytes = self.blueprint.plan.nbytes + self.table_bytes * len(self.tables)

    def _logits(
        self,
        ids: Tensor,
        positions: Tensor,
        spans: Tensor,
        cache_rows: Tensor,
        rows: Tensor,
        lengths: Tensor,
    ) -> list[Tensor]:
        def recall(layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            old_keys, old_values = self.tables[2 * layer : 2 * layer + 2]
            keys, values = put_rows(old_keys, cache_rows, k), put_rows(old_values, cache_rows, v)
            old_keys.assign(keys)
            old_values.assign(values)
            return keys, values

        with tape.no_grad():
            tokens = Tokens(ids, positions, spans, self._longest, None, recall, lengths)
            return [self.model.lm_head.logits(take_rows(self.model.model(tokens), rows))]


class Cache:
    """It lies in its arena, behind the program's own values."""

    def __init__(self, decoding: Decoding, arena: Arena | None = None):
        """An `arena` that is given is shared with other programs, which overwrite the cache."""
        self.decoding, self.backend, self._is_shared = decoding, decoding.backend, bool(arena)
        arena = arena or Arena(self.backend)
        arena.reserve(decoding.nbytes)
        starts = range(decoding.blueprint.plan.nbytes, decoding.nbytes, decoding.table_bytes)
        self._tables = {
            table: Array.dense(arena.memory, start, fixed(table.shape), table.dtype)
            for table, start in zip(decoding.tables, starts, strict=True)
        }
        self._program = Program(decoding.blueprint, arena, self._tables)

    def reclaim(self) -> None:
        """Expanded attention multiplies even the unused rows, by 0, so they must be finite."""
        for table in self._tables.values() if self._is_shared else ():
            self.backend.write(table, np.zeros(table.shape, table.dtype))

    def copy(self, target: int, source: int, tokens: int) -> None:
        """The first rows of one slot to another."""
        for table in self._tables.values():
            slots = (table.narrow(0, x * self.decoding.capacity, tokens) for x in (target, source))
            self.backend.copy(*slots)

    def next_logits(self, runs: Sequence[Run]) -> HostArray:
        """Add each run's tokens to the cache. Returns the logits that follow each run."""
        ends = np.cumsum([len(run.ids) for run in runs])
        spare = self.decoding.slots * self.decoding.capacity
        layout = lay_out(runs, padding_lengths(self.backend, runs), spare)
        rows = padded(ends - 1, self.backend.bucket(len(runs)))
        lengths = [run.position + len(run.ids) + run.to_come for run in runs]
        column = padded(lengths, len(layout.tokens[2]))[:, None]
        (logits,) = self._program(*layout.tokens, layout.key_rows, rows, column)
        return logits[: len(runs)]
