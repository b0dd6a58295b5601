"""The passes that turn a traced graph into one that a back end can run at planned addresses.

A graph is optimized, then given its recomputation, then lowered. Common subexpressions are shared
first: later, that would keep a forward op's intermediates alive for a backward op that means to
recompute them, such as a dequantized weight.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple, Protocol, TypeAlias

from engine.graph import tape
from engine.graph.graph import Graph
from engine.graph.tensor import Node
from engine.passes import simplify
from engine.passes.expand import expand
from engine.passes.frozen_lora import fuse_lora_into_tiles
from engine.passes.fuse import fuse_elementwise, fuse_matmul_sums
from engine.passes.fused_lora import fold_scales, fuse_adapters
from engine.passes.layout import insert_copies
from engine.passes.simplify import Rule, apply_rule, rule_name
from engine.passes.skinny_gemm import group_skinny_gemms

Pass: TypeAlias = Callable[[Graph], Graph]

MAX_ROUNDS = 20
CHANGES_SHOWN = 5


class Target(Protocol):
    """The properties of a back end that lowering depends on."""

    max_operands: float
    packs_weights: bool

    @property
    def fuses_lora(self) -> bool: ...

    def has_kernel(self, node: Node) -> bool: ...


class Stage(NamedTuple):
    """The effect of one pass on the graph's node counts."""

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
    """A runner of passes over a graph. Each pass may invalidate the graph that it is given."""

    def __init__(self, graph: Graph, reporting: bool = False):
        self.graph, self.reporting = graph, reporting
        self.stages: list[Stage] = []

    def run(self, name: str, rewrite: Pass) -> bool:
        """Run one pass, and return whether it produced a new graph."""
        old, before = self.graph, self._kinds()
        # A pass may set the scope to that of the node that it is replacing.
        with tape.tracing(), tape.no_grad(), tape.in_scope(tape.OUTSIDE):
            self.graph = rewrite(old)
        is_notable = self.graph is not old or all(stage.name != name for stage in self.stages)
        if self.reporting and is_notable:
            after = self._kinds()
            changes = [(kind, after[kind] - before[kind]) for kind in after | before]
            changes = sorted((x for x in changes if x[1]), key=lambda change: -abs(change[1]))
            self.stages.append(Stage(name, before.total(), after.total(), dict(changes)))
        return self.graph is not old

    def optimize(self, rules: Sequence[Rule] = ()) -> "Pipeline":
        """Run the device-independent passes on a copy, leaving the original graph intact."""
        self.run("eliminate dead code", simplify.eliminate_dead_code)
        self._run_to_fixpoint(
            ("fold constants", partial(apply_rule, simplify.fold_constants)),
            ("simplify", partial(apply_rule, simplify.simplify)),
            ("share subexpressions", simplify.share_subexpressions),
            *((rule_name(rule), partial(apply_rule, rule)) for rule in rules),
        )
        self.run("absorb transposes", partial(apply_rule, simplify.absorb_transposes))
        self.run("fuse matmul sums", fuse_matmul_sums)
        return self

    def specialize(self, target: Target) -> "Pipeline":
        """Run the part of `lower` that may precede recomputation, and so serves all plans."""
        if target.fuses_lora:
            self.run("fold scales", fold_scales)
        if target.packs_weights:
            self.run("fuse LoRA into tiles", fuse_lora_into_tiles)
        return self

    def lower(self, target: Target) -> "Pipeline":
        self.specialize(target)
        if target.fuses_lora:
            self.run("fuse LoRA", fuse_adapters)
        self.run("expand", partial(expand, has_kernel=target.has_kernel))
        self.run("fuse elementwise", partial(fuse_elementwise, max_operands=target.max_operands))
        if target.fuses_lora:
            self.run("group skinny GEMMs", group_skinny_gemms)
        self.run("insert copies", insert_copies)
        return self

    def _run_to_fixpoint(self, *passes: tuple[str, Pass]) -> None:
        """Repeat the passes until none of them changes the graph."""
        unchanged, last = 0, ""
        for name, rewrite in islice(cycle(passes), MAX_ROUNDS * len(passes)):
            unchanged, last = (0, name) if self.run(name, rewrite) else (unchanged + 1, last)
            if unchanged == len(passes):
                return
        raise RuntimeError(f"the pass '{last}' still changes the graph after {MAX_ROUNDS} rounds")

    def _kinds(self) -> Counter[str]:
        return Counter(node.kind for node in self.graph.nodes) if self.reporting else Counter()
