"""What `train` does about a run that is already in its folder."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeAlias

from engine.backends.protocol import Backend
from engine.distributed.process_group import rank_zero_only
from engine.errors import InputError, NewerFormatError
from engine.events import info, silenced
from engine.formats.files import read_json
from engine.host.filesystem import is_within
from entrenar.job.job import Job
from entrenar.recipe.loading import LoadedRecipe, from_document
from entrenar.run import resuming
from entrenar.run.folder import RunFolder
from entrenar.run.inventory import is_intact
from entrenar.run.pins import pinned, without_revisions
from entrenar.run.resuming import ChangedError, EarlierRun
from entrenar.run.state import RunIdentity, RunState

Existing: TypeAlias = Literal["refuse", "resume", "overwrite", "if_changed"]


def what_to_do(resume: bool, overwrite: bool, if_changed: bool = False) -> Existing:
    """Return what the caller's arguments choose, of which there may be only one."""
    given: dict[Existing, bool]
    given = {"resume": resume, "overwrite": overwrite, "if_changed": if_changed}
    if len(chosen := [name for name, is_given in given.items() if is_given]) > 1:
        raise InputError(f"give either ‹{chosen[0]}› or ‹{chosen[1]}›")
    return chosen[0] if chosen else "refuse"


@rank_zero_only
def find_earlier_run(
    loaded: LoadedRecipe, backend: Backend, folder: RunFolder, existing: Existing, lock: bool
) -> EarlierRun | None:
    """Return the run to resume, if any, and refuse a folder where a run would destroy files."""
    paths = filter(Path.is_absolute, map(Path, loaded.recipe.models_to_beat))  # not the Hub's IDs
    if any(is_within(path, folder.path) for path in paths):
        problem = "better_than names a model in this run's own folder, which the run would replace"
        raise loaded.origins.error("gates", f"{problem}; copy it elsewhere")
    if (is_run := folder.is_run) and lock:
        folder.lock()
        folder.sweep()
    earlier = None
    if is_run and existing == "resume":
        earlier = resuming.find(folder)
    elif is_run and existing == "if_changed":
        earlier = _if_unchanged(loaded, backend, folder)
    reached = earlier.reached if earlier else -1
    folder.check(loaded.recipe.input_paths(), existing != "refuse", reached)
    return earlier


def _if_unchanged(loaded: LoadedRecipe, backend: Backend, folder: RunFolder) -> EarlierRun | None:
    """Return the run that is there, if the recipe, its data and its base would repeat it."""
    try:
        if (earlier := resuming.find(folder)) is None:
            return None
        with silenced():
            recipe = pinned(loaded.recipe, without_revisions(earlier.state))
            job = Job.prepare(LoadedRecipe(recipe, loaded.origins)).with_precision(backend)
            identity = resuming.identify(job, loaded.recipe, earlier, folder)
    except NewerFormatError:
        raise
    except ChangedError as error:
        info(f"the run that is here is to be replaced, as {error.change}")
        return None
    except InputError:  # if the recipe itself is at fault, the new run will be refused
        info("the run that is here cannot be resumed with this recipe")
        return None
    # A model that a gate compares with may have changed, and so is scored again.
    is_done = not earlier.checkpoint and not job.other_models
    is_done = is_done and _is_judged_alike(earlier.state.identity, identity)
    return earlier._replace(summary=_summary_if_passed(earlier.state, folder) if is_done else None)


def _is_judged_alike(old: RunIdentity, new: RunIdentity) -> bool:
    """Whether two launches have the same metrics, test rows, exports and gates."""

    def judged_by(identity: RunIdentity) -> list[object]:
        sections = from_document(identity.recipe).model_dump(include={"eval", "export", "gates"})
        return [sections, *map(identity.fingerprints.get, resuming.SCORED_INPUTS)]

    return judged_by(old) == judged_by(new)


def _summary_if_passed(state: RunState, folder: RunFolder) -> dict[str, Any] | None:
    """Return a finished run's summary, if it has passed its gates and its exports are intact."""
    with suppress(InputError, LookupError, TypeError, AttributeError):  # it is missing or damaged
        summary = read_json(folder.summary)
        gates = [gate["passed"] for gate in summary["gates"].values()]
        exports = [is_intact(folder.path, state.written.get(kind)) for kind in state.exports]
        is_whole = all(gates + exports) and folder.markdown_summary.exists()
        return summary if summary["status"] == "completed" and is_whole else None
    return None
