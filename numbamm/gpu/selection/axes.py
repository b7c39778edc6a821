"""Top-k of arrays of any shape and strides, as top-k of contiguous rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..batching import map_rows
from ..context import Context
from ..copying import packed
from ..tensor import Tensor
from .driver import select_rows
from .keys import key_rule


def select_along(
    context: Context,
    array: Tensor,
    k: int,
    axis: int | None,
    mode: str,
    best_first: bool,
    nan_first: bool = False,
) -> tuple[Tensor, Tensor]:
    if axis is None:
        array, axis = packed(context, array).reshape((array.size,)), 0
    swap = [*range(array.ndim)]
    swap[axis], swap[-1] = swap[-1], swap[axis]
    rows = array.transpose(swap)
    *outer, length = rows.shape
    values, indices = (context.empty((*outer, k), dtype) for dtype in (array.dtype, np.int64))
    if values.size:
        count, rule = values.size // k, key_rule(array.dtype, mode, nan_first)
        data = packed(context, rows).reshape((count, length))
        results = values.reshape((count, k)), indices.reshape((count, k))
        select_rows(context, data, rule, best_first, *results)
    return packed(context, values.transpose(swap)), packed(context, indices.transpose(swap))


def select_from_host(
    context: Context, rows: NDArray[Any], k: int, mode: str, best_first: bool
) -> NDArray[np.int64]:
    """The indices along the last axis, for which the rows travel in batches."""

    def step(data: Tensor, indices: Tensor) -> None:
        values = context.empty(indices.shape, data.dtype)
        select_rows(context, data, key_rule(data.dtype, mode), best_first, values, indices)

    out = np.empty((*rows.shape[:-1], k), np.int64)
    map_rows(context, step, rows.reshape(-1, rows.shape[-1]), out.reshape(-1, k))
    return out
