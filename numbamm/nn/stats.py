"""The mean square of a layer's inputs, which tells `quantize` the columns that matter."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

_STEP = 1 << 16  # values widened to float64 at a time
_adding = threading.Lock()  # not an attribute, so that layers can be copied and pickled


class InputStats:
    """Running sums for weights of shape (N, K), or for each expert of (E, N, K)."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._squares = np.zeros((*shape[:-2], shape[-1]))
        self._counts = np.zeros((*shape[:-2], 1), np.int64)

    def add(self, x: NDArray[Any], expert: int | slice = slice(None)) -> None:
        if not x.size:
            return
        columns = x.shape[-1]
        rows, step, squares = x.reshape(-1, columns), max(1, _STEP // columns), np.zeros(columns)
        with np.errstate(all="ignore"):
            for top in range(0, len(rows), step):
                wide = rows[top : top + step].astype(np.float64, copy=False)
                squares += np.einsum("ij,ij->j", wide, wide)
            with _adding:
                self._squares[expert] += squares
                self._counts[expert] += len(rows)

    def mean_squares(self) -> NDArray[np.float64]:
        with _adding:
            return self._squares / np.maximum(self._counts, 1)
