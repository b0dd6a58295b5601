"""GRPO: sample a group of answers to each prompt, and favour those that earn more than the others.

The loss is PPO's clipped one, averaged over all the answers' tokens, with TRL's estimate of the KL.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from engine.data.demand import Demand
from engine.data.examples import Example
from engine.data.layout import padded
from engine.data.packing import Pack
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.models.decoder import LanguageModel
from engine.models.generation import Sampling, generate_with
from engine.ops.elementwise import clamp, exp, where
from engine.ops.losses import LARGEST_LOG_RATIO, clipped_surrogate
from engine.seeds import Purpose, stream
from engine.train.objectives.base import PER_ROW, Lesson, Needs, Objective, Pupil, Scores, Totals
from engine.train.rewards import Judge, advantages

SHORT_ANSWER = 16  # tokens; with such answers, a group shares about as much as it ever does
ADVANTAGE, OLD, START = range(3)  # the columns of an answer's note, which has a row for each token


def _answered(row: Example, answer: Sequence[int] | HostArray, note: object = None) -> Example:
    ids = np.append(row.ids, answer).astype(np.int32)
    return replace(row, ids=ids, trained=np.arange(len(ids)) >= len(row), note=note)


@dataclass
class Grpo(Objective):
    judge: Judge
    sampling: Sampling
    context: int
    generations: int
    beta: float
    epsilon: float
    eval_limit: int | None
    repeats: int

    operand_specs = (PER_ROW,) * 4

    def __post_init__(self) -> None:
        self.logged = ("kl",) if self.beta else ()

    def outputs(
        self, model: LanguageModel, hidden: Tensor, labels: Tensor, dropout_keys: Tensor | None
    ) -> Sequence[Tensor]:
        return model.lm_head.score(hidden, labels, dropout_keys, self.sampling.temperature)

    def operands(self, pack: Pack, totals: Totals) -> list[HostArray]:
        notes = padded(np.concatenate([x.note for x in pack.examples]), len(pack.rows))
        return [totals.row_shares(pack), *notes.T]

    def terms(self, outputs: Sequence[Tensor], operands: Sequence[Tensor]) -> dict[str, Tensor]:
        shares, advantage, old, start = operands
        new = where(shares > 0, outputs[0], 0)
        old = old if self.repeats > 1 else new.detach()
        loss = -(clipped_surrogate(new, old, advantage, self.epsilon) * shares).sum()
        if not self.beta:
            return {"loss": loss}
        gap, drift = (clamp(x, max=LARGEST_LOG_RATIO) for x in (start - new, new - old))
        kl = ((exp(gap) - gap - 1) * exp(drift) * shares).sum()
        return {"loss": loss + self.beta * kl, "kl": kl}

    def demand(self, rows: Demand, samples: Sequence[Sequence[Example]]) -> Demand:
        new, count = self.sampling.max_new_tokens, rows.sequences * self.generations
        longest = min(rows.longest + new, self.context)
        tokens = min(rows.tokens * self.generations + count * new, count * longest)
        answers = [[token] * min(new, SHORT_ANSWER) for token in range(self.generations)]
        lessons = [[_answered(row, x) for row in batch for x in answers] for batch in samples]
        return super().demand(Demand(tokens, count, longest, longest, longest), lessons)

    def needs(self, train: Demand, val: Demand | None) -> Needs:
        capacity = max(train.longest, val.longest + self.sampling.max_new_tokens if val else 0)
        forward = ("train",) * (self.repeats > 1) + ("start",) * bool(self.beta)
        return Needs(forward, cache=(train.sequences, min(capacity, self.context)))

    def lesson(self, pupil: Pupil, step: int, rows: Sequence[Example]) -> Lesson:
        prompts, turn = (
            [row for row in rows for _ in range(self.generations)],
            (step - 1) // self.repeats,
        )
        if self.memory.get("turn") != turn:
            self.memory = self._roll_out(pupil, turn, prompts)
        answers, notes = (
            np.split(self.memory[x], self.memory["ends"])[:-1] for x in ("ids", "notes")
        )
        examples = list(map(_answered, prompts, answers, notes))
        is_idle = [not self.beta and not note[0, ADVANTAGE] for note in notes]
        scores = self.judge.scores(self.memory["rewards"], self.generations)
        scores["answer_tokens"] = len(self.memory["ids"]) / len(answers)
        busy, idle = (
            [x for x, y in zip(examples, is_idle, strict=True) if y == z] for z in (False, True)
        )
        return Lesson(busy, idle, scores)

    def validate(self, pupil: Pupil, step: int, rows: Sequence[Example]) -> Scores:
        """On one greedy answer to each."""
        prompts = list(rows[: self.eval_limit])
        answers = _answers(pupil, prompts, replace(self.sampling, temperature=0))
        return self.judge.scores(self.judge(prompts, answers, step))

    def _roll_out(self, pupil: Pupil, turn: int, prompts: list[Example]) -> dict[str, HostArray]:
        seed = int(stream(self.sampling.seed, Purpose.SAMPLING, turn).integers(2**63))
        answers = _answers(pupil, prompts, replace(self.sampling, seed=seed))
        rewards, lengths = (
            self.judge(prompts, answers, turn * self.repeats),
            list(map(len, answers)),
        )
        ends, notes = np.cumsum(lengths), np.zeros((sum(lengths), 3), np.float32)
        notes[:, ADVANTAGE] = np.repeat(
            advantages(self.judge.totals(rewards), self.generations), lengths
        )
        examples = list(map(_answered, prompts, answers, np.split(notes, ends)))
        for column, data, is_used in (
            (OLD, "train", self.repeats > 1),
            (START, "start", self.beta),
        ):
            for pack, (log_probs, _) in pupil.forward(data)(examples) if is_used else ():
                for example, values in zip(pack.examples, pack.by_example(log_probs), strict=True):
                    example.note[:, column] = values
        ids = np.concatenate(answers)
        return {
            "turn": np.array(turn),
            "ids": ids,
            "ends": ends,
            "notes": notes,
            "rewards": rewards,
        }


def _answers(pupil: Pupil, prompts: Sequence[Example], sampling: Sampling) -> list[list[int]]:
    """Each with the token that ended it, if one did."""
    answers: list[list[int]] = [[] for _ in prompts]
    for event in generate_with(pupil.cache, [row.ids.tolist() for row in prompts], sampling):
        answers[event.prompt].append(event.token)
    return answers
