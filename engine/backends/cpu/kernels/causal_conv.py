"""Kernels of the causal convolution. A work item is some channels of one tree of chunks."""

from engine.backends.cpu.compiler import helper, kernel
from engine.backends.cpu.intrinsics import Pointer, row
from engine.backends.cpu.kernels.scalar import block, chunk_at, clear
from engine.backends.cpu.native import Matrix, Task
from engine.backends.cpu.recurrences import CHANNELS


@helper
def work_item(task: Task, channels: int) -> tuple[int, int, int]:
    """Return the tree's first chunk, the first channel and the number of channels."""
    blocks = (channels + CHANNELS - 1) // CHANNELS
    left = task.start % blocks * CHANNELS
    return task.start // blocks, left, min(CHANNELS, channels - left)


@helper
def state_of(states: Matrix, number: int, channels: int, left: int) -> Matrix:
    """Return a state as a matrix with a row for each earlier token, from the channel `left` on."""
    return Matrix(block(states, number, 1, left, 0).address, channels, 0, 0)


@helper
def add_product(total: Pointer, a: Pointer, b: Pointer, length: int) -> None:
    for i in range(length):
        total[i] += a[i] * b[i]


@helper
def add(total: Pointer, x: Pointer, length: int) -> None:
    for i in range(length):
        total[i] += x[i]


@kernel
def forward(
    task: Task, states: Matrix, chunks: Matrix, weight: Matrix, x: Matrix, output: Matrix
) -> None:
    root, left, width = work_item(task, x.columns)
    taps, reach = block(weight, 0, weight.rows, left, width), weight.rows - 1
    for number in range(root, root + chunk_at(chunks, root).tree_size):
        first, tokens, source, target, _ = chunk_at(chunks, number)
        inputs, outputs = block(x, first, 0, left, 0), block(output, first, 0, left, 0)
        before = state_of(states, source, x.columns, left)
        for t in range(tokens):
            clear(row(outputs, t), 0, width)
            for at in range(t - reach if source >= 0 else max(t - reach, 0), t + 1):
                values = row(inputs, at) if at >= 0 else row(before, at + reach)
                add_product(row(outputs, t), row(taps, at - t + reach), values, width)
        # The oldest row comes first, so the target may be the source.
        for at in range(tokens - reach, tokens if target >= 0 else tokens - reach):
            kept = row(state_of(states, target, x.columns, left), at - tokens + reach)
            clear(kept, 0, width)
            if at >= 0 or source >= 0:
                add(kept, row(inputs, at) if at >= 0 else row(before, at + reach), width)


@kernel
def backward(
    task: Task, dstates: Matrix, chunks: Matrix, weight: Matrix, grad: Matrix, dx: Matrix
) -> None:
    root, left, width = work_item(task, dx.columns)
    taps, reach = block(weight, 0, weight.rows, left, width), weight.rows - 1
    for number in range(root + chunk_at(chunks, root).tree_size - 1, root - 1, -1):
        first, tokens, source, target, _ = chunk_at(chunks, number)
        grads, dinputs = block(grad, first, 0, left, 0), block(dx, first, 0, left, 0)
        before = state_of(dstates, source, dx.columns, left)
        after = state_of(dstates, target, dx.columns, left)
        for at in range(-reach if source >= 0 else 0, tokens):
            total = row(dinputs, at) if at >= 0 else row(before, at + reach)
            clear(total, 0, width if at >= 0 else 0)
            for t in range(max(at, 0), min(at + reach + 1, tokens)):
                add_product(total, row(taps, at - t + reach), row(grads, t), width)
            if target >= 0 and at >= tokens - reach:
                add(total, row(after, at - tokens + reach), width)
