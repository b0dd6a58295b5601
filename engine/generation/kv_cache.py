"""The KV cache, and the compiled forward pass that fills it for prefill and decoding."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from engine.backends.protocol import Backend, round_up
from engine.data.batching import layout
from engine.data.batching.chunks import cached_chunks
from engine.data.batching.layout import Segment, padded
from engine.graph import dtypes, tape
from engine.graph.array import Array
from engine.graph.dtypes import HostArray
from engine.graph.graph import trace
from engine.graph.shapes import Spec, fixed
from engine.graph.tensor import Tensor
from engine.models.inputs import ModelInputs
from engine.models.language_model import LanguageModel
from engine.nn.layer import Layer
from engine.ops.indexing import take_rows
from engine.passes.memory import ALIGNMENT
from engine.runtime.program import Arena, CompiledGraph, Program

MAX_NUM_SEQS = 32  # that run at once
MAX_CACHE_BYTES = 1 << 30  # fewer sequences run at once if the cache would be larger
MAX_STEP_TOKENS = 512  # a longer prompt is prefilled over several steps
STATE_DTYPE = dtypes.float32


class DecodePlan:
    """The graph and memory plan of a generation step, made without weights or device memory.

    Each running sequence has a slot: `capacity` rows of keys and values in each attention layer,
    and one row of states in each recurrent layer. The padding's keys lie after all slots.
    """

    def __init__(
        self,
        model: LanguageModel,
        backend: Backend,
        num_seqs: int,
        capacity: int,
        max_bytes: int = MAX_CACHE_BYTES,
    ):
        self.model, self.backend, self.capacity = model, backend, capacity
        mixers = [layer.mixer for layer in model.model.layers]
        slot_bytes = sum(sum(x.kv_dims) for x in mixers) * capacity * model.dtype.itemsize
        slot_bytes += sum(sum(x.state_sizes) for x in mixers) * STATE_DTYPE.itemsize
        self.slots = max(1, min(num_seqs, MAX_NUM_SEQS, max_bytes // slot_bytes))
        self.step_tokens = min(MAX_STEP_TOKENS, self.slots * capacity)
        limits = layout.limits_for(backend, self.step_tokens, self.slots, capacity)
        self._max_seqlen, keys = limits.max_seqlen, self.slots * capacity + limits.padding
        self.kv, self.states = list[Tensor](), list[Tensor]()
        self._cache: dict[Layer, list[Tensor]] = {}
        for mixer in mixers:
            self.kv += (kv := [Tensor((keys, dim), model.dtype) for dim in mixer.kv_dims])
            states = [Tensor((self.slots, size), STATE_DTYPE) for size in mixer.state_sizes]
            self.states += states
            self._cache[mixer] = kv + states
        indices = [Spec((name,), dtypes.int32) for name in ("tokens", "rows")]
        specs = [*indices, Spec(("seqs", 1), dtypes.float32), *layout.TOKEN_SPECS]
        sizes = {**limits.sizes, "rows": backend.bucket(self.slots)}
        self.compiled = CompiledGraph.of(trace(self._logits, specs), backend, sizes)
        nbytes = (round_up(x.spec.nbytes({}), ALIGNMENT) for x in self.kv + self.states)
        *self.starts, self.nbytes = accumulate(nbytes, initial=self.compiled.plan.nbytes)

    def _logits(self, *inputs: Tensor) -> list[Tensor]:
        cache_rows, rows, seq_lens, *tokens = inputs
        batch = ModelInputs.of(tokens, self._max_seqlen)
        batch = batch._replace(cache=self._cache, cache_rows=cache_rows, seq_lens=seq_lens)
        with tape.no_grad():
            return [self.model.lm_head.logits(take_rows(self.model.model(batch), rows))]


class KVCache:
    """Keys, values and recurrent states of the sequences being decoded, after the activations.

    An `arena` that is passed in is shared with other programs, which overwrite the cache.
    """

    def __init__(self, plan: DecodePlan, arena: Arena | None = None):
        self.plan, self.backend, self._is_shared = plan, plan.backend, bool(arena)
        arena = arena or Arena(self.backend)
        arena.reserve(plan.nbytes)
        self._arrays = {
            tensor: Array.dense(arena.memory, start, fixed(tensor.shape), tensor.dtype)
            for tensor, start in zip(plan.kv + plan.states, plan.starts, strict=True)
        }
        self._program = Program(plan.compiled, arena, self._arrays)

    def reclaim(self) -> None:
        """Zero a shared cache: expanded attention multiplies unused rows by 0, which keeps NaNs."""
        for array in self._arrays.values() if self._is_shared else ():
            self.backend.write(array, np.zeros(array.shape, array.dtype))

    def copy(self, target: int, source: int, tokens: int) -> None:
        """Copy a slot's first `tokens` to another. With recurrent states, it must have no more."""
        plan = self.plan
        for tensors, slot_rows, rows in ((plan.kv, plan.capacity, tokens), (plan.states, 1, 1)):
            for array in map(self._arrays.__getitem__, tensors):
                self.backend.copy(*(array.narrow(0, x * slot_rows, rows) for x in (target, source)))

    def next_logits(self, segments: Sequence[Segment]) -> HostArray:
        """Add each segment's tokens to the cache, and return the logits that follow each."""
        lengths, positions = [len(x.ids) for x in segments], [x.position for x in segments]
        slots = [x.first_key // self.plan.capacity for x in segments]
        padding_row = self.plan.slots * self.plan.capacity
        padding = layout.padding_lengths(self.backend, segments)
        chunks = cached_chunks(lengths, positions, slots)
        laid_out = layout.lay_out(segments, chunks, padding, padding_row)
        rows = padded(np.cumsum(lengths) - 1, self.backend.bucket(len(segments)))
        seq_lens = [x.position + len(x.ids) + x.to_come for x in segments]
        column = padded(seq_lens, len(laid_out.tokens[2]))[:, None]
        (logits,) = self._program(laid_out.key_rows, rows, column, *laid_out.tokens)
        return logits[: len(segments)]
