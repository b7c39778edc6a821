"""Error compensation: the order in which columns are rounded, and where each one's error goes.

For inputs of covariance `h`, a row's error `e` costs `e @ h @ e`. Once a column is rounded, moving
the columns that remain can undo most of that cost (Frantar et al., GPTQ, 2022). The best moves are
the rows of the upper Cholesky factor of `inv(h)`, each divided by its diagonal.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .layout import Layout

TILE = 8  # positions whose shares lie together
MAX_COLUMNS = 60 << 10  # a panel's errors must fit a thread's scratch
_LEAST_DAMPING = 0.01
_LEAF = 96  # the largest matrix that is factorised directly
_STEP = 256  # rows widened to float64 at a time


class Feedback(NamedTuple):
    """For rows padded to whole blocks. A position is a place in the order of rounding."""

    order: NDArray[np.int64]  # the column at each position
    positions: NDArray[np.int64]  # of each column
    # Position j loses `shares[j // TILE, i, j % TILE]` times the error at each earlier position i.
    shares: NDArray[np.float32]


def plan_feedback(layout: Layout, h: NDArray[Any]) -> tuple[Feedback, NDArray[np.float64]]:
    """The feedback for a finite covariance, and what then remains of each column's importance.

    Raises `np.linalg.LinAlgError` if `h` is not positive semi-definite.
    """
    columns = len(h)
    padded = layout.blocks_in(columns) * layout.block_size
    variances = np.zeros(padded)
    variances[:columns] = h.diagonal()
    if (variances < 0).any():
        raise np.linalg.LinAlgError
    peak = variances.max() or 1.0
    variances /= peak
    order = _order(layout, variances)
    # Moving a weight makes it harder to round, the more so in a coarse format, and the inputs may
    # yet go where `h` never saw them. Damping puts a price on each move.
    bits = 8 * layout.block_bytes / layout.block_size
    typical = max(float(np.median(variances[:columns])), 1e-8)
    variances += (_LEAST_DAMPING + 4.0 ** (1 - bits)) * (variances + typical)
    deviations = np.sqrt(variances[order])

    with np.errstate(all="ignore"):
        factor = _correlations(h, order, deviations * np.sqrt(peak))
        invert_factor(factor)
        pivots = factor.diagonal() / deviations
        factor /= pivots.astype(np.float32)[:, None]
        factor /= deviations.astype(np.float32)
    if not np.isfinite(factor).all():
        raise np.linalg.LinAlgError
    shares = np.ascontiguousarray(factor.reshape(padded, -1, TILE).swapaxes(0, 1))
    positions = np.argsort(order)
    return Feedback(order, positions, shares), pivots[positions][:columns] ** -2


def _order(layout: Layout, variances: NDArray[np.float64]) -> NDArray[np.int64]:
    """The weightiest first, since they then have the most columns to pass their errors to.

    Blocks, groups and a grid's points stay whole. A scale is then fitted to weights that have
    already moved, and can be chosen by the error that is left after compensation.
    """
    columns, keys = np.arange(len(variances)), []
    for span in TILE if layout.codebook else 1, layout.scale_span, layout.block_size:
        keys += [columns // span, -variances.reshape(-1, span).sum(axis=1).repeat(span)]
    return np.asarray(np.lexsort(keys), np.int64)


def _correlations(
    h: NDArray[Any], order: NDArray[np.int64], deviations: NDArray[np.float64]
) -> NDArray[np.float32]:
    """The symmetric part of `h`, reordered and scaled. A unit diagonal keeps float32 accurate."""
    result = np.empty((len(order), len(order)), np.float32)
    scales = np.where(order < len(h), 1 / deviations, 0)  # padding correlates with nothing
    for rows in (slice(top, top + _STEP) for top in range(0, len(order), _STEP)):
        part = h.take(order[rows], 0, mode="clip").take(order, 1, mode="clip").astype(np.float64)
        result[rows] = part * scales * (scales[rows, None] / 2)
    result += result.T
    np.fill_diagonal(result, 1)
    return result


def invert_factor(a: NDArray[np.float32]) -> None:
    """Replace `a` by the upper triangular `r` with `r.T @ r == inv(a)`, a half at a time."""
    if len(a) <= _LEAF:
        a[:] = np.triu(np.linalg.inv(np.linalg.cholesky(a[::-1, ::-1]))[::-1, ::-1])
        return
    middle = len(a) // 2
    first, second = a[:middle, :middle], a[middle:, middle:]
    invert_factor(second)
    coupling = a[:middle, middle:] @ second.T
    first -= coupling @ coupling.T
    invert_factor(first)
    a[:middle, middle:], a[middle:, :middle] = -first @ (coupling @ second), 0
