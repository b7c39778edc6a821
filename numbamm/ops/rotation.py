"""The table by which RoPE turns a head."""

import functools

import numpy as np
from numpy.typing import NDArray


def rotation(
    first: int, tokens: int, head_size: int, base: float, interleaved: bool
) -> NDArray[np.float32]:
    """Cosines and signed sines, of shape (tokens, 2, head_size), as `Backend.attend` takes them.

    Angles are float64: in float32, they would be a hundredth of a radian out after a few hours.
    """
    angles = np.arange(first, first + tokens)[:, None] * _frequencies(head_size, base, interleaved)
    table = np.empty((tokens, 2, head_size), np.float32)
    table[:, 0], table[:, 1] = np.cos(angles), np.sin(angles)
    return table


@functools.lru_cache(16)
def _frequencies(head_size: int, base: float, interleaved: bool) -> NDArray[np.float64]:
    """Each element's, negative for the first of a pair."""
    of_pairs = base ** (np.arange(0, head_size, 2) / -head_size)
    return np.stack([-of_pairs, of_pairs], axis=int(interleaved)).reshape(-1)
