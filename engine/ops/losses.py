"""Loss functions. With 16-bit inputs they are in float32, where a loss scale cannot overflow."""

import math

from engine.graph import dtypes
from engine.graph.shapes import broadcasts_to, require, static
from engine.graph.tensor import Gradients, Tensor
from engine.ops.activations import log_softmax, softplus
from engine.ops.constants import arange
from engine.ops.custom import custom_op
from engine.ops.elementwise import apply, clamp, exp, log, where, wide
from engine.ops.host import runtime_check
from engine.ops.public import check_choice, public
from engine.ops.selection import check_index

MIN_LOG, MIN_VARIANCE = -100, 1e-12  # PyTorch's bounds in binary cross-entropy
LARGEST_LOG_RATIO = 50  # not far beyond it, a sum of ratios overflows float32


def _reduced(losses: Tensor, reduction: str, count: Tensor | None = None) -> Tensor:
    check_choice("reduction", reduction, "mean", "sum", "none")
    if reduction == "mean":
        return losses.mean() if count is None else losses.sum() / count
    return losses.sum() if reduction == "sum" else losses


def _like(input: Tensor, other: Tensor, name: str = "target") -> Tensor:
    """Upcast `other`, refusing shapes like (n, 1) against (n,), which would compare all pairs."""
    require(broadcasts_to(other.shape, input.shape), f"the {name} must broadcast to the input")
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
        raise ValueError(f"beta must be at least 0, not {beta}")
    distance = abs(wide(input) - _like(input, target))
    if beta:
        distance = where(distance < beta, 0.5 * distance**2 / beta, distance - 0.5 * beta)
    return _reduced(distance, reduction)


def _clamped_logs(p: Tensor) -> tuple[Tensor, Tensor]:
    return clamp(log(p), MIN_LOG), clamp(apply("log1p", -p), MIN_LOG)


def _bce(p: Tensor, target: Tensor) -> Tensor:
    log_p, log_not_p = _clamped_logs(p)
    return -(target * log_p + (1 - target) * log_not_p)


def _bce_gradient(grad: Tensor, _: Tensor, p: Tensor, target: Tensor) -> Gradients:
    """Return gradients that stay nonzero at 0 and 1, where the clamped logarithm is flat."""
    log_p, log_not_p = _clamped_logs(p)
    return grad * (p - target) / clamp(p * (1 - p), MIN_VARIANCE), grad * (log_not_p - log_p)


@public
def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    p, target = wide(input), _like(input, target)
    outside = (p < 0) | (p > 1) | (target < 0) | (target > 1)
    runtime_check(~outside, ValueError, "binary_cross_entropy takes probabilities, from 0 to 1")
    return _reduced(_weighted(custom_op(_bce, _bce_gradient)(p, target), weight), reduction)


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
    positive, negative = (softplus(z, threshold=math.inf) for z in (-x, x))
    losses = _weighted(target * positive, pos_weight) + (1 - target) * negative
    return _reduced(_weighted(losses, weight), reduction)


def _one_hot(labels: Tensor, valid: Tensor, classes: int) -> Tensor:
    labels = check_index(where(valid, labels, 0), classes, "a target")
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
    """Return the cross-entropy with classes on axis 1. A target is a class, or probabilities."""
    require(input.ndim > 0, "expected a score for each class")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    axes = [0, *range(2, input.ndim), 1] if input.ndim > 1 else [0]
    nll = -log_softmax(wide(input).permute(axes), -1)
    classes, count = static(nll.shape[-1]), None
    require(weight is None or weight.shape == (classes,), "expected a weight for each class")
    nll = _weighted(nll, weight)

    def smoothed(losses: Tensor) -> Tensor:
        if not label_smoothing:
            return losses
        return (1 - label_smoothing) * losses + label_smoothing * nll.mean(-1)

    if target.dtype in dtypes.FLOATS:
        require(target.shape == input.shape, "probabilities must have the input's shape")
        return _reduced(smoothed((nll * target.permute(axes)).sum(-1)), reduction)
    require(target.shape == nll.shape[:-1], "expected a target for each set of scores")
    valid = target != ignore_index
    one_hot = _one_hot(target, valid, classes)
    weights = 1.0 if weight is None else where(one_hot, wide(weight), 0).sum(-1)
    count = where(valid, weights, 0).sum()
    return _reduced(where(valid, smoothed(where(one_hot, nll, 0).sum(-1)), 0), reduction, count)


@public
def masked_cross_entropy(input: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Return the mean cross-entropy weighted by `mask`, with classes on the last axis.

    Where the mask is 0, the scores and the target may hold anything. If it all is, the loss is 0.
    """
    require(input.ndim > 0, "expected a score for each class")
    require(target.shape == mask.shape == input.shape[:-1], "expected a target and mask per row")
    valid = mask != 0
    nll = -log_softmax(where(valid[..., None], wide(input), 0), -1)
    losses = where(_one_hot(target, valid, static(input.shape[-1])), nll, 0).sum(-1)
    weights = mask.to(losses.dtype)
    total = weights.sum()
    return (losses * weights).sum() / where(total == 0, 1, total)


@public
def ppo_clipped_policy(
    new_logp: Tensor, old_logp: Tensor, advantage: Tensor, epsilon: float = 0.2
) -> Tensor:
    """Return -mean(min(r A, clip(r, 1 - epsilon, 1 + epsilon) A)), r = exp(new - old logp)."""
    if epsilon < 0:
        raise ValueError(f"epsilon must be at least 0, not {epsilon}")
    return -clipped_surrogate(new_logp, old_logp, advantage, epsilon).mean()


def clipped_surrogate(
    new_logp: Tensor, old_logp: Tensor, advantage: Tensor, epsilon: float
) -> Tensor:
    advantage = _like(new_logp, advantage, "advantage")
    log_ratio = wide(new_logp) - _like(new_logp, old_logp, "old_logp")
    ratio = exp(clamp(log_ratio, max=LARGEST_LOG_RATIO))
    clipped = where(advantage < 0, clamp(ratio, min=1 - epsilon), clamp(ratio, max=1 + epsilon))
    return clipped * advantage
