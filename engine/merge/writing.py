"""Running a merge and saving its result, a chunk of a tensor at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from engine.backends.protocol import Backend
from engine.data.chat.setup import with_turn_as_eos
from engine.formats.lineage import Lineage
from engine.formats.tokenizer import SavedTemplate
from engine.formats.weights import TensorInfo
from engine.graph.dtypes import HALVES, DType, HostArray
from engine.merge.methods import METHODS
from engine.merge.operands import Operands
from engine.merge.plan import Blend, MergePlan, Slice, Source
from engine.models.families import family_of
from engine.models.pretrained import PretrainedModel
from engine.models.rounding import rounded_weights, rounding_seed
from engine.models.saving import model_writer
from engine.runtime.device_runner import DeviceRunner
from engine.seeds import Purpose, make_rng


@dataclass(frozen=True)
class Merge:
    """A merge plan together with the output's dtype, seed, tokenizer and chat template."""

    plan: MergePlan
    dtype: DType | None = None  # by default each tensor has its type in the first model
    seed: int = 0
    tokenizer_from: PretrainedModel | None = None
    template: SavedTemplate | None = None  # overrides the tokenizer's

    @classmethod
    def of_adapter(cls, model: PretrainedModel) -> Self:
        """Build the merge that copies one model, with its adapter, if any, merged in."""
        whole = Slice([Source(model, {})], model.config.num_layers, {})
        return cls(MergePlan("passthrough", [whole], {}))

    @cached_property
    def blends(self) -> list[Blend]:
        return list(self.plan.blends())

    @property
    def size(self) -> int:
        """The number of parameters in the merged model."""
        shapes = {model: model.shapes() for model in self.plan.models}
        return sum(math.prod(shapes[x][name]) for x, name in (b.tensors[0] for b in self.blends))

    @cached_property
    def rounding_seed(self) -> int | None:
        return rounding_seed(self.plan.models, self.seed, blended=not self.is_copy)

    @property
    def is_copy(self) -> bool:
        """Whether each tensor is one model's, with any adapter merged in."""
        return all(tensor.model_params == [{"scale": 1}] for tensor in self.blends)

    @property
    def keeps_mxfp4(self) -> bool:
        """Whether the experts stay in MXFP4. Its levels are too far apart to hold any change."""
        are_exact = all(model.has_unchanged_mxfp4 for model in self.plan.models)
        return are_exact and self.is_copy and not self.dtype

    @property
    def is_random(self) -> bool:
        """Whether the result depends on the seed."""
        stored = self.plan.models[0].base.weights(quantized=True).infos.values()
        is_rounded = any((self.dtype or info.dtype) in HALVES for info in stored)
        is_dare = self.plan.method.startswith("dare")
        return is_dare or (is_rounded and self.rounding_seed is not None)

    @property
    def tokenizer_source(self) -> PretrainedModel:
        return self.tokenizer_from or (self._chat_models() or self.plan.models)[0]

    def warnings(self) -> Iterator[str]:
        templates = {t.source for x in self._chat_models() if (t := x.tokenizer.template)}
        if len(templates) > 1 and not self.tokenizer_from and not self.template:
            yield f"the chat templates differ; that of {self.tokenizer_source.name} is kept"
        if self.plan.config.saved_in_mxfp4 and not self.keeps_mxfp4 and not self.dtype:
            yield "the experts are saved in bf16, since MXFP4 would round their change away"
        family = family_of(self.plan.reference.base)
        if self.plan.config.labels and not family.has_classifier:
            missing = f"transformers has no {family.classifier}"
            yield f"{missing}; an adapter's README.md has a class that loads this model"

    def _chat_models(self) -> list[PretrainedModel]:
        """Return the models with a chat template, leaving out the base if a fine-tune has one."""
        models = self.plan.models
        tuned = models[1:] if METHODS[self.plan.method].measures_changes else models
        preferred = [x for x in tuned if x.tokenizer.template]
        return preferred or [x for x in models if x.tokenizer.template]

    def write(
        self, output: Path, backend: Backend, advance: Callable[[int], None]
    ) -> list[TensorInfo]:
        """Save the merged model, and return each tensor's shape and dtype, the embeddings first."""
        plan, on_device = self.plan, DeviceRunner(backend)
        weights = {x: x.merged_weights(on_device) for x in plan.models}

        def info(tensor: Blend) -> TensorInfo:
            model, name = tensor.tensors[0]
            stored = weights[model].infos[name]
            return TensorInfo(stored.shape, self.dtype or stored.dtype)

        def combined() -> Iterator[tuple[str, Iterator[HostArray]]]:
            for number, (name, inputs, params, model_params) in enumerate(self.blends):
                tensors = [(weights[model], key) for model, key in inputs]
                rng = make_rng(self.seed, Purpose.MERGE, number)
                operands = Operands(tensors, infos[name], params, model_params, rng, on_device)
                yield name, METHODS[plan.method].combine(operands)

        infos = {tensor.name: info(tensor) for tensor in self.blends}
        tokenizer = self.tokenizer_source.tokenizer
        if self.template:
            tokenizer = with_turn_as_eos(tokenizer.with_template(self.template))
        config = replace(plan.config, saved_in_mxfp4=self.keeps_mxfp4)
        lineage = Lineage.merged(model.lineage for model in plan.models)
        with model_writer(output, infos, config, plan.reference.base, tokenizer, lineage) as write:
            for name, chunks in rounded_weights(combined(), infos, self.rounding_seed):
                write(name, chunks)
                advance(infos[name].size)
        return list(infos.values())
