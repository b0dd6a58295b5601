"""The compiled programs of a step, bound to a device's memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, NamedTuple, cast

import numpy as np

from engine.data.batching.layout import padded
from engine.data.batching.load_balancing import balance_ranks
from engine.data.batching.packing import Pack
from engine.data.examples import Example
from engine.distributed.process_group import SINGLE, ProcessGroup
from engine.formats.weights import Weights
from engine.generation.kv_cache import KVCache
from engine.graph.array import Array
from engine.graph.dtypes import HostArray
from engine.graph.shapes import fixed
from engine.nn.storage import fill
from engine.runtime.device_runner import DeviceRunner
from engine.runtime.program import Arena, Program
from engine.seeds import Purpose, make_rng
from engine.train.data_parallel import DataParallel
from engine.train.expert_balance import load_scores
from engine.train.forward import ForwardPass
from engine.train.objectives.base import Batch, Totals
from engine.train.optimizers import clip_factor
from engine.train.planner import Plan, Planner
from engine.train.scaler import LossScaler


def dropout_keys(examples: Sequence[Example], seed: int, step: int) -> dict[Example, HostArray]:
    """Return a random key for each token, which does not depend on how examples are packed."""
    random = make_rng(seed, Purpose.DROPOUT, step)
    return {x: random.integers(2**31, size=len(x), dtype=np.int32) for x in examples}


class PackedBatch(NamedTuple):
    """A step's batch, with this rank's micro-batches of it."""

    batch: Batch
    packs: Iterator[tuple[list[HostArray], int]]  # each one's inputs, and the tokens it computes


class Gradient(NamedTuple):
    """The norm of a step's accumulated gradient, with the sums of its loss terms."""

    norm: float
    sums: dict[str, float]  # the loss, its other terms, and any experts' load
    computed_tokens: int


