"""Finding the run to resume, and making sure that it is the same run."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from engine.errors import InputError, NewerFormatError
from engine.events import info, warn
from engine.formats.digests import first_rows_digest, tensors_digest, weights_digest
from engine.formats.files import read_json
from engine.formats.huggingface import CONFIG
from engine.train.checkpoints import STATE, Checkpoint
from engine.train.planner import Planner
from engine.train.trainer import ResumePoint
from entrenar.job.job import Job
from entrenar.recipe.loading import as_document, flattened, from_document
from entrenar.recipe.schema import Recipe
from entrenar.run.folder import RunFolder
from entrenar.run.inventory import is_intact
from entrenar.run.migration import holds_weights_of
from entrenar.run.pins import pinnable
from entrenar.run.state import RESULT, LaunchSettings, RunIdentity, RunState

# Keys that do not alter the mathematics. Any other must stay as it was.
FREE = (
    *("output", "device", "checkpoint_policy", "export", "gates", "log"),
    *(f"training.{x}" for x in ("max_time", "micro_tokens", "save_every", "keep", "deterministic")),
    *("training.share_prefixes", "eval.baseline", "eval.metrics"),
)
# Keys that the fingerprints stand for, so that a run may be moved.
BY_CONTENT = ("model.path", "model.revision", "lora.init_from", "data", "task.teacher.path")
SUBJECTS = {  # of the fingerprints: the key to blame, and what has changed
    "model": ("model", "the model's weights or configuration"),
    "weights": ("model", "the model's weights"),
    "init_from": ("lora.init_from", "the weights of lora.init_from"),
    "task models": ("task", "the weights of the task's teacher or reward models"),
    "train": ("data.train", "the tokens of data.train"),
    "val": ("data.val", "the tokens of data.val"),
    "test": ("data.test", "the tokens of data.test"),
}
SCORED_INPUTS = ("metrics", "test", "test fields")  # fingerprints that only scores depend on
ADVICE = "Undo that, choose another ‹output›, or start again with ‹overwrite›"


class ChangedError(InputError):
    """A refusal to resume a run, whose recipe, model or data was another."""

    change: str


class EarlierRun(NamedTuple):
    """The saved state of the run that is to be resumed."""

    state: RunState
    checkpoint: Checkpoint | None  # None: its training is over, and the result is saved
    summary: dict[str, Any] | None = None  # of a run that is to be left just as it is

    @property
    def reached(self) -> float:
        return self.checkpoint.step if self.checkpoint else math.inf

    @property
    def start(self) -> ResumePoint | None:
        saved, state = self.checkpoint, self.state
        return ResumePoint(saved, state.progress, state.loss_scale) if saved else None


def find(folder: RunFolder) -> EarlierRun | None:
    """Return the state to resume from, or None if the run has saved no weights."""
    final = _final_state(folder.state)
    if final and _has_intact_result(folder, final):
        return EarlierRun(final, None)
    if folder.state.exists():
        warn(f"the finished run's {'result' if final else STATE} is damaged or missing")
    if earlier := newest_checkpoint(folder):
        if final:  # its exports stand, if the result comes out as it was
            earlier.state.exports, earlier.state.written = final.exports, final.written
            for key in ("export", "eval"):
                earlier.state.identity.recipe[key] = final.identity.recipe[key]
        return earlier
    if folder.has_weights:
        problem = "this run has a result or other saved weights, but no whole checkpoint to resume"
        raise InputError(f"{problem}; choose another ‹output›, or pass ‹overwrite›", folder.path)
    warn("the run that is here saved no weights, so it starts afresh")
    return None


def newest_checkpoint(folder: RunFolder, until: float = math.inf) -> EarlierRun | None:
    """Return the newest undamaged checkpoint up to a step, with its state."""
    checkpoint = folder.checkpoints.newest_whole(until)
    return EarlierRun(RunState.read(checkpoint.folder / STATE), checkpoint) if checkpoint else None


def _has_intact_result(folder: RunFolder, final: RunState) -> bool:
    if not is_intact(folder.result.parent, written := final.written.get(RESULT, {})):
        return False
    has_checksums = any(isinstance(x, str) for x in written.values())  # format 1 has only sizes
    last = (x for x in folder.checkpoints.all() if x.step == final.progress.step)
    return has_checksums or all(x.damage() or holds_weights_of(folder.result, x) for x in last)


def _final_state(path: Path) -> RunState | None:
    try:
        return RunState.read(path)
    except NewerFormatError:
        raise
    except InputError:
        return None


def identify(job: Job, asked: Recipe, earlier: EarlierRun | None, folder: RunFolder) -> RunIdentity:
    """Return a run's identity, and refuse to resume an earlier run that has another."""
    files, recipe = job.files, job.recipe
    pairs = zip(pinnable(asked), pinnable(recipe), strict=True)
    pins = {
        name: getattr(settled, key)
        for (name, section, key), (_, settled, _) in pairs
        if getattr(settled, key) != getattr(section, key)
    }
    sources = recipe.data.all_sources().values()
    revisions = {files.name: files.revision} | {x.hub: x.revision for x in sources if x.hub}
    identity = RunIdentity(
        recipe=as_document(recipe, folder.path),
        pins=pins,
        fingerprints=fingerprints(job),
        revisions={name: commit for name, commit in revisions.items() if commit},
        data_hashes={role: data.sha256 for role, data in job.datasets.items()},
    )
    if earlier:
        require_same(earlier.state.identity, identity, job)
        check_rewards(earlier, identity, job, folder.state.exists())
        check_metrics(earlier, identity, job)
        identity.pins |= earlier.state.identity.pins
    return identity


