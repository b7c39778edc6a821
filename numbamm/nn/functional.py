"""The row-wise pieces of a decoder."""

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._arrays import FLOAT32, native
from .._checks import flag, integer_within, number_within
from ..device.choice import device_for
from ..device.protocol import Buffer, Device
from ..ops.arguments import Array, float_operand, real_operand
from .rotation import Rope

_LAST_POSITION = 1 << 53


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
    gains = real_operand("rms_norm", "weight", weight, values.shape[-1:])
    eps = number_within("rms_norm", "eps", eps, 0)
    with device_for("rms_norm", x, weight) as device:
        out = device.empty(values.shape, FLOAT32)
        if out.size:
            plan = device.norm(out.size // gains.size, gains.size, eps)
            plan(device.put(values, FLOAT32), device.put(gains, FLOAT32), None, out)
        return result_like(device, out, values)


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
    shape = values.shape
    if shape[-1] % 2:
        raise ValueError(f"swiglu: x's last axis must be even, got shape {shape}")
    width = shape[-1] // 2
    with device_for("swiglu", x) as device:
        out = device.empty((*shape[:-1], width), FLOAT32)
        if size := out.size:
            both = device.put(values, FLOAT32)
            device.gate(size // width, width, 2 * width, "silu")(both, both[..., width:], out)
        return result_like(device, out, values)


def rope(
    x: ArrayLike, offset: int = 0, *, base: float = 10000.0, interleaved: bool = False
) -> NDArray[Any]:
    """Rotary position embedding: pair `i` of a head rotates by `position * base ** (-2 * i / D)`.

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
    offset = integer_within("rope", "offset", offset, -_LAST_POSITION, _LAST_POSITION)
    base = number_within("rope", "base", base, 1)
    interleaved = flag("rope", "interleaved", interleaved)
    with device_for("rope", x) as device:
        out = device.empty(values.shape, FLOAT32)
        if out.size:
            make = _recent_rotation if tokens * size <= 1 << 16 else _rotation
            table = device.put(make(offset, tokens, size, base, interleaved), FLOAT32)
            plan = device.rotate(out.size // (heads * size), tokens, heads, size, interleaved)
            plan(device.put(values, FLOAT32), table, out)
        return result_like(device, out, values)


def _rotation(first: int, tokens: int, size: int, base: float, interleaved: bool) -> NDArray[Any]:
    return Rope.of_base(size, base, interleaved).rotation(np.arange(first, first + tokens))


_recent_rotation = functools.lru_cache(8)(_rotation)  # every layer asks for the same one


def as_rows(call: str, name: str, x: ArrayLike, *axes: str) -> Array:
    """An array, where it lies, that ends in these axes and fits float32."""
    if type(x) is np.ndarray and x.dtype is FLOAT32 and x.ndim >= len(axes):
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


def result_like(device: Device, result: Buffer, x: Array) -> NDArray[Any]:
    """A float32 result in x's dtype, where x lies."""
    if x.dtype.itemsize != 4:
        result = device.put(result, native(x.dtype))
    delivered: NDArray[Any] = device.deliver(result, x)
    return delivered
