"""Finding the tokens whose embeddings a model never trained."""

from collections.abc import Collection

import numpy as np

from engine.formats.weights import Weights
from engine.graph.dtypes import HostArray

SHRUNK = 0.02  # of the median length: all that weight decay leaves of a row that nothing else moves
# Rows that were only ever pushed away by a tied head end up pointing one way. SmolLM2-360M's
# <|im_start|> has a cosine of 0.998 with its nearest, and of 0.990 once it is instruction-tuned.
TWINS = 0.996
MOST_COMPARED = 256


def untrained_tokens(
    weights: Weights, table: str, used: HostArray, added: Collection[int]
) -> list[int]:
    """Among the `used` ids. Only a tokenizer's `added` ones are compared with all the others."""
    suspects = [token for token in used.tolist() if token in added][:MOST_COMPARED]
    rows = np.zeros((len(suspects), weights.forms[table].shape[1]), np.float32)
    for row, token in zip(rows, suspects, strict=True):
        row[:] = weights.rows(table, token, token + 1)[0]
    lengths, alike = [], np.zeros(len(suspects), int)
    with np.errstate(all="ignore"):
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        for stored in weights.pieces(table):
            piece = stored.astype(np.float32)
            lengths.append(np.sqrt(np.einsum("ij,ij->i", piece, piece)))
            alike += (rows @ piece.T > TWINS * lengths[-1]).sum(axis=1)
    every = np.concatenate(lengths)
    shrunk = used[every[used] < SHRUNK * np.median(every)].tolist()
    return sorted({*shrunk, *(token for token, n in zip(suspects, alike, strict=True) if n > 1)})
