"""A run's steps and its learning rates, from its recipe, its model and the size of its data."""

import math

from engine.data.dataset import Dataset
from engine.events import info, warn
from engine.train.model_setup import ModelSetup
from engine.train.optimizers import Schedule
from entrenar.recipe.origins import Origins
from entrenar.recipe.schema import Optimizer, Recipe, Training
from entrenar.text import counted

ENCODER_EPOCHS = 3  # of a classifier or a regressor, as in transformers; one leaves it short


def steps_per_epoch(recipe: Recipe, rows: int) -> int:
    return math.ceil(rows / recipe.training.batch_size) * recipe.task.steps_per_batch


def resolve_schedule(
    recipe: Recipe, setup: ModelSetup, train: Dataset, origins: Origins
) -> Schedule:
    """Return the schedule, and put the sizes and the rates that are left to us into the recipe."""
    training, optimizer, rows = recipe.training, recipe.optimizer, len(train.examples)
    if training.batch_unit == "packed":
        sequences, length = training.batch_size, recipe.data.max_length
        training.batch_size = min(round(sequences * length * rows / train.tokens), rows)
        training.batch_unit = "rows"
        room = f"{counted(sequences, 'packed sequence')} of {length:,} tokens"
        info(f"batch  {counted(training.batch_size, 'row')} for {room}")
    per_epoch, is_set = steps_per_epoch(recipe, rows), "epochs" in training.model_fields_set
    if setup.config.encoder and setup.labels and not is_set and not training.max_steps:
        training.epochs = ENCODER_EPOCHS
    # It is rounded first, since 1.1 times 10 is a little over 11.
    steps = training.max_steps or max(math.ceil(round(training.epochs * per_epoch, 6)), 1)
    if training.max_steps and training.epochs != Training().epochs:
        warn("training.epochs has no effect, as training.max_steps is set")
    interval = per_epoch if training.eval_every == "epoch" else training.eval_every
    if training.patience and steps <= (interval or 1):
        warn("training.patience has no effect, as the run evaluates only once")
    rates, lr_ratio = recipe.task.learning_rates, recipe.lora.lr_ratio if recipe.lora else 1
    if optimizer.head_lr_ratio == "auto" and recipe.task.has_head:
        is_ours = optimizer.lr == "auto"  # a rate that is given is that of every weight
        optimizer.head_lr_ratio = rates.head_ratio(has_lora=bool(recipe.lora)) if is_ours else 1.0
    if optimizer.lr == "auto":
        width, batch = setup.config.hidden_size, training.batch_size * recipe.task.examples_per_row
        optimizer.lr = rates.peak(width, steps, batch, setup.requested_lora, lr_ratio)
    warmup = _warmup(optimizer, steps, origins)
    return Schedule(optimizer.schedule, optimizer.lr, steps, warmup, optimizer.min_lr_ratio)


def _warmup(optimizer: Optimizer, steps: int, origins: Origins) -> int:
    """Return the warm-up's steps. Its first has a rate of zero, so a run of one step has none."""
    if (warmup := optimizer.warmup_steps) is None:
        return min(math.ceil(optimizer.warmup_ratio * steps), steps - 1)
    if warmup and steps == 1:
        message = "a run of one step learns nothing with a warm-up"
        raise origins.error("optimizer.warmup_steps", message)
    if warmup >= steps:
        warn("the run ends within its warm-up, before it reaches optimizer.lr")
    if optimizer.warmup_ratio != Optimizer().warmup_ratio:
        warn("optimizer.warmup_ratio has no effect, as optimizer.warmup_steps is set")
    return warmup
