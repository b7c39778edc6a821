"""The last step of a product: scale, add the bias, round to the result's dtype and store."""

import ml_dtypes
import numpy as np

from ...formats.panels import PANEL_ROWS
from ..simd import Pointer, Value, Var, loop, maximum, minimum, stack, tile, when

# The dtype is chosen at run time, so that a format's kernel serves all four.
DTYPE_CODES = {
    np.dtype(dtype): code
    for code, dtype in enumerate((np.float32, np.float16, ml_dtypes.bfloat16, np.float64))
}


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
    with when(~bias.is_null()):  # it is padded to whole panels
        values.value += (bias + left + (-left & PANEL_ROWS - 1)).load(PANEL_ROWS)
    start = row * width + left
    whole = (left >= 0) & (left + PANEL_ROWS <= width)
    spare = stack(np.float64, PANEL_ROWS)
    for dtype, code in DTYPE_CODES.items():
        with when(dtype_code == code):
            with when(whole):
                (out.cast(dtype) + start).store(values.value)
            with when(~whole):
                spare.store(values.value)
                for lane in loop(minimum(width - left, PANEL_ROWS), start=maximum(-left, 0)):
                    out.cast(dtype)[start + lane] = spare[lane]
