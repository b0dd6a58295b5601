"""The emulated GPU's memory, which is the host's."""

import ctypes

import numpy as np


def at(address, dtype, shape, strides):
    """A NumPy view of raw memory. Strides are in elements."""
    size = np.dtype(dtype).itemsize
    assert address % size == 0
    extent = 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (max(extent, 0) * size)).from_address(address)
    return np.ndarray(shape, dtype, memory, 0, [step * size for step in strides])


def like(address, values, pitch):
    """The device's side of a transfer."""
    assert values.flags.c_contiguous
    if pitch:
        assert values[0].nbytes <= pitch < 2**31, "cudaMemcpy2D's limits on a pitch"
        return at(address, values.dtype, values.shape, (pitch // values.itemsize, 1))
    return at(address, values.dtype, [values.size], [1]).reshape(values.shape)
