"""The task of classifying a text, with one label or several."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from engine.data.dataset import Dataset
from engine.data.formats.row_formats import DatasetKind
from engine.data.labels import Labels, Problem, class_name
from engine.errors import InputError
from engine.train.objectives.classify import Classify
from entrenar.data.labels import chosen_labels, classification, first_index_label, report_labels
from entrenar.tasks.base import Task, TaskInputs
from entrenar.tasks.learning_rates import HEAD_RATES


def _class_names(labels: Any) -> Any:
    if isinstance(labels, list) and any(isinstance(name, bool) for name in labels):
        raise ValueError("should have names such as 'no' and 'true' in quotes")
    try:
        names = list(map(class_name, labels)) if isinstance(labels, list) else []
    except InputError:
        names = []
    if labels is not None and not 1 < len(set(names)) == len(names):
        raise ValueError("should be a list of two or more different names")
    return names or None


class ClassifyTask(Task):
    """Classification by a head on a text, or on a pair of texts."""

    name: Literal["classify"] = "classify"
    labels: Annotated[list[Any] | None, BeforeValidator(_class_names)] = None
    multi_label: bool | None = None

    dataset_kind = DatasetKind.CLASSES
    metrics = ("eval_loss", "accuracy", "macro_f1", "matthews")
    learning_rates = HEAD_RATES
    enough_steps = 2000

    def head_labels(self, datasets: Sequence[Dataset], inherited: Labels | None) -> Labels:
        labels = chosen_labels(self.labels, self.multi_label, train := datasets[0], inherited)
        if not self.labels and (use := first_index_label(labels, datasets)):
            problem = "this label is a number that names no class"
            raise InputError(f"{problem}; task.labels would give their order", use.file, use.line)
        self.labels, self.multi_label = list(labels.names), labels.problem is Problem.SEVERAL
        report_labels(labels, train)
        return labels

    def objective(self, inputs: TaskInputs) -> Classify:
        assert inputs.config.labels is not None
        return classification(inputs.config.labels, inputs.datasets)
