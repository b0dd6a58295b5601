"""A run's pins: what `auto`, a branch or a default meant at its start, and goes on meaning."""

from collections.abc import Iterator

from entrenar.recipe.loading import from_document
from entrenar.recipe.schema import Recipe, TemplateFrom
from entrenar.recipe.sections import Section
from entrenar.run.state import RunState


def pinnable(recipe: Recipe) -> Iterator[tuple[str, Section, str]]:
    """Yield each key that a run pins: a name for what it asks, its section, and its name there."""
    data, model, optimizer = recipe.data, recipe.model, recipe.optimizer
    yield f"model {model.path}@{model.revision}", model, "revision"
    yield f"chat setup {model.chat_setup}", model, "chat_setup"
    for source in data.all_sources().values():
        if source.hub:
            yield f"data {source.hub}@{source.revision or 'main'}", source, "revision"
    if isinstance(template := data.chat_template, TemplateFrom):
        yield f"model {template.model}@{template.revision}", template, "revision"
    if teacher := getattr(recipe.task, "teacher", None):
        yield f"model {teacher.path}@{teacher.revision}", teacher, "revision"
    for key in recipe.task.pinned_keys:
        yield f"{key} {getattr(recipe.task, key)}", recipe.task, key
    yield f"lr {optimizer.lr}", optimizer, "lr"
    yield f"head_lr_ratio {optimizer.head_lr_ratio}", optimizer, "head_lr_ratio"
    is_given = "warmup_ratio" in optimizer.model_fields_set or optimizer.warmup_steps is not None
    yield f"warmup_ratio {'set' if is_given else 'default'}", optimizer, "warmup_ratio"
    if recipe.stops_by_answers:
        is_set = "max_new_tokens" in recipe.eval.model_fields_set
        yield f"max_new_tokens {'set' if is_set else 'auto'}", recipe.eval, "max_new_tokens"
    yield f"date {data.date}", data, "date"
    yield f"split {data.split_by}", data, "split_by"
    yield f"special tokens {data.special_tokens}", data, "special_tokens"


def pinned(recipe: Recipe, state: RunState) -> Recipe:
    """Return the recipe with the run's own values for `auto`, branches, the date and labels."""
    recipe = recipe.model_copy(deep=True)
    for asked, section, name in list(pinnable(recipe)):
        if asked in state.identity.pins:
            setattr(section, name, state.identity.pins[asked])
    earlier_task = from_document(state.identity.recipe).task
    for key in [key for key, value in recipe.task if value is None]:
        setattr(recipe.task, key, getattr(earlier_task, key, None))
    if recipe.precision.compute == "auto":
        recipe.precision = recipe.precision.model_copy(update={"compute": state.setup.precision})
    return recipe


def without_revisions(state: RunState) -> RunState:
    """Return a state without its pins of branches, which then mean their present commits."""
    state = state.model_copy(deep=True)
    pins = state.identity.pins.items()
    state.identity.pins = {name: x for name, x in pins if not name.startswith(("model ", "data "))}
    return state
