"""One row times a large B, cut in depth: a batch of shallow products, and then their total.

The cuts depend on the shape alone, so the number of threads still changes no bit.
"""

from ..._integers import ceildiv, round_up
from ..simd import Pointer, Value, Var, loop
from . import sizes
from .arithmetic import Arithmetic
from .blocking import Shape
from .routine import routine


def cut_in_depth(arithmetic: Arithmetic, shape: Shape, element_bytes: int) -> Shape | None:
    """The batch that takes a sweep's place, if it gains by that. The last may be shallower."""
    batch, rows, columns, depth = shape
    count = min(depth // sizes.LEAST_SLICE_DEPTH, sizes.MOST_SLICES)
    large = depth * columns * element_bytes >= sizes.SLICED_BYTES
    fits = columns * arithmetic.word_bytes <= sizes.SKINNY_SUMS_BYTES
    if batch * rows > 1 or count < 2 or not (large and fits):
        return None
    step = round_up(ceildiv(depth, count), sizes.BAND)
    return Shape(ceildiv(depth, step), 1, columns, step)


@routine
def add_slices(
    arithmetic: Arithmetic,
    /,
    _a: Pointer,
    _a_stride: Value,
    slices: Pointer,
    stride: Value,
    _rows: Value,
    columns: Value,
    count: Value,
    out: Pointer,
    _out_stride: Value,
    _fresh: Value,
) -> None:
    """Called as a multiplication, with the slices' sums for B."""
    whole = columns - columns % arithmetic.lanes
    for start, stop, lanes in (0, whole, arithmetic.lanes), (whole, columns, 0):
        for column in loop(stop, start=start, step=lanes or 1):
            total = Var((slices.cast(arithmetic.sum) + column).load(lanes))
            for index in loop(count, start=1):
                total.value += ((slices + index * stride).cast(arithmetic.sum) + column).load(lanes)
            (out.cast(arithmetic.sum) + column).store(total.value)
