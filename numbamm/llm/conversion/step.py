"""What becomes of one tensor."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...io.entries import Tensor
from ...io.files import quoted
from ...io.importance import Importance
from ...ops.quantize import choose_layout, quantize
from .recipe import FLOATS


@dataclass
class Step:
    name: str
    shape: tuple[int, ...]
    format: str
    options: dict[str, Any]
    importance: Importance | None = None

    @property
    def is_quantized(self) -> bool:
        return self.format not in FLOATS

    def nbytes(self) -> int:
        if not self.is_quantized:
            return math.prod(self.shape) * FLOATS[self.format].itemsize
        layout = choose_layout(self.format, **self.options)
        return math.prod(self.shape[:-1]) * layout.blocks_in(self.shape[-1]) * layout.block_bytes

    def apply(self, weights: NDArray[Any], covariance: NDArray[Any] | None = None) -> Tensor:
        if not self.is_quantized:
            with np.errstate(over="ignore", invalid="ignore"):
                result = weights.astype(FLOATS[self.format])
                if (np.isinf(result) & ~np.isinf(weights)).any():
                    raise ValueError(f"{quoted(self.name)} is too large for {self.format}")
            return result
        importance = self.importance.for_tensor(self.name, self.shape) if self.importance else None
        try:
            return quantize(
                weights, self.format, importance=importance, covariance=covariance, **self.options
            )
        except ValueError as error:
            raise ValueError(f"{quoted(self.name)}: {error}") from None
