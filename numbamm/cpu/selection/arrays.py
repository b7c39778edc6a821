"""Reading a tuple of ndarrays as C does. Asking Python takes longer than a small tensor's work."""

import functools
from typing import Any

import numpy as np
from numba import njit

from ..kernel import Task, kernel
from ..plan import Plan
from ..simd import Bytes, Int64s, Pointer, Value, pointer_at, tile
from ..simd.system import item_fields

# The words of NumPy's `PyArrayObject` after the object's header. They are part of its ABI.
_DATA, _NDIM, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(7)
_C_CONTIGUOUS = 1
_SWAPPED = ord(np.dtype(np.int16).newbyteorder().byteorder)
_MOST_WORDS = 2 + 64  # in one array's description


def describe(objects: tuple[Any, ...]) -> bytes | None:
    """Bytes that differ if any dtype or shape does.

    It is None unless every object is a C-contiguous `np.ndarray` in native byte order.
    """
    words = np.empty(3 + _MOST_WORDS * len(objects), np.int64)
    words[:3] = id(objects), len(objects), id(np.ndarray)
    _description_plan()(words)
    return words[3 : words[0]].tobytes() if words[0] else None


@tile
def data_address(objects: Value, place: Value) -> Value:
    """`PyArray_DATA(PyTuple_GET_ITEM(objects, place))`, for a tuple's id."""
    address: Value = item_fields(objects, place)[_DATA]
    return address


@tile
def _type_of(objects: Value, place: Value) -> Value:
    kind: Value = item_fields(objects, place)[-1]
    return kind


@tile
def _header(objects: Value, place: Value) -> tuple[Value, Value, Value, Pointer]:
    """Whether an array is contiguous and native, its dtype's number, its ndim and its shape."""
    fields = item_fields(objects, place)
    # A `PyArray_Descr` has a pointer; a byte each of kind, char, byte order and flags; its number.
    dtype = pointer_at(fields[_DTYPE] + object.__basicsize__ + 8, np.uint8)
    flags, ndim = ((fields + word).cast(np.int32)[0].to(np.int64) for word in (_FLAGS, _NDIM))
    is_plain = (flags & _C_CONTIGUOUS != 0) & (dtype[2] != _SWAPPED)
    return is_plain, dtype.cast(np.int32)[1].to(np.int64), ndim, pointer_at(fields[_SHAPE], np.intp)


@functools.cache
def _description_plan() -> Plan:
    return _describe().plan(1)


@kernel
def _describe() -> Task:
    """`words` starts with a tuple's id, its length and the id of `np.ndarray`.

    Each array's dtype, ndim and shape are appended. The first word becomes their end, or 0.
    """

    @njit
    def task(_index: int, _scratch: Bytes, words: Int64s) -> None:
        objects, end = words[0], 3
        words[0] = 0
        for place in range(words[1]):
            if _type_of(objects, place) != words[2]:
                return
            is_plain, dtype, ndim, shape = _header(objects, place)
            if not is_plain:
                return
            words[end], words[end + 1] = dtype, ndim
            for axis in range(ndim):
                words[end + 2 + axis] = shape[axis]
            end += 2 + ndim
        words[0] = end

    return task
