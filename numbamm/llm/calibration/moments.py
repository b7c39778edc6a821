"""Sums over the inputs of a product, and what they say its weights should be."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...formats.feedback import invert_factor
from .branches import Floats

_STEP = 2048  # rows, enough for a product to cost more than adding its result to a sum
# Sums over few rows are noisy, and other text excites other columns. These are added to the
# diagonal for each column that there is to a row, as shares of it or of its median. They gave the
# least error on text of another kind.
_SHRINKAGE, _DAMPING, _RIDGE = 0.25, 3.0, 10.0
_MOST_DAMPING = 1.0  # even a few rows tell which columns are large
_LEAST_RIDGE = 0.02


class Moments:
    """The sums of `x.T @ x` and of `x.T @ drift`, where a drift is what an output should gain."""

    def __init__(self, columns: int) -> None:
        self.rows, self.squares = 0, np.zeros(columns)  # of the inputs as they are
        self._inputs: list[Floats] = []
        self._drifts: list[Floats] = []
        self._covariance = np.zeros((columns, columns), np.float32)
        self._cross: Any = np.float32(0)  # until the first drift gives it a shape

    def add(self, x: Floats, drift: Floats | None = None, scales: Floats | float = 1.0) -> None:
        """Each row of both is multiplied by its scale. Give a drift every time, or never."""
        self.rows += len(x)
        self.squares += np.einsum("ij,ij->j", x, x)
        self._inputs.append(x * scales)
        if drift is not None:
            self._drifts.append(drift * scales)
        if sum(map(len, self._inputs)) >= _STEP:
            self._flush()

    def is_finite(self) -> bool:
        self._flush()
        return bool(np.isfinite(self._covariance).all() and np.isfinite(self._cross).all())

    def covariance(self) -> Floats:
        """Up to a factor."""
        self._flush()
        result, variances = self._covariance.copy(), self._covariance.diagonal()
        damping = min(_DAMPING * self._columns_per_row, _MOST_DAMPING) * np.median(variances)
        np.fill_diagonal(result, variances * (1 + _SHRINKAGE * self._columns_per_row) + damping)
        return result

    def corrected(self, weights: NDArray[Any]) -> NDArray[Any]:
        """The weights plus the ridge regression of the drift on the inputs."""
        self._flush()
        variances = self._covariance.diagonal().astype(np.float64)
        if not self._cross.any() or not (typical := np.median(variances)):
            return weights
        ridge = (_LEAST_RIDGE + _RIDGE * self._columns_per_row) * np.maximum(variances, typical)
        scales = ((variances + ridge) ** -0.5).astype(np.float32)
        factor = self._covariance * scales
        factor *= scales[:, None]
        np.fill_diagonal(factor, 1)
        invert_factor(factor)
        factor *= scales
        return np.asarray((factor @ self._cross).T @ factor + weights.astype(np.float32))

    @property
    def _columns_per_row(self) -> float:
        return len(self.squares) / max(self.rows, 1)

    def _flush(self) -> None:
        if self._inputs:
            x = np.concatenate(self._inputs)
            self._covariance += x.T @ x
            if self._drifts:
                self._cross += x.T @ np.concatenate(self._drifts)
            self._inputs, self._drifts = [], []
