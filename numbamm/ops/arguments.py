"""Checks of arrays and dtypes. A message names the call, what it got and what is allowed."""

import math
from collections.abc import Container
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._arrays import BFLOAT16, FLOAT_DTYPES, native
from ..device.choice import as_buffer, is_device_array
from .dlpack import from_dlpack

Array: TypeAlias = Any  # a NumPy array, or a buffer on a GPU

_FLOAT_NAMES = "float16, bfloat16, float32 or float64"


def as_array(call: str, name: str, value: Any) -> NDArray[Any]:
    """`value` as a plain ndarray, without a copy if it has memory to share."""
    if type(value) is np.ndarray:
        return value
    if getattr(value, "_is_quantized", False):
        raise TypeError(f"{call}: {name} must be a dense array; dequantize it first")
    if isinstance(value, np.ndarray) and isinstance(value, np.ma.MaskedArray):  # np.ma loads slowly
        raise TypeError(
            f"{call}: {name} is a masked array, whose mask would be lost; fill it first"
        )
    if is_device_array(value):
        raise TypeError(f"{call}: {name} must be a host array, got one on the GPU; call its get()")
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return from_dlpack(call, name, value)
    try:
        return np.asarray(value)
    except (TypeError, RuntimeError) as error:
        # torch offers bfloat16 only through DLPack. Any other refusal stands: its export of a
        # lazily negated view, for one, drops the sign.
        if (
            hasattr(value, "__dlpack__")
            and (array := from_dlpack(call, name, value)).dtype == BFLOAT16
        ):
            return array
        raise TypeError(f"{call}: {name} can't be read as an array: {error}") from error
    except ValueError as error:
        raise ValueError(f"{call}: {name} is not an array: {error}") from None


def operand(call: str, name: str, value: Any) -> Array:
    """An array where it lies: `as_array`, or else a buffer on a GPU."""
    if type(value) is np.ndarray:
        return value
    if (buffer := as_buffer(value)) is None:
        return as_array(call, name, value)
    if math.gcd(buffer.address, *buffer.strides) % buffer.dtype.itemsize:
        raise ValueError(f"{call}: {name} is not aligned to its {buffer.dtype} elements; copy it")
    return buffer


def float_operand(call: str, name: str, value: Any) -> Array:
    """An operand of one of the four float dtypes, in either byte order."""
    array = operand(call, name, value)
    if array.dtype not in FLOAT_DTYPES and native(array.dtype) not in FLOAT_DTYPES:
        raise TypeError(f"{call}: {name} must be {_FLOAT_NAMES}, got {array.dtype}")
    return array


def real_operand(call: str, name: str, value: Any, shape: tuple[int, ...] | None = None) -> Array:
    array = operand(call, name, value)
    if array.dtype.kind not in "fiu" and array.dtype != BFLOAT16:
        raise TypeError(f"{call}: {name} must hold real numbers, got {array.dtype}")
    if shape is not None and array.shape != shape:
        raise ValueError(f"{call}: {name} must have shape {shape}, got {array.shape}")
    return array


def as_float_array(call: str, name: str, value: Any) -> NDArray[Any]:
    array: NDArray[Any] = float_operand(call, name, as_array(call, name, value))
    return array


def as_real_array(call: str, name: str, value: Any) -> NDArray[Any]:
    array: NDArray[Any] = real_operand(call, name, as_array(call, name, value))
    return array


def as_indices(call: str, name: str, value: ArrayLike, count: int) -> NDArray[np.intp]:
    """Integers below `count`. A negative one usually marks padding, so it must not wrap around."""
    indices = as_array(call, name, value)
    if indices.size:  # an empty list has no dtype of its own
        if indices.dtype.kind not in "iu":
            raise TypeError(f"{call}: {name} must hold integers, got {indices.dtype}")
        outside = (indices < 0) | (indices >= count)
        if np.count_nonzero(outside):
            place = np.unravel_index(outside.argmax(), indices.shape)
            where = f"[{', '.join(map(str, place))}]" if place else ""
            raise ValueError(
                f"{call}: {name}{where} is {indices[place]}, but must be at least 0"
                f" and less than {count}"
            )
    return indices.astype(np.intp, copy=False)


def as_dtype(
    call: str,
    name: str,
    value: Any,
    allowed: Container[np.dtype[Any]] | None = None,
    what: str = "a NumPy dtype",
) -> np.dtype[Any]:
    """`what` describes those `allowed`. None is refused, though NumPy takes it for float64."""
    try:
        dtype: np.dtype[Any] = np.dtype(value)
        if value is not None and (allowed is None or dtype in allowed):
            return dtype
    except (TypeError, ValueError):
        pass
    raise TypeError(f"{call}: {name} must be {what}, got {value!r}")


def float_dtype(call: str, dtype: Any) -> np.dtype[Any]:
    return as_dtype(call, "dtype", dtype, FLOAT_DTYPES, _FLOAT_NAMES)


def output(call: str, out: Any, shape: tuple[int, ...] | None = None) -> Array:
    """An operand that can be written to."""
    if isinstance(out, np.ndarray):
        if type(out) is not np.ndarray and isinstance(out, np.ma.MaskedArray):
            raise TypeError(f"{call}: out is a masked array, whose mask would hide the result")
        if not out.flags.writeable:
            raise ValueError(f"{call}: out is read-only")
    elif as_buffer(out) is None:
        raise TypeError(f"{call}: out must be a NumPy array, got {type(out).__name__}")
    if shape is not None and out.shape != shape:
        raise ValueError(f"{call}: out must have shape {shape}, got {out.shape}")
    return operand(call, "out", out)
