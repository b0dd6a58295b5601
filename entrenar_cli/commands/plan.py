"""entrenar plan."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

from engine.backends.protocol import Backend
from engine.errors import InputError
from engine.graph import dtypes
from engine.passes import Pipeline, Stage
from engine.passes.policies import NAMED
from engine.passes.recompute import recompute
from engine.runtime.devices import device_to_plan_for, open_device
from engine.train.planning import Footprint, Plan
from engine.units import parse_bytes
from entrenar_cli.fitting import Fitting, collector_paused
from entrenar_cli.job import Job
from entrenar_cli.recipe.loading import LoadedRecipe
from entrenar_cli.terminal import Terminal, size

SHADES = dict(zip(Footprint._fields, "█▓▒░·", strict=True))
BAR_WIDTH = 60


def run(
    loaded: LoadedRecipe, memory: str | None, ranks: int, graph: bool, terminal: Terminal
) -> None:
    with loaded.origins.blaming("device"):
        backend = device_to_plan_for(loaded.recipe.device)
    available = _available(backend.name, ranks, terminal) if memory is None else _amount(memory)
    job = Job.prepare(loaded, terminal)
    with collector_paused():
        report(Fitting(job, backend, available, ranks), graph, terminal)


def report(fitting: Fitting, graph: bool, terminal: Terminal) -> None:
    chosen, name = fitting.plan, fitting.policy_name
    plans = {
        key: chosen if key == name else fitting.planner.following(policy)
        for key, policy in NAMED.items()
    } | {name: chosen}
    fields: dict[str, Any] = {
        "policy": name,
        "peak_bytes": chosen.peak_bytes,
        "micro_tokens": chosen.micro_tokens,
        "device": fitting.backend.name,
        "precision": dtypes.NAMES[fitting.model.dtype],
        "ranks": fitting.ranks,
        "sent_bytes": fitting.bytes_sent,
        "available_bytes": fitting.memory,
        "policies": {key: _fields(plan) for key, plan in plans.items()},
    }
    room = "" if fitting.memory is None else f", {size(fitting.memory)} available"
    lines = [f"device {fitting.backend.title}, {fields['precision']}{room}"]
    lines += [f"ranks  {fitting.describe_ranks()}"] * (fitting.ranks > 1)
    lines += ["", *_table(plans, name), "", *_bars(plans, fitting.limit), ""]
    if graph:
        stages = _stages(fitting)
        fields["passes"] = [stage._asdict() for stage in stages]
        lines += [*(f"  {stage}" for stage in stages), ""]
    try:
        fitting.require_fit(terminal)
    except InputError:
        terminal.say(*lines)
        raise
    terminal.result(fields, "\n".join([*lines, f"The plan: {fitting.describe()}"]))


def room_for_each(backend: Backend, ranks: int) -> int | None:
    """If that many were started on this machine."""
    available = backend.available_bytes()
    return available and available // (1 if backend.has_own_memory else ranks)


def _amount(text: str) -> int:
    try:
        return parse_bytes(text)
    except ValueError as error:
        raise InputError(f"--memory {error}, not '{text}'") from None


def _available(device: str, ranks: int, terminal: Terminal) -> int | None:
    with suppress(InputError):
        if (available := room_for_each(open_device(device), ranks)) is not None:
            return available
    terminal.warn(f"{device} cannot be asked how much memory it has; give that with --memory")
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


def _stages(fitting: Fitting) -> list[Stage]:
    """What each pass did to the graph that accumulates a gradient."""
    planner = fitting.planner
    pipeline = Pipeline(planner.traced, reporting=True).optimise().specialise(fitting.backend)
    pipeline.run("recompute", lambda _: recompute(planner.activations, fitting.plan.choice))
    return pipeline.lower(fitting.backend).stages
