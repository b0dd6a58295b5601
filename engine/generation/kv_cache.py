"""The KV cache, and the compiled forward pass that fills it for prefill and decoding."""

from collections.abc import Sequence

import numpy as np

from engine.backends.protocol import Backend, round_up
from engine.data.batching import layout
from engine.data.batching.layout import Segment, padded
from engine.graph import dtypes, tape
from engine.graph.array import Array
from engine.graph.dtypes import HostArray
from engine.graph.graph import trace
from engine.graph.shapes import Spec, fixed
from engine.graph.tensor import Tensor
from engine.models.decoder import LanguageModel, ModelInputs
from engine.ops.indexing import put_rows, take_rows
from engine.passes.memory import ALIGNMENT
from engine.runtime.program import Arena, CompiledGraph, Program

MAX_NUM_SEQS = 32  # that run at once
MAX_CACHE_BYTES = 1 << 30  # fewer sequences run at once if the cache would be larger
MAX_STEP_TOKENS = 512  # a longer prompt is prefilled over several steps


class DecodePlan:
    """The graph and memory plan of a generation step, made without weights or device memory.

    Each running sequence has a slot of `capacity` rows in the cache. Padding lies after all slots.
    """

    def __init__(
        self,
        model: LanguageModel,
        backend: Backend,
        num_seqs: int,
        capacity: int,
        max_bytes: int = MAX_CACHE_BYTES,
    ):
        config = model.config
        self.model, self.backend, self.capacity = model, backend, capacity
        kv_dim = config.num_kv_heads * config.head_dim
        slot_bytes = 2 * config.num_layers * capacity * kv_dim * model.dtype.itemsize
        self.slots = max(1, min(num_seqs, MAX_NUM_SEQS, max_bytes // slot_bytes))
        self.step_tokens = min(MAX_STEP_TOKENS, self.slots * capacity)
        limits = layout.limits_for(backend, self.step_tokens, self.slots, capacity)
        self._max_seqlen = limits.max_seqlen
        spec = Spec((self.slots * capacity + limits.padding, kv_dim), model.dtype)
        self.k_cache = [Tensor(*spec) for _ in config.layers]
        self.v_cache = [Tensor(*spec) for _ in config.layers]
        self.tensor_bytes = round_up(spec.nbytes({}), ALIGNMENT)
        indices = [Spec((name,), dtypes.int32) for name in ("tokens", "rows")]
        specs = [*layout.TOKEN_SPECS, *indices, Spec(("seqs", 1), dtypes.float32)]
        sizes = {**limits.sizes, "rows": backend.bucket(self.slots)}
        self.compiled = CompiledGraph.of(trace(self._logits, specs), backend, sizes)
        self.nbytes = self.compiled.plan.nbytes + 2 * len(self.k_cache) * self.tensor_bytes

    def _logits(self, *inputs: Tensor) -> list[Tensor]:
        ids, positions, offsets, cache_rows, rows, seq_lens = inputs

        def update_kv(layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            k_cache, v_cache = self.k_cache[layer], self.v_cache[layer]
            keys, values = put_rows(k_cache, cache_rows, k), put_rows(v_cache, cache_rows, v)
            k_cache.assign(keys)
            v_cache.assign(values)
            return keys, values

        batch = ModelInputs(ids, positions, offsets, self._max_seqlen, None, update_kv, seq_lens)
        with tape.no_grad():
            return [self.model.lm_head.logits(take_rows(self.model.model(batch), rows))]


class KVCache:
    """Keys and values of the sequences being decoded, placed after the program's activations.

    An `arena` that is passed in is shared with other programs, which overwrite the cache.
    """

    def __init__(self, plan: DecodePlan, arena: Arena | None = None):
        self.plan, self.backend, self._is_shared = plan, plan.backend, bool(arena)
        arena = arena or Arena(self.backend)
        arena.reserve(plan.nbytes)
        starts = range(plan.compiled.plan.nbytes, plan.nbytes, plan.tensor_bytes)
        self._arrays = {
            tensor: Array.dense(arena.memory, start, fixed(tensor.shape), tensor.dtype)
            for tensor, start in zip(plan.k_cache + plan.v_cache, starts, strict=True)
        }
        self._program = Program(plan.compiled, arena, self._arrays)

    def reclaim(self) -> None:
        """Zero a shared cache: expanded attention multiplies unused rows by 0, which keeps NaNs."""
        for array in self._arrays.values() if self._is_shared else ():
            self.backend.write(array, np.zeros(array.shape, array.dtype))

    def copy(self, target: int, source: int, tokens: int) -> None:
        """Copy the keys and values of the first `tokens` from one slot to another."""
        for array in self._arrays.values():
            slots = (array.narrow(0, x * self.plan.capacity, tokens) for x in (target, source))
            self.backend.copy(*slots)

    def next_logits(self, segments: Sequence[Segment]) -> HostArray:
        """Add each segment's tokens to the cache, and return the logits that follow each."""
        ends = np.cumsum([len(x.ids) for x in segments])
        padding_row = self.plan.slots * self.plan.capacity
        padding = layout.padding_lengths(self.backend, segments)
        laid_out = layout.lay_out(segments, padding, padding_row)
        rows = padded(ends - 1, self.backend.bucket(len(segments)))
        seq_lens = [x.position + len(x.ids) + x.to_come for x in segments]
        column = padded(seq_lens, len(laid_out.tokens[2]))[:, None]
        (logits,) = self._program(*laid_out.tokens, laid_out.key_rows, rows, column)
        return logits[: len(segments)]
