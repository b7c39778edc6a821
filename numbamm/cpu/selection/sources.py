"""What selection reads: an array's elements, or a gradient plus what is owed from earlier steps."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..simd import Pointer, Value, register_dtype
from .keys import bits_dtype, word_dtype


class Carry(NamedTuple):
    """Contiguous arrays that are added to a flat gradient: float32, or float64 if it is."""

    residual: NDArray[Any] | None = None
    velocity: NDArray[Any] | None = None
    momentum: float = 0.0


class Source(NamedTuple):
    """The part of an input that is fixed when a kernel is compiled."""

    element: np.dtype[Any]
    has_residual: bool = False
    has_velocity: bool = False

    @classmethod
    def of(cls, dtype: np.dtype[Any], carry: Carry) -> "Source":
        if carry.residual is None:  # only the bits matter
            return cls(bits_dtype(dtype))
        return cls(dtype, True, carry.velocity is not None)

    @property
    def word(self) -> np.dtype[Any]:
        return word_dtype(self.element)

    def update(self, element: Pointer, velocity: Pointer, momentum: Value, lanes: int) -> Value:
        """In a tile: what joins the residual. Unfused, so that every processor agrees."""
        value = element.cast(self.element).load(lanes)
        if self.has_velocity:
            value += velocity.load(lanes) * momentum.to(value.dtype)
        return value

    @property
    def total(self) -> np.dtype[Any]:
        """The dtype of the residual and the velocity."""
        return register_dtype(self.element)
