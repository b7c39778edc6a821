"""Arrays in device memory, as kernels' drivers see them."""

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._arrays import contiguous_strides


@functools.lru_cache(1024)
def _extent(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """Where an array's bytes start and end, from its first element."""
    spans = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans) + itemsize


class Tensor:
    """An address with a layout. Strides count bytes, and `owner` keeps the memory alive."""

    __slots__ = ("address", "dtype", "owner", "shape", "strides")

    def __init__(
        self,
        owner: Any,
        address: int,
        dtype: np.dtype[Any],
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
    ) -> None:
        self.owner, self.address, self.dtype, self.shape = owner, address, dtype, tuple(shape)
        self.strides = tuple(strides or contiguous_strides(self.shape, dtype.itemsize))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides in elements, with 0 for an axis of length 1."""
        pairs = zip(self.shape, self.strides, strict=True)
        return tuple(stride // self.dtype.itemsize * (length != 1) for length, stride in pairs)

    @property
    def is_contiguous(self) -> bool:
        wanted = contiguous_strides(self.shape, self.dtype.itemsize)
        if self.strides == wanted:
            return True
        axes = zip(self.shape, self.strides, wanted, strict=True)
        return not self.size or all(length == 1 or a == b for length, a, b in axes)

    @property
    def T(self) -> "Tensor":
        return self.strided(self.shape[::-1], self.strides[::-1])

    @property
    def mT(self) -> "Tensor":
        return self.swapaxes(-1, -2)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> "Tensor":
        """Integers, slices, None and an ellipsis."""
        items = [*key] if isinstance(key, tuple) else [key]
        rest = [slice(None)] * (self.ndim - sum(i is not None and i is not ... for i in items))
        place = items.index(...) if ... in items else len(items)
        items[place : place + 1] = rest
        axes, shape, strides, offset = zip(self.shape, self.strides, strict=True), [], [], 0
        for item in items:
            length, stride = (1, 0) if item is None else next(axes)
            chosen = range(length)[slice(None) if item is None else item]
            if isinstance(chosen, range):
                shape.append(len(chosen))
                strides.append(stride * chosen.step)
            offset += (chosen.start if isinstance(chosen, range) else chosen) * stride
        return self.strided(shape, strides, offset)

    def strided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> "Tensor":
        return Tensor(self.owner, self.address + offset, self.dtype, shape, strides)

    def transpose(self, axes: Sequence[int]) -> "Tensor":
        return self.strided([self.shape[i] for i in axes], [self.strides[i] for i in axes])

    def swapaxes(self, first: int, second: int) -> "Tensor":
        axes = [*range(self.ndim)]
        axes[first], axes[second] = axes[second], axes[first]
        return self.transpose(axes)

    def broadcast_to(self, shape: Sequence[int]) -> "Tensor":
        strides = [step * self.dtype.itemsize for step in self.steps]
        return self.strided(shape, [0] * (len(shape) - self.ndim) + strides)

    def reshape(self, shape: Sequence[int] | int) -> "Tensor":
        shape = [shape] if isinstance(shape, int) else shape
        shape = [self.size // -math.prod(shape) if length == -1 else length for length in shape]
        if tuple(shape) == self.shape:
            return self
        assert self.is_contiguous
        assert math.prod(shape) == self.size
        return Tensor(self.owner, self.address, self.dtype, shape)

    def view(self, dtype: DTypeLike) -> "Tensor":
        """The same bytes as another dtype. One of another size needs a contiguous tensor."""
        dtype = np.dtype(dtype)
        if dtype.itemsize == self.dtype.itemsize:
            return Tensor(self.owner, self.address, dtype, self.shape, self.strides)
        assert self.is_contiguous
        last = self.shape[-1] * self.dtype.itemsize // dtype.itemsize
        return Tensor(self.owner, self.address, dtype, (*self.shape[:-1], last))

    def may_overlap(self, other: "Tensor") -> bool:
        low, high = _extent(self.shape, self.strides, self.dtype.itemsize)
        other_low, other_high = _extent(other.shape, other.strides, other.dtype.itemsize)
        return low - other_high < other.address - self.address < high - other_low

    def __repr__(self) -> str:
        return f"Tensor({self.address:#x}, {self.dtype}, {self.shape}, {self.strides})"


Array: TypeAlias = NDArray[Any] | Tensor  # on either side of the bus


def is_device_array(value: Any) -> bool:
    """If CuPy isn't loaded, nothing is one of its arrays."""
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def adopt(array: Any) -> Tensor:
    return Tensor(memory := array.data, memory.ptr, array.dtype, array.shape, array.strides)


class Axis(NamedTuple):
    length: int
    strides: tuple[int, ...]  # one for each tensor


def merged_axes(tensors: Sequence[Tensor], count: int) -> list[Axis]:
    """The first `count` axes of tensors of one shape, with those that step as one made one."""
    axes: list[Axis] = []
    for axis, length in enumerate(tensors[0].shape[:count]):
        strides = tuple(tensor.strides[axis] for tensor in tensors)
        if axes and axes[-1].strides == tuple(stride * length for stride in strides):
            axes[-1] = Axis(axes[-1].length * length, strides)
        elif length != 1:
            axes.append(Axis(length, strides))
    return axes


def with_axes(tensors: Sequence[Tensor], count: int, axes: Sequence[Axis]) -> list[Tensor]:
    """The tensors with their first `count` axes replaced."""
    return [
        tensor.strided(
            (*(axis.length for axis in axes), *tensor.shape[count:]),
            (*(axis.strides[place] for axis in axes), *tensor.strides[count:]),
        )
        for place, tensor in enumerate(tensors)
    ]
