"""A run's peak memory under each checkpoint policy, and the plan that fits a budget."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

from engine.backends.protocol import Backend
from engine.data.batching.bounds import BatchBounds
from engine.data.batching.load_balancing import CostModel
from engine.data.batching.packing import Packer
from engine.generation.kv_cache import DecodePlan
from engine.graph.graph import Graph
from engine.graph.tensor import Tensor
from engine.models.language_model import LanguageModel
from engine.nn.linear import fused_linears
from engine.ops.indexing import Gather
from engine.passes import Pipeline
from engine.passes.budget import least_recomputation
from engine.passes.policies import Budget, Policy, save_all
from engine.passes.recompute import Activations, Choice, flops, recompute, recomputed_nodes
from engine.runtime.program import CompiledGraph
from engine.train.forward import dropout_forward_graph, forward_graph
from engine.train.step import Step


class Workload(NamedTuple):
    """The batches and the host memory that a plan must allow for."""

    train: BatchBounds
    val: BatchBounds | None
    micro_tokens: int | None  # None: the planner chooses
    host_bytes: int  # that the data, the tokenizer and an adapter's first values take
    ranks: int = 1
    steps: int = 1


class Footprint(NamedTuple):
    """The parts of a run's peak memory, in bytes."""

    weights: int  # frozen
    optimizer: int  # the trained weights, their gradients and their moments
    activations: int
    workspace: int  # kernels' scratch
    runtime: int  # all that is not an array


class PackedGraph(NamedTuple):
    """A compiled graph, with the packer that makes its micro-batches."""

    packer: Packer
    compiled: CompiledGraph


@dataclass(frozen=True)
class Plan:
    """A step's compiled graphs under one choice of values to recompute, and their memory."""

    choice: Choice
    accumulate: PackedGraph
    forward: Mapping[str, PackedGraph]  # those of `Requirements.forward`
    footprint: Footprint
    recompute_flops: int = 0  # for the largest pack
    extra_compute: float = 0.0  # the same, as a share of the arithmetic without it
    on_host: Sequence[Tensor] = ()  # frozen embeddings that are offloaded

    @property
    def peak_bytes(self) -> int:
        return sum(self.footprint)

    @property
    def micro_tokens(self) -> int:
        return self.accumulate.packer.micro_tokens


def _default_micro_tokens(step: Step, backend: Backend, work: Workload) -> int:
    needed = max(x.micro_tokens for _, layer in fused_linears(step.model) for x in layer.formats)
    for_experts = max(layer.mlp.micro_tokens for layer in step.model.model.layers)
    needed = max(min(needed, backend.micro_tokens), for_experts)
    efficient, train = int(needed) + work.train.prefix, work.train
    share = train.tokens // work.ranks + train.length
    return max(efficient, step.objective.micro_tokens) if work.ranks == 1 else min(efficient, share)


def _cost_model(model: LanguageModel, shares_prefixes: bool) -> CostModel:
    """Return the cost model for load balancing, from the FLOPs of a forward pass."""
    config, layers = model.config, model.model.layers
    token = sum(x.mixer.flops_per_token + x.mlp.flops_per_token for x in layers)
    pair = sum(x.mixer.flops_per_pair for x in layers)
    head = 2 * config.hidden_size * config.vocab_size * config.has_lm_head
    return CostModel(pair / token, head / token, shares_prefixes)


