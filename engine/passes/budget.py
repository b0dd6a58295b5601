"""The least recomputation that fits a memory budget."""

import heapq
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple, TypeVar

from engine.graph.shapes import Sizes
from engine.graph.tensor import Tensor
from engine.passes.binomial import optimal_checkpoints
from engine.passes.policies import Binomial
from engine.passes.recompute import Activations, Choice

Outcome = TypeVar("Outcome")
SHORTFALL = 50  # one part in this many of what is dropped is lost to gaps and to more nodes


class _Drop(NamedTuple):
    flops_per_byte: float
    value: Tensor


def least_recomputation(
    activations: Activations,
    sizes: Sizes,
    saving_all: Outcome,
    attempt: Callable[[Choice], Outcome],
    excess: Callable[[Outcome], int],
) -> Outcome:
    """The first attempt without an excess of bytes; failing that, the most frugal one.

    The rungs of the ladder drop one value each, cheapest per byte first, until only block inputs
    are left. Those after them hold ever fewer block inputs.
    """
    order = _cheapest_first(activations, sizes)
    blocks = activations.blocks
    slots = range(blocks - 2, optimal_checkpoints(blocks) - 1, -1)
    input_bytes = sum(x.spec.nbytes(sizes) for x in activations.inputs) // max(blocks - 1, 1)
    gains = [*(x.spec.nbytes(sizes) for x in order), *[input_bytes] * len(slots)]
    saved = list(accumulate(gains, initial=0))

    def choice(rung: int) -> Choice:
        if rung > len(order):
            return Binomial(slots[rung - len(order) - 1])(activations, sizes)
        return Choice({*activations.inputs, *order[rung:]})

    outcomes, rung = [saving_all], 0
    while (over := excess(outcomes[-1])) > 0 and rung < len(gains):
        # A plan shrinks by about what is dropped. Where it does not, the strides lengthen.
        goal = saved[rung] + (over << max(len(outcomes) - 3, 0)) + over // SHORTFALL
        rung = min(bisect_left(saved, goal), len(order) if rung < len(order) else len(gains))
        outcomes.append(attempt(choice(rung)))
    return min(outcomes, key=excess)


def _cheapest_first(activations: Activations, sizes: Sizes) -> list[Tensor]:
    by_block: dict[int, list[Tensor]] = defaultdict(list)
    for x in activations.needed:
        if activations.is_dropped(x, activations.inputs):
            by_block[activations.layer[x]].append(x)
    # Early blocks win ties: they are recomputed last, when most memory is free again.
    drops = [_drops(activations, by_block[layer], sizes) for layer in sorted(by_block)]
    return [drop.value for drop in heapq.merge(*drops, key=lambda drop: drop.flops_per_byte)]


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
