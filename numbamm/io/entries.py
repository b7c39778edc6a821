"""Tensors that are described now and made later, so that a model can be listed or streamed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..formats.scaled import Scaled
from ..ops.array import QuantizedArray
from .checkpoint import Checkpoint, Tensor
from .files import release_pages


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
    def of(cls, tensor: Tensor) -> "Entry":
        if isinstance(tensor, QuantizedArray):
            is_fp8_by_rows = tensor.format == "fp8" and tensor.group_size >= tensor.shape[-1] > 0
            has_scale = is_fp8_by_rows or isinstance(tensor._storage.layout, Scaled)
            sizes = tensor.shape, tensor.nbytes
            return cls(
                lambda: tensor, tensor.format, *sizes, has_scale=has_scale and tensor.size > 0
            )
        dtype = tensor.dtype if tensor.dtype.isnative else tensor.dtype.newbyteorder("=")
        return cls(lambda: tensor, dtype.name, tensor.shape, tensor.nbytes, dtype)


@dataclass(frozen=True)
class Joined:
    """A tensor that is stored in pieces, as a maker's layer is. No one header describes it."""

    make: Callable[[], Tensor]
    pieces: Sequence[Callable[[], Tensor]]

    def __call__(self) -> Tensor:
        return self.make()

    def entry(self) -> Entry:
        """Make the tensor, to see what it is."""
        nbytes = sum(entry_of(piece).nbytes or 0 for piece in self.pieces)
        entry = replace(Entry.of(self()), make=self, nbytes=nbytes)
        release_pages()
        return entry


def entries_of(checkpoint: Checkpoint) -> dict[str, Entry]:
    """A checkpoint's tensors, without its cache."""
    return {name: entry_of(make) for name, make in checkpoint._makers.items()}


def entry_of(make: Callable[[], Tensor]) -> Entry:
    assert isinstance(make, Entry | Joined)
    return make if isinstance(make, Entry) else make.entry()
