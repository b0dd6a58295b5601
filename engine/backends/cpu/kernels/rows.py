"""Kernels that go through a matrix a row at a time."""

import math

import numpy as np

from engine.backends.cpu.compiler import kernel
from engine.backends.cpu.intrinsics import int32_at, row
from engine.backends.cpu.kernels.scalar import ONE, ZERO, exp, maximum, scale, soft_cap, through_cap
from engine.backends.cpu.native import Matrix, Task


@kernel
def reduce(task: Task, x: Matrix, output: Matrix, length: int, inner: int, is_max: int) -> None:
    """An item is one element of the output. `x` is (outer, length, inner)."""
    for item in range(task.start, task.stop):
        values, first = row(x, 0), item // inner * length * inner + item % inner
        result = -math.inf if is_max else 0.0
        if is_max:
            for i in range(length):
                value = values[first + i * inner]
                result = value if value > result or value != value else result
        else:
            for i in range(length):
                result += values[first + i * inner]
        row(output, 0)[item] = result


@kernel
def convert(task: Task, x: Matrix, output: Matrix) -> None:
    for r in range(task.start, task.stop):
        source, target = row(x, r), row(output, r)
        for i in range(x.columns):
            target[i] = source[i]


@kernel
def gather(task: Task, table: Matrix, index: Matrix, output: Matrix) -> None:
    for r in range(task.start, task.stop):
        source, target = row(table, int32_at(index.address, r)[0]), row(output, r)
        for i in range(output.columns):
            target[i] = source[i]


@kernel
def scatter(task: Task, table: Matrix, index: Matrix, rows: Matrix, add: int) -> None:
    """An item is a column, so that repeated indices never race."""
    for r in range(rows.rows):
        source, target = row(rows, r), row(table, int32_at(index.address, r)[0])
        for i in range(task.start, task.stop):
            target[i] = target[i] + source[i] if add else source[i]


@kernel
def rms_norm(
    task: Task,
    x: Matrix,
    gain: Matrix,
    delta: Matrix,
    output: Matrix,
    total: Matrix,
    eps: float,
    offset: float,
) -> None:
    width, gains = gain.columns, row(gain, 0)
    for r in range(task.start, task.stop):
        values, target = row(x, r), row(output, r)
        if delta.address:
            change, summed = row(delta, r), row(total, r)
            for i in range(x.columns):
                summed[i] = values[i] + change[i]
            values = summed
        for head in range(x.columns // width):
            left, squares = head * width, ZERO
            for i in range(width):
                squares += values[left + i] * values[left + i]
            factor = np.float32(1 / math.sqrt(squares / width + eps))
            for i in range(width):
                target[left + i] = values[left + i] * factor * (gains[i] + offset)


@kernel
def rms_norm_backward(
    task: Task,
    grad: Matrix,
    x: Matrix,
    gain: Matrix,
    carried: Matrix,
    dx: Matrix,
    eps: float,
    offset: float,
) -> None:
    width, gains = gain.columns, row(gain, 0)
    for r in range(task.start, task.stop):
        grads, values, target = row(grad, r), row(x, r), row(dx, r)
        for head in range(x.columns // width):
            left, squares, along = head * width, ZERO, ZERO
            for i in range(width):
                squares += values[left + i] * values[left + i]
                along += grads[left + i] * (gains[i] + offset) * values[left + i]
            mean_square = squares / width + eps
            factor = np.float32(1 / math.sqrt(mean_square))
            pull = np.float32(along / width / mean_square)
            for i in range(width):
                passed = grads[left + i] * (gains[i] + offset)
                target[left + i] = factor * (passed - values[left + i] * pull)
        if carried.address:
            earlier = row(carried, r)
            for i in range(x.columns):
                target[i] += earlier[i]


@kernel
def rope(task: Task, x: Matrix, cos: Matrix, sin: Matrix, output: Matrix, sign: float) -> None:
    half = cos.columns
    for r in range(task.start, task.stop):
        cosines, sines, values, target = row(cos, r), row(sin, r), row(x, r), row(output, r)
        for number in range(x.columns // (2 * half)):
            head = number * 2 * half
            for i in range(half):
                a, b = values[head + i], values[head + half + i]
                c, s = cosines[i], sign * sines[i]
                target[head + i] = a * c - b * s
                target[head + half + i] = b * c + a * s


@kernel
def softmax_rows(
    task: Task,
    logits: Matrix,
    labels: Matrix,
    log_probs: Matrix,
    likeliest: Matrix,
    slope: int,
    cap: float,
) -> None:
    vocabulary = logits.columns
    for r in range(task.start, task.stop):
        values, label = row(logits, r), int32_at(labels.address, r)[0]
        soft_cap(values, vocabulary, cap)
        top, picked, best, total = maximum(values, vocabulary), values[label], 0, ZERO
        while values[best] < top:
            best += 1
        for i in range(vocabulary):
            weight = exp(values[i] - top)
            values[i], total = through_cap(weight, values[i], cap), total + weight
        row(log_probs, 0)[r] = picked - top - math.log(total)
        int32_at(likeliest.address, r)[0] = best
        if slope:
            scale(values, vocabulary, -ONE / total)
            values[label] += through_cap(ONE, picked, cap)
