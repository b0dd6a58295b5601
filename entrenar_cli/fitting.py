"""Fitting a job into a device's memory, and saying what would help if it cannot be done."""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from engine.backends.protocol import Backend
from engine.data.demand import Demand, sample_groups
from engine.graph import dtypes
from engine.models.decoder import LanguageModel
from engine.nn.adapting import frame_weights
from engine.nn.layers import projections
from engine.nn.storage import TrainableWeights
from engine.passes.policies import Budget
from engine.train.exchange import bytes_sent
from engine.train.forward import can_share, reading_demand
from engine.train.optimizers import OptimizerSettings
from engine.train.planning import Plan, Planner, Workload
from engine.train.step import Step
from entrenar_cli.job import Job
from entrenar_cli.terminal import Terminal, size

NF4_BYTES = 0.516  # a weight, with its share of the scales


@contextmanager
def collector_paused() -> Iterator[None]:
    """Planning builds large graphs, and walking them again and again would double its time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class Fitting:
    def __init__(self, job: Job, backend: Backend, memory: int | None, ranks: int):
        """`memory` is what the device has for each rank of this run, if that is known."""
        self.job, self.backend, self.memory, self.ranks = job, backend, memory, ranks
        training, optimizer = job.recipe.training, job.recipe.optimizer
        with job.origins.blaming("precision"):
            dtype = backend.precision(job.recipe.precision.compute, job.config.overflows_fp16)
        self.model = LanguageModel(job.config, dtype)
        self.slots = job.tuning.attach(self.model)
        if backend.joins_adapters:
            frame_weights(self.model)
        settings = OptimizerSettings(
            name=optimizer.name,
            betas=(optimizer.betas[0], optimizer.betas[1]),
            eps=optimizer.eps,
            momentum=optimizer.momentum,
            weight_decay=optimizer.weight_decay,
            clip=optimizer.clip,
            lr_ratio=job.recipe.lora.lr_ratio if job.recipe.lora else 1,
        )
        # Any other weights pass through the host a piece at a time.
        fresh = self.slots.keys() - self.model.slots().keys()
        fresh_values = sum(math.prod(self.slots[name].shape) for name in fresh)
        work = Workload(
            self._train_demand(),
            reading_demand(job.val.examples, job.config, training.share_prefixes)
            if job.val
            else None,
            None if training.micro_tokens == "auto" else training.micro_tokens,
            job.host_bytes + job.objective.host_bytes + 4 * fresh_values,
            ranks,
        )
        backend.deterministic = training.deterministic
        step = Step(
            job.objective,
            self.model,
            TrainableWeights(self.slots, shards=1 if job.recipe.lora else ranks),
            settings,
            bool(training.patience),
        )
        self.planner = Planner(step, backend, work)

    def _train_demand(self) -> Demand:
        job, size = self.job, self.job.recipe.training.batch_size
        rows, self.unshared = Demand.of(job.train.examples, size), ""
        if not job.recipe.training.share_prefixes:
            self.unshared = "training.share_prefixes is false"
        elif job.recipe.lora and job.recipe.lora.dropout:
            self.unshared = "under lora.dropout, each row computes them differently"
        elif not can_share(job.config, job.objective.demand(rows, [])):
            self.unshared = "this model's RoPE depends on a row's length"
        samples = (
            []
            if self.unshared
            else sample_groups(job.train.examples, size, job.recipe.data.shuffle)
        )
        return job.objective.demand(rows, samples)

    def describe_sharing(self) -> str:
        if sharing := self.planner.work.train.sharing:
            return f"computed once, which spares about {sharing.saving:.0%} of the tokens"
        return f"not shared: {self.unshared or 'the rows have too little in common'}"

    @property
    def limit(self) -> int | None:
        return self.job.policy.nbytes if isinstance(self.job.policy, Budget) else self.memory

    @cached_property
    def plan(self) -> Plan:
        """The one that the recipe asks for, whether it fits or not."""
        policy = self.job.policy
        if policy is not None and not isinstance(policy, Budget):
            return self.planner.following(policy)
        return self.planner.saving_all if self.limit is None else self.planner.within(self.limit)

    @property
    def policy_name(self) -> str:
        name = self.job.recipe.checkpoint_policy.chosen
        if name != "auto":
            return name
        return "save_all" if self.plan is self.planner.saving_all else "memory_budget"

    def describe(self) -> str:
        plan = self.plan
        share = f"{plan.extra_compute:.1%}" if plan.extra_compute >= 0.001 else "under 0.1%"
        extra = f"{share} more arithmetic" if plan.extra_compute else "no recomputation"
        extra += ", the embeddings in the host's memory" * bool(plan.on_host)
        return (
            f"{size(plan.peak_bytes)} at most{' for each rank' * (self.ranks > 1)}, "
            f"with {self.policy_name}: {extra}, micro_tokens {plan.micro_tokens}"
        )

    @property
    def bytes_sent(self) -> int:
        return bytes_sent(self.planner.step.weights, self.ranks)

    def describe_ranks(self) -> str:
        sharding = ", with the optimizer sharded" * self.planner.step.weights.is_sharded
        return f"{self.ranks:,}{sharding}; each sends {size(self.bytes_sent)} a step"

    def require_fit(self, terminal: Terminal) -> None:
        peak, has_budget = self.plan.peak_bytes, isinstance(self.job.policy, Budget)
        if self.limit is not None and peak > self.limit:
            room = "its memory_budget is" if has_budget else f"{self.backend.name} has"
            room = (
                f"each of its {self.ranks} ranks has" if self.ranks > 1 and not has_budget else room
            )
            advice = list(self._advice())
            if (runtime := self.plan.footprint.runtime) >= self.limit:
                advice.append(f"None of that is enough: the runtime alone takes {size(runtime)}.")
            raise self.job.origins.error(
                "checkpoint_policy",
                f"this run needs {size(peak)} ({peak:,} bytes), and {room} {size(self.limit)}. "
                "It would need less with:",
            ).with_notes(advice)
        if self.memory is not None and peak > self.memory:
            terminal.warn(
                f"the plan takes {size(peak)}, but {self.backend.name} has {size(self.memory)}"
            )

    def _advice(self) -> Iterator[str]:
        job, footprint, dtype = self.job, self.plan.footprint, self.model.dtype
        if job.policy is not None and not isinstance(job.policy, Budget):
            yield "checkpoint_policy: auto"
        if self.planner.decoding:
            yield "a lower task.max_new_tokens, or fewer answers in a step"
        longest = max(int(data.examples.rows["longest"].max()) for data in job.datasets.values())
        if self.planner.work.micro_tokens and self.plan.micro_tokens > longest:
            yield "training.micro_tokens: auto"
        if job.recipe.lora and not job.config.nf4_group:
            saved = sum(
                x.weight.spec.nbytes({}) - NF4_BYTES * x.inputs * sum(x.outputs.values())
                for _, x in projections(self.model)
            )
            yield f"model.quantize: nf4, which takes about {size(saved)} off the weights"
        half = next(x for x in self.backend.precisions if x in dtypes.HALVES)
        if dtype == dtypes.float32 and not (half == dtypes.float16 and job.config.overflows_fp16):
            yield f"precision: {dtypes.NAMES[half]}, which halves weights and activations"
        yield (
            f"a data.max_length below the longest row's {longest:,} tokens, with data.overlong; "
            f"activations take {size(footprint.activations)}"
        )
        fewer = "a lower lora.rank" if job.recipe.lora else "more ranks, or an adapter"
        yield f"{fewer}; the optimizer takes {size(footprint.optimizer)}"
