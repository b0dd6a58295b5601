"""A run's report.html: one self-contained page without scripts."""

import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from entrenar.evaluation.verdicts import comparison_rows
from entrenar.gates import Gate
from entrenar.pages import charts, write_page
from entrenar.recipe import yaml_text
from entrenar.run.folder import RunFolder
from entrenar.run.state import FinalScores, RunState
from entrenar.text import figure

CHARTS = {
    "Loss": {"training": "loss", "validation": "eval_loss"},
    "Reward": {"training": "reward", "validation": "eval_reward"},
    "Reward accuracy": {"training": "reward_accuracy", "validation": "eval_reward_accuracy"},
    "Reward margin": {"training": "reward_margin", "validation": "eval_reward_margin"},
    "KL divergence from the start": {"": "kl"},
    "Tokens in an answer": {"": "answer_tokens"},
    "Validation accuracy and macro F1": {"accuracy": "accuracy", "macro F1": "macro_f1"},
    "Mean absolute error": {"validation": "mae"},
    "Exact match": {"validation": "exact_match"},
    "Learning rate": {"": "lr"},
    "Gradient norm, before clipping": {"": "grad_norm"},
    "Tokens a second": {"": "speed"},
}
NOT_CHARTED = ("step", "tokens", "trained_tokens", "computed_tokens", "seconds")
DAMAGED_LINE = (ValueError, TypeError, LookupError, ArithmeticError, RecursionError)


def write_report(
    folder: RunFolder, state: RunState, summary: Mapping[str, Any], gates: Mapping[str, Gate]
) -> None:
    series, final = logged_series(folder.metrics), state.final or FinalScores()
    lines = {title: {k: series[x] for k, x in keys.items()} for title, keys in CHARTS.items()}
    charted = {key for keys in CHARTS.values() for key in keys.values()}
    others = sorted(name for name in final.validation.keys() - charted if "/" not in name)
    lines |= {name: {"": series[name]} for name in others}
    drawn = (charts.chart(title, points) for title, points in lines.items())
    classes = sorted(final.classes.items(), key=lambda entry: entry[1]["f1"])
    write_page(
        folder.report,
        "report.html",
        name=folder.path.name,
        state=state,
        final=final,
        summary=summary,
        gates=gates,
        gate_rows=[_gate_row(name, gate) for name, gate in gates.items()],
        comparison=comparison_rows(final.baseline, state.metrics(), final.differences),
        classes=[[name, *scores.values()] for name, scores in classes],
        confusions=[list(confusion.values()) for confusion in final.confusions],
        charts=list(filter(None, drawn)),
        recipe=yaml_text.dump(state.identity.recipe),
    )


def _gate_row(name: str, gate: Gate) -> list[Any]:
    to_beat = None
    if other := gate.better_than:
        to_beat = f"{figure(other.value)} of {other.model}" + f", by {other.by:g}" * bool(other.by)
    return [name, gate.value, gate.min, gate.max, to_beat, "passed" if gate.passed else "failed"]


def logged_series(metrics: Path) -> dict[str, list[tuple[int, float]]]:
    """Return the steps and the values of each figure in a metrics.jsonl."""
    series: dict[str, list[tuple[int, float]]] = defaultdict(list)
    fields: dict[str, Any] = {}
    with metrics.open("rb") as lines:
        for line in lines:
            with suppress(*DAMAGED_LINE):
                follows_evaluation = bool(fields) and "tokens" not in fields
                fields = dict(json.loads(line))
                if "tokens" in fields and not follows_evaluation:  # which its seconds include
                    fields["speed"] = fields["tokens"] / fields["seconds"]
                for key, value in fields.items():
                    if value is not None and key not in NOT_CHARTED:
                        series[key].append((int(fields["step"]), float(value)))
    return series
