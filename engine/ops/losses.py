"""Losses. Those of 16-bit inputs are in float32, where a loss scale cannot overflow them."""

import math

from engine.graph import dtypes
from engine.graph.shapes import fits_into, require, static
from engine.graph.tensor import Gradients, Tensor
from engine.ops.activations import log_softmax, softplus
from engine.ops.constants import arange
from engine.ops.custom import custom_op
from engine.ops.elementwise import apply, clamp, exp, log, where, wide
from engine.ops.host import ensure
from engine.ops.public import one_of, public
from engine.ops.selection import checked

LEAST_LOG, LEAST_VARIANCE = -100, 1e-12  # PyTorch's bounds in binary cross-entropy
LARGEST_LOG_RATIO = 50  # not far beyond it, a sum of ratios overflows float32


def _reduced(losses: Tensor, reduction: str, count: Tensor | None = None) -> Tensor:
    one_of("reduction", reduction, "mean", "sum", "none")
    if reduction == "mean":
        return losses.mean() if count is None else losses.sum() / count
    return losses.sum() if reduction == "sum" else losses


def _like(input: Tensor, other: Tensor, name: str = "target") -> Tensor:
    """Broadcasting (n, 1) against (n,) would compare every input with every target."""
    require(fits_into(other.shape, input.shape), f"the {name} must broadcast to the input's shape")
    return wide(other)


def _weighted(losses: Tensor, weight: Tensor | None) -> Tensor:
    return losses if weight is None else losses * _like(losses, weight, "weight")


@public
def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    return _reduced((wide(input) - _like(input, target)) ** 2, reduction)


@public
def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    return _reduced(abs(wide(input) - _like(input, target)), reduction)


@public
def smooth_l1_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    if beta < 0:
        raise ValueError(f"beta cannot be negative, and is {beta}")
    distance = abs(wide(input) - _like(input, target))
    if beta:
        distance = where(distance < beta, 0.5 * distance**2 / beta, distance - 0.5 * beta)
    return _reduced(distance, reduction)


def _floored_logs(p: Tensor) -> tuple[Tensor, Tensor]:
    return clamp(log(p), LEAST_LOG), clamp(apply("log1p", -p), LEAST_LOG)


def _surprise(p: Tensor, target: Tensor) -> Tensor:
    yes, no = _floored_logs(p)
    return -(target * yes + (1 - target) * no)


def _surprise_gradient(grad: Tensor, _: Tensor, p: Tensor, target: Tensor) -> Gradients:
    """At 0 and 1, where the floor's slope would be 0 and a wrong answer would stay wrong."""
    yes, no = _floored_logs(p)
    return grad * (p - target) / clamp(p * (1 - p), LEAST_VARIANCE), grad * (no - yes)


@public
def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    p, target = wide(input), _like(input, target)
    outside = (p < 0) | (p > 1) | (target < 0) | (target > 1)
    ensure(~outside, ValueError, "binary_cross_entropy takes probabilities, from 0 to 1")
    return _reduced(
        _weighted(custom_op(_surprise, _surprise_gradient)(p, target), weight), reduction
    )


@public
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    x, target = wide(input), _like(input, target)
    yes, no = (softplus(z, threshold=math.inf) for z in (-x, x))
    losses = _weighted(target * yes, pos_weight) + (1 - target) * no
    return _reduced(_weighted(losses, weight), reduction)


def _one_hot(labels: Tensor, counted: Tensor, classes: int) -> Tensor:
    labels = checked(where(counted, labels, 0), classes, "a target")
    return labels[..., None] == arange(classes)


@public
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The classes are on axis 1. A target is a class, or a probability for each."""
    require(input.ndim > 0, "expected a score for each class")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    axes = [0, *range(2, input.ndim), 1] if input.ndim > 1 else [0]
    costs = -log_softmax(wide(input).permute(axes), -1)
    classes, count = static(costs.shape[-1]), None
    require(weight is None or weight.shape == (classes,), "expected a weight for each class")
    costs = _weighted(costs, weight)

    def smoothed(losses: Tensor) -> Tensor:
        if not label_smoothing:
            return losses
        return (1 - label_smoothing) * losses + label_smoothing * costs.mean(-1)

    if target.dtype in dtypes.FLOATS:
        require(target.shape == input.shape, "probabilities must have the input's shape")
        return _reduced(smoothed((costs * target.permute(axes)).sum(-1)), reduction)
    require(target.shape == costs.shape[:-1], "expected a target for each set of scores")
    counted = target != ignore_index
    chosen = _one_hot(target, counted, classes)
    shares = 1.0 if weight is None else where(chosen, wide(weight), 0).sum(-1)
    count = where(counted, shares, 0).sum()
    return _reduced(where(counted, smoothed(where(chosen, costs, 0).sum(-1)), 0), reduction, count)


@public
def masked_cross_entropy(input: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """The mean, weighted by `mask`, with the classes on the last axis. 0 if all is masked out.

    Where the mask is 0, the scores and the target may hold anything.
    """
    require(input.ndim > 0, "expected a score for each class")
    require(target.shape == mask.shape == input.shape[:-1], "expected a target and mask per row")
    counted = mask != 0
    costs = -log_softmax(where(counted[..., None], wide(input), 0), -1)
    losses = where(_one_hot(target, counted, static(input.shape[-1])), costs, 0).sum(-1)
    weights = mask.to(losses.dtype)
    total = weights.sum()
    return (losses * weights).sum() / where(total == 0, 1, total)


@public
def ppo_clipped_policy(
    new_logp: Tensor, old_logp: Tensor, advantage: Tensor, epsilon: float = 0.2
) -> Tensor:
    """-mean(min(r A, clip(r, 1 - epsilon, 1 + epsilon) A)), where r = exp(new_logp - old_logp)."""
    if epsilon < 0:
        raise ValueError(f"epsilon cannot be negative, and is {epsilon}")
    return -clipped_surrogate(new_logp, old_logp, advantage, epsilon).mean()


def clipped_surrogate(
    new_logp: Tensor, old_logp: Tensor, advantage: Tensor, epsilon: float
) -> Tensor:
    advantage = _like(new_logp, advantage, "advantage")
    change = wide(new_logp) - _like(new_logp, old_logp, "old_logp")
    ratio = exp(clamp(change, max=LARGEST_LOG_RATIO))
    clipped = where(advantage < 0, clamp(ratio, min=1 - epsilon), clamp(ratio, max=1 + epsilon))
    return clipped * advantage
