"""The second moments of a layer's inputs, which tell `quantize` the errors that matter."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

_STEP = 1 << 16  # values widened to float64 at a time
_COVARIANCE_STEP = 1 << 10  # rows, enough for the product to cost more than adding its result
_adding = threading.Lock()  # not an attribute, so that layers can be copied and pickled


class InputStats:
    """Running sums for weights of shape (N, K), or for each expert of (E, N, K).

    They are of `x.T @ x` if `covariance`, and otherwise of its diagonal.
    """

    _covariance = False

    def __init__(self, shape: tuple[int, ...], covariance: bool = False) -> None:
        self._covariance, axes = covariance, 2 if covariance else 1
        self._squares = np.zeros(shape[:-2] + shape[-1:] * axes)
        self._counts = np.zeros(shape[:-2] + (1,) * axes, np.int64)

    def add(self, x: NDArray[Any], expert: int | slice = slice(None)) -> None:
        if not x.size:
            return
        rows = x.reshape(-1, x.shape[-1])
        step = _COVARIANCE_STEP if self._covariance else max(1, _STEP // x.shape[-1])
        with np.errstate(all="ignore"):
            for top in range(0, len(rows), step):
                wide = rows[top : top + step].astype(np.float64, copy=False)
                squares = wide.T @ wide if self._covariance else np.einsum("ij,ij->j", wide, wide)
                with _adding:
                    self._squares[expert] += squares
                    self._counts[expert] += len(wide)

    def mean_squares(self) -> NDArray[np.float64]:
        with _adding:
            return self._squares / np.maximum(self._counts, 1)
