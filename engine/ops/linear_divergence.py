"""A student's and a teacher's heads fused with the divergence between their distributions.

As in `linear_cross_entropy`, no kernel holds all the logits. With s and t the two distributions,
`beta` chooses the divergence, as it does in TRL:

    0        KL(t ‖ s)
    1        KL(s ‖ t)
    between  beta KL(t ‖ m) + (1 - beta) KL(s ‖ m), where m = (1 - beta) s + beta t

If one head has more rows than the other, its last ones are padding, and are left out.
"""

import math
from collections.abc import Sequence

from engine.graph import dtypes, tape
from engine.graph.shapes import Sizes, Spec, concrete, require, static
from engine.graph.tensor import Gradients, Node, Op, Tensor
from engine.ops.activations import soft_cap, soft_cap_grad, softplus
from engine.ops.elementwise import exp, wide
from engine.ops.linear_cross_entropy import HeadInputs
from engine.ops.reduce import logsumexp
from engine.ops.views import concatenate, split, zeros


class LinearDivergenceOp(Op):
    """The settings and helpers that the divergence's forward and backward ops share.

    The inputs of both begin with the student's hidden states and head, and then the teacher's.
    """

    beta: float
    softcap: float  # on the student's logits, if not 0; see `soft_cap`
    teacher_softcap: float

    def divergence(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's divergence, and its gradient for the student's logits."""
        hidden, head, teacher_hidden, teacher_head = inputs
        size = min(static(head.shape[0]), static(teacher_head.shape[0]))
        logits = _logits(hidden, head, size, self.softcap)
        teacher_logits = _logits(teacher_hidden, teacher_head, size, self.teacher_softcap)
        s, t = (x - logsumexp(x, -1, keepdim=True) for x in (logits, teacher_logits))
        if (beta := self.beta) == 0:
            loss, grad = _kl(t, s), exp(s) - exp(t)
        elif beta == 1:
            loss = _kl(s, t)
            grad = exp(s) * (s - t - loss)
        else:
            m = s + math.log1p(-beta) + softplus(t - s + math.log(beta / (1 - beta)))
            loss = beta * _kl(t, m) + (1 - beta) * _kl(s, m)
            grad = (1 - beta) * exp(s) * (s - m - _kl(s, m))
        grad = soft_cap_grad(grad, logits, self.softcap).to(hidden.dtype)
        if padding := static(head.shape[0]) - size:
            grad = concatenate([grad, zeros((grad.shape[0], padding), grad.dtype)], -1)
        return loss.reshape(hidden.shape[0]), grad

    def flops(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], sizes: Sizes) -> int:
        hidden, head, _, teacher_head, *_ = inputs
        heads = [head, teacher_head, *(head for x in outputs if x.ndim == 2)]
        return 2 * sum(math.prod(concrete((hidden.shape[0], *x.shape), sizes)) for x in heads)


def _logits(hidden: Tensor, head: Tensor, size: int, cap: float) -> Tensor:
    if padding := static(head.shape[0]) - size:
        head, _ = split(head, [size, padding], axis=0)
    return soft_cap(wide(hidden @ head.to(hidden.dtype).mT), cap)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (exp(log_p) * (log_p - log_q)).sum(-1, keepdim=True)


class LinearDivergence(LinearDivergenceOp):
    """The fused heads, which give each row's divergence.

    With `with_grad`, they also give its gradient for the student's hidden state of that row.
    """

    with_grad: bool

    public_name = "divergence"

    def infer(self, *inputs: Tensor) -> Sequence[Spec]:
        for hidden, head in (inputs[:2], inputs[2:]):
            require(hidden.ndim == 2 and hidden.shape[1:] == head.shape[1:], "the widths differ")
            require(hidden.dtype in (head.dtype, dtypes.widened(head.dtype)), "the types differ")
        student, teacher = inputs[::2]
        require(student.shape[0] == teacher.shape[0], "the numbers of rows differ")
        require(student.dtype == teacher.dtype, "the types differ")
        losses = Spec(student.shape[:1], dtypes.widened(student.dtype))
        return [losses, student.spec] if self.with_grad else [losses]

    def gradient(self, node: Node, grad: Tensor, *_: None) -> Gradients:
        hidden, grad = node.inputs[0], grad.reshape(grad.shape[0], 1)
        dhidden = (grad * node.outputs[1]).to(hidden.dtype) if self.with_grad else None
        op = LinearDivergenceGrad(self.beta, self.softcap, self.teacher_softcap)
        (dhead,) = op(*node.inputs, (grad * hidden).to(hidden.dtype))
        return [dhidden, dhead, None, None]

    def expand(self, *inputs: Tensor) -> Sequence[Tensor]:
        losses, grad = self.divergence(*inputs)
        return [losses, *[grad @ inputs[1].to(grad.dtype)] * self.with_grad]


class LinearDivergenceGrad(LinearDivergenceOp):
    """The gradient of a trained head. Its last input is each hidden state times its row's."""

    public_name = "divergence_head_gradient"

    def infer(self, hidden: Tensor, head: Tensor, *_: Tensor) -> Sequence[Spec]:
        return [head.spec]

    def expand(self, *inputs: Tensor) -> list[Tensor]:
        return [self.divergence(*inputs[:-1])[1].mT @ inputs[-1]]


def head_divergence(student: HeadInputs, teacher: HeadInputs, beta: float) -> Tensor:
    """Return the divergence between two models' next-token distributions, for each row."""
    with_grad = student.hidden.requires_grad and tape.grad_enabled.get()
    op = LinearDivergence(beta, student.softcap, teacher.softcap, with_grad)
    return op(student.hidden, student.head, teacher.hidden, teacher.head)[0]
