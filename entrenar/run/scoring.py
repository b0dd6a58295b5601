"""Scoring a run's models on its held-out rows: the result, the baseline, exports and others."""

import gc
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from engine.backends.protocol import Backend
from engine.distributed.process_group import SINGLE, ProcessGroup
from engine.errors import InputError
from engine.events import info, only_warnings, warn
from engine.formats.files import read_json, write_text
from engine.formats.weights import Weights, reoriented
from engine.host.cache import cache_folder, cache_key
from engine.models.runnable import Runnable, open_runnable
from engine.train.objectives.base import RowResult, Scores
from engine.train.trainer import Trainer
from entrenar.evaluation import analysis, verdicts
from entrenar.evaluation.evaluator import SAMPLES, Evaluation, Evaluator, LoadedModel
from entrenar.job.job import Job
from entrenar.metrics import SAME_ANSWERS
from entrenar.recipe.evaluation import BASELINE, split_gate
from entrenar.run.folder import RunFolder
from entrenar.run.state import FinalScores, RunState, Sample, WorstRow
from entrenar.text import counted, table


class Scoring:
    """The evaluations of one launch of a run. While it has a trainer, all ranks call it alike."""

    def __init__(self, job: Job, backend: Backend, folder: RunFolder, state: RunState):
        self.job, self.backend, self.folder, self.state = job, backend, folder, state
        self._evaluators = dict(job.evaluators)
        self._by_step: dict[int, Evaluation] = {}  # of the best weights and the latest
        self._result: Evaluation | None = None

    def validate(self, trainer: Trainer) -> Scores:
        """Return the metrics of the weights in training."""
        recipe, evaluator, step = self.job.recipe, self._evaluators["val"], trainer.state.step
        if step not in self._by_step:
            model = LoadedModel(trainer.model, self.backend, trainer.executor)
            best = trainer.state.best
            with only_warnings():
                results = evaluator.forward(model, step)
                is_finite = all(math.isfinite(result.get("loss", 0)) for result in results)
                if (recipe.eval.metrics or recipe.stops_by_answers) and is_finite:
                    results = evaluator.with_answers(results, model)
            self._by_step = {k: x for k, x in self._by_step.items() if best and k == best.step}
            self._by_step[step] = _scored(evaluator, results, trainer.group)
        return trainer.group.broadcast_object(lambda: self._by_step[step].scores)

    @property
    def is_incomplete(self) -> bool:
        """Whether a metric or a gate of the recipe needs the saved result to be scored."""
        recipe, final = self.job.recipe, self.state.final
        if final is None or self._result or not self.job.val:
            return final is None
        measured, gates = self.state.metrics(), recipe.gates.items()
        unwritten = [x.type for x in recipe.export if x.type not in self.state.exports]
        to_beat = [split_gate(name)[1] for name, bounds in gates if bounds.better_than]
        return (
            any(name.rpartition(":")[2] not in measured for name in recipe.answer_metrics)
            or any(metric not in final.baseline for metric in to_beat)
            or any(map(recipe.export_metrics, unwritten))
            or bool(self.job.other_models)
        )

    def finish(self, trainer: Trainer | None = None) -> None:
        """Score the starting model and the saved result, in a trainer's memory if there is one.

        The baseline comes only now, so that it does not delay the first step.
        """
        group, final = trainer.group if trainer else SINGLE, FinalScores()
        if self._evaluators:
            baseline = self._score_start(self._load_start(trainer), group)
            model = self._load_result(trainer)
            if "val" in self._evaluators:
                self._result = self._score_result(model, group)
                final = self._record(self._result, baseline) if group.is_main else final
            final.test = self._test_scores(model, group)
        self.state.final = final

    def of_export(self, kind: str, path: Path) -> Scores:
        """Return the metrics of a written export, on the result's tokens."""
        assert self._result is not None
        info(f"scoring {kind} on the validation rows")
        evaluation = self._score_saved(open_runnable(str(path)), self._evaluators["val"])
        if SAME_ANSWERS not in self.job.recipe.export_metrics(kind):
            return evaluation.scores
        return evaluation.scores | {SAME_ANSWERS: analysis.same_answers(evaluation, self._result)}

    def of_other_models(self) -> dict[str, Scores]:
        """Return the metrics of each model that a gate compares with."""
        scores = {}
        for name, (model, evaluator) in self.job.other_models.items():
            info(f"scoring {name} on the validation rows")
            scores[name] = self._score_saved(model, evaluator or self._evaluators["val"]).scores
        return scores

    def describe(self) -> Iterator[str]:
        """Yield the lines that compare the result with the baseline, and give its test scores."""
        final, sizes = self.state.final or FinalScores(), self.job.datasets
        if final.differences:
            rows = counted(len(sizes["val"].examples), "validation row")
            heading = [rows, BASELINE, "trained", "difference", verdicts.INTERVAL, ""]
            scores = final.baseline, self.state.metrics()
            yield from table([heading, *verdicts.comparison_rows(*scores, final.differences)])
            yield from self._evaluators["val"].note_on_limit()
        if final.test:
            listed = ", ".join(f"{name} {x:z.4f}" for name, x in final.test.items())
            yield f"On {counted(len(sizes['test'].examples), 'test row')}: {listed}"

    def _load_start(self, trainer: Trainer | None) -> LoadedModel:
        if trainer is None:
            dtype = self.job.dtype(self.backend)
            return LoadedModel(self.job.setup.load_start(self.backend, dtype), self.backend)
        trainer.group.barrier()  # rank 0 has saved the weights that this replaces
        trainer.executor.load(trainer.initial_weights())
        return LoadedModel(trainer.model, self.backend, trainer.executor)

    def _load_result(self, trainer: Trainer | None) -> LoadedModel:
        if trainer is None:
            return self._load(self.job.open_result(self.folder.result))

        def saved() -> Weights:
            model = self.job.open_result(self.folder.result)
            weights = model.adapter.tensors if model.adapter else model.base_weights()
            return reoriented(weights, trainer.slots)

        trainer.executor.load_from_main(saved)
        return LoadedModel(trainer.model, self.backend, trainer.executor)

    def _load(self, model: Runnable) -> LoadedModel:
        gc.collect()  # the model before it
        return LoadedModel(model.load(self.backend, self.job.dtype(self.backend)), self.backend)

    def _score_start(self, start: LoadedModel, group: ProcessGroup) -> Evaluation | None:
        """Give the evaluators their reference, and return the baseline, which is cached."""
        self._evaluators = {role: x.with_reference(start) for role, x in self._evaluators.items()}
        if not (evaluator := self._evaluators.get("val")) or not self.job.recipe.eval.baseline:
            return None
        entry = cache_folder("scores") / f"{self._baseline_key(evaluator, start)}.json"
        is_kept = not self.job.recipe.task.code_files  # a reward function may depend on anything
        if not is_kept or (results := group.broadcast_object(lambda: _cached(entry))) is None:
            info("scoring the starting model on the validation rows")
            results = evaluator.with_answers(evaluator.forward(start), start)
            with suppress(OSError):
                if is_kept and group.is_main:
                    write_text(entry, json.dumps({"results": results}))
        return _scored(evaluator, results, group)

    def _baseline_key(self, evaluator: Evaluator, start: LoadedModel) -> str:
        """Return a digest of all that the starting model's results depend on."""
        recipe, setup, tokenizer = self.job.recipe, self.job.setup, self.job.tokenizer
        backend, adapter, questions = self.backend, setup.start.adapter, evaluator.questions
        return cache_key(
            [
                self.state.identity.fingerprints.get(x)
                for x in ("model", "weights", "init_from", "task models", "val")
            ],
            [setup.config, setup.quantize, setup.new_tokens, setup.known_to_head],
            adapter and adapter.settings,
            [backend.name, backend.hardware, start.network.dtype, bool(start.executor)],
            [
                recipe.task.model_dump(),
                recipe.eval.extract,
                recipe.eval.limit,
                recipe.training.seed if self.job.objective.is_on_policy else None,
                tokenizer.identity(),
            ],
            questions and [questions, evaluator.settings.max_new_tokens, tokenizer.stop_ids()],
        )

    def _score_result(self, model: LoadedModel, group: ProcessGroup) -> Evaluation:
        """Return the saved weights' evaluation, computing only what the training has not."""
        evaluator, progress = self._evaluators["val"], self.state.progress
        step = progress.best.step if progress.best else progress.step
        if (known := self._by_step.get(step)) and evaluator.has_answers(known.results):
            return known
        results = known.results if known else evaluator.forward(model, step)
        return _scored(evaluator, evaluator.with_answers(results, model), group)

    def _test_scores(self, model: LoadedModel, group: ProcessGroup) -> Scores:
        if not (evaluator := self._evaluators.get("test")):
            return {}
        stored = self.state.final.test if self.state.final else {}
        if stored and all(metric.name in stored for metric in evaluator.settings.metrics):
            return stored
        info("scoring the result on the test rows")
        results = evaluator.forward(model, self.state.progress.step)
        return _scored(evaluator, evaluator.with_answers(results, model), group).scores

    def _score_saved(self, model: Runnable, evaluator: Evaluator) -> Evaluation:
        loaded = self._load(model)
        if evaluator is not self._evaluators["val"]:  # no gate needs the job's own reference then
            evaluator = evaluator.with_reference(loaded)
        return (replace(evaluator, asked=()) if evaluator.are_samples else evaluator)(loaded)

    def _record(self, result: Evaluation, baseline: Evaluation | None) -> FinalScores:
        """Return the result's scores and error analysis, and put its samples into the state."""
        evaluator, final = self._evaluators["val"], FinalScores(**analysis.class_report(result))
        final.validation, final.worst = result.scores, list(_worst_rows(evaluator, result))
        if baseline:
            final.baseline, final.differences = baseline.scores, result.differences(baseline)
        if self.job.config.has_lm_head:
            self.state.samples = list(_samples(evaluator, result, baseline))
        elif len({str(row.get("generated")) for row in result.results}) == 1 < len(final.classes):
            warn("the result gives every validation row the same label; see optimizer.lr")
        return final


