"""The plan of a merge: which input tensors and parameters make each output tensor."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from engine.errors import InputError
from engine.merge.compatibility import LAYER, disagreement
from engine.merge.methods import METHODS
from engine.models.config import HEAD, LayerConfig, ModelConfig
from engine.models.pretrained import PretrainedModel


class Rule(NamedTuple):
    """A merge parameter's value for the tensors whose names contain `filter`."""

    values: Sequence[float]  # mergekit's gradient: interpolated over a slice's layers
    filter: str = ""


Parameters: TypeAlias = Mapping[str, Sequence[Rule]]  # the first rule that matches wins


class Source(NamedTuple):
    """An input model of a slice, with its own parameters."""

    model: PretrainedModel
    parameters: Parameters
    first_layer: int = 0


class Slice(NamedTuple):
    """Consecutive layers of the merged model, and the sources that they come from."""

    sources: Sequence[Source]  # the base first, if the method has one
    layers: int
    parameters: Parameters


class Blend(NamedTuple):
    """The inputs and resolved parameters of one output tensor; see `Operands`."""

    name: str
    tensors: Sequence[tuple[PretrainedModel, str]]
    params: Mapping[str, float]
    model_params: Sequence[Mapping[str, float]]


@dataclass(frozen=True)
class MergePlan:
    """A merge method with its slices and parameters, as in a mergekit configuration."""

    method: str
    slices: Sequence[Slice]
    parameters: Parameters
    base: PretrainedModel | None = None  # if the user has named one

    @property
    def models(self) -> list[PretrainedModel]:
        return list(dict.fromkeys(x.model for part in self.slices for x in part.sources))

    @property
    def reference(self) -> PretrainedModel:
        """The model whose config the result takes: the base if inputs differ, else the first."""
        return self.base if self.base and disagreement(self.models) else self.models[0]

    @property
    def config(self) -> ModelConfig:
        """The merged model's config. Its embeddings are tied only if every input's are."""
        reference, blocks = self.reference.config, list[LayerConfig]()
        for part in self.slices:
            lead, first = part.sources[0].model.config, part.sources[0].first_layer
            config = reference if reference.num_layers == lead.num_layers else lead
            blocks += config.layers[first:][: part.layers]
        tied = all(model.config.tie_embeddings for model in self.models)
        return replace(reference, layers=tuple(blocks), tie_embeddings=tied)

    def blends(self) -> Iterator[Blend]:
        """Plan each tensor. The embeddings come from the first slice, the head from the last."""
        names = list(self.models[0].shapes())
        layered = [name for name in names if LAYER.search(name)]
        before, after = names[: names.index(layered[0])], names[names.index(layered[-1]) + 1 :]
        yield from (self._plan_tensor(name, self.slices[0]) for name in before)
        offset = 0
        for part in self.slices:
            for layer in range(part.layers):
                self._require_fit(part, layer, offset)
                patterns = _layer_shapes(part.sources[0], layer)
                yield from (self._plan_tensor(name, part, layer, offset) for name in patterns)
            offset += part.layers
        after = list(dict.fromkeys([*after, HEAD] if self.config.has_own_head else after))
        yield from (self._plan_tensor(name, self.slices[-1]) for name in after)

    def _require_fit(self, part: Slice, layer: int, offset: int) -> None:
        """Raise InputError unless a layer's sources are alike, and can go in its place."""
        first, *others = part.sources
        for other in others:
            if _layer_shapes(first, layer) != _layer_shapes(other, layer):
                a, b = (f"layer {x.first_layer + layer} of {x.model.name}" for x in (first, other))
                raise InputError(f"the shapes differ: {a} and {b} are of different kinds")
        config, depth = first.model.config, sum(x.layers for x in self.slices)
        is_moved = first.first_layer != offset or depth != config.num_layers
        if is_moved and config.per_layer_embeddings:
            raise InputError("the layers of a model with per-layer embeddings cannot be restacked")

    def _plan_tensor(
        self, pattern: str, part: Slice, layer: int | None = None, offset: int = 0
    ) -> Blend:
        method = METHODS[self.method]
        depth = 0 if layer is None else layer / (part.layers - 1) if part.layers > 1 else 1

        def resolve(
            defaults: Mapping[str, float | None], tensor: str, source: Source | None = None
        ) -> dict[str, float]:
            scopes = [source.parameters if source else {}, part.parameters, self.parameters]
            values = {}
            for key, default in defaults.items():
                rules = (x for scope in scopes for x in scope.get(key, ()) if x.filter in tensor)
                if rule := next(rules, None):
                    stops = np.linspace(0, 1, len(rule.values))
                    values[key] = float(np.interp(depth, stops, rule.values))
                elif default is not None:
                    values[key] = default
                else:
                    owner = f" of {source.model.name}" if source else ""
                    raise InputError(f"{self.method} needs the parameter {key} for {tensor}{owner}")
            return values

        name = pattern.format(offset + (layer or 0))
        inputs = [(x, pattern.format(x.first_layer + (layer or 0))) for x in part.sources]
        tensors = [(x.model, _stored_name(tensor, x.model.config)) for x, tensor in inputs]
        shared = resolve(method.shared, name)
        own = [resolve(method.own, tensor, x) for x, tensor in inputs[method.has_base :]]
        return Blend(name, tensors, shared, own)


def _layer_shapes(source: Source, layer: int) -> dict[str, tuple[int, ...]]:
    """Return the shapes of a slice's layer in one source, by their names with {} for its number."""
    number, shapes = str(source.first_layer + layer), source.model.shapes()
    return {LAYER.sub("{}", name): x for name, x in shapes.items() if number in LAYER.findall(name)}


def _stored_name(name: str, config: ModelConfig) -> str:
    return config.embeddings if name == HEAD and config.tie_embeddings else name


def check_count(name: str, count: int) -> None:
    """Raise InputError unless the method accepts this many models, not counting the base."""
    method, least = METHODS[name], METHODS[name].fewest
    if not least <= count <= method.most:
        expected = f"{'exactly' if least == method.most else 'at least'} {least}"
        besides = " besides the base" * method.has_base
        raise InputError(f"{name} takes {expected} model{'s' * (least > 1)}{besides}, not {count}")
