"""Multiplying each token by the quantized experts that it was routed to."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._arrays import native
from .._checks import check_type, flag, real_number
from ..device.choice import CPU, device_for, on_host
from ..device.protocol import Device, Matrix
from .arguments import Array, as_indices, float_operand, real_operand
from .array import QuantizedArray
from .qmatmul import run_product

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
    check_type(_CALL, "q", q, QuantizedArray)
    if q.ndim != 3:
        raise ValueError(f"{_CALL}: q must have shape (E, N, K), got {q.shape}")
    exact = flag(_CALL, "exact", exact)
    factor = 1.0 if scale is None else real_number(_CALL, "scale", scale)
    biases = None if bias is None else real_operand(_CALL, "bias", bias, q.shape[:2])
    device = device_for(_CALL, x, indices, out, bias, resident=q)
    rows = float_operand(_CALL, "x", x)
    experts = check_routes(_CALL, rows.shape, indices, q.shape)
    return project_experts(device, rows, experts, q, q.shape, biases, out, factor, exact)


def check_routes(
    call: str, x: tuple[int, ...], indices: ArrayLike, weights: tuple[int, ...]
) -> NDArray[np.intp]:
    """The indices on the host, if they suit these shapes of x and of the weights."""
    experts, _, columns = weights
    indices = as_indices(call, "indices", on_host(indices), experts)
    if not indices.ndim:
        raise ValueError(f"{call}: indices must have shape (..., S), got a scalar")
    tokens, slots = indices.shape[:-1], indices.shape[-1]
    allowed = (*tokens, columns), (*tokens, 1, columns), (*tokens, slots, columns)
    if x not in allowed:
        raise ValueError(
            f"{call}: x must have shape {' or '.join(map(str, dict.fromkeys(allowed)))} for"
            f" weights of shape {weights} and indices of shape {indices.shape}, got {x}"
        )
    return indices.copy()  # kernels trust it, so no other thread may change it


def project_experts(
    device: Device,
    x: Array,
    indices: NDArray[np.intp],
    weights: QuantizedArray | Array,
    shape: tuple[int, ...],
    bias: Array | None,
    out: Any = None,
    scale: float = 1.0,
    exact: bool = False,
) -> NDArray[Any]:
    """`Device.experts` as an eager call, for quantized or float weights of this shape."""
    (count, width, columns), dtype = shape, native(x.dtype)

    def multiply(x: Array, result: Array) -> None:
        offsets = None if bias is None else device.bias(bias, dtype)
        if not columns:
            sums = np.zeros((count, width)) if bias is None else device.read(offsets)
            return device.fill(result, sums[indices] + 0.0 * scale)
        share, used = indices.size * columns // x.size, np.flatnonzero(np.bincount(indices.ravel()))
        plan = device.experts(
            *(_stack(device, weights), count, indices.size, share, dtype),
            scale=scale,
            exact=exact,
            has_bias=bias is not None,
            used=used,
        )
        plan(x, indices.ravel(), offsets, result)

    return run_product(_CALL, device, multiply, x, bias, (*indices.shape, width), out)


def _stack(device: Device, weights: QuantizedArray | Array) -> Matrix:
    """Listing experts takes as long as multiplying a token, so the CPU's list is kept.

    It is made only once none of them waits in a file, as it loads them all.
    """
    if not isinstance(weights, QuantizedArray):
        return weights
    if device is CPU and not weights._experts and weights._storage.is_loaded:
        weights._experts = device.stack(weights._matrix, len(weights))
    return (device is CPU and weights._experts) or weights._matrix
