"""Finding the tokens whose embeddings a model never trained."""

from collections.abc import Collection

import numpy as np

from engine.formats.weights import Weights
from engine.graph.dtypes import HostArray

MIN_RELATIVE_NORM = 0.02  # of the median; weight decay shrinks an unused row below this
# Rows that were only ever pushed away by a tied head end up pointing one way. SmolLM2-360M's
# <|im_start|> has a cosine of 0.998 with its nearest, and of 0.990 once it is instruction-tuned.
DUPLICATE_COSINE = 0.996
MAX_COMPARED = 256


def untrained_tokens(
    weights: Weights, table: str, used: HostArray, added: Collection[int]
) -> list[int]:
    """Return the `used` ids whose rows have decayed or, for `added` tokens, duplicate another."""
    candidates = [token for token in used.tolist() if token in added][:MAX_COMPARED]
    rows = np.zeros((len(candidates), weights.infos[table].shape[1]), np.float32)
    for row, token in zip(rows, candidates, strict=True):
        row[:] = weights.rows(table, token, token + 1)[0]
    norms, matches = [], np.zeros(len(candidates), int)
    with np.errstate(all="ignore"):
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        for stored in weights.chunks(table):
            chunk = stored.astype(np.float32)
            norms.append(np.sqrt(np.einsum("ij,ij->i", chunk, chunk)))
            matches += (rows @ chunk.T > DUPLICATE_COSINE * norms[-1]).sum(axis=1)
    all_norms = np.concatenate(norms)
    decayed = used[all_norms[used] < MIN_RELATIVE_NORM * np.median(all_norms)].tolist()
    duplicates = [token for token, n in zip(candidates, matches, strict=True) if n > 1]
    return sorted({*decayed, *duplicates})
