"""The arithmetic of a layer, the same for dense weights as for quantized ones, on any device.

An array here is NumPy's or CuPy's, and a result lies where the first array does.
"""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..gpu.device import is_device_array
from ..ops import gpu_linear
from ..ops.arguments import native
from ..ops.array import QuantizedArray, dequantize
from ..ops.gather import expert_of, gather_qmatmul
from ..ops.matmul import matmul
from ..ops.operands import find_context, float_operand, on_host, real_operand
from ..ops.placement import context_for, device_of, export
from ..ops.qmatmul import qmatmul
from ..ops.routing import Routes

Array: TypeAlias = NDArray[Any]
Weight: TypeAlias = Array | QuantizedArray


def as_floats(call: str, name: str, value: Any) -> Array:
    checked = float_operand(call, name, value)
    return checked if isinstance(checked, np.ndarray) else value


def as_reals(call: str, name: str, value: Any) -> Array:
    checked = real_operand(call, name, value)
    return checked if isinstance(checked, np.ndarray) else value


def working_dtype(*arrays: Weight) -> np.dtype[Any]:
    """The dtype for sums that are still to be rounded: float64 if any array is, else float32."""
    wide = any(not isinstance(a, QuantizedArray) and a.dtype.itemsize == 8 for a in arrays)
    return np.dtype(np.float64 if wide else np.float32)


def to_floats(weight: Weight, dtype: np.dtype[Any]) -> Array:
    """A new array."""
    if isinstance(weight, QuantizedArray):
        return dequantize(weight, dtype)
    return gpu_linear.converted(weight, dtype) if is_device_array(weight) else weight.astype(dtype)


def host_floats(weight: Weight, dtype: np.dtype[Any]) -> Array:
    """A new NumPy array."""
    floats: Array = on_host(to_floats(weight, dtype))
    return floats


def rows_of(weight: Weight, rows: NDArray[np.intp], dtype: np.dtype[Any]) -> Array:
    if is_device_array(weight):
        return gpu_linear.rows_of(weight, rows, dtype)
    return to_floats(weight[rows], dtype)


def beside(old: Weight, new: Weight) -> Weight:
    """New weights from the host, on the device that holds the old ones."""
    if device_of(old) is None or not (context := context_for("Linear", old)):
        return new
    with context:
        if isinstance(new, QuantizedArray):
            return new._to_device(context)
        moved: Array = export(context, context.tensor(new))
        return moved


def project(x: Array, weight: Weight, bias: Array | None, exact: bool) -> Array:
    """`x @ weight.T + bias`, rounded to x's dtype at the end."""
    if isinstance(weight, QuantizedArray):
        return qmatmul(x, weight, bias=bias, exact=exact)
    if find_context("forward", x, weight, bias):
        return gpu_linear.project(x, weight, bias, native(x.dtype), exact=exact)
    if bias is None and x.dtype == weight.dtype:
        return dense_product(x, weight)
    return rounded_sum(dense_product(x, weight, working_dtype(x, weight)), bias, x.dtype)


def project_experts(
    call: str, x: Array, indices: NDArray[np.intp], weight: Weight, bias: Array | None, exact: bool
) -> Array:
    if isinstance(weight, QuantizedArray) and find_context(call, x, bias, resident=weight):
        return gather_qmatmul(x, weight, indices, bias=bias, exact=exact)
    if is_device_array(x):
        return gpu_linear.project_experts(x, indices, weight, bias, exact)

    def multiply(index: int, rows: Array) -> Array:
        expert = expert_of(weight, index) if isinstance(weight, QuantizedArray) else weight[index]
        return project(rows, expert, None if bias is None else bias[index], exact)

    return Routes(call, x, indices, weight.shape).apply(multiply)


def dense_product(
    x: Array, weight: Array, dtype: np.dtype[Any] | None = None, scale: float | None = None
) -> Array:
    if is_device_array(x):
        return gpu_linear.project(x, weight, None, dtype or x.dtype, scale)
    # One matrix of rows reads the weights once, where a stack would read them for each item.
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    product: Array = matmul(rows, weight.T, dtype=dtype, scale=scale)
    return product.reshape(*x.shape[:-1], len(weight))


def rounded_sum(total: Array, addend: Array | None, dtype: np.dtype[Any]) -> Array:
    """Add to `total` in place, then round. As in the kernels, overflow is a quiet infinity."""
    if is_device_array(total):
        return gpu_linear.converted(total, dtype, addend)
    with np.errstate(all="ignore"):
        if addend is not None:
            total += on_host(addend)
        return total.astype(native(dtype), copy=False)
