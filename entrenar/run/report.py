"""A run's report.html: one self-contained page without scripts."""

import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2

from engine.formats.files import write_text
from entrenar.gates import Gate
from entrenar.recipe import yaml_text
from entrenar.run import charts
from entrenar.run.folder import RunFolder
from entrenar.run.state import RunState
from entrenar.text import duration, figure, plain, size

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
DAMAGED_LINE = (ValueError, TypeError, LookupError, ArithmeticError, RecursionError)


def write_report(
    folder: RunFolder, state: RunState, summary: Mapping[str, Any], gates: Mapping[str, Gate]
) -> None:
    pages = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: plain(value) if isinstance(value, str) else value,
    )
    pages.filters |= {"figure": figure, "size": size, "duration": duration}
    series = _series(folder.metrics)
    lines = {title: {k: series[x] for k, x in keys.items()} for title, keys in CHARTS.items()}
    drawn = (charts.chart(title, points) for title, points in lines.items())
    page = pages.from_string(Path(__file__).with_suffix(".html").read_text("utf-8")).render(
        name=folder.path.name,
        state=state,
        summary=summary,
        gates=gates,
        charts=list(filter(None, drawn)),
        plot=charts,
        recipe=yaml_text.dump(state.identity.recipe),
    )
    write_text(folder.report, page)


def _series(metrics: Path) -> dict[str, list[tuple[int, float]]]:
    series: dict[str, list[tuple[int, float]]] = defaultdict(list)
    fields: dict[str, Any] = {}
    with metrics.open("rb") as lines:
        for line in lines:
            with suppress(*DAMAGED_LINE):
                follows_evaluation = bool(fields) and "tokens" not in fields
                fields = dict(json.loads(line))
                if "tokens" in fields and not follows_evaluation:  # which its seconds include
                    fields["speed"] = fields["tokens"] / fields["seconds"]
                for key in (key for chart in CHARTS.values() for key in chart.values()):
                    if fields.get(key) is not None:
                        series[key].append((int(fields["step"]), float(fields[key])))
    return series
