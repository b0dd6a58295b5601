"""The tasks that a recipe can name. To add one, write its `Task` and list it here."""

from contextlib import suppress
from typing import Any, Literal

from pydantic import ValidationError, create_model
from pydantic_core import InitErrorDetails, PydanticCustomError

from entrenar.recipe.sections import Section
from entrenar.tasks.base import Task
from entrenar.tasks.classify import ClassifyTask
from entrenar.tasks.distill import DistillTask
from entrenar.tasks.embed import EmbedTask
from entrenar.tasks.grpo import GrpoTask
from entrenar.tasks.kto import KtoTask
from entrenar.tasks.preference import DpoTask, OrpoTask, SimpoTask
from entrenar.tasks.regress import RegressTask
from entrenar.tasks.reward import RewardTask
from entrenar.tasks.sft import SftTask

_CLASSES = (
    *(SftTask, DpoTask, OrpoTask, SimpoTask, KtoTask, GrpoTask, DistillTask),
    *(ClassifyTask, RegressTask, RewardTask, EmbedTask),
)
TASKS: dict[str, type[Task]] = {task.model_fields["name"].default: task for task in _CLASSES}
VALIDATION_METRICS = tuple(dict.fromkeys(x for task in TASKS.values() for x in task.metrics))

_NAME: Any = Literal[*TASKS], SftTask().name
_Name: Any = create_model("Name", __base__=Section, name=_NAME)


def parse_task(section: Any) -> Any:
    """Return the `Task` that a recipe's section names. Other tasks' keys may restate a default."""
    if not isinstance(section, dict):
        return section
    name = _Name.model_validate({k: x for k, x in section.items() if k == "name"}).name
    own = {key: x for key, x in section.items() if (key, x) != ("beta", None)}
    for key in [x for x in own if x not in TASKS[name].model_fields]:
        if owners := [task for task in TASKS.values() if key in task.model_fields]:
            given = {key: own.pop(key)}
            if not _is_default(given, owners):
                problem = PydanticCustomError("no_effect", "with the task {name}", {"name": name})
                details = InitErrorDetails(type=problem, loc=(key,), input=given[key])
                raise ValidationError.from_exception_data("task", [details])
    return TASKS[name].model_validate(own)


def _is_default(given: dict[str, Any], owners: list[type[Task]]) -> bool:
    """Whether a key's value is the default of every task that would accept it, and one would."""
    agreements = []
    for task in owners:
        with suppress(ValidationError):
            agreements.append(task.model_validate(given).model_dump() == task().model_dump())
    return bool(agreements) and all(agreements)
