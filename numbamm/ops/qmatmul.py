"""Multiplying by quantized weights."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._arrays import native
from .._checks import check_type, flag, real_number
from ..device.choice import CPU, blocks, can_fill, device_for
from ..device.host import thread_count
from ..device.protocol import Device, Matrix, Plan
from .arguments import Array, float_operand, output, real_operand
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
        Keep `x` in floats. Otherwise it is rounded to int8 block by block, but for its outliers,
        which is faster and adds an error of about 1%; a row with NaN or infinity then gives NaN.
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
    # A model repeats its products, and the checks below take longer than a small one does.
    is_plain = out is bias is scale is None and exact is False and type(x) is np.ndarray
    last = q._last_product if is_plain and type(q) is QuantizedArray and not blocks else None
    if last and last[0] == (x.shape, x.strides, x.dtype, thread_count()):  # type: ignore[union-attr]
        return last[1](x)
    check_type("qmatmul", "q", q, QuantizedArray)
    device = device_for("qmatmul", x, out, bias, resident=q)
    if device is not CPU and len(q.shape) == 2:
        gpu: Any = device
        result: NDArray[Any] = gpu.repeated_product(x, q._matrix, out, bias, scale, exact)
        if result is not None:
            return result
    rows = float_operand("qmatmul", "x", x)
    shape = product_shape(rows.shape, q.shape)
    exact = flag("qmatmul", "exact", exact)
    factor = 1.0 if scale is None else real_number("qmatmul", "scale", scale)
    biases = None if bias is None else real_operand("qmatmul", "bias", bias, shape[-1:])
    result = project(device, rows, q._matrix, biases, out, factor, exact)
    if is_plain and device is CPU and rows.size * result.size and rows is CPU.put(x, result.dtype):
        plan = CPU.linear(q._matrix, result.size // shape[-1], result.dtype)
        repeat = functools.partial(_repeat, plan, shape, result.dtype)
        q._last_product = (rows.shape, rows.strides, rows.dtype, thread_count()), repeat
    return result


def product_shape(x: tuple[int, ...], q: tuple[int, ...]) -> tuple[int, ...]:
    if len(q) != 2:
        raise ValueError(f"qmatmul: q must have shape (N, K), got {q}; index it first")
    if x[-1:] != q[1:]:
        raise ValueError(f"qmatmul: x must have shape (..., {q[1]}) for q of shape {q}, got {x}")
    return *x[:-1], q[0]


def project(
    device: Device,
    x: Array,
    matrix: Matrix,
    bias: Array | None,
    out: Any = None,
    scale: float = 1.0,
    exact: bool = False,
) -> NDArray[Any]:
    """`Device.linear` as an eager call, for quantized or float weights that fit x and the bias."""
    (width, columns), dtype = matrix.shape, native(x.dtype)

    def multiply(x: Array, result: Array) -> None:
        offsets = None if bias is None else device.bias(bias, dtype)
        if not columns:
            device.fill(result, np.array(0.0 * scale))
            return None if bias is None else device.fill(result, offsets, add=True)
        rows, has_bias = result.size // width, bias is not None
        plan = device.linear(matrix, rows, dtype, scale=scale, exact=exact, has_bias=has_bias)
        plan(x, offsets, result)

    return run_product("qmatmul", device, multiply, x, bias, (*x.shape[:-1], width), out)


def run_product(
    call: str,
    device: Device,
    multiply: Callable[[Array, Array], None],
    x: Array,
    bias: Array | None,
    shape: tuple[int, ...],
    out: Any,
) -> NDArray[Any]:
    """`multiply(x, result)` on contiguous arrays. The result is `out`, or lies where x does."""
    dtype = native(x.dtype)
    target = None if out is None else output(call, out, shape)
    if target is not None and native(target.dtype) != dtype:
        raise TypeError(f"{call}: out must have x's dtype, {dtype}, got {target.dtype}")
    with device:
        x, result = device.contiguous(x, dtype), target
        if target is None or not (_is_plain(target) and can_fill(target, x, bias)):
            result = device.empty(shape, dtype, beside=x)
        if 0 not in shape:
            multiply(x, result)
        if target is None:
            out = device.deliver(result, x)
        elif result is not target:
            device.fill(target, result)
    return out  # type: ignore[no-any-return]


def _is_plain(out: Array) -> bool:
    is_contiguous = out.flags.c_contiguous if isinstance(out, np.ndarray) else out.is_contiguous
    return bool(is_contiguous and out.dtype.isnative)


def _repeat(plan: Plan, shape: tuple[int, ...], dtype: np.dtype[Any], x: Array) -> NDArray[Any]:
    plan(x, None, out := np.empty(shape, dtype))
    return out
