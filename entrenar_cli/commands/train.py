"""entrenar train."""

import gc
import math
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from engine.backends.protocol import Backend
from engine.cache import cache_folder
from engine.data.sources import matching_paths
from engine.formats.huggingface import CANDIDATE
from engine.graph import dtypes
from engine.ranks.team import Team
from engine.runtime.devices import device_for_rank
from engine.units import parse_seconds
from entrenar_cli.commands.plan import report, room_for_each
from entrenar_cli.fitting import Fitting, collector_paused
from entrenar_cli.job import Job
from entrenar_cli.out_of_memory import advising, recipe_remedies
from entrenar_cli.ranks.agreeing import require_alike
from entrenar_cli.recipe.loading import LoadedRecipe, as_document
from entrenar_cli.recipe.schema import Recipe
from entrenar_cli.run import resuming
from entrenar_cli.run.answers import Answering
from entrenar_cli.run.folder import RunFolder
from entrenar_cli.run.learning import Learning, load_trainer
from entrenar_cli.run.resuming import Earlier
from entrenar_cli.run.room import require_room
from entrenar_cli.run.run import Run
from entrenar_cli.run.state import Identity, RunState, Setup
from entrenar_cli.run.training import Training, follow
from entrenar_cli.self_check import disable_wrong_kernels, warn_of_fallbacks
from entrenar_cli.stopping import deadline
from entrenar_cli.terminal import Terminal, counted

DRY_RUN = "train --dry-run"


class Flags(NamedTuple):
    resume: bool
    overwrite: bool
    dry_run: bool
    ranks: int  # the team's, but for a dry run
    started: float  # by the monotonic clock

    @property
    def purpose(self) -> str:
        return DRY_RUN if self.dry_run else "train"


def run(loaded: LoadedRecipe, flags: Flags, team: Team, terminal: Terminal) -> None:
    backend, limit = _device(loaded, team), loaded.recipe.training.max_time
    until = flags.started + parse_seconds(limit) if limit else None
    with advising(recipe_remedies(loaded.recipe, backend)):
        if team.leads:
            _lead(loaded, backend, flags, until, team, terminal)
        else:
            _follow(loaded, backend, flags, until, team)


