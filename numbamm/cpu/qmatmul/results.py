"""The last step of a product: scale, add the bias, round to the result's dtype and store."""

import numpy as np

from ...formats.panels import PANEL_ROWS
from ..floats import typed
from ..simd import Pointer, Value, Var, loop, maximum, minimum, stack, tile, when


@tile
def prefetch_results(
    out: Pointer, dtype_code: Value, top: Value, rows: Value, left: Value, width: Value
) -> None:
    """Ask for the lines that some rows' results for a panel will go to."""
    for floats in typed(out, dtype_code):
        for row in loop(top + rows, start=top):
            for column in 0, PANEL_ROWS - 1:
                (floats + (row * width + left + column)).prefetch(level=2)


@tile
def store_results(
    totals: Pointer,
    factor: Value,
    bias: Pointer,
    out: Pointer,
    dtype_code: Value,
    add: Value,
    row: Value,
    left: Value,
    width: Value,
) -> None:
    """Store or add a row's totals for a panel. They begin at column `left`, and may overhang."""
    values = Var(totals.load(PANEL_ROWS).to(np.float64) * factor)
    start = row * width + left
    whole = (left >= 0) & (left + PANEL_ROWS <= width)
    spare = stack(np.float64, PANEL_ROWS)
    with when(whole & ~bias.is_null()):
        values.value += (bias + left).load(PANEL_ROWS)
    for floats in typed(out, dtype_code):
        with when(whole):
            with when(add != 0):
                values.value += (floats + start).load(PANEL_ROWS).to(np.float64)
            (floats + start).store(values.value)
        with when(~whole):
            spare.store(values.value)
            for lane in loop(minimum(width - left, PANEL_ROWS), start=maximum(-left, 0)):
                with when(~bias.is_null()):
                    spare[lane] += bias[left + lane]
                with when(add != 0):
                    spare[lane] += floats[start + lane].to(np.float64)
                floats[start + lane] = spare[lane]
