"""Running optimizer steps as planned."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, islice
from typing import NamedTuple, cast

import numpy as np

from engine.data.examples import Example
from engine.data.layout import padded
from engine.data.shares import shares
from engine.formats.weights import Weights
from engine.graph.array import Array
from engine.graph.dtypes import HostArray
from engine.graph.shapes import fixed
from engine.models.decoding import Cache
from engine.nn.storage import fill
from engine.ranks.team import ALONE, Team
from engine.runtime.program import Arena, Program
from engine.seeds import Purpose, stream
from engine.train.exchange import Exchange
from engine.train.forward import ForwardPass
from engine.train.objectives.base import Lesson, Totals
from engine.train.optimizers import clip_factor
from engine.train.planning import Plan, Planner
from engine.train.scaler import LossScaler


def dropout_keys(examples: Sequence[Example], seed: int, step: int) -> dict[Example, HostArray]:
    """A key for each token, which does not depend on how the examples are packed."""
    random = stream(seed, Purpose.DROPOUT, step)
    return {x: random.integers(2**31, size=len(x), dtype=np.int32) for x in examples}


class Prepared(NamedTuple):
    lesson: Lesson
    packs: Iterator[tuple[list[HostArray], int]]  # each one's inputs, and the tokens it computes


class Gradient(NamedTuple):
    """What is known of a step's, once it is accumulated."""

    norm: float
    sums: dict[str, float]  # the loss, and the objective's other terms
    computed_tokens: int


