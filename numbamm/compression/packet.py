"""One tensor's compressed gradient."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._arrays import native
from .._checks import integer
from ..ops.arguments import as_array, as_float_array
from . import wire
from .batch import Batch, Extents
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

    __slots__ = "_batch", "_place"  # it is one tensor of a batch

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
        self._batch, self._place = Batch(Extents([shape]), where, Encoded.plain(what)), 0
        if not self._batch.is_finite():
            raise ValueError(f"{call}: values must be finite")

    @property
    def indices(self) -> NDArray[np.int64]:
        """Flat positions in C order, rising."""
        return _read_only(self._alone().places())

    @property
    def values(self) -> NDArray[Any]:
        """What a receiver gets: float32, float64 for a float64 gradient, or a tensor's integers."""
        firsts = self._batch.firsts
        return _read_only(self._batch.values[firsts[self._place] : firsts[self._place + 1]])

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the gradient."""
        return self._batch.extents.shapes[self._place]

    def to_dense(self) -> NDArray[Any]:
        """A new array of the gradient's shape, with zeros where nothing was sent."""
        batch = self._alone()
        if batch.indices is None:
            return batch.values.reshape(self.shape).copy()
        dense = np.zeros(self.shape, batch.values.dtype)
        dense.reshape(-1)[batch.indices] = batch.values
        return dense

    def to_bytes(self) -> bytes:
        """The packet in its versioned, checksummed wire format."""
        return wire.write(self._alone())

    @classmethod
    def from_bytes(cls, data: Any, max_size: int | None = None) -> "CompressedGradient":
        """Read what `to_bytes` wrote.

        Parameters
        ----------
        data : bytes-like
        max_size : int, optional
            The most elements that the dense gradient may have. A few bytes can declare a huge
            shape, so the default is 2^15 for each byte of `data`, from 2^22 up to 2^31.

        Raises
        ------
        FormatError
            If the bytes are damaged, cut short, of another version or past `max_size`.
        """
        batch = wire.parse("CompressedGradient.from_bytes", wire.read, data, max_size)
        return packet_at(batch, 0, cls)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_bytes, (self.to_bytes(), wire.MAX_ELEMENTS)

    def __repr__(self) -> str:
        values = f"{self.values.size} {self._batch.encoded.codes.dtype} values"
        return f"<CompressedGradient of shape {self.shape}, {values}>"

    def _alone(self) -> Batch:
        return self._batch.part(self._place, self._place + 1)


def packet_at(
    batch: Batch, place: int, cls: type[CompressedGradient] = CompressedGradient
) -> CompressedGradient:
    packet = object.__new__(cls)
    packet._batch, packet._place = batch, place
    return packet


def _read_only(array: NDArray[Any]) -> NDArray[Any]:
    view = array.view()
    view.flags.writeable = False
    return view
