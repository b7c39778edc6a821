"""A step's passes over dense, flat arrays, on the host or on a GPU. Both give the same bits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..cpu.selection import sparse
from ..cpu.selection.sparse import LONGEST_SEGMENT, weighted_mean
from ..gpu.context import Context
from ..gpu.copying import packed
from ..gpu.selection import axes, feedback
from ..gpu.tensor import Tensor

__all__ = ["LONGEST_SEGMENT", "HostPasses", "passes_for", "weighted_mean"]


class HostPasses:
    accumulate = staticmethod(sparse.accumulate)
    select = staticmethod(sparse.select_segments)

    def flatten(self, arrays: Sequence[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Arrays end to end. One alone is not copied without need."""
        if len(arrays) == 1:
            return np.ascontiguousarray(arrays[0], dtype).reshape(-1)
        return np.concatenate(arrays, axis=None, dtype=dtype)

    def upload(self, array: NDArray[Any]) -> NDArray[Any]:
        return array

    download = upload

    def settle(
        self, residual: Any, velocity: Any, indices: NDArray[np.int64], unsent: NDArray[Any] | None
    ) -> None:
        """At `indices`, clear the velocity, and leave only `unsent`, or zero, in the residual."""
        residual[indices] = 0 if unsent is None else unsent
        if velocity is not None:
            velocity[indices] = 0


class GpuPasses:
    """The same, for one tensor at a time."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def accumulate(self, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        with self._context as context:
            return feedback.accumulate(context, *arguments)

    def select(
        self, flat: Tensor, _starts: NDArray[np.int64], firsts: NDArray[np.int64]
    ) -> tuple[NDArray[np.int64], NDArray[Any]]:
        with self._context as context:
            values, indices = axes.select_along(
                context, flat, int(firsts[1]), None, "magnitude", False, nan_first=True
            )
            return context.read(indices), context.read(values)

    def flatten(self, arrays: Sequence[Any], _dtype: np.dtype[Any]) -> Tensor:
        with self._context as context:
            return packed(context, context.tensor(arrays[0])).reshape((arrays[0].size,))

    def upload(self, array: NDArray[Any]) -> Tensor:
        with self._context as context:
            return context.tensor(array)

    def download(self, tensor: Tensor) -> NDArray[Any]:
        with self._context as context:
            return context.read(tensor)

    def export(self, array: NDArray[Any]) -> Any:
        with self._context as context:
            return context.device.export(context.tensor(array))

    def settle(
        self, residual: Any, velocity: Any, indices: NDArray[np.int64], unsent: NDArray[Any] | None
    ) -> None:
        with self._context as context:
            left = None if unsent is None else context.tensor(unsent)
            feedback.settle(context, residual, velocity, context.tensor(indices), left)


def passes_for(context: Context | None) -> Any:
    return HostPasses() if context is None else GpuPasses(context)
