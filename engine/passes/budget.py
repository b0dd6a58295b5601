"""The search for the least recomputation that fits a memory budget."""

import heapq
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple, TypeVar

from engine.graph.shapes import Sizes
from engine.graph.tensor import Tensor
from engine.passes.policies import Binomial
from engine.passes.recompute import Activations, Choice

Outcome = TypeVar("Outcome")

MIN_SLOTS = 2  # with one, recomputation grows with the square of the layers
NEARLY_FREE = 16  # FLOPs per byte, as for norms and activations
MARGIN = 1.02  # a plan shrinks a little less than what is dropped, as it gains gaps and nodes


class _Drop(NamedTuple):
    flops_per_byte: float
    value: Tensor


class _Levels:
    """Recomputation plans that keep less and less, by level. Level 0 keeps everything.

    The next levels drop one value each, cheapest per byte first, until only block inputs are left.
    The rest each hold one block input fewer.
    """

    def __init__(self, activations: Activations, sizes: Sizes):
        self.activations, self.sizes = activations, sizes
        self.drops = _cheapest_first(activations, sizes)
        self.slots = range(activations.blocks - 2, MIN_SLOTS - 1, -1)
        one_input = sum(x.spec.nbytes(sizes) for x, n in activations.inputs.items() if n == 1)
        gains = [drop.value.spec.nbytes(sizes) for drop in self.drops]
        gains += [one_input] * len(self.slots)
        self.saved, self.top = list(accumulate(gains, initial=0)), len(gains)

    def choice(self, level: int) -> Choice:
        if level > len(self.drops):
            return Binomial(self.slots[level - len(self.drops) - 1])(self.activations, self.sizes)
        return Choice({*self.activations.inputs, *(x.value for x in self.drops[level:])})

    def next_level(self, level: int, nbytes: int) -> int:
        """Return the first level to save `nbytes` more, never skipping that of only inputs."""
        exact = bisect_left(self.saved, self.saved[level] + nbytes)
        ample = bisect_left(self.saved, self.saved[level] + nbytes * MARGIN)
        if ample <= len(self.drops) and self.drops[ample - 1].flops_per_byte < NEARLY_FREE:
            return ample  # which saves a second attempt
        return min(exact, len(self.drops) if level < len(self.drops) else self.top)


def least_recomputation(
    activations: Activations,
    sizes: Sizes,
    saving_all: Outcome,
    attempt: Callable[[Choice], Outcome],
    excess: Callable[[Outcome], int],
) -> Outcome:
    """Return the first attempt with no excess of bytes, or else the one with the least."""
    levels, level, outcomes = _Levels(activations, sizes), 0, [saving_all]
    while excess(outcomes[-1]) > 0 and level < levels.top:
        # If three attempts have not done it, dropping gains little here, so the strides double.
        level = levels.next_level(level, excess(outcomes[-1]) * 2 ** max(len(outcomes) - 3, 0))
        outcomes.append(attempt(levels.choice(level)))
    return min(outcomes, key=excess)


def _cheapest_first(activations: Activations, sizes: Sizes) -> list[_Drop]:
    by_block: dict[int, list[Tensor]] = defaultdict(list)
    for x in activations.needed:
        if activations.is_dropped(x, activations.inputs):
            by_block[activations.layer[x]].append(x)
    # Early blocks win ties: they are recomputed last, when most memory is free again.
    drops = [_drops(activations, by_block[layer], sizes) for layer in sorted(by_block)]
    return list(heapq.merge(*drops, key=lambda drop: drop.flops_per_byte))


def _drops(activations: Activations, values: list[Tensor], sizes: Sizes) -> Iterator[_Drop]:
    """Yield a block's values, cheapest first. A drop can cheapen the next, by shared work."""
    kept = {*activations.inputs, *values}
    rebuilt: set[Tensor] = set()

    def cost(x: Tensor) -> _Drop:
        steps = activations.steps_to(x, kept - {x}, rebuilt)
        flops = sum(op.flops(inputs, outputs, sizes) for op, inputs, outputs in steps)
        return _Drop(flops / max(x.spec.nbytes(sizes), 1), x)

    costs = {x: cost(x) for x in values}
    while costs:
        drop = costs.pop(min(costs, key=lambda x: costs[x].flops_per_byte))
        kept.remove(drop.value)
        steps = list(activations.steps_to(drop.value, kept, rebuilt))
        made = [x for _, _, outputs in steps for x in outputs]
        rebuilt.update(made)
        costs.update((x, _Drop(0, x)) for x in made if x in costs)
        yield drop
