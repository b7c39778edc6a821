"""Tensors that are described now and made later, so that a model can be listed or streamed."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._arrays import native
from ..formats.mapped import release_pages
from ..formats.scaled import Scaled
from ..ops.array import QuantizedArray

Tensor = NDArray[Any] | QuantizedArray
_name_of = functools.lru_cache(64)(operator.attrgetter("name"))  # NumPy takes microseconds


@dataclass(frozen=True)
class Entry:
    """What a header says of a tensor. Calling it makes the tensor, anew each time."""

    make: Callable[[], Tensor]
    format: str  # the name of a quantized format, of a dtype, or of a type that we don't read
    shape: tuple[int, ...]
    nbytes: int | None = None  # in a file, if that is known
    dtype: np.dtype[Any] | None = None  # of a dense tensor
    supported: bool = True
    has_scale: bool = False  # whether GGUF needs a second tensor, with a scale for each matrix

    def __call__(self) -> Tensor:
        return self.make()

    @classmethod
    def dense(
        cls, make: Callable[[], Tensor], shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> "Entry":
        return cls(make, _name_of(dtype), shape, math.prod(shape) * dtype.itemsize, dtype)

    @classmethod
    def of(cls, tensor: Tensor) -> "Entry":
        if not isinstance(tensor, QuantizedArray):
            return cls.dense(lambda: tensor, tensor.shape, native(tensor.dtype))
        is_fp8_by_rows = tensor.format == "fp8" and tensor.group_size >= tensor.shape[-1]
        is_scaled = is_fp8_by_rows or isinstance(tensor._storage.layout, Scaled)
        has_scale = is_scaled and tensor.size > 0
        return cls(lambda: tensor, tensor.format, tensor.shape, tensor.nbytes, has_scale=has_scale)


@dataclass(frozen=True)
class Joined:
    """A tensor that is stored in pieces, as a maker's layer is. No one header describes it."""

    make: Callable[[], Tensor]
    pieces: Sequence[Entry]

    def __call__(self) -> Tensor:
        return self.make()

    def entry(self) -> Entry:
        """Make the tensor, to see what it is."""
        nbytes = sum(piece.nbytes or 0 for piece in self.pieces)
        entry = replace(Entry.of(self()), make=self, nbytes=nbytes)
        release_pages()
        return entry


class Contents(NamedTuple):
    """What a container holds, with no maker's dialect applied."""

    path: Path  # of the file that was opened first
    tensors: dict[str, Entry]
    metadata: dict[str, Any]
    verbatim: frozenset[str] = frozenset()  # the tensors that are known to be no layer's pieces
