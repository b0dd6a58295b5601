"""The rows that `eval` and `compare` score models on: a file's, or a recipe's validation rows."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from engine.data.chat.builtin_templates import BUILTIN_TEMPLATES
from engine.data.dataset import Dataset
from engine.data.formats.row_formats import DatasetKind
from engine.data.labels import Problem
from engine.data.sources import Source, matching_paths
from engine.data.tokenization.example_tokenizer import ExampleTokenizer
from engine.errors import InputError
from engine.events import silenced, warn
from engine.formats.huggingface import locate
from engine.formats.tokenizer import SavedTemplate
from engine.models.config import ModelConfig
from engine.train.checkpoints import STATE
from entrenar.api.arguments import refuse_given
from entrenar.data_reader import Columns, DataReader, run_folder
from entrenar.job.job import Job
from entrenar.job.tokenizer_setup import named_template
from entrenar.recipe.evaluation import Eval
from entrenar.recipe.loading import LoadedRecipe, RecipeSource, load_recipe
from entrenar.recipe.schema import Recipe, TemplateFrom
from entrenar.run.folder import RunFolder
from entrenar.run.pins import pinned
from entrenar.run.state import RunState
from entrenar.tasks.base import Task
from entrenar.tasks.reward import RewardTask


@dataclass(frozen=True)
class HeldOutRows:
    """Some rows, and the settings with which each model is to read them."""

    file: Path | None  # None: the validation rows of the recipe
    loaded: LoadedRecipe | None  # the caller's recipe, or else that of the last run named
    uses_recipe: bool  # for what is measured too, and not only for how a file is read
    column: Columns = None
    encoding: str | None = None
    system: str | None = None
    chat_template: str | None = None

    @classmethod
    def of(cls, models: Sequence[str], file: Path | None, recipe: RecipeSource | None) -> Self:
        if recipe is not None:
            return cls(file, load_recipe(recipe), uses_recipe=True)
        # Without a file, what is in a run's folder, such as its adapter or an export, names it too.
        parents = [] if file else [str(Path(x).parent) for x in models if Path(x).exists()]
        if run := next(filter(None, map(run_folder, reversed([*parents, *models]))), None):
            return cls(file, load_recipe(run / "recipe.yaml"), uses_recipe=file is None)
        if file is None:
            raise InputError("give ‹data› or ‹recipe›, as no run is named whose rows could be used")
        return cls(file, None, uses_recipe=False)

    @property
    def recipe(self) -> Recipe | None:
        """The recipe that says what is measured, if one does."""
        return self.loaded.recipe if self.loaded and self.uses_recipe else None

    @property
    def are_prompts(self) -> bool:
        """Whether the rows are those of a task that samples its answers."""
        return self.recipe is not None and self.recipe.task.dataset_kind is DatasetKind.PROMPTS

    @property
    def are_pairs(self) -> bool:
        """Whether the rows are known to be preference pairs, before they are read."""
        recipe = None if self.file else self.recipe
        return recipe is not None and recipe.task.dataset_kind is DatasetKind.PAIRS

    def scoring_task(self, config: ModelConfig, reader: DataReader) -> Task | None:
        """Return the task whose own metrics a model gets on these rows, if there is one."""
        task = self.loaded.recipe.task if self.loaded else None
        if config.labels and config.labels.problem is Problem.VALUE:
            task = task if isinstance(task, RewardTask) else RewardTask()
        if not task or not task.scores_in_eval or task.has_lm_head != config.has_lm_head:
            return None
        if self.file is None:
            return task if self.recipe and self.recipe.task is task else None
        if task.dataset_kind in (DatasetKind.VOTES, DatasetKind.SCORED_PAIRS):
            return task if reader.begins_with(self.file, task.dataset_kind) else None
        return task if self.recipe else None

    @property
    def files(self) -> list[Path]:
        """The files that are read, and so must not be replaced."""
        paths = matching_paths(str(self.file)) if self.file else []
        paths += [Path(self.chat_template)] if self.chat_template else []
        if loaded := self.loaded:
            inputs = filter(None, (loaded.origins.file, *loaded.recipe.input_paths()))
            paths += filter(Path.is_file, inputs)
        return paths

    @cached_property
    def job(self) -> Job:
        """The recipe's job. That of a run has the validation rows that the run had."""
        assert self.loaded is not None
        (recipe, origins), state = self.loaded, _state_beside(self.loaded.origins.file)
        recipe = pinned(recipe, state) if state else recipe
        unused = {"log": [], "export": [], "gates": {}, "eval": Eval(extract=recipe.eval.extract)}
        unused["data"] = recipe.data.model_copy(update={"test": None})
        with silenced():
            job = Job.prepare(LoadedRecipe(recipe.model_copy(update=unused), origins))
        if state and job.val and job.val.fingerprint != state.identity.fingerprints.get("val"):
            problem = "the data has changed since the run, so these are other validation rows"
            if recipe.data.splits_train:
                message = f"{problem}, which it may have trained on; give ‹data›"
                raise origins.error("data.val", message)
            warn(problem)
        return job

    def reader(self, tokenizer: ExampleTokenizer) -> DataReader:
        """Return the reader of these rows for a model's tokenizer."""
        reader = DataReader(tokenizer)
        if self.loaded:
            reader = DataReader.of_recipe(self.loaded.recipe, tokenizer, self.file)
        if self.chat_template:
            reader = reader.with_template(template_of(self.chat_template))
        if self.file is None:
            refuse_given("without ‹data›", column=self.column, encoding=self.encoding)
        return reader.with_options(self.column, self.encoding).with_system(self.system)

    def dataset(self, reader: DataReader, kind: DatasetKind) -> Dataset:
        if self.file:
            return reader.dataset(self.file, kind)
        assert self.loaded is not None
        if self.loaded.recipe.data.val is None or not (val := self.job.val):
            raise self.loaded.origins.error("data", "there is no data.val to score on; give ‹data›")
        sources: list[Source] = [replace(source, kind=kind) for source in val.selection()]
        if self.system is not None:
            sources = [replace(source, system=reader.system) for source in sources]
        return reader.load(sources, val.limit.for_same_rows(reader.tokenizer.max_length))


def template_setting(name: str) -> str | TemplateFrom:
    """Return the value of data.chat_template for a file, a built-in template or a model."""
    if (path := Path(name).expanduser()).is_file() or path.suffix in (".jinja", ".j2"):
        return os.fspath(path.absolute())
    if name.lower() in BUILTIN_TEMPLATES:
        return name.lower()
    return TemplateFrom.model_validate({"from": locate(name, Path.cwd())})


def template_of(name: str) -> SavedTemplate | None:
    try:
        return named_template(template_setting(name))
    except InputError as error:
        expected = f"a Jinja file, {', '.join(BUILTIN_TEMPLATES)} or a model that has a template"
        raise InputError(f"‹chat_template› must be {expected}: {error}") from None


def _state_beside(recipe: Path | None) -> RunState | None:
    """Return the latest state of the run whose recipe.yaml this is, if it is a run's."""
    if recipe is None or recipe.name != "recipe.yaml" or not run_folder(str(recipe.parent)):
        return None
    folder = RunFolder(recipe.parent)
    checkpoints = (checkpoint.folder / STATE for checkpoint in folder.checkpoints.all())
    return next((RunState.read(x) for x in (folder.state, *checkpoints) if x.exists()), None)
