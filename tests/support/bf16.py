"""bf16 from its definition: the upper half of a float32."""

import numpy as np


def truncated(x):
    """Rounded towards zero, which is what a careless cast does."""
    return (np.asarray(x, np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)


def rounded(x):
    """To the nearer finite neighbour, and on a tie to the one whose last bit is zero."""
    below = truncated(x)
    above = (below.view(np.uint32) + 0x10000).view(np.float32)
    down, up = abs(x - below.astype(float)), abs(x - above.astype(float))
    odd = below.view(np.uint32) & 0x10000 > 0
    return np.where((up < down) | (up == down) & odd, above, below)


def matmul(a, b):
    """Rounded operands, and float32 sums."""
    return rounded(a) @ rounded(b)
