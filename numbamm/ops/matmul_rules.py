"""NumPy's rules for the shape and the dtype of a matrix product, on any device."""

from typing import Any, TypeAlias

import numpy as np

from .._arrays import BFLOAT16, Strided, native

_DType: TypeAlias = np.dtype[Any]

# By type, since ml_dtypes' small floats borrow the kinds and the characters of NumPy's own.
_ELEMENT_TYPES = {BFLOAT16.type, *(np.dtype(char).type for char in "?bBhHiIlLqQefdgFDGO")}


def batch_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    if not (a and b):
        raise ValueError(f"matmul: a and b need at least one axis, got shapes {a} and {b}")
    if a[-1] != (depth := b[-2:][0]):
        raise ValueError(
            f"matmul: shapes {a} and {b} don't match: a's rows have {a[-1]} elements "
            f"and b's columns {depth}"
        )
    if len(b) <= 2 or a[:-2] == b[:-2]:
        return a[:-2]
    axes = max(len(a), len(b)) - 2
    pairs = list(zip(*((1,) * (axes - len(s[:-2])) + s[:-2] for s in (a, b)), strict=True))
    if any(x != y and 1 not in (x, y) for x, y in pairs):
        raise ValueError(f"matmul: the leading axes of shapes {a} and {b} don't broadcast")
    return tuple(y if x == 1 else x for x, y in pairs)


def product_dtype(a: _DType, b: _DType, asked: _DType | None) -> _DType:
    a, b = native(a), native(b)
    for name, dtype in ("a", a), ("b", b), ("dtype", asked):
        if dtype is not None and dtype.type not in _ELEMENT_TYPES:
            raise TypeError(
                f"matmul: {name} must be bool, integer, float, bfloat16 or complex, got {dtype}"
            )
    if asked is not None:
        check_cast("a", a, asked)
        check_cast("b", b, asked)
        return asked
    if BFLOAT16 in (a, b):
        other = b if a == BFLOAT16 else a
        fits = other == BFLOAT16 or other.itemsize == 1
        return BFLOAT16 if fits else np.promote_types(other, np.float32)
    return np.promote_types(a, b)


def check_cast(name: str, source: _DType, target: _DType) -> None:
    """NumPy's `same_kind` rule, with bfloat16 as one more float."""
    old, new = (np.float32 if native(dtype) == BFLOAT16 else dtype for dtype in (source, target))
    if not np.can_cast(old, new, casting="same_kind"):
        raise TypeError(
            f"matmul: can't cast {name} from {source} to {target}; "
            "only casts within a kind, or to a wider kind, are made"
        )


def may_overlap_itself(layout: Strided) -> bool:
    dtype, shape, strides = layout
    extent = dtype.itemsize
    for stride, length in sorted(zip(map(abs, strides), shape, strict=True)):
        if length > 1 and stride < extent:
            return True
        extent += stride * (length - 1)
    return False
