"""The interface of a task: its recipe keys, its rows, its loss, its metrics and its rate."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from engine.data.dataset import Dataset
from engine.data.formats.row_formats import DatasetKind
from engine.data.labels import Labels
from engine.data.tokenization.example_tokenizer import ExampleTokenizer
from engine.formats.sentence_transformers import SentenceConfig
from engine.models.config import ModelConfig
from engine.train.objectives.base import Objective
from entrenar.recipe.sections import Section
from entrenar.tasks.learning_rates import SUPERVISED_RATES, LearningRates

if TYPE_CHECKING:
    from entrenar.recipe.origins import Origins
    from entrenar.recipe.schema import Recipe


class TaskInputs(NamedTuple):
    """What an objective is built from."""

    recipe: Recipe
    config: ModelConfig
    datasets: Sequence[Dataset]  # the training data, and then any validation and test data
    tokenizer: ExampleTokenizer
    steps: int


class Task(Section):
    """A kind of training. A subclass's fields are the keys of a recipe's `task` section."""

    name: str = ""

    dataset_kind: ClassVar[DatasetKind]
    metrics: ClassVar[tuple[str, ...]]  # of its objective; the first is the default best_metric
    step_metrics: ClassVar[tuple[str, ...]] = ()  # those of them that every step reports too
    scores_in_eval: ClassVar[bool] = False  # `eval` on its recipe gives these very metrics
    learning_rates: ClassVar[LearningRates] = SUPERVISED_RATES
    pinned_keys: ClassVar[tuple[str, ...]] = ()  # whose default a resumed run takes from its start
    # For `entrenar init`: keys of its own with a value and a comment, and the steps to aim for.
    starter_keys: ClassVar[Mapping[str, tuple[object, str]]] = {}
    enough_steps: ClassVar[int] = 50
    batch_size: ClassVar[int] = 8  # if the recipe sets none

    def objective(self, inputs: TaskInputs) -> Objective:
        """Build the objective, which computes the loss and the metrics."""
        raise NotImplementedError

    def check(self, recipe: Recipe, origins: Origins) -> None:
        """Refuse keys of the recipe that contradict this task."""

    def unused_keys(self, recipe: Recipe) -> Iterator[str]:
        """Yield the keys of other sections that have no effect with this task."""
        yield from () if self.trains_given_tokens else ["data.train_on"]
        if not self.uses_chat_template:
            yield from (f"data.{x}" for x in ("system", "chat_template", "chat_template_kwargs"))
            yield from ("data.date", *(f"{key}.system" for key in recipe.data.all_sources()))
        if not self.has_lm_head:
            yield from ("eval.extract", "eval.max_new_tokens", "eval.limit")
        if self.dataset_kind is DatasetKind.EMBEDDING:
            yield from (f"{key}.prompt_template" for key in ("data", *recipe.data.all_sources()))
        if self.dataset_kind is not DatasetKind.EXAMPLES:
            yield "training.batch_unit"
        if not self.has_head:
            yield "optimizer.head_lr_ratio"

    def head_labels(self, datasets: Sequence[Dataset], inherited: Labels | None) -> Labels | None:
        """Return what the task's head predicts, and fill in any keys that the data decides."""
        return None

    def sentence_config(self, start: ModelConfig) -> SentenceConfig | None:
        """Return how the task's model embeds a text, given the model that it starts from."""
        return None

    def code_references(self) -> Iterator[tuple[str, Section, str]]:
        """Yield each key that names a file.py:function, with its section and its name there."""
        return iter(())

    def model_references(self) -> Iterator[tuple[str, Section, str]]:
        """Yield each key that names another model, with its section and its name there."""
        return iter(())

    def eval_asks_exact_match(self, recipe: Recipe) -> bool:
        """Whether the `eval` section calls for exact match, where no other metric is named."""
        return recipe.eval.sets_answers

    @property
    def code_files(self) -> list[str]:
        """The Python files that its keys name."""
        return [getattr(x, name).rpartition(":")[0] for _, x, name in self.code_references()]

    @property
    def has_lm_head(self) -> bool:
        """Whether the model writes text."""
        return not self.has_head and self.dataset_kind is not DatasetKind.EMBEDDING

    @property
    def has_head(self) -> bool:
        """Whether the model predicts labels or rewards."""
        kinds = DatasetKind.CLASSES, DatasetKind.VALUES, DatasetKind.SCORED_PAIRS
        return self.dataset_kind in kinds

    @property
    def uses_chat_template(self) -> bool:
        return self.has_lm_head or self.dataset_kind is DatasetKind.SCORED_PAIRS

    @property
    def trains_given_tokens(self) -> bool:
        """Whether its rows hold the tokens that are trained."""
        return self.dataset_kind in (DatasetKind.EXAMPLES, DatasetKind.PAIRS, DatasetKind.VOTES)

    @property
    def examples_per_row(self) -> int:
        return 1

    @property
    def steps_per_batch(self) -> int:
        return 1

    @property
    def uses_extract(self) -> bool:
        """Whether `eval.extract` affects the training itself."""
        return False
