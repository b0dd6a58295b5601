"""Measuring a model on held-out examples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from engine.backends.protocol import Backend
from engine.data.examples import Example
from engine.data.packing import PACK_SPECS, Limits, Packer
from engine.graph import tape
from engine.graph.graph import Graph, trace
from engine.models.decoder import LanguageModel
from engine.runtime.program import Program
from engine.train.sft import score_pack


class Scores(NamedTuple):
    """Means over the trained tokens."""

    loss: float
    token_accuracy: float


def graph(model: LanguageModel, limits: Limits) -> Graph:
    with tape.no_grad():
        return trace(lambda *pack: score_pack(model, limits, pack, None), PACK_SPECS)


@dataclass(frozen=True)
class Evaluator:
    examples: Sequence[Example]
    packer: Packer
    program: Program

    @staticmethod
    def alone(model: LanguageModel, examples: Sequence[Example], backend: Backend) -> "Evaluator":
        packs = Packer.for_reading(examples, backend.micro_tokens, backend)
        program = Program.alone(graph(model, packs.limits), backend, packs.limits.sizes)
        return Evaluator(examples, packs, program)

    def __call__(self, advance: Callable[[int], None] = lambda examples: None) -> Scores:
        loss, right, count = 0.0, 0, 0
        for pack in self.packer.read(self.examples):
            log_probs, likeliest = self.program(*pack.tokens, pack.rows, pack.labels)
            loss -= float(log_probs[: pack.trained].sum(dtype=np.float64))
            right += int((likeliest == pack.labels)[: pack.trained].sum())
            count += pack.trained
            advance(len(pack.examples))
        return Scores(loss / count, right / count)
