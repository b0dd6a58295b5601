"""A sweep's result: its JSON fields, its table and its page."""

import math
import os
from collections.abc import Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from entrenar.pages import charts, write_page
from entrenar.results import Result
from entrenar.run.folder import RunFolder, logged_name
from entrenar.run.report import logged_series
from entrenar.sweeps.folder import PAGE
from entrenar.sweeps.state import SweepState, Trial, spelt
from entrenar.text import table

BAR_WIDTH = 24


def report(state: SweepState, folder: Path, failure: str | None) -> Result:
    """Write a sweep's page, and return its result."""
    scored = state.ranked([x for x in state.trials if x.history and x.status != "failed"])
    scored.sort(key=lambda trial: (trial.status != "completed", -len(trial.history)))
    headings, *rows = _table(state, scored)
    bars, conclusion = _bars(scored, state.metric), _conclusion(state, folder)
    write_page(
        folder / PAGE,
        "sweep.html",
        name=folder.name,
        conclusion=conclusion,
        headings=headings,
        rows=rows,
        metric=state.metric,
        bars=bars,
        charts=_charts(state, folder),
    )
    drawn = chain([state.metric], ("█" * math.ceil(BAR_WIDTH * x) for *_, x in bars), repeat(""))
    lines = table([[*row, bar] for row, bar in zip([headings, *rows], drawn, strict=False)])
    fields = {
        "best": state.best and str(folder / state.best.name),
        "metric": state.metric,
        "baseline": state.baseline,
        "report": str(folder / PAGE),
        "runs": [_fields(trial, folder) for trial in state.trials],
    }
    return Result(fields, "\n".join([*lines, conclusion]), failure)


def _table(state: SweepState, scored: list[Trial]) -> Iterator[list[str]]:
    """Yield the headings, the runs that have scores, the others, and the baseline."""
    keys = list(state.trials[0].settings)
    names = list(dict.fromkeys([state.metric, *(name for x in scored for name in x.metrics)]))
    yield ["run", *keys, "status", "steps", *names]
    yield from (_row(x, names) for x in (*scored, *(x for x in state.trials if x not in scored)))
    if state.baseline:
        yield ["baseline", *[""] * (len(keys) + 2), *_cells(state.baseline, names)]


def _bars(scored: list[Trial], metric: str) -> list[tuple[str, float, float]]:
    """Return each run's label, its score, and that as a share of the largest."""
    labels = [trial.label + ", stopped" * (trial.status != "completed") for trial in scored]
    values = [trial.metrics[metric] for trial in scored]
    largest = max(map(abs, values), default=0) or 1
    return [(label, x, abs(x) / largest) for label, x in zip(labels, values, strict=True)]


def _conclusion(state: SweepState, folder: Path) -> str:
    if (best := state.best) is None:
        return "No run is complete."
    score, place = best.metrics[state.metric], os.path.relpath(folder / best.name)
    return f"The best run has {best.label}: {state.metric} {score:z.4f}. It is in {place}"


def _fields(trial: Trial, folder: Path) -> dict[str, Any]:
    keys = {"settings", "status", "steps", "passed", "metrics", *["error"] * bool(trial.error)}
    return {"output": str(folder / trial.name), **trial.model_dump(include=keys)}


def _row(trial: Trial, metrics: list[str]) -> list[str]:
    status = trial.status if trial.passed or trial.status != "completed" else "failed a gate"
    number, settings = trial.name.partition("-")[0], map(spelt, trial.settings.values())
    return [number, *settings, status, f"{trial.steps:,}", *_cells(trial.metrics, metrics)]


def _cells(scores: dict[str, float], names: list[str]) -> list[str]:
    return [f"{scores[name]:z.4f}" if name in scores else "" for name in names]


def _charts(state: SweepState, folder: Path) -> list[charts.Chart]:
    """Return the curves of the runs' training loss, and of the metric that they are ranked by."""
    logs = {x.label: RunFolder(folder / x.name).metrics for x in state.trials}
    series = {label: logged_series(log) for label, log in logs.items() if log.exists()}
    trials = [x for x in state.trials if x.history and x.label in series]
    logged = logged_name(state.metric)
    losses = {x.label: series[x.label]["loss"] for x in trials}
    ends = {x.label: {(step, y[state.metric]) for step, y in x.history} for x in trials}
    scores = {label: sorted({*points, *series[label][logged]}) for label, points in ends.items()}
    drawn = charts.chart("Training loss", losses), charts.chart(state.metric, scores)
    return list(filter(None, drawn))
