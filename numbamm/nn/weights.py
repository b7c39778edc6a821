"""The arithmetic of a layer, the same for dense weights as for quantized ones."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..ops.arguments import native
from ..ops.array import QuantizedArray, dequantize
from ..ops.matmul import matmul
from ..ops.qmatmul import qmatmul

Weight: TypeAlias = NDArray[Any] | QuantizedArray


def working_dtype(*arrays: Weight) -> np.dtype[Any]:
    """The dtype for sums that are still to be rounded: float64 if any array is, else float32."""
    wide = any(isinstance(array, np.ndarray) and array.itemsize == 8 for array in arrays)
    return np.dtype(np.float64 if wide else np.float32)


def to_floats(weight: Weight, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A new array."""
    return dequantize(weight, dtype) if isinstance(weight, QuantizedArray) else weight.astype(dtype)


def project(
    x: NDArray[Any], weight: Weight, bias: NDArray[Any] | None, exact: bool
) -> NDArray[Any]:
    """`x @ weight.T + bias`, rounded to x's dtype at the end."""
    if isinstance(weight, QuantizedArray):
        return qmatmul(x, weight, bias=bias, exact=exact)
    if bias is None and x.dtype == weight.dtype:
        return dense_product(x, weight)
    return rounded_sum(dense_product(x, weight, working_dtype(x, weight)), bias, x.dtype)


def dense_product(
    x: NDArray[Any],
    weight: NDArray[Any],
    dtype: np.dtype[Any] | None = None,
    scale: float | None = None,
) -> NDArray[Any]:
    # One matrix of rows reads the weights once, where a stack would read them for each item.
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    product: NDArray[Any] = matmul(rows, weight.T, dtype=dtype, scale=scale)
    return product.reshape(*x.shape[:-1], len(weight))


def rounded_sum(
    total: NDArray[Any], addend: NDArray[Any] | None, dtype: np.dtype[Any]
) -> NDArray[Any]:
    """Add to `total` in place, then round. As in the kernels, overflow is a quiet infinity."""
    with np.errstate(all="ignore"):
        if addend is not None:
            total += addend
        return total.astype(native(dtype), copy=False)
