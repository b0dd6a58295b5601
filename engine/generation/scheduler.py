"""Continuous batching for generation, with chunked prefill and prefix caching."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from engine.backends.protocol import Backend
from engine.data.batching.layout import Segment
from engine.data.examples import common_length
from engine.generation.kv_cache import MAX_CACHE_BYTES, DecodePlan, KVCache
from engine.generation.sampling import SamplingParams, sample_token
from engine.graph.dtypes import HostArray
from engine.models.language_model import LanguageModel
from engine.runtime.program import Arena

MIN_SHARED_PREFIX = 8  # tokens; a shorter prefix is not worth copying, or waiting for
SESSION_TOKENS = 2048  # that a session's cache holds at first


class NewToken(NamedTuple):
    """A generated token, and the prompt that it continues."""

    prompt: int  # its index among the prompts
    token: int
    stop: bool  # a stop token, which is not part of the completion's text
    last: bool


@dataclass
class _Sequence:
    index: int
    prompt: HostArray
    ids: list[int]  # of which the first `cached` are in the cache
    tokens_left: int
    rng: np.random.Generator
    cached: int = 0


class _Scheduler:
    def __init__(self, cache: KVCache, params: SamplingParams):
        self.cache, self.plan, self.params = cache, cache.plan, params
        self.thresholds = self.plan.model.config.longrope_thresholds
        switches_rope = any(x < self.plan.capacity for x in self.thresholds)
        self.share_prefixes = params.share_prefixes and not switches_rope
        self.slots = list(range(self.plan.slots))  # that sequences may run in
        self.running: dict[int, _Sequence] = {}  # by slot
        self.owners: dict[int, _Sequence] = {}  # whose keys each slot holds, finished or not

    def run(self, waiting: deque[_Sequence]) -> Iterator[NewToken]:
        running, params = self.running, self.params
        if waiting and self.share_prefixes and self.plan.states:
            self._keep_common_prefix(waiting)
        while waiting or running:
            for slot in self.slots:
                if waiting and slot not in running:
                    running[slot] = waiting.popleft()
            segments = self._schedule()
            all_logits = self.cache.next_logits([*segments.values()])
            for slot, logits in zip(segments, all_logits, strict=True):
                seq = running[slot]
                seq.cached += len(segments[slot].ids)
                if seq.cached < len(seq.ids):
                    continue
                token = sample_token(logits, seq.ids, params, seq.rng)
                if len(seq.ids) in self.thresholds:
                    seq.cached = 0  # the frequencies change, so prefill again
                seq.ids.append(token)
                seq.tokens_left -= 1
                stop = token in params.stop_ids
                if last := stop or not seq.tokens_left:
                    del running[slot]
                yield NewToken(seq.index, token, stop, last)

    def _keep_common_prefix(self, waiting: Sequence[_Sequence]) -> None:
        """Give up a slot to the prefix of all the prompts, whose state would otherwise be gone."""
        first, capacity, step = waiting[0], self.plan.capacity, self.plan.step_tokens
        length = min(common_length(first.prompt, x.prompt[:-1]) for x in waiting)
        if length >= MIN_SHARED_PREFIX and 1 < len(self.slots) < len(waiting):
            prefix, slot = first.prompt[:length], self.slots.pop()
            for start in range(0, length, step):
                self.cache.next_logits([Segment(prefix[start:][:step], start, slot * capacity)])
            self.owners[slot] = replace(first, prompt=prefix, cached=length)

    def _schedule(self) -> dict[int, Segment]:
        started, blocked = dict[int, _Sequence](), list[_Sequence]()
        for slot, seq in sorted(self.running.items()):
            if self.owners.get(slot) is seq or self._try_start(slot, seq):
                started[slot] = seq
            else:
                blocked.append(seq)
        segments, budget = {}, self.plan.step_tokens
        for slot, seq in started.items():
            if ids := seq.ids[seq.cached : self._next_fork(seq, blocked)][:budget]:
                to_come = len(seq.ids) - seq.cached - len(ids)
                segments[slot] = Segment(ids, seq.cached, slot * self.plan.capacity, to_come)
                budget -= len(ids)
        return segments

    def _next_fork(self, seq: _Sequence, blocked: Sequence[_Sequence]) -> int | None:
        """Return where a prefill must pause, so that others can copy its recurrent states."""
        forks = (common_length(x.prompt[:-1], seq.prompt) for x in blocked if self.plan.states)
        return min((fork for fork in forks if fork > seq.cached), default=None)

    def _try_start(self, slot: int, seq: _Sequence) -> bool:
        """Start a sequence from its longest cached prefix, unless a longer one is in prefill."""
        cached, coming = dict[int, int](), 0
        for other, owner in self.owners.items() if self.share_prefixes else ():
            common = common_length(seq.prompt[:-1], owner.prompt)
            if owner.cached <= common or not self.plan.states:  # a state cannot be cut back
                cached[other] = min(common, owner.cached)
            if owner.cached < common and self.running.get(other) is owner:
                coming = max(coming, common)
        source = max(cached, key=lambda x: (cached[x], x == slot), default=slot)
        if coming >= cached.get(source, 0) + MIN_SHARED_PREFIX:
            return False
        if cached.get(source, 0) >= MIN_SHARED_PREFIX:
            seq.cached = cached[source]
            if source != slot:
                self.cache.copy(slot, source, seq.cached)
        self.owners[slot] = seq
        return True


def generate_with(
    cache: KVCache, prompts: Sequence[Sequence[int]], params: SamplingParams, first_index: int = 0
) -> Iterator[NewToken]:
    """Yield new tokens. Prompt i must fit a cache slot, and is seeded by `first_index` + i."""
    cache.reclaim()
    waiting = (_new_sequence(i, x, cache, params, first_index + i) for i, x in enumerate(prompts))
    return _Scheduler(cache, params).run(deque(waiting))


def _new_sequence(
    index: int, ids: Sequence[int], cache: KVCache, params: SamplingParams, stream: int
) -> _Sequence:
    tokens_left = min(params.max_new_tokens, cache.plan.capacity - len(ids))
    rng = np.random.default_rng([params.seed, stream])
    return _Sequence(index, np.array(ids, np.int32), list(ids), tokens_left, rng)


def generate(
    model: LanguageModel,
    backend: Backend,
    prompts: Sequence[Sequence[int]],
    params: SamplingParams,
    arena: Arena | None = None,
) -> Iterator[NewToken]:
    """Yield new tokens, with the cache and activations in an idle `arena` if they fit there."""
    max_length = max(map(len, prompts)) + params.max_new_tokens
    capacity = min(max_length, model.config.max_position_embeddings)
    max_bytes = MAX_CACHE_BYTES if arena is None else arena.nbytes // 2
    plan = DecodePlan(model, backend, len(prompts), capacity, max_bytes)
    cache = KVCache(plan, arena if arena and plan.nbytes <= arena.nbytes else None)
    return generate_with(cache, prompts, params)


class Session:
    """A conversation's KV cache, from which each turn reuses all that it shares with the last.

    A cache that is outgrown is replaced by one of twice the size, and filled again. So is one with
    recurrent states, if the chat template rewrites an earlier turn.
    """

    def __init__(self, model: LanguageModel, backend: Backend):
        self.model, self.backend, self._turns = model, backend, 0
        self._cache: KVCache | None = None
        self._latest: _Sequence | None = None

    def generate(self, prompt: Sequence[int], params: SamplingParams) -> Iterator[NewToken]:
        """Yield the new tokens after a prompt, which is the whole conversation so far."""
        context = self.model.config.max_position_embeddings
        needed = min(len(prompt) + params.max_new_tokens, context)
        if self._cache is None or self._cache.plan.capacity < needed:
            capacity = min(max(2 * needed, SESSION_TOKENS), context)
            self._cache = self._latest = None  # its memory is freed first
            self._cache = KVCache(DecodePlan(self.model, self.backend, 1, capacity))
        scheduler = _Scheduler(self._cache, params)
        if earlier := self._latest:
            scheduler.owners[0] = replace(earlier, prompt=np.array(earlier.ids, np.int32))
        self._latest = _new_sequence(0, prompt, self._cache, params, self._turns)
        self._turns += 1
        return scheduler.run(deque([self._latest]))
