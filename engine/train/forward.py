"""A model's forward pass over packs, as far as an objective's outputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from engine.backends.protocol import Backend
from engine.data.batching.bounds import BatchBounds, Sharing, sample_groups
from engine.data.batching.layout import Limits
from engine.data.batching.packing import INFERENCE_GROUP, Pack, Packer, pack_specs
from engine.data.examples import Example
from engine.graph import tape
from engine.graph.dtypes import HostArray
from engine.graph.graph import Graph, trace
from engine.graph.tensor import Tensor
from engine.models.config import DecoderConfig
from engine.models.decoder import LanguageModel, ModelInputs
from engine.ops.indexing import take_rows
from engine.runtime.program import Program
from engine.train.objectives.base import Objective


def outputs_of(
    objective: Objective,
    model: LanguageModel,
    limits: Limits,
    pack: Sequence[Tensor],
    dropout_keys: Tensor | None = None,
) -> Sequence[Tensor]:
    """In a trace. `pack` is as `Pack.inputs`."""
    rows, labels, ids, positions, seq_offsets, *key_rows = pack

    def gathered(layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return take_rows(k, *key_rows), take_rows(v, *key_rows)

    tokens = ModelInputs(ids, positions, seq_offsets, limits.max_seqlen, dropout_keys)
    hidden = model.model(tokens._replace(update_kv=gathered) if key_rows else tokens)
    if dropout_keys is not None:
        dropout_keys = take_rows(dropout_keys[:, None], rows).reshape(*rows.shape)
    return objective.outputs(model, take_rows(hidden, rows), labels, dropout_keys)


def forward_graph(objective: Objective, model: LanguageModel, limits: Limits) -> Graph:
    with tape.no_grad():
        return trace(lambda *pack: outputs_of(objective, model, limits, pack), pack_specs(limits))


def can_share(config: DecoderConfig, bounds: BatchBounds) -> bool:
    """Beyond a turning point, a prefix is computed otherwise in a long sequence than in a short."""
    return all(bounds.max_seqlen <= point for point in config.longrope_thresholds)


def inference_bounds(
    examples: Sequence[Example], config: DecoderConfig, shares: bool
) -> BatchBounds:
    bounds = BatchBounds.of(examples, INFERENCE_GROUP)
    if not shares or not can_share(config, bounds):
        return bounds
    samples = sample_groups(examples, INFERENCE_GROUP, shuffled=False)
    return bounds._replace(sharing=Sharing.among(samples))


@dataclass(frozen=True)
class ForwardPass:
    packer: Packer
    program: Program

    @staticmethod
    def standalone(
        objective: Objective, model: LanguageModel, examples: Sequence[Example], backend: Backend
    ) -> ForwardPass:
        """For the `reading_groups` of those examples."""
        bounds = inference_bounds(examples, model.config, shares=True)
        packer = Packer.for_bounds(bounds, backend.micro_tokens + bounds.prefix, backend)
        graph = forward_graph(objective, model, packer.limits)
        return ForwardPass(packer, Program.standalone(graph, backend, packer.limits.sizes))

    def __call__(self, examples: Sequence[Example]) -> Iterator[tuple[Pack, list[HostArray]]]:
        return ((pack, self.program(*pack.inputs)) for pack in self.packer(examples))
