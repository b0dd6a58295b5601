"""The task of distilling a teacher into the model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from engine.data.dataset import Dataset
from engine.data.formats.row_formats import DatasetKind
from engine.data.tokenization.example_tokenizer import ExampleTokenizer
from engine.errors import InputError
from engine.events import info, warn
from engine.generation.sampling import SamplingParams
from engine.models.frozen import FrozenModel, Quantization
from engine.models.pretrained import PretrainedModel
from engine.models.runnable import Runnable, peek_runnable
from engine.train.objectives.distill import Distill
from entrenar.recipe.origins import Origins
from entrenar.recipe.sections import Count, Section, Text, short_for
from entrenar.tasks.base import Task, TaskInputs

if TYPE_CHECKING:
    from entrenar.recipe.schema import Recipe

Share = Annotated[float, Field(ge=0, le=1)]
OTHER_VOCABULARY = (
    "instead, write its answers with `entrenar generate TEACHER --data FILE`, "
    "and train on those with task: sft and data.columns: {completion: generated}"
)


class Teacher(Section):
    """The model that is distilled. `auto` is the student's format, if they have the same base."""

    path: Text
    revision: Text = "main"
    quantize: Literal["auto"] | Quantization = "auto"


class DistillTask(Task):
    """Learning a teacher's next-token distribution, on given answers or on the student's own."""

    name: Literal["distill"] = "distill"
    teacher: Annotated[Teacher, short_for("path")] | None = None
    beta: Share = 1.0
    on_policy: Share = 1.0
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    max_new_tokens: Count = 256

    metrics = ("eval_loss",)
    scores_in_eval = True
    enough_steps = 200
    starter_keys: ClassVar = {
        "beta": (1, "1 is the reverse KL divergence, and 0 the forward one"),
        "on_policy": (1, "the share of steps on the student's own answers, and not the rows'"),
        "max_new_tokens": (256, "the longest of those"),
    }

    @property
    def dataset_kind(self) -> DatasetKind:  # type: ignore[override]
        return DatasetKind.PROMPTS if self.on_policy == 1 else DatasetKind.EXAMPLES

    def check(self, recipe: Recipe, origins: Origins) -> None:
        if self.teacher is None:
            raise origins.error("task", "distill needs task.teacher, the model to learn from")
        if Path(self.teacher.path).is_absolute() and self.teacher.revision != "main":
            message = "task.teacher.revision has no effect on a model in a folder"
            raise origins.error("task.teacher.revision", message)
        if not self.on_policy and self.max_new_tokens != DistillTask().max_new_tokens:
            message = "task.max_new_tokens has no effect while task.on_policy is 0"
            raise origins.error("task.max_new_tokens", message)
        if self.on_policy == 1 and recipe.data.overlong == "truncate":
            raise origins.error("data.overlong", "a truncated prompt cannot be answered; use drop")
        if 0 < self.on_policy < 1 and recipe.data.train_on == "all":
            message = "with data.train_on: all, a row has no prompt to sample an answer to"
            raise origins.error("data.train_on", message)

    def model_references(self) -> Iterator[tuple[str, Section, str]]:
        yield from [("task.teacher.path", self.teacher, "path")] if self.teacher else ()

    def eval_asks_exact_match(self, recipe: Recipe) -> bool:
        """Whether `eval` calls for it. `eval.limit` does not, where validation uses that too."""
        is_set = recipe.eval.max_new_tokens != type(recipe.eval)().max_new_tokens
        return (
            bool(is_set or recipe.eval.extract) if self.on_policy == 1 else recipe.eval.sets_answers
        )

    def objective(self, inputs: TaskInputs) -> Distill:
        recipe, ours = inputs.recipe, inputs.tokenizer
        teacher = self._open_teacher(recipe)
        theirs = teacher.tokenizer().reading_like(ours)
        require_same_vocabulary(ours, theirs, teacher.name)
        for dataset in inputs.datasets:
            self._check_rows(dataset, theirs)
        _compare_templates(inputs.datasets[0], ours, theirs)
        if 0 < self.on_policy * inputs.steps < 1:
            warn("task.on_policy is so low that no step of this run samples its answers")
        training, stops = recipe.training, ours.stop_ids() if self.on_policy else ()
        options = self.temperature, training.seed, training.share_prefixes
        vocab_size = min(ours.vocab_size, theirs.vocab_size)
        sampling = SamplingParams(self.max_new_tokens, stops, *options, vocab_size=vocab_size)
        context = min(ours.max_length, theirs.max_length)
        return Distill(teacher, self.beta, self.on_policy, sampling, context, recipe.eval.limit)

    def _open_teacher(self, recipe: Recipe) -> FrozenModel:
        """Open the teacher, and fill in its commit and its format."""
        assert self.teacher is not None
        section, student = self.teacher, recipe.model
        source = open_teacher(section.path, section.revision)
        base = source.base if isinstance(source, PretrainedModel) else None
        has_same_base = bool(base and base.name == student.path)
        if base and not source.adapter:
            section.revision = base.revision or section.revision
        if source.config.saved_in_nf4 and section.quantize not in ("auto", "nf4"):
            raise InputError(
                "this teacher is saved in NF4, so it has no other format", section.path
            )
        quantize = section.quantize
        if quantize == "auto":
            is_nf4 = source.config.saved_in_nf4 or (
                source.adapter and source.adapter.trained_on_nf4
            )
            quantize = "nf4" if is_nf4 else student.quantize if has_same_base else "none"
        shares = has_same_base and recipe.lora and quantize == student.quantize
        form = "" if quantize == "none" else f" in {quantize}"
        info(f"teacher {section.path}{form}" + ", on the student's base weights" * bool(shares))
        is_continued = recipe.lora and recipe.lora.init_from
        if has_same_base and quantize == student.quantize and not (source.adapter or is_continued):
            warn("task.teacher is the model that the student starts as, so it has nothing to teach")
        return FrozenModel(section.path, source, quantize)

    def _check_rows(self, dataset: Dataset, teacher: ExampleTokenizer) -> None:
        longest = dataset.examples[int(dataset.examples.lengths.argmax())]
        if len(longest) > teacher.max_length - (self.on_policy == 1):
            problem = f"the row has {len(longest):,} tokens, too many for the teacher's context"
            advice = f"set data.max_length below {teacher.max_length:,}, with data.overlong"
            raise InputError(f"{problem}; {advice}", longest.file, longest.line)
        if (token := int(dataset.token_ids.max())) >= teacher.vocab_size:
            raise InputError(f"the teacher has no token id {token}", longest.file)
        if self.on_policy and "text" in dataset.total("formats"):
            problem = "a text has no prompt to sample an answer to; set task.on_policy to 0"
            raise InputError(problem, longest.file)


