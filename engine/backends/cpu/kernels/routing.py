"""Kernels that route tokens to experts; see `engine.ops.routing`."""

from engine.backends.cpu.compiler import kernel
from engine.backends.cpu.intrinsics import int32_at, row
from engine.backends.cpu.kernels.scalar import INFINITY, ONE, ZERO
from engine.backends.cpu.native import Matrix, Task


@kernel
def top_k_mask(task: Task, scores: Matrix, mask: Matrix, k: int) -> None:
    """Count the scores that are ahead of each, which vectorizes. A work item is a row."""
    for r in range(task.start, task.stop):
        values = row(scores, r)
        for column in range(scores.columns):
            own, ahead = values[column] if values[column] == values[column] else -INFINITY, 0
            for i in range(scores.columns):
                other = values[i] if values[i] == values[i] else -INFINITY
                ahead += (other > own) | ((other == own) & (i < column))
            row(mask, r)[column] = ONE if ahead < k else ZERO


@kernel
def sort_by_expert(
    task: Task, mask: Matrix, tokens: Matrix, cells: Matrix, positions: Matrix, offsets: Matrix
) -> None:
    """Sort by counting. An expert's end is first set to its start, and grows with its rows."""
    ends, experts, start = int32_at(offsets.address, 1), mask.columns, 0
    for expert in range(-1, experts):
        ends[expert] = 0
    for token in range(mask.rows):
        for expert in range(experts):
            ends[expert] += row(mask, token)[expert] != 0
    for expert in range(experts):
        ends[expert], start = start, start + ends[expert]
    assignment = 0
    for token in range(mask.rows):
        for expert in range(experts):
            if row(mask, token)[expert]:
                position = ends[expert]
                int32_at(tokens.address, position)[0] = token
                int32_at(cells.address, position)[0] = token * experts + expert
                int32_at(positions.address, assignment)[0] = position
                ends[expert], assignment = position + 1, assignment + 1
