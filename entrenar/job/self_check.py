"""The self-check that comes before a run's first step on a GPU."""

import os
import time
from collections.abc import Mapping

from engine.backends.protocol import Backend
from engine.distributed.process_group import ProcessGroup
from engine.errors import InputError, SelfCheckError
from engine.events import info, warn
from engine.runtime.device_record import DeviceRecord
from engine.runtime.devices import DISABLED_KERNELS
from engine.selfcheck.check import SelfCheck, reference_for
from engine.selfcheck.trial import Trial
from engine.train.planner import Planner
from entrenar.job.job import Job

VARIABLE = "ENTRENAR_SELF_CHECK"
REMEDY = (
    f"Try a newer driver or ‹device› cpu; if a kernel crashes, name it in {DISABLED_KERNELS}, "
    "starting with attention,attention_backward"
)


def status(backend: Backend) -> str | None:
    """Return the summary's `self_check`, which is None on a device that needs none."""
    if (value := os.environ.get(VARIABLE) or "1") not in ("0", "1"):
        raise InputError(f"{VARIABLE} must be 0 or 1, not '{value}'")
    return {"0": "off", "1": "passed"}[value] if backend.needs_self_check else None


def disable_wrong_kernels(job: Job, planner: Planner, group: ProcessGroup) -> bool:
    """Disable on all ranks the kernels that are wrong on any. Return whether to plan again."""
    backend = planner.backend
    if status(backend) is None:
        return False
    own = {name: backend.fallbacks[name] for name in sorted(backend.disabled)}
    with group.local_main_first():
        wrong = own | DeviceRecord(backend).wrong_kernels()  # another rank may just have added some
        if wrong.keys() == own.keys() and status(backend) != "off":
            wrong |= _wrong_kernels(trial_of(job, planner), backend)
    findings = group.all_gather_object((len(own), wrong))
    everyones = {name: reason for _, found in findings for name, reason in found.items()}
    for name, reason in everyones.items():
        backend.disable(name, reason)
    return any(count < len(everyones) for count, _ in findings)


def warn_of_fallbacks(fallbacks: Mapping[str, str]) -> None:
    """Warn of each kernel that a plain one has replaced."""
    for name, reason in fallbacks.items():
        advice = "`entrenar doctor` checks the device again"
        warn(f"{name} falls back to a plain kernel, which may be slower: {reason}; {advice}")


def trial_of(job: Job, planner: Planner) -> Trial:
    plan = planner.plan
    return Trial(
        job.config,
        job.setup.lora,
        planner.step.model.dtype,
        job.objective,
        repr([job.recipe.task, *(model.config for model in job.objective.models_in_graph)]),
        planner.step.settings,
        shares_prefixes=bool(planner.work.train.sharing),
        recomputes=bool(plan.recompute_flops),
        embeddings_on_host=bool(plan.on_host),
        decodes=bool(planner.decode_plan or any(x.questions for x in job.evaluators.values())),
    )


def _wrong_kernels(trial: Trial, backend: Backend) -> dict[str, str]:
    name, record, started = backend.name, DeviceRecord(backend), time.monotonic()
    if record.has_passed(trial):
        info("check  passed earlier, with the same device, libraries and shapes")
        return {}
    info(f"check  comparing {name} with the CPU, once for these shapes")
    try:
        wrong = SelfCheck(trial, backend, reference_for(trial)).run()
    except SelfCheckError as error:
        problem = f"{name} failed the self-check, so nothing was trained: {error}"
        report = "please report this with the output of `entrenar doctor`"
        raise SelfCheckError(f"{problem}. {REMEDY}, and {report}") from None
    if not wrong:
        record.add_pass(trial)
    outcome = f"found {', '.join(wrong)} wrong" if wrong else "passed"
    info(f"check  {outcome} in {time.monotonic() - started:.1f} s")
    return wrong
