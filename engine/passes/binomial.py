"""Griewank's binomial checkpointing: the least recomputation for a number of held block inputs."""

import math


def optimal_checkpoints(layers: int) -> int:
    """Return the number of block inputs to hold that balances memory against recomputation."""
    if layers < 1:
        raise ValueError(f"expected at least one layer, not {layers}")
    return math.isqrt(layers - 1) + 1


def advances(blocks: int, slots: int) -> int:
    """Return the fewest forward runs of blocks needed, besides each one's run for its gradient."""
    repeats = 0
    while math.comb(slots + repeats, slots) < blocks:
        repeats += 1
    return repeats * blocks - math.comb(slots + repeats, slots + 1)


def schedule(blocks: int, slots: int) -> dict[int, list[int]]:
    """Map each block to those whose inputs are computed, in order, just before its backward pass.

    The last block's are computed by the forward pass. The first block's input takes a slot.
    """
    stops: dict[int, list[int]] = {}
    held = [0]
    for block in reversed(range(blocks)):
        stops[block] = []
        while held[-1] < block:
            held.append(held[-1] + _stride(block + 1 - held[-1], slots + 1 - len(held)))
            stops[block].append(held[-1])
        held.pop()
    return stops


def _stride(blocks: int, slots: int) -> int:
    """Return how many blocks to advance from a held input before holding another."""
    if slots == 1:
        return blocks - 1
    cost = {n: n + advances(n, slots) + advances(blocks - n, slots - 1) for n in range(1, blocks)}
    return min(cost, key=cost.__getitem__)
