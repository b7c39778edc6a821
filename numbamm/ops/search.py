"""The best rows of a quantized matrix for each query, a tile of scores at a time."""

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._arrays import native
from .._checks import check_type, flag, integer_within, real_number
from .._integers import ceildiv, round_up
from ..device.choice import CPU, device_for
from ..device.host import thread_count
from ..device.protocol import Device
from ..formats.panels import PANEL_ROWS
from .arguments import Array, float_operand, real_operand
from .array import QuantizedArray
from .qmatmul import project
from .top_k import check_mode

_CALL = "qmatmul_top_k"
_SCORES_PER_THREAD = 1 << 19  # in a tile: they stay in cache from the product to the selection
_SCORES_ON_GPU = 1 << 24
_MOST_QUERIES = 256  # in a tile: enough to pay for decoding its weights
_SCORES_PER_RESULT = 8  # in a tile's row, at least, so that merging stays a small part

_Best = tuple[NDArray[Any], NDArray[np.int64]]  # each query's values and indices, on the host


def qmatmul_top_k(
    x: ArrayLike,
    q: QuantizedArray,
    k: int,
    /,
    *,
    bias: ArrayLike | None = None,
    scale: float | None = None,
    exact: bool = False,
    mode: Literal["largest", "smallest", "magnitude"] = "largest",
    sorted: bool = True,
) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """`top_k(qmatmul(x, q), k)`, without ever holding all the scores.

    On the CPU the two have the same bits, and so the same order among ties.

    Parameters
    ----------
    x : array of shape (..., K)
        The queries.
    q : QuantizedArray of shape (N, K)
    k : int
        From 0 to N.
    bias, scale, exact
        As for `qmatmul`. With a bias of minus half of each row's squared length, the largest
        scores are those of the nearest rows.
    mode, sorted
        As for `top_k`.

    Returns
    -------
    values, indices : ndarray of shape (..., k)

    Examples
    --------
    >>> import numpy as np, numbamm as nmm
    >>> q = nmm.quantize(np.diag([1.0, 4.0, 2.0]), "q4_0")
    >>> nmm.qmatmul_top_k(np.ones(3, np.float32), q, 2)
    (array([4., 2.], dtype=float32), array([1, 2]))
    """
    check_type(_CALL, "q", q, QuantizedArray)
    device, queries = device_for(_CALL, x, bias, resident=q), float_operand(_CALL, "x", x)
    if q.ndim != 2 or queries.shape[-1:] != q.shape[1:]:
        got = f"{queries.shape} and {q.shape}"
        raise ValueError(f"{_CALL}: x and q must have shapes (..., K) and (N, K), got {got}")
    k, (width, columns) = integer_within(_CALL, "k", k, 0, len(q)), q.shape
    biases = None if bias is None else real_operand(_CALL, "bias", bias, (width,))
    factor = 1.0 if scale is None else real_number(_CALL, "scale", scale)
    exact, sorted = flag(_CALL, "exact", exact), flag(_CALL, "sorted", sorted)
    check_mode(_CALL, mode)
    count, dtype = math.prod(queries.shape[:-1]), native(queries.dtype)
    values, indices = np.empty((count, k), dtype), np.empty((count, k), np.intp)
    with device:
        if values.size:
            height, length = _tile_shape(device, count, width, k)
            rows = device.contiguous(queries, dtype).reshape((count, columns))
            room = device.empty((height * length,), dtype)
            for top in range(0, count, height):
                band, found = device.put(rows[top : top + height], dtype), []
                for left in range(0, width, length):
                    matrix = q._matrix.part(left, min(length, width - left))
                    scores = room[: len(band) * matrix.rows].reshape((len(band), matrix.rows))
                    offsets = None if biases is None else biases[left : left + length]
                    project(device, band, matrix, offsets, scores, factor, exact)
                    best, places = _select(device, scores, min(k, matrix.rows), mode, False)
                    found.append((best, places + left))
                    if len(found) * k > length:
                        found = [_merge(found, k, mode, False)]
                band_rows = slice(top, top + height)
                values[band_rows], indices[band_rows] = _merge(found, k, mode, sorted)
        results: Any = [each.reshape(*queries.shape[:-1], k) for each in (values, indices)]
        if not isinstance(queries, np.ndarray):
            results = [device.deliver(device.put(each, each.dtype), queries) for each in results]
        return results[0], results[1]


def _tile_shape(device: Device, count: int, width: int, k: int) -> tuple[int, int]:
    """How many queries, and how many rows of q, a tile has. The tiles are of nearly one size."""
    scores = _SCORES_PER_THREAD * thread_count() if device is CPU else _SCORES_ON_GPU
    shortest = min(width, _SCORES_PER_RESULT * k)
    tallest = max(1, min(_MOST_QUERIES, scores // shortest))
    height = ceildiv(count, ceildiv(count, tallest))
    tiles = ceildiv(width, max(shortest, scores // height))
    return height, round_up(ceildiv(width, tiles), PANEL_ROWS)


def _select(device: Device, scores: Array, k: int, mode: str, sort: bool) -> _Best:
    values, indices = (device.empty((len(scores), k), dtype) for dtype in (scores.dtype, np.int64))
    device.top_k((scores.dtype, scores.shape, scores.strides), k, mode, sort)(
        scores, values, indices
    )
    return device.read(values), device.read(indices)


def _merge(found: list[_Best], k: int, mode: str, sort: bool) -> _Best:
    """The candidates are in order of index, so a tie goes to the lower one here too."""
    values, indices = (np.concatenate(parts, axis=1) for parts in zip(*found, strict=True))
    best, places = _select(CPU, values, k, mode, sort)
    return best, np.take_along_axis(indices, places, 1)
