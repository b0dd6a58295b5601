"""Knowledge distillation: a student learns a teacher's distribution of the next token."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from engine.data.batching.bounds import BatchBounds
from engine.data.batching.packing import Pack
from engine.data.examples import Example
from engine.generation.sampling import SamplingParams
from engine.graph import tape
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.models.frozen import DeviceModel, FrozenModel
from engine.models.inputs import ModelInputs
from engine.models.language_model import LanguageModel
from engine.ops.indexing import take_rows
from engine.ops.linear_divergence import head_divergence
from engine.train.objectives import rollouts
from engine.train.objectives.base import (
    Advance,
    Batch,
    InferenceContext,
    Objective,
    Requirements,
    RowResult,
    TrainerContext,
    column,
    last_states,
)
from engine.train.statistics import Statistic, mean


@dataclass
class Distill(Objective):
    """The mean divergence over the tokens of answers, which are the rows' or the student's own.

    A share `on_policy` of the steps, evenly spaced, sample their answers.
    """

    teacher: FrozenModel
    beta: float  # see `engine.ops.linear_divergence`
    on_policy: float
    sampling: SamplingParams  # its temperature is that of the divergence too
    max_length: int
    eval_limit: int | None
    on_device: DeviceModel | None = None  # the teacher, after `with_models`

    def __post_init__(self) -> None:
        self.is_online = self.is_on_policy = self.on_policy > 0
        self.frozen_models = self.models_in_graph = [self.teacher]

    def with_models(self, build: Callable[[FrozenModel], DeviceModel]) -> "Distill":
        return replace(self, on_device=build(self.teacher))

    def load_models(self) -> None:
        assert self.on_device is not None
        self.on_device.load()

    def forward(
        self, model: LanguageModel, inputs: ModelInputs, rows: Tensor, labels: Tensor
    ) -> Sequence[Tensor]:
        assert self.on_device is not None
        teacher, temperature = self.on_device.network, self.sampling.temperature
        ours = model.lm_head.inputs(*last_states(model, inputs, rows), temperature)
        with tape.no_grad(), tape.without_blocks():
            hidden = teacher.model(inputs._replace(dropout_keys=None, router_outputs=None))
            theirs = teacher.lm_head.inputs(take_rows(hidden, rows), None, temperature)
        return [head_divergence(ours, theirs, self.beta)]

    def terms(self, outputs: Sequence[Tensor], operands: Sequence[Tensor]) -> dict[str, Tensor]:
        return {"loss": (outputs[0] * operands[0]).sum()}

    def bounds(self, rows: BatchBounds, samples: Sequence[Sequence[Example]]) -> BatchBounds:
        if self.on_policy == 1:
            samples = [rollouts.with_short_answers(x, 1, self._new_tokens) for x in samples]
        return super().bounds(self._with_answers(rows) if self.on_policy else rows, samples)

    def val_bounds(self, rows: BatchBounds) -> BatchBounds:
        return self._with_answers(rows) if self.on_policy == 1 else rows

    def requirements(self, train: BatchBounds, val: BatchBounds | None) -> Requirements:
        capacity = max(train.max_seqlen, val.max_seqlen if val else 0)
        return Requirements(kv_cache=(train.sequences, capacity) if self.on_policy else None)

    def make_batch(self, trainer: TrainerContext, step: int, rows: Sequence[Example]) -> Batch:
        # They are rounded first, since 0.57 times 100 is a little under 57.
        before, after = (math.floor(round(x * self.on_policy, 6)) for x in (step - 1, step))
        if before == after:
            return Batch(rows)
        examples = self._sampled(trainer, rows, rollouts.reseeded(self.sampling, step))
        tokens = float(np.mean([x.trained_count for x in examples]))
        return Batch(examples, scores={"answer_tokens": tokens})

    def evaluate(
        self, model: InferenceContext, rows: Sequence[Example], step: int, advance: Advance
    ) -> list[RowResult]:
        """Score the rows' answers. If all steps sample, score one sample for `eval_limit` rows."""
        if self.on_policy == 1:
            rows = self._sampled(model, rows[: self.eval_limit], self.sampling)
        return super().evaluate(model, rows, step, advance)

    def row_results(self, pack: Pack, outputs: Sequence[HostArray]) -> list[RowResult]:
        losses = pack.by_example(outputs[0].astype(np.float64))
        return [{"loss": float(x.mean()), "tokens": len(x)} for x in losses]

    def statistics(self, results: Sequence[RowResult]) -> dict[str, Statistic]:
        return {"eval_loss": mean(column(results, "loss"), column(results, "tokens"))}

    @property
    def _new_tokens(self) -> int:
        return self.sampling.max_new_tokens

    def _with_answers(self, rows: BatchBounds) -> BatchBounds:
        return rollouts.with_answers(rows, 1, self._new_tokens, self.max_length)

    def _sampled(
        self, model: InferenceContext, rows: Sequence[Example], sampling: SamplingParams
    ) -> list[Example]:
        """Return the rows with the student's answers, in place of their last if they have one."""
        prompts = [x.truncated(x.last_answer.start) if x.trained_count else x for x in rows]
        answers = rollouts.sample_answers(model, prompts, sampling)
        return list(map(rollouts.answered, prompts, answers))
