"""What `train` does about a run that is already in its folder."""

from contextlib import suppress
from typing import Any, Literal, TypeAlias

from engine.backends.protocol import Backend
from engine.distributed.process_group import rank_zero_only
from engine.errors import InputError, NewerFormatError
from engine.events import info, silenced
from engine.formats.files import read_json
from entrenar.job.job import Job
from entrenar.recipe.loading import LoadedRecipe, from_document
from entrenar.run import resuming
from entrenar.run.folder import RunFolder
from entrenar.run.inventory import is_intact
from entrenar.run.resuming import ChangedError, EarlierRun
from entrenar.run.state import RunIdentity, RunState

Existing: TypeAlias = Literal["refuse", "resume", "overwrite", "if_changed"]


def what_to_do(resume: bool, overwrite: bool, if_changed: bool = False) -> Existing:
    """Return what the caller's arguments choose, of which there may be only one."""
    given: dict[Existing, bool] = {
        "resume": resume,
        "overwrite": overwrite,
        "if_changed": if_changed,
    }
    if len(chosen := [name for name, is_given in given.items() if is_given]) > 1:
        raise InputError(f"give either ‹{chosen[0]}› or ‹{chosen[1]}›")
    return chosen[0] if chosen else "refuse"


@rank_zero_only
def find_earlier_run(
    loaded: LoadedRecipe, backend: Backend, folder: RunFolder, existing: Existing, lock: bool
) -> EarlierRun | None:
    """Return the run to resume, if any, and refuse a folder where a run would destroy files."""
    if (is_run := folder.is_run) and lock:
        folder.lock()
        folder.sweep()
    earlier = None
    if is_run and existing == "resume":
        earlier = resuming.find(folder)
    elif is_run and existing == "if_changed":
        earlier = _if_unchanged(loaded, backend, folder)
    folder.check(
        loaded.recipe.input_paths(), existing != "refuse", earlier.reached if earlier else -1
    )
    return earlier


def _if_unchanged(loaded: LoadedRecipe, backend: Backend, folder: RunFolder) -> EarlierRun | None:
    """Return the run that is there, if the recipe, its data and its base would repeat it."""
    try:
        if (earlier := resuming.find(folder)) is None:
            return None
        with silenced():
            recipe = resuming.pinned(loaded.recipe, resuming.without_revisions(earlier).state)
            job = Job.prepare(LoadedRecipe(recipe, loaded.origins)).with_precision(backend)
            identity = resuming.identify(job, loaded.recipe, earlier, folder)
    except NewerFormatError:
        raise
    except InputError as error:  # if the recipe itself is at fault, the new run will be refused
        change = error.change if isinstance(error, ChangedError) else "it cannot be resumed"
        info(f"the run that is here is to be replaced, as {change}")
        return None
    return earlier._replace(
        summary=None if earlier.checkpoint else _summary(earlier.state, identity, folder)
    )


def _summary(state: RunState, identity: RunIdentity, folder: RunFolder) -> dict[str, Any] | None:
    """Return the summary of a finished run that has passed, and that has nothing left to do."""
    was, now = (
        from_document(x.recipe).model_dump(include={"eval", "export", "gates"})
        for x in (state.identity, identity)
    )
    digests = (
        [x.fingerprints.get(name) for name in ("test", "metrics")]
        for x in (state.identity, identity)
    )
    has_exports = all(is_intact(folder.path, state.written.get(kind)) for kind in state.exports)
    with suppress(InputError, LookupError, TypeError, AttributeError):  # it is missing or damaged
        summary = read_json(folder.summary)
        has_passed = summary["status"] == "completed" and all(
            x["passed"] for x in summary["gates"].values()
        )
        if has_passed and has_exports and was == now and next(digests) == next(digests):
            return summary
    return None
