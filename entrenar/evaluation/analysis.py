"""Error analysis: a model's worst rows and, for a classifier, its classes and their confusions."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from engine.data.examples import common_length
from engine.data.formats.tool_calls import calls_in
from engine.train.objectives.base import RowResult
from engine.train.objectives.classify import as_classes
from engine.train.statistics import improvement
from entrenar.evaluation.evaluator import Evaluation, Evaluator
from entrenar.text import figure

WORST_ROWS, CONFUSIONS = 10, 10
LONGEST_TEXT = 4000  # characters of a row that are shown


class ShownRow(NamedTuple):
    """A row as a page shows it."""

    place: str
    prompt: str
    expected: str


def shown_row(evaluator: Evaluator, number: int, result: RowResult) -> ShownRow:
    """Return the text of a row, from the tokens that the model was given."""
    example, raw = evaluator.dataset.examples[number], evaluator.tokenizer
    place, ids = f"{Path(example.file).name}:{example.line}", example.sequences[0].ids.tolist()
    answer = example.sequences[0].last_answer if example.trained_count else slice(len(ids), None)

    def text(tokens: list[int], markers: bool) -> str:
        return raw.raw.decode(tokens, markers=markers) if raw.has_tokenizer else str(tokens)

    if "chosen_reward" in result:  # of a reward model, which trains no token
        answer = slice(common_length(*(x.ids for x in example.sequences)), None)
    start = 0 if answer.start == 1 else answer.start  # a text's first token is never trained
    expected = text(ids[start : answer.stop], markers=False)
    prompt = text(ids[:start], markers=True)
    if example.starts and answer.start == len(ids):  # the texts of an embedding model's row
        expected = text(example.sequences[1].ids.tolist(), markers=True)
        prompt += f"\n{expected}" * ("reference" in result)
    expected = shown_answer(result, "reference") if "reference" in result else expected
    expected = "(voted bad) " * (result.get("label") is False) + expected
    return ShownRow(place, prompt[-LONGEST_TEXT:], expected[:LONGEST_TEXT])


def shown_answer(result: RowResult, name: str = "generated") -> str:
    """Return a result's `generated` or `reference` as text, after any earlier turns' tool calls."""
    if isinstance(answer := result.get(name), float):
        return figure(answer)
    if isinstance(answer, list):
        return ", ".join(answer)
    if name == "generated":
        return "\n".join([*result.get("earlier_turns", ()), answer or ""])
    calls = result.get("reference_tool_calls", [])
    earlier = calls[: len(calls) - len(calls_in(answer or ""))]
    lines = (json.dumps(call["function"], ensure_ascii=False, default=str) for call in earlier)
    return "\n".join([*lines, answer or ""])


def row_metric(evaluator: Evaluator, evaluation: Evaluation) -> str:
    """Return the name of the value in a row's result that best says how good it is."""
    names = (*(metric.name for metric in evaluator.settings.metrics), "reward", "mrr", "loss")
    return next(name for name in names if name in evaluation.results[0])


def worst_rows(results: Sequence[RowResult], metric: str) -> list[int]:
    """Return the numbers of the rows with the worst value, and among equals the highest loss."""
    scored = [i for i, result in enumerate(results) if result.get(metric) is not None]
    scored.sort(key=lambda i: (improvement(metric, results[i][metric]), -results[i].get("loss", 0)))
    return scored[:WORST_ROWS]


def class_report(evaluation: Evaluation) -> dict[str, Any]:
    """Return a classifier's `classes` and commonest `confusions`, and nothing for other models."""
    if "macro_f1" not in evaluation.statistics:
        return {}
    support, predicted, right = Counter[str](), Counter[str](), Counter[str]()
    confusions = Counter[tuple[str, str]]()
    for result in evaluation.results:
        true, found = (set(as_classes(result[x])) for x in ("reference", "generated"))
        support.update(true)
        predicted.update(found)
        right.update(true & found)
        confusions.update((x, y) for x in sorted(true - found) for y in sorted(found - true))
    classes = {
        name: {
            "precision": right[name] / (predicted[name] or 1),
            "recall": right[name] / (support[name] or 1),
            "f1": 2 * right[name] / (support[name] + predicted[name]),
            "support": support[name],
        }
        for name in sorted(support | predicted)
    }
    commonest = confusions.most_common(CONFUSIONS)
    pairs = [{"label": true, "predicted": found, "rows": n} for (true, found), n in commonest]
    return {"classes": classes, "confusions": pairs}


def same_answers(one: Evaluation, other: Evaluation) -> float:
    """Return the share of the answered rows on which two models give the very same answer."""
    pairs = [x for x in zip(one.results, other.results, strict=True) if "reference" in x[0]]
    return sum(shown_answer(a) == shown_answer(b) for a, b in pairs) / len(pairs)
