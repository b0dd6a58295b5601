"""The task of supervised fine-tuning, which is the default."""

from typing import Literal

from engine.data.formats.row_formats import DatasetKind
from engine.train.objectives.sft import Sft
from entrenar.tasks.base import Task, TaskInputs


class SftTask(Task):
    """Supervised fine-tuning on conversations, completions or text."""

    name: Literal["sft"] = "sft"

    dataset_kind = DatasetKind.EXAMPLES
    metrics = ("eval_loss",)

    def objective(self, inputs: TaskInputs) -> Sft:
        return Sft()
