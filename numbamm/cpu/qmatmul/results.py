"""The last step of a product: scale, add the bias, round to the result's dtype and store."""

from collections.abc import Iterator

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
    pitch: Value,
    scale: Value | Pointer,
    bias: Pointer,
    out: Pointer,
    dtype_code: Value,
    add: Value,
    top: Value,
    rows: Value,
    left: Value,
    width: Value,
) -> None:
    """Store or add some rows' totals for a panel. They begin at column `left`, and may overhang.

    Rows of totals are `pitch` apart. `scale` is one number, or has one for each row of `out`.
    """
    whole = (left >= 0) & (left + PANEL_ROWS <= width)
    spare = stack(np.float64, PANEL_ROWS)

    def scaled_rows(floats: Pointer) -> Iterator[tuple[Value, Pointer]]:
        for row in loop(top + rows, start=top):
            sums = (totals + (row - top) * pitch).load(PANEL_ROWS).to(np.float64)
            factor = scale[row] if isinstance(scale, Pointer) else scale
            yield sums * factor, floats + (row * width + left)

    for floats in typed(out, dtype_code):
        with when(whole):
            for scaled, place in scaled_rows(floats):
                values = Var(scaled)
                with when(~bias.is_null()):
                    values.value += (bias + left).load(PANEL_ROWS)
                with when(add != 0):
                    values.value += place.load(PANEL_ROWS).to(np.float64)
                place.store(values.value)
        with when(~whole):
            for scaled, place in scaled_rows(floats):
                spare.store(scaled)
                for lane in loop(minimum(width - left, PANEL_ROWS), start=maximum(-left, 0)):
                    with when(~bias.is_null()):
                        spare[lane] += bias[left + lane]
                    with when(add != 0):
                        spare[lane] += place[lane].to(np.float64)
                    place[lane] = spare[lane]