def _worst_rows(evaluator: Evaluator, evaluation: Evaluation) -> Iterator[WorstRow]:
    metric = analysis.row_metric(evaluator, evaluation)
    for number in analysis.worst_rows(evaluation.results, metric):
        row = evaluation.results[number]
        answer = analysis.shown_answer(row) if "generated" in row else None
        shown = analysis.shown_row(evaluator, number, row)._asdict()
        yield WorstRow(**shown, answer=answer, metric=metric, value=row[metric])


def _samples(
    evaluator: Evaluator, after: Evaluation, before: Evaluation | None
) -> Iterator[Sample]:
    for number, row in enumerate(after.results[:SAMPLES]):
        if "generated" in row:
            _, prompt, expected = analysis.shown_row(evaluator, number, row)
            old = analysis.shown_answer(before.results[number]) if before else None
            new = analysis.shown_answer(row)
            yield Sample(prompt=prompt, expected=expected, before=old, after=new)


def _scored(evaluator: Evaluator, results: Sequence[RowResult], group: ProcessGroup) -> Evaluation:
    """Return an evaluation, with metrics only on rank 0, which alone runs the user's code."""
    return evaluator.score(results) if group.is_main else Evaluation(results, {})


def _cached(entry: Path) -> list[RowResult] | None:
    with suppress(InputError, LookupError, OSError):  # it is missing or damaged
        results: list[RowResult] = read_json(entry)["results"]
        entry.touch()
        return results
    return None
