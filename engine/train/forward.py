"""A model's forward pass over micro-batches, for validation, reference passes and prediction."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from engine.backends.protocol import Backend
from engine.data.batching.bounds import BatchBounds, Sharing, sample_groups
from engine.data.batching.layout import PER_TOKEN, Limits
from engine.data.batching.packing import INFERENCE_GROUP, Pack, Packer, pack_specs
from engine.data.examples import Example
from engine.distributed.process_group import SINGLE, ProcessGroup
from engine.generation.kv_cache import DecodePlan, KVCache
from engine.graph import tape
from engine.graph.dtypes import HostArray
from engine.graph.graph import Graph, trace
from engine.graph.tensor import Tensor
from engine.models.config import ModelConfig
from engine.models.inputs import ModelInputs, RouterOutput
from engine.models.language_model import LanguageModel
from engine.models.mixers import MIXERS
from engine.runtime.program import Program
from engine.train.objectives.base import Objective


def outputs_of(
    objective: Objective,
    model: LanguageModel,
    limits: Limits,
    pack: Sequence[Tensor],
    dropout_keys: Tensor | None = None,
    router_outputs: list[RouterOutput] | None = None,
) -> Sequence[Tensor]:
    """Trace the model up to an objective's outputs. `pack` has the tensors of `Pack.inputs`."""
    rows, labels, token_types, *tokens = pack
    inputs = ModelInputs.of(tokens, limits.max_seqlen)
    inputs = inputs._replace(
        dropout_keys=dropout_keys, token_types=token_types, router_outputs=router_outputs
    )
    return objective.forward(model, inputs, rows, labels)


def forward_graph(objective: Objective, model: LanguageModel, limits: Limits) -> Graph:
    with tape.no_grad():
        return trace(lambda *pack: outputs_of(objective, model, limits, pack), pack_specs(limits))


def dropout_forward_graph(objective: Objective, model: LanguageModel, limits: Limits) -> Graph:
    """Trace the forward pass as a step computes it. Its first input is dropout's keys."""

    def forward(keys: Tensor, *pack: Tensor) -> Sequence[Tensor]:
        return outputs_of(objective, model, limits, pack, keys)

    with tape.no_grad():
        return trace(forward, [PER_TOKEN, *pack_specs(limits)])


def can_share(objective: Objective, config: ModelConfig, bounds: BatchBounds) -> bool:
    """Whether prefixes may be shared. Under LongRoPE, they depend on their sequence's length."""
    return all(
        x.pooling == "lasttoken"
        and all(MIXERS[type(mixer)].can_share_prefixes(mixer) for mixer, _ in x.layers)
        and all(bounds.max_seqlen <= length for length in x.longrope_thresholds)
        for x in (config, *(model.config for model in objective.models_in_graph))
    )


def inference_bounds(
    objective: Objective,
    examples: Sequence[Example],
    config: ModelConfig,
    share_prefixes: bool,
    group: int = INFERENCE_GROUP,
) -> BatchBounds:
    bounds = objective.val_bounds(BatchBounds.of(examples, group))
    if not share_prefixes or not can_share(objective, config, bounds):
        return bounds
    samples = sample_groups(examples, group, shuffled=False)
    return bounds._replace(sharing=Sharing.among(samples))


@dataclass(frozen=True)
class ForwardPass:
    """A compiled forward pass. A call packs some examples, and yields each pack's outputs."""

    packer: Packer
    program: Program

    @staticmethod
    def standalone(
        objective: Objective,
        model: LanguageModel,
        examples: Sequence[Example],
        backend: Backend,
        group: int = INFERENCE_GROUP,
    ) -> "ForwardPass":
        """Compile a forward pass, in its own arena, for the `inference_groups` of the examples."""
        objective = objective.with_models(lambda frozen: frozen.build(backend, model.dtype))
        objective.load_models()
        bounds = inference_bounds(objective, examples, model.config, True, group)
        packer = Packer.for_bounds(bounds, backend.micro_tokens + bounds.prefix, backend)
        graph = forward_graph(objective, model, packer.limits)
        return ForwardPass(packer, Program.standalone(graph, backend, packer.limits.sizes))

    def __call__(self, examples: Sequence[Example]) -> Iterator[tuple[Pack, list[HostArray]]]:
        return ((pack, self.program(*pack.inputs)) for pack in self.packer(examples))


@dataclass
class Standalone:
    """An `InferenceContext` for a model that is not in training, sized for some rows."""

    objective: Objective
    model: LanguageModel
    rows: Sequence[Example]
    backend: Backend
    group: ProcessGroup = SINGLE

    def forward(self, data: str) -> ForwardPass:
        return self._forward

    @cached_property
    def _forward(self) -> ForwardPass:
        return ForwardPass.standalone(self.objective, self.model, self.rows, self.backend)

    @cached_property
    def kv_cache(self) -> KVCache:
        bounds = self.objective.val_bounds(BatchBounds.of(self.rows, INFERENCE_GROUP))
        sizes = self.objective.requirements(bounds, bounds).kv_cache
        assert sizes is not None
        return KVCache(DecodePlan(self.model, self.backend, *sizes))
