"""The reference for the recurrent ops: their definitions, a token at a time, in float64."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from engine.graph.dtypes import HostArray
from engine.ops.causal_conv import CausalConvOp
from engine.ops.delta_rule import DeltaRuleOp
from engine.ops.recurrence import NO_STATE, Chunk


def _chunks(table: HostArray) -> list[tuple[Chunk, slice]]:
    chunks = (Chunk(*row) for row in table.tolist())
    return [(x, slice(x.first, x.first + x.tokens)) for x in chunks if x.tokens]


def _read(states: HostArray, row: int, *shape: int) -> HostArray:
    state = np.zeros(states.shape[1]) if row == NO_STATE else states[row].astype(np.float64)
    return state.reshape(shape)


def _write(states: HostArray, row: int, state: HostArray, add: bool = False) -> None:
    if row != NO_STATE:
        states[row] = states[row] + state.ravel() if add else state.ravel()


def causal_conv(op: CausalConvOp, *arrays: HostArray) -> None:
    states, table, weight, x, _, output = arrays
    taps, channels = weight.shape
    for chunk, rows in _chunks(table):
        before = _read(states, chunk.source, taps - 1, channels)
        inputs = np.concatenate([before, x[rows].astype(np.float64)])
        output[rows] = sum(weight[i] * inputs[i : i + chunk.tokens] for i in range(taps))
        _write(states, chunk.target, inputs[chunk.tokens :])


def causal_conv_backward(op: CausalConvOp, *arrays: HostArray) -> None:
    dstates, table, weight, grad, _, dx = arrays
    taps, channels = weight.shape
    for chunk, rows in reversed(_chunks(table)):
        after = _read(dstates, chunk.target, taps - 1, channels)
        dinputs = np.concatenate([np.zeros((chunk.tokens, channels)), after])
        for i in range(taps):
            dinputs[i : i + chunk.tokens] += weight[i] * grad[rows].astype(np.float64)
        dx[rows] = dinputs[taps - 1 :]
        _write(dstates, chunk.source, dinputs[: taps - 1], add=True)


class _Token(NamedTuple):
    """One token's step of the delta rule. For each value head, vectors are columns."""

    q: HostArray
    k: HostArray
    decay: HostArray
    beta: HostArray
    decayed: HostArray  # the state before its update
    error: HostArray  # v - S' k
    state: HostArray


def _columns(x: HostArray, heads: int, repeats: int = 1) -> HostArray:
    return x.astype(np.float64).reshape(heads, -1, 1).repeat(repeats, 0)


def _steps(
    op: DeltaRuleOp, states: HostArray, chunk: Chunk, *inputs: HostArray
) -> Iterator[_Token]:
    heads = op.num_value_heads
    state = _read(states, chunk.source, heads, op.key_dim, op.value_dim)
    for t in range(chunk.first, chunk.first + chunk.tokens):
        gates, *qk, v = (x[t] for x in inputs)
        q, k = (_columns(x, op.num_key_heads, op.group) for x in qk)
        g, beta = gates.astype(np.float64).reshape(2, heads, 1, 1)
        decayed = np.exp(g) * state
        error = _columns(v, heads) - decayed.mT @ k
        state = decayed + k @ (beta * error).mT
        yield _Token(q, k, np.exp(g), beta, decayed, error, state)
    _write(states, chunk.target, state)


def delta_rule(op: DeltaRuleOp, *arrays: HostArray) -> None:
    states, table, *inputs, _, output = arrays
    for chunk, rows in _chunks(table):
        output[rows] = [(x.state.mT @ x.q).ravel() for x in _steps(op, states, chunk, *inputs)]


def delta_rule_backward(op: DeltaRuleOp, *arrays: HostArray) -> None:
    dstates, table, *inputs, grad, _, dgates, dq, dk, dv = arrays
    heads, states = op.num_value_heads, np.zeros(dstates.shape)

    def by_key_head(x: HostArray) -> HostArray:
        return np.asarray(x.reshape(op.num_key_heads, op.group, -1).sum(1).ravel())

    for chunk, _ in _chunks(table):
        list(_steps(op, states, chunk, *inputs))
    for chunk, _ in reversed(_chunks(table)):
        dstate = _read(dstates, chunk.target, heads, op.key_dim, op.value_dim)
        for t, x in reversed(list(enumerate(_steps(op, states, chunk, *inputs), chunk.first))):
            doutput = _columns(grad[t], heads)
            dstate = dstate + x.q @ doutput.mT
            dupdate = dstate.mT @ x.k
            derror = x.beta * dupdate
            dq[t], dv[t] = by_key_head(x.state @ doutput), derror.ravel()
            dk[t] = by_key_head(dstate @ (x.beta * x.error) - x.decayed @ derror)
            dstate = dstate - x.k @ derror.mT
            dgates[t] = np.append((dstate * x.decayed).sum((1, 2)), (dupdate * x.error).sum((1, 2)))
            dstate = x.decay * dstate
        _write(dstates, chunk.source, dstate, add=True)