def _lead(
    loaded: LoadedRecipe,
    backend: Backend,
    flags: Flags,
    until: float | None,
    team: Team,
    terminal: Terminal,
) -> None:
    recipe, origins = loaded
    recipe.output = recipe.output or str(Path("runs", origins.file.stem).resolve())
    folder = RunFolder(Path(recipe.output), [x.type for x in recipe.export], not recipe.lora)
    with ExitStack() as holding:
        # A new folder is made only once nothing can be refused any more.
        if (was_run := folder.is_run) and not flags.dry_run:
            holding.enter_context(folder.held())
            folder.sweep()
        earlier = resuming.find(folder, terminal) if flags.resume and was_run else None
        reached = earlier.reached if earlier else -1
        folder.check(_inputs(recipe), flags.resume or flags.overwrite, reached)
        job, earlier = _prepared(loaded, backend, earlier, flags.purpose, team, terminal)
        if flags.dry_run:
            if earlier:  # otherwise it needs no weights
                _identified(job, recipe, earlier, folder, terminal)
            job.files.require_weights()
            memory = room_for_each(backend, flags.ranks // team.size)
            with collector_paused():
                return report(Fitting(job, backend, memory, flags.ranks), False, terminal)
        identity = _identified(job, recipe, earlier, folder, terminal)
        if earlier and not earlier.snapshot:
            ready = _reopened(job, backend, identity, earlier.state, folder, terminal)
        else:
            ready = _loaded(job, backend, identity, earlier, folder, team, terminal)
            holding.enter_context(folder.held())
            folder.check([], was_run, reached)
            if earlier:
                folder.rewind(earlier.snapshot, identity.recipe)
            else:
                folder.start(identity.recipe)
        ready.finish(until)


def _follow(
    loaded: LoadedRecipe, backend: Backend, flags: Flags, until: float | None, team: Team
) -> None:
    """It never looks at the run's folder, which need not be on its machine."""
    terminal = Terminal(quiet=True)
    job, earlier = _prepared(loaded, backend, None, flags.purpose, team, terminal)
    if flags.dry_run or (earlier and not earlier.snapshot):
        return
    fitting = _fitted(job, backend, earlier.state.setup if earlier else None, team, terminal)
    learning = Learning(fitting, earlier.snapshot if earlier else None, None, team, terminal)
    with deadline(until) as enforce:
        follow(learning, enforce)


def warm(loaded: LoadedRecipe, team: Team, terminal: Terminal) -> None:
    """Runs each program of the job once, which downloads, tokenises and compiles what it needs."""
    backend = _device(loaded, team)
    with advising(recipe_remedies(loaded.recipe, backend)):
        job, _ = _prepared(loaded, backend, None, "train --warm", team, terminal)
        _run_each_program(_fitted(job, backend, None, team, terminal), team, terminal)
    team.meet()
    warn_of_fallbacks(backend.fallbacks, terminal)
    terminal.result({"cache": str(cache_folder())}, f"The kernels are in {cache_folder()}")


def _run_each_program(fitting: Fitting, team: Team, terminal: Terminal) -> None:
    job, backend = fitting.job, fitting.backend
    trainer = load_trainer(fitting, None, team)
    objective, rows = job.objective, list(job.train.examples[: job.recipe.training.batch_size])
    val = job.val.examples[: 2 * team.size] if job.val else []
    list(objective.preparation(trainer, [rows], val) or ())
    lesson = objective.lesson(trainer, 1, rows)
    # In the second run CUDA's autotuner compares results, which takes an adapter that is not zero.
    trainer.update(1, job.schedule.peak, trainer.accumulate(trainer.prepare(1, lesson)).norm)
    trainer.accumulate(trainer.prepare(1, lesson))
    trainer.update(1, 0.0, math.inf)
    if val:
        objective.validate(trainer, 1, val)
    if job.questions:
        Answering(job, fitting.model, backend, trainer.arena).samples(terminal)


def _device(loaded: LoadedRecipe, team: Team) -> Backend:
    with loaded.origins.blaming("device"):
        return device_for_rank(loaded.recipe.device, team.local_rank)


def _prepared(
    loaded: LoadedRecipe,
    backend: Backend,
    leaders: Earlier | None,
    purpose: str,
    team: Team,
    terminal: Terminal,
) -> tuple[Job, Earlier | None]:
    """With the earlier run, as the leader found it."""
    (recipe, origins), earlier = loaded, team.told(lambda: leaders)
    pinned = resuming.pinned(recipe, earlier.state) if earlier else recipe
    with team.one_per_machine_first():
        job = Job.prepare(LoadedRecipe(pinned, origins), terminal)
    with origins.blaming("precision"):
        name = dtypes.NAMES[backend.precision(pinned.precision.compute, job.config.overflows_fp16)]
    job.recipe.precision = pinned.precision.model_copy(update={"compute": name})
    with team.one_per_machine_first():
        if not job.has_read_weights and purpose != DRY_RUN:
            with collector_paused():  # a model that cannot fit is not downloaded
                Fitting(job, backend, backend.available_bytes(), team.size).require_fit(terminal)
            job = job.with_untrained_tokens(terminal)
    require_alike(job, backend, purpose, team)
    return job, earlier


def _identified(
    job: Job, asked: Recipe, earlier: Earlier | None, folder: RunFolder, terminal: Terminal
) -> Identity:
    identity = resuming.identify(job, asked, folder.path)
    if earlier:
        resuming.require_same(earlier.state.identity, identity, job)
        resuming.check_rewards(earlier, identity, job, folder.state.exists(), terminal)
        identity.pins |= earlier.state.identity.pins
    return identity


def _reopened(
    job: Job,
    backend: Backend,
    identity: Identity,
    state: RunState,
    folder: RunFolder,
    terminal: Terminal,
) -> Run:
    terminal.say(f"resume the training ended at step {state.progress.step:,}")
    resuming.forget_outdated(state, identity)
    for key in ("training", "device", "checkpoint_policy"):  # they tell how it was trained
        identity.recipe[key] = state.identity.recipe[key]
    state.identity = identity
    state.write(folder.state)
    folder.describe(identity.recipe)
    return Run(job, backend, folder, state, terminal, None)


def _loaded(
    job: Job,
    backend: Backend,
    identity: Identity,
    earlier: Earlier | None,
    folder: RunFolder,
    team: Team,
    terminal: Terminal,
) -> Run:
    fitting = _fitted(job, backend, earlier.state.setup if earlier else None, team, terminal)
    identity.recipe, setup = as_document(job.recipe, folder.path), Setup.of(fitting)
    state = RunState(identity=identity, setup=setup)
    if earlier:
        terminal.say(f"resume from step {earlier.state.progress.step:,}")
        if job.policy is None and setup.micro_tokens == earlier.state.setup.micro_tokens:
            # With the packs' size given, the same plan may go by another name.
            is_same = setup.footprint["activations"] == earlier.state.setup.footprint["activations"]
            setup.policy = earlier.state.setup.policy if is_same else setup.policy
        resuming.note_changes(earlier.state.setup, setup, terminal)
        resuming.forget_outdated(earlier.state, identity)
        state = earlier.state.model_copy(update={"identity": identity, "setup": setup})
    learning = Learning(fitting, earlier.snapshot if earlier else None, state, team, terminal)
    require_room(fitting, folder, state.progress.step, terminal)  # now that the base is downloaded
    return Run(job, backend, folder, state, terminal, Training(learning, folder))


def _fitted(
    job: Job, backend: Backend, earlier: Setup | None, team: Team, terminal: Terminal
) -> Fitting:
    """Alike on all ranks. With the earlier plan, if the recipe leaves that open and it fits."""
    training, device = job.recipe.training, team.told(lambda: backend.name)
    memory = min(filter(None, team.gather(backend.available_bytes())), default=None)
    if (
        earlier
        and (earlier.device, earlier.ranks) == (device, team.size)
        and earlier.memory
        and memory
        and sum(earlier.footprint.values()) <= memory
    ):
        if job.policy is None:
            memory = min(memory, earlier.memory)
        if training.micro_tokens == "auto":
            training.micro_tokens = earlier.micro_tokens
    while True:  # plain kernels take another plan, which is checked in its turn
        with collector_paused():
            fitting = Fitting(job, backend, memory, team.size)
            fitting.require_fit(terminal)
            gc.collect()  # the graphs that planning tried
        if not disable_wrong_kernels(fitting, team, terminal):
            break
    training.micro_tokens = fitting.plan.micro_tokens
    _announce(fitting, terminal)
    return fitting


def _inputs(recipe: Recipe) -> list[Path]:
    data, model = recipe.data, recipe.model.path
    sources = data.all_sources().values()
    paths = [str(path) for x in sources if x.path for path in matching_paths(x.path)]
    paths += [model, f"{model}/model", f"{model}/{CANDIDATE}", str(data.chat_template)]
    paths += [reward.name.rpartition(":")[0] for reward in recipe.task.rewards]
    if recipe.lora and recipe.lora.init_from:
        paths += [recipe.lora.init_from, f"{recipe.lora.init_from}/adapter"]
    return [path for path in map(Path, paths) if path.is_absolute() and path.exists()]


def _announce(fitting: Fitting, terminal: Terminal) -> None:
    job, recipe = fitting.job, fitting.job.recipe
    trainable = sum(math.prod(slot.shape) for slot in fitting.slots.values())
    base = ", on a base in nf4" if job.config.nf4_group else ""
    if (task := recipe.task).name != "sft":
        values = {key: getattr(task, key) for key in task.kind.keys}
        settings = [f"{key} {x}" for key, x in values.items() if not isinstance(x, list | bool)]
        terminal.say(f"task   {', '.join([task.name, *settings])}")
    kind = "full  "
    if lora := job.tuning.settings:
        kind = f"{'dora' if lora.dora else 'lora'}   rank {lora.rank}, alpha {lora.alpha:g},"
    terminal.say(
        f"{kind} {trainable:,} trainable weights",
        f"steps  {job.schedule.steps:,} of {counted(recipe.training.batch_size, 'row')}, "
        f"{recipe.optimizer.name}, lr {job.schedule.peak:g} {job.schedule.kind}, "
        f"{counted(job.schedule.warmup, 'warm-up step')}",
        f"prefix {fitting.describe_sharing()}",
        f"device {fitting.backend.title}, {dtypes.NAMES[fitting.model.dtype]}{base}",
        f"memory {fitting.describe()}",
    )
    if fitting.ranks > 1:
        terminal.say(f"ranks  {fitting.describe_ranks()}")
    if (rows := recipe.training.batch_size) * recipe.task.examples_per_row < fitting.ranks:
        terminal.warn(
            f"some ranks will idle, as training.batch_size is {rows} for all of them together"
        )
