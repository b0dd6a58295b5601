"""Converting weights from one type of float to another, to nearest or stochastically."""

from typing import Any

import numpy as np

from engine.backends.cpu.compiler import helper, kernel
from engine.backends.cpu.intrinsics import bits_of_float, float_from_bits, row, uint16_at
from engine.backends.cpu.kernels.scalar import ZERO, Float
from engine.backends.cpu.native import Matrix, Task

# A value that is within this many float32 steps of a 16-bit one always becomes that one.
# Arithmetic errs by as much: the mean of equal weights need not be quite that weight.
TOLERANCE = np.int32(8)


@helper
def stochastic(value: Float, noise: Any, dropped: Any, least: Float, largest: Float) -> Float:
    """One of the value's two neighbours in a 16-bit type, such that it is right on average.

    The type has `dropped` bits less precision, and normal numbers from `least` to `largest`.
    Zeros, NaNs and values beyond `largest` are left as they are.
    """
    size, mask = abs(value), np.int32((1 << dropped) - 1)
    lift = least if size < least else ZERO  # subnormals are as far apart as the first normals
    carry = min(max(np.int32(np.int32(noise) & mask), TOLERANCE), np.int32(mask - TOLERANCE))
    chosen = float_from_bits(np.int32(bits_of_float(size + lift) + carry) & ~mask) - lift
    signed = chosen if value > ZERO else -chosen
    return signed if (size > ZERO) & (size < largest) else value


@kernel
def convert(
    task: Task,
    x: Matrix,
    output: Matrix,
    sums: Matrix,
    noise: Matrix,
    dropped: int,
    least: Float,
    largest: Float,
) -> None:
    """Stores each row, and the sums of its squared errors and of its squared values.

    Storing rounds to nearest. With `noise`, the values have been rounded by then.
    """
    for r in range(task.start, task.stop):
        values, stored, error, length = row(x, r), row(output, r), ZERO, ZERO
        draws = uint16_at(noise.address, r * noise.stride)
        for i in range(x.columns):
            value = values[i]
            stored[i] = (
                stochastic(value, draws[i], dropped, least, largest) if noise.address else value
            )
            change = stored[i] - value
            error, length = error + change * change, length + value * value
        row(sums, r)[0], row(sums, r)[1] = error, length
