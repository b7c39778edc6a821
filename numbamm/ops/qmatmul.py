"""Multiplying by quantized weights."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..cpu.pool import thread_count
from ..cpu.qmatmul import Product, plan_product
from . import gpu_quantized
from .arguments import native, real_number
from .array import QuantizedArray
from .operands import find_context, float_operand, real_operand
from .placement import Array, output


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

    On the CPU, a row's result has the same bits at any batch size and thread count.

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
        On a GPU, more than four rows are scaled and rounded to float16 instead, in any format.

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
    context = find_context("qmatmul", x, out, bias, resident=q)
    rows = float_operand("qmatmul", "x", x)
    if len(q._shape) != 2:
        raise ValueError(f"qmatmul: q must have shape (N, K), got {q.shape}; index it first")
    width, columns = q._shape
    if not rows.ndim or rows.shape[-1] != columns:
        raise ValueError(
            f"qmatmul: x must have shape (..., {columns}) for q of shape {q.shape},"
            f" got {rows.shape}"
        )
    if exact is not False and not isinstance(exact, bool | np.bool_):
        raise TypeError(f"qmatmul: exact must be True or False, got {type(exact).__name__}")
    factor = 1.0 if scale is None else real_number("qmatmul", "scale", scale)
    biases = None if bias is None else real_operand("qmatmul", "bias", bias)
    if biases is not None and biases.shape != (width,):
        raise ValueError(f"qmatmul: bias must have shape ({width},), got {biases.shape}")
    shape, dtype = (*rows.shape[:-1], width), native(rows.dtype)
    room = None if out is None else checked_out("qmatmul", out, shape, dtype)
    if context:
        made = gpu_quantized.qmatmul(context, rows, q, room, biases, factor, exact)
        delivered: NDArray[Any] = gpu_quantized.hand_over(context, made, rows, room)
        return delivered if out is None else out

    x = np.ascontiguousarray(rows, dtype)
    result = out if out is not None and _can_fill(out, x) else np.empty(shape, dtype)
    if not columns:
        result[...] = 0.0 * factor + (0.0 if bias is None else np.asarray(bias))
    elif result.size:
        layout, panels, skipped, _, _ = q._panel_rows()
        sizes = x.size // columns, skipped, width, columns
        product = Product(layout, dtype, *sizes, factor, False, thread_count())
        order = q._storage.order
        plan = plan_product(product, bool(exact), order is not None).given(panels, order)
        plan(x, None if biases is None else np.array(biases, np.float64), result)
    if out is None or out is result:
        return result
    out[...] = result
    return out


def checked_out(call: str, out: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    room = output(call, out, shape)
    if native(room.dtype) != dtype:
        raise TypeError(f"{call}: out must have x's dtype, {dtype}, got {room.dtype}")
    return room


def _can_fill(out: NDArray[Any], x: NDArray[Any]) -> bool:
    return out.flags.c_contiguous and out.dtype.isnative and not np.may_share_memory(out, x)
