"""Multiplying by quantized weights."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..cpu.qmatmul.exact import multiply_exact
from ..cpu.qmatmul.rounded import RoundedProduct
from ..formats.panels import PANEL_ROWS
from .arguments import as_float_array, as_real_array, check_out, native, real_number
from .array import QuantizedArray


def qmatmul(
    x: ArrayLike,
    q: QuantizedArray,
    /,
    out: NDArray[Any] | None = None,
    *,
    bias: ArrayLike | None = None,
    scale: float | None = None,
    exact: bool = False,
) -> NDArray[Any]:
    """`scale * (x @ w.T) + bias`, where `w` is the matrix that `q` stands for.

    A row's result has the same bits at any batch size and thread count.

    Parameters
    ----------
    x : array of shape (..., K)
        float16, bfloat16, float32 or float64.
    q : QuantizedArray of shape (N, K)
    out : ndarray of shape (..., N), optional
        Where to put the result. It has `x`'s dtype and any strides, and may overlap the inputs.
    bias : array of shape (N,), optional
    scale : float, optional
        Both are applied before the result is rounded to its dtype.
    exact : bool
        Keep `x` in floats. Otherwise it is rounded to int8 block by block, as ggml does, which
        is faster and adds an error of about 0.6%; a row with a NaN or an infinity then gives NaN.
        fp8 is always exact, as are the rare variants whose scales change within 32 weights.

    Returns
    -------
    ndarray of shape (..., N), with `x`'s dtype

    Examples
    --------
    >>> import numpy as np, numbamm as nmm
    >>> q = nmm.quantize(np.ones((2, 64)), "q4_0")
    >>> nmm.qmatmul(np.ones(64, np.float32), q, bias=[0.0, 1.0], scale=0.5)
    array([32., 33.], dtype=float32)
    """
    if not isinstance(q, QuantizedArray):
        raise TypeError(f"qmatmul: q must be a QuantizedArray, got {type(q).__name__}")
    # A model repeats its products, and the checks below take longer than a small one does.
    plain = out is bias is scale is None and exact is False and type(x) is np.ndarray
    if plain and (last := q._last_product) and last[0] == (x.shape, x.strides, x.dtype):
        return last[1](x)
    x = as_float_array("qmatmul", "x", x)
    if len(q._shape) != 2:
        raise ValueError(f"qmatmul: q must have shape (N, K), got {q.shape}; index it first")
    width, columns = q._shape
    if not x.ndim or x.shape[-1] != columns:
        raise ValueError(
            f"qmatmul: x must have shape (..., {columns}) for q of shape {q.shape}, got {x.shape}"
        )
    if exact is not False and not isinstance(exact, bool | np.bool_):
        raise TypeError(f"qmatmul: exact must be True or False, got {type(exact).__name__}")
    factor = 1.0 if scale is None else real_number("qmatmul", "scale", scale)
    padded_bias = None if bias is None else _pad_bias(bias, width, q._first_row % PANEL_ROWS)
    shape, dtype = (*x.shape[:-1], width), native(x.dtype)
    if out is not None:
        check_out("qmatmul", out, shape)
        if native(out.dtype) != dtype:
            raise TypeError(f"qmatmul: out must have x's dtype, {dtype}, got {out.dtype}")

    x = np.ascontiguousarray(x, dtype)
    if q._storage.order is not None:
        x = x.take(q._storage.order, axis=-1, mode="wrap")  # the mode that checks least
    result = out if out is not None and _can_fill(out, x) else np.empty(shape, dtype)
    if not columns:
        result[...] = 0.0 * factor + (0.0 if bias is None else np.asarray(bias))
    elif result.size:
        weights = q._panel_rows()
        if exact or weights.layout.needs_floats:
            multiply_exact(x, weights, padded_bias, factor, result)
        else:
            product = RoundedProduct(weights, dtype, x.shape, factor)
            product.fill(x, padded_bias, result)
            if plain and q._storage.order is None:
                q._last_product = (x.shape, x.strides, dtype), product
    if out is None or out is result:
        return result
    out[...] = result
    return out


def _can_fill(out: NDArray[Any], x: NDArray[Any]) -> bool:
    return out.flags.c_contiguous and out.dtype.isnative and not np.may_share_memory(out, x)


def _pad_bias(bias: ArrayLike, width: int, skipped: int) -> NDArray[np.float64]:
    """The bias in float64, lined up with the panels so that kernels read it a vector at a time."""
    values = as_real_array("qmatmul", "bias", bias)
    if values.shape != (width,):
        raise ValueError(f"qmatmul: bias must have shape ({width},), got {values.shape}")
    padded = np.zeros(skipped + width + PANEL_ROWS)
    padded[skipped : skipped + width] = values
    return padded
