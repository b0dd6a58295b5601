"""Scoring answers with reward functions, which are called as TRL calls them."""

import asyncio
import inspect
import json
import math
import re
from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from engine.data.encoding import Encoder
from engine.data.examples import Example
from engine.errors import EntrenarError, RunError
from engine.graph.dtypes import HostArray
from engine.train.matching import extracted

LEAST_DEVIATION = 1e-4  # is added to a group's, as in TRL


class Answer(NamedTuple):
    row: Example
    ids: list[int]
    text: str


Scoring: TypeAlias = Callable[[Sequence[Answer], int], Sequence[float]]  # also of the steps done


class Reward(NamedTuple):
    name: str
    weight: float
    score: Scoring


class RewardError(RunError):
    """The trainer is as the step before left it."""


def each(rule: Callable[[Answer], bool]) -> Scoring:
    return lambda answers, steps: [float(rule(answer)) for answer in answers]


def matches_exactly(pattern: re.Pattern[str] | None, answer: Answer) -> bool:
    return extracted(answer.text, pattern) == extracted(answer.row.note["answer"], pattern)


def has_match(pattern: str, answer: Answer) -> bool:
    return bool(re.search(pattern, answer.text.strip()))


def is_json(answer: Answer) -> bool:
    """An object or an array, as a bare number would be too easy. int refuses NaN and Infinity."""
    try:
        return isinstance(json.loads(answer.text, parse_constant=int), dict | list)
    except (ValueError, RecursionError):
        return False


@dataclass(frozen=True)
class UsersFunction:
    """It is given, by keyword, those of TRL's arguments and of the rows' fields that it takes."""

    function: Callable[..., Any]
    most_steps: int

    def __call__(self, answers: Sequence[Answer], steps: int) -> list[float]:
        arguments = self._arguments(answers, steps)
        parameters = inspect.signature(self.function).parameters
        if all(x.kind is not x.VAR_KEYWORD for x in parameters.values()):
            arguments = {name: x for name, x in arguments.items() if name in parameters}
        result = self.function(**arguments)
        values = asyncio.run(result) if inspect.iscoroutine(result) else result
        try:
            rewards = [math.nan if x is None else x.__float__() for x in values]
        except (AttributeError, TypeError, ValueError, OverflowError):
            raise RunError(f"must return a list of numbers, not {values!r:.60}") from None
        if len(rewards) != len(answers):
            raise RunError(
                f"must return one reward for each answer, not {len(rewards)} for {len(answers)}"
            )
        if any(map(math.isinf, rewards)):
            raise RunError("returned an infinite reward")
        return rewards

    def _arguments(self, answers: Sequence[Answer], steps: int) -> dict[str, Any]:
        rows = [deepcopy(answer.row.note["columns"]) for answer in answers]
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: [row.get(name) for row in rows] for name in names}
        prompts = columns.pop("prompt")
        return columns | {
            "prompts": prompts,
            "completions": [
                x.text if isinstance(prompt, str) else [{"role": "assistant", "content": x.text}]
                for prompt, x in zip(prompts, answers, strict=True)
            ],
            "completion_ids": [list(answer.ids) for answer in answers],
            "trainer_state": SimpleNamespace(global_step=steps, max_steps=self.most_steps),
        }


@dataclass
class Judge:
    rewards: Sequence[Reward]
    encoder: Encoder
    stop_ids: Collection[int]

    def __call__(
        self, rows: Sequence[Example], answers: Sequence[list[int]], steps: int
    ) -> HostArray:
        """(answers, rewards), with NaN where a function has no opinion."""
        judged = list(map(self._answer, rows, answers))
        return np.array([self._scored(reward, judged, steps) for reward in self.rewards]).T

    def totals(self, rewards: HostArray) -> HostArray:
        """NaN where none has."""
        sums = np.nansum(rewards * [reward.weight for reward in self.rewards], axis=1)
        return np.where(np.isnan(rewards).all(axis=1), np.nan, sums)

    def scores(self, rewards: HostArray, group: int = 1) -> dict[str, float]:
        totals = self.totals(rewards)
        scores = {"reward": _mean(totals)}
        if group > 1:
            scores["reward_std"] = _mean(_centred(totals, group)[1])
        if len(self.rewards) > 1:
            pairs = zip(self.rewards, rewards.T, strict=True)
            scores |= {f"rewards/{x.name}": _mean(y) for x, y in pairs if not np.isnan(y).all()}
        return scores

    def _answer(self, row: Example, ids: list[int]) -> Answer:
        spoken = ids[:-1] if ids[-1] in self.stop_ids else ids
        return Answer(row, ids, self.encoder.continuation(row.ids[-1:].tolist(), spoken))

    def _scored(self, reward: Reward, answers: Sequence[Answer], steps: int) -> Sequence[float]:
        try:
            return reward.score(answers, steps)
        except EntrenarError as error:
            raise _blamed(reward, answers, steps, error) from None


def _blamed(
    reward: Reward, answers: Sequence[Answer], steps: int, error: EntrenarError
) -> RewardError:
    """The function is called again, on one row's answers at a time, to find the row."""
    rows = list(dict.fromkeys(answer.row for answer in answers))
    for row in rows:
        try:
            reward.score([answer for answer in answers if answer.row is row], steps)
        except EntrenarError as again:
            return RewardError(
                f"on this row, the reward {reward.name} {_told(again)}", row.file, row.line
            )
    lines = ", ".join(str(row.line) for row in rows)
    return RewardError(
        f"on lines {lines} together, the reward {reward.name} {_told(error)}", rows[0].file
    )


def advantages(totals: HostArray, group: int) -> HostArray:
    """Each reward less its group's mean, in that group's deviations. 0 for one that is NaN."""
    centred, deviations = _centred(totals, group)
    return np.asarray(centred / (deviations + LEAST_DEVIATION)).ravel()


def _centred(totals: HostArray, group: int) -> tuple[HostArray, HostArray]:
    """Counted from each group's highest, so that equal rewards give exactly 0."""
    groups = totals.reshape(-1, group)
    groups = groups - np.fmax.reduce(groups, axis=1, keepdims=True)
    counts = (~np.isnan(groups)).sum(axis=1, keepdims=True)
    centred = np.nan_to_num(groups - np.nansum(groups, 1, keepdims=True) / counts.clip(1))
    return centred, np.sqrt((centred**2).sum(1, keepdims=True) / (counts - 1).clip(1))


def _mean(values: HostArray) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else 0.0


def _told(error: EntrenarError) -> str:
    return error.message + (f" (at {error.file}:{error.line})" if error.line else "")
