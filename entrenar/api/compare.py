"""`entrenar.compare`: several models on the same rows, with intervals for their differences."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from engine.errors import InputError
from engine.events import Listener, info, warn
from engine.models.runnable import open_runnable
from engine.train.objectives.base import RowResult
from engine.train.statistics import Difference
from entrenar.api.arguments import refuse_given
from entrenar.api.call import StrPath, api_call, releases_memory
from entrenar.api.candidate import PER_TOKEN, Candidate
from entrenar.api.eval_options import EvalOptions
from entrenar.api.scorer import Scorer
from entrenar.data.in_memory import Data
from entrenar.evaluation import analysis
from entrenar.evaluation.evaluator import Evaluation
from entrenar.evaluation.verdicts import INTERVAL, difference_cells
from entrenar.outputs import check_file
from entrenar.pages import write_page
from entrenar.results import Result
from entrenar.text import counted, figure, table

HEADINGS = ("metric", "model", "value", "difference", INTERVAL, "")
MOST_ROWS = 200  # on the page


class Scored(NamedTuple):
    """A model's evaluation, and its differences from the first model."""

    name: str
    evaluation: Evaluation
    differences: dict[str, Difference]

    def as_fields(self) -> dict[str, Any]:
        differences = {name: x._asdict() for name, x in self.differences.items()}
        return {"name": self.name, "metrics": self.evaluation.scores, "differences": differences}


@releases_memory
def compare(
    *models: StrPath,
    data: Data | None = None,
    output: StrPath | None = None,
    overwrite: bool = False,
    on_event: Listener | None = None,
    progress: bool = False,
    **options: Unpack[EvalOptions],
) -> Result:
    """Score models on the same rows, by default the validation rows of the last run among them.

    Each is compared with the first. `output` gets a page of the rows on which their answers
    differ. Gates are applied to the last model.
    """
    with api_call(on_event, progress):
        if len(models) < 2:
            raise InputError("give two or more models to compare, each as an argument of its own")
        names = [os.fspath(model) for model in models]
        scorer = Scorer(names, data, options, shows_answers=output is not None)
        first, *others = candidates = _open(scorer, names, options.get("base"))
        apply_gates = scorer.gates_on(candidates[-1])
        comparable = [_comparable_metrics(first, other) for other in others]
        if output is None:
            refuse_given("without ‹output›", overwrite=overwrite)
        else:
            inputs = [*scorer.request.files, *(file for x in candidates for file in x.model.files)]
            check_file(output := Path(output).expanduser(), inputs, overwrite)
            candidates = [_with_answers(candidate, scorer) for candidate in candidates]
        scored = list[Scored]()
        for candidate, metrics in zip(candidates, [[], *comparable], strict=True):
            info(f"model  {candidate.name}")
            evaluation = scorer.score(candidate)
            compared = Evaluation([], {name: evaluation.statistics[name] for name in metrics})
            differences = compared.differences(scored[0].evaluation) if scored else {}
            scored.append(Scored(candidate.name, evaluation, differences))
        rows = len(first.evaluator.dataset.examples)
        fields: dict[str, Any] = {"rows": rows, "models": [model.as_fields() for model in scored]}
        lines = [f"On {counted(rows, 'row')}:", *table([HEADINGS, *_table(scored)])]
        lines += first.evaluator.note_on_limit()
        if output:
            _write_page(output, candidates[-1], scored)
            fields["output"] = str(output)
            lines.append(f"The rows on which they differ are in {output}")
        return apply_gates(Result(fields, "\n".join(lines)), scored[-1].evaluation.scores)


def _open(scorer: Scorer, names: Sequence[str], base: StrPath | None) -> list[Candidate]:
    """Open the models, with any `base` for those of them that are adapters."""
    if base is None:
        return [scorer.open(name) for name in names]

    def is_whole(name: str) -> bool:
        with suppress(InputError):  # as for an adapter whose own base is gone
            return open_runnable(name).adapter is None
        return False

    if all(are_whole := list(map(is_whole, names))):
        raise InputError("‹base› has no effect, as these are whole models")
    bases = [None if whole else os.fspath(base) for whole in are_whole]
    return list(map(scorer.open, names, bases))


def _comparable_metrics(first: Candidate, other: Candidate) -> list[str]:
    ours, theirs = first.evaluator.dataset, other.evaluator.dataset
    if first.metrics != other.metrics:
        raise InputError(f"this model predicts other things than {first.name}", other.name)
    if len(ours.examples) != len(theirs.examples):
        raise InputError(f"this model cuts the text otherwise than {first.name}", other.name)
    if first.has_tokens_of(other):
        return first.metrics
    warn(f"{other.name} has other tokens than {first.name}, so their losses do not compare")
    return [name for name in first.metrics if name not in PER_TOKEN]


def _with_answers(candidate: Candidate, scorer: Scorer) -> Candidate:
    """Return a candidate that answers its rows for the page, if they have prompts for it."""
    if "perplexity" in candidate.metrics and not candidate.evaluator.asked:
        with suppress(InputError):
            evaluator = candidate.evaluator.answering(scorer.request.settings)
            return candidate._replace(evaluator=evaluator)
    return candidate


def _table(models: Sequence[Scored]) -> Iterator[list[str]]:
    scores = [model.evaluation.scores for model in models]
    for metric in scores[0]:
        for number, model in enumerate(models):
            row = ["" if number else metric, model.name, f"{scores[number][metric]:z.4f}"]
            if (found := model.differences.get(metric)) is None:
                yield [*row, "", "", "not comparable" if number else ""]
            else:
                yield [*row, *difference_cells(metric, found)]


def _write_page(output: Path, last: Candidate, models: Sequence[Scored]) -> None:
    """Write the table, and the rows that differ, from the largest difference in their scores."""
    by_row = list(zip(*(model.evaluation.results for model in models), strict=True))
    metric = analysis.row_metric(last.evaluator, models[-1].evaluation)
    answered = [i for i, results in enumerate(by_row) if all("generated" in x for x in results)]

    def spread(number: int) -> float:
        values = [result.get(metric) or 0.0 for result in by_row[number]]
        return float(max(values) - min(values))

    def differs(number: int) -> bool:
        answers = set(map(analysis.shown_answer, by_row[number]))
        return len(answers) > 1 if answered else spread(number) > 0

    def shown(model: Scored, result: RowResult) -> tuple[str, str, str]:
        score = "" if result.get(metric) is None else f" · {metric} {figure(result[metric])}"
        return "answer", model.name + score, analysis.shown_answer(result)

    different = sorted(filter(differs, answered or range(len(by_row))), key=spread, reverse=True)
    rows = [
        (analysis.shown_row(last.evaluator, i, by_row[i][-1]), list(map(shown, models, by_row[i])))
        for i in different[:MOST_ROWS]
    ]
    write_page(
        output,
        "compare.html",
        names=[model.name for model in models],
        table=list(_table(models)),
        rows=rows,
        has_answers=bool(answered),
        total=len(by_row),
        compared=len(answered or by_row),
        different=len(different),
    )
