"""The least recomputation that fits a memory budget."""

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

FEWEST_SLOTS = 2  # with one, recomputation grows with the square of the layers
NEARLY_FREE = 16  # flops a byte, as of norms and activations
SPARE = 1.02  # a plan shrinks a little less than what is dropped, as it gains gaps and nodes


class _Drop(NamedTuple):
    flops_per_byte: float
    value: Tensor


class _Ladder:
    """Choices that keep less and less. Rung 0 keeps everything.

    The next rungs drop one value each, cheapest per byte first, until only block inputs are left.
    The rest each hold one block input fewer.
    """

    def __init__(self, activations: Activations, sizes: Sizes):
        self.activations, self.sizes = activations, sizes
        self.drops = _cheapest_first(activations, sizes)
        self.slots = range(activations.blocks - 2, FEWEST_SLOTS - 1, -1)
        one_input = sum(
            x.spec.nbytes(sizes) for x, block in activations.inputs.items() if block == 1
        )
        gains = [drop.value.spec.nbytes(sizes) for drop in self.drops] + [one_input] * len(
            self.slots
        )
        self.saved, self.top = list(accumulate(gains, initial=0)), len(gains)

    def choice(self, rung: int) -> Choice:
        if rung > len(self.drops):
            return Binomial(self.slots[rung - len(self.drops) - 1])(self.activations, self.sizes)
        return Choice({*self.activations.inputs, *(drop.value for drop in self.drops[rung:])})

    def above(self, rung: int, nbytes: int) -> int:
        """The first rung to save that much more. None skips the one that keeps only inputs."""
        exact, ample = (bisect_left(self.saved, self.saved[rung] + nbytes * x) for x in (1, SPARE))
        if ample <= len(self.drops) and self.drops[ample - 1].flops_per_byte < NEARLY_FREE:
            return ample  # which spares a second attempt
        return min(exact, len(self.drops) if rung < len(self.drops) else self.top)


def least_recomputation(
    activations: Activations,
    sizes: Sizes,
    saving_all: Outcome,
    attempt: Callable[[Choice], Outcome],
    excess: Callable[[Outcome], int],
) -> Outcome:
    """The first attempt without an excess of bytes; failing that, the one with the least."""
    ladder, rung, outcomes = _Ladder(activations, sizes), 0, [saving_all]
    while excess(outcomes[-1]) > 0 and rung < ladder.top:
        # If three attempts have not done it, dropping gains little here, so the strides double.
        rung = ladder.above(rung, excess(outcomes[-1]) * 2 ** max(len(outcomes) - 3, 0))
        outcomes.append(attempt(ladder.choice(rung)))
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
    """One block's values. Each drop can cheapen the next, as they share what is rebuilt."""
    kept = {*activations.inputs, *values}
    rebuilt: set[Tensor] = set()

    def price(x: Tensor) -> _Drop:
        steps = activations.steps_to(x, kept - {x}, rebuilt)
        flops = sum(op.flops(inputs, outputs, sizes) for op, inputs, outputs in steps)
        return _Drop(flops / max(x.spec.nbytes(sizes), 1), x)

    prices = {x: price(x) for x in values}
    while prices:
        drop = prices.pop(min(prices, key=lambda x: prices[x].flops_per_byte))
        kept.remove(drop.value)
        steps = list(activations.steps_to(drop.value, kept, rebuilt))
        made = [x for _, _, outputs in steps for x in outputs]
        rebuilt.update(made)
        prices.update((x, _Drop(0, x)) for x in made if x in prices)
        yield drop
