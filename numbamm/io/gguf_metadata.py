"""Python and NumPy values as GGUF's typed metadata."""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .gguf_header import ARRAY, NUMBER_TYPES, STRING

_TYPE_IDS = {dtype.name: kind for kind, dtype in NUMBER_TYPES.items()}


def encode_string(text: str | bytes) -> bytes:
    data = text.encode("utf-8", "surrogateescape") if isinstance(text, str) else text
    return struct.pack("<Q", len(data)) + data


def encode_value(value: Any) -> bytes:
    """A value, after the id of its type."""
    if isinstance(value, str | bytes):
        return struct.pack("<I", STRING) + encode_string(value)
    if _is_array(value):
        return struct.pack("<I", ARRAY) + _array(value)
    # llama.cpp insists on uint32 for single counts, and on int32 for its lists of them.
    number = value if isinstance(value, np.ndarray) else _numbers([value], np.uint32)
    kind, data = _typed(number)
    return struct.pack("<I", kind) + data


def _is_array(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _array(items: Any) -> bytes:
    if isinstance(items, np.ndarray) and items.ndim == 1 and items.dtype.kind not in "OSTU":
        kind, data = _typed(items)
    elif all(isinstance(item, str | bytes) for item in items):
        kind, data = STRING, b"".join(map(encode_string, items))
    elif any(map(_is_array, items)):
        raise ValueError("ggml opens no file with nested arrays; flatten it, or make it a tensor")
    else:
        kind, data = _typed(_numbers(items, np.int32))
    return struct.pack("<IQ", kind, len(items)) + data


def _numbers(items: Any, usual_integer: type[np.integer[Any]]) -> NDArray[Any]:
    types = set(map(type, items))
    if types == {bool} or (len(types) == 1 and isinstance(items[0], np.generic)):
        return np.array(list(items))
    if types == {int}:
        low, high = min(items), max(items)
        for dtype in usual_integer, np.int32, np.int64, np.uint64:
            if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
                return np.array(items, dtype)
        raise ValueError("integers must fit int64 or uint64")
    if types <= {int, float}:
        try:
            with np.errstate(over="raise", under="raise"):
                return np.array(items, np.float64).astype(np.float32)
        except ArithmeticError:
            raise ValueError("a float is beyond float32's range; pass np.float64") from None
    raise TypeError(
        "a value must be a string, a bool, a number, or a list or array of one of those,"
        f" got {' and '.join(sorted(kind.__name__ for kind in types))}"
    )


def _typed(numbers: NDArray[Any]) -> tuple[int, bytes]:
    kind = _TYPE_IDS.get(numbers.dtype.name)
    if kind is None:
        raise TypeError(f"GGUF's numbers are {', '.join(_TYPE_IDS)}, got {numbers.dtype}")
    return kind, numbers.astype(NUMBER_TYPES[kind]).tobytes()
