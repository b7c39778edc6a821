"""From finished sums to the result: the scale, the one rounding, and `out`'s own layout."""

from dataclasses import dataclass

import numpy as np

from ..simd import Pointer, Value, loop, when, where
from .arithmetic import Arithmetic, DType, describe, ready_for, rounded
from .routine import routine


@dataclass(frozen=True)
class Writer:
    arithmetic: Arithmetic
    result: DType
    stored: DType  # as in NumPy, an `out` of another dtype gets the result, cast

    def __str__(self) -> str:
        return f"{self.arithmetic} as {self.result} in {describe(self.stored)}"

    def write(self, sums: Value, scale: Value | None, target: Pointer) -> None:
        if scale is not None:  # in float64, since float32 may not hold the scale
            sums = (sums.to(np.float64) * scale).to(sums.dtype)
        values = sums if self.stored == self.result else rounded(sums, self.result)
        target.cast(self.stored).store(ready_for(self.stored, values))


@routine
def finish(
    writer: Writer,
    /,
    sums: Pointer,
    sums_stride: Value,
    rows: Value,
    columns: Value,
    scale_bits: Value,
    out: Pointer,
    row_stride: Value,
    column_stride: Value,
) -> None:
    """`sums` may be `out` itself."""
    lanes, size = writer.arithmetic.lanes, writer.stored.itemsize
    scale = scale_bits.view(np.float64)
    whole = where(column_stride == size, columns - columns % lanes, 0)

    def write_all(scale: Value | None) -> None:
        for row in loop(rows):
            source = (sums + row * sums_stride).cast(writer.arithmetic.sum)
            target = out + row * row_stride
            for column in loop(whole, step=lanes):
                writer.write((source + column).load(lanes), scale, target + column * size)
            for column in loop(columns, start=whole):
                writer.write(source[column], scale, target + column * column_stride)

    with when(scale == 1):
        write_all(None)
    if writer.arithmetic.sum.kind == "f":
        with when(scale != 1):
            write_all(scale)
