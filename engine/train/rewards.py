"""Scoring answers with reward functions, which are called as TRL calls them."""

import inspect
import json
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from engine.backends.protocol import Backend
from engine.data.examples import Example
from engine.data.tokenization.example_tokenizer import ExampleTokenizer
from engine.errors import EntrenarError, RunError
from engine.graph.dtypes import HostArray
from engine.patterns import search
from engine.train.exact_match import extracted

MIN_STD = 1e-4  # is added to a group's, as in TRL
ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


class Answer(NamedTuple):
    """A sampled completion, with the row of its prompt."""

    row: Example
    ids: list[int]
    text: str


class RewardContext(NamedTuple):
    """The state of the run that a reward function may read, and the metrics that it logs."""

    steps: int  # that are done
    logged: dict[str, list[float]]  # by the functions themselves
    backend: Backend  # on which a reward model runs


Scoring: TypeAlias = Callable[[Sequence[Answer], RewardContext], Sequence[float]]


class Reward(NamedTuple):
    """A reward function, with its weight in the sum."""

    name: str
    weight: float
    score: Scoring


class RewardError(RunError):
    """The failure of a reward function. The trainer is still as the last step left it."""


def each(rule: Callable[[Answer], bool]) -> Scoring:
    return lambda answers, context: [float(rule(answer)) for answer in answers]


def matches_exactly(pattern: str | None, answer: Answer) -> bool:
    return extracted(answer.text, pattern) == extracted(answer.row.metadata["answer"], pattern)


def has_match(pattern: str, answer: Answer) -> bool:
    return search(pattern, answer.text.strip()) is not None


def is_json(answer: Answer) -> bool:
    """Whether it is a JSON object or array. A bare number is too easy; int refuses NaN."""
    try:
        return isinstance(json.loads(answer.text, parse_constant=int), dict | list)
    except (ValueError, RecursionError):
        return False


@cache
def _coroutine_runner() -> Callable[[Any], Any]:
    """Return a function that awaits a coroutine, on an event loop in a thread of its own.

    There is one loop, since locks and clients are bound to their first. The calling thread may be
    running a loop already, as a notebook's is.
    """
    import asyncio  # slow, and seldom needed

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return lambda coroutine: asyncio.run_coroutine_threadsafe(coroutine, loop).result()


@dataclass(frozen=True)
class UserFunction:
    """A user's reward function, called with those of TRL's keyword arguments that it takes."""

    function: Callable[..., Any]
    max_steps: int

    @property
    def fields_needed(self) -> set[str]:
        parameters = inspect.signature(self.function).parameters.values()
        named = (x for x in parameters if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL))
        return {x.name for x in named if x.default is x.empty} - {*ARGUMENTS}

    def __call__(self, answers: Sequence[Answer], context: RewardContext) -> list[float]:
        arguments = self._arguments(answers, context)
        parameters = inspect.signature(self.function).parameters
        if all(x.kind is not x.VAR_KEYWORD for x in parameters.values()):
            arguments = {name: x for name, x in arguments.items() if name in parameters}
        values = self.function(**arguments)
        if inspect.iscoroutine(values):
            values = _coroutine_runner()(values)
        rewards = as_numbers(values)
        if len(rewards) != len(answers):
            counts = f"{len(rewards)} for {len(answers)}"
            raise RunError(f"must return one reward for each answer, not {counts}")
        if any(map(math.isinf, rewards)):
            raise RunError("returned an infinite reward")
        return rewards

    def _arguments(self, answers: Sequence[Answer], context: RewardContext) -> dict[str, Any]:
        rows = [deepcopy(answer.row.metadata["columns"]) for answer in answers]
        names = dict.fromkeys([*self.fields_needed, *(name for row in rows for name in row)])
        columns = {name: [row.get(name) for row in rows] for name in names}
        prompts = columns.pop("prompt")
        return columns | {
            "prompts": prompts,
            "completions": [
                x.text if isinstance(prompt, str) else [{"role": "assistant", "content": x.text}]
                for prompt, x in zip(prompts, answers, strict=True)
            ],
            "completion_ids": [list(answer.ids) for answer in answers],
            "trainer_state": SimpleNamespace(global_step=context.steps, max_steps=self.max_steps),
            "log_metric": lambda name, value: context.logged[str(name)].append(float(value)),
            "log_extra": lambda column, values: None,  # it is for a table that only TRL keeps
        }


