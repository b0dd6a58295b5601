"""Bounds on what was measured, which decide a command's exit status."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from engine.errors import ShortfallError
from entrenar_cli.terminal import Terminal, counted, figure

FAILED = 3  # the exit status


class Gate(NamedTuple):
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


def conclude(
    fields: Mapping[str, Any], text: str, gates: Mapping[str, Gate], terminal: Terminal
) -> None:
    """Shows a command's result, which stands even if a gate fails."""
    fields = {**fields, "gates": as_fields(gates)}
    if all_passed(gates):
        return terminal.result(fields, text)
    if not terminal.as_json:
        with suppress(BrokenPipeError):
            terminal.result(fields, text)
    failures = [f"{name} {gate.shortfall}" for name, gate in gates.items() if not gate.passed]
    raise ShortfallError(
        f"{counted(len(failures), 'gate')} failed: {'; '.join(failures)}", FAILED, fields
    )
