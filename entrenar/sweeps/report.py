"""A sweep's result: its JSON fields, its table and its page."""

import math
import os
from pathlib import Path
from typing import Any

from entrenar.pages import charts, write_page
from entrenar.results import Result
from entrenar.run.folder import RunFolder
from entrenar.run.report import logged_series
from entrenar.sweeps.state import SweepState, Trial, spelt
from entrenar.text import table

PAGE, BAR_WIDTH = "report.html", 24


def report(state: SweepState, folder: Path) -> Result:
    """Write a sweep's page, and return its result."""
    best, metric = state.best, state.metric
    scored = state.ranked([x for x in state.trials if x.history and x.status != "failed"])
    scored.sort(key=lambda trial: (trial.status != "completed", -len(trial.history)))
    trials = [*scored, *(x for x in state.trials if x not in scored)]
    names = list(
        dict.fromkeys([metric, *(name for x in scored for name in x.metrics if "/" not in name)])
    )
    headings = ["run", *trials[0].settings, "status", "steps", *names]
    rows = [_row(trial, names) for trial in trials]
    if state.baseline:
        rows.append(
            ["baseline", *[""] * (len(trials[0].settings) + 2), *_cells(state.baseline, names)]
        )
    largest = max((abs(x.metrics[metric]) for x in scored), default=0) or 1
    shares = [abs(trial.metrics[metric]) / largest for trial in scored]
    conclusion = "No run is complete."
    if best:
        place = os.path.relpath(folder / best.name)
        conclusion = (
            f"The best run has {best.label}: {metric} {best.metrics[metric]:z.4f}. It is in {place}"
        )
    write_page(
        folder / PAGE,
        "sweep.html",
        name=folder.name,
        conclusion=conclusion,
        headings=headings,
        rows=rows,
        metric=metric,
        bars=[
            (x.label + ", stopped" * (x.status != "completed"), x.metrics[metric], y)
            for x, y in zip(scored, shares, strict=True)
        ],
        charts=_charts(state, folder),
    )
    bars = ["█" * math.ceil(BAR_WIDTH * share) for share in shares] + [""] * len(rows)
    lines = table([[*headings, ""], *([*row, bar] for row, bar in zip(rows, bars, strict=False))])
    fields: dict[str, Any] = {
        "best": best and str(folder / best.name),
        "metric": metric,
        "baseline": state.baseline,
    }
    fields |= {"report": str(folder / PAGE), "runs": [_fields(x, folder) for x in state.trials]}
    return Result(fields, "\n".join([*lines, conclusion]))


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
    logged = "eval_" * state.metric.startswith("reward") + state.metric
    losses = {x.label: series[x.label]["loss"] for x in trials}
    scores = {x.label: sorted({*x.history, *series[x.label][logged]}) for x in trials}
    return list(
        filter(None, (charts.chart("Training loss", losses), charts.chart(state.metric, scores)))
    )
