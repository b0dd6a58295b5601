"""The labels of classification and regression data: parsing, normalizing and encoding them."""

import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, Self

import numpy as np

from engine.data.formats.literals import parse_literal
from engine.data.values import DecimalComma, checked_text
from engine.errors import InputError, suggestion
from engine.graph.dtypes import HostArray

GOOD_VOTES = {"true", "1", "+1", "yes", "y", "good", "up", "thumbs up", "thumbsup", "upvote", "👍"}
GOOD_VOTES |= {"like", "liked", "positive", "desirable", "chosen", "accepted", "helpful"}
CLEARLY_BAD = {"false", "0", "-1", "bad", "down", "thumbs down", "thumbsdown", "downvote", "👎"}
CLEARLY_BAD |= {"dislike", "disliked", "undesirable", "unhelpful"}
BAD_VOTES = CLEARLY_BAD | {"no", "n", "negative", "rejected"}  # which also name classes


def vote_key(name: str) -> str:
    return spelling_key(name).replace("\ufe0f", "")  # which may follow an emoji


def read_vote(label: Any) -> bool:
    """Return whether a label says that an answer is a good one."""
    if (name := vote_key(class_name(label))) not in GOOD_VOTES | BAD_VOTES:
        shown, expected = json.dumps(label, default=str)[:40], "true or false, 1 or 0, up or down"
        raise InputError(f"label must be a vote, such as {expected}, not {shown}")
    return name in GOOD_VOTES


def read_value(label: Any, name: str = "label") -> float:
    try:
        value = float(label if isinstance(label, DecimalComma) else checked_text(label, name))
    except (InputError, ValueError):
        value = math.nan
    if not abs(value) <= float(np.finfo(np.float32).max):
        shown = json.dumps(label, default=str)[:40]
        raise InputError(f"{name} must be a finite number, not {shown}")
    return value


def read_classes(label: Any) -> str | list[str]:
    """Parse a row's label as one class or a list of classes, which a CSV cell holds as text."""
    if isinstance(label, str) and label.lstrip().startswith("["):
        label = parsed if isinstance(parsed := parse_literal(label), list) else label
    if not isinstance(label, list):
        return class_name(label)
    names = list(map(class_name, label))
    if any(re.fullmatch(r"[0-9]*\.[0-9]+(e-[0-9]+)?", name) for name in names):
        raise InputError("the label holds fractions; expected classes, or a 0 or a 1 for each")
    are_booleans = names and set(names) <= {"false", "true"}
    return [str(int(name == "true")) for name in names] if are_booleans else names


def class_name(label: Any) -> str:
    """Normalize a label that JSON and spreadsheets write differently: 1, 1.0, "1"; true, "TRUE"."""
    name = str(label) if isinstance(label, bool) else checked_text(label, "label").strip()
    if not name:
        raise InputError("the row's label is empty")
    if name.lower() in ("true", "false"):
        return name.lower()
    return re.sub(r"^(-?[0-9]+)\.0+$", r"\1", unicodedata.normalize("NFC", name))


def spelling_key(name: str) -> str:
    """Return a class name's key for matching, ignoring case, a final period and word separators."""
    return re.sub(r"(?<=[^\W\d_])[\s_-]+(?=[^\W\d_])", " ", name.casefold().removesuffix("."))


def is_number(name: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,18}", name))


def in_order(names: Collection[str]) -> tuple[str, ...]:
    return tuple(sorted(names, key=int) if all(map(is_number, names)) else sorted(names))


def flag_count(labels: Collection[str | list[str]]) -> int | None:
    """Return the most common length of the labels if they are multi-hot lists, or else None.

    They are if all are 0/1 lists of one length, or if one repeats a digit, as no class list would.
    """
    flags = [x for x in labels if isinstance(x, list) and len(x) > 1 and set(x) <= {"0", "1"}]
    lengths = Counter(map(len, flags))
    are_alike = len(flags) == len(labels) and len(lengths) == 1
    has_repeats = any(len(set(x)) < len(x) for x in flags)
    return lengths.most_common()[0][0] if are_alike or has_repeats else None


