"""The language-model head and its loss as one op, so that no kernel holds all the logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from engine.graph import dtypes, tape
from engine.graph.shapes import Sizes, Spec, concrete, require
from engine.graph.tensor import Gradients, Node, Op, Tensor
from engine.ops.constants import arange
from engine.ops.elementwise import equal, exp, where
from engine.ops.reduce import row_logsumexp, row_max


@dataclass(frozen=True)
class LabelLogProbs(Op):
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
        if not head.requires_grad:
            return [dhidden, None, None]
        _logits, log_probs, chosen = _distribution(hidden, head, labels)
        return [dhidden, (grad * (chosen - exp(log_probs))).to(head.dtype).mT @ hidden, None]

    def flops(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], sizes: Sizes) -> int:
        hidden, head, _ = inputs
        return 2 * (1 + self.slope) * math.prod(concrete((hidden.shape[0], *head.shape), sizes))

    def expand(self, hidden: Tensor, head: Tensor, labels: Tensor) -> Sequence[Tensor]:
        logits, log_probs, chosen = _distribution(hidden, head, labels)
        ranks = where(equal(logits, row_max(logits)), -arange(head.shape[0]), -math.inf)
        likeliest = (-row_max(ranks)).to(dtypes.int32).reshape(*labels.shape)
        outputs = [where(chosen, log_probs, 0).sum(-1), likeliest]
        if self.slope:
            outputs.append((chosen - exp(log_probs)).to(head.dtype) @ head)
        return outputs


def _distribution(hidden: Tensor, head: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The logits, their log-softmax and the labels' one-hot mask, each (rows, vocabulary)."""
    logits = (hidden @ head.mT).to(dtypes.widened(hidden.dtype))
    chosen = equal(labels.reshape(labels.shape[0], 1), arange(head.shape[0]))
    return logits, logits - row_logsumexp(logits), chosen


def label_log_probs(hidden: Tensor, head: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each label's log-probability under softmax(hidden @ head'), and the likeliest tokens."""
    slope = hidden.requires_grad and tape.differentiating.get()
    log_probs, likeliest, *_ = LabelLogProbs(slope)(hidden, head, labels)
    return log_probs, likeliest
