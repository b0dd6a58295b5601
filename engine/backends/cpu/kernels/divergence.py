"""The row-wise kernel of `engine.ops.linear_divergence`."""

import math

import numpy as np

from engine.backends.cpu.compiler import helper, kernel
from engine.backends.cpu.intrinsics import Pointer, row
from engine.backends.cpu.kernels.scalar import (
    ONE,
    ZERO,
    Float,
    clear,
    exp,
    maximum,
    softcap,
    softcap_grad,
    softplus,
)
from engine.backends.cpu.native import Matrix, Task


@helper
def _capped_logsumexp(x: Pointer, length: int, cap: Float) -> Float:
    softcap(x, length, cap)
    top, total = maximum(x, length), ZERO
    for i in range(length):
        total += exp(x[i] - top)
    return top + np.float32(math.log(total))


@kernel
def divergence(
    task: Task,
    logits: Matrix,
    teacher_logits: Matrix,
    losses: Matrix,
    with_grad: int,
    beta: float,
    cap: float,
    teacher_cap: float,
) -> None:
    """Leave in the teacher's row what the gradient needs: t for `beta` 0, or else log(s / m)."""
    size = min(logits.columns, teacher_logits.columns)
    for r in range(task.start, task.stop):
        ours, theirs = row(logits, r), row(teacher_logits, r)
        shift = _capped_logsumexp(ours, size, cap)
        their_shift = _capped_logsumexp(theirs, size, teacher_cap)
        student_kl, teacher_kl, student_weight, teacher_weight = ZERO, ZERO, ONE, ONE
        if beta == 0:
            for i in range(size):
                s, t = ours[i] - shift, theirs[i] - their_shift
                theirs[i] = exp(t)
                teacher_kl += theirs[i] * (t - s)
        elif beta == 1:
            for i in range(size):
                s = ours[i] - shift
                theirs[i] = s - (theirs[i] - their_shift)
                student_kl += exp(s) * theirs[i]
        else:
            student_weight, teacher_weight = np.float32(1 - beta), np.float32(beta)
            log_weight = np.float32(math.log1p(-beta))
            log_odds = np.float32(math.log(beta)) - log_weight
            for i in range(size):
                s, t = ours[i] - shift, theirs[i] - their_shift
                theirs[i] = -log_weight - softplus(t - s + log_odds)
                student_kl += exp(s) * theirs[i]
                teacher_kl += exp(t) * (t - s + theirs[i])
        row(losses, 0)[r] = student_weight * student_kl + teacher_weight * teacher_kl
        if with_grad:
            for i in range(size):
                p = exp(ours[i] - shift)
                grad = p - theirs[i] if beta == 0 else student_weight * p * (theirs[i] - student_kl)
                ours[i] = softcap_grad(grad, ours[i], cap)
            clear(ours, size, logits.columns)
