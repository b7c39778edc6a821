"""The last step of a product: scale, add the bias, round to the result's dtype and store."""

import numpy as np

from ...formats.panels import PANEL_ROWS
from ..floats import typed
from ..simd import Pointer, Value, Var, loop, maximum, minimum, stack, tile, when


@tile
def store_results(
    totals: Pointer,
    factor: Value,
    bias: Pointer,
    out: Pointer,
    dtype_code: Value,
    row: Value,
    left: Value,
    width: Value,
) -> None:
    """Store a panel's totals for one row. They begin at column `left`, and may overhang an edge."""
    values = Var(totals.load(PANEL_ROWS).to(np.float64) * factor)
    with when(~bias.is_null()):  # padded so that it starts with the first panel
        values.value += (bias + left + (-left & PANEL_ROWS - 1)).load(PANEL_ROWS)
    start = row * width + left
    whole = (left >= 0) & (left + PANEL_ROWS <= width)
    spare = stack(np.float64, PANEL_ROWS)
    for floats in typed(out, dtype_code):
        with when(whole):
            (floats + start).store(values.value)
        with when(~whole):
            spare.store(values.value)
            for lane in loop(minimum(width - left, PANEL_ROWS), start=maximum(-left, 0)):
                floats[start + lane] = spare[lane]
