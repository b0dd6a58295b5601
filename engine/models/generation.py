"""Generating text for many prompts at once: which tokens each step reads, and what follows them."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from engine.backends.protocol import Backend
from engine.data.examples import common_length
from engine.data.layout import Run
from engine.errors import RunError
from engine.graph.dtypes import HostArray
from engine.models.decoder import LanguageModel
from engine.models.decoding import CACHE_BYTES, Cache, Decoding
from engine.runtime.program import Arena

LEAST_SHARED = 8  # tokens of a prompt that are worth copying from another's, or waiting for


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    stop_ids: Collection[int]
    temperature: float = 0.0
    seed: int = 0
    share_prefixes: bool = True


class NewToken(NamedTuple):
    prompt: int  # its number
    token: int
    stop: bool  # it ends the answer, and is no part of its text
    last: bool


@dataclass
class _Sequence:
    number: int
    prompt: HostArray
    ids: list[int]  # of which the first `cached` are in the cache
    allowance: int  # of new tokens
    random: np.random.Generator
    cached: int = 0


class _Scheduler:
    def __init__(self, cache: Cache, sampling: Sampling):
        self.cache, self.decoding, self.sampling = cache, cache.decoding, sampling
        self.turning_points = self.decoding.model.config.turning_points
        self.shares = sampling.share_prefixes and not any(
            point < self.decoding.capacity for point in self.turning_points
        )
        self.running: dict[int, _Sequence] = {}  # by slot
        self.holders: dict[int, _Sequence] = {}  # whose keys each slot has, finished or not

    def run(self, waiting: deque[_Sequence]) -> Iterator[NewToken]:
        running, sampling = self.running, self.sampling
        while waiting or running:
            for slot in range(self.decoding.slots):
                if waiting and slot not in running:
                    running[slot] = waiting.popleft()
            runs = self._next_runs()
            for slot, logits in zip(runs, self.cache.next_logits([*runs.values()]), strict=True):
                sequence = running[slot]
                sequence.cached += len(runs[slot].ids)
                if sequence.cached < len(sequence.ids):
                    continue
                token = _sample(logits, sampling.temperature, sequence.random)
                if len(sequence.ids) in self.turning_points:
                    sequence.cached = 0
                sequence.ids.append(token)
                sequence.allowance -= 1
                stop = token in sampling.stop_ids
                if last := stop or not sequence.allowance:
                    del running[slot]
                yield NewToken(sequence.number, token, stop, last)

    def _next_runs(self) -> dict[int, Run]:
        runs, room = {}, self.decoding.step_tokens
        for slot, sequence in sorted(self.running.items()):
            if room and (self.holders.get(slot) is sequence or self._begin(slot, sequence)):
                unread = sequence.ids[sequence.cached :]
                ids, first_key = unread[:room], slot * self.decoding.capacity
                runs[slot] = Run(ids, sequence.cached, first_key, len(unread) - len(ids))
                room -= len(ids)
        return runs

    def _begin(self, slot: int, sequence: _Sequence) -> bool:
        """From the longest prefix that is in the cache, unless a longer one is on its way."""
        holders = self.holders if self.shares else {}
        alike = {x: common_length(sequence.prompt[:-1], y.prompt) for x, y in holders.items()}
        held = {x: min(tokens, holders[x].cached) for x, tokens in alike.items()}
        source = max(held, key=lambda x: (held[x], x == slot), default=slot)
        if max(alike.values(), default=0) >= held.get(source, 0) + LEAST_SHARED:
            return False
        if held.get(source, 0) >= LEAST_SHARED:
            sequence.cached = held[source]
            if source != slot:
                self.cache.copy(slot, source, sequence.cached)
        self.holders[slot] = sequence
        return True


def generate_with(
    cache: Cache, prompts: Sequence[Sequence[int]], sampling: Sampling, skipped: int = 0
) -> Iterator[NewToken]:
    """Tokens as they come, sampled as if `skipped` prompts came first. Each must fit a slot."""
    cache.reclaim()
    waiting = deque(
        _Sequence(
            number,
            np.array(ids, np.int32),
            list(ids),
            min(sampling.max_new_tokens, cache.decoding.capacity - len(ids)),
            np.random.default_rng([sampling.seed, skipped + number]),
        )
        for number, ids in enumerate(prompts)
    )
    return _Scheduler(cache, sampling).run(waiting)


def generate(
    model: LanguageModel,
    backend: Backend,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    idle: Arena | None = None,
) -> Iterator[NewToken]:
    """It works within an `idle` arena, cache and all, unless that is too small."""
    capacity = min(max(map(len, prompts)) + sampling.max_new_tokens, model.config.context)
    room = CACHE_BYTES if idle is None else idle.nbytes // 2
    decoding = Decoding(model, backend, len(prompts), capacity, room)
    cache = Cache(decoding, idle if idle and decoding.nbytes <= idle.nbytes else None)
    return generate_with(cache, prompts, sampling)


def _sample(logits: HostArray, temperature: float, random: np.random.Generator) -> int:
    token = int(logits.argmax())
    if not np.isfinite(logits[token]):
        raise RunError(
            "the model's output is not finite; its weights are damaged, or overflow fp16"
        )
    if not temperature:
        return token
    with np.errstate(over="ignore"):
        scaled = (logits - logits[token]) / max(temperature, np.finfo(np.float32).tiny)
    masses = np.cumsum(np.exp(scaled), dtype=np.float64)
    return int(masses.searchsorted(random.random() * masses[-1], "right"))
