"""The k best elements along an axis."""

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..cpu.selection.keys import key_rule
from ..cpu.selection.rows import from_words, select_rows
from ..gpu.selection import axes
from ..gpu.tensor import Tensor
from . import placement
from .arguments import FLOAT_DTYPES, integer, native

_MODES = "largest", "smallest", "magnitude"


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
        Real numbers, with any strides.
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
    may_be_gpu = placement.blocks or type(a) is not np.ndarray
    context = placement.context_for("top_k", a) if may_be_gpu else None
    array, k = placement.operand("top_k", "a", a), integer("top_k", "k", k)
    dtype = native(array.dtype)
    has_kernel = dtype.kind in "iub" or dtype in FLOAT_DTYPES
    has_stand_in = np.can_cast(dtype, np.float32) or dtype == np.longdouble
    if not (has_kernel or (has_stand_in and isinstance(array, np.ndarray))):
        raise TypeError(f"top_k: a must hold real numbers, got {array.dtype}")
    if not isinstance(mode, str) or mode not in _MODES:
        error = ValueError if isinstance(mode, str) else TypeError
        raise error(f"top_k: mode must be 'largest', 'smallest' or 'magnitude', got {mode!r}")
    if not isinstance(sorted, bool | np.bool_):
        raise TypeError(f"top_k: sorted must be True or False, got {type(sorted).__name__}")
    if axis is not None:
        axis = integer("top_k", "axis", axis)
        if not -array.ndim <= axis < array.ndim:
            raise np.exceptions.AxisError(axis, array.ndim, "top_k")
    length = array.size if axis is None else array.shape[axis]
    if not 0 <= k <= length:
        raise ValueError(f"top_k: k must be 0 to {length}, the axis's length, got {k}")

    if isinstance(array, Tensor):
        assert context is not None
        with context:
            found, places = axes.select_along(context, array, k, axis, mode, sorted)
            return placement.export(context, found), placement.export(context, places)
    if axis is None:
        array, axis = array.reshape(-1), 0
    rows = array.swapaxes(axis, -1)
    shape = *rows.shape[:-1], k
    if k == 0 or rows.size == 0:
        values, indices = np.empty(shape, array.dtype), np.empty(shape, np.int64)
    elif has_kernel and context is not None:
        with context:
            indices = axes.select_from_host(context, rows, k, mode, sorted)
        values = np.take_along_axis(rows, indices, -1)
    elif has_kernel:
        words, indices = select_rows(rows, k, key_rule(dtype, mode), sorted)
        values = from_words(words, array.dtype)
    else:
        indices = top_k(_stand_in(rows, mode), k, mode=mode, sorted=sorted)[1]
        values = np.take_along_axis(rows, indices, -1)
    return (
        np.ascontiguousarray(values.reshape(shape).swapaxes(axis, -1)),
        np.ascontiguousarray(indices.reshape(shape).swapaxes(axis, -1), np.intp),
    )


def _stand_in(array: NDArray[Any], mode: str) -> NDArray[Any]:
    """Floats in the same order as an array whose dtype has no kernel."""
    if np.can_cast(array.dtype, np.float32):
        return array.astype(np.float32)
    ranks = np.unique(np.abs(array) if mode == "magnitude" else array, return_inverse=True)[1]
    return np.where(np.isnan(array), np.nan, ranks.reshape(array.shape))
