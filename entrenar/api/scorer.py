"""Opening, loading and gating the models of one call of `eval` or `compare`."""

import gc
from collections.abc import Callable, Sequence

from engine.errors import InputError
from engine.events import only_warnings
from engine.models.pretrained import PretrainedModel
from engine.models.runnable import Runnable, open_runnable
from engine.runtime.devices import open_device
from engine.train.objectives.base import Scores
from entrenar.api.arguments import require_choice
from entrenar.api.candidate import Candidate, OpenedModel
from entrenar.api.eval_gates import apply_gates
from entrenar.api.eval_options import EvalOptions, EvalRequest
from entrenar.choices import ComputeType
from entrenar.data.in_memory import Data
from entrenar.evaluation.evaluator import Evaluation, LoadedModel
from entrenar.gates import with_gates
from entrenar.job.evaluators import OTHER_TOKENS
from entrenar.out_of_memory import SHORTER_ANSWERS, argument_remedies, suggesting_on_oom
from entrenar.recipe.evaluation import BASELINE
from entrenar.results import Result


class Scorer:
    """A call's request and its device, on which it scores models one at a time."""

    def __init__(
        self,
        models: Sequence[str],
        data: Data | None,
        options: EvalOptions,
        shows_answers: bool = False,
    ):
        self.request = EvalRequest.of(models, data, options, shows_answers)
        self._precision = require_choice("precision", options.get("precision", "auto"), ComputeType)
        self._backend = open_device(str(options.get("device", "auto")).lower())

    def open(self, name: str, base: str | None = None) -> Candidate:
        """Open a model. The base of the recipe is set up as the recipe's run starts from it."""
        model = open_runnable(name, base)
        if self._is_start(model):
            opened = self._start()._replace(name=name)
        else:
            opened = OpenedModel(name, model.config, model.example_tokenizer(), model.load)
        return Candidate.of(opened._replace(files=model.files()), self.request)

    def score(self, candidate: Candidate) -> Evaluation:
        own = [*[SHORTER_ANSWERS] * bool(candidate.evaluator.questions), "shorter rows in ‹data›"]
        with suggesting_on_oom(argument_remedies(self._backend, self._precision, *own)):
            if candidate.evaluator.objective.has_reference:
                candidate = self._with_reference(candidate)
            return candidate.evaluate(self._load(candidate.model))

    def _load(self, model: OpenedModel) -> LoadedModel:
        gc.collect()  # the model before it
        dtype = self._backend.precision(self._precision, model.config.overflows_fp16)
        return LoadedModel(model.load(self._backend, dtype), self._backend)

    def _with_reference(self, candidate: Candidate) -> Candidate:
        """Give a candidate what its metrics need from the recipe's starting model."""
        with only_warnings():
            start = self._open_baseline()
        if start.evaluator.dataset.fingerprint != candidate.evaluator.dataset.fingerprint:
            problem = "this model has other tokens for the rows than the recipe's reference model"
            raise InputError(problem, candidate.name)
        evaluator = candidate.evaluator.with_reference(self._load(start.model))
        return candidate._replace(evaluator=evaluator)

    def gates_on(self, candidate: Candidate) -> Callable[[Result, Scores], Result]:
        """Check the gates on a model, and return a function that adds them to its result."""
        gates, others = self.request.gates.applicable(candidate.metrics), dict[str, Candidate]()
        for metric, bounds in gates.items():
            if (name := bounds.better_than) and name not in others:
                others[name] = self._open_baseline() if name == BASELINE else self.open(name)
            if name and metric == "eval_loss" and not candidate.has_tokens_of(others[name]):
                raise InputError(OTHER_TOKENS, name)

        def add_gates(result: Result, scores: Scores) -> Result:
            theirs = {name: self.score(other).scores for name, other in others.items()}
            applied = apply_gates(gates, scores, theirs)
            return with_gates(result, result.text, applied) if applied else result

        return add_gates

    def _is_start(self, model: Runnable) -> bool:
        """Whether a model is the one that the recipe starts from, and is to be set up as there."""
        rows = self.request.rows
        if not rows.loaded or not isinstance(model, PretrainedModel) or model.adapter:
            return False
        recipe = rows.loaded.recipe
        if model.base.name != recipe.model.path or (recipe.lora and recipe.lora.init_from):
            return False
        return rows.uses_recipe or not recipe.task.has_lm_head or bool(recipe.data.chat_template)

    def _open_baseline(self) -> Candidate:
        return Candidate.of(self._start(), self.request)

    def _start(self) -> OpenedModel:
        """Return the recipe's starting model, with its template, new tokens and new head."""
        job = self.request.rows.job
        return OpenedModel(BASELINE, job.config, job.tokenizer, job.setup.load_start)
