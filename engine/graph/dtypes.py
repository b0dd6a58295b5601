"""The element types, as NumPy dtypes."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

DType: TypeAlias = np.dtype[Any]
HostArray: TypeAlias = NDArray[Any]

boolean: DType = np.dtype(np.bool_)
uint8: DType = np.dtype(np.uint8)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float16: DType = np.dtype(np.float16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)

HALVES = (bfloat16, float16)
INTEGERS = (uint8, int32, int64)
FLOATS = (*HALVES, float32, float64)
BY_NAME = {"fp32": float32, "fp16": float16, "bf16": bfloat16}  # as users write them
NAMES = {dtype: name for name, dtype in BY_NAME.items()}
ALL = (boolean, *INTEGERS, *FLOATS)


def supported(name: DTypeLike) -> DType:
    """Return the dtype that `name` denotes, or raise TypeError if a tensor cannot hold it."""
    if (dtype := np.dtype(name)) not in ALL:
        raise TypeError(f"a tensor cannot hold {dtype}, only {', '.join(map(str, ALL))}")
    return dtype


def promote(*dtypes: DType) -> DType:
    """Return the result type: the latest in `ALL`, except that bf16 with fp16 gives float32."""
    if bfloat16 in dtypes and float16 in dtypes:
        dtypes = (*dtypes, float32)
    return max(dtypes, key=ALL.index)


def widened(dtype: DType) -> DType:
    """Return the type in which values of `dtype` are accumulated."""
    return float32 if dtype in HALVES else dtype


def exact(dtype: DType) -> DType:
    """Return the type in which the reference back end computes values of `dtype`."""
    return float64 if dtype in FLOATS else dtype
