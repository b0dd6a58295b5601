"""A sweep's folder, and what becomes of a sweep that is already in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from engine.errors import InputError
from engine.events import warn
from engine.formats.files import require_writable_folder
from entrenar.run.existing import Existing
from entrenar.run.folder import RunFolder
from entrenar.run.resuming import ADVICE
from entrenar.sweeps.state import SweepState

STATE, PAGE = "sweep.json", "report.html"


@contextmanager
def opened(folder: Path, new: SweepState, existing: Existing) -> Iterator[SweepState]:
    """Make a sweep's folder, keep others out of it, and yield the state to go on from."""
    require_writable_folder(folder)
    if not (folder / STATE).exists():
        foreign = [x for x in folder.glob("[!.]*") if x.name == PAGE or RunFolder(x).is_run]
        if foreign:
            message = "a sweep could replace this, which no sweep wrote; choose another ‹output›"
            raise InputError(message, foreign[0])
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock", timeout=0).acquire()
    except Timeout:
        raise InputError("another sweep or run is writing to this folder", folder) from None
    with lock:
        yield _state(folder, new, existing) if (folder / STATE).exists() else new


def _state(folder: Path, new: SweepState, existing: Existing) -> SweepState:
    old = SweepState.read(folder / STATE)
    if existing == "refuse":
        advice = "pass ‹resume› or ‹overwrite›, or choose another ‹output›"
        raise InputError(f"a sweep is already here; {advice}", folder)
    if existing == "resume" and not (change := _change(old, new)):
        return old
    if existing == "resume" and any(trial.history for trial in old.trials):
        raise InputError(f"cannot resume, as {change}. {ADVICE}", folder)
    runs = {path.name for path in folder.iterdir() if RunFolder(path).is_run}
    if left := sorted(runs - {trial.name for trial in new.trials}):
        warn(f"these runs of an earlier sweep stay in the folder: {', '.join(left)}")
    return new


def _change(old: SweepState, new: SweepState) -> str | None:
    if (old.metric, old.halving) != (new.metric, new.halving):
        halving = "with" if old.halving else "without"
        return f"this sweep was ranked by {old.metric}, {halving} ‹halving›"
    if [x.settings for x in old.trials] != [x.settings for x in new.trials]:
        return "this sweep tried other values"
    if [x.fingerprint for x in old.trials] != [x.fingerprint for x in new.trials]:
        return "the recipe, the model, the data, or a file of rewards or metrics has changed"
    return None
