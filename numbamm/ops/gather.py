"""Multiplying each token by the quantized experts that it was routed to."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .arguments import as_real_array, check_out, native, real_number
from .array import QuantizedArray
from .qmatmul import qmatmul
from .routing import Routes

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
    """`result[t, s] = qmatmul(x[t], q[indices[t, s]])`, bit for bit, for a mixture of experts.

    Tokens are grouped by expert, so each expert in use is multiplied once, where it lies.
    Weighting the slots and adding them up is left to the caller.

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
    routes = Routes(_CALL, x, indices, q.shape)
    if not isinstance(exact, bool | np.bool_):
        raise TypeError(f"{_CALL}: exact must be True or False, got {type(exact).__name__}")
    if scale is not None:
        scale = real_number(_CALL, "scale", scale)
    biases = None if bias is None else as_real_array(_CALL, "bias", bias)
    if biases is not None and biases.shape != q.shape[:2]:
        raise ValueError(f"{_CALL}: bias must have shape {q.shape[:2]}, got {biases.shape}")

    def multiply(expert: int, rows: NDArray[Any]) -> NDArray[Any]:
        offsets = None if biases is None else biases[expert]
        return qmatmul(rows, expert_of(q, expert), bias=offsets, scale=scale, exact=exact)

    if out is None:
        return routes.apply(multiply)
    check_out(_CALL, out, routes.shape)
    if native(out.dtype) != routes.dtype:
        raise TypeError(f"{_CALL}: out must have x's dtype, {routes.dtype}, got {out.dtype}")
    inputs = (routes.rows,) if biases is None else (routes.rows, biases)
    if out.flags.c_contiguous and not any(np.may_share_memory(out, array) for array in inputs):
        return routes.apply(multiply, out)
    out[...] = routes.apply(multiply)
    return out


def expert_of(q: QuantizedArray, expert: int) -> QuantizedArray:
    """`q[expert]` for an index known to be in range, without the cost of general indexing."""
    shape = q.shape[1:]
    return q._over(q._storage, shape, q._first_row + expert * shape[0])
