"""`entrenar.train`: from a recipe through `Job`, `Step`, `Planner` and `Trainer` to a `Run`."""

import gc
import math
import os
import time
from dataclasses import replace
from functools import partial

from engine.backends.protocol import Backend
from engine.data.batching.bounds import BatchBounds
from engine.distributed.process_group import default_group
from engine.events import Listener, info, warn
from engine.graph import dtypes
from engine.host.cache import cache_folder
from engine.runtime.devices import device_for_rank
from engine.train.planner import Planner
from engine.train.trainer import Trainer
from engine.units import parse_seconds
from entrenar.api.call import StrPath, api_call, releases_memory
from entrenar.api.plan import plan_report
from entrenar.evaluation.evaluator import SAMPLES, LoadedModel
from entrenar.job import planning
from entrenar.job.experts import describe_experts
from entrenar.job.job import Job
from entrenar.job.self_check import disable_wrong_kernels, warn_of_fallbacks
from entrenar.out_of_memory import recipe_remedies, suggesting_on_oom
from entrenar.recipe.loading import LoadedRecipe, Overrides, RecipeSource, cached_rows, load_recipe
from entrenar.results import Result, RunResult
from entrenar.run import resuming
from entrenar.run.disk_space import require_room
from entrenar.run.existing import Existing, find_earlier_run, what_to_do
from entrenar.run.folder import RunFolder
from entrenar.run.pins import pinned
from entrenar.run.ranks import DRY_RUN, require_alike
from entrenar.run.resuming import EarlierRun
from entrenar.run.run import Run
from entrenar.run.state import LaunchSettings
from entrenar.text import counted


@releases_memory
def train(
    recipe: RecipeSource,
    output: StrPath | None = None,
    *,
    overrides: Overrides = None,
    resume: bool = False,
    overwrite: bool = False,
    if_changed: bool = False,
    epochs: float | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    seed: int | None = None,
    device: str | None = None,
    on_event: Listener | None = None,
    progress: bool = False,
) -> RunResult:
    """Train an adapter or a whole model, as a recipe file or dict says, into the folder `output`.

    `overrides` replaces keys of the recipe, as in `{"lora.rank": 8}`. A failed gate raises nothing,
    and neither does `training.max_time`: see `passed` in the result. A `KeyboardInterrupt`, also
    one that `on_event` raises, saves a checkpoint for `resume`. With `if_changed`, the run that is
    there is resumed if it has the same recipe, data and base, and otherwise replaced.
    """
    started = time.monotonic()
    with api_call(on_event, progress) as warnings:
        keys = {"epochs": epochs, "batch_size": batch_size, "lr": lr, "seed": seed}
        loaded = load_recipe(recipe, overrides, output=output, device=device, **keys)
        existing = what_to_do(resume=resume, overwrite=overwrite, if_changed=if_changed)
        return train_loaded(loaded, existing, warnings, started)


def train_loaded(
    loaded: LoadedRecipe, existing: Existing, warnings: list[str], started: float, share: float = 1
) -> RunResult:
    """Train a recipe, or a `share` of its steps. max_time counts from `started`."""
    backend, limit = _open_device(loaded), loaded.recipe.training.max_time
    remedies = recipe_remedies(loaded.recipe, backend)
    with suggesting_on_oom(remedies), RunFolder.of(loaded) as folder:
        earlier = _earlier_run(loaded, backend, folder, existing, lock=True)
        if (summary := earlier.summary if earlier else None) is None:
            deadline = started + parse_seconds(limit) if limit else None
            run = _start_run(loaded, backend, folder, earlier, warnings)
            return RunResult(folder.path, run.execute(deadline, share), warnings)
    text = f"The run in {os.path.relpath(folder.path)} is up to date, so nothing was done."
    return RunResult(folder.path, Result(summary, text), warnings)


