"""The metrics of a model's answers: built-in ones, and functions of the user's."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

from engine.data.formats.tool_calls import calls_in, split_reasoning
from engine.data.row_errors import RowErrors
from engine.errors import InputError, RunError, placed
from engine.train.exact_match import extracted
from engine.train.objectives.base import RowResult, column
from engine.train.rewards import as_numbers
from engine.train.statistics import Statistic, mean
from entrenar.evaluation.questions import AskedRow
from entrenar.metrics import TEXT_METRICS, TOOL_CALL_MATCH, canonical_json, matching_calls
from entrenar.user_code import UserModule


class MetricError(RunError):
    """The failure of a user's metric. The trainer is still as the last step left it."""


class AnswerMetric(Protocol):
    """A metric of the answers that rows' results hold, as `generated` and `reference`."""

    name: str

    def check(self, rows: Sequence[AskedRow]) -> None:
        """Refuse rows that it could not be measured on."""

    def score(self, rows: Sequence[AskedRow], results: Sequence[RowResult]) -> Statistic:
        """Add each row's value to its result, under the metric's name, and return the metric."""


def load_metrics(names: Sequence[str], extract: str | None, key: str) -> list[AnswerMetric]:
    """Return the metrics with these names, or at these file.py:function, which `key` lists."""
    open_file, metrics = cache(partial(UserModule, key=key, subject="it")), list[AnswerMetric]()
    for path, _, name in (x.rpartition(":") for x in names):
        if path:
            metrics.append(UserMetric(name, open_file(Path(path)), extract))
        else:
            metrics.append(TextMetric(name, extract) if name in TEXT_METRICS else ToolCallMatch())
    return metrics


@dataclass
class TextMetric:
    """The mean of a built-in comparison of each row's last answer with its reference."""

    name: str
    extract: str | None

    def check(self, rows: Sequence[AskedRow]) -> None:
        _require_references(rows, self.name, self.extract)

    def score(self, rows: Sequence[AskedRow], results: Sequence[RowResult]) -> Statistic:
        for result in results:
            ours, theirs = (extracted(result[x], self.extract) for x in ("generated", "reference"))
            result[self.name] = 0.0 if ours is None else TEXT_METRICS[self.name](ours, theirs or "")
        return mean(column(results, self.name))


@dataclass
class ToolCallMatch:
    """The share of tool calls that are right, where a missing or an extra one is wrong."""

    name: str = TOOL_CALL_MATCH

    def check(self, rows: Sequence[AskedRow]) -> None:
        turns = [(turn, row.record.place) for row in rows for turn in row.turns if turn.calls]
        if not turns:
            raise InputError(f"{self.name} needs rows with tool calls, and these have none")
        for turn, (file, line, _) in turns:
            if len(calls_in(turn.question.answer or "")) != len(turn.calls):
                problem = f"{self.name} cannot read this row's calls as the template writes them"
                raise InputError(f"{problem}; chatml's can be read", file, line)

    def score(self, rows: Sequence[AskedRow], results: Sequence[RowResult]) -> Statistic:
        weights = []
        for row, result in zip(rows, results, strict=True):
            answers = [*result.get("earlier_turns", ()), result["generated"]]
            made = list(map(calls_in, answers, (turn.question.tools for turn in row.turns)))
            expected = [turn.calls for turn in row.turns]
            weights.append(calls := sum(max(map(len, x)) for x in zip(made, expected, strict=True)))
            result["tool_calls"] = [call for turn in made for call in turn]
            result["reference_tool_calls"] = [call for turn in expected for call in turn]
            result[self.name] = sum(map(matching_calls, made, expected)) / calls if calls else None
        return mean([x or 0.0 for x in column(results, self.name)], weights)


class UserMetric:
    """The mean of a user's `f(predictions, references, **columns)`, which scores each row."""

    def __init__(self, name: str, file: UserModule, extract: str | None):
        self.name, self.file, self._module, self._extract = name, file.path, file, extract
        self._function: Callable[..., Any] = file.function(name)
        self._signature = inspect.signature(self._function)

    def check(self, rows: Sequence[AskedRow]) -> None:
        try:
            self._signature.bind([], [], **self._columns(rows))
        except TypeError as error:
            fields = ", ".join(dict.fromkeys(name for row in rows for name in row.record.fields))
            call = f"it is called with predictions, references and any of the fields {fields}"
            raise InputError(f"{self.name}: {error}; {call}", self.file) from None
        if self._extract:
            _require_references(rows, self.name, self._extract)

    def score(self, rows: Sequence[AskedRow], results: Sequence[RowResult]) -> Statistic:
        sides = [list(map(self._compared, column(results, x))) for x in ("generated", "reference")]
        try:
            with self._module.running():
                values = as_numbers(self._function(*sides, **self._columns(rows)))
            if len(values) != len(rows) or not all(map(math.isfinite, values)):
                raise RunError(f"must return a finite number for each of the {len(rows):,} rows")
        except (InputError, RunError) as error:
            message = f"the metric {self.name} {error.message}"
            raise MetricError(message, self.file, error.line) from None
        for result, value in zip(results, values, strict=True):
            result[self.name] = value
        return mean(values)

    def _compared(self, answer: Any) -> Any:
        """Return a stripped text, or the part of it that `extract` finds, or a head's label."""
        if isinstance(answer, str):
            return extracted(answer, self._extract) or ""
        return deepcopy(answer)

    def _columns(self, rows: Sequence[AskedRow]) -> Mapping[str, list[Any]]:
        """Return those of the rows' fields that the function takes."""
        parameters = list(self._signature.parameters.values())
        taken = {x.name for x in parameters[2:]}
        takes_all = any(x.kind is x.VAR_KEYWORD for x in parameters)
        names = {name for row in rows for name in row.record.fields}
        names = names - {x.name for x in parameters[:2]} if takes_all else names & taken
        return {x: deepcopy([row.record.fields.get(x) for row in rows]) for x in sorted(names)}


def _require_references(rows: Sequence[AskedRow], metric: str, extract: str | None) -> None:
    errors = RowErrors()
    for row in rows:
        with placed(row.record.place.file):  # so that a slow pattern is not tried on every row
            compared = extracted(row.reference or "", extract)
        if row.reference is None:
            problem = f"{metric} needs answers, and this row has none"
        elif compared is None:
            problem = f"the pattern {extract} finds nothing in this row's answer"
        elif metric == "json_match" and canonical_json(split_reasoning(compared)[1]) is None:
            problem = "json_match needs answers in JSON, and this row's is not"
        else:
            continue
        errors.add(InputError(problem), row.record.place)
    errors.raise_any()
