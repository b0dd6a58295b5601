"""Advice on what to change when an allocation fails."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from engine.backends.protocol import Backend
from engine.graph import dtypes

if TYPE_CHECKING:
    from entrenar.recipe.schema import Recipe

SHORTER_ANSWERS = "a lower ‹max_new_tokens›"


@contextmanager
def suggesting_on_oom(remedies: Sequence[str]) -> Iterator[None]:
    """Add the remedies, as notes, to a `MemoryError` that the block raises."""
    try:
        yield
    except MemoryError as error:
        for line in ["It would need less with:", *remedies] if remedies else ():
            error.add_note(line)
        raise


def argument_remedies(backend: Backend, precision: str | None, *own: str) -> list[str]:
    """Return the arguments that would help, with a call's `own`. `precision` is None if unused."""
    half = precision and _half_instead_of(precision, backend)
    remedies = [f"‹precision› {half}", *own] if half else [*own]
    if backend.has_own_memory:
        remedies.append("‹device› cpu, which takes the machine's memory instead")
    return remedies


def recipe_remedies(recipe: "Recipe", backend: Backend) -> list[str]:
    """Return the keys that would help a run that ran out of memory although its plan fitted."""
    if recipe.checkpoint_policy.chosen == "memory_budget":
        remedies = ["a lower checkpoint_policy.memory_budget"]
    else:
        remedies = ["checkpoint_policy: {memory_budget: SIZE}, below what `entrenar plan` shows"]
    if recipe.lora and recipe.model.quantize != "nf4":
        remedies.append("model.quantize: nf4")
    if half := _half_instead_of(recipe.precision.compute, backend):
        remedies.append(f"precision: {half}")
    return [*remedies, "a lower training.micro_tokens, or data.max_length with data.overlong"]


def _half_instead_of(precision: str, backend: Backend) -> str | None:
    chosen = dtypes.NAMES[backend.precisions[0]] if precision == "auto" else precision
    if chosen != "fp32":
        return None
    has_bf16 = dtypes.bfloat16 in backend.precisions
    return "bf16" if has_bf16 else "fp16, unless the model overflows it"
