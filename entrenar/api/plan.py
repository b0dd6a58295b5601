"""`entrenar.plan`: a run's peak memory under each checkpoint policy."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

from engine.backends.protocol import Backend
from engine.errors import InputError
from engine.events import Listener, info, warn
from engine.graph import dtypes
from engine.passes import Pipeline, Stage
from engine.passes.policies import NAMED_POLICIES
from engine.passes.recompute import recompute
from engine.runtime.devices import open_device, planning_device
from engine.train.data_parallel import bytes_sent
from engine.train.planner import Footprint, Plan, Planner
from engine.units import parse_bytes
from entrenar.api.arguments import require_integers
from entrenar.api.call import api_call
from entrenar.job import planning
from entrenar.job.experts import describe_experts
from entrenar.job.job import Job
from entrenar.recipe.loading import Overrides, RecipeSource, load_recipe
from entrenar.results import Result
from entrenar.text import size

SHADES = dict(zip(Footprint._fields, "█▓▒░·", strict=True))
BAR_WIDTH = 60


def plan(
    recipe: RecipeSource,
    *,
    overrides: Overrides = None,
    device: str | None = None,
    memory: int | str | None = None,
    ranks: int = 1,
    graph: bool = False,
    on_event: Listener | None = None,
    progress: bool = False,
) -> Result:
    """Return a run's peak memory under each checkpoint policy, without loading weights.

    `memory`, such as "24GiB", stands in for the device's own, and a CUDA GPU need not be present.
    `graph` adds what each compiler pass did. A plan that does not fit is an `InputError`.
    """
    with api_call(on_event, progress):
        require_integers(1, ranks=ranks)
        loaded = load_recipe(recipe, overrides, device=device)
        with loaded.origins.blaming("device"):
            backend = planning_device(loaded.recipe.device)
        available = _available(backend.name, ranks) if memory is None else _amount(memory)
        return plan_report(Job.prepare(loaded), backend, available, ranks, graph)


@planning.gc_paused()
def plan_report(
    job: Job, backend: Backend, memory: int | None, ranks: int, graph: bool = False
) -> Result:
    """Plan a job under each policy, and return the figures with their table and their chart."""
    planner = planning.make_planner(job, backend, memory, ranks)
    chosen, name = planner.plan, planning.policy_name(job, planner)
    plans = {k: chosen if k == name else planner.plan_with(x) for k, x in NAMED_POLICIES.items()}
    plans[name] = chosen
    fields: dict[str, Any] = {
        "policy": name,
        "peak_bytes": chosen.peak_bytes,
        "micro_tokens": chosen.micro_tokens,
        "device": planner.backend.name,
        "precision": dtypes.NAMES[planner.step.model.dtype],
        "ranks": ranks,
        "sent_bytes": bytes_sent(planner.step.weights, ranks),
        "available_bytes": memory,
        "policies": {key: _fields(plan) for key, plan in plans.items()},
    }
    room = "" if memory is None else f", {size(memory)} available"
    lines = [f"device {planner.backend.title}, {fields['precision']}{room}"]
    lines += [f"ranks  {planning.describe_ranks(planner)}"] * (ranks > 1)
    lines += ["", *_table(plans, name), "", *_bars(plans, planner.budget), ""]
    if graph:
        stages = _stages(planner)
        fields["passes"] = [stage._asdict() for stage in stages]
        lines += [*(f"  {stage}" for stage in stages), ""]
    if job.config.moe:
        lines.append(f"With {describe_experts(planner.step.model, job.setup.lora)}.")
    try:
        planning.require_fit(job, planner)
    except InputError:
        info(*lines)
        raise
    return Result(fields, "\n".join([*lines, f"The plan: {planning.describe_plan(job, planner)}"]))


def _amount(text: int | str) -> int:
    try:
        return parse_bytes(text)
    except ValueError as error:
        raise InputError(f"‹memory› {error}, not '{text}'") from None


def _available(device: str, ranks: int) -> int | None:
    with suppress(InputError):
        if (available := planning.memory_per_rank(open_device(device), ranks)) is not None:
            return available
    warn(f"{device} cannot be asked how much memory it has; give that with ‹memory›")
    return None


def _fields(plan: Plan) -> dict[str, int]:
    return {
        "peak_bytes": plan.peak_bytes,
        "recompute_flops": plan.recompute_flops,
        "micro_tokens": plan.micro_tokens,
        **{f"{part}_bytes": nbytes for part, nbytes in plan.footprint._asdict().items()},
    }


def _table(plans: Mapping[str, Plan], chosen: str) -> Iterator[str]:
    yield f"  {'MiB':<24}{'  '.join(Footprint._fields)}     peak  recompute  tokens"
    for name, plan in plans.items():
        parts = plan.footprint._asdict().items()
        cells = "".join(f"{nbytes / 2**20:{len(part) + 2},.0f}" for part, nbytes in parts)
        totals = f"{plan.peak_bytes / 2**20:9,.0f}{plan.extra_compute:+11.1%}{plan.micro_tokens:8}"
        yield f"{'>' if name == chosen else ' '} {name:<22}{cells}{totals}"


def _bars(plans: Mapping[str, Plan], limit: int | None) -> Iterator[str]:
    unit = max(plan.peak_bytes for plan in plans.values()) / BAR_WIDTH
    for name, plan in plans.items():
        ends = [round(x / unit) for x in accumulate(plan.footprint, initial=0)]
        parts = zip(SHADES.values(), pairwise(ends), strict=True)
        bar = "".join(shade * (end - start) for shade, (start, end) in parts)
        yield f"  {name:<24}{bar}" + (" too large" if limit and plan.peak_bytes > limit else "")
    yield " " * 26 + "  ".join(f"{shade} {part}" for part, shade in SHADES.items())


def _stages(planner: Planner) -> list[Stage]:
    """Return what each pass did to the graph that accumulates a gradient."""
    pipeline = Pipeline(planner.traced, reporting=True).optimize().specialize(planner.backend)
    pipeline.run("recompute", lambda _: recompute(planner.activations, planner.plan.choice))
    return pipeline.lower(planner.backend).stages