def as_numbers(values: Any) -> list[float]:
    """Return what a function of the user's returned as floats, with NaN for None."""
    with suppress(AttributeError, TypeError, ValueError, OverflowError):
        if not isinstance(values, Mapping | Set | bytes):
            return [math.nan if x is None else x.__float__() for x in values]
    raise RunError(f"must return a list of numbers, not {values!r:.60}")


class Rewards(NamedTuple):
    """The rewards of some answers, with their means as metrics."""

    rewards: HostArray  # each answer's weighted sum, or NaN where no function gives a reward
    scores: dict[str, float]


@dataclass
class RewardScorer:
    """The weighted sum of some reward functions, applied to token ids."""

    rewards: Sequence[Reward]
    tokenizer: ExampleTokenizer
    stop_ids: Collection[int]

    def __call__(
        self, rows: Sequence[Example], answers: Sequence[list[int]], steps: int, backend: Backend
    ) -> Rewards:
        decoded = list(map(self._answer, rows, answers))
        context = RewardContext(steps, defaultdict(list), backend)
        table = np.array([_scored(reward, decoded, context) for reward in self.rewards])
        sums = np.nansum(table.T * [reward.weight for reward in self.rewards], axis=1)
        totals = np.where(np.isnan(table).all(axis=0), np.nan, sums)
        parts = {name: np.array(values) for name, values in context.logged.items()}
        if len(self.rewards) > 1:
            parts |= {reward.name: x for reward, x in zip(self.rewards, table, strict=True)}
        scores = {f"rewards/{name}": _mean(x) for name, x in parts.items() if np.isfinite(x).any()}
        return Rewards(totals, {"reward": _mean(totals), **scores})

    def row_results(
        self, rows: Sequence[Example], answers: Sequence[list[int]], steps: int, backend: Backend
    ) -> list[dict[str, Any]]:
        """Return each row's answer and its reward, if any. Other metrics are those of all rows."""
        rewards, scores = self(rows, answers, steps, backend)
        known = [None if math.isnan(reward) else reward for reward in rewards.tolist()]
        return [
            {"reference": row.metadata["answer"], "generated": text, **scores, "reward": reward}
            for (row, _, text), reward in zip(map(self._answer, rows, answers), known, strict=True)
        ]

    def _answer(self, row: Example, ids: list[int]) -> Answer:
        text_ids = ids[:-1] if ids[-1] in self.stop_ids else ids
        return Answer(row, ids, self.tokenizer.continuation(row.ids[-1:].tolist(), text_ids))


def _scored(reward: Reward, answers: Sequence[Answer], context: RewardContext) -> Sequence[float]:
    """Return a function's rewards. If it fails, call it row by row to find the row to blame."""
    try:
        return reward.score(answers, context)
    except EntrenarError as error:
        failure = f"the reward {reward.name} {_describe(error)}"
    rows = list(dict.fromkeys(answer.row for answer in answers))
    for row in rows:
        try:
            reward.score([answer for answer in answers if answer.row is row], context)
        except EntrenarError as error:
            message = f"on this row, the reward {reward.name} {_describe(error)}"
            raise RewardError(message, row.file, row.line) from None
    lines = ", ".join(str(row.line) for row in rows)
    raise RewardError(f"on lines {lines} together, {failure}", rows[0].file)


def normalized(rewards: HostArray, group: int) -> tuple[HostArray, float]:
    """Return the advantages, which are 0 for NaN, and the groups' mean standard deviation."""
    groups = rewards.reshape(-1, group)
    groups = groups - np.fmax.reduce(groups, 1, keepdims=True)  # so that equal ones give exactly 0
    counts = (~np.isnan(groups)).sum(1, keepdims=True)
    centered = np.nan_to_num(groups - np.nansum(groups, 1, keepdims=True) / counts.clip(1))
    deviations = np.sqrt((centered**2).sum(1, keepdims=True) / (counts - 1).clip(1))
    return (centered / (deviations + MIN_STD)).ravel(), float(deviations.mean())


def _mean(values: HostArray) -> float:
    known = values[np.isfinite(values)]
    return float(known.mean()) if len(known) else 0.0


def _describe(error: EntrenarError) -> str:
    return error.message + (f" (at {error.file}:{error.line})" if error.line else "")
