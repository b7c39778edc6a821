"""Checks that the operations share. A message names the call, what it got and what is allowed."""

import numbers
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ..gpu.device import is_device_array
from .dlpack import from_dlpack

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT_DTYPES = frozenset(map(np.dtype, (np.float16, BFLOAT16, np.float32, np.float64)))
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


def as_float_array(call: str, name: str, value: Any) -> NDArray[Any]:
    """An array of one of the four float dtypes, in either byte order."""
    array = as_array(call, name, value)
    if array.dtype not in FLOAT_DTYPES and native(array.dtype) not in FLOAT_DTYPES:
        raise TypeError(f"{call}: {name} must be {_FLOAT_NAMES}, got {array.dtype}")
    return array


def as_real_array(call: str, name: str, value: Any) -> NDArray[Any]:
    array = as_array(call, name, value)
    if array.dtype.kind not in "fiu" and array.dtype != BFLOAT16:
        raise TypeError(f"{call}: {name} must hold real numbers, got {array.dtype}")
    return array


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


def check_out(call: str, out: Any, shape: tuple[int, ...]) -> None:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"{call}: out must be a NumPy array, got {type(out).__name__}")
    if type(out) is not np.ndarray and isinstance(out, np.ma.MaskedArray):
        raise TypeError(f"{call}: out is a masked array, whose mask would hide the result")
    if out.shape != shape:
        raise ValueError(f"{call}: out must have shape {shape}, got {out.shape}")
    if not out.flags.writeable:
        raise ValueError(f"{call}: out is read-only")