def open_teacher(name: str, revision: str | None = None) -> Runnable:
    if not (source := peek_runnable(name, revision)).config.has_lm_head:
        raise InputError("this model writes no text, so it cannot be a teacher", name)
    return source


def require_same_vocabulary(ours: ExampleTokenizer, theirs: ExampleTokenizer, name: str) -> None:
    """Refuse a teacher whose ids mean other tokens. Rows of a head beyond those are padding."""
    if not (ours.has_tokenizer and theirs.has_tokenizer):
        return
    own, other = ours.raw.texts(), theirs.raw.texts()
    if differing := [x for x in own | other if own.get(x) != other.get(x)]:
        first, second = (repr(x[i]) if (i := min(differing)) in x else "none" for x in (other, own))
        example = f"token {min(differing)} is {first} there, and {second} here"
        problem = f"the teacher has another vocabulary than the student ({example})"
        raise InputError(f"{problem}; {OTHER_VOCABULARY}", name)


def _compare_templates(train: Dataset, ours: ExampleTokenizer, theirs: ExampleTokenizer) -> None:
    """Warn if the teacher is used to another prompt than the student's, which it will be given."""
    if not (theirs.has_tokenizer and theirs.raw.template):
        return
    with suppress(InputError):  # its template need not take every row
        (record,) = train.records(ours, 1)
        if not np.array_equal(ours.example(record.row).ids, theirs.example(record.row).ids):
            advice = "to give both the teacher's, set data.chat_template to {from: TEACHER}"
            warn(f"the teacher has another chat template than the student's; {advice}")
