"""The k best elements along an axis."""

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._arrays import FLOAT_DTYPES, native
from .._checks import flag, integer
from ..device.choice import device_for
from .arguments import operand

MODES = "largest", "smallest", "magnitude"


def top_k(
    a: ArrayLike,
    k: int,
    /,
    *,
    axis: int | None = -1,
    mode: Literal["largest", "smallest", "magnitude"] = "largest",
    sorted: bool = True,
) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """The k largest, smallest or largest-in-magnitude elements along an axis, exactly.

    The result is that of a stable sort: ties go to the lower index, -0.0 ties with 0.0, and NaN
    comes last in every mode.

    Parameters
    ----------
    a : array_like
        Numbers, with any strides. Complex ones go by their real parts, and then the imaginary.
    k : int
        From 0 to the length of the axis.
    axis : int or None
        None means the flattened array.
    mode : {"largest", "smallest", "magnitude"}
        "magnitude" ranks by absolute value; the values keep their signs.
    sorted : bool
        Best first if true, and otherwise in rising order of index.

    Returns
    -------
    values, indices : ndarray
        Both have `a`'s shape with k along the axis. `values` has `a`'s dtype. They are CuPy arrays
        if `a` is one.

    Examples
    --------
    >>> import numbamm as nmm
    >>> nmm.top_k([1, 2, 5, 4, 5], 3)
    (array([5, 5, 4]), array([2, 4, 3]))
    >>> nmm.top_k([0.5, 2.0, -3.0], 2, mode="magnitude", sorted=False)
    (array([ 2., -3.]), array([1, 2]))
    """
    device, array, k = device_for("top_k", a), operand("top_k", "a", a), integer("top_k", "k", k)
    dtype, sorted = native(array.dtype), flag("top_k", "sorted", sorted)
    has_kernel = dtype.kind in "iub" or dtype in FLOAT_DTYPES
    has_stand_in = np.can_cast(dtype, np.clongdouble) or np.can_cast(dtype, np.float32)
    if not (has_kernel or (has_stand_in and isinstance(array, np.ndarray))):
        raise TypeError(
            f"top_k: a must hold real numbers, or complex on the host, got {array.dtype}"
        )
    axis = axis if axis is None or type(axis) is int else integer("top_k", "axis", axis)
    check_selection(array.shape, k, axis, mode)
    with device:
        if axis is None:
            array, axis = device.contiguous(array, array.dtype).reshape(-1), 0
        is_last = axis in (-1, array.ndim - 1)
        rows = array if is_last else array.swapaxes(axis, -1)
        shape = *rows.shape[:-1], k
        values = device.empty(shape, array.dtype, beside=array)
        indices = device.empty(shape, np.int64, beside=array)
        if values.size and has_kernel:
            plan = device.top_k((rows.dtype, rows.shape, rows.strides), k, mode, sorted)
            plan(rows, values, indices)
        elif values.size:
            indices = top_k(_ranks(rows, mode), k, mode="smallest", sorted=sorted)[1]
            values = np.take_along_axis(rows, indices, -1)
        if not is_last:
            values, indices = (
                device.contiguous(x.swapaxes(axis, -1), x.dtype) for x in (values, indices)
            )
        return device.deliver(values, array), device.deliver(indices, array)


def check_mode(call: str, mode: Any) -> None:
    if not isinstance(mode, str) or mode not in MODES:
        error = ValueError if isinstance(mode, str) else TypeError
        raise error(f"{call}: mode must be 'largest', 'smallest' or 'magnitude', got {mode!r}")


def check_selection(shape: tuple[int, ...], k: int, axis: int | None, mode: Any) -> None:
    check_mode("top_k", mode)
    if axis is not None and not -len(shape) <= axis < len(shape):
        raise np.exceptions.AxisError(axis, len(shape), "top_k")
    length = math.prod(shape) if axis is None else shape[axis]
    if not 0 <= k <= length:
        raise ValueError(f"top_k: k must be 0 to {length}, the axis's length, got {k}")


def _ranks(array: NDArray[Any], mode: str) -> NDArray[Any]:
    """Numbers that are smallest where an array whose dtype has no kernel is best."""
    is_narrow = np.can_cast(array.dtype, np.float32)
    keys = array.astype(np.float32) if is_narrow else array
    keys = np.abs(keys) if mode == "magnitude" else keys
    keys = keys if mode == "smallest" else -keys
    # NumPy's own sort puts NaN last, and has its own order for the kinds of complex NaN.
    return keys if is_narrow else np.argsort(np.argsort(keys, kind="stable"))
