"""KL divergence and perplexity of a quantized model against its source.

Only one model is in memory at a time. The source leaves behind its head, and its last hidden
states in a temporary file, from which its logits are computed again.
"""

import gc
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from engine.backends.protocol import Backend
from engine.data.batching.layout import TOKEN_SPECS, padded
from engine.data.batching.packing import ROW_SPEC, Pack, Packer
from engine.data.examples import Example
from engine.graph import dtypes, tape
from engine.graph.dtypes import HostArray
from engine.graph.graph import trace
from engine.graph.shapes import Spec, static
from engine.graph.tensor import Tensor
from engine.models.inputs import ModelInputs
from engine.models.language_model import LanguageModel
from engine.nn.embedding import LMHead
from engine.ops.constants import arange
from engine.ops.elementwise import exp, log, where
from engine.ops.indexing import take_rows
from engine.runtime.program import Program

CHUNK_TOKENS = 128  # tokens whose logits are in memory at once


class QuantEval(NamedTuple):
    """A quantized model's scores against its source, averaged over the tokens in the loss mask."""

    kl: float  # KL(source || quantized), in nats
    top1_agreement: float
    perplexity: float
    source_perplexity: float
    tokens: int


def measure(
    load_source: Callable[[], LanguageModel],
    load_quantized: Callable[[], LanguageModel],
    examples: Sequence[Example],
    backend: Backend,
    advance: Callable[[int], None],
) -> QuantEval:
    """Compare a quantized model with its source. `advance` counts each example twice."""
    totals, tokens = np.zeros(4), 0
    with tempfile.TemporaryFile() as spool:
        model = load_source()
        for pack, hidden in _hidden_states(model, examples, backend):
            spool.write(hidden.view(np.uint8).data)
            advance(len(pack.examples))
        source_head = model.lm_head
        del model
        gc.collect()

        spool.seek(0)
        model = load_quantized()
        comparison = _comparison(source_head, model.lm_head, backend)
        for pack, hidden in _hidden_states(model, examples, backend):
            source = np.frombuffer(spool.read(hidden.nbytes), hidden.dtype).reshape(hidden.shape)
            for start in range(0, pack.scored, CHUNK_TOKENS):
                rows = np.arange(start, min(start + CHUNK_TOKENS, pack.scored))
                chosen = padded(rows, min(CHUNK_TOKENS, backend.bucket(len(rows))))
                scores = comparison(source[chosen], hidden[chosen], pack.labels[chosen])
                totals += [score[: len(rows)].sum(dtype=np.float64) for score in scores]
            tokens += pack.scored
            advance(len(pack.examples))
    kl, agreement, log_prob, source_log_prob = (totals / tokens).tolist()
    with np.errstate(over="ignore"):
        perplexity, source_perplexity = np.exp([-log_prob, -source_log_prob]).tolist()
    kl = kl if math.isnan(kl) else max(kl, 0.0)
    return QuantEval(kl, agreement, perplexity, source_perplexity, tokens)


def _hidden_states(
    model: LanguageModel, examples: Sequence[Example], backend: Backend
) -> Iterator[tuple[Pack, HostArray]]:
    packer = Packer.for_inference(examples, backend)

    def trained_rows(rows: Tensor, *tokens: Tensor) -> list[Tensor]:
        return [take_rows(model.model(ModelInputs.of(tokens, packer.limits.max_seqlen)), rows)]

    with tape.no_grad():
        graph = trace(trained_rows, [ROW_SPEC, *TOKEN_SPECS])
        program = Program.standalone(graph, backend, packer.limits.sizes)
    return ((pack, program(pack.rows, *pack.tokens)[0]) for pack in packer.read(examples))


def _comparison(source_head: LMHead, head: LMHead, backend: Backend) -> Program:
    """Compile each token's KL, top-1 agreement, and its label's log-probability in each model."""
    vocab_size, hidden_size = map(static, head.table.weight.shape)

    def log_softmax(hidden: Tensor, lm_head: LMHead) -> tuple[Tensor, Tensor]:
        logits = lm_head.logits(hidden)
        below_top = logits - logits.amax(-1, keepdim=True)
        return below_top - log(exp(below_top).sum(-1, keepdim=True)), below_top == 0

    def compare(source: Tensor, quantized: Tensor, labels: Tensor) -> list[Tensor]:
        (p, p_top), (q, q_top) = log_softmax(source, source_head), log_softmax(quantized, head)
        chosen = labels.reshape("rows", 1) == arange(vocab_size)
        agree = (p_top & q_top).to(dtypes.float32).sum(-1) > 0
        return [(exp(p) * (p - q)).sum(-1), agree, *(where(chosen, x, 0).sum(-1) for x in (q, p))]

    hidden = Spec(("rows", hidden_size), head.table.dtype)
    with tape.no_grad():
        graph = trace(compare, [hidden, hidden, ROW_SPEC])
        return Program.standalone(graph, backend, {"rows": CHUNK_TOKENS})
