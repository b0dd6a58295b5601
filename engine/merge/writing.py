"""Carrying out a merge, a piece of a tensor at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from engine.backends.protocol import Backend
from engine.formats.weights import Form, finite
from engine.graph.dtypes import DType
from engine.merge.layout import Blend, Layout, Slice, Source
from engine.merge.methods import METHODS
from engine.merge.operands import Operands
from engine.models.checkpoint import Checkpoint
from engine.models.saving import saving
from engine.runtime.offload import Offload
from engine.seeds import Purpose, stream


@dataclass(frozen=True)
class Merge:
    layout: Layout
    dtype: DType | None = None  # by default each tensor has its type in the first model
    seed: int = 0
    tokenizer_from: Checkpoint | None = None
    template: str | None = None  # instead of that tokenizer's

    @staticmethod
    def folding(model: Checkpoint, dtype: DType | None = None) -> "Merge":
        whole = Slice([Source(model, {})], model.config.layers, {})
        return Merge(Layout("passthrough", [whole], {}), dtype)

    @cached_property
    def blends(self) -> list[Blend]:
        return list(self.layout.blends())

    @property
    def size(self) -> int:
        """The weights in the result."""
        shapes = {model: model.shapes() for model in self.layout.models}
        return sum(math.prod(shapes[x][name]) for x, name in (b.tensors[0] for b in self.blends))

    @property
    def speaker(self) -> Checkpoint:
        """A base often has no chat template, and then one that was tuned from it has the say."""
        models = self.layout.models
        return self.tokenizer_from or next((x for x in models if x.tokenizer.template), models[0])

    def write(self, output: Path, backend: Backend, advance: Callable[[int], None]) -> list[Form]:
        """Returns what it wrote, the embeddings first."""
        layout, offload = self.layout, Offload(backend)
        first, weights = layout.models[0], {x: x.merged(offload) for x in layout.models}

        def form(blend: Blend) -> Form:
            model, name = blend.tensors[0]
            stored = weights[model].forms[name]
            return Form(stored.shape, self.dtype or stored.dtype)

        forms = {blend.name: form(blend) for blend in self.blends}
        changes = {"num_hidden_layers": layout.layers, "tie_word_embeddings": layout.tied}
        with saving(output, forms, first, changes, self.speaker, self.template) as writer:
            for number, (name, inputs, shared, own) in enumerate(self.blends):
                tensors = [(weights[model], tensor) for model, tensor in inputs]
                random = stream(self.seed, Purpose.MERGE, number)
                operands = Operands(tensors, forms[name], shared, own, random, offload)
                writer.write(name, finite(name, METHODS[layout.method].combine(operands)))
                advance(forms[name].size)
        return list(forms.values())