def state_to_train(
    job: Job, planner: Planner, identity: RunIdentity, earlier: EarlierRun | None
) -> RunState:
    """Return the state of a new run, or that of an earlier one with this launch's settings."""
    setup = LaunchSettings.of(job, planner)
    identity.recipe["training"]["micro_tokens"] = setup.micro_tokens
    if not earlier:
        return RunState(identity=identity, setup=setup)
    info(f"resume from step {earlier.state.progress.step:,}")
    old = earlier.state.setup
    if job.policy is None and setup.micro_tokens == old.micro_tokens:
        # With micro_tokens given, the same plan may go by another name.
        is_same = setup.footprint["activations"] == old.footprint["activations"]
        setup.policy = old.policy if is_same else setup.policy
    warn_of_changes(old, setup, job.setup.quantize)
    forget_outdated(earlier.state, identity)
    return earlier.state.model_copy(update={"identity": identity, "setup": setup})


def state_of_finished(state: RunState, identity: RunIdentity) -> RunState:
    """Return the state of a run whose training is over, with this launch's exports and gates."""
    info(f"resume the training ended at step {state.progress.step:,}")
    forget_outdated(state, identity)
    for key in ("training", "device", "checkpoint_policy"):  # they tell how it was trained
        identity.recipe[key] = state.identity.recipe[key]
    return state.model_copy(update={"identity": identity})


def fingerprints(job: Job, of_weights: bool = True) -> dict[str, str]:
    config = json.dumps(read_json(job.files.fetch(CONFIG)), sort_keys=True)
    weights = first_rows_digest(job.files) if of_weights else ""
    found = {"model": hashlib.sha256((weights + config).encode()).hexdigest()}
    found |= {"weights": weights_digest(job.files)} if of_weights else {}
    if adapter := job.setup.start.adapter:
        found["init_from"] = tensors_digest(adapter.tensors)
    if of_weights and (models := job.objective.frozen_models):
        found["task models"] = " ".join(model.fingerprint() for model in models)
    if paths := job.recipe.task.code_files:
        found["rewards"] = _digest_of_files(paths)
    if paths := job.recipe.metric_files:  # whose functions may read any field of the rows
        found["metrics"] = _digest_of_files(paths, job.val.sha256 if job.val else "")
        found["test fields"] = job.datasets["test"].sha256 if "test" in job.datasets else ""
    return found | {role: data.fingerprint for role, data in job.datasets.items()}


def _digest_of_files(paths: list[str], *more: str) -> str:
    parts = [*(Path(path).read_bytes() for path in paths), *map(str.encode, more)]
    return hashlib.sha256(b"".join(parts)).hexdigest()


def is_exempt(key: str, *free: str) -> bool:
    """Whether a key is one of the `free` ones, or else shows in the fingerprints if it matters."""
    return key != "data.shuffle" and _within(key, *free, *BY_CONTENT)


