"""Top-k of arrays of any shape and strides, on either side of the bus, as top-k of rows."""

from typing import Any

import numpy as np

from ..._arrays import native
from ..batching import map_rows
from ..context import Context
from ..copying import packed
from ..tensor import Tensor
from .driver import select_rows
from .keys import key_rule


def select(
    context: Context,
    mode: str,
    best_first: bool,
    nan_first: bool,
    a: Any,
    values: Any,
    indices: Any,
) -> None:
    """Along the last axis. The results are contiguous, and lie where `a` does."""
    shape, dtype = (-1, a.shape[-1]), native(a.dtype)
    rule, results = key_rule(dtype, mode, nan_first), (-1, values.shape[-1])
    if isinstance(a, Tensor):
        rows = packed(context, a).reshape(shape)
        select_rows(
            context, rows, rule, best_first, values.reshape(results), indices.reshape(results)
        )
        return

    def step(rows: Tensor, places: Tensor) -> None:
        select_rows(context, rows, rule, best_first, context.empty(places.shape, dtype), places)

    map_rows(context, step, a.reshape(shape), indices.reshape(results))
    values[...] = np.take_along_axis(a, indices, -1)
