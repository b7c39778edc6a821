"""The row-wise pieces of a decoder."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..cpu.transformer import rows
from ..ops.arguments import integer, native, real_number
from ..ops.operands import find_context, float_operand, real_operand
from ..ops.placement import Array
from ..ops.rotation import rotation
from . import on_gpu

_LAST_POSITION = 1 << 53
_FLOAT32 = np.dtype(np.float32)
_NO_TURNS = np.empty((0, 2, 0), _FLOAT32)
_one_rotation = functools.lru_cache(8)(rotation)  # every layer asks for the same one


def rms_norm(x: ArrayLike, weight: ArrayLike, eps: float = 1e-5) -> NDArray[Any]:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, along the last axis.

    Parameters
    ----------
    x : array of shape (..., D)
        float32, float16 or bfloat16.
    weight : array of shape (D,)
    eps : float

    Returns
    -------
    ndarray with `x`'s shape and dtype

    Examples
    --------
    >>> import numpy as np, numbamm as nmm
    >>> nmm.nn.rms_norm(np.float32([3, -3]), [1, 2], eps=0)
    array([ 1., -2.], dtype=float32)
    """
    values = as_rows("rms_norm", "x", x, "D")
    gains = real_operand("rms_norm", "weight", weight)
    if gains.shape != values.shape[-1:]:
        raise ValueError(f"rms_norm: weight must have shape {values.shape[-1:]}, got {gains.shape}")
    eps = real_number("rms_norm", "eps", eps)
    if not 0 <= eps < math.inf:
        raise ValueError(f"rms_norm: eps must be finite and not negative, got {eps}")
    if context := find_context("rms_norm", x, weight):
        return on_gpu.rms_norm(context, values, gains, eps)
    out = np.empty(values.shape, _FLOAT32)
    if out.size:
        rows.normalise(widened(values), widened(gains), None, eps, out)
    return narrowed(out, values.dtype)


def swiglu(x: ArrayLike) -> NDArray[Any]:
    """`silu(a) * b`, where `a` and `b` are the halves of the last axis.

    Parameters
    ----------
    x : array of shape (..., 2 * D)
        float32, float16 or bfloat16.

    Returns
    -------
    ndarray of shape (..., D), with `x`'s dtype

    Examples
    --------
    >>> import numpy as np, numbamm as nmm
    >>> nmm.nn.swiglu(np.float32([0, 20, 5, 3]))
    array([ 0., 60.], dtype=float32)
    """
    values = as_rows("swiglu", "x", x, "2 * D")
    if values.shape[-1] % 2:
        raise ValueError(f"swiglu: x's last axis must be even, got shape {values.shape}")
    if context := find_context("swiglu", x):
        return on_gpu.swiglu(context, values)
    out = np.empty((*values.shape[:-1], values.shape[-1] // 2), _FLOAT32)
    if out.size:
        rows.gate(widened(values), out)
    return narrowed(out, values.dtype)


def rope(
    x: ArrayLike, offset: int = 0, *, base: float = 10000.0, interleaved: bool = False
) -> NDArray[Any]:
    """Rotary position embedding: pair `i` of a head turns by `position * base ** (-2 * i / D)`.

    Parameters
    ----------
    x : array of shape (..., tokens, heads, D)
        float32, float16 or bfloat16. D is even.
    offset : int
        The position of the first token.
    base : float
        Also called theta, or the maximum period.
    interleaved : bool
        Pair elements (2i, 2i + 1), as Moshi and GGUF's Llamas do, instead of (i, i + D / 2), as
        transformers does.

    Returns
    -------
    ndarray with `x`'s shape and dtype

    Examples
    --------
    >>> import numpy as np, numbamm as nmm
    >>> nmm.nn.rope(np.float32([[[1, 0]]]), offset=1).round(4)
    array([[[0.5403, 0.8415]]], dtype=float32)
    """
    values = as_rows("rope", "x", x, "tokens", "heads", "D")
    tokens, heads, size = values.shape[-3:]
    if size % 2:
        raise ValueError(f"rope: x's last axis must be even, got shape {values.shape}")
    offset = offset if type(offset) is int else integer("rope", "offset", offset)
    if abs(offset) > _LAST_POSITION:
        raise ValueError(f"rope: offset must be within 2**53 of 0, got {offset}")
    base = real_number("rope", "base", base)
    if not 1 <= base < math.inf:
        raise ValueError(f"rope: base must be finite and at least 1, got {base}")
    if not isinstance(interleaved, (bool, np.bool_)):
        raise TypeError(
            f"rope: interleaved must be True or False, got {type(interleaved).__name__}"
        )
    make, interleaved = _one_rotation if tokens * size <= 1 << 16 else rotation, bool(interleaved)
    table = make(offset, tokens, size, base, interleaved) if values.size else _NO_TURNS
    if context := find_context("rope", x):
        return on_gpu.rope(context, values, table, interleaved)
    out = np.empty(values.shape, _FLOAT32)
    if out.size:
        rows.rotate(widened(values), heads * size, heads, table, interleaved, out)
    return narrowed(out, values.dtype)


def as_rows(call: str, name: str, x: ArrayLike, *axes: str) -> Array:
    """An array, where it lies, that ends in these axes and fits float32."""
    if type(x) is np.ndarray and x.dtype is _FLOAT32 and x.ndim >= len(axes):
        return x
    array = float_operand(call, name, x)
    if array.dtype.itemsize == 8:
        raise TypeError(
            f"{call}: {name} must be float32, float16 or bfloat16, got float64, whose digits would"
            " be lost; convert it first"
        )
    if array.ndim < len(axes):
        shape = ", ".join(axes)
        raise ValueError(f"{call}: {name} must have shape (..., {shape}), got {array.shape}")
    return array


def widened(array: Any) -> rows.Rows:
    return np.ascontiguousarray(array, _FLOAT32)


def narrowed(result: rows.Rows, dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.itemsize == 4:
        return result
    with np.errstate(all="ignore"):  # as in the kernels, overflow is a quiet infinity
        return result.astype(native(dtype))
