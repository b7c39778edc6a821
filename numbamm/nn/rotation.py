"""The table by which RoPE rotates a head."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Rope:
    """Pair `i` of a head rotates by `position * frequencies[i]`. Layers may share one.

    It pairs elements (2i, 2i + 1) if `interleaved`, and otherwise (i, i + D / 2). `gain` multiplies
    the rotated head, as YaRN does.
    """

    def __init__(self, frequencies: NDArray[Any], interleaved: bool, gain: float = 1.0) -> None:
        self.interleaved, self._gain = interleaved, gain
        self._frequencies = np.array(frequencies, np.float64)

    @staticmethod
    @functools.lru_cache(16)
    def of_base(head_size: int, base: float, interleaved: bool) -> "Rope":
        return Rope(base ** (np.arange(0, head_size, 2) / -head_size), interleaved)

    def rotation(self, positions: NDArray[np.int64]) -> NDArray[np.float32]:
        """Cosines and signed sines, of shape (positions, 2, D), as `Device.rotate` takes them.

        Angles are float64: in float32, they would be a hundredth of a radian out after a few hours.
        """
        angles = positions[:, None] * self._frequencies
        count, pairs = angles.shape
        table = np.empty((count, 2, 2 * pairs), np.float32)
        if self.interleaved:
            halves = table.reshape(count, 2, pairs, 2).transpose(1, 3, 0, 2)
        else:
            halves = table.reshape(count, 2, 2, pairs).transpose(1, 2, 0, 3)
        halves[0], halves[1, 1] = np.cos(angles), np.sin(angles)
        np.negative(halves[1, 1], out=halves[1, 0])
        return table if self._gain == 1 else table * np.float32(self._gain)
