"""`entrenar.evaluate`: a model's metrics on some rows, its errors, and any gates."""

import os
from collections.abc import Iterator, Mapping
from itertools import chain, repeat
from pathlib import Path
from typing import Any, Unpack

from engine.data.values import Fields
from engine.events import Listener, info
from engine.train.objectives.base import RowResult
from entrenar.api.arguments import refuse_given
from entrenar.api.call import StrPath, api_call, releases_memory
from entrenar.api.eval_options import EvalOptions
from entrenar.api.scorer import Scorer
from entrenar.data.in_memory import Data
from entrenar.data.writers import check_suffix, write_rows
from entrenar.evaluation import analysis
from entrenar.evaluation.evaluator import Evaluation, Evaluator
from entrenar.outputs import check_file
from entrenar.results import Result
from entrenar.text import counted, figure, table

CLASSES_SHOWN = 10


@releases_memory
def evaluate(
    model: StrPath,
    data: Data | None = None,
    *,
    output: StrPath | None = None,
    overwrite: bool = False,
    on_event: Listener | None = None,
    progress: bool = False,
    **options: Unpack[EvalOptions],
) -> Result:
    """Return a model's metrics on some data, by default a recipe's or a run's validation rows.

    `output` gets a copy of the rows, each with its own scores. If a gate fails, the result's
    `failure` says so.
    """
    with api_call(on_event, progress):
        name, base = os.fspath(model), options.get("base")
        scorer = Scorer([name], data, options)
        candidate = scorer.open(name, os.fspath(base) if base else None)
        evaluator, apply_gates = candidate.evaluator, scorer.gates_on(candidate)
        if output is None:
            refuse_given("without ‹output›", overwrite=overwrite)
        else:
            check_suffix(output := Path(output).expanduser())
            check_file(output, [*scorer.request.files, *candidate.model.files], overwrite)
        records = evaluator.dataset.records(evaluator.tokenizer) if output else []
        evaluation = scorer.score(candidate)
        scores, classes = evaluation.scores, analysis.class_report(evaluation)
        fields = {**scores, "rows": len(evaluator.dataset.examples), **classes}
        width = max(15, *map(len, scores))
        lines = [*(f"{key:<{width}} {x:.4f}" for key, x in scores.items()), *_class_lines(classes)]
        info(*evaluator.note_on_limit())
        if output:
            results = chain(evaluation.results, repeat({}))  # GRPO's end at the limit
            write_rows(output, list(map(_joined, (x.fields for x in records), results)))
            fields |= {"output": str(output), "worst": (worst := _worst(evaluator, evaluation))}
            lines += _worst_lines(worst)
            lines.append(f"Wrote the scores of {counted(len(records), 'row')} to {output}")
        return apply_gates(Result(fields, "\n".join(lines)), scores)


def _joined(fields: Fields, result: RowResult) -> Fields:
    """Return a row with its result. A field of the same name as one of those becomes input_NAME."""
    own = dict(fields)
    for name in result.keys() & fields.keys():
        renamed = f"input_{name}"
        while renamed in own:
            renamed = f"input_{renamed}"
        own[renamed] = own.pop(name)
    return own | result


def _worst(evaluator: Evaluator, evaluation: Evaluation) -> list[dict[str, Any]]:
    metric, results = analysis.row_metric(evaluator, evaluation), evaluation.results
    examples = {i: evaluator.dataset.examples[i] for i in analysis.worst_rows(results, metric)}
    return [
        {"row": i + 1, "file": x.file, "line": x.line, metric: results[i][metric]}
        for i, x in examples.items()
    ]


def _worst_lines(worst: list[dict[str, Any]]) -> Iterator[str]:
    *_, metric = worst[0]
    rows = [[f"{Path(x['file']).name}:{x['line']}", figure(x[metric])] for x in worst]
    yield from ("", *table([["the worst rows", metric], *rows]))


def _class_lines(report: Mapping[str, Any]) -> Iterator[str]:
    if classes := sorted(report.get("classes", {}).items(), key=lambda entry: entry[1]["f1"]):
        title = f"the worst of {len(classes):,} classes" if classes[CLASSES_SHOWN:] else "class"
        rows = [[name, *map(figure, scores.values())] for name, scores in classes[:CLASSES_SHOWN]]
        yield from ("", *table([[title, *classes[0][1]], *rows]))
    if confusions := report.get("confusions"):
        rows = [[x["label"], x["predicted"], figure(x["rows"])] for x in confusions]
        yield from ("", *table([["label", "predicted as", "rows"], *rows]))
