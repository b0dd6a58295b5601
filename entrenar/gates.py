"""Gates: bounds on metrics, which decide whether a result passes."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from entrenar.results import Result
from entrenar.text import counted, figure

DIGITS = 12  # of a gain that count, so that 0.31 - 0.3 is a margin of 0.01


class Comparison(NamedTuple):
    """Another model's value of a metric, and the margin by which a result must be better."""

    model: str
    value: float
    by: float  # at 0, a tie fails
    lower_is_better: bool

    def shortfall(self, value: float) -> str | None:
        gain = round(self.value - value if self.lower_is_better else value - self.value, DIGITS)
        if gain >= self.by if self.by else gain > 0:
            return None
        wanted = f"better by {self.by:g} than" if self.by > 0 else "better than"
        wanted = f"within {-self.by:g} of" if self.by < 0 else wanted
        return f"is {figure(value)}, which is not {wanted} the {figure(self.value)} of {self.model}"


class Gate(NamedTuple):
    """A metric's value, and its bounds."""

    value: float
    min: float | None = None
    max: float | None = None
    better_than: Comparison | None = None

    @property
    def passed(self) -> bool:
        return self.shortfall is None

    @property
    def shortfall(self) -> str | None:
        value = self.value
        if math.isnan(value):
            return "is not a number"
        # A strict bound is the number next to the one that it leaves out.
        above, below = math.nextafter(value, math.inf), math.nextafter(value, -math.inf)
        if self.min == above or self.max == below:
            return f"is {figure(value)}, which its bound leaves out"
        if self.min is not None and value < self.min:
            return f"is {figure(value)}, {figure(self.min - value)} below its min of {self.min:g}"
        if self.max is not None and value > self.max:
            return f"is {figure(value)}, {figure(value - self.max)} above its max of {self.max:g}"
        return self.better_than.shortfall(value) if self.better_than else None

    def as_fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"value": self.value, "min": self.min, "max": self.max}
        if other := self.better_than:
            fields |= {"better_than": other.model, "reference": other.value, "by": other.by}
        return fields | {"passed": self.passed}


def as_fields(gates: Mapping[str, Gate]) -> dict[str, Any]:
    return {name: gate.as_fields() for name, gate in gates.items()}


def all_passed(gates: Mapping[str, Gate]) -> bool:
    return all(gate.passed for gate in gates.values())


def with_gates(fields: Mapping[str, Any], text: str, gates: Mapping[str, Gate]) -> Result:
    """Return a result that has these gates, and whose `failure` names those that failed."""
    failures = [f"{name} {gate.shortfall}" for name, gate in gates.items() if not gate.passed]
    failure = f"{counted(len(failures), 'gate')} failed: {'; '.join(failures)}"
    return Result({**fields, "gates": as_fields(gates)}, text, failure if failures else None)