def require_same(old: RunIdentity, new: RunIdentity, job: Job) -> None:
    was, now = (flattened(from_document(x.recipe).model_dump()) for x in (old, new))
    changes = {
        key: f"{key} was {json.dumps(was.get(key))}, and is now {json.dumps(now.get(key))}"
        for key in was | now
        if was.get(key) != now.get(key)
    }
    # Under early stopping, the evaluations decide which weights are kept.
    free = [*FREE, *([] if job.recipe.training.patience else ["training.eval_every"])]
    free += [] if job.recipe.optimizer.warmup_steps is None else ["optimizer.warmup_ratio"]
    stops_by_reward = job.recipe.training.patience and job.recipe.best_metric == "reward"
    if not (job.recipe.stops_by_answers or stops_by_reward):
        free += ["eval.limit", "eval.max_new_tokens"]
        free += [] if job.recipe.task.uses_extract else ["eval.extract"]
    faults = {key: text for key, text in changes.items() if not is_exempt(key, *free)}
    if "task.name" in faults:  # and with it, the rows and what `auto` means
        raise _refusal(job, "task", faults["task.name"])
    if "lora" in faults:  # one of them is false, so every key below differs
        faults = {"lora": "one run trains an adapter, and the other every weight"}
    for name, (key, subject) in SUBJECTS.items():
        if name == "test" or (name == "weights" and name not in old.fingerprints):
            continue  # test rows decide nothing, and format 1 has only "model"
        if old.fingerprints.get(name) != new.fingerprints.get(name):
            causes = [text for x, text in changes.items() if _within(x, key.partition(".")[0])]
            if old.data_hashes.get(name) != new.data_hashes.get(name):
                causes.append("its files are not the same")
            elif name in old.data_hashes and not causes:
                causes.append("the template or entrenar reads them otherwise; see its changelog")
            faults[key] = f"{subject} have changed" + f" ({'; '.join(causes)})" * bool(causes)
    if faults:
        raise _refusal(job, next(iter(faults)), "; ".join(faults.values()))


def forget_outdated(state: RunState, new: RunIdentity) -> None:
    """Drop the scores and exports that were made under other settings, so they are redone."""
    was, now = (from_document(x.recipe) for x in (state.identity, new))
    old_digests, new_digests = state.identity.fingerprints, new.fingerprints
    changed = {x for x in SCORED_INPUTS if old_digests.get(x) != new_digests.get(x)}
    changed |= {"eval"} if was.eval.model_dump() != now.eval.model_dump() else set()
    if changed:
        state.final = None
    calibrated = {export.type: export.calibrate for export in was.export}
    state.exports = {
        x.type: fields
        for x in now.export
        if (fields := state.exports.get(x.type))
        and calibrated.get(x.type) == x.calibrate
        and (x.max_kl is None or "kl" in fields)
        and all(name in fields.get("metrics", ()) for name in now.export_metrics(x.type))
        and not (changed & {"metrics", "eval"} and now.export_metrics(x.type))
    }


def check_rewards(earlier: EarlierRun, new: RunIdentity, job: Job, is_finished: bool) -> None:
    """Refuse changed reward code if a score that the run may report is measured, or else warn.

    It is not always refused, or a function that has raised an error could never be mended.
    """
    if earlier.state.identity.fingerprints.get("rewards") == new.fingerprints.get("rewards"):
        return
    change = "a file of task.rewards has changed"
    is_last_step_scored = earlier.reached == job.schedule.steps and not job.val
    if is_finished or is_last_step_scored or earlier.state.progress.best:
        raise _refusal(job, "task.rewards", f"{change} since the run was scored")
    warn(f"{change}; the steps that are done used the old one")


def check_metrics(earlier: EarlierRun, new: RunIdentity, job: Job) -> None:
    """Refuse a changed metric of the user's, once it has chosen the best weights."""
    was, now = (x.fingerprints.get("metrics") for x in (earlier.state.identity, new))
    is_followed = any(x.file and x.name == job.recipe.best_metric for x in job.recipe.eval.metrics)
    if was != now and is_followed and earlier.state.progress.best:
        change = "a file of eval.metrics or of data.val has changed since it chose the best weights"
        raise _refusal(job, "eval.metrics", change)


def warn_of_changes(old: LaunchSettings, new: LaunchSettings, quantize: str) -> None:
    keys = {"device", "hardware", "ranks", "policy", "micro_tokens", "share_prefixes"}
    was, now = (x.model_dump(include=keys) | x.versions for x in (old, new))
    if changes := [f"{k} {was[k]} to {x}" for k, x in now.items() if was.get(k) not in (x, None)]:
        error = "int8's quantization error" if quantize == "int8" else "rounding"
        effect = f"so the result agrees with an uninterrupted run's only within {error}"
        warn(f"the run changes {', '.join(changes)}, {effect}")


def _refusal(job: Job, key: str, change: str) -> ChangedError:
    placed = job.origins.error(key, f"cannot resume, as {change}. {ADVICE}")
    error = ChangedError(placed.message, placed.file, placed.line)
    error.change = change
    return error


def _within(key: str, *sections: str) -> bool:
    return f"{key}.".startswith(tuple(f"{section}." for section in sections))
