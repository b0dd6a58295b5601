"""Planning a job for a device's memory, and saying what would help if it does not fit."""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from operator import add

from engine.backends.protocol import Backend
from engine.data.batching.bounds import BatchBounds, sample_groups
from engine.events import warn
from engine.graph import dtypes
from engine.models.language_model import LanguageModel
from engine.models.weight_formats.mxfp4 import Mxfp4
from engine.nn.linear import linears
from engine.nn.storage import TrainableWeights
from engine.passes.policies import Budget
from engine.train.data_parallel import bytes_sent
from engine.train.forward import can_share, inference_bounds
from engine.train.optimizers import OptimizerSettings
from engine.train.planner import Planner, Workload
from engine.train.step import Step
from entrenar.job.job import Job
from entrenar.text import size

NF4_BYTES = 0.516  # a weight, with its share of the scales
_has_frozen = False  # whether the application is known to have called `gc.freeze`


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the garbage collector, whose walks over large graphs would double planning's time.

    What the block made is left in the oldest generation, which is seldom walked.
    """
    global _has_frozen
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        _has_frozen = _has_frozen or gc.get_freeze_count() > 0  # which walks all that is frozen
        if not _has_frozen:  # or this would thaw it
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def make_planner(
    job: Job, backend: Backend, memory: int | None, ranks: int = 1, micro_tokens: int | None = None
) -> Planner:
    """Trace a job's `Step`, and return its `Planner`. The recipe's `micro_tokens` comes first."""
    training, step = job.recipe.training, _step(job, backend, ranks)
    batch = BatchBounds.of(job.train.examples, training.batch_size)
    samples, share_prefixes = [], training.share_prefixes
    if not why_unshared(job, batch):
        samples = sample_groups(job.train.examples, training.batch_size, job.recipe.data.shuffle)
    # Only new weights are whole on the host. The others pass through it a piece at a time.
    slots = step.weights.slots
    new_values = sum(math.prod(slots[x].shape) for x in slots.keys() - step.model.slots().keys())
    held_out = [evaluator.dataset.examples for evaluator in job.evaluators.values()]
    val = None
    if held_out:
        val = inference_bounds(job.objective, reduce(add, held_out), job.config, share_prefixes)
    micro_tokens = micro_tokens if training.micro_tokens == "auto" else training.micro_tokens
    host_bytes = job.host_bytes + job.objective.host_bytes + 4 * new_values
    train = job.objective.bounds(batch, samples)
    work = Workload(train, val, micro_tokens, host_bytes, ranks, job.schedule.steps)
    backend.deterministic = training.deterministic
    return Planner(step, backend, work, job.policy, memory)


def _step(job: Job, backend: Backend, ranks: int) -> Step:
    recipe, optimizer = job.recipe, job.recipe.optimizer
    model = LanguageModel(job.config, job.dtype(backend))
    slots = job.setup.attach(model)
    if job.setup.quantize == "int8" and not backend.int8_levels:
        message = f"int8 runs only on a CPU, not on {backend.name}; use none or nf4, or device: cpu"
        raise job.origins.error("model.quantize", message)
    job.setup.choose_formats(model, backend)
    keys = optimizer.model_dump(
        include={"name", "eps", "bias_correction", "momentum", "weight_decay", "clip"}
    )
    betas = (optimizer.betas[0], optimizer.betas[1])
    lr_ratio = recipe.lora.lr_ratio if recipe.lora else 1
    head_ratio = 1 if optimizer.head_lr_ratio == "auto" else optimizer.head_lr_ratio  # no head
    settings = OptimizerSettings(**keys, betas=betas, lr_ratio=lr_ratio, head_lr_ratio=head_ratio)
    weights = TrainableWeights(slots, shards=1 if recipe.lora else ranks)
    objective = job.objective.with_models(
        lambda frozen: frozen.build(backend, model.dtype, model, job.setup.same_weights(frozen))
    )
    return Step(objective, model, weights, settings, keeps_best=bool(recipe.training.patience))


def why_unshared(job: Job, batch: BatchBounds) -> str | None:
    """Return the reason why the rows of a batch may not share their prefixes, if there is one."""
    if not job.recipe.training.share_prefixes:
        return "training.share_prefixes is false"
    if job.recipe.lora and job.recipe.lora.dropout:
        return "under lora.dropout, each row computes them differently"
    if not job.config.is_causal or job.config.pooling != "lasttoken":
        return "this model reads each text whole"
    if any(job.config.dropout):
        return "under model.dropout, each row computes them differently"
    if not can_share(job.objective, job.config, job.objective.bounds(batch, [])):
        return "this model's RoPE depends on a row's length"
    return None


def memory_per_rank(backend: Backend, ranks: int) -> int | None:
    """Return the memory that each rank would have, if that many were started on this machine."""
    available = backend.available_bytes()
    return available and available // (1 if backend.has_own_memory else ranks)


def policy_name(job: Job, planner: Planner) -> str:
    """Return the name of the checkpoint policy that the plan follows."""
    if (name := job.recipe.checkpoint_policy.chosen) != "auto":
        return name
    return "save_all" if planner.plan is planner.saving_all else "memory_budget"


def describe_plan(job: Job, planner: Planner) -> str:
    """Return a line with the plan's peak memory, its recomputation and its micro-batch size."""
    plan, name = planner.plan, policy_name(job, planner)
    share = f"{plan.extra_compute:.1%}" if plan.extra_compute >= 0.001 else "under 0.1%"
    checkpointing = f"on ({name}), {share} more FLOPs" if plan.extra_compute else f"off ({name})"
    peak = f"peak {size(plan.peak_bytes)}{' for each rank' * (planner.work.ranks > 1)}"
    offload = "; embeddings offloaded to the host" if plan.on_host else ""
    micro_tokens = f"micro_tokens {plan.micro_tokens}"
    return f"{peak}; gradient checkpointing {checkpointing}{offload}; {micro_tokens}"


