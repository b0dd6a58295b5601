"""Row-wise kernels: reductions, gather and scatter, RMSNorm, RoPE and cross-entropy."""

import math

import numpy as np

from engine.backends.cpu.compiler import kernel
from engine.backends.cpu.intrinsics import STACK_VALUES, float64_on_stack, int32_at, row
from engine.backends.cpu.kernels.scalar import ONE, ZERO, exp, maximum, scale, softcap, softcap_grad
from engine.backends.cpu.native import Matrix, Task


@kernel
def reduce(task: Task, x: Matrix, output: Matrix, length: int, inner: int, is_max: int) -> None:
    """Reduce `x`, shaped (outer, length, inner), along `length`. A work item is one output."""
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
def sum_columns(task: Task, x: Matrix, output: Matrix, length: int, inner: int) -> None:
    """Sum as `reduce` does, but neighboring outputs together, so as to read along the rows."""
    sums, values, item = float64_on_stack(), row(x, 0), task.start
    while item < task.stop:
        first = item // inner * length * inner + item % inner
        count = min(task.stop - item, inner - item % inner, STACK_VALUES)
        for j in range(count):
            sums[j] = 0.0
        for i in range(length):
            for j in range(count):
                sums[j] += values[first + i * inner + j]
        for j in range(count):
            row(output, 0)[item + j] = sums[j]
        item += count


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
    """Write or add `rows` at `index`. A work item is a column, so repeated indices never race."""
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
    grad_residual: Matrix,
    dx: Matrix,
    eps: float,
    offset: float,
) -> None:
    width, gains = gain.columns, row(gain, 0)
    for r in range(task.start, task.stop):
        grads, values, target = row(grad, r), row(x, r), row(dx, r)
        for head in range(x.columns // width):
            left, squares, dot = head * width, ZERO, ZERO
            for i in range(width):
                squares += values[left + i] * values[left + i]
                dot += grads[left + i] * (gains[i] + offset) * values[left + i]
            mean_square = squares / width + eps
            factor = np.float32(1 / math.sqrt(mean_square))
            projection = np.float32(dot / width / mean_square)
            for i in range(width):
                weighted = grads[left + i] * (gains[i] + offset)
                target[left + i] = factor * (weighted - values[left + i] * projection)
        if grad_residual.address:
            residual = row(grad_residual, r)
            for i in range(x.columns):
                target[i] += residual[i]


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
def cross_entropy(
    task: Task,
    logits: Matrix,
    labels: Matrix,
    log_probs: Matrix,
    argmax: Matrix,
    with_grad: int,
    cap: float,
) -> None:
    vocab_size = logits.columns
    for r in range(task.start, task.stop):
        values, label = row(logits, r), int32_at(labels.address, r)[0]
        softcap(values, vocab_size, cap)
        row_max, label_logit, best, total = maximum(values, vocab_size), values[label], 0, ZERO
        while values[best] < row_max:
            best += 1
        for i in range(vocab_size):
            weight = exp(values[i] - row_max)
            values[i], total = softcap_grad(weight, values[i], cap), total + weight
        row(log_probs, 0)[r] = label_logit - row_max - math.log(total)
        int32_at(argmax.address, r)[0] = best
        if with_grad:
            scale(values, vocab_size, -ONE / total)
            values[label] += softcap_grad(ONE, label_logit, cap)
