"""What a quantized product is planned for."""

from typing import Any, NamedTuple

import numpy as np

from ...formats.layout import Layout


class Product(NamedTuple):
    """`out = scale * (x @ w.T) + bias`, for contiguous x and out of one dtype and a float64 bias.

    w has `width` rows of `columns` weights, from row `skipped` of its first panel. No size is 0.
    """

    layout: Layout
    dtype: np.dtype[Any]
    rows: int
    skipped: int
    width: int
    columns: int
    scale: float
    add: bool  # to what `out` holds
    threads: int
