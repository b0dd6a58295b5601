"""The interface of a training objective, and what it may ask of the model that it trains."""

from __future__ import annotations

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from engine.backends.protocol import Backend
from engine.data.batching.bounds import BatchBounds, Sharing
from engine.data.batching.layout import padded
from engine.data.batching.packing import Pack, inference_groups
from engine.data.examples import Example
from engine.distributed.process_group import ProcessGroup
from engine.generation.kv_cache import KVCache
from engine.graph import dtypes
from engine.graph.dtypes import HostArray
from engine.graph.shapes import Spec
from engine.graph.tensor import Tensor
from engine.models.frozen import DeviceModel, FrozenModel
from engine.models.inputs import ModelInputs
from engine.models.language_model import LanguageModel
from engine.models.pooling import pool
from engine.ops.indexing import take_rows
from engine.runtime.device_runner import DeviceRunner
from engine.runtime.eager import tensor
from engine.train.statistics import Statistic, mean

# Runs a model on a group of examples, and gives each pack with the objective's `outputs` for it.
Forward: TypeAlias = Callable[[Sequence[Example]], Iterator[tuple[Pack, list[HostArray]]]]
Advance: TypeAlias = Callable[[int], None]  # by some rows
Scores: TypeAlias = dict[str, float]
RowResult: TypeAlias = dict[str, Any]  # what a model did on one row, in JSON's types
T = TypeVar("T")

PER_ROW, PER_SEQUENCE = Spec(("rows",), dtypes.float32), Spec(("seqs",), dtypes.float32)
INDICES = Spec(("seqs",), dtypes.int32)  # one for each sequence
ROW_RESULT_BYTES = 600  # about


class Totals(NamedTuple):
    """The counts of a whole batch, by which means are taken however the batch is packed."""

    examples: int
    scored: int  # tokens
    leading: int  # the tokens that follow another in an example's first sequence

    @staticmethod
    def of(examples: Iterable[Example]) -> Totals:
        counts = np.zeros(3, int)
        for example in examples:
            counts += 1, len(example.scored), len(example.sequences[0]) - 1
        return Totals(*counts.tolist())

    def row_weights(self, pack: Pack) -> HostArray:
        return padded(np.full(pack.scored, 1 / self.scored), len(pack.rows))


class Batch(NamedTuple):
    """The examples that a step trains on, with any metrics from making them."""

    examples: Sequence[Example]
    idle: Sequence[Example] = ()  # they count in the means, but add nothing and are not computed
    scores: Mapping[str, float] = MappingProxyType({})


class InferenceContext(Protocol):
    """A model as an objective sees it in an evaluation. All ranks call its methods alike."""

    group: ProcessGroup
    backend: Backend

    def forward(self, data: str) -> Forward:
        """Return a forward pass for "train" or "val" rows; "start" has the initial weights."""

    @property
    def kv_cache(self) -> KVCache: ...


class TrainerContext(InferenceContext, Protocol):
    """The trainer as an objective sees it between steps."""

    def weight(self, name: str) -> HostArray:
        """Return the value of a trainable weight that is held in float32."""

    def set_weight(self, name: str, values: HostArray) -> None:
        """Replace the value of a trained weight."""

    def shard(self, examples: Sequence[Example]) -> list[Example]:
        """Return those of a step's examples that this rank computes."""

    def is_one_micro_batch(self, examples: Sequence[Example]) -> bool:
        """Return whether a step on these examples would compute them all at once."""

    def step_outputs(
        self, number: int, examples: Sequence[Example]
    ) -> Iterator[tuple[Pack, list[HostArray]]]:
        """Yield this rank's packs of a step, with the outputs that its dropout will give them."""

    @property
    def run(self) -> DeviceRunner:
        """A runner of functions on the device."""


class Requirements(NamedTuple):
    """What an objective will ask of its trainer, so that the plan can include it."""

    forward: tuple[str, ...] = ("val",)  # see `forward`; "step" is for `step_outputs`
    kv_cache: tuple[int, int] | None = None  # its prompts, and the tokens of each with its answer


