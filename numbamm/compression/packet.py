"""One tensor's compressed gradient."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._errors import FormatError
from ..ops.arguments import as_array, as_float_array, integer, native
from . import wire
from .indices import are_rising_below
from .values import Encoded


class CompressedGradient:
    """The values that were kept from a gradient, and where they belong. It is immutable.

    `GradientCompressor.compress` and `from_bytes` make these; the constructor copies its arguments.

    Parameters
    ----------
    indices : array_like of int
        Flat positions in C order, strictly rising.
    values : array_like of float
        One finite number for each index.
    shape : tuple of int

    Examples
    --------
    >>> import numbamm as nmm
    >>> packet = nmm.CompressedGradient([1, 2], [0.5, -3.0], (2, 2))
    >>> nmm.CompressedGradient.from_bytes(packet.to_bytes()).to_dense()
    array([[ 0. ,  0.5],
           [-3. ,  0. ]])
    """

    __slots__ = "_encoded", "_indices", "_shape", "_values"

    def __init__(self, indices: ArrayLike, values: ArrayLike, shape: Iterable[int]) -> None:
        call = "CompressedGradient"
        where, what = as_array(call, "indices", indices), as_float_array(call, "values", values)
        if where.dtype.kind not in "iu" and where.size:
            raise TypeError(f"{call}: indices must be integers, got {where.dtype}")
        lengths = shape if isinstance(shape, Iterable) else [shape]
        shape = tuple(integer(call, "each length of shape", length) for length in lengths)
        if not wire.is_possible_shape(shape):
            raise ValueError(f"{call}: shape must be one that an array can have, got {shape}")
        if where.ndim != 1 or where.shape != what.shape:
            got = f"{where.shape} and {what.shape}"
            raise ValueError(f"{call}: indices and values must be 1-D and alike, got shapes {got}")
        where, what = where.astype(np.int64), what.astype(native(what.dtype))
        if not are_rising_below(where, math.prod(shape)):
            raise ValueError(f"{call}: indices must rise strictly from 0 and fit shape {shape}")
        if not self._set(where, Encoded.of(what, what.dtype), shape):
            raise ValueError(f"{call}: values must be finite")

    @classmethod
    def _adopt(
        cls, indices: NDArray[np.int64] | None, encoded: Encoded, shape: tuple[int, ...]
    ) -> "CompressedGradient | None":
        """Take over contiguous arrays with valid indices. None if a value isn't finite."""
        packet = cls.__new__(cls)
        return packet if packet._set(indices, encoded, shape) else None

    def _set(
        self, indices: NDArray[np.int64] | None, encoded: Encoded, shape: tuple[int, ...]
    ) -> bool:
        self._encoded, self._values, self._shape = encoded, _frozen(encoded.decode()), shape
        whole = indices is None or indices.size == math.prod(shape)
        self._indices = None if indices is None or whole else _frozen(indices)
        return bool(np.isfinite(self._values).all())

    @property
    def indices(self) -> NDArray[np.int64]:
        """Flat positions in C order, rising."""
        return _frozen(np.arange(self._values.size)) if self._indices is None else self._indices

    @property
    def values(self) -> NDArray[Any]:
        """The values that a receiver gets: float32, or float64 for a float64 gradient."""
        return self._values

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the gradient."""
        return self._shape

    def to_dense(self) -> NDArray[Any]:
        """A new array of the gradient's shape, with zeros where nothing was sent."""
        if self._indices is None:
            return self._values.reshape(self._shape).copy()
        dense = np.zeros(self._shape, self._values.dtype)
        dense.reshape(-1)[self._indices] = self._values
        return dense

    def to_bytes(self) -> bytes:
        """The packet in its versioned, checksummed wire format."""
        return wire.write(self._indices, self._encoded, self._shape)

    @classmethod
    def from_bytes(cls, data: Any, max_size: int = 1 << 31) -> "CompressedGradient":
        """Read what `to_bytes` wrote.

        Parameters
        ----------
        data : bytes-like
        max_size : int
            The most elements that the dense gradient may have. A few bytes can declare a huge
            shape, so a server should give the size that it expects.

        Raises
        ------
        FormatError
            If the bytes are damaged, cut short, of another version or past `max_size`.
        """
        call = "CompressedGradient.from_bytes"
        if integer(call, "max_size", max_size) < 0:
            raise ValueError(f"{call}: max_size must be at least 0, got {max_size}")
        try:
            view = memoryview(data)
        except (TypeError, ValueError):  # the latter from an array whose dtype has no buffer format
            raise TypeError(f"{call}: data must be bytes-like, got {type(data).__name__}") from None
        view = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
        try:
            packet = cls._adopt(*wire.read(view, int(max_size)))
        except FormatError as error:
            raise FormatError(f"{call}: {error}") from None
        if packet is None:
            raise FormatError(f"{call}: it holds a value that is not finite")
        return packet

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_bytes, (self.to_bytes(), wire.MAX_ELEMENTS)

    def __repr__(self) -> str:
        values = f"{self._values.size} {self._encoded.codes.dtype} values"
        return f"<CompressedGradient of shape {self._shape}, {values}>"


def _frozen(array: NDArray[Any]) -> NDArray[Any]:
    array.flags.writeable = False
    return array
