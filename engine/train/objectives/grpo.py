"""GRPO (group relative policy optimization)."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from engine.backends.protocol import Backend
from engine.data.batching.bounds import BatchBounds
from engine.data.batching.layout import padded
from engine.data.batching.packing import Pack
from engine.data.examples import Example
from engine.generation.sampling import SamplingParams
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.models.language_model import LanguageModel
from engine.ops.elementwise import clamp, exp, where
from engine.ops.losses import LARGEST_LOG_RATIO, clipped_surrogate
from engine.train.objectives import base, rollouts
from engine.train.objectives.base import (
    Batch,
    InferenceContext,
    Objective,
    Requirements,
    RowResult,
    TrainerContext,
)
from engine.train.reward_model import RewardModel
from engine.train.rewards import RewardScorer, normalized
from engine.train.statistics import Statistic, mean

# The columns of an answer's metadata, which has a row for each token.
ADVANTAGE, OLD, START = range(3)


@dataclass
class Grpo(Objective):
    """PPO's clipped loss on rollouts, with advantages relative to each prompt's group of answers.

    It is averaged over all the answers' tokens, and has TRL's estimate of the KL divergence.
    """

    scorer: RewardScorer
    sampling: SamplingParams
    max_length: int
    generations: int
    beta: float
    epsilon: float
    eval_limit: int | None
    repeats: int

    operand_specs = (base.PER_ROW,) * 4
    is_online = is_on_policy = True

    def __post_init__(self) -> None:
        self.logged = ("kl",) if self.beta else ()
        functions = (reward.score for reward in self.scorer.rewards)
        self.reward_models = [x for x in functions if isinstance(x, RewardModel)]
        self.frozen_models = [x.model for x in self.reward_models]

    def outputs(
        self, model: LanguageModel, hidden: Tensor, labels: Tensor, dropout_keys: Tensor | None
    ) -> Sequence[Tensor]:
        return model.lm_head.score(hidden, labels, dropout_keys, self.sampling.temperature)

    def operands(self, pack: Pack, totals: base.Totals) -> list[HostArray]:
        notes = padded(np.concatenate([x.metadata for x in pack.examples]), len(pack.rows))
        return [totals.row_weights(pack), *notes.T]

    def terms(self, outputs: Sequence[Tensor], operands: Sequence[Tensor]) -> dict[str, Tensor]:
        weights, advantage, old, start = operands
        new = where(weights > 0, outputs[0], 0)
        old = old if self.repeats > 1 else new.detach()
        loss = -(clipped_surrogate(new, old, advantage, self.epsilon) * weights).sum()
        if not self.beta:
            return {"loss": loss}
        gap, drift = (clamp(x, max=LARGEST_LOG_RATIO) for x in (start - new, new - old))
        kl = ((exp(gap) - gap - 1) * exp(drift) * weights).sum()
        return {"loss": loss + self.beta * kl, "kl": kl}

    def bounds(self, rows: BatchBounds, samples: Sequence[Sequence[Example]]) -> BatchBounds:
        sizes = self.generations, self.sampling.max_new_tokens
        batches = [rollouts.with_short_answers(batch, *sizes) for batch in samples]
        return super().bounds(rollouts.with_answers(rows, *sizes, self.max_length), batches)

    def device_bytes(self, backend: Backend) -> int:
        return sum(model.device_bytes(backend) for model in self.reward_models)

    def requirements(self, train: BatchBounds, val: BatchBounds | None) -> Requirements:
        val_length = val.max_seqlen + self.sampling.max_new_tokens if val else 0
        capacity = min(max(train.max_seqlen, val_length), self.max_length)
        forward = ("train",) * (self.repeats > 1) + ("start",) * bool(self.beta)
        return Requirements(forward, kv_cache=(train.sequences, capacity))

    def make_batch(self, trainer: TrainerContext, step: int, rows: Sequence[Example]) -> Batch:
        prompts = [row for row in rows for _ in range(self.generations)]
        if self.state_dict.get("turn") != (turn := (step - 1) // self.repeats):
            self.state_dict = {"turn": np.array(turn), **self._roll_out(trainer, turn, prompts)}
        answers = np.split(self.state_dict["ids"], self.state_dict["ends"])
        notes = np.split(self.state_dict["notes"], self.state_dict["ends"])
        examples = list(map(rollouts.answered, prompts, answers, notes))
        busy = [x for x in examples if self._has_effect(x)]
        idle = [x for x in examples if not self._has_effect(x)]
        return Batch(busy, idle, json.loads(str(self.state_dict["scores"])))

    def evaluate(
        self, model: InferenceContext, rows: Sequence[Example], step: int, advance: base.Advance
    ) -> list[RowResult]:
        """Score one greedy answer to each prompt, up to `eval_limit`."""
        prompts = list(rows[: self.eval_limit])
        answers = rollouts.sample_answers(model, prompts, replace(self.sampling, temperature=0))
        advance(len(rows))
        score = partial(self.scorer.row_results, prompts, answers, step, model.backend)
        return model.group.broadcast_object(score)

    def statistics(self, results: Sequence[RowResult]) -> dict[str, Statistic]:
        def known_mean(name: str) -> Statistic:
            values = base.column(results, name)
            return mean([x or 0 for x in values], [x is not None for x in values])

        return {name: known_mean(name) for name in results[0] if name.startswith("reward")}

    def _has_effect(self, answer: Example) -> bool:
        return bool(self.beta or answer.metadata[0, ADVANTAGE])

    def _roll_out(
        self, trainer: TrainerContext, turn: int, prompts: list[Example]
    ) -> dict[str, HostArray]:
        """Sample and score answers. Return them end to end, with a row of values for each token."""
        answers = rollouts.sample_answers(trainer, prompts, rollouts.reseeded(self.sampling, turn))
        score = partial(self.scorer, prompts, answers, turn * self.repeats, trainer.backend)
        rewards, scores = trainer.group.broadcast_object(score)
        advantages, deviation = normalized(rewards, self.generations)
        lengths = list(map(len, answers))
        scores |= {"reward_std": deviation, "answer_tokens": float(np.mean(lengths))}

        ends, notes = np.cumsum(lengths), np.zeros((sum(lengths), 3), np.float32)
        notes[:, ADVANTAGE] = np.repeat(advantages, lengths)
        examples = list(map(rollouts.answered, prompts, answers))
        if self.repeats > 1:
            notes[:, OLD] = np.concatenate(rollouts.token_log_probs(trainer, "train", examples))
        if self.beta:
            notes[:, START] = np.concatenate(rollouts.token_log_probs(trainer, "start", examples))
        ids = np.concatenate(answers)
        return {"ids": ids, "ends": ends, "notes": notes, "scores": np.array(json.dumps(scores))}
