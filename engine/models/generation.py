"""Generating text with a KV cache, for many prompts at once."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from engine.backends.protocol import Backend, round_up
from engine.data.packing import TOKEN_SPECS, Run, lay_out, limits_for, padded
from engine.errors import RunError
from engine.graph import dtypes, tape
from engine.graph.array import Array
from engine.graph.dtypes import HostArray
from engine.graph.graph import trace
from engine.graph.shapes import Spec
from engine.graph.tensor import Tensor
from engine.models.decoder import LanguageModel, Tokens
from engine.ops.indexing import put_rows, take_rows
from engine.passes.memory import ALIGNMENT
from engine.runtime.program import Arena, Blueprint, Program

MOST_AT_ONCE = 32  # prompts
CACHE_BYTES = 1 << 30  # fewer prompts run at once if theirs would be larger
STEP_TOKENS = 512  # a longer prompt is read over several steps


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    stop_ids: Collection[int]
    temperature: float = 0.0
    seed: int = 0


class NewToken(NamedTuple):
    prompt: int  # its number
    token: int
    stop: bool  # it ends the answer, and is no part of its text
    last: bool


@dataclass
class _Sequence:
    prompt: int
    ids: list[int]  # of which the first `cached` are in the cache
    allowance: int  # of new tokens
    random: np.random.Generator
    cached: int = 0


class Generator:
    """A running sequence has a slot of `capacity` rows in the cache. Padding lies past them all."""

    def __init__(
        self,
        model: LanguageModel,
        backend: Backend,
        prompts: int,
        capacity: int,
        idle: Arena | None = None,
    ):
        """It works within an `idle` arena, cache and all, unless that is too small."""
        config = model.config
        self.model, self.backend, self.capacity = model, backend, capacity
        width = config.kv_heads * config.head_size
        slot_bytes = 2 * config.layers * capacity * width * model.dtype.itemsize
        room = CACHE_BYTES if idle is None else idle.nbytes // 2
        self.slots = max(1, min(prompts, MOST_AT_ONCE, room // slot_bytes))
        self.step_tokens = min(STEP_TOKENS, self.slots * capacity)
        limits = limits_for(backend, self.step_tokens, self.slots, capacity)
        self.longest = limits.longest
        shape = (self.slots * capacity + limits.padding, width)
        self.cache = [[Tensor(shape, model.dtype) for _ in "kv"] for _ in range(config.layers)]
        specs = [*TOKEN_SPECS, Spec(("tokens",), dtypes.int32), Spec(("rows",), dtypes.int32)]
        specs.append(Spec(("spans", 1), dtypes.float32))
        # LongRoPE turns all of a sequence otherwise once it is longer than this.
        self.thresholds = {x.original_context for x, _ in config.blocks if x and x.long_frequencies}
        sizes = {**limits.sizes, "rows": backend.bucket(self.slots)}
        blueprint = Blueprint.of(trace(self._logits, specs), backend, sizes)
        tables = [table for layer in self.cache for table in layer]
        each = round_up(tables[0].spec.nbytes({}), ALIGNMENT)
        needed = blueprint.plan.nbytes + each * len(tables)
        arena = idle if idle and needed <= idle.nbytes else Arena(backend)
        arena.reserve(needed)
        self.program = Program(blueprint, arena)
        for number, table in enumerate(tables):
            start = blueprint.plan.nbytes + number * each
            table.data = Array.dense(arena.memory, start, shape, model.dtype)
            if arena is idle:  # expanded attention multiplies even the unused rows, by 0
                backend.write(table.data, np.zeros(shape, model.dtype))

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
            old_keys, old_values = self.cache[layer]
            keys, values = put_rows(old_keys, cache_rows, k), put_rows(old_values, cache_rows, v)
            old_keys.assign(keys)
            old_values.assign(values)
            return keys, values

        with tape.no_grad():
            tokens = Tokens(ids, positions, spans, self.longest, None, recall, lengths)
            return [self.model.lm_head.logits(take_rows(self.model.model(tokens), rows))]

    def next_logits(self, runs: Sequence[Run]) -> HostArray:
        """Add each run's tokens to the cache. Returns the logits that follow each run."""
        layout = lay_out(runs, self.backend, spare_key=self.slots * self.capacity)
        last_rows = np.cumsum([len(run.ids) for run in runs]) - 1
        rows = padded(last_rows, self.backend.bucket(len(runs)))
        lengths = [run.position + len(run.ids) + run.to_come for run in runs]
        column = padded(lengths, len(layout.tokens[2]))[:, None]
        (logits,) = self.program(*layout.tokens, layout.key_rows, rows, column)
        return logits[: len(runs)]

    def run(self, prompts: Sequence[Sequence[int]], sampling: Sampling) -> Iterator[NewToken]:
        waiting = deque(
            _Sequence(
                number,
                list(ids),
                min(sampling.max_new_tokens, self.capacity - len(ids)),
                np.random.default_rng([sampling.seed, number]),
            )
            for number, ids in enumerate(prompts)
        )
        running: dict[int, _Sequence] = {}
        while waiting or running:
            for slot in range(self.slots):
                if waiting and slot not in running:
                    running[slot] = waiting.popleft()
            runs = self._next_runs(running)
            for slot, logits in zip(runs, self.next_logits(list(runs.values())), strict=True):
                sequence = running[slot]
                if sequence.cached < len(sequence.ids):
                    continue
                token = _sample(logits, sampling.temperature, sequence.random)
                if len(sequence.ids) in self.thresholds:
                    sequence.cached = 0
                sequence.ids.append(token)
                sequence.allowance -= 1
                stop = token in sampling.stop_ids
                if last := stop or not sequence.allowance:
                    del running[slot]
                yield NewToken(sequence.prompt, token, stop, last)

    def _next_runs(self, running: dict[int, _Sequence]) -> dict[int, Run]:
        runs, room = {}, self.step_tokens
        for slot, sequence in sorted(running.items()):
            unread = sequence.ids[sequence.cached :]
            if ids := unread[:room]:
                runs[slot] = Run(ids, sequence.cached, slot * self.capacity, len(unread) - len(ids))
                sequence.cached += len(ids)
                room -= len(ids)
        return runs


def generate(
    model: LanguageModel,
    backend: Backend,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    idle: Arena | None = None,
) -> Iterator[NewToken]:
    """Tokens as they come. Every prompt must be shorter than the model's context."""
    capacity = min(max(map(len, prompts)) + sampling.max_new_tokens, model.config.context)
    return Generator(model, backend, len(prompts), capacity, idle).run(prompts, sampling)


def _sample(logits: HostArray, temperature: float, random: np.random.Generator) -> int:
    # The maximum after adding Gumbel noise is a draw from the softmax.
    scores = logits + temperature * random.gumbel(size=logits.shape) if temperature else logits
    token = int(scores.argmax())
    if not np.isfinite(scores[token]):
        raise RunError(
            "the model's output is not finite; its weights are damaged, or overflow fp16"
        )
    return token
