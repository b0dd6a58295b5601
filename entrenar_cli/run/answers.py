"""A model's answers to a job's questions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

from engine.backends.protocol import Backend
from engine.data.encoding import Question
from engine.models.decoder import LanguageModel
from engine.models.generation import Sampling
from engine.ranks.team import ALONE, Team
from engine.runtime.program import Arena
from engine.train.matching import share_matching
from entrenar_cli.commands.generate import answer_all
from entrenar_cli.job import Job
from entrenar_cli.job.questions import SAMPLES
from entrenar_cli.terminal import Terminal

SAMPLE_TOKENS = range(16, 128)  # within it, a sample may be twice as long as the longest expected


@dataclass
class Answering:
    job: Job
    model: LanguageModel
    backend: Backend
    idle: Arena | None
    team: Team = ALONE  # that divides the questions of exact match

    def exact_match(self, terminal: Terminal) -> float:
        settings, questions = self.job.recipe.eval, self.job.questions
        self.team.meet()  # or the leader, if it is saving, would begin when the others have done
        own = questions[self.team.part_of(len(questions))]
        answers = self.team.gather(self._to(own, settings.max_new_tokens, terminal) if own else [])
        return share_matching(list(chain(*answers)), questions, settings.extract)

    def samples(self, terminal: Terminal) -> list[str]:
        questions, tokenizer = self.job.questions[:SAMPLES], self.job.encoder.tokenizer
        expected = max(len(tokenizer.encode(x.answer or "")[0]) for x in questions)
        tokens = min(max(2 * expected, SAMPLE_TOKENS.start), SAMPLE_TOKENS.stop)
        tokens = min(tokens, self.job.recipe.eval.max_new_tokens)
        return self._to(questions, tokens, replace(terminal, quiet=True))

    def _to(self, questions: Sequence[Question], tokens: int, terminal: Terminal) -> list[str]:
        encoder = self.job.encoder
        sampling = Sampling(
            tokens, encoder.stop_ids(), share_prefixes=self.job.recipe.training.share_prefixes
        )
        answers, _ = answer_all(
            self.model, self.backend, encoder, questions, sampling, terminal, self.idle
        )
        return [answer.text for answer in answers]