def describe_ranks(planner: Planner) -> str:
    """Return a line with the number of ranks and their traffic."""
    weights, ranks = planner.step.weights, planner.work.ranks
    sharding = ", with the optimizer sharded" * weights.is_sharded
    return f"{ranks:,}{sharding}; each sends {size(bytes_sent(weights, ranks))} a step"


def require_fit(job: Job, planner: Planner) -> None:
    """Refuse a plan that exceeds its budget, with the changes that would make it smaller."""
    peak, budget, device = planner.plan.peak_bytes, planner.budget, planner.backend.name
    if budget is not None and peak > budget:
        ranks = planner.work.ranks
        room = f"each of its {ranks} ranks has" if ranks > 1 else f"{device} has"
        room = "its memory_budget is" if isinstance(job.policy, Budget) else room
        advice = list(_ways_to_save_memory(job, planner))
        if (runtime := planner.plan.footprint.runtime) >= budget:
            advice.append(f"None of that is enough: the runtime alone takes {size(runtime)}.")
        message = f"this run needs {size(peak)} ({peak:,} bytes), and {room} {size(budget)}"
        error = job.origins.error("checkpoint_policy", f"{message}. It would need less with:")
        raise error.with_notes(advice)
    if planner.memory is not None and peak > planner.memory:
        warn(f"the plan takes {size(peak)}, but {device} has {size(planner.memory)}")


def _ways_to_save_memory(job: Job, planner: Planner) -> Iterator[str]:
    model, footprint = planner.step.model, planner.plan.footprint
    if job.policy is not None and not isinstance(job.policy, Budget):
        yield "checkpoint_policy: auto"
    if planner.decode_plan:
        yield "a lower task.max_new_tokens, or fewer answers in a step"
    if any(model.quantize == "none" for model in job.objective.models_in_graph):
        yield "task.teacher.quantize: nf4"
    longest = max(int(data.examples.rows["longest"].max()) for data in job.datasets.values())
    if planner.work.micro_tokens and planner.plan.micro_tokens > longest:
        yield "training.micro_tokens: auto"
    if job.recipe.lora and not job.config.nf4_group:
        layers = [
            layer
            for _, layer in linears(model)
            if not any(isinstance(x, Mxfp4) for x in layer.formats)
        ]
        in_nf4 = NF4_BYTES * sum(x.in_features * sum(x.parts.values()) for x in layers)
        saved = sum(own.nbytes for x in layers for own in x.formats) - in_nf4
        yield f"model.quantize: nf4, which takes about {size(saved)} off the weights"
    half = next(x for x in planner.backend.precisions if x in dtypes.HALVES)
    if model.dtype == dtypes.float32 and not (half == dtypes.float16 and job.config.overflows_fp16):
        yield f"precision: {dtypes.NAMES[half]}, which halves weights and activations"
    shorter = f"a data.max_length below the longest row's {longest:,} tokens, with data.overlong"
    yield f"{shorter}; activations take {size(footprint.activations)}"
    fewer = "a lower lora.rank" if job.recipe.lora else "more ranks, or an adapter"
    yield f"{fewer}; the optimizer takes {size(footprint.optimizer)}"