class Objective(ABC):
    """A task's loss, as terms that add up over micro-batches, and its metrics.

    An evaluation gives a result for each row, of which the metrics are `statistics`.
    """

    operand_specs: Sequence[Spec] = (PER_ROW,)
    logged: tuple[str, ...] = ()  # the terms that each step reports, besides the loss
    repeats = 1  # steps in a row that have the same rows
    is_online = False  # a batch comes from the model as the step before left it
    is_on_policy = False  # its rows are sampled, so a step's loss cannot be computed again
    has_reference = False  # its metrics are relative to the initial model; see `for_evaluation`
    frozen_models: Sequence[FrozenModel] = ()  # that it runs, besides the one that is trained
    models_in_graph: Sequence[FrozenModel] = ()  # those of them that `forward` runs
    state_dict: Mapping[str, HostArray] = MappingProxyType({})  # goes into checkpoints
    host_bytes = 0  # that its work outside the graphs takes
    micro_tokens = 0  # that it runs faster with, if that is more than the device needs
    # The optimizer sees the loss, and each of these weights, divided by its unit.
    loss_unit = 1.0
    weight_units: Mapping[str, float] = MappingProxyType({})

    def with_models(self, build: Callable[[FrozenModel], DeviceModel]) -> Objective:
        """Return the objective that can be traced, as its `models_in_graph` are built."""
        return self

    def load_models(self) -> None:  # noqa: B027 (most have none)
        """Load the weights of the models that `with_models` built."""

    def device_bytes(self, backend: Backend) -> int:
        """Return the memory of those of its `frozen_models` that run outside the graphs."""
        return 0

    def forward(
        self, model: LanguageModel, inputs: ModelInputs, rows: Tensor, labels: Tensor
    ) -> Sequence[Tensor]:
        """Trace the model on a pack, up to the `outputs` for its scored `rows`."""
        hidden, dropout_keys = last_states(model, inputs, rows)
        return self.outputs(model, hidden, labels, dropout_keys)

    def outputs(
        self, model: LanguageModel, hidden: Tensor, labels: Tensor, dropout_keys: Tensor | None
    ) -> Sequence[Tensor]:
        """Trace the head. By default it gives each label's log-probability, and the argmax."""
        return model.lm_head.score(hidden, labels, dropout_keys)

    def operands(self, pack: Pack, totals: Totals) -> list[HostArray]:
        """Return a pack's other inputs to `terms`, as `operand_specs` describes them."""
        return [totals.row_weights(pack)]

    @abstractmethod
    def terms(self, outputs: Sequence[Tensor], operands: Sequence[Tensor]) -> dict[str, Tensor]:
        """Return a pack's part of the "loss", and of what is `logged`."""

    def initial_state_dict(self) -> Mapping[str, HostArray]:
        """Return the `state_dict` that belongs with the initial weights."""
        return self.state_dict

    def requirements(self, train: BatchBounds, val: BatchBounds | None) -> Requirements:
        return Requirements()

    def bounds(self, rows: BatchBounds, samples: Sequence[Sequence[Example]]) -> BatchBounds:
        """Return its batches' bounds from its rows'. It shares prefixes if the `samples` do."""
        return rows._replace(sharing=Sharing.among(samples) if samples else None)

    def val_bounds(self, rows: BatchBounds) -> BatchBounds:
        """Return the bounds of the examples that `evaluate` makes from some held-out rows."""
        return rows

    def precompute(
        self, trainer: TrainerContext, batches: Iterable[Sequence[Example]], val: Sequence[Example]
    ) -> Iterator[int] | None:
        """Do any work on the first epoch's rows that precedes step 1, and yield rows done."""
        return None

    def preprocess(self, row: Example) -> Example:
        return row

    def make_batch(self, trainer: TrainerContext, step: int, rows: Sequence[Example]) -> Batch:
        return Batch(list(map(self.preprocess, rows)))

    def before_validation(self, trainer: TrainerContext) -> None:  # noqa: B027 (most need nothing)
        """Make the weights those that would be saved at this step."""

    def finish(self, trainer: TrainerContext) -> None:  # noqa: B027
        """Make any last change to the weights, after the last step."""

    def for_evaluation(self, start: InferenceContext, rows: Sequence[Example]) -> Objective:
        """Return an objective that can evaluate any model on these rows, given the initial one."""
        return self

    def evaluate(
        self, model: InferenceContext, rows: Sequence[Example], step: int, advance: Advance
    ) -> list[RowResult]:
        """Return each row's result, on every rank."""
        return results_of(model, rows, self.row_results, advance, self.preprocess)

    def row_results(self, pack: Pack, outputs: Sequence[HostArray]) -> list[RowResult]:
        """Return the result of each of a pack's examples, which has its "loss"."""
        raise NotImplementedError

    def statistics(self, results: Sequence[RowResult]) -> dict[str, Statistic]:
        """Return the metrics of some rows, by their names in a run."""
        return {"eval_loss": mean(column(results, "loss"))}


def results_of(
    model: InferenceContext,
    rows: Sequence[Example],
    of_pack: Callable[[Pack, Sequence[HostArray]], Sequence[T]],
    advance: Advance,
    preprocess: Callable[[Example], Example] = lambda row: row,
) -> list[T]:
    """Run a model on held-out rows, divided among the ranks, and give every rank all results."""
    group, own = model.group, list[T]()
    for chunk in inference_groups(rows[group.rank :: group.size]):
        examples, found = list(map(preprocess, chunk)), dict[Example, T]()
        for pack, outputs in model.forward("val")(examples):
            found |= zip(pack.examples, of_pack(pack, outputs), strict=True)
            gc.collect(1)  # ops and their tensors form cycles, which would pile up unplanned
        own += map(found.__getitem__, examples)
        advance(min(len(chunk) * group.size, len(rows) - (len(own) - len(chunk)) * group.size))
    parts = group.all_gather_object(own)
    return [parts[row % group.size][row // group.size] for row in range(len(rows))]


def last_states(
    model: LanguageModel, inputs: ModelInputs, rows: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Trace the last hidden state of each scored row, pooled, and return it with dropout's keys."""
    hidden = pool(model.model(inputs), inputs, rows, model.config.pooling)
    if (keys := inputs.dropout_keys) is not None:
        keys = take_rows(keys[:, None], rows).reshape(*rows.shape)
    return hidden, keys


def column(results: Sequence[RowResult], name: str) -> list[Any]:
    return [result[name] for result in results]


def on_host(values: HostArray) -> Tensor:
    """Return an array as a tensor whose ops NumPy computes, in float64."""
    return tensor(values.astype(np.float64), device="reference")
