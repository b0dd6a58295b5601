"""The gates of `eval` and `compare`: those of their arguments, and those of a recipe."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple, Self

from engine.errors import InputError, suggestion
from engine.events import warn
from entrenar.gates import Gate
from entrenar.recipe.evaluation import FRACTIONS, Bounds
from entrenar.recipe.schema import Recipe
from entrenar.recipe.sections import NUMBER

CONDITION = re.compile(rf"\s*(\w+)\s*([<>])(=?)\s*({NUMBER.strip('^$')})\s*")


class Condition(NamedTuple):
    """A bound that a caller sets on a metric, as in "loss<2"."""

    metric: str
    side: Literal["min", "max"]
    bound: float


class EvalGates(NamedTuple):
    """Bounds by the names that their metrics have in a run."""

    conditions: Sequence[Condition]
    of_recipe: Mapping[str, Bounds]
    has_own_loss: bool = False  # the recipe's eval_loss is another than the one that eval measures

    @classmethod
    def of(cls, texts: Sequence[str], recipe: Recipe | None) -> Self:
        conditions = list(map(_parsed, texts))
        if recipe is None:
            return cls(conditions, {})
        has_own_loss = bool(recipe.task.step_metrics) and not recipe.task.scores_in_eval
        return cls(conditions, recipe.gates, has_own_loss)

    @property
    def metrics(self) -> list[str]:
        return [*(condition.metric for condition in self.conditions), *self.of_recipe]

    def applicable(self, measured: Collection[str]) -> dict[str, Bounds]:
        """Return the gates on these metrics: the recipe's, tightened by the caller's conditions."""
        in_training = {"loss", *["eval_loss"] * self.has_own_loss}
        usable = [x for x in self.of_recipe if _in_eval(x) in measured and x not in in_training]
        if skipped := [name for name in self.of_recipe if name not in usable]:
            warn(f"only train can apply these gates of the recipe: {', '.join(skipped)}")
        gates = {name: self.of_recipe[name] for name in usable}
        for metric, side, bound in self.conditions:
            if _in_eval(metric) not in measured:
                problem = f"‹gate› is on {metric}, which is not measured here"
                raise InputError(f"{problem}; {suggestion(metric, measured)}")
            bounds = gates.get(metric) or Bounds.model_construct()
            if (earlier := getattr(bounds, side)) is not None:
                bound = max(earlier, bound) if side == "min" else min(earlier, bound)
            gates[metric] = bounds.model_copy(update={side: bound})
        return gates


def apply_gates(
    gates: Mapping[str, Bounds],
    scores: Mapping[str, float],
    others: Mapping[str, Mapping[str, float]],
) -> dict[str, Gate]:
    """Return the gates on some scores. `others` has those of the models that they compare with."""
    return {k: x.gate(_in_eval(k), scores[_in_eval(k)], others) for k, x in gates.items()}


def _in_eval(metric: str) -> str:
    return "loss" if metric == "eval_loss" else metric


def _parsed(condition: str) -> Condition:
    if not (found := CONDITION.fullmatch(condition)):
        expected = "a metric, >=, <=, > or <, and a number, in quotes, as in 'exact_match>=0.5'"
        raise InputError(f"‹gate› {condition}: expected {expected}")
    metric, sign, is_inclusive, bound = found[1], found[2], found[3], float(found[4])
    if metric in FRACTIONS and bound > 1:
        raise InputError(f"‹gate› {condition}: {metric} is a fraction, from 0 to 1")
    bound = bound if is_inclusive else math.nextafter(bound, math.inf if sign == ">" else -math.inf)
    return Condition(metric, "min" if sign == ">" else "max", bound)
