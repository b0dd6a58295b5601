"""Making sure that all ranks are about to train the same thing."""

import json
from importlib.metadata import version
from typing import NamedTuple

from engine.backends.protocol import Backend
from engine.distributed.process_group import ProcessGroup
from engine.errors import InputError
from entrenar.job.job import Job
from entrenar.recipe.loading import as_document, flattened
from entrenar.run import resuming

OWN = ("output", "device")  # keys that may differ
DRY_RUN = "a dry run"  # the only purpose that reads no weights


class View(NamedTuple):
    """One rank's view of the job."""

    machine: str
    settings: dict[str, str]
    fingerprints: dict[str, str]


def require_alike(job: Job, backend: Backend, purpose: str, group: ProcessGroup) -> None:
    """Refuse a job whose recipe, model or data differ between ranks."""
    if group.size == 1:
        return
    keys = flattened(as_document(job.recipe, job.origins.folder.resolve()))
    settings = {
        "the version of entrenar": version("entrenar"),
        "the command": purpose,
        "the kind of device": backend.name.partition(":")[0],
        **{k: json.dumps(x) for k, x in keys.items() if not resuming.is_exempt(k, *OWN)},
    }
    view = View(group.machine, settings, resuming.fingerprints(job, of_weights=purpose != DRY_RUN))
    group.all_reduce_object(view, lambda views: _compare(views, job))


def _compare(views: list[View], job: Job) -> None:
    first = views[0]
    for rank, view in enumerate(views):
        who = f"rank {rank}, on {view.machine},"
        for key in first.settings | view.settings:
            if (theirs := view.settings.get(key)) != (ours := first.settings.get(key)):
                raise InputError(f"{key} is {theirs} for {who} and {ours} for rank 0")
        for name, (key, subject) in resuming.SUBJECTS.items():
            if view.fingerprints.get(name) != first.fingerprints.get(name):
                message = f"{subject} differ between {who} and rank 0; give all the same files"
                raise job.origins.error(key, message)