class Trainer:
    """Every rank has one, and calls its methods as the others do, except for `state`."""

    def __init__(
        self, planner: Planner, plan: Plan, scaler: LossScaler | None, seed: int, team: Team = ALONE
    ):
        self.graphs, self.backend = planner.step, planner.backend
        self.scaler, self.seed, self.team = scaler, seed, team
        self._exchange = Exchange(team, self.backend, self.graphs.weights, self.graphs.state)
        for table in plan.on_host:
            memory = self.backend.allocate_on_host(table.spec.nbytes({}))
            table.data = Array.dense(memory, 0, fixed(table.shape), table.dtype)
        self.arena = arena = Arena(self.backend)
        self.objective, self._planner, self._plan = planner.step.objective, planner, plan
        self._accumulate, self._measure, self._apply, self._discard = (
            Program(blueprint, arena)
            for blueprint in (
                plan.accumulate.blueprint,
                planner.measure,
                planner.apply,
                planner.discard,
            )
        )
        graph = plan.accumulate.blueprint.graph
        self._drops_out = any(x is graph.inputs[1] for node in graph.nodes for x in node.inputs)
        self._forward = {
            data: ForwardPass(packer, Program(blueprint, arena))
            for data, (packer, blueprint) in plan.forward.items()
        }
        arena.reserve(planner.decoding.nbytes if planner.decoding else 0)

    def forward(self, data: str) -> ForwardPass:
        return self._forward[data]

    @cached_property
    def cache(self) -> Cache:
        assert self._planner.decoding is not None
        return Cache(self._planner.decoding, self.arena)

    def share(self, examples: Sequence[Example]) -> list[Example]:
        return shares(examples, self.team.size, self._planner.prices)[self.team.rank]

    def load(self, values: Weights) -> None:
        """Start from these values of the trained weights."""
        self.graphs.weights.load(values.pieces, self.backend, self.team.rank)
        for total in self.graphs.sums.values():
            fill(total, [], self.backend)

    def restart(self, values: Weights) -> None:
        """Start again from these values, with the optimizer's state at zero."""
        weights, moments = self.graphs.weights, list(self.graphs.optimizer.state.values())
        self.load(values)
        self._discard()
        weights.write(moments, lambda name: map(np.zeros_like, values.pieces(name)), self.backend)

    def weight(self, name: str) -> HostArray:
        return self.graphs.weights.slots[name].weight.numpy()

    def set_weight(self, name: str, values: HostArray) -> None:
        self.graphs.weights.load(lambda x: [values] * (x == name), self.backend, self.team.rank)

    def remember_start(self, values: Callable[[], Weights]) -> None:
        """Once it is loaded: the weights that the run began with, if the objective needs them."""
        if flats := self._planner.start:
            weights, (packer, blueprint) = self.graphs.weights, self._plan.forward["train"]
            weights.write(flats, values().pieces, self.backend)
            program = Program(blueprint, self.arena, weights.homes(*flats))
            self._forward["start"] = ForwardPass(packer, program)

    def state(self) -> dict[str, Weights]:
        """For the leader: each of `Step.state`, by the weights' names."""
        return {kind: self._exchange.whole(kind) for kind in self.graphs.state}

    def restore(self, saved: Callable[[str], Weights]) -> None:
        """From what `state` gave, which only the leader reads."""
        for kind, flat in self.graphs.state.items():
            values = self._exchange.relayed(partial(saved, kind))
            if kind == "weights":
                self.load(values)
            else:
                self.graphs.weights.write([flat], values.pieces, self.backend)

    def keep_as_best(self) -> None:
        best, master = (self.graphs.state[kind].data for kind in ("best", "weights"))
        self.backend.copy(cast(Array, best), cast(Array, master))

    def return_to_best(self) -> None:
        self.load(self._exchange.relayed(lambda: self.state()["best"]))

    def prepare(self, number: int, lesson: Lesson) -> Prepared:
        """The host's work up to a step's first pack. Each later one is made while another runs."""
        packs = self._packs(number, lesson)
        first = list(islice(packs, 1))
        for inputs, _ in first:
            self._accumulate.bound_for([np.array(self._scale), *inputs])
        return Prepared(lesson, chain(first, packs))

    def _packs(self, number: int, lesson: Lesson) -> Iterator[tuple[list[HostArray], int]]:
        totals = Totals.of([*lesson.examples, *lesson.idle])
        keys = dropout_keys(lesson.examples, self.seed, number) if self._drops_out else None
        for pack in self._plan.accumulate.packer(self.share(lesson.examples)):
            own = np.concatenate([keys[x] for x in pack.examples]) if keys else np.zeros(0, int)
            operands = self.objective.operands(pack, totals)
            yield [padded(own, len(pack.tokens[0])), *operands, *pack.inputs], pack.computed

    def accumulate(self, step: Prepared, meanwhile: Callable[[], None] = lambda: None) -> Gradient:
        """Only after `meanwhile` does it wait for the device."""
        computed = 0
        for inputs, tokens in step.packs:
            self._accumulate(np.array(self._scale), *inputs)
            computed += tokens
        meanwhile()
        self._exchange.sum_gradient()
        return self.team.agree([*map(float, self._measure()), computed], self._combined)

    def loss(self, number: int, lesson: Lesson) -> float:
        """The loss that the step with this number would have now. Nothing is updated."""
        self._discard()
        loss = self.accumulate(self.prepare(number, lesson)).sums["loss"]
        self._discard()
        return loss

    def _combined(self, measures: Sequence[Sequence[float]]) -> Gradient:
        norms, *terms, computed = zip(*measures, strict=True)
        norm = math.hypot(*norms[: self.graphs.weights.shards]) / self._scale
        sums = {name: sum(x) for name, x in zip(self.graphs.sums, terms, strict=True)}
        return Gradient(norm, sums, sum(computed))

    def update(self, number: int, lr: float, norm: float) -> None:
        """Apply that gradient, as the update with this number, or discard it if it overflowed."""
        if finite := math.isfinite(norm):
            factor = clip_factor(norm, self.graphs.settings.clip) / self._scale
            self._apply(*map(np.array, [lr, factor, *self.graphs.optimizer.scalars(number)]))
            self._exchange.spread_weights()
        if not finite or self.graphs.weights.is_sharded:
            self._discard()
        if self.scaler:
            self.scaler.record(overflowed=not finite)

    @property
    def _scale(self) -> float:
        return self.scaler.scale if self.scaler else 1.0
