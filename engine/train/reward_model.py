"""A reward model as one of the reward functions that score sampled answers."""

import math
from collections.abc import Sequence
from functools import cache

from engine.backends.protocol import Backend
from engine.data import rows
from engine.data.batching.bounds import BatchBounds
from engine.data.batching.packing import INFERENCE_GROUP, Packer, inference_groups
from engine.data.examples import Example
from engine.data.formats.row_formats import CHAT_FIELDS, DatasetKind
from engine.data.formats.row_parser import RowParser
from engine.data.values import field_name
from engine.errors import RunError
from engine.events import warn
from engine.models.frozen import DeviceModel, FrozenModel
from engine.runtime.program import Arena, CompiledGraph, Program
from engine.train.forward import ForwardPass, forward_graph
from engine.train.objectives.reward import BradleyTerry
from engine.train.rewards import Answer, RewardContext

TOKENS_PER_TOKEN, TEMPLATE_TOKENS = 2, 256  # that another tokenizer and template may need


class RewardModel:
    """A model with one output, which reads a prompt and an answer with its own tokenizer.

    Its weights are loaded when it first scores, so only the rank that does holds them.
    """

    def __init__(self, model: FrozenModel, precision: str, longest: int):
        """`longest` is the most tokens that a prompt and its answer have for the policy."""
        self.model, self.precision, self.tokenizer = model, precision, model.tokenizer()
        expected = TOKENS_PER_TOKEN * longest + TEMPLATE_TOKENS
        self.limit = min(expected, self.tokenizer.max_length)
        self._has_truncated = False
        self._loaded = cache(self._load)

    def device_bytes(self, backend: Backend) -> int:
        """Return the memory of its weights and its activations."""
        compiled = self._compile(backend)[2]
        return compiled.plan.nbytes + sum(x.spec.nbytes({}) for x in compiled.graph.state())

    def __call__(self, answers: Sequence[Answer], context: RewardContext) -> list[float]:
        examples, scores = list(map(self._example, answers)), dict[Example, float]()
        for group in inference_groups(examples):
            for pack, (outputs,) in self._loaded(context.backend)(group):
                scores |= zip(pack.examples, outputs[:, 0].tolist(), strict=False)
        if not all(map(math.isfinite, scores.values())):
            raise RunError("is not finite; its weights are damaged, or overflow fp16")
        return list(map(scores.__getitem__, examples))

    def _example(self, answer: Answer) -> Example:
        columns = {field_name(k): x for k, x in answer.row.metadata["columns"].items()}
        fields = {name: columns[name] for name in ("prompt", *CHAT_FIELDS) if name in columns}
        prompt = RowParser(kind=DatasetKind.GENERATION)(fields)
        assert isinstance(prompt, rows.Dialogue)
        row = rows.with_answer(prompt, answer.text)
        if len(example := self.tokenizer.to_score(row)) <= self.limit:
            return example
        if not self._has_truncated:
            cut = f"{self.model.name} reads only {self.limit:,} tokens of a prompt and its answer"
            warn(f"{cut}, and some are longer; see task.max_new_tokens and data.max_length")
        self._has_truncated = True
        return self.tokenizer.to_score(row, self.limit)

    def _compile(self, backend: Backend) -> tuple[DeviceModel, Packer, CompiledGraph]:
        config, limit = self.model.config, self.limit
        built = self.model.build(backend, backend.precision(self.precision, config.overflows_fp16))
        bounds = BatchBounds(INFERENCE_GROUP * limit, INFERENCE_GROUP, limit, limit, limit)
        packer = Packer.for_bounds(bounds, backend.micro_tokens, backend)
        graph = forward_graph(BradleyTerry(), built.network, packer.limits)
        return built, packer, CompiledGraph.of(graph, backend, packer.limits.sizes)

    def _load(self, backend: Backend) -> ForwardPass:
        built, packer, compiled = self._compile(backend)
        built.load()
        return ForwardPass(packer, Program(compiled, Arena(backend)))
