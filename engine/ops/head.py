"""The language-model head and its loss as one op, so that no kernel holds all the logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from engine.graph import dtypes, tape
from engine.graph.shapes import Sizes, Spec, concrete, require
from engine.graph.tensor import Gradients, Node, Op, Tensor
from engine.ops.activations import soft_cap, through_cap
from engine.ops.constants import arange
from engine.ops.elementwise import exp, where, wide
from engine.ops.reduce import first_largest, logsumexp


@dataclass(frozen=True)
class HeadOp(Op):
    cap: float  # on the logits, if not 0; see `soft_cap`

    def distribution(self, hidden: Tensor, head: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        """Each (rows, vocabulary): the logits, the labels' log-probabilities, and their slopes."""
        logits = soft_cap(wide(hidden @ head.mT), self.cap)
        chosen = labels.reshape(labels.shape[0], 1) == arange(head.shape[0])
        log_probs = logits - logsumexp(logits, -1, keepdim=True)
        slopes = through_cap(chosen - exp(log_probs), logits, self.cap)
        return logits, where(chosen, log_probs, 0), slopes.to(head.dtype)

    def flops(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], sizes: Sizes) -> int:
        hidden, head, *_ = inputs
        products = 1 + any(x.ndim == 2 for x in outputs)
        return 2 * products * math.prod(concrete((hidden.shape[0], *head.shape), sizes))


@dataclass(frozen=True)
class LabelLogProbs(HeadOp):
    """For each row: its label's log-probability, and the likeliest token.

    With `slope`, also that log-probability's gradient for the row's hidden state. It is cheap
    while the logits are at hand, and makes any objective's backward pass a scaling of rows.
    """

    slope: bool

    def infer(self, hidden: Tensor, head: Tensor, labels: Tensor) -> Sequence[Spec]:
        require(hidden.ndim == 2 and hidden.shape[1:] == head.shape[1:], "the widths differ")
        require(hidden.dtype == head.dtype, "the types differ")
        require(labels.spec == (hidden.shape[:1], dtypes.int32), "expected an int32 label per row")
        specs = [Spec(labels.shape, dtypes.widened(hidden.dtype)), labels.spec]
        return [*specs, hidden.spec] if self.slope else specs

    def gradient(self, node: Node, grad: Tensor, *_: None) -> Gradients:
        hidden, head, labels = node.inputs
        grad = grad.reshape(grad.shape[0], 1)
        dhidden = (grad * node.outputs[2]).to(hidden.dtype) if self.slope else None
        (dhead,) = HeadGradient(self.cap)(hidden, head, labels, (grad * hidden).to(hidden.dtype))
        return [dhidden, dhead, None]

    def expand(self, hidden: Tensor, head: Tensor, labels: Tensor) -> Sequence[Tensor]:
        logits, log_probs, slopes = self.distribution(hidden, head, labels)
        likeliest = first_largest(logits, 1, keepdim=False).to(dtypes.int32)
        return [log_probs.sum(-1), likeliest, *[slopes @ head] * self.slope]


@dataclass(frozen=True)
class HeadGradient(HeadOp):
    """For a head that is trained. `pulls` is each hidden state times its row's gradient."""

    def infer(self, hidden: Tensor, head: Tensor, labels: Tensor, pulls: Tensor) -> Sequence[Spec]:
        return [head.spec]

    def expand(self, hidden: Tensor, head: Tensor, labels: Tensor, pulls: Tensor) -> list[Tensor]:
        return [self.distribution(hidden, head, labels)[2].mT @ pulls]


def label_log_probs(
    hidden: Tensor, head: Tensor, labels: Tensor, cap: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Each label's log-probability under softmax(hidden @ head'), and the likeliest tokens."""
    slope = hidden.requires_grad and tape.differentiating.get()
    log_probs, likeliest, *_ = LabelLogProbs(cap, slope)(hidden, head, labels)
    return log_probs, likeliest
