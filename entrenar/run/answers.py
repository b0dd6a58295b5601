"""A model's answers to the validation prompts: their exact match, and samples for the report."""

from collections.abc import Sequence
from itertools import chain

from engine.backends.protocol import Backend
from engine.data.tokenization.example_tokenizer import Question
from engine.events import only_warnings
from engine.generation.sampling import SamplingParams
from engine.models.decoder import LanguageModel
from engine.runtime.program import Arena
from engine.train.exact_match import share_matching
from engine.train.trainer import Trainer
from entrenar.generation import answer_all
from entrenar.job.job import Job
from entrenar.job.questions import SAMPLES
from entrenar.run.state import Sample

SAMPLE_TOKENS = range(16, 128)  # within it, a sample may be twice as long as the longest expected


def exact_match(job: Job, trainer: Trainer) -> float:
    """Return the exact match of the model in training. The ranks divide the prompts."""
    group, model, arena = trainer.group, trainer.model, trainer.executor.arena
    group.barrier()  # or rank 0, if it is saving, would begin when the others have done
    own = job.questions[group.local_slice(len(job.questions))]
    answers = _answers(job, own, model, trainer.backend, arena) if own else []
    everyones = list(chain(*group.all_gather_object(answers)))
    return share_matching(everyones, job.questions, job.recipe.eval.extract)


def exact_match_of_saved(job: Job, model: LanguageModel, backend: Backend) -> float:
    """Return the exact match of a model that was loaded from a finished run."""
    answers = _answers(job, job.questions, model, backend)
    return share_matching(answers, job.questions, job.recipe.eval.extract)


def samples(job: Job, trainer: Trainer) -> list[Sample]:
    """Return a few answers from after and before the training. It reloads the initial weights.

    Those from before are generated last, so that they do not delay the first step.
    """
    questions, tokenizer = job.questions[:SAMPLES], job.tokenizer.raw
    expected = max(len(tokenizer.encode(x.answer or "")[0]) for x in questions)
    tokens = min(max(2 * expected, SAMPLE_TOKENS.start), SAMPLE_TOKENS.stop)
    model, backend, arena = trainer.model, trainer.backend, trainer.executor.arena
    with only_warnings():
        after = _answers(job, questions, model, backend, arena, tokens)
        trainer.executor.load(trainer.initial_weights())
        before = _answers(job, questions, model, backend, arena, tokens)
    return [
        Sample(prompt=tokenizer.decode(ids, markers=True), expected=x or "", before=old, after=new)
        for (ids, x), old, new in zip(questions, before, after, strict=True)
    ]


def _answers(
    job: Job,
    questions: Sequence[Question],
    model: LanguageModel,
    backend: Backend,
    arena: Arena | None = None,
    most_tokens: int | None = None,
) -> list[str]:
    recipe = job.recipe
    tokens = min(filter(None, (recipe.eval.max_new_tokens, most_tokens)))
    share_prefixes = recipe.training.share_prefixes
    sampling = SamplingParams(tokens, job.tokenizer.stop_ids(), share_prefixes=share_prefixes)
    answers, _ = answer_all(model, backend, job.tokenizer, questions, sampling, arena)
    return [answer.text for answer in answers]
