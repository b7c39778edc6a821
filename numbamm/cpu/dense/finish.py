"""From finished sums to the result: the scale, the bias, the one rounding and `out`'s layout."""

from dataclasses import dataclass

import numpy as np

from ..simd import Pointer, Value, Var, loop, when, where
from .arithmetic import Arithmetic, DType, describe, ready_for, rounded
from .routine import routine

_ROWS_AHEAD = 8  # a block's rows are too short for the processor to prefetch them by itself


@dataclass(frozen=True)
class Writer:
    arithmetic: Arithmetic
    result: DType
    stored: DType  # as in NumPy, an `out` of another dtype gets the result, cast

    def __str__(self) -> str:
        return f"{self.arithmetic} as {self.result} in {describe(self.stored)}"

    def write(self, sums: Value, target: Pointer) -> None:
        values = sums if self.stored == self.result else rounded(sums, self.result)
        target.cast(self.stored).store(ready_for(self.stored, values))


@routine
def finish(
    writer: Writer,
    /,
    sums: Pointer,
    sums_row: Value,
    rows: Value,
    columns: Value,
    scale_bits: Value,
    bias: Pointer,
    bias_row: Value,
    bias_column: Value,
    adds: Value,
    out: Pointer,
    out_row: Value,
    out_column: Value,
) -> None:
    """`out = scale * sums + bias`, or `out +=` that. `sums` may be `out`, and `bias` null."""
    arithmetic, scale = writer.arithmetic, scale_bits.view(np.float64)

    def write(row: Value, column: Value, lanes: int) -> None:
        values = Var(((sums + row * sums_row).cast(arithmetic.sum) + column).load(lanes))
        target = out + row * out_row + column * out_column
        if arithmetic.sum.kind == "f":
            with when((scale != 1) | ~bias.is_null()):
                wide = Var(values.value.to(np.float64) * scale)  # float32 may not hold the scale
                terms = (bias + row * bias_row + column * bias_column).cast(np.float64)
                with when(~bias.is_null() & (bias_column != 0)):
                    wide.value += terms.load(lanes)
                with when(~bias.is_null() & (bias_column == 0)):
                    wide.value += terms.load()
                values.value = wide.value.to(arithmetic.sum)
            with when(adds != 0):
                values.value += target.cast(writer.stored).load(lanes).to(arithmetic.sum)
        writer.write(values.value, target)

    lanes = arithmetic.lanes
    whole = where(out_column == writer.stored.itemsize, columns - columns % lanes, 0)
    for row in loop(rows):
        for column in loop(whole, step=lanes):
            (out + (row + _ROWS_AHEAD) * out_row + column * out_column).prefetch()
            write(row, column, lanes)
    # The rest goes one element at a time, along `out`'s shorter stride.
    downwards = (abs(out_row) < abs(out_column)) & (rows > 1)
    for outer in loop(where(downwards, columns - whole, rows)):
        for inner in loop(where(downwards, rows, columns - whole)):
            write(where(downwards, inner, outer), whole + where(downwards, outer, inner), 0)
