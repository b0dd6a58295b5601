"""The language-model head fused with its cross-entropy, so that no kernel holds all the logits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from engine.graph import dtypes, tape
from engine.graph.shapes import Sizes, Spec, concrete, require
from engine.graph.tensor import Gradients, Node, Op, Tensor
from engine.ops.activations import soft_cap, soft_cap_grad
from engine.ops.constants import arange
from engine.ops.elementwise import exp, where, wide
from engine.ops.reduce import first_largest, logsumexp


class HeadInputs(NamedTuple):
    """A head's logits before they are computed: they are soft_cap(hidden @ head', softcap)."""

    hidden: Tensor
    head: Tensor
    softcap: float


class LinearCrossEntropyOp(Op):
    """The setting and helpers that the head's forward and backward ops share."""

    softcap: float  # on the logits, if not 0; see `soft_cap`

    def distribution(self, hidden: Tensor, head: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        """Return the logits, the labels' log-probabilities and d/dlogits, each (rows, vocab)."""
        logits = soft_cap(wide(hidden @ head.mT), self.softcap)
        one_hot = labels.reshape(labels.shape[0], 1) == arange(head.shape[0])
        log_probs = logits - logsumexp(logits, -1, keepdim=True)
        grad_logits = soft_cap_grad(one_hot - exp(log_probs), logits, self.softcap)
        return logits, where(one_hot, log_probs, 0), grad_logits.to(head.dtype)

    def flops(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], sizes: Sizes) -> int:
        hidden, head, *_ = inputs
        matmuls = 1 + any(x.ndim == 2 for x in outputs)
        return 2 * matmuls * math.prod(concrete((hidden.shape[0], *head.shape), sizes))


class LinearCrossEntropy(LinearCrossEntropyOp):
    """The fused head, which gives each row's log-probability of its label, and its argmax.

    With `with_grad`, it also gives that log-probability's gradient for the row's hidden state. This
    is cheap while the logits are at hand, and makes any task's backward pass a scaling of rows.
    """

    with_grad: bool

    public_name = "label_log_probs"  # as users write it, to disable the kernel

    def infer(self, hidden: Tensor, head: Tensor, labels: Tensor) -> Sequence[Spec]:
        require(hidden.ndim == 2 and hidden.shape[1:] == head.shape[1:], "the widths differ")
        require(hidden.dtype in (head.dtype, dtypes.widened(head.dtype)), "the types differ")
        require(labels.spec == (hidden.shape[:1], dtypes.int32), "expected an int32 label per row")
        specs = [Spec(labels.shape, dtypes.widened(hidden.dtype)), labels.spec]
        return [*specs, hidden.spec] if self.with_grad else specs

    def gradient(self, node: Node, grad: Tensor, *_: None) -> Gradients:
        hidden, head, labels = node.inputs
        grad = grad.reshape(grad.shape[0], 1)
        dhidden = (grad * node.outputs[2]).to(hidden.dtype) if self.with_grad else None
        scaled = (grad * hidden).to(hidden.dtype)
        (dhead,) = LinearCrossEntropyGrad(self.softcap)(hidden, head, labels, scaled)
        return [dhidden, dhead, None]

    def expand(self, hidden: Tensor, head: Tensor, labels: Tensor) -> Sequence[Tensor]:
        head = head.to(hidden.dtype)
        logits, log_probs, grad_logits = self.distribution(hidden, head, labels)
        argmax = first_largest(logits, 1, keepdim=False).to(dtypes.int32)
        return [log_probs.sum(-1), argmax, *[grad_logits @ head] * self.with_grad]


class LinearCrossEntropyGrad(LinearCrossEntropyOp):
    """The gradient of a trained head. `scaled` is each hidden state times its row's gradient."""

    public_name = "head_gradient"

    def infer(self, hidden: Tensor, head: Tensor, labels: Tensor, scaled: Tensor) -> Sequence[Spec]:
        return [head.spec]

    def expand(self, hidden: Tensor, head: Tensor, labels: Tensor, scaled: Tensor) -> list[Tensor]:
        return [self.distribution(hidden, head, labels)[2].mT @ scaled]


def label_log_probs(
    hidden: Tensor, head: Tensor, labels: Tensor, cap: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Return each label's log-probability under softmax(hidden @ head'), and each row's argmax."""
    with_grad = hidden.requires_grad and tape.grad_enabled.get()
    log_probs, argmax, *_ = LinearCrossEntropy(cap, with_grad)(hidden, head, labels)
    return log_probs, argmax
