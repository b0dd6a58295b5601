"""Bounds on what was measured, which decide a command's exit status."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from engine.errors import GateError
from entrenar_cli.terminal import Terminal


class Gate(NamedTuple):
    value: float
    max: float

    @property
    def passed(self) -> bool:
        return self.value <= self.max  # which NaN is not


def as_fields(gates: Mapping[str, Gate]) -> dict[str, Any]:
    return {
        name: {"value": gate.value, "min": None, "max": gate.max, "passed": gate.passed}
        for name, gate in gates.items()
    }


def conclude(
    fields: Mapping[str, Any], text: str, gates: Mapping[str, Gate], terminal: Terminal
) -> None:
    """Shows a command's result, which stands even if a gate fails."""
    fields = {**fields, "gates": as_fields(gates)}
    if all(gate.passed for gate in gates.values()):
        return terminal.result(fields, text)
    if not terminal.as_json:
        terminal.result(fields, text)
    failures = [
        f"{name} is {gate.value:.4g}, and may be at most {gate.max:g}"
        for name, gate in gates.items()
        if not gate.passed
    ]
    raise GateError(f"a gate failed: {'; '.join(failures)}", fields)
