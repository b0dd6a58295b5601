"""The passes that turn a traced graph into one that a back end can run at planned addresses.

A graph is optimised, then given its recomputation, then lowered. Sharing values comes first:
later it would keep the insides of a forward op alive for a backward op that means to recompute
them, such as a dequantised weight.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple, Protocol, TypeAlias

from engine.graph import tape
from engine.graph.graph import Graph
from engine.graph.tensor import Node
from engine.passes.borders import fold_scales, join_adapters
from engine.passes.expand import expand
from engine.passes.fuse import fuse_elementwise, fuse_matmul_sums
from engine.passes.layout import insert_copies
from engine.passes.rules import Rule, applying, name_of
from engine.passes.simplify import (
    absorb_transposes,
    eliminate_dead_code,
    fold_constants,
    share_subexpressions,
    simplify,
)
from engine.passes.thin import group_thin_products

Pass: TypeAlias = Callable[[Graph], Graph]

MOST_ROUNDS = 20
CHANGES_SHOWN = 5


class Target(Protocol):
    """What lowering asks of a back end."""

    most_operands: float

    @property
    def joins_adapters(self) -> bool: ...

    def has_kernel(self, node: Node) -> bool: ...


class Stage(NamedTuple):
    """What a pass did."""

    name: str
    nodes_before: int
    nodes: int
    changes: dict[str, int]  # in the number of nodes of each kind, the largest first

    def __str__(self) -> str:
        changes = [f"{count:+,} {kind}" for kind, count in self.changes.items()]
        shown = changes[:CHANGES_SHOWN] + ["..."] * (len(changes) > CHANGES_SHOWN)
        counts = f"{self.nodes_before:>6,} -> {self.nodes:>6,} nodes"
        return f"{self.name:<24}{counts}  {', '.join(shown)}".rstrip()


class Pipeline:
    """Takes a graph through passes, each of which may ruin the graph before it."""

    def __init__(self, graph: Graph, reporting: bool = False):
        self.graph, self.reporting = graph, reporting
        self.stages: list[Stage] = []

    def run(self, name: str, rewrite: Pass) -> bool:
        """Whether it gave a new graph."""
        old, before = self.graph, self._kinds()
        # A pass may set the scope to that of the node that it is replacing.
        with tape.tracing(), tape.no_grad(), tape.within(tape.OUTSIDE):
            self.graph = rewrite(old)
        is_news = self.graph is not old or all(stage.name != name for stage in self.stages)
        if self.reporting and is_news:
            after = self._kinds()
            changes = [(kind, after[kind] - before[kind]) for kind in after | before]
            changes = sorted((x for x in changes if x[1]), key=lambda change: -abs(change[1]))
            self.stages.append(Stage(name, before.total(), after.total(), dict(changes)))
        return self.graph is not old

    def optimise(self, rules: Sequence[Rule] = ()) -> "Pipeline":
        """It starts with a copy, so the graph that was given stays whole."""
        self.run("eliminate dead code", eliminate_dead_code)
        self._settle(
            ("fold constants", partial(applying, fold_constants)),
            ("simplify", partial(applying, simplify)),
            ("share subexpressions", share_subexpressions),
            *((name_of(rule), partial(applying, rule)) for rule in rules),
        )
        self.run("absorb transposes", partial(applying, absorb_transposes))
        self.run("fuse matmul sums", fuse_matmul_sums)
        return self

    def specialise(self, target: Target) -> "Pipeline":
        """The part of `lower` that may precede recomputation, and so be done once for all plans."""
        if target.joins_adapters:
            self.run("fold scales", fold_scales)
        return self

    def lower(self, target: Target) -> "Pipeline":
        self.specialise(target)
        if target.joins_adapters:
            self.run("join adapters", join_adapters)
        self.run("expand", partial(expand, has_kernel=target.has_kernel))
        self.run("fuse elementwise", partial(fuse_elementwise, most_operands=target.most_operands))
        if target.joins_adapters:
            self.run("group thin products", group_thin_products)
        self.run("insert copies", insert_copies)
        return self

    def _settle(self, *passes: tuple[str, Pass]) -> None:
        """Repeat them until none has anything left to do."""
        idle, busy = 0, ""
        for name, rewrite in islice(cycle(passes), MOST_ROUNDS * len(passes)):
            idle, busy = (0, name) if self.run(name, rewrite) else (idle + 1, busy)
            if idle == len(passes):
                return
        raise RuntimeError(f"the pass '{busy}' still changes the graph after {MOST_ROUNDS} rounds")

    def _kinds(self) -> Counter[str]:
        return Counter(node.kind for node in self.graph.nodes) if self.reporting else Counter()
