"""Making sure that all ranks are about to train the same thing."""

import json
from importlib.metadata import version
from typing import NamedTuple

from engine.backends.protocol import Backend
from engine.errors import InputError
from engine.ranks.team import Team
from entrenar_cli.job import Job
from entrenar_cli.recipe.loading import as_document, flattened
from entrenar_cli.run import resuming

OWN = ("output", "device")  # keys that may differ


class View(NamedTuple):
    """A rank's, of the job."""

    machine: str
    settings: dict[str, str]
    fingerprints: dict[str, str]


def require_alike(job: Job, backend: Backend, purpose: str, team: Team) -> None:
    if team.size == 1:
        return
    keys = flattened(as_document(job.recipe, job.origins.file.resolve().parent))
    settings = {
        "the version of entrenar": version("entrenar"),
        "the command": purpose,
        "the kind of device": backend.name.partition(":")[0],
        **{k: json.dumps(x) for k, x in keys.items() if not resuming.is_exempt(k, *OWN)},
    }
    # A dry run needs no weights.
    fingerprints = resuming.fingerprints(job, of_weights="--dry-run" not in purpose)
    team.agree(View(team.machine, settings, fingerprints), lambda views: _compare(views, job))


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
