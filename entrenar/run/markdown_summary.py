"""A run's summary.md: its comparison and its gates as Markdown, for a CI job's summary."""

import re
from collections.abc import Iterable, Mapping, Sequence

from engine.formats.files import write_text
from entrenar.evaluation.verdicts import INTERVAL, comparison_rows
from entrenar.gates import Gate, all_passed
from entrenar.run.folder import RunFolder
from entrenar.run.state import FinalScores, RunState
from entrenar.text import counted, figure, one_line, plain


def write_markdown_summary(
    folder: RunFolder, state: RunState, status: str, gates: Mapping[str, Gate]
) -> None:
    final = state.final or FinalScores()
    outcome = (
        f"{status.replace('_', ' ').capitalize()} after {counted(state.progress.step, 'step')}"
    )
    blocks = [
        f"## {outcome}{'' if all_passed(gates) else ', but a gate failed'}",
        markdown_table(
            ["Metric", "Baseline", "Trained", "Difference", INTERVAL, "Verdict"],
            comparison_rows(final.baseline, state.metrics(), final.differences),
        ),
        markdown_table(
            ["On the test rows", "Value"], [[k, _number(x)] for k, x in final.test.items()]
        ),
        markdown_table(
            ["Gate", "Value", "Min", "Max", "To beat", "Verdict"],
            [_gate_row(name, gate) for name, gate in gates.items()],
        ),
        "\n".join(f"- Warning: {_code(warning)}" for warning in state.warnings),
    ]
    write_text(folder.markdown_summary, "".join(f"{block}\n\n" for block in blocks if block))


def _gate_row(name: str, gate: Gate) -> list[str]:
    to_beat = ""
    if other := gate.better_than:
        margin = f", by {other.by:g}" * bool(other.by)
        to_beat = f"{_number(other.value)} of {_code(other.model)}{margin}"
    bounds = map(_number, (gate.value, gate.min, gate.max))
    return [name, *bounds, to_beat, "passed" if gate.passed else "**failed**"]


def _number(value: float | None) -> str:
    return "" if value is None else figure(value)


def markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table whose rows start with a user's name for them, or nothing without rows."""
    body = [[_code(name), *cells] for name, *cells in rows]
    lines = [headings, ["---"] * len(headings), *body] if body else []
    return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)


def _cell(text: str) -> str:
    return text.replace("|", r"\|")  # which would end the cell even within a code span


def _code(text: str) -> str:
    """Return text as a code span, in which no markup, link or mention is rendered."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " * (len(fence) > 1)
    return f"{fence}{space}{one_line(plain(text))}{space}{fence}"
