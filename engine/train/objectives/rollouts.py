"""What the objectives share that sample answers, or score examples, between steps."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from engine.data.batching.bounds import BatchBounds
from engine.data.examples import Example
from engine.generation.sampling import SamplingParams
from engine.generation.scheduler import generate_with
from engine.graph.dtypes import HostArray
from engine.seeds import Purpose, make_rng
from engine.train.objectives.base import InferenceContext, TrainerContext

SHORT_ANSWER = 16  # tokens; with such answers, a batch shares about as much as it ever does


def answered(row: Example, answer: Sequence[int] | HostArray, metadata: object = None) -> Example:
    """Return a prompt with an answer after it, of which only the answer is trained."""
    ids = np.append(row.ids, answer).astype(np.int32)
    return replace(row, ids=ids, loss_mask=np.arange(len(ids)) >= len(row), metadata=metadata)


def with_answers(prompts: BatchBounds, answers: int, new_tokens: int, limit: int) -> BatchBounds:
    """Return the bounds of a batch that has some answers to each prompt, within a length limit."""
    count, longest = prompts.sequences * answers, min(prompts.max_seqlen + new_tokens, limit)
    tokens = min(prompts.tokens * answers + count * new_tokens, count * longest)
    return BatchBounds(tokens, count, longest, longest, longest)


def with_short_answers(prompts: Sequence[Example], answers: int, new_tokens: int) -> list[Example]:
    """Return a batch whose answers all differ, from which to estimate the sharing of prefixes."""
    length = min(new_tokens, SHORT_ANSWER)
    return [answered(row, [token] * length) for row in prompts for token in range(answers)]


def reseeded(sampling: SamplingParams, number: int) -> SamplingParams:
    """Return the parameters with which the batch of this number is sampled."""
    seed = make_rng(sampling.seed, Purpose.SAMPLING, number).integers(2**63)
    return replace(sampling, seed=int(seed))


def sample_answers(
    model: InferenceContext, prompts: Sequence[Example], sampling: SamplingParams
) -> list[list[int]]:
    """Generate an answer to each prompt, with the stop token that ended it, if one did."""
    part = model.group.local_slice(len(prompts))
    own = [row.ids.tolist() for row in prompts[part]]
    answers: list[list[int]] = [[] for _ in own]
    for event in generate_with(model.kv_cache, own, sampling, first_index=part.start):
        answers[event.prompt].append(event.token)
    return list(chain(*model.group.all_gather_object(answers)))


def token_log_probs(
    trainer: TrainerContext, data: str, examples: Sequence[Example]
) -> list[HostArray]:
    """Return the log-probabilities of each example's trained tokens, on every rank."""
    numbers = {example: number for number, example in enumerate(examples)}
    own = [
        (numbers[example], values)
        for pack, (log_probs, _) in trainer.forward(data)(trainer.shard(examples))
        for example, values in zip(pack.examples, pack.by_example(log_probs), strict=True)
    ]
    found = dict(chain(*trainer.group.all_gather_object(own)))
    return [found[numbers[example]] for example in examples]
