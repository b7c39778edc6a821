"""Aligned host memory."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

CACHE_LINE = 64
HUGE_PAGE = 2 << 20


def aligned_bytes(count: int, boundary: int = CACHE_LINE) -> NDArray[np.uint8]:
    """Uninitialised bytes that start on a multiple of `boundary`."""
    return _aligned(np.empty(count + boundary, np.uint8), boundary)


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Zeros that start on a cache line, and take no memory until they are written."""
    raw = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE, np.uint8)
    return _aligned(raw, CACHE_LINE).view(dtype).reshape(shape)


def _aligned(raw: NDArray[np.uint8], boundary: int) -> NDArray[np.uint8]:
    return raw[-raw.ctypes.data % boundary :][: len(raw) - boundary]
