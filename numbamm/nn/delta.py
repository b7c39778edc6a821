"""Adding a change, such as an adapter's, to weights that may be too coarse to hold it."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._arrays import FLOAT32, native
from .._integers import ceildiv
from ..device.choice import CPU
from ..device.host import survival_sums
from ..formats.families import WHOLE_SPANS
from ..ops.array import QuantizedArray
from ..ops.quantize import quantize
from .weights import Weight, host_floats, rounded_sum, working_dtype

# A change survives if the weights move this far along it, and end up this close to their goal.
_LEAST_KEPT, _MOST_ERROR = 0.9, 0.5
_BLOCK = 1 << 19  # weights that are decoded at once, so that they stay in the cache


def add_delta(
    call: str,
    weight: Weight,
    delta: NDArray[Any],
    format: str | None,
    importance: ArrayLike | None,
    bits: int | None,
    group_size: int | None,
) -> Weight:
    """`weight + delta` on the host, in `format` or else stored as `weight` is."""
    working = working_dtype(weight, delta)
    total = rounded_sum(host_floats(weight, working), delta, working)
    has_options = any(option is not None for option in (importance, bits, group_size))
    new: Weight
    if format is not None and format != "float32":
        return quantize(total, format, importance=importance, bits=bits, group_size=group_size)
    if isinstance(weight, QuantizedArray) and format is None:
        if not has_options and not any(map(np.any, delta)):
            return weight  # quantizing again could move weights that were to stay
        new = _quantized_like(call, weight, total, importance, bits, group_size)
    elif has_options:
        raise ValueError(
            f"{call}: the sum is dense, so importance, bits and group_size need a format"
        )
    else:
        dtype = np.float32 if format or isinstance(weight, QuantizedArray) else weight.dtype
        new = rounded_sum(total, None, np.dtype(dtype))
        if not np.isfinite(CPU.put(new, working)).all():  # NumPy is slow on 16-bit floats
            raise ValueError(f"{call}: weight + delta must be finite in {new.dtype}")
        if new.itemsize > 2:  # as fine as the products themselves
            return new
    _check_survival(call, total, new, delta)
    return new


def _quantized_like(
    call: str,
    weight: QuantizedArray,
    total: NDArray[Any],
    importance: ArrayLike | None,
    bits: int | None,
    group_size: int | None,
) -> QuantizedArray:
    layout = weight._storage.layout
    if not layout.encodable:
        raise ValueError(
            f"{call}: quantize can't make {weight.format}, so name the sum's format, such as"
            " format='q8_0'"
        )
    if group_size is None and layout.parameters:  # the nearest that quantize makes
        group_size = max(layout.scale_span, min(WHOLE_SPANS))
    bits = layout.bits if bits is None else bits
    return quantize(total, weight.format, importance=importance, bits=bits, group_size=group_size)


def _check_survival(call: str, total: NDArray[Any], new: Weight, delta: NDArray[Any]) -> None:
    """A change of less than half a step leaves a weight where it was. `new` is `total`, rounded."""
    delta = CPU.put(delta, native(delta.dtype))
    if isinstance(new, QuantizedArray):
        sums, (rows, columns) = np.zeros(3), new._matrix.shape
        step = ceildiv(_BLOCK, columns or 1)
        block = np.empty((min(step, rows), columns), FLOAT32)
        for top in range(0, rows if columns else 0, step):
            part = new._matrix.part(top, min(step, rows - top))
            CPU.dequantize(part, FLOAT32)(block)
            others = (each.reshape(rows, columns)[top : top + step] for each in (total, delta))
            sums += survival_sums(block, *others)
    else:
        sums = survival_sums(new, total, delta)
    size, along, squares = sums.tolist()
    if not size:
        return
    kept, error = 1 + along / size, math.sqrt(squares / size)
    if kept < _LEAST_KEPT or error > _MOST_ERROR:
        kind = new.format if isinstance(new, QuantizedArray) else new.dtype
        raise ValueError(
            f"{call}: {kind} is too coarse for this change: {kept:.0%} of it would survive, with an"
            f" error {error:.1f} times its size. Keep the adapter unmerged, pass format='float32',"
            " or name a format whose rounding you accept, such as format='q8_0'"
        )