class Problem(StrEnum):
    """What a head predicts, with the values of transformers' `problem_type`."""

    ONE = "single_label_classification"
    SEVERAL = "multi_label_classification"
    VALUE = "regression"


@dataclass(frozen=True)
class Labels:
    """The problem type and the label names of a classification or regression head."""

    problem: Problem
    names: tuple[str, ...]  # one for each of the head's outputs

    @classmethod
    def numbered(cls, problem: Problem, count: int) -> Self:
        return cls(problem, tuple(map(str, range(count))))

    @classmethod
    def from_config(cls, config: Mapping[str, Any], count: int = 2) -> Self:
        """Read the labels from a model's config. Without id2label, there are `count` of them."""
        try:
            listed = config.get("id2label") or {str(i): f"LABEL_{i}" for i in range(count)}
            names = [class_name(listed[str(i)]) for i in range(len(listed))]
            default = Problem.VALUE if len(names) == 1 else Problem.ONE
            problem = Problem(config.get("problem_type") or default)
        except (LookupError, TypeError, ValueError):
            raise InputError("its id2label or problem_type cannot be read") from None
        if problem is Problem.VALUE and len(names) > 1:
            raise InputError("a regressor of several values is not supported")
        if names == [f"LABEL_{i}" for i in range(len(names))]:
            return cls.numbered(problem, len(names))
        return cls(problem, tuple(names))

    def as_config(self) -> dict[str, Any]:
        names = dict(enumerate(self.names))
        return {"problem_type": self.problem.value, "id2label": names, "label2id": self._label2id}

    @property
    def is_numbered(self) -> bool:
        return self == Labels.numbered(self.problem, len(self.names))

    def target(self, label: Any, multi_hot: bool = False) -> HostArray:
        """Return the head's target for a label: a regression value, or a 1 for each class."""
        if isinstance(label, list) and self.problem is Problem.ONE:
            raise InputError("the label is a list, which needs task.multi_label: true")
        has_a_flag_for_each = isinstance(label, list) and len(label) == len(self.names)
        if multi_hot and not (has_a_flag_for_each and {*label} <= {"0", "1"}):
            raise InputError(f"expected a 0 or a 1 for each of the {len(self.names)} labels")
        if self.problem is Problem.VALUE or multi_hot:
            return np.array(label, np.float32).reshape(len(self.names))
        target = np.zeros(len(self.names), np.float32)
        target[[self._id(x) for x in (label if isinstance(label, list) else [label])]] = 1
        return target

    def predicted(self, outputs: HostArray) -> str | list[str] | float:
        """Return the label that a head's outputs stand for, as does its `target`."""
        if self.problem is Problem.VALUE:
            return float(outputs[0])
        if self.problem is Problem.ONE:
            return self.names[outputs.argmax()]
        return [self.names[i] for i in np.flatnonzero(outputs > 0)]

    def probabilities(self, logits: HostArray) -> HostArray:
        """Return each class's probability: the softmax or, for several labels, the sigmoid."""
        is_single = self.problem is Problem.ONE
        total = np.logaddexp.reduce(logits) if is_single else np.logaddexp(logits, 0)
        probabilities: HostArray = np.exp(logits - total)
        return probabilities

    def name_of(self, label: str) -> str:
        """Return the class that a label matches despite its spelling, or else the label itself."""
        alike = self._spellings.get(spelling_key(label), [])
        return alike[0] if len(alike) == 1 else label

    def _id(self, name: str) -> int:
        """Return a class's id. An integer that is not a name is an id, unless a name is one."""
        if (name := self.name_of(name)) in self._label2id:
            return self._label2id[name]
        if is_number(name) and 0 <= int(name) < len(self.names) and not self._has_numbers:
            return int(name)
        raise InputError(f"'{name}' is not among the labels; {suggestion(name, self.names)}")

    @cached_property
    def _label2id(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.names)}

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for name in self.names:
            spellings.setdefault(spelling_key(name), []).append(name)
        return spellings

    @cached_property
    def _has_numbers(self) -> bool:
        return any(map(is_number, self.names))