class Planner:
    """The memory plans of a step on a device, and the choice among them.

    It traces once, for the largest micro-batches. The same graphs then serve any smaller ones.
    """

    def __init__(
        self,
        step: Step,
        backend: Backend,
        work: Workload,
        policy: Policy | Budget | None = None,  # None: the least recomputation that fits `memory`
        memory: int | None = None,  # what the device has for each rank, if that is known
    ):
        self.step, self.backend, self.work = step, backend, work
        self.policy, self.memory = policy, memory
        self.budget = policy.nbytes if isinstance(policy, Budget) else memory
        self.micro_tokens = work.micro_tokens or _default_micro_tokens(step, backend, work)
        self.cost_model = _cost_model(step.model, shares_prefixes=bool(work.train.sharing))
        self._packers = cache(self._plan_packers)
        packers = self._packers(self.micro_tokens)
        needs = step.objective.requirements(work.train, work.val)
        self._outside_bytes = step.objective.device_bytes(backend)
        self.sizes = packers["train"].limits.sizes
        self.traced = step.accumulate(packers["train"].limits)
        self.activations = Activations(Pipeline(self.traced).optimize().specialize(backend).graph)
        self.measure = CompiledGraph.of(step.measure(), backend)
        self.apply = CompiledGraph.of(step.apply(), backend)
        self.discard = CompiledGraph.of(step.discard(), backend)
        self.start = step.weights.new_copy() if "start" in needs.forward else []
        self.decode_plan = None
        if needs.kv_cache:
            prompts, capacity = needs.kv_cache
            self.decode_plan = DecodePlan(step.model, backend, -(-prompts // work.ranks), capacity)
        self._forward: dict[str, CompiledGraph] = {}
        for data, packer in packers.items():
            if data in needs.forward or (data == "train" and self.start):
                traced = dropout_forward_graph if data == "step" else forward_graph
                graph = traced(step.objective, step.model, packer.limits)
                self._forward[data] = CompiledGraph.of(graph, backend, packer.limits.sizes)

    @cached_property
    def plan(self) -> Plan:
        """The plan that the policy asks for, whether it fits or not."""
        if self.policy is not None and not isinstance(self.policy, Budget):
            return self.plan_with(self.policy)
        return self.saving_all if self.budget is None else self.within(self.budget)

    @cached_property
    def saving_all(self) -> Plan:
        return self._plan(save_all(self.activations, self.sizes), self.micro_tokens)

    def plan_with(self, policy: Policy) -> Plan:
        if policy is save_all:
            return self.saving_all
        return self._plan(policy(self.activations, self.sizes), self.micro_tokens)

    def within(self, budget: int) -> Plan:
        """Return the plan with the least recomputation that fits or, failing that, the smallest.

        Micro-batches shrink first, as far as they stay efficient. Then the embeddings are offloaded
        to the host, then values are recomputed, and as a last resort micro-batches shrink further.
        """
        whole = self.saving_all
        efficient, last_resort = self._pack_sizes()

        @cache
        def resized(size: int) -> Plan:
            if size == self.micro_tokens:
                return whole
            return self._sized(whole.choice, whole.accumulate.compiled.graph, size)

        def fits(size: int) -> bool:
            return resized(size).peak_bytes <= budget

        def dropping(size: int) -> Plan:
            return least_recomputation(
                self.activations,
                resized(size).accumulate.compiled.limits,
                self._with_table_on_host(resized(size)),
                lambda choice: self._with_table_on_host(self._plan(choice, size)),
                lambda plan: plan.peak_bytes - budget,
            )

        if fits(efficient[0]):
            return whole
        if fits(efficient[-1]):
            return resized(efficient[bisect_left(efficient, True, key=fits)])
        plan = dropping(efficient[-1])
        if plan.peak_bytes > budget and last_resort < efficient[-1]:
            plan = min(plan, dropping(last_resort), key=lambda plan: plan.peak_bytes)
        return plan

    def _with_table_on_host(self, plan: Plan) -> Plan:
        """Offload the embeddings if they are frozen and only looked up, a row for each token."""
        table = self.step.model.model.embed_tokens.table.weight
        readers = {type(node.op) for node in self.activations.graph.readers()[table] if node}
        if not self.backend.reads_host_memory or table.requires_grad or readers != {Gather}:
            return plan
        weights = plan.footprint.weights - table.spec.nbytes({})
        return replace(plan, on_host=[table], footprint=plan.footprint._replace(weights=weights))

    def _pack_sizes(self) -> tuple[list[int], int]:
        """Return the efficient values of `micro_tokens`, downwards, and the least that helps."""
        if self.work.micro_tokens:
            return [self.micro_tokens], self.micro_tokens
        longest = min(self.work.train.indivisible, self.micro_tokens)
        floor = max(longest, self.backend.min_micro_tokens + self.work.train.prefix)
        sizes = [self.micro_tokens]
        while sizes[-1] > floor:
            sizes.append(max(floor, self.backend.bucket(sizes[-1] * 3 // 4)))
        return sizes, longest

    def _plan_packers(self, micro_tokens: int) -> dict[str, Packer]:
        bounds = {"train": self.work.train, "step": self.work.train, "val": self.work.val}
        return {k: Packer.for_bounds(x, micro_tokens, self.backend) for k, x in bounds.items() if x}

    def _plan(self, choice: Choice, micro_tokens: int) -> Plan:
        graph = recompute(self.activations, choice)
        sizes = self._packers(micro_tokens)["train"].limits.sizes
        again = flops(recomputed_nodes(graph), sizes)
        share = again / (flops(graph.nodes, sizes) - again)
        lowered = Pipeline(graph).lower(self.backend).graph
        plan = self._sized(choice, lowered, micro_tokens)
        return replace(plan, recompute_flops=again, extra_compute=share)

    def _sized(self, choice: Choice, lowered: Graph, micro_tokens: int) -> Plan:
        packers, forward = self._packers(micro_tokens), {}
        main = CompiledGraph.planned(lowered, self.backend, packers["train"].limits.sizes)
        for data, compiled in self._forward.items():
            # A plan for larger packs serves as well, unless it would enlarge the arena.
            if compiled.plan.nbytes > main.plan.nbytes:
                sizes = packers[data].limits.sizes
                compiled = CompiledGraph.planned(compiled.graph, self.backend, sizes)
            forward[data] = PackedGraph(packers[data], compiled)
        footprint = self._footprint(main, [x.compiled for x in forward.values()], micro_tokens)
        return Plan(choice, PackedGraph(packers["train"], main), forward, footprint)

    def _footprint(
        self, main: CompiledGraph, others: list[CompiledGraph], micro_tokens: int
    ) -> Footprint:
        weights, decode_plan = self.step.weights, self.decode_plan
        programs = [main, self.measure, self.apply, self.discard, *others]
        programs += [decode_plan.compiled] if decode_plan else []
        arena = max((program.plan for program in programs), key=lambda plan: plan.nbytes)
        arena_bytes = max(arena.nbytes, decode_plan.nbytes if decode_plan else 0)
        sizes = dict(sorted(size for x in programs for size in x.limits.items()))  # the largest
        frozen = set(main.graph.state()) - {*weights.gradients, *weights.gradients.values()}
        runtime = self.backend.overhead([x.graph for x in programs], sizes, self.work.host_bytes)
        packs = self.work.steps * -(-self.work.train.tokens // micro_tokens)
        runtime += self.backend.cached_launches_bytes(main.graph, packs)
        return Footprint(
            weights=sum(x.spec.nbytes({}) for x in frozen) + self._outside_bytes,
            optimizer=sum(x.spec.nbytes({}) for x in weights.buffers),
            activations=arena_bytes - arena.scratch_bytes,
            workspace=arena.scratch_bytes,
            runtime=runtime + self.backend.collectives_bytes * (self.work.ranks > 1),
        )
