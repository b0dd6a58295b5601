"""Every op, beside the same in PyTorch."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from engine import ops
from engine.data.batching.chunks import chunk_table, tree_chunks
from engine.ops import views
from engine.ops.activations import Geglu
from engine.ops.attention import attention
from engine.ops.causal_conv import causal_conv
from engine.ops.delta_rule import gated_delta_rule
from engine.ops.elementwise import FUNCTIONS
from engine.ops.grouped_matmul import GroupedMatmul
from engine.ops.indexing import put_rows, take_rows
from engine.ops.linear_cross_entropy import HeadInputs, label_log_probs
from engine.ops.linear_divergence import head_divergence
from engine.ops.matmul import add_matmul
from engine.ops.norm import residual_layer_norm, residual_rms_norm, unit_rms
from engine.ops.rotary import rotated
from engine.ops.routing import Routing

N = "n"  # a dimension that is tried as 3, 1 and 0


class Case(NamedTuple):
    operands: list  # arrays; a shape stands for random floats, and a Drawn for others
    ours: object
    theirs: object = None  # by default the same function
    frozen: int = 0  # trailing float operands that have no gradient, and stay in the wide type
    smooth: bool = True  # so that finite differences apply


class Drawn(NamedTuple):
    shape: tuple
    draw: object  # from a generator and a shape


def between(low, high, *shape):
    return Drawn(shape, lambda random, size: random.uniform(low, high, size))


def below(count, *shape, least=0):
    return Drawn(shape, lambda random, size: random.integers(least, count, size))


def flags(*shape):
    return Drawn(shape, lambda random, size: random.random(size) < 0.7)


def coarse(*shape):
    """With zeros and ties."""
    return Drawn(shape, lambda random, size: random.integers(-1, 2, size).astype(float))


def named(name, *operands, frozen=0, smooth=True, **settings):
    """An op that PyTorch has under the same name."""
    theirs = getattr(functional, name, None) or getattr(torch, name)
    functions = (partial(x, **settings) for x in (getattr(ops, name), theirs))
    return Case(list(operands), *functions, frozen, smooth)


def either(operands, function, **options):
    """`function` takes the module to find its ops in, and then the operands."""
    return Case(operands, partial(function, ops), partial(function, functional), **options)


def ints(*values):
    return np.array(values, np.int32)


def kept_by_dropout(key, site, shape, probability):
    head, query, position = np.indices(shape)
    noise = FUNCTIONS["noise"].numpy
    draws = noise(noise(key, site, head), query + shape[2] - shape[1], position) / 2**24
    return torch.tensor(draws >= probability)


def torch_attention(size, scale=None, window=10**6, softcap=0, is_causal=True, dropout=0, site=0):
    def attend(q, k, v, seq_offsets, sinks=None):
        def heads(x, start, length):
            x = x[start : start + length].unflatten(1, (-1, size)).transpose(0, 1)
            return x.repeat_interleave(q.shape[1] // size // len(x), 0)

        outputs = []
        for first_query, queries, first_key, keys, *key in seq_offsets.tolist():
            ahead = 0 if is_causal else window - 1
            mask = torch.ones(queries, keys, dtype=bool).tril(keys - queries + ahead)
            mask = mask.triu(keys - queries - window + 1)
            scores = heads(q, first_query, queries) @ heads(k, first_key, keys).mT
            scores = capped(scores * (scale or size**-0.5), softcap).masked_fill(~mask, -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None, None].expand(-1, queries, 1)], -1)
            weights = scores.softmax(-1)[..., :keys] / (1 - dropout)
            if dropout:
                weights = weights * kept_by_dropout(*key, site, weights.shape, dropout)
            output = weights @ heads(v, first_key, keys)
            outputs.append(output.transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    return attend


def gelu(x):
    return functional.gelu(x, approximate="tanh")


def capped(x, softcap):
    return softcap * torch.tanh(x / softcap) if softcap else x


def attention_case(heads, kv_heads, size, *lengths, sinks=False, **options):
    """Each length is (queries, keys)."""
    queries, keys = np.cumsum([(0, 0), *lengths], axis=0).T
    random_keys = [queries + 16_000_000] * ("dropout" in options)
    columns = queries, np.diff(queries), keys, np.diff(keys), *random_keys
    seq_offsets = ints(*zip(*columns, strict=False))
    kv, longest = (int(keys[-1]), kv_heads * size), max(n for _, n in lengths)
    return Case(
        [(int(queries[-1]), heads * size), kv, kv, seq_offsets, *[(heads,)] * sinks],
        lambda *x: attention(
            *x[:4], head_dim=size, max_seqlen=longest, sinks=x[4] if sinks else None, **options
        ),
        torch_attention(size, **options),
    )


def grouped_case(rows, columns, *counts, backward=False):
    """The groups have these many rows."""
    inner, outer = (rows, columns) if backward else (columns, rows)

    def theirs(acc, x, offsets, weight):
        pairs = zip(x.split(counts), weight.split(rows), strict=True)
        return acc + torch.cat([part @ (w if backward else w.T) for part, w in pairs])

    offsets, stacked = ints(*np.cumsum([0, *counts])), (len(counts) * rows, columns)
    operands = [(sum(counts), outer), (sum(counts), inner), offsets, stacked]
    return Case(operands, GroupedMatmul(rows, columns, backward), theirs)


def routing_case(tokens, experts, k, width):
    def ours(x, weights, preferences):
        routing = Routing.of(preferences.to(np.dtype(np.float32)), k)
        return routing.combine(routing.dispatch(x) * routing.select(weights))

    def theirs(x, weights, preferences):
        return x * weights.gather(1, preferences.topk(k).indices).sum(1, keepdim=True)

    preferences = np.random.default_rng(0).random((tokens, experts)).argsort().astype(np.int32)
    return Case([(tokens, width), (tokens, experts), preferences], ours, theirs)


def by_path(lengths, parents, function):
    """Runs `function` on each segment after all its ancestors, as a sequence by itself."""

    def run(*operands):
        paths, outputs = {None: []}, []
        for length, parent in zip(lengths, parents, strict=True):
            rows, first = list(paths[parent]), len(paths) - 1
            for row in range(first, first + length):
                rows = paths[row] = [*rows, row]
            outputs.append(function(*(x[rows] for x in operands))[-length:])
        return torch.cat(outputs)

    return run


def tree(*segments):
    """Each segment is its length and the row that it continues from. The table has spare rows."""
    lengths, parents = zip(*segments, strict=True)
    chunks = tree_chunks(lengths, parents)
    return sum(lengths), chunk_table(chunks, 0, len(chunks) + 2), partial(by_path, lengths, parents)


# Forks within a chunk, at a segment's end and within a convolution's reach; then a second tree.
FOREST = tree((70, None), (3, 1), (1, 70), (66, 69), (2, 1), (2, None), (1, 143))


def conv_case(channels, taps, shape=FOREST):
    tokens, table, each_path = shape

    def theirs(x, weight, _):
        def conv(x):
            padded = functional.pad(x.T, (taps - 1, 0))
            return functional.conv1d(padded, weight.T[:, None], groups=channels).T

        return each_path(conv)(x)

    return Case(
        [(tokens, channels), (taps, channels), table], lambda *x: causal_conv(*x)[0], theirs
    )


def delta_rule_case(key_heads, heads, key_dim, value_dim, decay, shape=FOREST):
    tokens, table, each_path = shape

    def ours(q, k, *others):
        k = unit_rms(k, key_dim, 0.1, key_dim**-0.5)
        return gated_delta_rule(q, k, *others, key_dim=key_dim)[0]

    def theirs(q, k, v, g, beta):
        q, k = (
            x.unflatten(1, (-1, key_dim)).repeat_interleave(heads // key_heads, 1) for x in (q, k)
        )
        k = functional.rms_norm(k, [key_dim], eps=0.1) * key_dim**-0.5
        state, outputs = torch.zeros(heads, key_dim, value_dim, dtype=q.dtype), []
        for t, value in enumerate(v.unflatten(1, (heads, value_dim))):
            state = state * g[t].exp()[:, None, None]
            update = beta[t][:, None] * (value - torch.einsum("hkv,hk->hv", state, k[t]))
            state = state + torch.einsum("hk,hv->hkv", k[t], update)
            outputs.append(torch.einsum("hkv,hk->hv", state, q[t]).flatten())
        return torch.stack(outputs)

    keys, values = (tokens, key_heads * key_dim), (tokens, heads * value_dim)
    gates = [between(-decay, 0, tokens, heads), between(0, 1, tokens, heads)]
    return Case([keys, keys, values, *gates, table], ours, lambda *x: each_path(theirs)(*x[:-1]))


def rope_case(tokens, heads, size, half):
    def theirs(x, cos, sin):
        a, b, rest = x.reshape(tokens, heads, size).tensor_split([half, 2 * half], -1)
        cos, sin = cos[:, None], sin[:, None]
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1).flatten(1)

    return Case(
        [(tokens, heads * size), *[(tokens, half)] * 2],
        lambda *x: rotated(*x, size),
        theirs,
        frozen=2,
    )


def norm_case(rows, width):
    return Case(
        [(rows, width), (rows, width), (width,)],
        lambda x, delta, gain: residual_rms_norm(x, delta, gain, 1e-2),
        lambda x, delta, gain: (x + delta, functional.rms_norm(x + delta, [width], gain, 1e-2)),
    )


def head_case(rows, width, vocabulary, softcap=0.0):
    return Case(
        [(rows, width), (vocabulary, width), ints(*np.arange(rows) * 7 % vocabulary)],
        lambda x, head, labels: label_log_probs(x * 0.25, head, labels, softcap)[0],
        lambda x, head, labels: (
            -functional.cross_entropy(capped(x * 0.25 @ head.T, softcap), labels, reduction="none")
        ),
    )


def divergence_case(rows, vocabulary, beta, theirs=None, softcaps=(0.0, 0.0)):
    size = min(vocabulary, theirs or vocabulary)

    def ours(x, head, teacher_x, teacher_head):
        teacher_x, teacher_head = teacher_x.to(x.dtype), teacher_head.to(x.dtype)
        sides = zip((x * 0.5, teacher_x * 0.5), (head, teacher_head), softcaps, strict=True)
        return head_divergence(*(HeadInputs(*side) for side in sides), beta)

    def kl(p, q):
        return functional.kl_div(q, p, reduction="none", log_target=True).sum(-1)

    def peer(x, head, teacher_x, teacher_head):
        sides = zip((x, teacher_x), (head, teacher_head), softcaps, strict=True)
        s, t = (capped(x * 0.5 @ w[:size].T, cap).log_softmax(-1) for x, w, cap in sides)
        if beta in (0, 1):
            return kl(s, t) if beta else kl(t, s)
        m = ((1 - beta) * s.exp() + beta * t.exp()).log()
        return beta * kl(t, m) + (1 - beta) * kl(s, m)

    shapes = [(rows, 8), (vocabulary, 8), (rows, 16), (theirs or vocabulary, 16)]
    return Case(shapes, ours, peer, frozen=2)


# What models are built from, at sizes that reach each path of the tuned kernels.
INTERNAL = {
    "arithmetic": Case(
        [(3, 1, 5), (4, 1), ()], lambda a, b, c: (a - b) * c + 2 / (b * b + 1) - a / 3
    ),
    "functions": Case(
        [(4, 8)],
        lambda x: ops.log(ops.exp(x) + 1) * ops.sqrt(x * x + 1) + ops.sin(x) * ops.cos(-x),
        lambda x: (x.exp() + 1).log() * (x * x + 1).sqrt() + x.sin() * x.cos(),
    ),
    "where": Case(
        [(6, 3), (3,)],
        lambda a, b: ops.where((a > b) & (a <= 1), a, b * 2),
        lambda a, b: torch.where((a > b) & (a <= 1), a, b * 2),
    ),
    "swiglu": Case(
        [(70, 512)],
        lambda x: ops.swiglu(*views.halves(x)),
        lambda x: functional.silu(x[:, :256]) * x[:, 256:],
    ),
    "gelu": Case(
        [(9, 16), (9, 16)],
        lambda x, up: (*Geglu()(4 * x), *Geglu()(x, up)),
        lambda x, up: (gelu(4 * x), gelu(x) * up),
    ),
    "sum": Case([(3, 300, 2)], lambda x: (x.sum(1), x.sum(-1, keepdim=True))),
    "max": Case(
        [(5, 9)],
        lambda x: (x.amax(-1, True), ops.logsumexp(x, -1, True)),
        lambda x: (x.amax(-1, True), x.logsumexp(-1, True)),
    ),
    "views": Case(
        [(2, 3, 4)],
        lambda x: ops.concatenate([x.permute(2, 0, 1).reshape(4, 6), x.reshape(6, 4).mT], -1),
        lambda x: torch.cat([x.permute(2, 0, 1).reshape(4, 6), x.reshape(6, 4).mT], -1),
    ),
    "matmul": Case([(67, 131), (131, 45)], lambda a, b: a @ b),
    "matmul, transposed": Case([(131, 67), (45, 131)], lambda a, b: a.mT @ b.mT),
    "matmul, in panels": Case([(660, 650), (20, 650)], lambda a, b: a @ b.mT),
    "matmul, vectors": Case([(5, 1), (1, 7)], lambda a, b: (a @ b, a.mT @ a, b @ b.mT)),
    "matmul, batched": Case([(2, 1, 3, 4), (3, 4, 5)], lambda a, b: a @ b),
    "linear, few rows": Case([(1, 3, 33), (9, 33), (9,)], ops.linear, functional.linear),
    "add_matmul": Case(
        [(3, 5), (3, 2), (5, 2)],
        lambda c, a, b: add_matmul(c, a, b.mT),
        lambda c, a, b: c + a @ b.mT,
    ),
    "gather": Case([(6, 300), ints(5, 0, 5, 2, 5)], take_rows, lambda x, i: x[i]),
    "put": Case([(6, 8), ints(4, 1), (2, 8)], put_rows, lambda x, i, rows: x.index_put((i,), rows)),
    "norm": Case(
        [(3, 16), (16,)],
        lambda x, gain: residual_rms_norm(x, None, gain, 1e-2)[1],
        lambda x, gain: functional.rms_norm(x, [16], gain, 1e-2),
    ),
    "norm of each head, with an offset": Case(
        [(3, 48), (16,)],
        lambda x, gain: residual_rms_norm(x, None, gain, 1e-2, 1.0)[1],
        lambda x, gain: functional.rms_norm(x.view(3, 3, 16), [16], 1 + gain, 1e-2).flatten(1),
    ),
    "layer norm": Case(
        [(5, 24), (5, 24), (24,), (24,)],
        lambda *x: residual_layer_norm(*x, 1e-2),
        lambda x, delta, *affine: (
            x + delta,
            functional.layer_norm(x + delta, [24], *affine, 1e-2),
        ),
    ),
    "residual norm": norm_case(5, 576),
    "residual norm, odd": norm_case(2, 601),
    "rope": rope_case(5, 3, 16, 8),
    "rope, odd": rope_case(2, 5, 6, 3),
    "rope, of part of a head": rope_case(3, 2, 16, 6),
    "rope, of whole pieces of a head": rope_case(3, 2, 40, 8),
    "rope, of whole pieces of an odd head": rope_case(3, 2, 20, 8),
    "attention, decoding": attention_case(4, 2, 64, (1, 300), (0, 0), (1, 1), (2, 7)),
    "attention, decoding in a window": attention_case(2, 1, 80, (1, 150), window=70, softcap=2.0),
    "attention": attention_case(6, 2, 16, (101, 101), (1, 1), (0, 0), (49, 49)),
    "attention, after a prefix": attention_case(2, 2, 8, (1, 9), (50, 60)),
    "attention, odd heads": attention_case(3, 1, 6, (4, 4), (3, 3)),
    "attention, in a window": attention_case(2, 1, 8, (150, 150), (3, 3), (2, 30), window=7),
    "attention, wide heads": attention_case(2, 1, 80, (33, 70), (32, 32), window=40),
    "attention, bidirectional": attention_case(
        2, 2, 16, (101, 101), (1, 1), (0, 0), (13, 13), is_causal=False
    ),
    "attention, bidirectional in a window": attention_case(
        2, 1, 8, (150, 150), (3, 3), window=7, is_causal=False
    ),
    "attention, with dropout": attention_case(
        4, 2, 8, (70, 70), (1, 1), (5, 9), is_causal=False, window=40, dropout=0.25, site=3
    ),
    "attention, heads of 512": attention_case(2, 1, 512, (5, 9), (1, 3)),
    "causal convolution": conv_case(6, 4),
    "causal convolution, wide": conv_case(520, 2, tree((3, None), (2, 0))),
    "delta rule": delta_rule_case(2, 4, 6, 10, decay=0.05),
    "delta rule, wide heads": delta_rule_case(1, 1, 80, 72, 3, tree((9, None), (2, 4))),
    "attention, capped": attention_case(
        2, 1, 8, (70, 70), (5, 9), scale=0.5, window=66, softcap=2.0
    ),
    "attention, with sinks": attention_case(
        4, 2, 8, (70, 70), (1, 1), (5, 9), window=40, sinks=True
    ),
    "grouped matmul": grouped_case(70, 9, 0, 35, 1, 0, 17),
    "grouped matmul, backward": grouped_case(3, 66, 5, 0, 20, backward=True),
    "routing": routing_case(9, 5, 3, 40),
    "routing, to one": routing_case(3, 4, 1, 6),
    "head, capped": head_case(260, 8, 40, softcap=1.5),
    "head": head_case(5, 16, 1000),
    "divergence, forward": divergence_case(5, 1000, 0),
    "divergence, reverse, in chunks": divergence_case(140, 37, 1),
    "divergence, mixed and capped": divergence_case(6, 40, 0.3, softcaps=(1.5, 2.5)),
    "divergence, of a padded student": divergence_case(6, 40, 1, theirs=33),
    "divergence, of a padded teacher": divergence_case(6, 35, 0.8, theirs=48),
    "head, in chunks": head_case(300, 8, 37),
}


def torch_rope(x, positions, base=10000.0):
    size = x.shape[-1]
    angles = positions[..., None] * base ** (-torch.arange(0, size, 2, dtype=x.dtype) / size)
    turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag], -1)


def torch_masked_cross_entropy(x, target, mask):
    losses = functional.cross_entropy(x.movedim(-1, 1), target, reduction="none")
    return (losses * mask).sum() / mask.sum().clamp(min=1)


def torch_ppo(new, old, advantage, epsilon=0.2):
    ratio = (new - old).clamp(max=50).exp()
    return -torch.min(ratio * advantage, ratio.clamp(1 - epsilon, 1 + epsilon) * advantage).mean()


def kinks(f, x):
    return f.relu(x), f.leaky_relu(x), f.elu(x, 2), f.softplus(x), f.mish(x), abs(x), x.amax(-1)


IMAGES, ROWS = (N, 4, 7, 6), (N, 5)
QUERIES, KEYS = (N, 4, 5, 8), (N, 2, 5, 8)

PUBLIC = {
    "broadcasting": Case([(N, 1, 5), (4, 1), ()], lambda a, b, c: (a + b) * c - a / (1 + b * b)),
    "powers": Case(
        [between(0.5, 2, N, 5), between(-2, 2, 5)], lambda a, b: (a**b, b**3, a**-0.5, 2**b, b**0)
    ),
    "exp": named("exp", between(-9, 9, N, 5)),
    "log": named("log", between(1e-3, 1e4, N, 5)),
    "sqrt": named("sqrt", between(1e-3, 1e4, N, 5)),
    "sin": named("sin", ROWS),
    "cos": named("cos", ROWS),
    "where, broadcast": named("where", flags(N, 1), ROWS, (5,)),
    "comparisons": Case(
        [ROWS, below(3, N, 5)], lambda x, i: x * (((i == 1) | (x > 0)) & ~(i != i))
    ),
    "clamp": named("clamp", ROWS, min=-0.5, max=0.75),
    "clamp, by tensors": named("clamp", ROWS, (5,), (N, 1)),
    "kinks and ties": either([coarse(N, 9)], kinks, smooth=False),
    "reductions": Case(
        [(N, 4, 5)], lambda x: (x.sum(), x.sum((0, 2), True), x.mean(-1), x.amax(1), x.amin((1, 2)))
    ),
    "mean of all": Case([(2, 3)], lambda x: (x.mean(), x.sum().amax())),
    "logsumexp": named("logsumexp", (4, N, 5), dim=(0, 2)),
    "rearranging": Case(
        [(N, 4, 6)], lambda x: (x.transpose(0, -1), x.permute(1, 2, 0).flatten(1), x.reshape(-1, 8))
    ),
    "slices": Case(
        [(N, 4, 6)], lambda x: (x[:, 1], x[..., None, 1:-1], x[1:, ::2, 5:2], x[:, -1, 1::3])
    ),
    "indices": Case(
        [(4, 3, 5), below(3, N, 2, least=-3)],
        lambda x, i: (x[i], x[:, i, i], x[i, :, i], x[:, [2, 0, 2]], x[1, None, i]),
    ),
    "concatenate": Case(
        [(N, 2), (N, 0), (N, 3)],
        lambda *x: (ops.concatenate([*x, x[0]], 1), ops.concatenate([x[2], x[2] * 2])),
        lambda *x: (torch.cat([*x, x[0]], 1), torch.cat([x[2], x[2] * 2])),
    ),
    "gather, along an axis": Case(
        [(3, 4, 5), below(4, N, 6, 2)],
        lambda x, i: ops.gather(x, 1, i),
        lambda x, i: torch.gather(x, 1, i),
    ),
    "embedding": named("embedding", below(4, N, 6), (4, 5)),
    "embedding, padded": named("embedding", below(4, N, 6), (4, 5), padding_idx=-1, smooth=False),
    "matmul, 4-D": named("matmul", (N, 1, 3, 4), (2, 4, 5)),
    "matmul, inner": named("matmul", (4, N), (N, 5)),
    "matmul, with a vector": Case([(N, 4, 4), (4,)], lambda a, v: (a @ v, v @ a, v @ v)),
    "linear": named("linear", (N, 2, 5), (4, 5), (4,)),
    "conv2d": named("conv2d", IMAGES, (3, 4, 3, 2), (3,), stride=(2, 1), padding=1),
    "conv2d, grouped": named("conv2d", IMAGES, (6, 2, 3, 3), padding="same", dilation=2, groups=2),
    "conv2d, one image": named("conv2d", (2, 3, 3), (1, 2, 1, 1)),
    **{x: named(x, ROWS) for x in ("relu", "leaky_relu", "elu", "gelu", "silu", "mish")},
    **{x: named(x, ROWS) for x in ("softplus", "tanh", "sigmoid")},
    "gelu, tanh": named("gelu", ROWS, approximate="tanh"),
    "softplus, sharp": named("softplus", ROWS, beta=3, threshold=2),
    "softmax": named("softmax", (4, N, 5), dim=1),
    "log_softmax": named("log_softmax", ROWS, dim=-1),
    "swiglu, broadcast": Case([ROWS, (5,)], ops.swiglu, lambda x, up: functional.silu(x) * up),
    "silu_mul": Case([(N, 2, 6)], ops.silu_mul, lambda x: functional.silu(x[..., :3]) * x[..., 3:]),
    "layer_norm": either([(N, 2, 6), (2, 6), (2, 6)], lambda f, x, *y: f.layer_norm(x, (2, 6), *y)),
    "layer_norm, plain": named("layer_norm", ROWS, normalized_shape=[5]),
    "rms_norm": either([(N, 3, 8), (8,)], lambda f, x, gain: f.rms_norm(x, [8], gain, 1e-6)),
    "add_rms_norm": Case(
        [(N, 2, 8), (N, 2, 8), (8,)],
        lambda x, y, gain: ops.add_rms_norm(x, y, 8, gain, 1e-6),
        lambda x, y, gain: (functional.rms_norm(x + y, [8], gain, 1e-6), x + y),
    ),
    "rope, by positions": Case([(N, 2, 4, 6), below(9, N, 1, 4)], ops.rope, torch_rope),
    "attention, causal": named(
        "scaled_dot_product_attention", QUERIES, KEYS, KEYS, is_causal=True, enable_gqa=True
    ),
    "attention, masked": named(
        "scaled_dot_product_attention",
        QUERIES,
        (N, 2, 2, 8),
        (N, 2, 2, 3),
        flags(5, 2),
        enable_gqa=True,
    ),
    "attention, with a bias": named(
        "scaled_dot_product_attention", (N, 3, 4), (N, 6, 4), (N, 6, 4), (3, 6), scale=0.3
    ),
    "attention, more keys": named(
        "scaled_dot_product_attention", (N, 3, 4), (N, 6, 4), (N, 6, 4), is_causal=True
    ),
    "avg_pool2d": named("avg_pool2d", IMAGES, kernel_size=3, stride=2, padding=1, ceil_mode=True),
    "max_pool2d": named("max_pool2d", IMAGES, kernel_size=(3, 2), stride=2, padding=1),
    "max_pool2d, ties": named("max_pool2d", coarse(*IMAGES), kernel_size=2, smooth=False),
    "adaptive_avg_pool2d": named("adaptive_avg_pool2d", IMAGES, output_size=(3, 4)),
    "interpolate": named("interpolate", IMAGES, scale_factor=(2, 0.7)),
    "interpolate, bilinear": named("interpolate", IMAGES, size=(4, 11), mode="bilinear"),
    "cross_entropy": named("cross_entropy", (4, 5), below(5, 4)),
    "cross_entropy, weighted": either(
        [(2, 5, 6), below(5, 2, 6), between(0.5, 2, 5)],
        lambda f, *x: f.cross_entropy(*x[:2], x[2].detach(), ignore_index=2, label_smoothing=0.1),
        frozen=1,
    ),
    "cross_entropy, of each": named("cross_entropy", ROWS, below(5, N), reduction="none"),
    "cross_entropy, soft": named("cross_entropy", ROWS, between(0, 1, N, 5), reduction="sum"),
    "masked_cross_entropy": Case(
        [(N, 4, 5), below(5, N, 4), flags(N, 4)],
        ops.masked_cross_entropy,
        torch_masked_cross_entropy,
    ),
    "mse_loss": named("mse_loss", (4, 5), (4, 5)),
    "l1_loss": named("l1_loss", ROWS, ROWS, reduction="sum"),
    "smooth_l1_loss": named("smooth_l1_loss", ROWS, ROWS, reduction="none", beta=0.8),
    "binary_cross_entropy": named("binary_cross_entropy", *[between(0.01, 0.99, 4, 5)] * 2),
    "binary_cross_entropy, with logits": either(
        [ROWS, between(0, 1, N, 5), between(0.5, 2, 5)],
        lambda f, x, y, w: f.binary_cross_entropy_with_logits(
            x, y, w.detach(), reduction="sum", pos_weight=w.detach()
        ),
        frozen=1,
    ),
    "ppo_clipped_policy": Case([(4, 9), (4, 9), (4, 1)], ops.ppo_clipped_policy, torch_ppo),
}
CASES = INTERNAL | PUBLIC
