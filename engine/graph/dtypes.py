"""The element types, as NumPy dtypes."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

DType: TypeAlias = np.dtype[Any]
HostArray: TypeAlias = NDArray[Any]

boolean: DType = np.dtype(np.bool_)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float16: DType = np.dtype(np.float16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)

FLOATS = (bfloat16, float16, float32, float64)
BY_NAME = {"fp32": float32, "fp16": float16, "bf16": bfloat16}  # as users write them
ALL = (boolean, int32, int64, *FLOATS)


def promote(*dtypes: DType) -> DType:
    """The type of a result: the latest in `ALL`, except that the 16-bit floats meet in float32."""
    if bfloat16 in dtypes and float16 in dtypes:
        dtypes = (*dtypes, float32)
    return max(dtypes, key=ALL.index)


def widened(dtype: DType) -> DType:
    """The type in which values of `dtype` are summed."""
    return float32 if dtype in (bfloat16, float16) else dtype
