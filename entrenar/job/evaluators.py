"""How a job's held-out rows are evaluated: for its own model, and for those that gates name."""

from collections.abc import Mapping
from typing import NamedTuple

from engine.data.dataset import Dataset
from engine.data.formats.row_formats import DatasetKind
from engine.data.labels import Problem
from engine.errors import InputError
from engine.events import only_warnings
from engine.models.config import ModelConfig
from engine.models.runnable import Runnable, open_runnable
from engine.train.objectives.base import Objective
from entrenar.data.messages import row_counter
from entrenar.evaluation.answer_metrics import load_metrics
from entrenar.evaluation.evaluator import AnswerSettings, Evaluator
from entrenar.recipe.evaluation import split_gate
from entrenar.recipe.origins import Origins
from entrenar.recipe.schema import Recipe
from entrenar.tasks.base import TaskInputs

OTHER_TOKENS = "this model has other tokens for the rows, so set the gate on a metric of answers"


class OtherModel(NamedTuple):
    """A model that the result is to be better than."""

    model: Runnable
    evaluator: Evaluator | None  # None: it reads the rows just as the job's model does


def answer_settings(recipe: Recipe) -> AnswerSettings:
    """Return how a recipe's rows are answered. It runs the files of the user's metrics."""
    section = recipe.eval
    metrics = load_metrics(list(recipe.answer_metrics), section.extract, "eval.metrics")
    tokens = section.max_new_tokens if "max_new_tokens" in section.model_fields_set else None
    return AnswerSettings(metrics, section.limit, tokens, recipe.training.share_prefixes)


def held_out_evaluators(
    inputs: TaskInputs, datasets: Mapping[str, Dataset], objective: Objective, origins: Origins
) -> dict[str, Evaluator]:
    """Return the evaluators of "val" and "test", and put `max_new_tokens` into the recipe."""
    recipe, evaluators = inputs.recipe, {}
    settings = answer_settings(recipe)
    for role in (x for x in datasets if x != "train"):
        evaluator = Evaluator(datasets[role], inputs.tokenizer, objective)
        if recipe.answer_metrics or (recipe.needs_answers and role == "val"):
            with origins.blaming(next(iter(recipe.answer_metrics.values()), "gates")):
                evaluator = evaluator.answering(settings)
        elif role == "val" and recipe.task.trains_given_tokens:
            evaluator = evaluator.with_samples(settings)
        evaluators[role] = evaluator
    if lengths := [x.settings.max_new_tokens for x in evaluators.values() if not x.are_samples]:
        recipe.eval.max_new_tokens = lengths[0] or recipe.eval.max_new_tokens
    return evaluators


def other_models(
    inputs: TaskInputs, evaluators: Mapping[str, Evaluator], origins: Origins
) -> dict[str, OtherModel]:
    """Open each model that a gate names, and refuse one that the gate could not compare with."""
    recipe, found = inputs.recipe, dict[str, OtherModel]()
    for gate, bounds in recipe.gates.items():
        if (name := bounds.better_than) is None or name not in recipe.models_to_beat:
            continue
        with origins.blaming(f"gates.{gate}.better_than"):
            found[name] = found.get(name) or _other_model(name, inputs, evaluators["val"])
            if not _can_compare(split_gate(gate)[1], recipe, evaluators["val"], found[name]):
                raise InputError(OTHER_TOKENS)
    return found


def _other_model(name: str, inputs: TaskInputs, own: Evaluator) -> OtherModel:
    model, ours = open_runnable(name), own.tokenizer
    if prediction_kind(model.config) is not prediction_kind(inputs.config):
        raise InputError(f"this model is not of the kind that {inputs.recipe.task.name} trains")
    tokenizer = model.example_tokenizer().reading_like(ours)
    limit = own.dataset.limit.for_same_rows(tokenizer.max_length)
    with only_warnings():
        (dataset,) = Dataset.load_all([own.dataset.selection()], tokenizer, limit, row_counter())
    if dataset.fingerprint == own.dataset.fingerprint and inputs.config.has_lm_head:
        return OtherModel(model, None)
    theirs = inputs._replace(config=model.config, datasets=[dataset], tokenizer=tokenizer)
    evaluator = Evaluator(dataset, tokenizer, inputs.recipe.task.objective(theirs))
    is_answered = own.asked and not own.are_samples
    return OtherModel(model, evaluator.answering(own.settings) if is_answered else evaluator)


def prediction_kind(config: ModelConfig) -> DatasetKind:
    """Return the kind of rows that a model is evaluated on."""
    if (labels := config.labels) is None:
        return DatasetKind.EMBEDDING if config.sentence else DatasetKind.EVALUATION
    return DatasetKind.VALUES if labels.problem is Problem.VALUE else DatasetKind.CLASSES


def _can_compare(metric: str, recipe: Recipe, own: Evaluator, other: OtherModel) -> bool:
    """Whether a metric means the same for another model. A loss needs the same tokens."""
    task, theirs = recipe.task, other.evaluator
    if theirs is None or metric not in task.metrics or not task.trains_given_tokens:
        return True
    has_reference = task.dataset_kind is not DatasetKind.EXAMPLES  # so prompts matter too
    return not has_reference and own.dataset.trains_same_tokens(theirs.dataset)
