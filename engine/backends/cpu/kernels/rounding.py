"""Kernels that convert between floating-point types, rounding to nearest or stochastically."""

from typing import Any

import numpy as np

from engine.backends.cpu.compiler import helper, kernel
from engine.backends.cpu.intrinsics import bits_of_float, float_from_bits, row, uint16_at
from engine.backends.cpu.kernels.scalar import ZERO, Float
from engine.backends.cpu.native import Matrix, Task

# A value within this many float32 ulps of a 16-bit value always rounds to it. Arithmetic errs by
# as much: the mean of equal weights need not be exactly that weight.
TOLERANCE = np.int32(8)


@helper
def stochastic(value: Float, noise: Any, dropped: Any, tiny: Float, largest: Float) -> Float:
    """Round to one of the two neighbouring 16-bit values, at random and without bias.

    The type has `dropped` fewer mantissa bits, and normal numbers from `tiny` to `largest`. Zeros,
    NaNs and values beyond `largest` are left as they are.
    """
    magnitude, mask = abs(value), np.int32((1 << dropped) - 1)
    lift = tiny if magnitude < tiny else ZERO  # subnormals are as far apart as the first normals
    carry = min(max(np.int32(np.int32(noise) & mask), TOLERANCE), np.int32(mask - TOLERANCE))
    chosen = float_from_bits(np.int32(bits_of_float(magnitude + lift) + carry) & ~mask) - lift
    signed = chosen if value > ZERO else -chosen
    return signed if (magnitude > ZERO) & (magnitude < largest) else value


@kernel
def convert(
    task: Task,
    x: Matrix,
    output: Matrix,
    sums: Matrix,
    noise: Matrix,
    dropped: int,
    tiny: Float,
    largest: Float,
) -> None:
    """Convert each row, and record the sums of its squared errors and of its squared values.

    The store rounds to nearest. With `noise`, the values have already been rounded stochastically.
    """
    for r in range(task.start, task.stop):
        values, stored, error, norm = row(x, r), row(output, r), ZERO, ZERO
        draws = uint16_at(noise.address, r * noise.stride)
        for i in range(x.columns):
            value = values[i]
            stored[i] = (
                stochastic(value, draws[i], dropped, tiny, largest) if noise.address else value
            )
            diff = stored[i] - value
            error, norm = error + diff * diff, norm + value * value
        row(sums, r)[0], row(sums, r)[1] = error, norm