def dry_run(loaded: LoadedRecipe, ranks: int, **existing: bool) -> Result:
    """Make the checks of `train` that need no weights, and return its plan for that many ranks."""
    backend, folder = _open_device(loaded), RunFolder.of(loaded)
    earlier = _earlier_run(loaded, backend, folder, what_to_do(**existing), lock=False)
    job = _prepare_job(loaded, backend, earlier, DRY_RUN)
    if earlier:
        resuming.identify(job, loaded.recipe, earlier, folder)
    job.files.require_weights()
    memory = planning.memory_per_rank(backend, ranks // default_group().size)
    return plan_report(job, backend, memory, ranks)


def warm(loaded: LoadedRecipe) -> Result:
    """Download, tokenize and compile all that `train` would, and write no run."""
    backend, group = _open_device(loaded), default_group()
    with suggesting_on_oom(recipe_remedies(loaded.recipe, backend)):
        group.broadcast_object(lambda: None)  # in step with a rank that runs another command
        job = _prepare_job(loaded, backend, None, "warming up")
        trainer = Trainer(_plan(job, backend, None), job.setup, job.training_arguments, group)
        trainer.warm_up()
        model = LoadedModel(trainer.model, backend, trainer.executor)
        for evaluator in job.evaluators.values():
            samples = replace(evaluator, asked=evaluator.asked[:SAMPLES], are_samples=True)
            samples.with_answers([], model)
    group.barrier()
    warn_of_fallbacks(backend.fallbacks)
    return Result({"cache": str(cache_folder())}, f"The kernels are in {cache_folder()}")


def _start_run(
    loaded: LoadedRecipe,
    backend: Backend,
    folder: RunFolder,
    earlier: EarlierRun | None,
    warnings: list[str],
) -> Run:
    """Return a new or a resumed run. Its folder changes only once nothing can be refused."""
    job = _prepare_job(loaded, backend, earlier, "training")
    group = default_group()
    identify = partial(resuming.identify, job, loaded.recipe, earlier, folder)
    identity = group.broadcast_object(identify)
    if earlier and not earlier.checkpoint:  # its training is over
        state = resuming.state_of_finished(earlier.state, identity)
        if group.is_main:
            state.write(folder.state)
            folder.write_recipe(identity.recipe, cached_rows(job.recipe))
        return Run(job, backend, folder, state, None, warnings)
    backend.kernel_choices = dict(earlier.state.kernel_choices) if earlier else {}
    planner = _plan(job, backend, earlier.state.setup if earlier else None)
    state = resuming.state_to_train(job, planner, identity, earlier)
    trainer = Trainer(planner, job.setup, job.training_arguments, group, earlier and earlier.start)
    state.progress = trainer.state
    run = Run(job, backend, folder, state, trainer, warnings)
    if group.is_main:
        require_room(job, planner, folder, state.progress.step)  # now that the base is downloaded
        had_run = folder.is_locked  # if not, another process may have made one here meanwhile
        folder.lock()
        folder.check([], had_run, earlier.reached if earlier else -1)
        folder.start(earlier and earlier.checkpoint, identity.recipe, cached_rows(job.recipe))
    return run


def _open_device(loaded: LoadedRecipe) -> Backend:
    with loaded.origins.blaming("device"):
        return device_for_rank(loaded.recipe.device, default_group().local_rank)


def _earlier_run(
    loaded: LoadedRecipe, backend: Backend, folder: RunFolder, existing: Existing, lock: bool
) -> EarlierRun | None:
    """Return, on all ranks, the run that rank 0 finds in the folder."""
    earlier = find_earlier_run(loaded, backend, folder, existing, lock)
    return default_group().broadcast_object(lambda: earlier)


def _prepare_job(
    loaded: LoadedRecipe, backend: Backend, earlier: EarlierRun | None, purpose: str
) -> Job:
    """Return the job, which is the same on all ranks."""
    group = default_group()
    recipe = pinned(loaded.recipe, earlier.state) if earlier else loaded.recipe
    with group.local_main_first():
        job = Job.prepare(LoadedRecipe(recipe, loaded.origins)).with_precision(backend)
        missing = [x for x in job.objective.frozen_models if not x.is_downloaded]
        if purpose != DRY_RUN and (missing or not job.has_read_weights):
            with planning.gc_paused():  # a model that cannot fit is not downloaded
                memory = backend.available_bytes()
                planning.require_fit(job, planning.make_planner(job, backend, memory, group.size))
            job = job if job.has_read_weights else job.with_untrained_tokens()
            for model in missing:
                model.download()
    require_alike(job, backend, purpose, group)
    return job


def _plan(job: Job, backend: Backend, earlier: LaunchSettings | None) -> Planner:
    """Return the same planner on all ranks. It keeps an earlier plan that is free and that fits."""
    group, micro_tokens = default_group(), None
    machine = group.broadcast_object(lambda: backend.name), group.size
    memory = min(filter(None, group.all_gather_object(backend.available_bytes())), default=None)
    earlier = earlier if earlier and (earlier.device, earlier.ranks) == machine else None
    if earlier and earlier.memory and memory and sum(earlier.footprint.values()) <= memory:
        memory = min(memory, earlier.memory) if job.policy is None else memory
        micro_tokens = earlier.micro_tokens
    while True:  # plain kernels take another plan, which is checked in its turn
        with planning.gc_paused():
            planner = planning.make_planner(job, backend, memory, group.size, micro_tokens)
            planning.require_fit(job, planner)
            gc.collect(0)  # the graphs that planning tried
        if not disable_wrong_kernels(job, planner, group):
            _announce(job, planner)
            return planner


def _announce(job: Job, planner: Planner) -> None:
    recipe, schedule, ranks = job.recipe, job.schedule, planner.work.ranks
    if keys := recipe.task.model_dump(exclude={"name"}):
        shown = {key: x for key, x in keys.items() if not isinstance(x, list | dict | bool)}
        settings = [f"{key} {x}" for key, x in shown.items()]
        info(f"task   {', '.join([recipe.task.name, *settings])}")
    kind, size = "full  ", recipe.training.batch_size
    if lora := job.setup.lora:
        kind = f"{'dora' if lora.dora else 'lora'}   rank {lora.rank}, alpha {lora.alpha:g},"
    if sharing := planner.work.train.sharing:
        prefixes = f"shared prefixes save {sharing.saving:.0%} of the tokens"
    else:
        reason = planning.why_unshared(job, BatchBounds.of(job.train.examples, size))
        prefixes = f"not shared: {reason or 'the rows have too little in common'}"
    trainable = sum(math.prod(slot.shape) for slot in planner.step.weights.slots.values())
    base = "" if job.setup.quantize == "none" else f", on a base in {job.setup.quantize}"
    info(
        f"{kind} {trainable:,} trainable weights",
        *([f"moe    {describe_experts(planner.step.model, lora)}"] if job.config.moe else []),
        f"steps  {counted(schedule.steps, 'step')}, batch size {size:,}, {recipe.optimizer.name}, "
        f"lr {schedule.peak:g} {schedule.kind}, {counted(schedule.warmup, 'warm-up step')}",
        f"prefix {prefixes}",
        f"device {planner.backend.title}, {dtypes.NAMES[planner.step.model.dtype]}{base}",
        f"memory {planning.describe_plan(job, planner)}",
    )
    if ranks > 1:
        info(f"ranks  {planning.describe_ranks(planner)}")
    if size * recipe.task.examples_per_row < ranks:
        warn(f"some ranks will idle, as training.batch_size is {size} for all of them together")
