"""A packet's values as they travel: floats of some width, or int8 codes with scales."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

INT8_BLOCK = 128  # values to a scale


def working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype of a gradient's residual, of its decoded values and of their mean."""
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


class Encoded(NamedTuple):
    codes: NDArray[Any]
    scales: NDArray[Any]  # empty unless the codes are int8; their dtype is the decoded one

    @classmethod
    def of(cls, values: NDArray[Any], code_dtype: np.dtype[Any]) -> "Encoded":
        """Round finite values to nearest. Those too large for the codes decode to infinity."""
        with np.errstate(all="ignore"):
            if code_dtype != np.int8:
                codes = values.astype(code_dtype, copy=False)
                return cls(codes, np.empty(0, working_dtype(values.dtype)))
            values = values.astype(working_dtype(values.dtype), copy=False)
            starts = np.arange(0, values.size, INT8_BLOCK)
            scales = np.maximum.reduceat(np.abs(values), starts) / 127
            steps = values / _spread(np.where(scales > 0, scales, 1), values.size)
            return cls(np.rint(steps).clip(-127, 127).astype(np.int8), scales)

    def decode(self) -> NDArray[Any]:
        with np.errstate(all="ignore"):
            if self.codes.dtype != np.int8:
                return self.codes.astype(self.scales.dtype, copy=False)
            values: NDArray[Any] = self.codes * _spread(self.scales, self.codes.size)
            return values


def _spread(scales: NDArray[Any], count: int) -> NDArray[Any]:
    return np.repeat(scales, INT8_BLOCK)[:count]
