"""Carrying out a merge, a piece of a tensor at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from engine.backends.protocol import Backend
from engine.data.chat_setup import with_turn_as_eos
from engine.formats.tokenizer import SavedTemplate
from engine.formats.weights import Form
from engine.graph.dtypes import HALVES, DType, HostArray
from engine.merge.layout import Blend, Layout, Slice, Source
from engine.merge.methods import METHODS
from engine.merge.operands import Operands
from engine.models.checkpoint import Checkpoint
from engine.models.narrowing import narrowed, rounding_seed
from engine.models.saving import saving
from engine.runtime.offload import Offload
from engine.seeds import Purpose, stream


@dataclass(frozen=True)
class Merge:
    layout: Layout
    dtype: DType | None = None  # by default each tensor has its type in the first model
    seed: int = 0
    tokenizer_from: Checkpoint | None = None
    template: SavedTemplate | None = None  # instead of that tokenizer's

    @staticmethod
    def folding(model: Checkpoint) -> "Merge":
        whole = Slice([Source(model, {})], model.config.layers, {})
        return Merge(Layout("passthrough", [whole], {}))

    @cached_property
    def blends(self) -> list[Blend]:
        return list(self.layout.blends())

    @property
    def size(self) -> int:
        """The weights in the result."""
        shapes = {model: model.shapes() for model in self.layout.models}
        return sum(math.prod(shapes[x][name]) for x, name in (b.tensors[0] for b in self.blends))

    @cached_property
    def rounding_seed(self) -> int | None:
        is_copy = all(blend.own == [{"scale": 1}] for blend in self.blends)
        return rounding_seed(self.layout.models, self.seed, blended=not is_copy)

    @property
    def is_random(self) -> bool:
        """Whether the result depends on the seed."""
        stored = self.layout.models[0].base.weights(quantized=True).forms.values()
        narrows = any((self.dtype or form.dtype) in HALVES for form in stored)
        return self.layout.method.startswith("dare") or (narrows and self.rounding_seed is not None)

    @property
    def speaker(self) -> Checkpoint:
        return self.tokenizer_from or (self._speakers() or self.layout.models)[0]

    def doubts(self) -> Iterator[str]:
        templates = {x.tokenizer.template.source for x in self._speakers() if x.tokenizer.template}
        if len(templates) > 1 and not self.tokenizer_from and not self.template:
            yield f"the chat templates differ; that of {self.speaker.name} is kept"

    def _speakers(self) -> list[Checkpoint]:
        """The models with a chat template. Those that were tuned from a base come before it."""
        models = self.layout.models
        tuned = models[1:] if METHODS[self.layout.method].measures_changes else models
        return [x for x in tuned if x.tokenizer.template] or [
            x for x in models if x.tokenizer.template
        ]

    def write(self, output: Path, backend: Backend, advance: Callable[[int], None]) -> list[Form]:
        """Returns what it wrote, the embeddings first."""
        layout, offload = self.layout, Offload(backend)
        weights = {x: x.merged(offload) for x in layout.models}

        def form(blend: Blend) -> Form:
            model, name = blend.tensors[0]
            stored = weights[model].forms[name]
            return Form(stored.shape, self.dtype or stored.dtype)

        def combined() -> Iterator[tuple[str, Iterator[HostArray]]]:
            for number, (name, inputs, shared, own) in enumerate(self.blends):
                tensors = [(weights[model], tensor) for model, tensor in inputs]
                random = stream(self.seed, Purpose.MERGE, number)
                operands = Operands(tensors, forms[name], shared, own, random, offload)
                yield name, METHODS[layout.method].combine(operands)

        forms = {blend.name: form(blend) for blend in self.blends}
        tokenizer = self.speaker.tokenizer
        if self.template:
            tokenizer = with_turn_as_eos(tokenizer.with_template(self.template))
        with saving(output, forms, layout.config, layout.reference.base, tokenizer) as write:
            for name, pieces in narrowed(combined(), forms, self.rounding_seed):
                write(name, pieces)
                advance(forms[name].size)
        return list(forms.values())
