"""Many tensors' packets as one sparse vector, so that their number costs little."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .values import Encoded, offsets

Shape: TypeAlias = tuple[int, ...]
MAX_DIMENSIONS = 64  # NumPy's limit


class Extents:
    """The places of tensors that lie end to end in one flat array."""

    def __init__(self, shapes: Iterable[Shape]) -> None:
        self.shapes = tuple(shapes)
        self.sizes = np.array([*map(math.prod, self.shapes)], np.int64)
        self.starts = offsets(self.sizes)
        self.size = int(self.starts[-1])

    def split(self, flat: NDArray[Any]) -> list[NDArray[Any]]:
        """Each tensor, as a view."""
        tensors: list[NDArray[Any]] = []
        for where, count, shape in self._runs:
            if 0 < len(shape) < MAX_DIMENSIONS:  # NumPy hands out an array's rows quickly
                tensors.extend(flat[where].reshape(count, *shape))
            else:
                tensors.extend(row.reshape(shape) for row in np.split(flat[where], count))
        return tensors

    @functools.cached_property
    def _runs(self) -> list[tuple[slice, int, Shape]]:
        """Where each run of neighbours with one shape lies, and how many it has."""
        runs, start = [], 0
        for shape, alike in itertools.groupby(self.shapes):
            count = len([*alike])
            runs.append((slice(start, start := start + count * math.prod(shape)), count, shape))
        return runs


class Batch:
    """What was kept of some tensors. The arrays are contiguous, and nothing writes to them."""

    __slots__ = "encoded", "extents", "firsts", "indices", "values"

    def __init__(
        self, extents: Extents, indices: NDArray[np.int64] | None, encoded: Encoded
    ) -> None:
        self.extents, self.encoded, self.values = extents, encoded, encoded.decode()
        # Rising places in the flat array, or None for all of them.
        self.indices = None if encoded.codes.size == extents.size else indices
        # Where each tensor's values start.
        starts = extents.starts
        self.firsts = starts if self.indices is None else self.indices.searchsorted(starts)

    @classmethod
    def join(cls, batches: Sequence["Batch"]) -> "Batch":
        """Batches of one decoded dtype, end to end."""
        if len(batches) == 1:
            return batches[0]
        extents = Extents(itertools.chain.from_iterable(b.extents.shapes for b in batches))
        encoded, indices = Encoded.join([batch.encoded for batch in batches]), None
        if encoded.codes.size < extents.size:
            starts = offsets([batch.extents.size for batch in batches])
            indices = np.concatenate(
                [batch.places() + start for batch, start in zip(batches, starts, strict=False)]
            )
        return cls(extents, indices, encoded)

    def places(self) -> NDArray[np.int64]:
        """The indices, spelled out."""
        return np.arange(self.extents.size) if self.indices is None else self.indices

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.values).all())

    def part(self, first: int, stop: int) -> "Batch":
        """Some neighbouring tensors."""
        if stop - first == len(self.extents.shapes):
            return self
        low, high, indices = self.firsts[first], self.firsts[stop], self.indices
        if indices is not None:
            indices = indices[low:high] - self.extents.starts[first]
        extents = Extents(self.extents.shapes[first:stop])
        return Batch(extents, indices, self.encoded.part(low, high))
