"""Gates: bounds on metrics, which decide whether a result passes."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from entrenar.results import Result
from entrenar.text import counted, figure


class Gate(NamedTuple):
    """A metric's value, and its bounds."""

    value: float
    min: float | None = None
    max: float | None = None

    @property
    def passed(self) -> bool:
        return self.shortfall is None

    @property
    def shortfall(self) -> str | None:
        value = self.value
        if math.isnan(value):
            return "is not a number"
        if self.min is not None and value < self.min:
            return f"is {figure(value)}, {figure(self.min - value)} below its min of {self.min:g}"
        if self.max is not None and value > self.max:
            return f"is {figure(value)}, {figure(value - self.max)} above its max of {self.max:g}"
        return None


def as_fields(gates: Mapping[str, Gate]) -> dict[str, Any]:
    return {name: {**gate._asdict(), "passed": gate.passed} for name, gate in gates.items()}


def all_passed(gates: Mapping[str, Gate]) -> bool:
    return all(gate.passed for gate in gates.values())


def with_gates(fields: Mapping[str, Any], text: str, gates: Mapping[str, Gate]) -> Result:
    """Return a result that has these gates, and whose `failure` names those that failed."""
    failures = [f"{name} {gate.shortfall}" for name, gate in gates.items() if not gate.passed]
    failure = f"{counted(len(failures), 'gate')} failed: {'; '.join(failures)}"
    return Result({**fields, "gates": as_fields(gates)}, text, failure if failures else None)
