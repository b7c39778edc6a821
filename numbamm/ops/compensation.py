"""`quantize` with a covariance: checking it, and encoding each matrix with its own."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..device.host import encode_panels
from ..formats.feedback import MAX_COLUMNS, plan_feedback
from ..formats.layout import Layout
from ..formats.panels import empty_panels, pack, unpack
from .arguments import as_real_array


def checked_covariance(covariance: ArrayLike, shape: tuple[int, ...]) -> NDArray[Any]:
    """The covariances for weights of this shape, with one leading axis."""
    h, columns = as_real_array("quantize", "covariance", covariance), shape[-1]
    allowed = dict.fromkeys([(columns, columns), (*shape[:-2], columns, columns)])
    if h.shape not in allowed:
        shapes = " or ".join(map(str, allowed))
        raise ValueError(f"quantize: covariance must have shape {shapes}, got {h.shape}")
    if columns > MAX_COLUMNS:
        raise ValueError(f"quantize: a covariance has at most {MAX_COLUMNS} columns, got {columns}")
    if not np.isfinite(h).all():
        raise ValueError("quantize: covariance must be finite, but it holds NaN or infinity")
    return h.reshape(int(np.prod(h.shape[:-2])), columns, columns)


def encode_compensated(
    layout: Layout,
    matrix: NDArray[Any],
    covariances: NDArray[Any],
    priorities_for: Callable[[NDArray[np.float64]], NDArray[np.float32]],
    panels: NDArray[np.void],
) -> bool:
    """As `encode_panels`. Each covariance serves an equal run of the matrix's rows."""
    if len(covariances) > 1:  # runs may share a panel, so each is encoded apart
        rows, blocks = len(matrix) // len(covariances), []
        own = empty_panels(layout, rows, panels.shape[1])
        for part, h in zip(np.split(matrix, len(covariances)), covariances, strict=True):
            if not encode_compensated(layout, part, h[None], priorities_for, own):
                return False
            blocks.append(unpack(layout, own, np.arange(rows)))
        pack(layout, np.concatenate(blocks), panels)
        return True
    try:
        feedback, importance = plan_feedback(layout, covariances[0])
    except np.linalg.LinAlgError:
        raise ValueError(
            "quantize: covariance must be positive semi-definite, as the mean of x.T @ x is"
        ) from None
    return encode_panels(layout, matrix, priorities_for(importance), panels, feedback)
