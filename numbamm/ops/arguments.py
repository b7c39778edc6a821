"""Checks that the operations share. A message names the call, what it got and what is allowed."""

import math
import numbers
from collections.abc import Iterable
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..device.choice import as_buffer, is_device_array
from .dlpack import from_dlpack

Array: TypeAlias = Any  # a NumPy array, or a buffer on a GPU

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT_DTYPES = frozenset(map(np.dtype, (np.float16, BFLOAT16, np.float32, np.float64)))
GPU_DTYPES = FLOAT_DTYPES | {*map(np.dtype, "?bBhHiIqQ")}
_FLOAT_NAMES = "float16, bfloat16, float32 or float64"


def as_array(call: str, name: str, value: Any) -> NDArray[Any]:
    """`value` as a plain ndarray, without a copy if it has memory to share."""
    if type(value) is np.ndarray:
        return value
    if getattr(value, "_is_quantized", False):
        raise TypeError(f"{call}: {name} must be a dense array; dequantize it first")
    if isinstance(value, np.ma.MaskedArray):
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


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def float_dtype(call: str, dtype: Any) -> np.dtype[Any]:
    try:
        chosen: np.dtype[Any] | None = None if dtype is None else np.dtype(dtype)
    except TypeError:
        chosen = None
    if chosen not in FLOAT_DTYPES:
        raise TypeError(f"{call}: dtype must be {_FLOAT_NAMES}, got {dtype!r}")
    return chosen


def real_number(call: str, name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, bool) or not isinstance(value, numbers.Real | BFLOAT16.type):
        raise TypeError(f"{call}: {name} must be a real number, got {type(value).__name__}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{call}: {name} is too large for a float64") from None


def integer(call: str, name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{call}: {name} must be an integer, got {type(value).__name__}")
    return int(value)


def integer_within(call: str, name: str, value: Any, least: int, most: float = math.inf) -> int:
    number = value if type(value) is int else integer(call, name, value)
    if not least <= number <= most:
        allowed = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{call}: {name} must be {allowed}, got {number}")
    return number


def number_within(call: str, name: str, value: Any, least: float, most: float = math.inf) -> float:
    """It is finite."""
    number = real_number(call, name, value)
    if not least <= number <= most or number == math.inf:
        allowed = "finite and at least {:g}" if most == math.inf else "from {:g} to {:g}"
        raise ValueError(f"{call}: {name} must be {allowed.format(least, most)}, got {number}")
    return number


def flag(call: str, name: str, value: Any) -> bool:
    if type(value) is not bool and type(value) is not np.bool_:
        raise TypeError(f"{call}: {name} must be True or False, got {type(value).__name__}")
    return bool(value)


def as_columns(call: str, given: dict[str, Any]) -> list[list[Any]]:
    """Arguments by name, which each have an item for each member of a batch, as lists."""
    for name, value in given.items():
        if not isinstance(value, Iterable):
            raise TypeError(f"{call}: {name} must be a sequence, got {type(value).__name__}")
    columns = [list(value) for value in given.values()]
    if len({*map(len, columns)}) > 1:
        raise ValueError(
            f"{call}: {', '.join(given)} must be equally long, got {[*map(len, columns)]}"
        )
    return columns


def check_type(call: str, name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{call}: {name} must be a {kind.__name__}, got {type(value).__name__}")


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
