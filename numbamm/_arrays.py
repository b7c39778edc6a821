"""The dtypes and the layouts of arrays, as every layer names them."""

import functools
import math
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

Strided: TypeAlias = tuple[np.dtype[Any], tuple[int, ...], tuple[int, ...]]  # dtype, shape, strides

FLOAT16, BFLOAT16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
FLOAT_DTYPES: frozenset[np.dtype[Any]] = frozenset({FLOAT16, BFLOAT16, FLOAT32, FLOAT64})
REAL_DTYPES = FLOAT_DTYPES | {*map(np.dtype, "?bBhHiIqQ")}  # bools too: all that a GPU takes


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


@functools.lru_cache(1024)
def contiguous_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
