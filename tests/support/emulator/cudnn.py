"""cuDNN's attention, played by PyTorch, with the constraints and faults that its front end lists.

Those are in scaled_dot_product_flash_attention.h, sdpa_support_surface.h, and from release 1.35 on
in sdpa/fwd/torch_op.py and backend_guard.py.
"""

import ctypes

import numpy as np
import torch

from engine.graph.dtypes import HALVES
from tests.support.emulator.memory import at


def build(card, shape):
    """Checks a graph, and returns the bytes of workspace that the front end adds up for it."""
    strides, generation = dict(shape.row_strides), card.capability // 10
    assert generation >= 8
    assert shape.dtype in HALVES
    assert shape.head_dim in range(8, (256 if generation == 9 else 128) + 1, 8)
    assert shape.num_heads % shape.num_kv_heads == 0
    assert type(shape.scale) is float, "anything else is taken for a tensor"
    assert shape.window is None or (shape.window > 0 and shape.is_causal)
    assert shape.max_seqlen > 1
    assert all(2 * stride % 16 == 0 for stride in strides.values())
    if "do" not in strides:
        return 0
    assert strides["o"] == strides["do"], "the SM80 engine would give wrong gradients"
    assert shape.max_rows % 64 == 0, "as the statistics are padded"
    assert not shape.deterministic or generation in (9, 10)

    group, queries = (
        shape.num_heads // shape.num_kv_heads,
        shape.num_seqs * shape.num_heads * shape.max_seqlen,
    )
    sums = shape.max_rows * (strides["dq"] + (group > 1) * group * (strides["dk"] + strides["dv"]))
    if shape.head_dim % 16 or generation in (8, 12):  # it then ignores `most_rows`
        sums = queries * shape.head_dim * (1 + 2 * (group > 1))
    scores = queries * (shape.max_seqlen + -shape.max_seqlen % 128) * shape.deterministic
    return 4 * (sums + queries) + 2 * scores


def run_attention(card, launch):
    shape, addresses, workspace = launch
    strides = dict(shape.row_strides)
    assert all(address % 16 == 0 for address in (*addresses.values(), workspace.address))
    ctypes.memset(workspace.address, 0xFF, build(card, shape))
    layout = (shape.num_seqs, shape.num_heads, shape.max_seqlen)
    statistics = at(
        addresses["statistics"], np.float32, layout, (layout[1] * layout[2], layout[2], 1)
    )
    queries, keys = (
        at(addresses[f"{x} lengths"], np.int32, [shape.num_seqs], [1]) for x in ("query", "key")
    )
    assert (queries <= keys).all(), "aligned at the bottom right, a query would see no key"
    assert keys.max() <= shape.max_seqlen
    assert card.cudnn_version >= 92600 or queries.all(), "an empty sequence may crash it"

    def operand(name, span):
        is_key = name[-1] in "kv"
        length = int((keys if is_key else queries)[span])
        starts = at(
            addresses[f"{name.replace('do', 'o')} starts"], np.int64, [shape.num_seqs + 1], [1]
        )
        assert 0 <= starts[span] <= starts[span + 1] - length * strides[name]
        assert "do" not in strides or starts[-1] <= shape.max_rows * strides[name]
        dims = (shape.num_kv_heads if is_key else shape.num_heads, length, shape.head_dim)
        address = addresses[name] + 2 * int(starts[span])
        return at(address, shape.dtype, dims, (shape.head_dim, strides[name], 1))

    for span in np.flatnonzero(queries):
        arrays = {name: operand(name, span) for name in strides}
        _attend(shape, arrays, statistics[span, :, : queries[span]])


def _attend(shape, arrays, statistics):
    """One sequence, forward or backward."""
    q, k, v = (torch.tensor(arrays[x].astype(np.float32), requires_grad=True) for x in "qkv")
    keys, values = (x.repeat_interleave(shape.num_heads // shape.num_kv_heads, 0) for x in (k, v))
    visible = torch.ones(q.shape[1], k.shape[1], dtype=bool)
    if shape.is_causal:
        visible = visible.tril(k.shape[1] - q.shape[1])
    if shape.window:
        visible = visible.triu(k.shape[1] - q.shape[1] - shape.window + 1)
    scores = (q @ keys.mT * shape.scale).masked_fill(~visible, -torch.inf)
    output, logsumexp = scores.softmax(-1) @ values, scores.logsumexp(-1).detach().numpy()
    if "do" not in arrays:
        arrays["o"][...], statistics[...] = output.detach().numpy(), logsumexp
        return
    # The real one takes the statistics and the output as they are given, and computes neither.
    grad, given = (torch.tensor(arrays[x].astype(np.float32)) for x in ("do", "o"))
    weights = (scores - torch.tensor(statistics.copy())[..., None]).exp()
    dweights = grad @ values.mT - (grad * given).sum(-1, keepdim=True)
    torch.autograd.backward([scores, values], [weights * dweights, weights.mT @ grad])
    for name, x in (("dq", q), ("dk", k), ("dv", v)):
        arrays[name][...] = x.grad.numpy()
