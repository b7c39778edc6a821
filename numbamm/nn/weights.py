"""What layers do with their weights, the same for dense as for quantized ones, on any device.

An array here is NumPy's or CuPy's, and a result lies where the first array does.
"""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._arrays import native
from ..device.choice import CPU, device_for, gpu_of, on_host
from ..ops.arguments import float_operand, operand
from ..ops.array import QuantizedArray, dequantize
from ..ops.matmul import matmul

_CALL = "Linear"
Array: TypeAlias = NDArray[Any]
Weight: TypeAlias = Array | QuantizedArray


def as_floats(call: str, name: str, value: Any) -> Array:
    checked = float_operand(call, name, value)
    return checked if isinstance(checked, np.ndarray) else value


def working_dtype(*arrays: Weight) -> np.dtype[Any]:
    """The dtype for sums that are still to be rounded: float64 if any array is, else float32."""
    wide = any(not isinstance(a, QuantizedArray) and a.dtype.itemsize == 8 for a in arrays)
    return np.dtype(np.float64 if wide else np.float32)


def to_floats(weight: Weight, dtype: np.dtype[Any]) -> Array:
    """A new array."""
    if isinstance(weight, QuantizedArray):
        return dequantize(weight, dtype)
    with _device_holding(weight) as device:
        source = operand(_CALL, "weight", weight)
        if source.dtype == dtype:
            device.fill(out := device.empty(source.shape, dtype), source)
        else:
            out = device.put(source, dtype)
        floats: Array = device.deliver(out, source)
        return floats


def host_floats(weight: Weight, dtype: np.dtype[Any]) -> Array:
    """A new NumPy array."""
    floats: Array = on_host(to_floats(weight, dtype))
    return floats


def rows_of(weight: Weight, rows: NDArray[np.intp], dtype: np.dtype[Any]) -> Array:
    if isinstance(weight, QuantizedArray):
        return dequantize(weight[rows], dtype)
    if isinstance(weight, np.ndarray):
        floats: Array = CPU.put(weight[rows], dtype)
        return floats
    with _device_holding(weight) as device:
        table = device.put(operand(_CALL, "weight", weight), weight.dtype)
        out = device.empty((*rows.shape, table.shape[1]), dtype)
        if out.size:
            device.take(table, rows.size, dtype)(device.put(rows.ravel(), np.int64), out)
        return device.deliver(out, table)


def beside(old: Weight, new: Weight) -> Weight:
    """New weights from the host, on the device that holds the old ones."""
    with _device_holding(old) as device:
        if isinstance(new, QuantizedArray):
            return new._to(device)
        buffer = device.put(new, new.dtype)
        moved: Array = device.deliver(buffer, buffer)
        return moved


def dense_product(x: Any, weight: Array, dtype: np.dtype[Any], scale: float | None = None) -> Array:
    # One matrix of rows reads the weights once, where a stack would read them for each item.
    with _device_holding(x) as device:
        rows = device.contiguous(operand(_CALL, "x", x), x.dtype)
    rows = rows.reshape((math.prod(x.shape[:-1]), x.shape[-1]))
    product: Array = matmul(rows, weight.T, dtype=dtype, scale=scale)
    return product.reshape(*x.shape[:-1], len(weight))


def rounded_sum(total: Array, addend: Array | None, dtype: np.dtype[Any]) -> Array:
    """Add to `total` in place, then round. As in the kernels, overflow is a quiet infinity."""
    with _device_holding(total) as device:
        sums = operand(_CALL, "the sum", total)
        if addend is not None:
            more = operand(_CALL, "the addend", on_host(addend) if device is CPU else addend)
            device.fill(sums, more, add=True)
        rounded: Array = device.deliver(device.put(sums, native(dtype)), sums)
        return rounded


def _device_holding(array: Weight) -> Any:
    return CPU if gpu_of(array) is None else device_for(_CALL, array)
