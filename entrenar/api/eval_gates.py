"""The gates of `eval` and `compare`: those of their arguments, and those of a recipe."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Self

from engine.errors import InputError, suggestion
from engine.events import warn
from entrenar.gates import Gate
from entrenar.recipe.evaluation import FRACTIONS, Bounds
from entrenar.recipe.schema import Recipe
from entrenar.recipe.sections import NUMBER

CONDITION = re.compile(rf"\s*(\w+)\s*([<>])(=?)\s*({NUMBER.strip('^$')})\s*")


class EvalGates(NamedTuple):
    """Bounds by the names that their metrics have in a run."""

    of_arguments: Mapping[str, Bounds]
    of_recipe: Mapping[str, Bounds]
    has_own_loss: bool = False  # the recipe's eval_loss is another than the one that eval measures

    @classmethod
    def of(cls, conditions: Sequence[str], recipe: Recipe | None) -> Self:
        gates: dict[str, Bounds] = {}
        for condition in conditions:
            metric, side, bound = _parsed(condition)
            bounds = gates.get(metric) or Bounds.model_construct()
            tighter = max if side == "min" else min
            earlier = getattr(bounds, side)
            gates[metric] = bounds.model_copy(
                update={side: bound if earlier is None else tighter(earlier, bound)}
            )
        if recipe is None:
            return cls(gates, {})
        return cls(gates, recipe.gates, has_own_loss=bool(recipe.task.step_metrics))

    @property
    def metrics(self) -> list[str]:
        return [*self.of_arguments, *self.of_recipe]

    def applicable(self, measured: Collection[str]) -> dict[str, Bounds]:
        """Return the gates on these metrics. An argument's replaces the recipe's on its metric."""
        for name in self.of_arguments:
            if _in_eval(name) not in measured:
                problem = f"‹gate› is on {name}, which is not measured here"
                raise InputError(f"{problem}; {suggestion(name, measured)}")
        in_training = {"loss", *["eval_loss"] * self.has_own_loss}
        kept = {
            k: x
            for k, x in self.of_recipe.items()
            if _in_eval(k) in measured and k not in in_training
        }
        if skipped := [name for name in self.of_recipe if name not in kept]:
            warn(f"only train can apply these gates of the recipe: {', '.join(skipped)}")
        return kept | dict(self.of_arguments)


def apply_gates(
    gates: Mapping[str, Bounds],
    scores: Mapping[str, float],
    others: Mapping[str, Mapping[str, float]],
) -> dict[str, Gate]:
    """Return the gates on some scores. `others` has those of the models that they compare with."""
    return {k: x.gate(_in_eval(k), scores[_in_eval(k)], others) for k, x in gates.items()}


def _in_eval(metric: str) -> str:
    return "loss" if metric == "eval_loss" else metric


def _parsed(condition: str) -> tuple[str, str, float]:
    """Return the metric of a condition such as "loss<2", whether it is a min or a max, and that."""
    if not (found := CONDITION.fullmatch(condition)):
        expected = "a metric, >=, <=, > or <, and a number, in quotes, as in 'exact_match>=0.5'"
        raise InputError(f"‹gate› {condition}: expected {expected}")
    metric, sign, is_inclusive, bound = found[1], found[2], found[3], float(found[4])
    if metric in FRACTIONS and bound > 1:
        raise InputError(f"‹gate› {condition}: {metric} is a fraction, from 0 to 1")
    bound = bound if is_inclusive else math.nextafter(bound, math.inf if sign == ">" else -math.inf)
    return metric, "min" if sign == ">" else "max", bound
