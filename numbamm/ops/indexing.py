"""NumPy's indexing rules, on every axis of a quantized array but the last."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..device.choice import on_host


def select_rows(shape: tuple[int, ...], key: Any) -> NDArray[np.intp]:
    """The flat row numbers that `key` picks, in the shape of the result less its last axis."""
    items = [*map(on_host, key if isinstance(key, tuple) else [key])]
    after_ellipsis = any(item is Ellipsis for item in items[:-1])
    if after_ellipsis or sum(map(_axes_used, items)) >= len(shape):
        last = items.pop()
        if not (isinstance(last, slice) and last.indices(shape[-1]) == (0, shape[-1], 1)):
            raise IndexError(
                f"the last axis of a QuantizedArray of shape {shape} is packed in blocks and can't"
                " be indexed; dequantize the rows first"
            )
    leading = shape[:-1]
    rows = np.zeros((), np.intp)
    for size, places in zip(leading, np.indices(leading, np.intp, sparse=True), strict=True):
        rows = rows * size + np.broadcast_to(places, leading)[tuple(items)]
    return np.asarray(rows if leading else rows[tuple(items)])


def _axes_used(item: Any) -> int:
    if item is None or item is Ellipsis:
        return 0
    array = np.asarray(item)
    return array.ndim if array.dtype == bool else 1
