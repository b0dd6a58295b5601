"""The gated delta rule, the linear attention of Gated DeltaNet.

Each value head has a state S of (key size, value size). For each token, in this order:

    S = exp(g) S;    S = S + k (beta (v - S' k))';    output = S' q

Queries, keys and values are matrices of (tokens, heads * size), and consecutive value heads share a
key head. `gates` has each value head's g, which is at most 0, and then each one's beta.
"""

from collections.abc import Sequence
from dataclasses import astuple
from typing import ClassVar

from engine.graph.shapes import Sizes, Spec, concrete, require, static
from engine.graph.tensor import Gradients, Node, Tensor
from engine.ops.recurrence import Recurrence, empty_states, require_states
from engine.ops.views import concatenate, zeros_like


class DeltaRuleOp(Recurrence):
    """The settings that the delta rule's forward and backward ops share."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int  # this and the next are a head's
    value_dim: int

    num_matmuls: ClassVar[int]  # of a token's vectors with a state, in the chunked form

    @property
    def group(self) -> int:
        return self.num_value_heads // self.num_key_heads

    @property
    def state_size(self) -> int:
        return self.num_value_heads * self.key_dim * self.value_dim

    def flops(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], sizes: Sizes) -> int:
        return 2 * self.num_matmuls * concrete(inputs[-1].shape, sizes)[0] * self.state_size


class DeltaRule(DeltaRuleOp):
    """The forward op, which returns the states and the output."""

    num_matmuls = 5

    def infer(
        self, states: Tensor, chunks: Tensor, gates: Tensor, q: Tensor, k: Tensor, v: Tensor
    ) -> Sequence[Spec]:
        tokens, heads = v.shape[0], self.num_value_heads
        require(heads % self.num_key_heads == 0, "the heads do not form whole groups")
        keys = Spec((tokens, self.num_key_heads * self.key_dim), v.dtype)
        require(q.spec == k.spec == keys, "wrong queries or keys")
        require(v.shape[1:] == (heads * self.value_dim,), "wrong width of values")
        require(gates.spec == Spec((tokens, 2 * heads), states.dtype), "wrong gates")
        require_states(states, chunks, self.state_size, v)
        return [states.spec, v.spec]

    def gradient(self, node: Node, _: None, grad: Tensor) -> Gradients:
        states, *others = node.inputs
        grads = DeltaRuleBackward(*astuple(self))(zeros_like(states), *others, grad)
        return [None, None, *grads[1:]]


class DeltaRuleBackward(DeltaRuleOp):
    """The gradients of the gates, queries, keys and values. It recomputes the states."""

    num_matmuls = 14

    def infer(self, dstates: Tensor, chunks: Tensor, *others: Tensor) -> Sequence[Spec]:
        return [x.spec for x in (dstates, *others[:-1])]


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    chunks: Tensor,
    states: Tensor | None = None,
    *,
    key_dim: int,
) -> tuple[Tensor, Tensor]:
    """Return the output and the updated states. A gradient flows only if `states` is None."""
    heads = static(g.shape[1])
    op = DeltaRule(static(k.shape[1]) // key_dim, heads, key_dim, static(v.shape[1]) // heads)
    if states is None:
        states = empty_states(chunks, op.state_size, v)
    gates = concatenate([g, beta], -1).to(states.dtype)
    states, output = op(states, chunks, gates, q, k, v)
    return output, states