class Executor:
    """A step's programs and weights on one device: what a `Trainer` and an objective run.

    All ranks call its methods alike, except for `state`.
    """

    def __init__(self, planner: Planner, plan: Plan, seed: int, group: ProcessGroup = SINGLE):
        self.step, self.backend = planner.step, planner.backend
        self.seed, self.group = seed, group
        self.scaler: LossScaler | None = None  # set by its owner, in fp16
        self._data_parallel = DataParallel(group, self.backend, self.step)
        for table in plan.on_host:
            memory = self.backend.allocate_on_host(table.spec.nbytes({}))
            table.data = Array.dense(memory, 0, fixed(table.shape), table.dtype)
        self.run = DeviceRunner(self.backend)
        self.arena = arena = Arena(self.backend)
        self.objective, self._planner, self._plan = planner.step.objective, planner, plan
        self._accumulate = Program(plan.accumulate.compiled, arena)
        self._measure = Program(planner.measure, arena)
        self._apply = Program(planner.apply, arena)
        self._discard = Program(planner.discard, arena)
        graph = plan.accumulate.compiled.graph
        self._drops_out = any(x is graph.inputs[1] for node in graph.nodes for x in node.inputs)
        self._forward = {
            data: ForwardPass(packer, Program(compiled, arena))
            for data, (packer, compiled) in plan.forward.items()
        }
        arena.reserve(planner.decode_plan.nbytes if planner.decode_plan else 0)

    def forward(self, data: str) -> ForwardPass:
        return self._forward[data]

    @cached_property
    def kv_cache(self) -> KVCache:
        assert self._planner.decode_plan is not None
        return KVCache(self._planner.decode_plan, self.arena)

    def shard(self, examples: Sequence[Example]) -> list[Example]:
        return balance_ranks(examples, self.group.size, self._planner.cost_model)[self.group.rank]

    def load(self, values: Weights) -> None:
        """Set the trainable weights to these values."""
        self.step.weights.load(values.chunks, self.backend, self.group.rank)
        for total in self.step.totals:
            fill(total, [], self.backend)

    def restart(self, values: Weights) -> None:
        """Start again from these values, with the optimizer's state at zero."""
        weights, moments = self.step.weights, list(self.step.optimizer.state.values())
        self.load(values)
        self._discard()
        weights.write(moments, lambda name: map(np.zeros_like, values.chunks(name)), self.backend)

    def weight(self, name: str) -> HostArray:
        return self.step.weights.slots[name].weight.numpy()

    def set_weight(self, name: str, values: HostArray) -> None:
        self.step.weights.load(lambda x: [values] * (x == name), self.backend, self.group.rank)

    def keep_reference(self, values: Callable[[], Weights]) -> None:
        """Keep a copy of the initial weights, if the objective needs them as its reference."""
        if flats := self._planner.start:
            weights, (packer, compiled) = self.step.weights, self._plan.forward["train"]
            weights.write(flats, values().chunks, self.backend)
            program = Program(compiled, self.arena, weights.bindings(*flats))
            self._forward["start"] = ForwardPass(packer, program)

    def state(self) -> dict[str, Weights]:
        """On rank 0, return the weights and the optimizer's state, each by the weights' names."""
        return {kind: self._data_parallel.whole(kind) for kind in self.step.state}

    def load_state(self, saved: Callable[[str], Weights]) -> None:
        """Load what `state` returned. Only rank 0 calls `saved`."""
        for kind, flat in self.step.state.items():
            values = self._data_parallel.relayed(partial(saved, kind))
            if kind == "weights":
                self.load(values)
            else:
                self.step.weights.write([flat], values.chunks, self.backend)

    def save_best(self) -> None:
        best, master = (self.step.state[kind].data for kind in ("best", "weights"))
        self.backend.copy(cast(Array, best), cast(Array, master))

    def load_best(self) -> None:
        self.load_from_main(lambda: self.state()["best"])

    def load_from_main(self, values: Callable[[], Weights]) -> None:
        """Set the trainable weights on all ranks to values that only rank 0 reads."""
        self.load(self._data_parallel.relayed(values))

    def prepare(self, number: int, batch: Batch) -> PackedBatch:
        """Pack a step's first micro-batch. Each later one is packed while another runs."""
        packs = self._packs(number, batch)
        first = list(islice(packs, 1))
        for inputs, _ in first:
            self._accumulate.bound_for([np.array(self._scale), *inputs])
        return PackedBatch(batch, chain(first, packs))

    def _packs(self, number: int, batch: Batch) -> Iterator[tuple[list[HostArray], int]]:
        totals = Totals.of([*batch.examples, *batch.idle])
        for pack, keys in self._packs_with_keys(number, batch.examples):
            yield [keys, *self.step.operands(pack, totals), *pack.inputs], pack.computed

    def _packs_with_keys(
        self, number: int, examples: Sequence[Example]
    ) -> Iterator[tuple[Pack, HostArray]]:
        keys = dropout_keys(examples, self.seed, number) if self._drops_out else None
        for pack in self._plan.accumulate.packer(self.shard(examples)):
            own = np.concatenate([keys[x] for x in pack.examples]) if keys else np.zeros(0, int)
            yield pack, padded(own, len(pack.tokens[0]))

    def is_one_micro_batch(self, examples: Sequence[Example]) -> bool:
        return self.group.size == 1 and len(self._plan.accumulate.packer.groups(examples)) == 1

    def step_outputs(
        self, number: int, examples: Sequence[Example]
    ) -> Iterator[tuple[Pack, list[HostArray]]]:
        for pack, keys in self._packs_with_keys(number, examples):
            yield pack, self._forward["step"].program(keys, *pack.inputs)

    def accumulate(
        self, step: PackedBatch, meanwhile: Callable[[], None] = lambda: None
    ) -> Gradient:
        """Accumulate a step's gradient, and call `meanwhile` before waiting for the device."""
        computed = 0
        for inputs, tokens in step.packs:
            self._accumulate(np.array(self._scale), *inputs)
            computed += tokens
        meanwhile()
        self._data_parallel.sum_gradient()
        measures = [*(x if x.ndim else float(x) for x in self._measure()), computed]
        return self.group.all_reduce_object(measures, self._combined)

    def loss(self, number: int, batch: Batch) -> float:
        """Return the loss that the step with this number would have now, and update nothing."""
        self._discard()
        loss = self.accumulate(self.prepare(number, batch)).sums["loss"]
        self._discard()
        return loss

    def _combined(self, measures: Sequence[Sequence[Any]]) -> Gradient:
        norms, *terms, computed = zip(*measures, strict=True)
        norm = math.hypot(*norms[: self.step.weights.shards]) / self._scale
        load = load_scores(np.sum(terms.pop(), axis=0)) if self.step.balance else {}
        sums = {name: sum(x) for name, x in zip(self.step.sums, terms, strict=True)}
        return Gradient(norm, sums | load, sum(computed))

    def update(self, number: int, lr: float, norm: float) -> None:
        """Apply the gradient as the update with this number, or discard it if it overflowed."""
        if finite := math.isfinite(norm):
            factor = clip_factor(norm, self.step.settings.clip) / self._scale
            self._apply(*map(np.array, [lr, factor, *self.step.optimizer.scalars(number)]))
            self._data_parallel.all_gather_params()
        if not finite or self.step.weights.is_sharded:
            self._discard()
        if self.scaler:
            self.scaler.record(overflowed=not finite)

    @property
    def _scale(self) -> float:
        return self.scaler.scale if self.scaler else 1.0
