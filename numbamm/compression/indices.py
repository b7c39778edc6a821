"""Rising indices in close to the fewest bits: Elias-Fano when they are sparse, else a bitmap."""

import numpy as np
from numpy.typing import NDArray

from .._errors import FormatError
from ..device.host import read_bits, write_bits


def _low_bits(size: int, count: int) -> int:
    """How many of each index's bits are stored plainly; 0 selects the bitmap."""
    return (size // count).bit_length() - 1 if size > 4 * count else 0


def bit_count(size: int, count: int) -> int:
    if count in (0, size):
        return 0
    low = _low_bits(size, count)
    return count * (low + 1) + ((size - 1) >> low) if low else size


def encode(indices: NDArray[np.int64], size: int) -> bytes:
    if not (bits := bit_count(size, indices.size)):
        return b""
    return write_bits(indices, _low_bits(size, indices.size), bits).tobytes()


def decode(data: NDArray[np.uint8], size: int, count: int) -> NDArray[np.int64] | None:
    """Indices, or None for all of them. `data` must be as long as `bit_count` says."""
    if count in (0, size):
        return None if count else np.empty(0, np.int64)
    low = _low_bits(size, count)
    byte, bit = divmod(low * count, 8)
    marks = int(np.bitwise_count(data[byte + 1 :]).sum()) + (int(data[byte]) >> bit).bit_count()
    if marks != count:
        raise FormatError(f"it declares {count} indices and holds {marks}")
    indices = read_bits(data, low, count, size)
    if not are_rising_below(indices, size):
        raise FormatError(f"its indices must rise and be below {size}")
    return indices


def are_rising_below(indices: NDArray[np.integer], size: int) -> bool:
    if not indices.size:
        return True
    return bool(indices[0] >= 0 and indices[-1] < size and (indices[1:] > indices[:-1]).all())
