"""Joining quantized arrays without decoding them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._checks import check_type, integer
from ..device.choice import device_for
from ..formats.layout import Layout
from ..formats.matrix import Quantized
from ..formats.panels import PANEL_ROWS, empty_panels
from ..formats.scaled import Scaled, unscaled
from ..formats.storage import Storage
from .array import QuantizedArray

_CALL = "concatenate"
_STEP_BYTES = 1 << 18  # rows that change lanes take 16 passes, so they go a cacheful at a time


def concatenate(arrays: Sequence[QuantizedArray], /, axis: int = 0) -> QuantizedArray:
    """Join the rows of quantized arrays of one format. Every weight keeps its value.

    Parameters
    ----------
    arrays : sequence of QuantizedArray
        Their shapes must agree but for `axis`.
    axis : int
        Any but the last, along which the blocks run.

    Returns
    -------
    QuantizedArray
        A new one. It is on a GPU if any of them is.

    Examples
    --------
    >>> import numpy as np, numbamm as nmm
    >>> q = nmm.quantize(np.ones((3, 64)), "q4_0")
    >>> nmm.concatenate([q, q[1:]])
    QuantizedArray(shape=(5, 64), format='q4_0')
    """
    if isinstance(arrays, QuantizedArray) or not isinstance(arrays, Iterable):
        raise TypeError(f"{_CALL}: arrays must be a sequence, got {type(arrays).__name__}")
    arrays = list(arrays)
    axis = _check(arrays, integer(_CALL, "axis", axis))
    device, first = device_for(_CALL, *arrays), arrays[0]
    shape = (*first.shape[:axis], sum(q.shape[axis] for q in arrays), *first.shape[axis + 1 :])
    layouts = [q._storage.layout for q in arrays]
    layout = next((each for each in layouts if isinstance(each, Scaled)), layouts[0])
    panels = empty_panels(layout, math.prod(shape[:-1]), layout.blocks_in(shape[-1]))
    if panels.size:
        panels[-1:].view(np.uint8)[...] = 0  # its spare rows
        sources, row = [_on_host(q, layout) for q in arrays if q.size], 0
        runs = math.prod(shape[:axis])
        for run in range(runs):
            for source in sources:
                rows = source.rows // runs
                _copy_rows(source.part(run * rows, rows), panels, row)
                row += rows
    is_alike = len({q.group_size for q in arrays}) == 1
    storage = Storage(layout, panels, first.group_size if is_alike else None, first._storage.order)
    joined = QuantizedArray._over(storage, shape)
    return joined if all(q._device_id is None for q in arrays) else joined._to(device)


def _check(arrays: list[QuantizedArray], axis: int) -> int:
    """It gives the axis, counted from the start."""
    if not arrays:
        raise ValueError(f"{_CALL}: there must be at least one array")
    for q in arrays:
        check_type(_CALL, "each array", q, QuantizedArray)
    first = arrays[0]
    if not -first.ndim <= axis < first.ndim:
        raise np.exceptions.AxisError(axis, first.ndim, _CALL)
    if (axis := axis % first.ndim) == first.ndim - 1:
        raise ValueError(f"{_CALL}: axis must not be the last, K, got {axis} for {first.shape}")
    for q in arrays:
        layouts = unscaled(first._storage.layout), unscaled(q._storage.layout)
        if layouts[0] is not layouts[1]:
            got = " and ".join(map(repr, layouts))
            raise ValueError(f"{_CALL}: the arrays must have one format, got {got}")
        others = ({n: size for n, size in enumerate(a.shape) if n != axis} for a in (first, q))
        if q.ndim != first.ndim or next(others) != next(others):
            got = f"{first.shape} and {q.shape}"
            raise ValueError(f"{_CALL}: the shapes must agree but for axis {axis}, got {got}")
        orders: list[Any] = [q._storage.order, first._storage.order]
        if not np.array_equal(*orders):
            raise ValueError(
                f"{_CALL}: the arrays must group their columns alike, but GPTQ's act-order has"
                " ordered them differently; dequantize them, join those and quantize again"
            )
    return axis


def _on_host(q: QuantizedArray, layout: Layout) -> Quantized:
    """Its rows, with a scale of 1 if the layout has one that it lacks."""
    if q._device_id is None and q._storage.layout is layout:
        return q._matrix
    storage = Storage.from_blocks(q._storage.layout, q._blocks().reshape(q._rows, -1))
    if storage.layout is not layout:
        storage = storage.times(np.ones(q._rows, np.float32))
    return Quantized(storage, 0, q._rows, q.shape[-1])


def _copy_rows(source: Quantized, out: NDArray[np.void], row: int) -> None:
    """Write them into the panels `out`, from this row on."""
    _, panels, skipped, rows, _ = source.panel_rows()
    done = 0
    if skipped == row % PANEL_ROWS == 0:
        whole = rows // PANEL_ROWS
        out[row // PANEL_ROWS :][:whole].view(np.uint8)[...] = panels[:whole].view(np.uint8)
        done = whole * PANEL_ROWS
    step = PANEL_ROWS * max(1, _STEP_BYTES // panels[0].nbytes)
    parts = [(panels[name], out[name]) for name in out.dtype.names or () if out[name].size]
    for start in range(done, rows, step):
        stop = min(start + step, rows)
        for first in range(start, min(start + PANEL_ROWS, stop)):
            count = len(range(first, stop, PANEL_ROWS))
            (panel, lane), (to, to_lane) = (divmod(first + n, PANEL_ROWS) for n in (skipped, row))
            for values, room in parts:
                room[to : to + count, ..., to_lane] = values[panel : panel + count, ..., lane]
