"""Multiplying each token by the quantized experts that it was routed to."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..gpu.context import Context
from ..gpu.quantized.product import Routing
from . import gpu_quantized
from .arguments import native, real_number
from .array import QuantizedArray
from .operands import find_context, float_operand, on_host, real_operand
from .placement import Array
from .qmatmul import checked_out, qmatmul
from .routing import Routes, check_routes

_CALL = "gather_qmatmul"


def gather_qmatmul(
    x: ArrayLike,
    q: QuantizedArray,
    indices: ArrayLike,
    out: NDArray[Any] | None = None,
    *,
    bias: ArrayLike | None = None,
    scale: float | None = None,
    exact: bool = False,
) -> NDArray[Any]:
    """`result[t, s] = qmatmul(x[t], q[indices[t, s]])`, for a mixture of experts.

    On the CPU that holds bit for bit. Tokens are grouped by expert, so each expert in use is
    multiplied once, where it lies. Weighting the slots and adding them up is left to the caller.

    Parameters
    ----------
    x : float array of shape (T, K), (T, 1, K) or (T, S, K)
        A row for each token, or for each of its slots.
    q : QuantizedArray of shape (E, N, K)
    indices : integer array of shape (T, S)
        The expert for each slot, from 0 to E - 1. T may stand for any number of axes, or none.
    out : ndarray of shape (T, S, N), optional
        Where to put the result. It has `x`'s dtype and any strides, and may overlap the inputs.
    bias : array of shape (E, N), optional
    scale : float, optional
    exact : bool
        As in `qmatmul`.

    Returns
    -------
    ndarray of shape (T, S, N), with `x`'s dtype

    Raises
    ------
    ValueError
        If an index is negative or too large.

    Examples
    --------
    >>> import numpy as np, numbamm as nmm
    >>> q = nmm.quantize(np.full((3, 1, 32), [[[1.0]], [[2.0]], [[4.0]]]), "q4_0")
    >>> nmm.gather_qmatmul(np.ones((2, 32), np.float32), q, [[0, 2], [1, 0]])[..., 0]
    array([[ 32., 128.],
           [ 64.,  32.]], dtype=float32)
    """
    if not isinstance(q, QuantizedArray):
        raise TypeError(f"{_CALL}: q must be a QuantizedArray, got {type(q).__name__}")
    if q.ndim != 3:
        raise ValueError(f"{_CALL}: q must have shape (E, N, K), got {q.shape}")
    if not isinstance(exact, bool | np.bool_):
        raise TypeError(f"{_CALL}: exact must be True or False, got {type(exact).__name__}")
    factor = 1.0 if scale is None else real_number(_CALL, "scale", scale)
    biases: Any = None if bias is None else real_operand(_CALL, "bias", bias)
    if biases is not None and biases.shape != q.shape[:2]:
        raise ValueError(f"{_CALL}: bias must have shape {q.shape[:2]}, got {biases.shape}")
    if context := find_context(_CALL, x, indices, out, bias, resident=q):
        result: NDArray[Any] = _on_gpu(context, x, q, indices, out, biases, factor, exact)
        return result if out is None else out
    routes = Routes(_CALL, x, indices, q.shape)

    def multiply(expert: int, rows: NDArray[Any]) -> NDArray[Any]:
        offsets = None if biases is None else biases[expert]
        return qmatmul(rows, expert_of(q, expert), bias=offsets, scale=factor, exact=exact)

    if out is None:
        return routes.apply(multiply)
    checked_out(_CALL, out, routes.shape, routes.dtype)
    inputs = (routes.rows,) if biases is None else (routes.rows, biases)
    if out.flags.c_contiguous and not any(np.may_share_memory(out, array) for array in inputs):
        return routes.apply(multiply, out)
    out[...] = routes.apply(multiply)
    return out


def _on_gpu(
    context: Context,
    x: Any,
    q: QuantizedArray,
    indices: Any,
    out: Any,
    bias: Array | None,
    scale: float,
    exact: bool,
) -> Any:
    x = float_operand(_CALL, "x", x)
    experts, slots_per_row = check_routes(_CALL, x.shape, on_host(indices), q.shape)
    shape = *experts.shape, q.shape[1]
    room = None if out is None else checked_out(_CALL, out, shape, native(x.dtype))
    routing = Routing(experts.ravel(), slots_per_row)
    result = gpu_quantized.gather_qmatmul(context, x, q, routing, bias, scale, exact)
    return gpu_quantized.hand_over(context, result.reshape(shape), x, room)


def expert_of(q: QuantizedArray, expert: int) -> QuantizedArray:
    """`q[expert]` for an index known to be in range, without the cost of general indexing."""
    shape = q.shape[1:]
    return q._over(q._storage, shape, q._first_row + expert * shape[0])
